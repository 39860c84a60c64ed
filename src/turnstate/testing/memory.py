"""The conversations that a scripted server holds for its clients."""

import itertools

from turnstate.protocols.values import Object

_PAGE = 20


class Forgotten(Exception):
    """The request builds on something that the server does not have."""


class ServerMemory:
    def __init__(self) -> None:
        self.histories: dict[str, list[Object]] = {}
        self.items: dict[str, dict[str, Object]] = {}
        """By conversation and id. As on the real server, they outlive their conversation."""
        self._numbers = itertools.count(1)

    def open_conversation(self) -> str:
        self.histories[name := f"conv_{next(self._numbers)}"] = []
        return name

    def answer(self, method: str, name: str, item: str | None) -> Object:
        """For a conversation, or with `item` for its items. An empty `item` is their listing."""
        if name not in self.histories:
            raise Forgotten(name)
        items = self.items.setdefault(name, {})
        if method == "GET":
            return {"object": "list", "data": [{"id": x} for x in items][:_PAGE]}
        if item is None:
            del self.histories[name]
        else:
            items.pop(item, None)
        return {"id": item or name, "deleted": True}

    def recall(self, body: Object) -> list[Object]:
        thread = body.get("thread") or {}
        name = body.get("previous_response_id") or body.get("conversation")
        if not (name := name or thread.get("previous_message_id")):
            return []
        if name not in self.histories:
            raise Forgotten(name)
        # A thread's reply can be continued only once.
        return self.histories.pop(name) if thread else self.histories[name]

    def remember(self, body: Object, history: list[Object], response: Object) -> None:
        if name := body.get("conversation"):
            said = enumerate(history + response["output"])
            self.items[name] = {f"item_{number}": item for number, item in said}
            self.histories[name] = history + response["output"]
        if "output" in response and body.get("store") is not False:
            self.histories[response["id"]] = history + response["output"]
        elif body.get("thread"):
            reply = {"role": "assistant", "content": response["content"]}
            self.histories[response["id"]] = [*history, reply]
