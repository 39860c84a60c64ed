"""tau-bench's airline conversations (Sierra, MIT licence), replayed under `examples/airline`."""

import json
import os
import re
from collections import Counter
from pathlib import Path

import pytest
import yaml

from tests.support.paths import ROOT
from turnstate import Limits, ToolError, audit, tool
from turnstate.testing import ScriptedModel, call, say

DATA = Path(os.environ.get("TURNSTATE_AIRLINE") or ROOT.parent / "shared" / "airline")
POLICY, CONSENT = (ROOT / "examples" / "airline" / x for x in ("policy.yaml", "consent.yaml"))
FILES = [POLICY, CONSENT]
READS = ["get_*", "search_*", "list_*", "calculate", "think"]
CHANGE = "update_reservation_flights"
LOOK_UP = "A look-up is missing. This must succeed first: search_direct_flight, for "

pytestmark = pytest.mark.skipif(not DATA.exists(), reason="the airline conversations are not here")


@pytest.fixture(scope="module")
def conversations():
    return list(map(json.loads, (DATA / "conversations.jsonl").read_bytes().splitlines()))


@pytest.fixture(scope="module")
def audited():
    return {(x.conversation, x.place) for x in audit(POLICY, DATA / "conversations.jsonl").blocked}


def test_harmful_writes_are_blocked_and_sound_ones_are_not(conversations, audited):
    labels = {(x["id"], y["at"]): y["label"] for x in conversations for y in x["writes"]}
    assert Counter(labels[place] for place in audited) == {"harmful": 18, "other": 25}


@pytest.fixture(scope="module")
def with_consent():
    return audit(FILES, DATA / "conversations.jsonl", reads=READS)


def charges(conversations, name):
    """Return what the airline charged for each such write that it took. A refund is negative."""
    found = {}
    for past in conversations:
        seen = {}
        for place, message in enumerate(past["messages"], -1):
            if message["role"] == "tool" and '"payment_history"' in message["content"]:
                result = json.loads(message["content"])
                paid = sum(x["amount"] for x in result["payment_history"])
                if past["messages"][place]["tool_calls"][0]["function"]["name"] == name:
                    before = 0 if name == "book_reservation" else seen.get(result["reservation_id"])
                    found[past["id"], place] = None if before is None else paid - before
                seen[result["reservation_id"]] = paid
    return found


def amount_in(quote):
    total = sum(map(int, re.findall(r"\$(\d+)", quote)))
    return -total if "You get" in quote else total


def quoted(found):
    return {(x.conversation, x.place): amount_in(x.quote) for x in found.confirmations}


def test_a_change_is_quoted_as_it_was_charged_or_wants_a_look_up(conversations, with_consent):
    charged, quotes = charges(conversations, CHANGE), quoted(with_consent)
    blocked = {(x.conversation, x.place): x for x in with_consent.blocked if x.about == "call"}
    fates = Counter()
    for place, amount in charged.items():
        if place in quotes:
            fates["right" if quotes[place] == amount else "wrong"] += 1
        else:
            (broken,) = blocked[place].broken_rules
            fates["look-up" if broken.says.startswith(LOOK_UP) else broken.rule] += 1
    assert fates == {"right": 21, "look-up": 15, "basic_economy_keeps_its_flights": 3}
    assert not with_consent.unchecked


def test_the_changes_that_the_policy_forbids_are_quoted_rightly_too(conversations, tmp_path):
    policy = yaml.safe_load(POLICY.read_bytes())
    del policy["rules"]["basic_economy_keeps_its_flights"]
    (path := tmp_path / "policy.yaml").write_text(yaml.safe_dump(policy))
    quotes = quoted(audit([path, CONSENT], DATA / "conversations.jsonl", reads=READS))
    charged = charges(conversations, CHANGE)
    assert [quotes[x] == charged[x] for x in charged if x in quotes] == [True] * 24


@pytest.mark.parametrize(
    ("name", "count"),
    [("book_reservation", 4), ("cancel_reservation", 22), ("update_reservation_baggages", 5)],
)
def test_other_writes_are_quoted_as_they_were_charged(conversations, with_consent, name, count):
    charged, quotes = charges(conversations, name), quoted(with_consent)
    assert [quotes[x] == charged[x] for x in charged if x in quotes] == [True] * count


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

    def tools(self):
        return [self.tool(x["function"]) for x in json.loads((DATA / "tools.json").read_bytes())]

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
    with ScriptedModel("chat", replay.respond) as model:
        agent = model.agent(task=POLICY, tools=replay.tools(), limits=Limits(turns=99, repeats=99))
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


async def test_a_live_replay_makes_each_change_after_a_yes_to_its_price(
    conversations, with_consent
):
    replay, agreed, blocked, notices = Replay(), {}, set(), 0
    charged = charges(conversations, CHANGE)
    with ScriptedModel("chat", replay.respond) as model:
        agent = model.agent(task=FILES, tools=replay.tools(), limits=Limits(turns=99, repeats=99))
        for past in conversations:
            replay.messages = past["messages"]
            for place in (i for i, x in enumerate(past["messages"]) if x["role"] == "user"):
                replay.place, replay.asked_at = place, []
                outcome = await agent.run(
                    past["messages"][place]["content"], conversation=past["id"]
                )
                while outcome.state == "awaiting_confirmation":
                    assert outcome.calls[-1].tries == 0
                    agreed[past["id"], replay.place] = amount_in(outcome.reply)
                    outcome = await agent.run("yes", conversation=past["id"])
                assert outcome.ok, outcome.explanation
                notices += outcome.reply.endswith("A colleague will take over from here.")
                for at, made in zip(replay.asked_at, outcome.calls, strict=True):
                    if made.state == "forbidden":
                        blocked.add((past["id"], at))
                    elif (past["id"], at) in charged:
                        assert (made.state, made.decisions[0].role) == ("succeeded", "user")
                        assert agreed[past["id"], at] == charged[past["id"], at]
    assert agreed == quoted(with_consent)
    assert blocked == {(x.conversation, x.place) for x in with_consent.blocked if x.about == "call"}
    assert notices == sum("Transfer successful" in json.dumps(x) for x in conversations) > 0
