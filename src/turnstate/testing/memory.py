"""The conversations that a scripted server holds for its clients."""

from turnstate.protocols.values import Object


class Forgotten(Exception):
    """The request builds on something that the server does not have."""


class ServerMemory:
    def __init__(self) -> None:
        self.histories: dict[str, list[Object]] = {}

    def open_conversation(self) -> str:
        self.histories[name := f"conv_{len(self.histories) + 1}"] = []
        return name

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
        if "output" in response:
            self.histories[body.get("conversation") or response["id"]] = (
                history + response["output"]
            )
        elif body.get("thread"):
            reply = {"role": "assistant", "content": response["content"]}
            self.histories[response["id"]] = [*history, reply]
