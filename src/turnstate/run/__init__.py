"""A run is the fold of its records, and `decide` says which come next.

Nothing here uses a store, the network or a clock. `machines.py` reads machine files, and `decide`
calls a user's guards, argument validators, and `approval` and `once` functions.
"""
