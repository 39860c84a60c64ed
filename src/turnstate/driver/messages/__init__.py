"""How a message reaches a conversation, or a run that is under way."""
