"""The user's code: tools, reconcilers and checks."""
