"""ASGI apps that serve conversations to chat pages, in the protocols of their clients."""
