"""The one loop, and the effects that it starts."""
