"""A seeded, deterministic simulation of the real driver and stores. `make simulate` runs it."""
