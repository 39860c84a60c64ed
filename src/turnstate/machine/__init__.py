"""State machines as data: load, check, step and draw. Nothing here knows of models."""
