"""The guards and actions that `loop.yaml` and the protocol machines name."""
