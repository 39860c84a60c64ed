"""The server's side of each protocol. It shares no code with the readers that it tests."""

from turnstate.testing.wire.base import Wire
from turnstate.testing.wire.chat import ChatWire
from turnstate.testing.wire.messages import MessagesWire
from turnstate.testing.wire.ollama import OllamaWire
from turnstate.testing.wire.responses import ResponsesWire

WIRES: dict[str, Wire] = {
    "responses": ResponsesWire(),
    "messages": MessagesWire(),
    "chat": ChatWire(),
    "ollama": OllamaWire(),
}
