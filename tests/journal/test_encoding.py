"""Records as JSON text."""

import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from tests.support import recordings
from tests.support.shop import play, quick
from turnstate import Media, Outcome, tool
from turnstate.journal import encoding
from turnstate.journal.records import Replied, TurnKept
from turnstate.outcome.captured import explain_body
from turnstate.protocols import PROTOCOLS
from turnstate.protocols.reply import Reply
from turnstate.run.folding import fold
from turnstate.testing import call, say, think


async def test_a_journal_grows_linearly(chat):
    @tool(effect="read")
    async def echo(number: int):
        return f"{number:>1000}"

    async def size(turns):
        script = [*(call(echo, number=n) for n in range(turns)), say("Done.")]
        outcome = await play(chat, script, tools=[echo], limits=quick(turns=99))
        return len(encoding.encode(outcome.journal))

    assert await size(40) < 4.1 * await size(10)


@recordings.each_recording()
def test_real_replies_survive_the_journal(path):
    protocol, exchanges = recordings.load(path)
    for exchange in exchanges:
        reply = explain_body(PROTOCOLS[protocol], [exchange["body"].encode()]).reply
        records = [Replied(1.5, reply, "answered")]
        assert encoding.decode(encoding.encode(records), "r") == records


class Verdict(BaseModel):
    words: str


@pytest.mark.parametrize("output", [None, Verdict, list[str]])
async def test_each_piece_of_content_is_stored_once(model, output):
    @tool(once="number")
    def note(number: int, text: str):
        return {"said": "THE-RESULT"}

    answer = {None: "THE-ANSWER", Verdict: '{"words": "THE-ANSWER"}'}.get(
        output, '{"value": ["THE-ANSWER"]}'
    )
    asking = think("THE-THOUGHT") + say("THE-FIRST-PART, ") + say("THE-SECOND-PART")
    model.play([asking + call(note, number=1, text="THE-ARGUMENT"), say(answer)])
    picture = Media("image/png", "THEPICTURE00")
    outcome = await model.agent(tools=[note], output=output).run(["THE-PROMPT", picture])
    text = encoding.encode(outcome.journal)
    counts = Counter(re.findall(r"THE-?[A-Z]+", text))
    # A thought's signature is scripted as its text with a prefix.
    assert counts.pop("THE-THOUGHT") <= 2
    assert (len(counts), set(counts.values())) == (7, {1}), counts
    assert Outcome(fold(encoding.decode(text, "r"))).to_dict() == outcome.to_dict()


PIECES = ["@@", "@@0", "!", "{", '{"a": 1}', '{"a": true}', '{"a":1.0}', "long enough", "é\0"]
texts = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
values = st.recursive(
    texts | st.sampled_from([None, True, 1, 1.0]),
    lambda inner: (
        st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from(["a", "@@0"]), inner)
    ),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(texts, st.lists(values, max_size=6))
def test_sharing_loses_nothing(text, items):
    records = [Replied(0.0, Reply(text=text, items=items, history=items[::-1]), "answered")]
    assert repr(encoding.decode(encoding.encode(records), "r")) == repr(records)


def test_a_record_is_stored_under_its_tag_and_not_its_class():
    assert encoding.encode([TurnKept()]) == '[["turn_kept"]]'
