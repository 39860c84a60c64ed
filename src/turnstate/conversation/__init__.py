"""The transcript of a run, and the view of it that a model is sent. No I/O."""
