"""Chat Completions, as OpenAI and many other servers speak it."""
