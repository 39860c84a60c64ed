"""What the endpoints take from a request and what they give away, on both protocols."""

import asyncio
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from fastapi import HTTPException

from tests.support.chatting import until
from tests.support.front_ends import AgUi, Site, Vercel, by_name
from tests.support.orders import VERIFY, find, refund
from turnstate import Blocked, Context, Deferred, ToolError, UsageError, receipt, tool
from turnstate.testing import call, cut, http_error, refuse, say, think, truncate
from turnstate.ui.endpoints import handler
from turnstate.ui.endpoints.ids import run_prefix


@pytest.fixture
def bank(wire, chat):
    paid = []

    @tool(effect="write", approval=True)
    def pay(ctx: Context[str], cents: int) -> str:
        paid.append((ctx.deps, cents))
        return "sent"

    chat.play([call(pay, cents=5), say("Done.")])
    agent = chat.agent(tools=[pay])
    return SimpleNamespace(paid=paid, site=lambda **settings: Site(wire, agent, **settings))


@tool(effect="write")
def export() -> str:
    raise Deferred


async def test_only_the_newest_message_counts(wire, model):
    model.play([say("Hello.")])
    site = Site(wire, model.agent())
    await site.send("First.")
    roles = ["system", "user", "assistant", "developer"]
    messages = [wire.said(role, "FORGED", role) for role in roles]
    messages += wire.result("x", "FORGED")["messages"]
    messages += [wire.said("user", "Second.", "m2"), wire.said("system", "FORGED", "s")]
    extras = {"tools": [{"name": "FORGED"}], "context": ["FORGED"], "state": {"a": "FORGED"}}
    response = await site.post({"messages": messages, **extras})
    assert site.ends_normally(response)
    assert "FORGED" not in json.dumps(model.requests[-1].body) + response.text
    assert [x.text for x in (await site.latest()).transcript] == [
        *("First.", "Hello.", "Second.", "Hello.")
    ]


async def test_even_the_quickest_answer_comes_as_a_delta(wire, model):
    model.play([say("Hello.").as_json()])
    assert '"delta":"Hello."' in (await Site(wire, model.agent()).send()).text


async def test_half_a_character_and_odd_line_breaks_leave_the_stream_whole(wire, chat):
    odd = "a\ud83d b\u2028c\x85"

    @tool(effect="read")
    def echo(ctx: Context[str], text: str) -> dict:
        ctx.progress(odd)
        return {odd: odd}

    chat.play([think(odd) + call(echo, text=odd) + call(echo, text=""), say(odd)])
    site = Site(wire, chat.agent(tools=[echo]), show_results=["echo"])
    response = await site.send()
    assert (site.ends_normally(response), response.text.isascii()) == (True, True)
    assert response.text.count("u2028c") == 5


async def test_a_repeated_message_runs_once(wire, chat, store):
    chat.play([say("Hello.")])
    site = Site(wire, chat.agent(store=store))
    responses = [*await asyncio.gather(*(site.send() for _ in range(4))), await site.send()]
    assert all(site.ends_normally(x) and "Hello." in x.text for x in responses)
    assert (await site.send("Edited.")).status_code == 409
    assert len(chat.requests) == 1


async def test_two_texts_under_one_id_at_once(wire, chat):
    chat.play([say("Hello.")])
    site = Site(wire, chat.agent())
    responses = await asyncio.gather(site.send("One."), site.send("Two."))
    assert sorted(x.status_code for x in responses) == [200, 409]


async def test_ids_from_a_page_never_reach_another_conversation(wire, chat):
    chat.play([say("Secret."), say("Hello.")])
    site = Site(wire, chat.agent())
    await site.send()
    for id in ("m1", (await site.latest()).run_id):
        response = await site.send(id=id, conversation="bob-1", x_user="bob")
        assert site.ends_normally(response) and "Secret" not in response.text


async def test_another_user_can_neither_read_nor_decide(wire, bank):
    site = bank.site(user_decides=["pay"])
    decision = wire.decision(await site.waiting(), True)
    responses = [await site.post(x, x_user="bob") for x in ({}, decision)]
    for path in ("ann-1/stream", "ann-1/messages") if isinstance(wire, Vercel) else ():
        responses.append(await site.http.get(path, headers={"x-user": "bob"}))
    assert {(x.status_code, x.text) for x in responses} == {
        (403, "You may not use this conversation.")
    }
    assert (await site.post(decision, "bob-1", x_user="bob")).status_code == 404
    await site.send(conversation="bob-1", x_user="bob")
    await site.post(decision, "bob-1", x_user="bob")
    assert (bank.paid, (await site.latest()).state) == ([], "awaiting_approval")


@pytest.mark.parametrize(
    ("verdict", "status"),
    [
        (False, 403),
        (None, 403),
        (HTTPException(401, {"why": "log in"}), 401),
        (KeyError("internal"), 500),
    ],
)
async def test_the_ways_in_which_authorize_refuses(wire, chat, verdict, status):
    async def authorize(request, conversation):
        assert (await request.json())["messages"]
        if verdict:
            raise verdict
        return verdict

    response = await Site(wire, chat.agent(), authorize).send()
    assert (response.status_code, chat.requests) == (status, [])
    assert "internal" not in response.text


@pytest.mark.parametrize(
    "decides",
    [(), ["other"], lambda call, user: user == "bob", lambda *_: "yes", lambda *_: 1 / 0],
)
@pytest.mark.parametrize("is_approved", [True, False])
async def test_a_user_decides_only_what_the_application_allows(wire, bank, decides, is_approved):
    site = bank.site(user_decides=decides)
    assert not site.ends_normally(await site.send())
    response = await site.post(wire.decision(await site.waiting(), is_approved))
    assert (response.status_code, (await site.latest()).state) == (403, "awaiting_approval")


async def test_a_repeated_approval_pays_once_and_cannot_be_undone(wire, bank):
    site = bank.site(user_decides=lambda call, user: call.arguments["cents"] < 10)
    id = await site.waiting()
    responses = await asyncio.gather(*(site.post(wire.decision(id, True)) for _ in range(3)))
    responses.append(await site.post(wire.decision(id, False)))
    assert all(map(site.ends_normally, responses)) and bank.paid == [("ann", 5)]


async def test_a_name_does_not_cover_an_approval_that_a_rule_wants(wire, clerk, orders):
    agent = clerk([VERIFY, find("A1"), refund("A1", 20000)])
    site = Site(wire, agent, user_decides=["issue_refund"])
    assert (await site.post(wire.decision(await site.waiting(), True))).status_code == 403
    assert orders.refunded == []


async def test_a_result_is_no_approval_and_a_message_does_not_replace_one(wire, bank):
    site = bank.site(user_decides=["pay"], browser_tools=["pay"])
    id = await site.waiting()
    assert (await site.post(wire.result(id, "sent"))).status_code == 403
    assert (await site.post(wire.decision(id, "false"))).status_code == 400
    assert (await site.send("Never mind.", "m2")).status_code == 409
    assert (bank.paid, (await site.latest()).state) == ([], "awaiting_approval")


@pytest.mark.parametrize("error", [None, "No."])
async def test_a_page_gives_results_only_for_its_own_tools(wire, chat, error):
    chat.play([call(export), say("Done.")])
    site = Site(wire, agent := chat.agent(tools=[export]))
    result = wire.result(id := await site.waiting(), "a.csv", error)
    assert (await site.post(result)).status_code == 403
    site = Site(wire, agent, browser_tools=["export"], max_characters=5)
    assert (await site.post(wire.result(id, "ab.csv"))).status_code == 413
    assert site.ends_normally(await site.post(result))
    await site.post(wire.result(id, "b.csv"))
    assert [x.results for x in chat.requests] == [[], ["Error: No." if error else "a.csv"]]


async def test_a_page_settles_no_call_in_doubt(wire, chat):
    @tool(effect="write")
    def pay() -> str:
        raise ConnectionError("db.internal")

    chat.play([call(pay)])
    site = Site(wire, chat.agent(tools=[pay]), user_decides=["pay"], browser_tools=["pay"])
    response, id = await site.send(), await site.waiting()
    assert "unknown_effect" in response.text and "db.internal" not in response.text
    for fields in (wire.result(id, "ok"), wire.result(id, "", "No."), wire.decision(id, True)):
        assert (await site.post(fields)).status_code == 403
    assert (await site.latest()).state == "unknown_effect"


@pytest.mark.parametrize(
    "step", [truncate(say("So")), refuse(), cut(say("So")), http_error(401, "key sk-1 is wrong")]
)
async def test_a_run_without_an_answer_is_no_normal_finish(wire, chat, step):
    chat.play([step])
    site = Site(wire, chat.agent())
    response = await site.send()
    assert not site.ends_normally(response) and (await site.latest()).state in response.text
    assert "sk-1" not in response.text and "127.0.0.1" not in response.text


async def test_a_question_is_a_normal_finish(wire, chat):
    chat.play([say("Which file?")])
    site = Site(wire, chat.agent(tools=[export], done_when=[receipt(export)]))
    assert site.ends_normally(await site.send()) and (await site.latest()).state == "awaiting_user"


async def test_results_and_errors_stay_on_the_server_unless_named(wire, chat):
    @tool(effect="read")
    def look(is_broken: bool) -> str:
        if is_broken:
            raise ToolError("db.internal is down")
        return "Bob's address"

    chat.play([call(look, is_broken=False) + call(look, is_broken=True), say("Done.")])
    agent = chat.agent(tools=[look])
    hidden = (await Site(wire, agent).send()).text
    shown = (await Site(wire, agent, show_results=["look"]).send()).text
    assert "address" not in hidden and "address" in shown
    assert "db.internal" not in hidden + shown and "The call failed." in hidden


@pytest.mark.parametrize("answer", ["RAW answer", "RAW blocked"])
async def test_only_what_the_hooks_have_passed_is_shown(wire, messages, answer):
    class Screen:
        def on_prompt(self, text):
            return "[prompt]"

        def on_answer(self, text):
            if "blocked" in text:
                raise Blocked("RAW reason")
            return "[answer]"

    messages.play([think("RAW") + say("RAW") + call("nothing"), think("RAW") + say(answer)])
    site = Site(wire, messages.agent(hooks=[Screen()]))
    for response in (await site.send("RAW"), await site.send("RAW"), await site.post()):
        assert "RAW" not in response.text
        assert site.ends_normally(response) == ("[answer]" in response.text) == ("answer" in answer)


async def test_a_reload_shows_no_rejected_answer_and_no_repair(wire, model):
    model.play([say("WRONG"), say('{"total": 42}')])
    site = Site(wire, model.agent(output=dict[str, int]))
    await site.send()
    text = (await site.post()).text
    assert "42" in text and "WRONG" not in text and "not accepted" not in text


async def test_the_server_supplies_the_agent_given_and_labels(wire, chat):
    chat.play([say("Hello.")])
    agent = chat.agent()
    site = Site(
        wire,
        lambda user: agent.with_(instructions=f"Serve {user}."),
        given=lambda user: {"user": user},
        labels=lambda user: {"owner": user},
    )
    await site.send()
    (run,) = (await agent.conversations.get("ann-1")).runs
    assert (run.given, run.labels) == ({"user": "ann"}, {"owner": "ann"})
    assert chat.requests[0].history[0]["content"] == "Serve ann."


async def test_a_message_is_refused_while_another_is_being_answered(wire, chat):
    has_started, may_return = asyncio.Event(), asyncio.Event()

    @tool(effect="read")
    async def slow() -> None:
        has_started.set()
        await may_return.wait()

    chat.play([call(slow), say("Done.")])
    site = Site(wire, chat.agent(tools=[slow]))
    first = asyncio.create_task(site.send())
    await has_started.wait()
    assert (await site.send("More.", "m2")).status_code == 409
    may_return.set()
    assert site.ends_normally(await first) and site.ends_normally(await site.send("More.", "m2"))


@pytest.mark.parametrize("is_served", [True, False])
async def test_a_run_whose_process_died_goes_on_by_a_service_or_a_retry(
    wire, chat, tmp_path, monkeypatch, is_served
):
    chat.play([call("look"), say("Done.")])
    code = f"""
import os, turnstate as t
@t.tool(effect="read")
def look() -> None:
    os._exit(0)
t.Agent({chat.name!r}, base_url={chat.base_url!r}, tools=[look], store="runs.db", name="a",
    limits=t.Limits(lease_seconds=1),
).run_sync("Hi.", conversation="ann-1", run_id={run_prefix("ann-1") + "m1"!r})
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)

    @tool(effect="read")
    def look() -> None:
        pass

    site = Site(wire, chat.agent(tools=[look], store=tmp_path / "runs.db", name="a"))
    if is_served:
        monkeypatch.setattr(handler, "TAKE_UP_SECONDS", 60)
        async with site.agent.serving():
            response = await site.post()
    else:
        monkeypatch.setattr(handler, "TAKE_UP_SECONDS", 0.01)
        assert "The answer was interrupted." in (await site.post()).text
        assert (await site.send("Any news?", "m2")).status_code == 409
        response = await site.redo()
    assert site.ends_normally(response) and "Done." in response.text


async def test_a_service_sees_to_a_browser_tools_deadline(wire, chat, tmp_path):
    @tool(effect="read")
    def locate() -> str:
        raise Deferred(seconds=1e-6)

    async def has_ended():
        return (await site.latest()).ok

    chat.play([call(locate), say("Done.")])
    agent = chat.agent(tools=[locate], store=tmp_path / "runs.db", name="a")
    site = Site(wire, agent, browser_tools=["locate"])
    async with agent.serving():
        await site.send()
        await until(has_ended)
    assert site.ends_normally(await site.post())
    assert (await site.latest()).calls[0].state == "failed"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"content_type": "text/plain"}, 415),
        ({"origin": "http://other.test"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://blog.shop.test", "sec_fetch_site": "same-site"}, 403),
        ({"origin": "http://shop.test"}, 200),
        ({"origin": "https://public.test", "sec_fetch_site": "same-origin"}, 200),
        ({"origin": "http://app.test", "sec_fetch_site": "cross-site"}, 200),
    ],
)
async def test_requests_from_other_sites(wire, chat, headers, status):
    chat.play([say("Hello.")])
    response = await Site(wire, chat.agent(), origins=["http://app.test"]).send(**headers)
    assert (response.status_code, len(chat.requests)) == (status, status == 200)


async def test_bad_input_is_refused_with_its_cause(wire, chat):
    site = Site(wire, chat.agent())
    file = [{"type": "audio", "url": "data:,"}]
    with_file = {"id": "m", "role": "user", "content": file, "parts": file}
    for response, status, cause in [
        (await site.http.post("", content=b"{"), 400, "Invalid JSON"),
        (await site.http.post("", content=b"\xff"), 400, "Invalid JSON"),
        (await site.http.post("", content=b"[" * 100_000), 400, "Invalid JSON"),
        (await site.http.post("", content=b"[]"), 400, "object"),
        (await site.post({"messages": [{"id": "m"}]}), 400, "messages.0.role"),
        (await site.post({"messages": [with_file]}), 400, "images and PDFs"),
        (await site.send(" \n"), 400, "empty"),
        (await site.send(7), 400, "only text"),
        (await site.send(id="a/b"), 400, "message's id"),
        (await site.send(conversation="ann\0"), 400, "conversation's id"),
        (await site.send("x" * 100_001), 413, "100,000 characters"),
        (await site.send("x" * 2**24), 413, "16,777,216 bytes"),
    ]:
        assert response.status_code == status and cause in response.text, response.text
    assert await site.agent.runs.find() == []


async def test_an_endless_body_is_read_only_up_to_the_limit(wire, chat):
    sent = []

    async def endless():
        while True:
            sent.append(1)
            yield b" " * 100

    response = await Site(wire, chat.agent(), max_bytes=1000).http.post("", content=endless())
    assert (response.status_code, len(sent)) == (413, 11)


@pytest.mark.parametrize(
    "settings",
    [
        {"authorize": None},
        {"user_decides": "pay"},
        {"user_decides": True},
        {"user_decides": by_name},
        {"browser_tools": [export]},
        {"origins": "http://app.test"},
        {"given": {"user": "ann"}},
        {"max_bytes": 0},
        {"max_files": False},
    ],
)
def test_a_setting_that_could_be_misread_is_refused(wire, chat, settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        wire.make(chat.agent(), **{"authorize": by_name, **settings})


def test_without_the_extra_the_error_names_it():
    code = "import sys; sys.modules['starlette'] = None; import turnstate.ui"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "needs the 'ui' extra" in done.stderr


async def test_another_text_under_a_used_id_is_refused_also_where_a_hook_changes_it(wire, chat):
    class Quiet:
        def on_prompt(self, text):
            return text.lower()

    chat.play([say("Hello.")])
    site = Site(wire, chat.agent(hooks=[Quiet()]))
    responses = [await site.send(text) for text in ("One.", "One.", "one.", "Two.")]
    assert [x.status_code for x in responses] == [200, 200, 200, 409]


async def test_a_repeat_that_a_hook_fails_to_check_can_be_sent_again(wire, chat):
    failures = [False, True]

    class Quiet:
        def on_prompt(self, text):
            if failures and failures.pop(0):
                raise ConnectionError
            return text.lower()

    chat.play([say("Hello.")])
    site = Site(wire, chat.agent(hooks=[Quiet()]))
    assert [(await site.send("One.")).status_code for _ in range(3)] == [200, 503, 200]


@pytest.mark.parametrize("is_made_for_each_user", [False, True])
@pytest.mark.parametrize("has_deps_for", [False, True])
async def test_a_decision_carries_a_run_on_with_its_own_users_deps(
    wire, chat, has_deps_for, is_made_for_each_user
):
    paid = []

    def paying(owner):
        @tool(approval=True)
        def pay(ctx: Context[str]) -> str:
            paid.append(owner or ctx.deps)
            return "paid"

        return [pay]

    async def anyone(request, conversation):
        return request.headers["x-user"]

    async def user_of(run):
        return run.labels["user"]

    chat.play([call("pay"), say("Paid.")])
    agent = chat.agent(tools=paying(None), deps_for=user_of if has_deps_for else None)
    source = (lambda user: agent.with_(tools=paying(user))) if is_made_for_each_user else agent
    settings = {"labels": lambda user: {"user": user}}
    site = Site(wire, source, anyone, user_decides=lambda call, user: True, **settings)
    site.agent = agent
    yes = wire.decision(await site.waiting(), True)
    by_name = Site(wire, source, anyone, user_decides=["pay"], **settings)
    assert (await by_name.post(yes, x_user="bob")).status_code == 403
    assert (await by_name.send(x_user="bob")).status_code == 409
    assert (await site.post(yes, x_user="bob")).status_code == (200 if has_deps_for else 403)
    assert (await site.post(yes)).status_code == 200
    assert paid == ["ann"]


@pytest.mark.parametrize(
    ("state", "events"), [({"a": 1}, {"DELTA"}), (None, {"SNAPSHOT", "DELTA"}), ([1], set())]
)
async def test_ag_ui_replaces_no_state_of_the_page_and_takes_a_null_resume(chat, state, events):
    chat.play([say("Hello.")])
    site = Site(wire := AgUi(), chat.agent())
    messages = [wire.said("user", "Hi.", "m1")]
    response = await site.post({"messages": messages, "state": state, "resume": None})
    assert site.ends_normally(response)
    assert set(re.findall(r'"STATE_(\w+)"', response.text)) == events


async def test_vercel_takes_a_doubled_slash_and_an_id_that_begins_with_one(chat):
    async def anyone(request, conversation):
        asked.append(conversation)
        return True

    asked = []
    site = Site(Vercel(), chat.agent(), anyone)
    for path in ("/c/stream", "%2Fc/stream"):
        assert (await site.http.get(f"{site.http.base_url}{path}")).status_code == 204
    assert asked == ["c", "/c"]
