"""The wire protocols, without I/O: build a request, and fold a response's bytes into a reply."""

from turnstate.protocols.base import Protocol
from turnstate.protocols.chat.request import Chat
from turnstate.protocols.messages.request import Messages
from turnstate.protocols.ollama.request import Ollama
from turnstate.protocols.responses.request import Responses

PROTOCOLS: dict[str, Protocol] = {
    protocol.name: protocol for protocol in (Responses(), Messages(), Chat(), Ollama())
}
ALIASES = {"openai": "responses", "anthropic": "messages"}
