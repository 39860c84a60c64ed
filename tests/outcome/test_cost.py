import json

import genai_prices
import pytest

from tests.support.shop import LOOK, PAY, quick
from turnstate import Agent, Blocked, Limits, UsageError
from turnstate.testing import ScriptedModel, call, cut, http_error, raw, say

DONE = say("Done.")
MODELS = {"responses": "gpt-5", "chat": "gpt-5", "messages": "claude-sonnet-4-5"}


def priced(model, **settings):
    settings.setdefault("limits", quick())
    return Agent(f"{model.protocol}:{MODELS[model.protocol]}", base_url=model.base_url, **settings)


@pytest.mark.parametrize(
    ("protocol", "body"),
    [
        (
            "responses",
            {
                "id": "r",
                "status": "completed",
                "output": [{"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}],
                "usage": {
                    "input_tokens": 1000,
                    "input_tokens_details": {"cached_tokens": 600},
                    "output_tokens": 100,
                    "output_tokens_details": {"reasoning_tokens": 70},
                },
            },
        ),
        (
            "messages",
            {
                "stop_reason": "end_turn",
                "content": [{"type": "text", "text": "Hi"}],
                "usage": {
                    "input_tokens": 400,
                    "cache_read_input_tokens": 600,
                    "output_tokens": 100,
                    "output_tokens_details": {"thinking_tokens": 70},
                },
            },
        ),
        *(
            (
                "chat",
                {
                    "choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}],
                    "usage": {
                        "prompt_tokens": 1000,
                        "prompt_tokens_details": {"cached_tokens": 600},
                        "completion_tokens": completion,
                        "completion_tokens_details": {"reasoning_tokens": 70},
                        "total_tokens": 1100,
                    },
                },
            )
            for completion in (100, 30)
        ),
    ],
)
async def test_each_way_of_counting_comes_to_the_same(protocol, body):
    with ScriptedModel(protocol, [raw(json.dumps(body))]) as model:
        outcome = await priced(model).run("Hi")
    usage = outcome.usage
    assert (usage.input_tokens, usage.cached_tokens) == (1000, 600)
    assert (usage.output_tokens, usage.reasoning_tokens) == (100, 70)
    counted = genai_prices.Usage(input_tokens=1000, cache_read_tokens=600, output_tokens=100)
    listed = genai_prices.calc_price(counted, MODELS[protocol]).total_price
    assert outcome.cost == pytest.approx(float(listed))


@pytest.mark.parametrize(("first", "is_known"), [(cut(DONE), False), (http_error(429), True)])
async def test_a_lost_attempt_makes_the_cost_unknown(chat, first, is_known):
    chat.play([first, DONE])
    outcome = await priced(chat).run("Hi")
    assert (outcome.cost is not None, outcome.usage.cost > 0) == (is_known, True)


async def test_a_cost_limit_ends_the_run(chat, shop):
    chat.play([LOOK.with_usage(100_000, 10), PAY])
    outcome = await priced(chat, tools=shop.tools, limits=quick(cost=0.01)).run("Go.")
    assert (outcome.state, len(chat.requests)) == ("exhausted", 1)
    assert "Limits.cost" in outcome.explanation


@pytest.mark.parametrize("limit", [{"cost": 1}, {"total_tokens": 1000}])
async def test_a_budget_is_not_ignored_when_the_server_reports_no_usage(chat, shop, limit):
    chat.play([LOOK.with_usage(0, 0), PAY])
    outcome = await priced(chat, tools=shop.tools, limits=quick(**limit)).run("Go.")
    assert (outcome.state, shop.paid) == ("exhausted", [])


async def test_a_cost_limit_without_a_price_is_refused_at_the_start(model, chat):
    unpriced = model.agent().as_tool("helper")
    for agent in (
        model.agent(limits=quick(cost=1)),
        priced(chat, tools=[unpriced], limits=quick(cost=1)),
    ):
        with pytest.raises(UsageError, match="no price is known for 'scripted'"):
            await agent.run("Hi", run_id="r")
        assert await agent.runs.find() == model.requests == chat.requests == []


async def test_what_a_cut_stream_reported_counts_towards_a_budget(messages):
    messages.play([cut(say("I will")).with_usage(1000, 10)])
    outcome = await messages.agent(limits=Limits(total_tokens=1500, backoff_seconds=0)).run("Go.")
    assert (outcome.state, len(messages.requests)) == ("exhausted", 2)
    assert (outcome.usage.input_tokens, outcome.usage.unknown_attempts) == (2000, 2)


@pytest.mark.parametrize("inner_case", ["asks nothing", "is partly unpriced"])
async def test_a_cost_is_known_just_when_every_requests_is(chat, inner_case):
    class Closed:
        def on_prompt(self, text):
            raise Blocked("Closed.")

    def priced(**settings):
        return Agent("chat:gpt-4o", base_url=chat.base_url, **settings)

    if inner_case == "asks nothing":
        chat.play([call("inner", prompt="Go."), say("Done.")])
        inner = priced(hooks=[Closed()])
    else:
        chat.play([call("inner", prompt="Go."), call("free", prompt="Go."), say("Done.")])
        inner = priced(tools=[chat.agent().as_tool("free", "Is free.")])
    outcome = await priced(tools=[inner.as_tool("inner", "Helps.")]).run("Go.")
    assert outcome.usage.cost > 0
    assert outcome.cost == (outcome.usage.cost if inner_case == "asks nothing" else None)
