"""Random replies, faults and tool behaviours, for property tests."""

import asyncio
import json
from collections import Counter
from dataclasses import dataclass

from hypothesis import strategies as st

from turnstate import Context, ToolError, tool
from turnstate.testing import (
    call,
    cut,
    end_with,
    http_error,
    refuse,
    say,
    stream_error,
    think,
    truncate,
)

SPOILERS = {
    "cut": cut,
    "closed": lambda step: cut(step, cleanly=True),
    "cap": truncate,
    "cap, not admitted": lambda step: truncate(step, admit=False),
    "refusal": refuse,
    "unknown reason": lambda step: end_with("odd", step),
    "stream error": stream_error,
    "429": lambda _: http_error(429),
    "500": lambda _: http_error(500),
}


NOT_IN_OLLAMA = ("refusal", "cap, not admitted")


EFFECTS = ("read", "idempotent", "write", "approved")


@dataclass(frozen=True)
class Planned:
    has_text: bool
    calls: list[tuple[str, str]]
    spoiler: str | None

    def step(self, number):
        """Text and arguments carry the number of their reply, so that they can be traced."""
        step = think("Hm.") + say(f"text {number}" * self.has_text)
        for index, (name, behaviour) in enumerate(self.calls):
            text = json.dumps({"reply": number, "index": index, "behaviour": behaviour})
            step += call(name, text[:-1] if behaviour == "broken" else text)
        return SPOILERS[self.spoiler](step) if self.spoiler else step


def spoilers_of(protocol):
    return [x for x in SPOILERS if protocol != "ollama" or x not in NOT_IN_OLLAMA]


def replies(protocol):
    spoilers = spoilers_of(protocol)
    behaviours = ["ok", "ok", "decline", "raise", "raise once", "broken"]
    calls = st.tuples(st.sampled_from([*EFFECTS, "absent"]), st.sampled_from(behaviours))
    planned = st.builds(
        Planned,
        st.sampled_from([True, True, False]),
        st.just([]) | st.lists(calls, max_size=3),
        st.sampled_from([None] * len(spoilers) + spoilers),
    )
    return st.lists(planned, min_size=1, max_size=6)


@dataclass
class World:
    """What really happened, as the tools and the operator saw it."""

    starts: Counter
    returned: set
    permits: Counter


def make_tool(name):
    @tool(name=name, effect=name.replace("approved", "write"), approval=name == "approved")
    async def function(ctx: Context[World], reply: int, index: int, behaviour: str):
        key = (name, reply, index)
        ctx.deps.starts[key] += 1
        await asyncio.sleep(0)
        if behaviour == "decline":
            raise ToolError("No.")
        if behaviour == "raise" or (behaviour == "raise once" and ctx.deps.starts[key] == 1):
            raise OSError
        ctx.deps.returned.add(key)
        return reply

    return function
