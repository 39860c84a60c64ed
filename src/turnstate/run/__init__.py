"""A run, without I/O: it is the fold of its records, and `decide` says which come next."""
