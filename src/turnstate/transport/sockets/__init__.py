"""The default way onto the network, which is aiohttp."""
