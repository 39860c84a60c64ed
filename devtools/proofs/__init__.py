"""Check the prover: against brute force on small policies, and on policies with seeded faults."""
