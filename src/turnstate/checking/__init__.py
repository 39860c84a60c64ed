"""Test task files, and prove what holds of them. Only `proving` needs Z3."""
