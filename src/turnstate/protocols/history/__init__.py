"""Conversations in the vendors' own JSON."""
