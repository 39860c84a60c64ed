"""The endpoints behind a real server, used by the protocols' own clients from npm."""

import asyncio
import json
import shutil
import socket
from contextlib import AsyncExitStack
from pathlib import Path
from subprocess import PIPE
from types import SimpleNamespace

import pytest
import uvicorn
from fastapi import FastAPI

from devtools.local_node import node_programs, npm
from tests.support.front_ends import PDF, PNG
from tests.support.orders import VERIFY, find, refund
from tests.support.refunds import CLOSING, Refunds
from turnstate import Context, Deferred, Limits, tool, ui
from turnstate.testing import call, cut, http_error, say, stall, think, truncate
from turnstate.ui.endpoints import web

pytestmark = [pytest.mark.live, pytest.mark.timeout(300)]


OLDEST_AI = "ai@7.0.163"


@pytest.fixture(scope="module", params=["@ag-ui/client@1", "ai@7", OLDEST_AI])
def client(request):
    return request.param


@pytest.fixture(scope="module")
def node(client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("client")
    npm(folder, "install", client)
    script = shutil.copy(Path(__file__).parent / "front_ends/page.mjs", folder)
    return node_programs() / "node", script


async def only_ann(request, conversation):
    if request.headers["x-user"] != "ann":
        raise PermissionError
    return True


@pytest.fixture
async def serve(client, node, monkeypatch):
    """Serves an agent, and returns a function that gives commands to Ann's open page."""
    monkeypatch.setattr(web, "KEEP_ALIVE_SECONDS", 0.01)
    protocol = "vercel" if client.startswith("ai@") else "ag_ui"

    async def serve(agent, **settings):
        app = FastAPI()
        if protocol != "ag_ui":
            settings.pop("interrupt_to_confirm", None)
        app.mount("/chat", getattr(ui, protocol)(agent, authorize=only_ann, **settings))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
        stack.push_async_callback(asyncio.wait, [asyncio.create_task(server.serve([listener]))])
        stack.callback(setattr, server, "should_exit", True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/chat/"
        process = await asyncio.create_subprocess_exec(
            *node, protocol, url, stdin=PIPE, stdout=PIPE
        )
        stack.push_async_callback(process.wait)
        stack.callback(lambda: process.returncode is None and process.kill())

        async def page(command, argument=None, until=None):
            line = json.dumps({"command": command, "argument": argument, "until": until})
            process.stdin.write(f"{line}\n".encode())
            return SimpleNamespace(
                **json.loads(await asyncio.wait_for(process.stdout.readline(), 30))
            )

        await page("open", "ann")
        return page

    async with AsyncExitStack() as stack:
        yield serve


async def reloaded(page, until=None):
    await page("open", "ann")
    return await page("load", until=until)


@tool(effect="read")
def look(order: str) -> str:
    return "paid"


@tool(effect="read")
def locate() -> str:
    raise Deferred


@pytest.fixture
def pay():
    @tool(effect="write", approval=True)
    def pay(cents: int) -> str:
        paid.append(cents)
        return "sent"

    paid = []
    return SimpleNamespace(tool=pay, paid=paid)


async def test_text_reasoning_and_calls_over_two_messages_and_a_reload(serve, messages):
    first = think("Hm.") + say("Looking.") + call(look, order="A") + call("nothing")
    messages.play([first, say("It is paid."), say("Bye.")])
    page = await serve(messages.agent(tools=[look]), show_results=["look"])
    assert (await page("load")).lines == []
    await page("send", "Paid?")
    shown = await page("send", "Thanks.")
    assert shown.lines[:3] == ["user: Paid?", "reasoning: Hm.", "assistant: Looking."]
    assert sorted(shown.lines[3:5]) == ["look: paid", "nothing: The call was not run."]
    assert shown.lines[5:] == ["assistant: It is paid.", "user: Thanks.", "assistant: Bye."]
    assert (shown.ending, shown.status["state"]) == ("normal", "completed")
    assert sorted((await reloaded(page)).lines) == sorted(shown.lines)
    assert len(messages.requests) == 3


async def test_a_retracted_preview_disappears_and_the_rest_stays(serve, chat):
    chat.play([say("Looking.") + call(look, order="A"), cut(say("It is lost")), say("It is paid.")])
    shown = await (await serve(chat.agent(tools=[look])))("send", "Paid?")
    assert shown.lines == [
        *("user: Paid?", "assistant: Looking.", "look: null", "assistant: It is paid.")
    ]


async def test_a_preview_outlasts_a_reload_but_not_a_cancel(serve, chat):
    chat.play([stall(say("It is"))])
    page = await serve(agent := chat.agent())
    assert "assistant: It is" in (await page("send", "Paid?", until="assistant: It is")).lines
    await page("close")
    assert (await reloaded(page, until="assistant: It is")).lines[1:] == ["assistant: It is"]
    await agent.cancel((await agent.runs.find())[0].run_id)
    shown = await page("wait")
    assert (shown.lines, shown.ending) == (["user: Paid?"], "error: This was cancelled.")


async def test_a_cut_answer_is_an_error_and_the_chat_goes_on(serve, chat):
    chat.play([truncate(think("Hm.") + say("It is"))])
    page = await serve(chat.agent())
    shown = await page("send", "Paid?")
    assert (shown.lines, shown.ending) == (["user: Paid?"], "error: The answer was cut off.")
    assert shown.status["state"] == "incomplete"
    chat.play([say("Paid.")])
    assert (await page("send", "Well?")).lines[1:] == ["user: Well?", "assistant: Paid."]


@pytest.mark.parametrize("is_approved", [True, False])
async def test_an_approval_outlasts_a_reload(serve, chat, pay, is_approved):
    chat.play([say("Paying.") + call(look, order="A") + call("pay", cents=5), say("Done.")])
    page = await serve(chat.agent(tools=[pay.tool, look]), user_decides=["pay"])
    for shown in (await page("send", "Pay."), await reloaded(page)):
        assert "pay: asks" in shown.lines and len(shown.lines) == 4
        assert (shown.ending, shown.status["state"], pay.paid) == ("asks", "awaiting_approval", [])
    shown = await page("decide", {"approved": is_approved, "reason": "Too dear."})
    fate = "pay: null" if is_approved else "pay: The call was denied."
    for each in (shown, await reloaded(page)):
        assert each.lines[1:] == ["assistant: Paying.", "look: null", fate, "assistant: Done."]
        assert (each.ending, pay.paid) == ("normal", [5] * is_approved)
    assert ("Too dear." in chat.requests[-1].results[1]) != is_approved


async def test_a_failure_after_an_approval_leaves_the_page_usable(serve, chat, pay):
    chat.play([call("pay", cents=5), http_error(400), say("It was paid.")])
    page = await serve(chat.agent(tools=[pay.tool]), user_decides=["pay"])
    await page("send", "Pay.")
    assert (await page("decide", {"approved": True})).ending.startswith("error: The assistant")
    assert (await page("send", "Well?")).lines[-1] == "assistant: It was paid."


async def test_someone_elses_approval_is_no_normal_finish(serve, chat, pay):
    chat.play([call("pay", cents=5), say("Done.")])
    page = await serve(agent := chat.agent(tools=[pay.tool]))
    shown = await page("send", "Pay.")
    assert (shown.lines[1], shown.ending) == (
        "pay: open",
        "error: This is waiting for an approval.",
    )
    assert "A call is waiting" in (await page("send", "Hurry.")).ending
    (run,) = (await agent.conversations.get("chat-7")).runs
    await agent.resume(run.run_id, approve=[run.waiting[0].id])
    assert (await reloaded(page)).lines == ["user: Pay.", "pay: null", "assistant: Done."]


async def test_the_browser_runs_its_own_tools_and_no_others(serve, chat):
    chat.play([call(locate) + call(look, order="A"), say("You are in Oslo.")])
    page = await serve(chat.agent(tools=[locate, look]), browser_tools=["locate"])
    shown = await page("send", "Where am I?")
    assert shown.lines[1:] == ["locate: Oslo", "look: null", "assistant: You are in Oslo."]
    assert (shown.ending, [x.results for x in chat.requests]) == ("normal", [[], ["Oslo", "paid"]])


async def test_a_browsers_tool_beside_an_approval(serve, chat, pay):
    chat.play([call(locate) + call("pay", cents=5), say("Done.")])
    agent = chat.agent(tools=[locate, pay.tool])
    page = await serve(agent, browser_tools=["locate"], user_decides=["pay"])
    assert "pay: asks" in (await page("send", "Pay here.")).lines
    shown = await page("decide", {"approved": True})
    assert shown.lines[1:] == ["locate: Oslo", "pay: null", "assistant: Done."]


async def test_an_inner_agents_approval(serve, chat, ollama, pay):
    ollama.play([call("pay", cents=5), say("Inner words.")])
    chat.play([call("teller", prompt="Pay."), say("Done.")])
    teller = ollama.agent(tools=[pay.tool], name="teller").as_tool()
    page = await serve(chat.agent(tools=[teller]), user_decides=["pay"])
    assert "pay: asks" in (await page("send", "Pay.")).lines
    shown = await page("decide", {"approved": True})
    assert (shown.lines[1:], pay.paid) == (["teller: null", "assistant: Done."], [5])


def question(cents):
    return f"assistant: Refund {cents} cents for A.\n\n{CLOSING}"


@pytest.mark.parametrize("interrupts", [False, True])
@pytest.mark.parametrize(
    ("command", "answer", "rest"),
    [
        ("send", "Yes.", ["user: Yes.", "issue_refund: null"]),
        ("send", "No.", ["issue_refund: The call was denied.", "user: No."]),
        ("decide", {"approved": True}, ["issue_refund: null"]),
        ("decide", {"approved": False}, ["issue_refund: The call was denied."]),
    ],
)
async def test_a_confirmation_by_typing_or_by_button(
    serve, chat, interrupts, command, answer, rest
):
    shop = Refunds(chat)
    chat.play([say("I can.") + call(shop.tool, order_id="A"), say("Done.")])
    page = await serve(shop.agent, interrupt_to_confirm=interrupts)
    asked = ["user: Refund.", "assistant: I can.", question(500)]
    for shown in (await page("send", "Refund."), await reloaded(page)):
        assert shown.lines == [*asked, "issue_refund: asks"]
        assert shown.quotes == ["Refund 500 cents for A."] and "error" not in shown.ending
    for shown in (await page(command, answer), await reloaded(page)):
        assert shown.lines == [*asked, *rest, "assistant: Done."]
        assert (shown.ending, shown.quotes) == ("normal", [])
    assert len(shop.paid) == ("issue_refund: null" in rest)


@pytest.mark.parametrize("first", [("send", "yes"), ("decide", {"approved": True})])
async def test_a_changed_quote_and_then_an_approval(serve, chat, first):
    shop = Refunds(chat, approval=True)
    chat.play([call(shop.tool, order_id="A"), say("Done.")])
    page = await serve(shop.agent, user_decides=["issue_refund"])
    await page("send", "Refund.")
    assert (await page("send", "yes")).lines[-2:] == ["user: yes", "issue_refund: asks"]
    shop.price = 900
    asked = ["user: Refund.", question(500), "user: yes", question(900)]
    assert (await page("decide", {"approved": True})).lines == [*asked, "issue_refund: asks"]
    asked += ["user: yes"] if first[0] == "send" else []
    for shown in (await page(*first), await reloaded(page)):
        assert shown.lines == [*asked, "issue_refund: null", "assistant: Done."]
    assert shop.paid == ["Refund 900 cents for A."]


async def test_an_inner_agents_confirmation(serve, chat, ollama):
    shop = Refunds(ollama, name="clerk")
    chat.play([call("clerk", prompt="refund A"), say("Done.")])
    page = await serve(chat.agent(tools=[shop.agent.as_tool()]))
    assert (await page("send", "Refund.")).lines[1:] == [question(500), "issue_refund: asks"]
    for shown in (await page("send", "yes"), await reloaded(page)):
        assert shown.lines[1:] == [question(500), "user: yes", "clerk: null", "assistant: Done."]


async def test_the_tasks_state(serve, clerk):
    page = await serve(clerk([VERIFY, find("A1"), refund("A1")]))
    shown = await page("send", "Refund A1.")
    assert shown.status == {"state": "completed", "tasks": {"orders": {"A1": "refunded"}}}


async def test_a_closed_tab_cancels_nothing_and_a_reload_picks_the_run_up(serve, chat):
    may_return = asyncio.Event()

    @tool(effect="write")
    async def slow() -> str:
        await may_return.wait()
        return "ok"

    chat.play([say("Wait.") + call(slow), say("Done.")])
    page = await serve(chat.agent(tools=[slow], limits=Limits(grace_seconds=0)))
    await page("send", "Go.", until="slow: open")
    await page("close")
    shown = await reloaded(page, until="slow: open")
    assert shown.lines == ["user: Go.", "assistant: Wait.", "slow: open"]
    may_return.set()
    shown = await page("wait")
    assert shown.lines == ["user: Go.", "assistant: Wait.", "slow: null", "assistant: Done."]
    assert (shown.ending, len(chat.requests)) == ("normal", 2)


async def test_a_message_that_the_application_sent_is_shown_in_its_place(serve, chat, pay):
    chat.play([call("pay", cents=5), say("Done.")])
    page = await serve(agent := chat.agent(tools=[pay.tool]), user_decides=["pay"])
    await page("send", "Pay.")
    await agent.send((await agent.runs.find())[0].run_id, "Be brief.")
    for shown in (await page("decide", {"approved": True}), await reloaded(page)):
        assert shown.lines == ["user: Pay.", "pay: null", "user: Be brief.", "assistant: Done."]


@pytest.mark.parametrize("client", ["ai@7.0.82"], indirect=True)
async def test_a_client_that_doubles_the_slash_follows_a_run(serve, chat):
    chat.play([stall(say("It is"))])
    page = await serve(chat.agent())
    await page("send", "Paid?", until="assistant: It is")
    await page("close")
    assert (await reloaded(page, until="assistant: It is")).lines[1:] == ["assistant: It is"]
    assert (await page("stop")).ending == "error: This was cancelled."


async def test_another_user_gets_nothing(serve, chat):
    chat.play([say("Secret.")])
    page = await serve(chat.agent())
    await page("send", "Hi.")
    await page("open", "bob")
    shown = await page("load")
    assert (shown.lines, shown.ending) == ([], "error: You may not use this conversation.")


async def test_files_outlast_a_reload_and_a_new_answer(serve, chat):
    chat.play([say("Seen.")])
    page = await serve(chat.agent())
    files = [{"name": x.name, "type": x.type, "data": x.base64} for x in (PNG, PDF)]
    lines = {"user: See.", f"vase.png: {PNG.url}", f"bill.pdf: {PDF.url}", "assistant: Seen."}
    for shown in (await page("upload", files), await reloaded(page), await page("redo")):
        assert (set(shown.lines), shown.ending) == (lines, "normal")
    assert len(chat.requests) == 2
    assert all(x.base64 in json.dumps(chat.requests[1].body) for x in (PNG, PDF))


async def test_a_retry_keeps_what_was_done_and_a_new_answer_is_then_refused(serve, chat):
    shop = Refunds(chat)
    chat.play([call(shop.tool, order_id="A"), http_error(400)])
    page = await serve(shop.agent)
    await page("send", "Refund.")
    assert (await page("send", "yes")).ending == "error: The assistant could not finish."
    chat.play(lambda request: say("Done."))
    lines = ["user: Refund.", question(500), "user: yes", "issue_refund: null", "assistant: Done."]
    for shown in (await page("redo"), await reloaded(page)):
        assert (shown.lines, shown.ending) == (lines, "normal")
    assert "An action was taken" in (await page("redo")).ending
    assert len(shop.paid) == 1


async def test_a_new_answer_and_an_edit_take_the_old_ones_place(serve, chat):
    steps = [say("Hi."), call(look, order="A"), say("One."), say("Two."), say("Three.")]
    chat.play(lambda request: steps.pop(0))
    page = await serve(chat.agent(tools=[look]))
    await page("send", "Hello.")
    await page("send", "Paid?")
    before = ["user: Hello.", "assistant: Hi."]
    assert (await page("redo")).lines == [*before, "user: Paid?", "assistant: Two."]
    for shown in (await page("edit", "Sent?"), await reloaded(page)):
        assert shown.lines == [*before, "user: Sent?", "assistant: Three."]


@pytest.mark.parametrize("is_inner", [False, True])
async def test_progress_comes_and_a_stop_ends_the_stream(serve, chat, ollama, is_inner):
    @tool(effect="read")
    async def search(ctx: Context[bool]) -> None:
        ctx.progress("Page 1", 0.5)
        await asyncio.Event().wait()

    ollama.play([call(search)])
    chat.play([call("clerk", prompt="Search.") if is_inner else call(search)])
    clerk = ollama.agent(tools=[search], name="clerk").as_tool()
    page = await serve(chat.agent(tools=[clerk if is_inner else search]))
    progress = "progress: Page 1 0.5"
    assert progress in (await page("send", "Go.", until=progress)).seen
    await page("close")
    assert progress in (await reloaded(page, until=progress)).seen
    assert (await page("stop")).ending == "error: This was cancelled."
