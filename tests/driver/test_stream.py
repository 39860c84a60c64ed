import gc

import pytest

from tests.support.shop import PAY, on_screen, quick
from turnstate import (
    CallFinished,
    CallPreview,
    CallStarted,
    Outcome,
    Preview,
    PreviewRetracted,
    Transition,
)
from turnstate.conversation.view import View
from turnstate.testing import cut, http_error, say, stream_error, truncate
from turnstate.transport.exchange import Exchange


async def watch(model, script, **settings):
    model.play(script)
    return [event async for event in model.agent(**settings).stream("Go.")]


async def test_the_events_of_a_tool_loop(model, shop):
    events = await watch(model, [PAY, say("Paid.")], tools=shop.tools)
    events = [event for event in events if not isinstance(event, CallPreview)]
    assert [e.dest if isinstance(e, Transition) else type(e) for e in events] == [
        *("generating", "pending_tool", CallStarted, CallFinished, "ready"),
        *("generating", Preview, Preview, "answered", "completed", Outcome),
    ]
    assert (events[2].call.state, events[3].call.result) == ("running", "paid 1000")


@pytest.mark.parametrize("spoil", [cut, stream_error, truncate])
async def test_the_preview_of_a_spoilt_response_is_retracted(model, spoil):
    events = await watch(model, [spoil(say("It is 4")), http_error(503), say("It is 42.")])
    assert PreviewRetracted("It is 4") in events
    assert on_screen(events) == events[-1].output == "It is 42."


async def test_the_preview_of_a_rejected_answer_is_retracted(model):
    events = await watch(
        model, [say("Paid!")], done_when=[lambda _: False], limits=quick(repairs=0)
    )
    assert (on_screen(events), events[-1].state) == ("", "rejected")


async def test_a_json_body_is_previewed_whole(model):
    assert on_screen(await watch(model, [say("Hello.").as_json()])) == "Hello."


@pytest.mark.parametrize("params", [{"store": True}, {"background": True}])
async def test_the_previews_add_up_across_a_retrieval(responses, params):
    for at in range(200, 700, 50):
        events = await watch(responses, [cut(say("It is 42."), at=at, stored=True)], params=params)
        assert on_screen(events) == events[-1].output == "It is 42."
        assert not any(isinstance(event, PreviewRetracted) for event in events)


async def test_a_run_leaves_no_request_for_the_garbage_collector(chat):
    chat.play([say("Hello.")])
    gc.collect()
    gc.disable()
    try:
        before = sum(type(x) in (View, Exchange) for x in gc.get_objects())
        assert (await chat.agent().run("Hi.")).ok
        assert sum(type(x) in (View, Exchange) for x in gc.get_objects()) <= before
    finally:
        gc.enable()
