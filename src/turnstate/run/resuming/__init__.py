"""A new owner takes a run up."""
