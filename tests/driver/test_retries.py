import json
import socket
import time
from email.utils import formatdate

import pytest
import tenacity

from tests.support.shop import PAY, play, quick, states
from tests.support.troubled_tools import CHARGE, flaky
from turnstate import Agent, UsageError
from turnstate.driver import effects
from turnstate.testing import ScriptedModel, cut, end_with, http_error, say, stream_error

WITH_EFFECTS = {"tools": [{"type": "code_interpreter"}]}


@pytest.fixture
def waits(monkeypatch):
    """The waits that the driver works out. It then skips them."""
    found, seconds_for = [], effects.Effects._seconds_for

    def note(*arguments):
        found.append(seconds_for(*arguments))
        return 0

    monkeypatch.setattr(effects.Effects, "_seconds_for", note)
    return found


@pytest.mark.parametrize("status", [408, 409, 429, 500, 502, 503, 504, 529])
async def test_a_retry_after_a_write_never_repeats_it(model, shop, status):
    outcome = await play(model, [PAY, http_error(status), say("Paid.")], tools=shop.tools)
    assert (outcome.ok, shop.paid) == (True, [1000])
    assert model.requests[1].body == model.requests[2].body
    assert states(outcome).count("backing_off") == 1
    assert outcome.turns[1].error.status == status


async def test_retries_run_out_and_the_receipt_stays(model, shop):
    outcome = await play(model, [PAY, http_error(503)], tools=shop.tools, limits=quick(retries=2))
    assert (outcome.state, len(model.requests), shop.paid) == ("failed", 4, [1000])
    assert "Tools that succeeded: pay." in outcome.explanation


async def test_each_turn_has_its_own_retries(chat, shop):
    script = [http_error(429), PAY, http_error(429), say("Paid.")]
    assert (await play(chat, script, tools=shop.tools, limits=quick(retries=1, turns=2))).ok


@pytest.mark.parametrize("status", [400, 401, 402, 403, 404, 413, 422])
async def test_a_plain_no_is_not_retried(model, status):
    outcome = await play(model, [http_error(status, "Not like that.")])
    assert (outcome.state, len(model.requests)) == ("incomplete" if status == 413 else "failed", 1)
    assert f"HTTP {status}: Not like that." in outcome.explanation
    assert outcome.usage.unknown_attempts == 0


@pytest.mark.parametrize(
    ("protocol", "code"),
    [
        ("chat", "insufficient_quota"),
        ("responses", "project_spend_limit_exceeded"),
        ("messages", "enforced_spend_limit_reached"),
    ],
)
async def test_out_of_money_is_not_a_rate_limit(protocol, code):
    with ScriptedModel(protocol) as model:
        outcome = await play(model, [http_error(429, code=code)])
    assert (outcome.state, len(model.requests)) == ("failed", 1)


@pytest.mark.parametrize(("status", "word", "requests"), [(500, "false", 1), (400, "true", 2)])
async def test_the_servers_own_word_outranks_the_status(model, status, word, requests):
    await play(model, [http_error(status, headers={"x-should-retry": word}), say("Hi")])
    assert len(model.requests) == requests


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "7", "retry-after-ms": "1500"}, 1.5),
        ({"retry-after": "soon"}, 0),
        ({"retry-after": "nan"}, 0),
    ],
)
async def test_retry_after_is_honoured(model, waits, headers, seconds):
    assert (await play(model, [http_error(429, headers=headers), say("Hi")])).ok
    assert waits == [seconds]


async def test_retry_after_as_a_date(chat, waits):
    headers = {"retry-after": formatdate(time.time() + 100, usegmt=True)}
    await play(chat, [http_error(429, headers=headers), say("Hi")])
    assert 50 < waits[0] <= 100


async def test_a_very_long_wait_is_reported_instead(chat):
    outcome = await play(chat, [http_error(429, headers={"retry-after": "86400"})])
    assert (outcome.state, len(chat.requests)) == ("failed", 1)
    assert "86,400 seconds" in outcome.explanation


async def test_waits_double_up_to_a_ceiling(chat, waits):
    await play(chat, [http_error(503)], limits=quick(retries=7, backoff_seconds=1))
    assert [int(wait) for wait in waits] == [1, 2, 4, 8, 16, 16, 16]


async def test_an_error_inside_a_stream_is_regenerated(model, shop):
    outcome = await play(model, [stream_error(PAY), say("Hi")], tools=shop.tools)
    assert (outcome.output, shop.paid) == ("Hi", [])
    assert outcome.turns[0].generation.status == "failed"


@pytest.mark.parametrize("protocol", ["responses", "messages", "chat"])
async def test_errors_inside_a_stream_are_classed_by_type(protocol):
    with ScriptedModel(protocol) as model:
        outcome = await play(model, [stream_error(say("Hi"), type="invalid_request_error")])
    assert (outcome.state, len(model.requests)) == ("failed", 1)


@pytest.mark.parametrize(
    ("code", "state"),
    [
        ("server_error", "completed"),
        ("rate_limit_exceeded", "completed"),
        ("invalid_prompt", "failed"),
        ("context_length_exceeded", "incomplete"),
    ],
)
async def test_a_failed_response_under_http_200(responses, code, state):
    assert (await play(responses, [end_with(f"failed.{code}"), say("Hi")])).state == state


@pytest.mark.parametrize(
    ("step", "state"),
    [
        (cut(say("Hi")), "unknown_disconnect"),
        (http_error(500), "unknown_disconnect"),
        (stream_error(say("Hi")), "failed"),
        (http_error(429), "completed"),
        (http_error(529), "completed"),
    ],
)
async def test_with_server_effects_only_what_never_started_is_sent_again(model, step, state):
    assert (await play(model, [step, say("Hi")], params=WITH_EFFECTS)).state == state


@pytest.mark.parametrize("protocol", ["responses", "messages", "chat", "ollama"])
async def test_an_unreachable_server(protocol):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        secret_url = url.replace("//", "//ann:hunter2@")
        agent = Agent(f"{protocol}:m", base_url=secret_url, limits=quick(), params=WITH_EFFECTS)
        outcome = await agent.run("Hi")
    assert outcome.state == "failed"
    assert [turn.generation.status for turn in outcome.turns] == ["not_started"] * 4
    assert f"cannot connect to {url}" in outcome.explanation
    assert "hunter2" not in json.dumps(outcome.to_dict())


async def test_a_lost_response_stays_unknown_when_the_server_then_goes_down(model):
    assert (await play(model, [cut(say("Hi")), http_error(503)])).state == "unknown_disconnect"


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (tenacity.wait_fixed(2), [2, 2, 2]),
        (tenacity.wait_incrementing(1, 3), [1, 4, 7]),
        (tenacity.wait_chain(tenacity.wait_none(), tenacity.wait_fixed(5)), [0, 5, 5]),
        (lambda state: state.idle_for + 1, [1, 2, 4]),
        (lambda state: "Busy" in str(state.outcome.exception()), [1, 1, 1]),
    ],
)
async def test_any_wait_strategy_of_tenacity(chat, waits, strategy, expected):
    await play(chat, [http_error(503, "Busy.")], backoff=strategy)
    assert waits == expected


async def test_the_strategy_starts_afresh_for_each_turn_and_call(chat, waits):
    charge, _ = flaky(OSError(), OSError(), "ok", effect="idempotent")
    script = [http_error(503), http_error(503), CHARGE, http_error(503), say("Done.")]
    outcome = await play(chat, script, tools=[charge], backoff=tenacity.wait_incrementing(1, 1))
    assert (outcome.ok, waits) == (True, [1, 2, 1, 2, 1])


async def test_the_servers_own_wait_comes_before_the_strategy(chat, waits):
    script = [http_error(429, headers={"retry-after": "7"}), http_error(503), say("Hi")]
    await play(chat, script, backoff=tenacity.wait_incrementing(1, 1))
    assert waits == [7, 2]


@pytest.mark.parametrize("strategy", [lambda _: 1 / 0, lambda _: -1, lambda _: None])
async def test_a_broken_strategy_gives_way_to_the_default(chat, waits, caplog, strategy):
    settings = {"backoff": strategy, "limits": quick(backoff_seconds=1)}
    assert (await play(chat, [http_error(503), say("Hi")], **settings)).ok
    assert (int(waits[0]), "backoff_failed" in caplog.text) == (1, True)


@pytest.mark.parametrize(
    "strategy", [2, tenacity.wait_fixed, tenacity.Retrying(), tenacity.stop_after_attempt(1)]
)
def test_what_is_no_strategy_is_refused(chat, strategy):
    with pytest.raises(UsageError, match="wait strategy"):
        chat.agent(backoff=strategy)
