"""HTTP to model servers: the official SDK clients, and `httpx2` for Ollama's own API."""
