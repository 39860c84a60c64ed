"""What a front end is told besides the text."""

import json

import pytest
from pydantic import BaseModel

from tests.support.shop import LOOK, PAY, on_screen
from turnstate import (
    CallFinished,
    CallPreview,
    CallWaiting,
    InnerEvent,
    Preview,
    PreviewRetracted,
    Reasoning,
    tool,
)
from turnstate.testing import call, cut, say, think


async def streamed(events):
    *events, outcome = [event async for event in events]
    return events, outcome


def of_kind(kind, events):
    return [event for event in events if isinstance(event, kind)]


@pytest.mark.parametrize("is_whole", [False, True])
async def test_reasoning_comes_before_the_text_live_and_in_a_replay(model, is_whole):
    step = think("Let me see.") + say("Hello.")
    model.play([step.as_json() if is_whole else step])
    agent = model.agent()
    for stream in (agent.stream("Hi", run_id="r"), agent.attach("r")):
        said = of_kind(Reasoning | Preview, (await streamed(stream))[0])
        assert "".join(event.text for event in said) == "Let me see.Hello."
        assert "".join(event.text for event in of_kind(Reasoning, said)) == "Let me see."


async def test_arguments_arrive_before_the_call_is_one(model, shop):
    model.play([cut(PAY + LOOK), say("No.")])
    events, _ = await streamed(model.agent(tools=shop.tools).stream("Pay."))
    calls = {}
    for piece in of_kind(CallPreview, events):
        calls[piece.index, piece.name] = calls.get((piece.index, piece.name), "") + piece.text
    assert {key: json.loads(text) for key, text in calls.items()} == {
        (0, "pay"): {"cents": 1000},
        (1, "balance"): {"account": "main"},
    }
    assert (shop.paid, of_kind(CallFinished, events)) == ([], [])


async def test_every_event_names_its_run_and_attempt(model, shop):
    model.play([cut(say("Hm")), PAY, say("Paid.")])
    agent = model.agent(tools=[tool(approval=True)(shop.pay)])
    before, waiting = await streamed(agent.stream("Pay.", run_id="r"))
    assert [x.call for x in of_kind(CallWaiting, before)] == waiting.waiting
    after, _ = await streamed(agent.resume_stream("r", approve=[before[-1].call_id]))
    for events in ([*before, *after], (await streamed(agent.attach("r")))[0]):
        assert {event.run_id for event in events} == {"r"}
        kinds = CallWaiting, CallFinished, Preview
        assert [of_kind(kind, events)[-1].attempt for kind in kinds] == [2, 2, 3]
    assert of_kind(PreviewRetracted, before)[0].attempt == 1


class Trip(BaseModel):
    city: str
    stops: list[str]


@pytest.mark.parametrize(
    ("output", "answer", "half"),
    [
        (Trip, '{"city": "Oslo and Bergen", "stops": []}', {"city": "Oslo and B"}),
        (list[int], '{"value": [1, 2, 3, 4, 5, 6, 7, 8]}', [1, 2]),
        (Trip, '```json\n{"city": "Oslo and Bergen", "stops": []}\n```', {"city": "Oslo and"}),
        (None, '{"city": "Oslo"}', None),
    ],
)
async def test_typed_output_so_far(model, output, answer, half):
    model.play([say(answer).in_chunks(7)])
    events, outcome = await streamed(model.agent(output=output).stream("Plan."))
    first, *_, last = of_kind(Preview, events)
    assert (first.partial, last.partial) == (half, output and outcome.output_json)


async def test_an_inner_agents_events_are_marked(chat, ollama, shop, store):
    ollama.play([PAY, say("Inner words.")])
    chat.play([call("ask", prompt="Pay."), say("Outer words.")])
    agent = chat.agent(tools=[ollama.agent(tools=shop.tools).as_tool("ask")], store=store)
    for stream in (agent.stream("Go.", run_id="r"), agent.attach("r")):
        events, outcome = await streamed(stream)
        wrapped, (made,) = of_kind(InnerEvent, events), outcome.calls
        inner = [x.event for x in wrapped]
        assert (on_screen(events), on_screen(inner)) == ("Outer words.", "Inner words.")
        assert {(x.call_id, x.event.run_id) for x in wrapped} == {(made.id, made.inner_run_id)}
        assert of_kind(CallFinished, inner)[0].call.name == "pay"
        assert events.index(wrapped[-1]) < events.index(of_kind(CallFinished, events)[0])


async def test_with_on_answer_nothing_unscreened_is_shown(chat, ollama):
    class Moderator:
        def on_answer(self, text):
            return None

    ollama.play([think("secret") + say("secret")])
    chat.play([think("secret") + call("ask", prompt="Go."), think("secret") + say("Fine.")])
    agent = chat.agent(tools=[ollama.agent().as_tool("ask")], hooks=[Moderator()])
    events, _ = await streamed(agent.stream("Go."))
    unwrapped = [getattr(event, "event", event) for event in events]
    assert [event.text for event in of_kind(Reasoning | Preview, unwrapped)] == ["Fine."]


async def test_what_comes_in_one_chunk_is_shown_in_order(model, shop):
    model.play([say("Wait.") + call("balance"), say("Done.")])
    events = [x async for x in model.agent(tools=shop.tools).stream("Hi")]
    kinds = [type(x) for x in events if isinstance(x, Preview | CallPreview) and x.attempt == 1]
    assert kinds == sorted(kinds, key=[Preview, CallPreview].index)
    assert {*kinds} == {Preview, CallPreview}


async def test_with_on_answer_no_arguments_are_previewed(chat, shop):
    class Passing:
        def on_answer(self, text):
            return None

    chat.play([call("balance"), say("Done.")])
    events = [x async for x in chat.agent(tools=shop.tools, hooks=[Passing()]).stream("Hi")]
    assert events[-1].ok
    assert not [x for x in events if isinstance(x, CallPreview)]
