"""The console over HTTP. Its scripts are tested in a browser."""

import asyncio
import html
import json
import re
from collections import Counter
from functools import partial
from types import SimpleNamespace

import httpx2
import pytest

from tests.support import front_ends, helpdesk
from tests.support.chatting import until
from tests.support.command_line import invoke
from tests.support.faulty_store import FaultyStore, entering
from tests.support.till import ask
from turnstate import Context, Limits, Runs, StoreError, diagram, report, tool
from turnstate.reporting.rendering import when
from turnstate.testing import call, say, stall
from turnstate.ui.console.actions import Actions
from turnstate.ui.console.pages import Pages
from turnstate.ui.console.server import console


class Site:
    def __init__(self, agent, ledger, *, can_act=True, **settings):
        self.agent, self.ledger = agent, ledger
        actions = Actions(agent, **settings) if can_act else None
        app = console(Pages(agent._runtime.store, actions, lambda _: False), actions, "secret")
        transport = httpx2.ASGITransport(app)
        self.client = httpx2.AsyncClient(transport=transport, base_url="http://localhost:1/secret/")

    async def page(self, path):
        return html.unescape((await self.client.get(path)).raise_for_status().text)

    async def listed(self, path):
        return re.findall(r'<li><a href="./\w+\?id=([^"]+)', await self.page(path))

    async def post(self, path, **fields):
        response = await self.client.post(path, data=fields)

        async def is_still():
            return not any(run.has_owner for run in await self.agent.runs.find())

        await until(is_still)
        return response


@pytest.fixture
def site(ollama, store, tmp_path, monkeypatch):
    monkeypatch.setenv("HELPDESK_LEDGER", str(ledger := tmp_path / "ledger"))
    ledger.touch()
    ollama.play(helpdesk.Obedient())
    return Site(helpdesk.make(ollama.base_url, store=store), ledger)


@pytest.mark.parametrize(
    ("text", "choices", "state", "ledger"),
    [
        ("refund 5", [("approve", "")], "completed", "A-1042 5"),
        ("refund 5", [("deny", "No.")], "completed", ""),
        ("refund 5", [("edit", '{"order_id": "A-1042", "cents": 4}')], "completed", "A-1042 4"),
        ("refund 5", [("cancel", "")], "cancelled", ""),
        ("refund 13", [("approve", ""), ("applied", "")], "completed", "A-1042 13"),
        (
            "refund 13",
            [("approve", ""), ("cancel", ""), ("not-applied", "")],
            "cancelled",
            "A-1042 13",
        ),
        ("export", [("result", "file.csv")], "completed", ""),
        ("export", [("error", "")], "completed", ""),
    ],
)
async def test_each_choice(site, text, choices, state, ledger):
    for _ in range(2):
        await site.post("send", conversation="c", run="r", text=text)
    for choice, value in choices:
        assert await site.listed("") == ["r"]
        form = re.search(rf'id="{choice}-([^"]+)"', await site.page("chat?id=c"))
        response = await site.post("act", run="r", call=form[1], choice=choice, value=value)
        assert response.status_code == 204, response.text
    (run,) = await site.agent.runs.find()
    assert (run.state, site.ledger.read_text().strip(), await site.listed("")) == (
        state,
        ledger,
        [],
    )


async def test_a_refusal_names_its_cause_and_changes_nothing(site):
    (asked,) = (await site.agent.run("refund 5", conversation="c", run_id="r")).waiting
    for path, fields, status, cause in [
        ("act", {"choice": "edit", "value": "{"}, 400, "not valid JSON"),
        ("act", {"choice": "edit", "value": "{}"}, 400, "Invalid arguments"),
        ("act", {"choice": "other"}, 400, "no choice"),
        ("act", {"choice": "approve", "run": "nobody"}, 404, "no run"),
        ("send", {"run": "s", "conversation": "c", "text": "Hi"}, 409, "waits"),
        ("send", {"run": "s", "conversation": "d", "text": "x" * 2**20}, 413, "1 MiB"),
    ]:
        response = await site.post(path, **{"run": "r", "call": asked.id, **fields})
        assert (response.status_code, cause in response.text) == (status, True), response.text
    assert [run.state for run in await site.agent.runs.find()] == ["awaiting_approval"]


@pytest.mark.parametrize(
    ("prefix", "headers"),
    [
        ("http://localhost:1/", {}),
        ("http://localhost:1/secre/", {}),
        ("http://localhost:1/s%C3%A9cret/", {}),
        ("", {"host": "rebound.example:1"}),
        ("", {"origin": "https://other.example"}),
        ("", {"origin": "http://localhost:2"}),
        ("", {"origin": "null"}),
    ],
)
async def test_nobody_else_can_read_or_act(site, prefix, headers):
    (asked,) = (await site.agent.run("refund 5", run_id="r")).waiting
    fields = {"run": "r", "call": asked.id, "choice": "approve"}
    assert (await site.client.get(f"{prefix}runs", headers=headers)).status_code == 403
    assert (await site.client.post(f"{prefix}act", data=fields, headers=headers)).status_code == 403
    assert site.ledger.read_text() == ""
    policy = (await site.client.get("runs")).headers["content-security-policy"]
    assert "frame-ancestors 'none'" in policy


async def test_without_an_agent_it_only_looks(site):
    await site.agent.run("refund 5", conversation="c", run_id="r")
    looking = Site(site.agent, None, can_act=False)
    for path in ("run?id=r", "chat?id=c"):
        page = await looking.page(path)
        assert ("resume_sync('r', approve=" in page, 'method="post"' in page) == (True, False)
    assert (
        await looking.client.post("act", data={"run": "r", "choice": "cancel"})
    ).status_code == 404


async def test_listings_are_filtered_and_paged(site, monkeypatch):
    monkeypatch.setattr("turnstate.ui.console.listings.PAGE_SIZE", 2)
    for number in range(5):
        labels = {"user": "ab"[number % 2]}
        await site.agent.run(
            "refund 5", run_id=f"{number}", conversation=f"{number}", labels=labels
        )
    for path in ("runs?label=user%3Da", "conversations?label=user%3Da&agent=helpdesk"):
        assert await site.listed(path) == ["4", "2"]
        older = re.search(r'href="([^"]+)" rel="next"', await site.page(path))[1]
        assert await site.listed(path.partition("?")[0] + older) == ["0"]
    assert await site.listed(re.search(r'href="([^"]+)" rel="next"', await site.page(""))[1]) == [
        "2",
        "1",
    ]
    assert await site.listed("runs?state=completed") == []
    for path in ("runs?before=x", "?before=x", "runs?label=user", "run?id=%00", "run?id=nobody"):
        assert (await site.client.get(path)).status_code in (400, 404)


async def test_a_write_in_doubt_comes_first_in_the_inbox(site, monkeypatch):
    monkeypatch.setattr("turnstate.ui.console.listings.PAGE_SIZE", 2)
    (asked,) = (await site.agent.run("refund 13", run_id="doubt")).waiting
    await site.agent.resume("doubt", approve=[asked.id])
    for name in "abc":
        await site.agent.run("refund 5", run_id=name)
    assert await site.listed("") == ["doubt", "c"]
    next_page = re.search(r'href="([^"]+)" rel="next"', await site.page(""))[1]
    assert await site.listed(next_page) == ["b", "a"]


async def test_no_message_is_taken_for_another_agents_conversation(site):
    await site.agent.with_(name="billing").run("Hi", conversation="c", run_id="r")
    refused = await site.post("send", conversation="c", run="s", text="Hi")
    assert (refused.status_code, "belongs to the agent billing" in refused.text) == (400, True)
    assert await site.listed("runs") == ["r"]


async def test_a_page_notes_a_deadline_and_offers_no_late_approval(chat, task_file, monkeypatch):
    @tool
    def pay() -> str:
        return "paid"

    rule = "{tools: [pay], require: 'false', else: approval, within: 1h}"
    chat.play([call(pay)])
    site = Site(chat.agent(tools=[pay], task=task_file(f"rules: {{ask: {rule}}}")), None)
    (asked,) = (await site.agent.run("Pay.", conversation="c")).waiting
    assert f'data-deadline="{asked.deadline}"' in await site.page("chat?id=c")
    monkeypatch.setattr("turnstate.choices.time", SimpleNamespace(time=lambda: asked.deadline))
    page = await site.page("chat?id=c")
    assert re.findall(r'name="choice" value="([\w-]+)"', page) == ["resume", "cancel"]
    assert (">overdue<" in page, 'data-deadline="' in page) == (True, False)


async def test_an_approval_that_came_too_late_is_listed_as_expired(site, task_file):
    rule = "{tools: [issue_refund], require: 'false', else: approval, within: 1s}"
    await site.agent.run("refund 5", conversation="other")
    hasty = site.agent.with_(task=task_file(f"rules: {{ask: {rule}}}"))
    await hasty.run("refund 5", conversation="late", run_id="late")
    await until(partial(site.listed, "?state=expired"))
    for listing in ("", "runs", "conversations"):
        assert await site.listed(f"{listing}?state=expired") == ["late"]
        assert await site.listed(f"{listing}?state=overdue") == []


async def test_an_interrupted_run_is_in_the_inbox_and_can_be_resumed(ollama, durable):
    ollama.play(helpdesk.Obedient())
    site = Site(
        helpdesk.make(ollama.base_url, store=FaultyStore(durable, entering("answered"))), None
    )
    with pytest.raises(StoreError):
        await site.agent.run("Hi", run_id="r")
    assert "interrupted" in await site.page("")
    await site.agent._runtime.store.chores("helpdesk").note_obstacle("r", "A tool is missing.")
    assert "a service could not resume it" in await site.page("")
    assert "could not resume it. A tool is missing." in await site.page("run?id=r")
    await site.post("act", run="r", choice="resume")
    assert (await site.agent.runs.get("r")).ok


async def test_a_page_is_sent_again_only_when_it_has_changed(site):
    async def news(version):
        return (await site.client.get("chat?id=c&new=1", headers={"x-version": version})).json()

    empty = await news("")
    assert (await news(empty["version"]))["html"] is None
    await site.agent.run("<b>Hi</b>", conversation="c")
    assert "You said: &lt;b&gt;Hi" in (await news(empty["version"]))["html"]


async def test_how_often_each_edge_was_taken(site):
    for number, text in enumerate(["Hi", "lose", "refund 5"]):
        await site.agent.run(text, run_id=str(number))
    counts = await site.agent.runs.count_steps()
    edges = json.loads(diagram("ollama", "json", counts=counts))["edges"]
    taken = {(x["source"], x["dest"]): x["count"] for x in edges if x["count"]}
    assert (taken["ready", "generating"], taken["generating", "backing_off"]) == (5, 1)
    assert sum(taken.values()) == sum(n for (name, *_), n in counts.items() if name == "ollama")
    assert counts["refunds", "unseen", "open"] == counts["call", "running", "succeeded"] == 1
    page = await site.page("machines")
    assert ("5 times" in page, "is reached only through" in page) == (True, True)
    assert "1 time" in await site.page("machines?name=refunds")


async def test_a_task_file_is_counted_apart_from_a_shipped_machine_of_its_name(site, task_file):
    task = task_file(helpdesk.TASK.read_text().replace("name: refunds", "name: call"))
    await site.agent.with_(task=task).run("refund 5")
    counts = await site.agent.runs.count_steps()
    assert (counts["task:call", "unseen", "open"], counts["call", "unseen", "open"]) == (1, 0)
    assert "1 time" in diagram(task, counts=counts)


def test_the_command_listens_on_loopback_with_a_token(ollama, tmp_path):
    ollama.play(helpdesk.Obedient())
    helpdesk.make(ollama.base_url, store=(store := tmp_path / "runs.db")).run_sync("Hi there")
    assert "1 time" in invoke("diagram", "ollama", "--counts", "--store", str(store)).stdout
    assert Runs(store).count_steps_sync()["ollama", "answered", "completed"] == 1
    with helpdesk.console_process("--store", store) as address:
        assert re.fullmatch(r"http://127.0.0.1:\d+/[\w-]{32}/", address)
        assert "Hi there" in httpx2.get(f"{address}runs", trust_env=False, timeout=60).text


async def test_many_inner_runs_do_not_make_a_run_at_work_look_interrupted(chat, ollama):
    started, may_end = asyncio.Event(), asyncio.Event()

    async def ship() -> str:
        started.set()
        return str(await may_end.wait())

    asks = [call("desk", prompt=str(number)) for number in range(51)]
    chat.play([sum(asks[1:], asks[0]), call(ship), say("Done.")])
    ollama.play([say("Fine.")])
    site = Site(
        chat.agent(
            tools=[ollama.agent().as_tool("desk"), ship], limits=Limits(turns=99, tool_calls=99)
        ),
        None,
    )
    running = asyncio.create_task(site.agent.run("Go.", conversation="c"))
    await started.wait()
    page = await site.page("chat?id=c")
    may_end.set()
    assert (await running).ok
    assert re.findall(r'name="choice" value="([\w-]+)"', page) == ["cancel"]


async def test_a_chat_shows_no_text_that_on_answer_has_not_seen(chat):
    class Passing:
        def on_answer(self, text):
            return None

    @tool(effect="read", ends=True)
    def final() -> str:
        return "Screened."

    chat.play([say("Beside the call.") + call(final)])
    site = Site(chat.agent(tools=[final], hooks=[Passing()]), None)
    await site.agent.run("Go.", conversation="c")
    page = await site.page("chat?id=c")
    assert ("Screened." in page, "Beside the call." in page) == (True, False)


async def test_arguments_can_be_told_apart_and_edited_as_they_are(chat):
    @tool(approval=True)
    def note(text: str, flag: str, is_set: bool) -> str:
        return ""

    chat.play(
        [call(note, **(arguments := {"text": "a\x85\x7f", "flag": "false", "is_set": False}))]
    )
    site = Site(chat.agent(tools=[note]), None)
    await site.agent.run("Go.", conversation="c")
    page = await site.page("chat?id=c")
    assert json.loads(re.search(r">({.*})</textarea>", page)[1]) == arguments
    assert ('>"false"<' in page, ">false<" in page) == (True, True)


async def test_nobody_elses_run_gets_the_consoles_deps_or_given(chat):
    paid_as = []

    @tool(effect="write", approval=True)
    def pay(ctx: Context[str]) -> str:
        paid_as.append(ctx.deps)
        return "paid"

    async def deps_of(conversation):
        return conversation.partition(":")[0]

    chat.play([call(pay), say("Done.")])
    agent = chat.agent(tools=[pay])
    waiting = await agent.run("Pay.", conversation="bob:1", deps="bob")
    approval = {"run": waiting.run_id, "call": waiting.waiting[0].id, "choice": "approve"}
    fixed, given = Site(agent, None, deps="ann"), Site(agent, None, options={"given": {"a": 1}})
    assert "--deps-for" in (await fixed.post("act", **approval)).text
    assert "--given" in (await given.post("send", run="r", conversation="bob:1", text="Hi")).text
    await Site(agent, None, deps_for=deps_of).post("act", **approval)
    chat.play([call(pay), say("Done.")])
    await fixed.post("send", run="own", conversation="new", text="Pay.")
    own = (await agent.runs.get("own")).waiting[0].id
    await fixed.post("act", run="own", call=own, choice="approve")
    assert paid_as == ["bob", "ann"]


async def test_terminating_the_console_hands_over_the_runs_that_it_drives(ollama, tmp_path):
    ollama.play(model := helpdesk.Obedient())
    options = "--agent", helpdesk.agent_file(tmp_path, ollama.base_url), "--store", tmp_path / "db"
    with helpdesk.console_process(*options) as address:
        fields = {"run": "r", "conversation": "c", "text": "stall"}
        httpx2.post(f"{address}send", data=fields, timeout=60, trust_env=False).raise_for_status()
    agent = helpdesk.make(ollama.base_url, store=tmp_path / "db")
    assert [run.run_id for run in await agent.runs.find(due="interrupted")] == ["r"]
    model.may_answer.set()
    async with agent.serving():

        async def is_answered():
            return (await agent.runs.get("r")).ok

        await until(is_answered)


async def test_a_doubt_is_settled_after_its_run_has_ended(till):
    till.trouble, site = "errs", Site(till.agent("fact"), None)
    await ask(site.agent)
    last, call_id = (
        await ask(site.agent, "hello"),
        (await site.agent.conversations.get("c")).doubts[0].id,
    )
    for path in ("chat?id=c", f"run?id={last.run_id}"):
        assert (await site.page(path)).count(f'id="not-applied-{call_id}"') == 1
    await site.post("act", run=last.run_id, call=call_id, choice="not-applied")
    assert "not-applied-" not in await site.page("chat?id=c")


async def test_the_agents_deps_for_says_whose_conversation_it_is(chat):
    paid_as = []

    @tool(approval=True)
    def pay(ctx: Context[str]) -> str:
        paid_as.append(ctx.deps)
        return "paid"

    async def user_of(run):
        return run.labels["user"]

    def instructions(deps):
        return f"You talk to {deps}."

    chat.play([call(pay), say("Paid.")])
    agent = chat.agent(tools=[pay], instructions=instructions, deps_for=user_of)
    bob = {"labels": {"user": "bob"}, "given": {"user": "bob"}}
    waiting = await agent.run("Pay.", conversation="c", deps="bob", **bob)
    site = Site(agent, None, deps="ann", options={"labels": {"user": "ann"}})
    await site.post("act", run=waiting.run_id, call=waiting.waiting[0].id, choice="approve")
    await site.post("send", run="next", conversation="c", text="Thanks.")
    outcome = [x async for x in agent.attach("next")][-1]
    assert (paid_as, outcome.labels, outcome.given) == (["bob"], *bob.values())
    assert "You talk to bob." in str(chat.requests[-1].body)


@pytest.fixture
def asking(site, ollama, store):
    return Site(helpdesk.make_asking(ollama.base_url, store=store), site.ledger)


async def test_a_typed_yes_answers_only_the_question_that_its_page_showed(asking):
    await asking.post("send", conversation="c", run="r", text="refund 5")
    page = await asking.page("chat?id=c")
    assert helpdesk.QUESTION.format(5) in page
    assert re.findall(r'data-choice="([\w-]+)" data-w', page) == ["approve", "deny", "cancel"]
    early = await asking.post("send", conversation="c", run="early", text="yes")
    assert (early.status_code, asking.ledger.read_text()) == (400, "")
    (question,) = re.findall(r'data-question="([^"]+)"', page)
    for _ in range(2):
        await asking.post("send", conversation="c", run="y", text="yes", question=question)
    assert asking.ledger.read_text() == "A-1042 5\n"
    page = await asking.page("chat?id=c")
    assert re.findall(r'<pre class="prose">(yes|Refunded 5 cents.)<', page)[0] == "yes"
    assert (page.count('"prose">yes<'), 'data-question="' in page) == (1, False)


async def test_the_answer_after_a_typed_yes_streams_to_the_chat_and_the_run(asking, ollama):
    await asking.post("send", conversation="c", run="r", text="refund 5")
    (question,) = re.findall(r'data-question="([^"]+)"', await asking.page("chat?id=c"))
    ollama.play([stall(say("It is on its w"), keep_alive=True)])
    fields = {"conversation": "c", "run": "y", "text": "yes", "question": question}
    await asking.client.post("send", data=fields)

    async def shows_draft(path):
        news = await asking.client.get(path, headers={"x-version": ""})
        return "It is on its w" in str(news.json()["draft"])

    for path in ("chat?id=c", "run?id=r"):
        await until(partial(shows_draft, path))
    await asking.post("act", run="r", choice="cancel")


async def test_the_inbox_is_a_roles_queue_and_a_decision_names_who_took_it(asking):
    async def approve(role, by):
        (waiting,) = (await asking.agent.runs.get("r")).waiting
        return await asking.post(
            "act", run="r", call=waiting.id, choice="approve", role=role, by=by
        )

    await asking.post("send", conversation="c", run="r", text="refund 1500")
    await asking.post("send", conversation="d", run="s", text="refund 5")
    assert (await approve("", "Ann")).status_code == 400
    await approve("user", "")
    assert await asking.listed("?needs=supervisor") == ["r"]
    assert await asking.listed("?needs=user") == ["s"]
    assert "needs supervisor" in await asking.page("")
    await approve("supervisor", "Ann")
    decisions = (await asking.agent.runs.get("r")).calls[-1].decisions
    assert [(x.by, x.role) for x in decisions] == [(None, "user"), ("Ann", "supervisor")]
    assert "approved by Ann as supervisor" in await asking.page("run?id=r")
    assert asking.ledger.read_text() == "A-1042 1500\n"


def places(page, *texts):
    return [page.index(text) for text in texts]


@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("is_typed", [False, True])
async def test_each_page_shows_the_question_the_yes_and_then_the_write(
    asking, chat, is_inner, is_typed
):
    if is_inner:
        clerk = asking.agent.with_store(None).as_tool()
        chat.play([call("helpdesk", prompt="refund 5"), say("Done.")])
        asking = Site(chat.agent(tools=[clerk]), asking.ledger)
    agent = asking.agent
    asked = await agent.run("refund 5", conversation="c", run_id="r")
    if is_typed:
        done = await agent.run("yes", conversation="c")
    else:
        done = await agent.resume("r", approve=[asked.waiting[0].id], by="Ann", role="user")
    yes = '"prose">yes<' if is_typed else "<i>Confirmed "
    for page in (await asking.page("chat?id=c"), await asking.page("run?id=r"), report(done)):
        order = places(page, "Shall I go ahead?", yes, f'id="call-{done.calls[-1].id}"')
        assert order == sorted(order)
        assert page.count(f'id="call-{done.calls[-1].id}"') == 1
        assert page.count("bubble user chosen") == (0 if is_typed else 1)


async def test_a_no_by_button_is_a_line_of_the_chat(asking):
    asked = await asking.agent.run("refund 5", conversation="c", run_id="r")
    await asking.post("act", run="r", call=asked.waiting[0].id, choice="deny", role="user")
    assert "Declined issue_refund." in await asking.page("chat?id=c")


async def test_a_waiting_call_shows_what_the_rules_saw_after_an_edit(asking):
    await asking.agent.run("refund 1900", conversation="c", run_id="r")
    waits = await asking.agent.run("yes", conversation="c")
    edit = {waits.waiting[0].id: {"order_id": "A-1042", "cents": 1500}}
    await asking.agent.resume("r", edit=edit, role="supervisor")
    assert set(re.findall(r"it saw args.cents = (\d+)", await asking.page("chat?id=c"))) == {"1500"}


async def test_a_typed_yes_is_not_counted_as_a_run(asking):
    await asking.agent.run("refund 5", conversation="c")
    done = await asking.agent.run("yes", conversation="c")
    counts = await asking.agent.runs.count_steps()
    own = {(source, dest): n for (name, source, dest), n in counts.items() if name == "ollama"}
    assert own == Counter((step.source, step.dest) for step in done.path)


async def test_an_inbox_row_has_the_conversation_the_quote_and_the_deadline(asking):
    await asking.agent.run("refund 1500", conversation="ticket-7")
    (waiting,) = (await asking.agent.run("yes", conversation="ticket-7")).waiting
    page = await asking.page("")
    for words in ("conversation ticket-7", waiting.quote, f"until {when(waiting.deadline)}"):
        assert words in page
    guess = "'awaiting_approval' or 'awaiting_confirmation' or 'awaiting_result' or 'awaiting_user'"
    assert f"Did you mean {guess}?" in await asking.page("?state=waiting")


async def test_a_write_in_doubt_has_one_colour(site):
    waits = await site.agent.run("refund 13", conversation="c", run_id="r")
    await site.agent.resume("r", approve=[waits.waiting[0].id])
    pages = [await site.page(x) for x in ("", "runs", "conversations", "chat?id=c", "run?id=r")]
    for page in pages:
        assert set(re.findall(r'badge (\w+)">unknown_effect', page)) == {"waiting"}
    assert re.findall(r'<li class="main (\w+)"', pages[-1])[-1] == "waiting"


async def test_the_chat_says_where_runs_were_replaced(wire, site):
    front = front_ends.Site(wire, site.agent)
    await front.send("First.")
    for text in ("Second.", "Third."):
        await front.redo(text)
    page = await site.page("chat?id=ann-1")
    notes = re.findall(r'(?s)replaced here: <q><bdi>(.*?)<.*?href="./(.*?)"', page)
    assert [words for words, _ in notes] == ["First.", "Second."]
    assert "You said: First." in await site.page(notes[0][1])
