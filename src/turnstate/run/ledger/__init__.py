"""A run and its conversation's ledger: what it enters there, and what it reads from there."""
