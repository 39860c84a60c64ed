"""tau-bench's airline conversations (Sierra, MIT licence), replayed under `examples/airline`."""

import json
import os
import re
from collections import Counter
from pathlib import Path

import pytest

from tests.support.paths import ROOT
from turnstate import Limits, ToolError, audit, tool
from turnstate.testing import ScriptedModel, call, say

DATA = Path(os.environ.get("TURNSTATE_AIRLINE") or ROOT.parent / "shared" / "airline")
FILES = sorted((ROOT / "examples" / "airline").glob("*.yaml"))

pytestmark = pytest.mark.skipif(not DATA.exists(), reason="the airline conversations are not here")


@pytest.fixture(scope="module")
def conversations():
    return list(map(json.loads, (DATA / "conversations.jsonl").read_bytes().splitlines()))


@pytest.fixture(scope="module")
def audited():
    return {(x.conversation, x.place) for x in audit(FILES, DATA / "conversations.jsonl").blocked}


def test_harmful_writes_are_blocked_and_sound_ones_are_not(conversations, audited):
    labels = {(x["id"], y["at"]): y["label"] for x in conversations for y in x["writes"]}
    assert Counter(labels[place] for place in audited) == {"harmful": 18, "other": 25}


def test_the_file_holds_nothing_from_the_data(conversations):
    text = "".join(file.read_text(encoding="utf-8") for file in FILES)
    ids = set(re.findall(r"\b(?:[a-z]+_[a-z]+_\d+|[A-Z0-9]{6})\b", json.dumps(conversations)))
    assert len(ids) > 100
    assert not ids & set(re.findall(r"\w+", text))


class Replay:
    """The model says what was recorded, and each tool answers as it did then."""

    def __init__(self):
        self.messages, self.place, self.asked_at = [], 0, []

    def respond(self, _):
        self.place += 1
        while self.place < len(self.messages) and self.messages[self.place]["role"] == "tool":
            self.place += 1
        message = self.messages[self.place] if self.place < len(self.messages) else {}
        for asked in message.get("tool_calls") or ():
            self.asked_at.append(self.place)
            return call(asked["function"]["name"], asked["function"]["arguments"])
        return say(message.get("content") or "Goodbye.")

    def tool(self, declared):
        async def answer(**_):
            if (result := self.messages[self.place + 1]["content"]).startswith("Error"):
                raise ToolError(result)
            return result

        writes = declared["name"].startswith(("book", "cancel", "update", "send"))
        effect = "write" if writes else "read"
        return tool(name=declared["name"], schema=declared["parameters"], effect=effect)(answer)


async def test_a_live_replay_blocks_the_same_calls(conversations, audited):
    replay, blocked = Replay(), set()
    tools = [replay.tool(x["function"]) for x in json.loads((DATA / "tools.json").read_bytes())]
    with ScriptedModel("chat", replay.respond) as model:
        agent = model.agent(task=FILES, tools=tools, limits=Limits(turns=99, repeats=99))
        for past in conversations:
            replay.messages = past["messages"]
            for place, message in enumerate(past["messages"]):
                if message["role"] == "user":
                    replay.place, replay.asked_at = place, []
                    outcome = await agent.run(message["content"], conversation=past["id"])
                    assert outcome.ok, outcome.explanation
                    made = zip(replay.asked_at, outcome.calls, strict=True)
                    blocked |= {(past["id"], at) for at, x in made if x.state == "forbidden"}
    assert blocked == audited
