"""Plumbing that knows nothing of agents: threads, forks, logs, HTTP pools and escaping."""
