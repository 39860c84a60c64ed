"""A conversation that outgrows its model's window."""

import json
from itertools import pairwise

import pytest

from tests.support.by_hand import Hand, trouble, wire
from tests.support.shop import PAY, quick, states
from tests.support.vendor import vendor_agent
from tests.support.windows import OVERFLOW, WINDOW, read, reading, size_of, within
from turnstate import Agent, Media, Model, UsageError, drop_results, receipt, summarise, tool
from turnstate.journal.view_changes import Compacted, NotCompacted, Span, SummaryAsked
from turnstate.protocols.faults import Fault
from turnstate.protocols.reply import Usage
from turnstate.run import events as e
from turnstate.testing import (
    ScriptedModel,
    call,
    cut,
    end_with,
    http_error,
    item,
    refuse,
    say,
    stream_error,
    think,
    truncate,
)

LONG = quick(turns=200, tool_calls=200)
NOTE = "Left out to save room"
FIXED = {"params": {"options": {"num_ctx": 4096}}}


def agent_on(model, **settings):
    settings = {"tools": [read], "limits": LONG, **settings}
    return model.agent(**settings, **FIXED if model.protocol == "ollama" else {})


def answered(model):
    return [request for request in model.requests if request.rendered]


@pytest.fixture
def writer():
    with ScriptedModel("chat", [say("They read pages.")]) as model:
        model.strategy = summarise(Model("chat:writer", base_url=model.base_url))
        yield model


async def test_a_run_ten_times_the_size_of_its_window(model, store):
    model.play(reading(21, size=6000))
    agent = agent_on(model, store=store, done_when=[receipt(read)])
    outcome = await agent.run("Read it all.", run_id="r")
    assert outcome.output == "Read."
    assert sum(len(x.result) for x in outcome.receipts) > 10 * WINDOW
    assert [x.text for x in outcome.transcript if x.role == "tool"] == [
        x.result for x in outcome.receipts
    ]
    assert all(x.results[-1].endswith("xxx") for x in answered(model)[1:])
    assert (await agent.runs.get("r")).history == outcome.history


async def test_it_compacts_in_large_steps_so_that_caches_keep_working(chat):
    chat.play(reading(60, window=40_000, size=1500))
    assert (await agent_on(chat).run("Read it all.")).ok
    histories = [request.history for request in answered(chat)]
    assert 0 < sum(then != now[: len(then)] for then, now in pairwise(histories)) <= 5


async def test_words_of_the_user_and_results_of_writes_stay(model):
    @tool(once="name")
    def save(name: str) -> str:
        return f"saved {name} ".ljust(2000, "y")

    steps = iter([call(save, name="a"), *(call(read, page=n) for n in range(6))])
    steps = iter([*steps, call(save, name="a"), say("Done.")])
    model.play(within(WINDOW, lambda _: next(steps)))
    outcome = await agent_on(model, tools=[read, save]).run(prompt := "z" * 2000)
    last = model.requests[-1]
    assert (last.results[0], NOTE in last.results[1]) == (outcome.receipts[0].result, True)
    assert prompt in json.dumps(last.history)
    assert outcome.calls[-1].state == "repeated"


async def test_facts_outlast_the_results_that_they_came_from(chat, shop, task_file):
    task = task_file(
        """
        facts:
          pages: {from: read, key: args.page}
        rules:
          has_read: {tools: [pay], require: "pages[0].startsWith('page 0')", says: Read first.}
        """
    )
    steps = iter([*(call(read, page=n) for n in range(6)), PAY, say("Paid.")])
    chat.play(within(WINDOW, lambda _: next(steps)))
    assert (await agent_on(chat, tools=[read, shop.pay], task=task).run("Go.")).ok
    assert (NOTE in chat.requests[-1].results[0], shop.paid) == (True, [1000])


async def test_keep_says_how_many_results_stay(chat):
    chat.play(reading(6, window=18_000))
    assert (await agent_on(chat, compact=drop_results(keep=2)).run("Go.")).ok
    assert [NOTE in x for x in chat.requests[-1].results] == [True] * 4 + [False] * 2


async def test_one_result_that_is_too_long_is_cut_until_it_fits(model):
    model.play(reading(1, size=45_000))
    outcome = await agent_on(model).run("Go.")
    assert (outcome.ok, len(outcome.receipts[0].result)) == (True, 45_000)
    assert model.requests[-1].results[0].startswith("page 0")
    assert "characters are left out" in model.requests[-1].results[0]


async def test_old_screenshots_go_too(messages):
    @tool(effect="read")
    def look(number: int):
        return Media("image/png", "QUJD" * 1000)

    steps = iter([*(call(look, number=n) for n in range(5)), say("Seen.")])
    messages.play(within(WINDOW, lambda _: next(steps)))
    assert (await agent_on(messages, tools=[look]).run("Go.")).ok


async def test_a_limit_compacts_before_the_server_objects(model):
    script = reading(12)
    model.play(lambda request: script(request).with_usage(size_of(request) // 4, 5))
    outcome = await agent_on(model, limits=quick(context_tokens=2500)).run("Go.")
    assert (outcome.ok, "compacting" in states(outcome)) == (True, True)
    assert max(map(size_of, model.requests)) < WINDOW


async def test_a_limit_that_cannot_be_met_costs_no_result(chat):
    chat.play(reading(2))
    outcome = await agent_on(chat, limits=quick(context_tokens=10)).run("z" * 400)
    assert (outcome.ok, chat.requests[-1].results[-1][-3:]) == (True, "xxx")
    assert "Cut:" not in chat.requests[-1].results[-1]


async def test_signed_reasoning_from_before_a_compaction_is_left_out(messages):
    steps = iter([*(think(f"thought {n}") + call(read, page=n) for n in range(5)), say("Read.")])
    messages.play(within(WINDOW, lambda _: next(steps)))
    assert (await agent_on(messages).run("Go.")).ok
    sent = json.dumps(messages.requests[-1].history)
    assert [f"thought {n}" in sent for n in range(5)] == [False] * 4 + [True]


async def test_what_the_server_has_compacted_is_left_alone(messages):
    own = item({"type": "compaction", "content": "So far."})
    script = [call(read, page=0), own + call(read, page=1), call(read, page=2), OVERFLOW, say("Ok")]
    messages.play(script)
    assert (await agent_on(messages).run("Go.")).ok
    last = messages.requests[-1]
    assert [NOTE in x for x in last.results] == [False, True, False]
    assert "So far." in json.dumps(last.history)


async def test_what_the_server_holds_is_not_built_on_after_a_compaction(responses):
    responses.play(reading(6))
    agent = vendor_agent(responses, tools=[read], server_state="previous_response_id")
    outcome = await agent.run("Go.")
    assert (outcome.ok, "previous_response_id" in responses.requests[-1].body) == (True, True)
    assert NOTE in responses.requests[-1].results[0]


async def test_when_nothing_fits_the_conversation_goes_on_with_other_settings(model, store, writer):
    model.play(within(WINDOW, lambda _: say("a" * 5000)))
    agent = agent_on(model, store=store)
    outcomes = [await agent.run(f"Question {n}?", conversation="c") for n in range(4)]
    assert [x.state for x in outcomes] == ["completed"] * 3 + ["incomplete"]
    assert "summarise(" in outcomes[-1].explanation
    other = await agent.with_(compact=writer.strategy).run("And now?", conversation="c")
    assert other.ok, other.explanation
    sent = json.dumps(model.requests[-1].history)
    assert ("They read pages." in sent, "Question 0" in sent, "And now?" in sent) == (1, 0, 1)
    assert "Question 0" in writer.requests[0].history[-1]["content"]
    model.play([say("Fine.")])
    await agent.run("Again?", conversation="c")
    assert "They read pages." in json.dumps(model.requests[0].history)
    assert len((await agent.conversations.get("c")).messages) == 11


async def test_none_turns_it_off(chat):
    chat.play(reading(6))
    outcome = await agent_on(chat, compact=None).run("Go.")
    assert states(outcome)[-2:] == ["generating", "incomplete"]


async def test_a_summary_has_its_own_cost_and_names_the_writes(model, writer, shop, store):
    steps = iter([PAY, *(call(read, page=n) for n in range(12)), say("Read.")])
    model.play(within(WINDOW, lambda _: next(steps)))
    writer.play([say("They read pages.").with_usage(700, 7)])
    agent = agent_on(model, tools=[read, shop.pay], compact=writer.strategy, store=store)
    await agent.run("Pay, then read.", run_id="r")
    outcome = await agent.runs.get("r")
    count = len(writer.requests)
    assert (outcome.ok, count > 1, len(outcome.summaries)) == (True, True, count)
    assert outcome.usage_by_model["chat:writer"] == Usage(700 * count, 7 * count)
    assert outcome.usage == sum(outcome.usage_by_model.values(), Usage())
    sent = json.dumps(model.requests[-1].history)
    assert ("Pay, then read." in sent, sent.count("They read"), "paid 1000" in sent) == (1, 1, 1)
    assert "They read pages." in writer.requests[-1].history[-1]["content"]


@pytest.mark.parametrize(
    "bad", [truncate(say("They re")), refuse(), cut(say("They re")), say("They re" * 9000)]
)
@pytest.mark.parametrize("has_another_way", [False, True])
async def test_a_summary_that_is_not_whole_is_never_used(chat, writer, bad, has_another_way):
    chat.play(reading(6))
    writer.play([bad])
    compact = [writer.strategy, *[drop_results()] * has_another_way]
    outcome = await agent_on(chat, compact=compact).run("Go.")
    assert outcome.state == ("completed" if has_another_way else "incomplete")
    assert not any("They re" in json.dumps(request.history) for request in chat.requests)
    assert "A summary was not used" in outcome.explanation
    assert outcome.summaries and not any(turn.in_history for turn in outcome.summaries)


async def test_a_summariser_with_a_smaller_window_is_given_less(chat, writer):
    chat.play(reading(30, size=500))
    writer.play(within(2500, lambda _: say("They read pages.")))
    assert (await agent_on(chat, compact=writer.strategy).run("Go.")).ok


async def test_a_long_result_crowds_no_message_out_of_a_summary(chat, writer):
    agent = agent_on(chat, compact=writer.strategy)
    wishes = [f"Wish {number}." + " Please." * 50 for number in range(20)]
    chat.play([say("Noted.")])
    for wish in wishes:
        await agent.run(wish, conversation="c")
    chat.play([call(read, page=0, size=11_000), say("Read.")])
    await agent.run("Read it.", conversation="c")
    chat.play(within(WINDOW, lambda _: say("Yes.")))
    assert (await agent.run("So?", conversation="c")).ok
    given = writer.requests[0].history[-1]["content"]
    assert [wish for wish in [*wishes, "Read it."] if wish not in given] == []
    assert (given.count("[Cut: "), len(given) < 16_000) == (1, True)


async def test_a_history_can_be_summarised(chat, writer):
    history = [{"role": role, "content": "old " * 2000} for role in ("user", "assistant")]
    chat.play(within(WINDOW, lambda _: say("Yes.")))
    assert (await agent_on(chat, compact=writer.strategy).run("So?", history=history)).ok


async def test_the_agents_own_name_means_its_own_server(chat):
    script = reading(6)
    chat.play(lambda request: script(request) if "tools" in request.body else say("Pages."))
    outcome = await agent_on(chat, compact=summarise(chat.name)).run("Go.")
    assert (outcome.ok, outcome.summaries[0].content.text) == (True, "Pages.")


async def test_a_fallback_writes_the_summary_in_an_outage(chat, ollama):
    script = reading(6)
    chat.play(lambda request: script(request) if "tools" in request.body else say("Pages."))
    ollama.play([http_error(402)])
    spare = Model(chat.name, base_url=chat.base_url)
    outcome = await agent_on(ollama, fallback=[spare], compact=summarise(ollama.name)).run("Go.")
    assert (outcome.ok, outcome.summaries[0].model) == (True, chat.name)


async def test_why_a_summary_failed_is_told(chat, writer):
    chat.play(reading(6))
    writer.play([http_error(401, "Wrong key.")])
    outcome = await agent_on(chat, compact=writer.strategy).run("Go.")
    assert "HTTP 401: Wrong key." in outcome.explanation


async def test_a_result_that_a_failed_run_never_showed_is_not_dropped(chat):
    chat.play(
        [call(read, page=0), call(read, page=1), http_error(400), OVERFLOW, OVERFLOW, say("Ok")]
    )
    first = await (agent := agent_on(chat)).run("Go.")
    assert (await agent.run("Again.", after=first)).ok
    assert [NOTE in result for result in chat.requests[-1].results] == [True, False]


async def test_a_branch_from_before_a_compaction_has_everything(chat):
    chat.play(reading(2))
    first = await (agent := agent_on(chat)).run("Go.")
    chat.play(reading(4))
    assert "compacting" in states(await agent.run("More.", after=first))
    chat.play([say("Hi.")])
    await agent.run("Other.", after=first)
    assert not any(NOTE in result for result in chat.requests[0].results)


@pytest.mark.parametrize(
    ("protocol", "overflow"),
    [
        ("chat", stream_error(type="context_length_exceeded")),
        ("messages", end_with("model_context_window_exceeded", say("Hm"))),
        ("ollama", end_with("length", say("Hm")).with_usage(4000, 96)),
    ],
)
async def test_a_window_that_fills_during_the_response(protocol, overflow):
    with ScriptedModel(
        protocol, [call(read, page=0), call(read, page=1), overflow, say("Ok")]
    ) as x:
        assert (await agent_on(x).run("Go.")).ok
        assert NOTE in x.requests[-1].results[0]
        x.play([overflow])
        assert (await agent_on(x, compact=None).run("Go.")).state == "incomplete"


def compacting(protocol="chat", **settings):
    return Hand(protocol, compact=[summarise("chat:w")], **settings)


@pytest.mark.parametrize("word", ["failed", "failed.x"])
@pytest.mark.parametrize("is_retrieved", [False, True])
def test_a_failed_response_can_be_an_overflow(word, is_retrieved):
    hand = compacting("responses").tell(*[trouble("stream_lost", "resp_1")] * is_retrieved)
    hand.tell(wire(word, error=Fault("No.", code="context_length_exceeded")))
    assert (hand.run.state, hand.asked) == ("compacting", ["Compact"])


def test_a_prompt_that_ollama_has_cut():
    hand = compacting().tell(wire("stop", answer="Hi", prompt_fit="cut"))
    assert hand.run.state == "compacting"
    assert hand.tell(NotCompacted()).run.state == "incomplete"


def test_an_overflow_after_a_servers_tool_may_have_acted_is_not_tried_again():
    error = trouble("stream_error", code="context_length_exceeded")
    assert compacting(tools=[{"type": "mcp"}]).tell(error).run.state == "incomplete"
    error = trouble("http_error", status=500, code="context_length_exceeded")
    assert compacting().tell(error).run.state == "compacting"


ASKED = SummaryAsked(0, 0, "chat:w", Span("n", 1), 500, 500, 1000)


def test_compacting_ends_even_if_it_keeps_crashing():
    hand = compacting().tell(trouble("http_error", status=400, code="context_length_exceeded"))
    assert hand.resume().asked == ["Compact"]
    for _ in range(23):
        assert hand.tell(ASKED).asked == ["Summarise"]
        hand.resume()
    assert hand.tell(ASKED).run.state == "incomplete"


@pytest.mark.parametrize(("trigger", "state"), [("cancel", "cancelled"), ("deadline", "exhausted")])
@pytest.mark.parametrize("events", [[], [ASKED]])
def test_a_stop_ends_it(trigger, state, events):
    hand = compacting().tell(trouble("http_error", status=400, code="context_length_exceeded"))
    assert hand.tell(*events, e.Stop(trigger), Compacted(0.5)).run.state == state
    assert not hand.run.edits.compactions


async def test_a_guard_of_your_own_that_fails(chat, tmp_path):
    def is_fine(outcome):
        raise OSError

    (machine := tmp_path / "own.yaml").write_text(
        "name: own\nextends: chat\nguards: [is_fine]\ntransitions:\n"
        "  - {source: compacting, trigger: not_compacted, conditions: is_fine, dest: failed}"
    )
    chat.play([OVERFLOW])
    outcome = await chat.agent(machine=machine, guards=[is_fine]).run("Go.")
    assert outcome.path[-1].trigger == "guard_failed"


@pytest.mark.parametrize("compact", [True, "drop", drop_results, [None], summarise(7)])
def test_what_is_no_strategy_is_refused(compact):
    with pytest.raises(UsageError):
        Agent("chat:m", compact=compact)
