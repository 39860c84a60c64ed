"""The wire protocols, without I/O: build a request, and fold a response's bytes into a reply."""

from turnstate.protocols.base import Protocol
from turnstate.protocols.chat import Chat
from turnstate.protocols.messages import Messages
from turnstate.protocols.ollama import Ollama
from turnstate.protocols.responses import Responses

PROTOCOLS: dict[str, Protocol] = {
    protocol.name: protocol for protocol in (Responses(), Messages(), Chat(), Ollama())
}
ALIASES = {"openai": "responses", "anthropic": "messages"}
