"""Move a run through `decide` by hand, with no server, no store and no clock."""

import json

from turnstate import Agent, Outcome, tool
from turnstate.conversation.opening import Opening, start_record
from turnstate.protocols.faults import Fault
from turnstate.protocols.reply import Reply, function_call
from turnstate.run import events as e
from turnstate.run.decide import decide
from turnstate.run.folding import fold

CALLING = {"chat": "tool_calls", "responses": "completed", "messages": "tool_use", "ollama": "stop"}


def declared(name, effect="write", **options):
    """A tool that is never run: the test says what became of it."""

    def function(number: int = 0):
        raise AssertionError("decide runs no tool")

    return tool(name=name, effect=effect, **options)(function)


def wire(word, *names, **fields):
    """A response that ended with the provider's `word`, and holds a call to each name."""
    calls = [function_call(f"c{n}", x, json.dumps({"number": n})) for n, x in enumerate(names)]
    return Reply(f"wire.{word}", fields.pop("transport", "complete"), word, calls=calls, **fields)


def trouble(trigger, response_id=None, **fault):
    transport = {"stream_lost": "lost", "not_retrieved": "http_error"}.get(trigger, trigger)
    return Reply(trigger, transport, response_id=response_id, error=Fault("No.", **fault))


class Hand:
    def __init__(self, protocol="chat", **settings):
        if protocol == "responses":  # Only a stored response can be read again by its id.
            settings.setdefault("params", {"store": True})
        self.plan = Agent(f"{protocol}:m", **{"compact": None, **settings})._runtime.plan
        opening = Opening(["Go."])
        start = start_record(self.plan, opening, None, run_id="r", nonce="n", at=0, has_deps=False)
        self.run = fold([start])
        self.tell(e.Begin())

    def tell(self, *events, **circumstances):
        """Afterwards, `records` and `effects` are those of the last event."""
        for event in events:
            self.records, self.effects = decide(self.plan, self.run, event, 0, **circumstances)
        return self

    def ask_for(self, *names):
        return self.tell(wire(CALLING[self.plan.protocol.name], *names))

    def resume(self, *decisions, late=(), finds_tool_at_work=False):
        news = {event.call_id: event for event in late}
        return self.tell(e.Resume(decisions, news, finds_tool_at_work))

    @property
    def states(self):
        return [call.state for call in Outcome(self.run).calls]

    @property
    def asked(self):
        """The kinds of the latest effects."""
        return [type(effect).__name__ for effect in self.effects]
