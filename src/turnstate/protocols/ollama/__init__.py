"""Ollama's own /api/chat: the only one of its endpoints that can report a full window."""
