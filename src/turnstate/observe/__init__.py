"""Ways to watch a run. None of them can change it."""
