import logging

import structlog

from tests.support.shop import PAY, play
from turnstate.testing import call, http_error, say

SCRIPT = [PAY + call("secret_name"), http_error(500, "secret error"), say("secret answer")]


async def test_each_transition_is_one_event_without_content(chat, shop):
    chat.play(SCRIPT)
    agent = chat.agent(tools=shop.tools, api_key="secret-key", instructions="secret rules")
    structlog.configure()
    try:
        with structlog.testing.capture_logs() as events:
            outcome = await agent.run("secret prompt", run_id="r1")
    finally:
        structlog.reset_defaults()
    assert [e["dest"] for e in events if e["machine"] == "chat"] == [t.dest for t in outcome.path]
    assert [e["dest"] for e in events if e.get("tool") == "pay"] == [
        "queued",
        "running",
        "succeeded",
    ]
    assert {event["run_id"] for event in events} == {"r1"}
    assert "secret" not in str(events)
    assert not any("cents" in str(event) or "paid" in str(event) for event in events)


async def test_a_library_prints_nothing(model, shop, capfd):
    await play(model, SCRIPT, tools=shop.tools)
    assert tuple(capfd.readouterr()) == ("", "")


async def test_standard_logging_gets_the_events_and_no_noise(chat, caplog):
    with caplog.at_level(logging.INFO):
        await play(chat, [say("Hi")])
    assert sum(record.name == "turnstate" for record in caplog.records) == 3
    assert not any(record.name.startswith("transitions") for record in caplog.records)
