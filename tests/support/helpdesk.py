"""An agent with an approval, a rule and an inner agent, and a model that does as a message says."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from tests.support.command_line import COMMAND
from tests.support.paths import ROOT
from turnstate import Agent, Context, Deferred, Limits, MCPServer, Media, ToolError, tool
from turnstate.errors import ReportedError
from turnstate.protocols.history.messages import read_history
from turnstate.testing import call, cut, say, stall, think

TASK = ROOT / "tests" / "support" / "helpdesk.yaml"
CONSENT = TASK.with_name("helpdesk_consent.yaml")
QUESTION = "Refund {} cents to *your* card.\n\nShall I go ahead? Reply yes to confirm."
PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


@tool(effect="read")
def find_order(order_id: str) -> dict[str, object]:
    """Look an order up."""
    if order_id == "none":
        raise ToolError("There is no such order.")
    return {"order_id": order_id, "cents": 4900, "note": "Left at the door.\nNobody was home."}


@tool(approval=True)
def issue_refund(order_id: str, cents: int) -> str:
    """Pay money back."""
    with Path(os.environ["HELPDESK_LEDGER"]).open("a") as ledger:
        print(order_id, cents, file=ledger)
    if cents == 13:
        raise OSError
    return f"Refunded {cents} cents."


@tool(effect="read")
def photo(ctx: Context[None]):
    return ["החבילה הגיעה ב-12 במאי.", Media("image/png", PIXEL)]


@tool
def export():
    raise Deferred


@tool(approval=True)
def split(route: list[str], amounts: dict[str, int]) -> dict[str, object]:
    """Share a payment out."""
    with Path(os.environ["HELPDESK_LEDGER"]).open("a", encoding="utf-8") as ledger:
        print(*route, *amounts.values(), file=ledger)
    if "nobody" in route:
        raise ReportedError("The bank has no such person.")
    return {"paid": route, **amounts, "note": "Each was told by letter, and has agreed to it."}


TOOLS = [find_order, issue_refund, photo, export, split]


def make(base_url, **settings):
    limits = Limits(backoff_seconds=0, turns=100, stall_seconds=3)
    own = {"name": "helpdesk", "tools": TOOLS, "task": TASK, "limits": limits}
    return Agent("ollama:scripted", base_url=base_url, **own | settings)


def make_asking(base_url, **settings):
    """Its refunds need the user's yes, and large ones two roles as well."""

    @tool(name="issue_refund")
    def refund(order_id: str, cents: int) -> str:
        with Path(os.environ["HELPDESK_LEDGER"]).open("a") as ledger:
            print(order_id, cents, file=ledger)
        return f"Refunded {cents} cents."

    return make(base_url, **{"tools": [find_order, refund], "task": CONSENT} | settings)


class Obedient:
    """A message begins with `refund CENTS`, `split JSON`, `lose`, `stall`, `photo` or `export`."""

    def __init__(self):
        self.has_lost, self.may_answer = False, threading.Event()

    def __call__(self, request):
        messages = read_history(request.history)
        place = max(n for n, message in enumerate(messages) if message.role == "user")
        word, _, rest = messages[place].text.partition(" ")
        results = [message.text for message in messages[place:] if message.role == "tool"]
        if word == "refund" and len(results) < 2:
            refund = call(issue_refund, order_id="A-1042", cents=int(rest))
            return refund if results else say("Let me look.") + call(find_order, order_id="A-1042")
        if word in ("photo", "export") and not results:
            return call(word)
        if word == "split" and not results:
            shares = json.loads(rest)
            calls = [call(split, **x) for x in (shares if isinstance(shares, list) else [shares])]
            return sum(calls[1:], calls[0])
        if word in ("lose", "stall") and not self.has_lost:
            self.has_lost = True
            return (cut if word == "lose" else stall)(think("Hm.") + say("Half an ans"))
        if word == "stall":
            self.may_answer.wait(30)
        return say(results[-1] if results else f"You said: {messages[place].text}")


@contextmanager
def console_process(*options, **variables):
    """Yields its address."""
    command = [COMMAND, "console", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables) as process:
        try:
            yield process.stdout.readline().decode().strip()
        finally:
            process.terminate()


def slow_server(folder):
    """An MCP server that starts only once the file `may-start` is in the folder."""
    code = (
        "import os, runpy, time\n"
        f"while not os.path.exists({str(Path(folder) / 'may-start')!r}): time.sleep(0.05)\n"
        f"runpy.run_path({str(ROOT / 'tests' / 'support' / 'mcp_shop.py')!r})"
    )
    return MCPServer(sys.executable, ["-c", code, os.devnull], tools=["pid"])


def agent_file(folder, base_url, *, is_slow=False, asks=False):
    tools = f"[*TOOLS, slow_server({str(folder)!r})]" if is_slow else "TOOLS"
    agent = f"make_asking({base_url!r})" if asks else f"make({base_url!r}, tools={tools})"
    (path := folder / "desk.py").write_text(
        f"import sys\nsys.path.insert(0, {str(ROOT)!r})\n"
        "from tests.support.helpdesk import TOOLS, make, make_asking, slow_server\n"
        f"agent = {agent}\n"
    )
    return f"{path}:agent"
