"""An agent with an approval, a rule and an inner agent, and a model that does as a message says."""

import os
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

from tests.support.command_line import COMMAND
from tests.support.paths import ROOT
from turnstate import Agent, Context, Deferred, Limits, Media, ToolError, tool
from turnstate.protocols.history.reading import read_history
from turnstate.testing import call, cut, say, stall, think

TASK = ROOT / "tests" / "support" / "helpdesk.yaml"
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


TOOLS = [find_order, issue_refund, photo, export]


def make(base_url, **settings):
    limits = Limits(backoff_seconds=0, turns=100, stall_seconds=3)
    own = {"name": "helpdesk", "tools": TOOLS, "task": TASK, "limits": limits}
    return Agent("ollama:scripted", base_url=base_url, **own | settings)


class Obedient:
    """A message begins with `refund CENTS`, `lose`, `stall`, `photo` or `export`."""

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


def agent_file(folder, base_url):
    (path := folder / "desk.py").write_text(
        f"import sys\nsys.path.insert(0, {str(ROOT)!r})\n"
        f"from tests.support.helpdesk import make\nagent = make({base_url!r})\n"
    )
    return f"{path}:agent"
