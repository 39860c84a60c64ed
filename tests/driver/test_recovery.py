"""What happens after a response is lost."""

import asyncio

import pytest

from tests.support.shop import LOOK, PAY, play, quick, states
from turnstate import Preview, tool
from turnstate.testing import call, cut, end_with, queued, say, stall, truncate

BACKGROUND = {"background": True}
STORED = {"store": True}


async def test_a_regeneration_is_a_new_response_and_the_lost_one_stays_unknown(model, shop):
    script = [cut(call("pay", cents=10)), PAY.with_usage(5, 5), say("Paid.").with_usage(9, 1)]
    outcome = await play(model, script, tools=shop.tools)
    assert (outcome.ok, shop.paid) == (True, [1000])
    lost = outcome.turns[0]
    assert (lost.transport, lost.generation.status) == ("lost", "unknown")
    reported = 11 if model.protocol == "messages" else 0
    assert (lost.usage.total_tokens if lost.usage else 0) == reported
    assert (lost.actions, lost.in_history) == ([], False)
    assert (outcome.usage.total_tokens, outcome.usage.unknown_attempts) == (20 + reported, 1)


async def test_the_original_is_read_by_id(responses, shop):
    script = [cut(PAY, stored=True), say("Paid.")]
    outcome = await play(responses, script, tools=shop.tools, params=STORED)
    assert states(outcome)[:3] == ["generating", "retrieving", "pending_tool"]
    assert (shop.paid, len(responses.requests)) == ([1000], 2)
    assert responses.other_requests == ["GET /v1/responses/resp_1"]
    assert (outcome.turns[0].transport, outcome.usage.unknown_attempts) == ("retrieved", 0)


async def test_a_retrieved_response_is_judged_like_any_other(responses, shop):
    step = cut(truncate(PAY), stored=True)
    outcome = await play(
        responses, [step], tools=shop.tools, params=STORED, limits=quick(output_tokens=50)
    )
    assert (outcome.state, shop.paid) == ("incomplete", [])


async def test_a_404_proves_nothing(responses):
    params = {"tools": [{"type": "mcp", "server_label": "bank"}]}
    outcome = await play(responses, [cut(say("Sent"))], params=params | STORED)
    assert states(outcome) == ["generating", "retrieving", "unknown_disconnect"]
    assert (outcome.turns[0].generation.status, outcome.preview) == ("unknown", "Sent")


async def test_a_response_that_was_not_stored_is_not_asked_for(responses):
    assert (await play(responses, [cut(say("H")), say("Hi")])).ok
    assert responses.other_requests == []


async def test_an_original_that_the_disconnect_cancelled_is_regenerated(responses):
    script = [cut(end_with("cancelled"), stored=True), say("Hi")]
    assert (await play(responses, script, params=STORED)).output == "Hi"


async def test_a_foreground_response_is_not_polled_for_ever(responses):
    outcome = await play(
        responses,
        [cut(queued(say("Hi"), polls=99), stored=True)],
        params=STORED,
        limits=quick(retries=1),
    )
    assert (outcome.state, len(responses.other_requests)) == ("unknown_disconnect", 4)


@pytest.mark.parametrize(
    ("params", "state"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "completed"),
        ({"tools": [{"type": "file_search"}]}, "completed"),
        ({"tools": [{"type": "code_execution_20250825"}]}, "unknown_disconnect"),
        ({"tools": [{"type": "brand_new"}]}, "unknown_disconnect"),
        ({"mcp_servers": [{"name": "bank"}]}, "unknown_disconnect"),
    ],
)
async def test_no_regeneration_where_a_server_tool_may_have_had_effects(model, params, state):
    assert (await play(model, [cut(say("H")), say("Hi")], params=params)).state == state


async def test_a_background_job_is_polled(responses):
    outcome = await play(responses, [queued(say("Hi"), polls=9)], params=BACKGROUND)
    assert (outcome.output, len(responses.requests), len(responses.other_requests)) == ("Hi", 1, 10)


async def test_a_background_stream_is_resumed_after_its_last_event(responses):
    outcome = await play(responses, [cut(say("Hi"))], params=BACKGROUND)
    assert (outcome.output, len(responses.requests)) == ("Hi", 1)
    assert responses.other_requests == ["GET /v1/responses/resp_1?stream=true&starting_after=4"]


async def test_a_job_cancelled_on_the_server(responses):
    outcome = await play(responses, [queued(end_with("cancelled"))], params=BACKGROUND)
    assert (outcome.state, len(responses.requests)) == ("cancelled", 1)


@pytest.mark.parametrize(
    ("params", "sent"), [(BACKGROUND, ["POST /v1/responses/resp_1/cancel"]), ({}, [])]
)
async def test_cancelling_the_run_cancels_the_remote_job(responses, params, sent):
    responses.play([stall(say("Hi"))])
    events = responses.agent(params=params).stream("Go.")
    while not isinstance(await anext(events), Preview):
        pass
    await events.aclose()
    assert responses.other_requests == sent


async def test_running_out_of_time_while_polling_cancels_the_remote_job(responses):
    limits = quick(seconds=0.5, backoff_seconds=0.01)
    outcome = await play(
        responses, [queued(say("Hi"), polls=10**6)], params=BACKGROUND, limits=limits
    )
    assert outcome.state == "exhausted"
    assert "POST /v1/responses/resp_1/cancel" in responses.other_requests


@pytest.mark.parametrize("keep_alive", [False, True])
async def test_a_quiet_stream_is_given_up(model, shop, keep_alive):
    limits = quick(stall_seconds=0.3, retries=0)
    outcome = await play(
        model, [stall(PAY, keep_alive=keep_alive)], tools=shop.tools, limits=limits
    )
    assert (outcome.state, shop.paid) == ("unknown_disconnect", [])
    assert "Limits.stall_seconds" in outcome.explanation


async def test_a_server_that_keeps_the_body_open_after_the_ending_is_not_waited_for(ollama):
    assert (await play(ollama, [stall(say("Hi"), at=10**6)])).output == "Hi"


@pytest.mark.parametrize(("cleanly", "state"), [(False, "unknown_disconnect"), (True, "completed")])
async def test_a_chat_connection_that_breaks_before_the_usage_is_lost(chat, cleanly, state):
    await play(chat, [say("Hi")])
    rendered = chat.requests[0].rendered
    at = len(b"".join(rendered.content + rendered.ending[:1]))
    outcome = await play(chat, [cut(say("Hi"), at=at, cleanly=cleanly)], limits=quick(retries=0))
    assert outcome.state == state


async def test_an_early_read_is_on_record_though_its_response_is_lost(model, shop):
    @tool(effect="read")
    async def balance(account: str):
        await asyncio.sleep(0.1)
        return 42

    settings = {"tools": [balance, shop.pay], "early_reads": True, "limits": quick(retries=0)}
    outcome = await play(model, [cut(LOOK + PAY)], **settings)
    (turn,) = outcome.turns
    assert (outcome.state, turn.generation.status) == ("unknown_disconnect", "unknown")
    assert [(call.name, call.state, call.result) for call in turn.actions] == [
        ("balance", "succeeded", 42)
    ]
    assert (shop.paid, len(outcome.history)) == ([], 1)


async def test_an_early_read_runs_once_and_keeps_its_place(model, shop):
    script = [PAY + LOOK + LOOK, say("Done.")]
    assert (await play(model, script, tools=shop.tools, early_reads=True)).ok
    assert (shop.looked, model.requests[1].results) == (["main"] * 2, ["paid 1000", "42", "42"])


async def test_reads_wait_for_the_ending_by_default(model, shop):
    await play(model, [cut(LOOK)], tools=shop.tools)
    assert shop.looked == []


async def test_only_a_valid_read_that_needs_no_approval_starts_early(model, shop):
    guarded = tool(effect="read", approval=True, name="guarded")(shop.balance)
    step = cut(call(guarded, account="a") + call("balance", account=1))
    outcome = await play(model, [step], tools=[guarded, shop.balance], early_reads=True)
    assert (shop.looked, outcome.calls) == ([], [])


async def test_the_deadline_stops_an_early_read_that_outlasts_the_run(chat):
    @tool(effect="read")
    async def balance(account: str):
        await asyncio.Event().wait()

    limits = quick(retries=0, seconds=0.5)
    outcome = await play(chat, [cut(LOOK)], tools=[balance], early_reads=True, limits=limits)
    assert (outcome.state, outcome.calls[0].state) == ("unknown_disconnect", "failed")
