"""Forks, threads and exits. What could harm the test process runs in one of its own."""

import asyncio
import contextvars
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from tests.support.paths import MCP_SHOP
from turnstate import Agent, Context, Runs, UsageError, tool
from turnstate.testing import call, say

HEAD = """
import os, sys, threading, time
from turnstate import *
url, folder = sys.argv[1:]
"""


def program(model, folder, text):
    command = [sys.executable, "-c", HEAD + textwrap.dedent(text), model.base_url, str(folder)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout.split()


def echo(request):
    return say(request.history[-1]["content"])


def using(name, **arguments):
    return lambda request: say("Done.") if request.results else call(name, **arguments)


@pytest.mark.parametrize("parent", ["sys.exit()", "os.wait(); sys.exit()"], ids=["gone", "alive"])
def test_what_a_forked_child_commits_to_sqlite_stays(ollama, tmp_path, parent):
    ollama.play(echo)
    text = f"""
        agent = Agent("ollama:m", base_url=url, store=folder + "/db")
        agent.run_sync("Hi.", run_id="parent")
        (opened, has_opened), parent = os.pipe(), os.getpid()
        if os.fork():
            os.read(opened, 1)
            {parent}
        agent.runs.find_sync()
        os.write(has_opened, b"x")
        while {"wait" not in parent} and os.getppid() == parent:
            time.sleep(0.01)
        print(agent.run_sync("Hi.", run_id="child").state, flush=True)
        os._exit(0)
    """
    assert program(ollama, tmp_path, text) == ["completed"]
    assert {run.run_id for run in Runs(tmp_path / "db").find_sync("completed")} == {
        "parent",
        "child",
    }


@pytest.mark.parametrize("access", ["base_url=url", "client=httpx2.AsyncClient(base_url=url)"])
def test_parent_and_children_each_get_their_own_answers(ollama, tmp_path, access):
    ollama.play(echo)
    text = f"""
        import httpx2
        agent = Agent("ollama:m", {access})
        agent.run_sync("Hi.")
        is_child = not (os.fork() and os.fork())
        def ask():
            outcomes = [agent.run_sync(f"{{os.getpid()}} {{n}}") for n in range(15)]
            sound = all(x.output == x.prompt and len(x.turns) == 1 for x in outcomes)
            os.write(1, f"{{sound}} ".encode())
        ask()
        if not is_child:
            os.wait(), os.wait()
            ask()
    """
    assert program(ollama, tmp_path, text) == ["True"] * 4


def test_an_mcp_server_serves_parent_and_child(ollama, tmp_path):
    ollama.play(using("pid"))
    text = f"""
        server = MCPServer(sys.executable, [{str(MCP_SHOP)!r},
                                            folder + "/ledger"])
        agent = Agent("ollama:m", base_url=url, tools=[server])
        def ask():
            print(agent.run_sync("Go.").receipts[0].result["pid"], flush=True)
        ask()
        for work in (ask, lambda: None):
            if not os.fork():
                work()
                sys.exit()
            os.wait()
        ask()
    """
    first, child, again = program(ollama, tmp_path, text)
    assert first == again != child


def test_a_run_outlives_the_main_thread(ollama, tmp_path):
    ollama.play(using("pay"))
    text = """
        started = threading.Event()
        def pay():
            started.set()
            threading.main_thread().join()
            return "paid"
        def work():
            for _ in range(2):
                agent = Agent("ollama:m", base_url=url.replace("127.0.0.1", "localhost"),
                              tools=[pay], store=folder + "/db")
                print(agent.run_sync("Go.").state)
        threading.Thread(target=work).start()
        started.wait()
    """
    assert program(ollama, tmp_path, text) == ["completed"] * 2


def test_an_exit_from_a_signal_handler_cancels_the_run(ollama, tmp_path):
    ollama.play(using("look"))
    text = """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
        @tool(effect="read")
        def look():
            time.sleep(0.3)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            time.sleep(60)
        try:
            Agent("ollama:m", base_url=url, tools=[look], store=folder + "/db").run_sync("Go.")
        except SystemExit as exit:
            print(exit.code, Runs(folder + "/db").find_sync()[0].state)
    """
    assert program(ollama, tmp_path, text) == ["3", "cancelled"]


def test_async_code_runs_on_the_callers_thread_in_its_context_on_one_loop(ollama):
    seen, variable = [], contextvars.ContextVar("variable")

    @tool(effect="read")
    async def look():
        seen.append((threading.get_ident(), variable.get(), asyncio.get_running_loop()))

    ollama.play(using("look"))
    for number in range(2):
        variable.set(number)
        ollama.agent(tools=[look]).run_sync("Go.")
    assert seen == [(threading.get_ident(), number, seen[0][2]) for number in range(2)]


def test_a_task_that_a_tool_leaves_behind_goes_on(ollama):
    may_end, has_ended, tasks = threading.Event(), threading.Event(), []

    async def mail():
        await asyncio.to_thread(may_end.wait)
        has_ended.set()

    @tool
    async def notify():
        tasks.append(asyncio.create_task(mail()))

    ollama.play(using("notify"))
    assert ollama.agent(tools=[notify]).run_sync("Go.").ok
    may_end.set()
    assert has_ended.wait(60)
    assert ollama.agent(tools=[notify]).run_sync("Go.").ok


def test_nested_run_sync_holds_up_no_other_thread(ollama):
    ollama.play(using("nest"))

    @tool(effect="read")
    async def nest(ctx: Context[int]):
        if ctx.deps:
            return agent.run_sync("Go.", deps=ctx.deps - 1).calls[0].result
        return ThreadPoolExecutor(1).submit(ollama.agent().run_sync, "Go.").result(60).state

    agent = ollama.agent(tools=[nest])
    assert agent.run_sync("Go.", deps=3).calls[0].result == "completed"


def leave(*_):
    sys.exit("The settings are missing.")


@pytest.mark.parametrize(
    ("options", "settings", "state"),
    [
        ({"approval": leave}, {}, "awaiting_approval"),
        ({"once": leave}, {}, "completed"),
        ({"reconcile": leave}, {}, "unknown_effect"),
        ({"effect": "read"}, {"done_when": [leave]}, "rejected"),
    ],
)
async def test_an_exit_in_a_users_function_stays_in_its_run(ollama, options, settings, state):
    ollama.play(using("pay"))
    pay = tool(name="pay", **options)(lambda: leave())
    assert (await ollama.agent(tools=[pay], **settings).run("Go.")).state == state


async def test_an_exit_in_the_instructions(ollama):
    with pytest.raises(UsageError, match="SystemExit"):
        await ollama.agent(instructions=leave).run("Go.")


def test_an_exit_in_a_tools_own_task_reaches_that_caller_alone(ollama):
    async def helper():
        leave()

    @tool(effect="read")
    async def look():
        await asyncio.gather(helper())

    ollama.play(using("look"))
    with pytest.raises(SystemExit):
        ollama.agent(tools=[look]).run_sync("Go.")
    assert ollama.agent().run_sync("Go.").ok


@pytest.mark.parametrize("is_own_client", [False, True])
@pytest.mark.parametrize("has_own_loop", [False, True])
def test_many_threads_share_an_agent(chat, is_own_client, has_own_loop):
    chat.play(echo)
    http = httpx2.AsyncClient(trust_env=False)
    client = openai.AsyncOpenAI(base_url=chat.base_url, api_key="k", http_client=http)
    agent = Agent(chat.name, client=client) if is_own_client else chat.agent()

    def ask(prompt):
        outcome = asyncio.run(agent.run(prompt)) if has_own_loop else agent.run_sync(prompt)
        return outcome.output, len(outcome.turns)

    prompts, interval = list(map(str, range(80))), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(16) as threads:
            assert list(threads.map(ask, prompts)) == [(prompt, 1) for prompt in prompts]
    finally:
        sys.setswitchinterval(interval)
