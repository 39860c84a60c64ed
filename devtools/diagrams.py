"""`make diagrams`: draw the machines, a run's report and the console, for the docs."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from devtools.browser import chromium_page
from examples import verified_refund as example
from turnstate import Agent, Limits, Outcome, diagram, load_machine, report, tool
from turnstate.machine.graph import Graph
from turnstate.testing import ScriptedModel, call, cut, say

FOLDER = Path(__file__).parents[1] / "docs" / "diagrams"
MACHINES: dict[str, str | Path] = {
    **{name: name for name in ("responses", "messages", "chat", "ollama", "call", "line")},
    "refund": example.TASK,
    "refund-rules": example.TASK.with_name("refund_rules.yaml"),
}
PICTURES: dict[str, tuple[str | Path, str | None]] = {
    **{name: (source, None) for name, source in MACHINES.items()},
    **{
        f"{name}-{group.name}": (name, group.name)
        for name in ("messages", "call", "line")
        for group in Graph.of(load_machine(name).spec).all_groups
    },
    "responses-recovering": ("responses", "recovering"),
}
"""By the name of its file, each picture's machine and group."""
CLERK = Agent(
    "ollama:scripted",
    name="clerk",
    tools=[example.find_order, example.verify_customer, tool(approval=True)(example.issue_refund)],
    task=example.TASK,
)


def lost_run() -> Outcome[Any]:
    script = [example.HASTY_MODEL[0], example.HASTY_MODEL[3], cut(say("Your refund of 4"))]
    with ScriptedModel("messages", script) as model:
        agent = model.agent(tools=example.TOOLS, task=example.TASK, limits=Limits(retries=1))
        return agent.run_sync("Refund my order. My postcode is 0150.", run_id="ticket-881")


def orders_picture() -> str:
    """Run the example of one copy for each order in docs/rules.md, and draw its path."""
    page = (FOLDER.parent / "rules.md").read_text(encoding="utf-8")
    _, section = page.split("### One copy for each order")
    task, code = re.findall(r"```(?:yaml|python)\n(.*?)```", section, re.DOTALL)[:2]
    names: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stdout(None):
        Path("orders.yaml").write_text(task, encoding="utf-8")
        exec(code, names)
    return diagram("task", "svg", run=names["outcome"])


@contextmanager
def _helpdesk(folder: Path) -> Iterator[str]:
    """A console whose conversation has met a rule, and now waits for an approval."""
    (folder / "desk.py").write_text("from devtools.diagrams import CLERK")
    script = [
        call("find_order") + call("issue_refund", cents=4900),
        say("Before I can refund you, what is your postcode?"),
        call("verify_customer", postcode=example.POSTCODE) + call("issue_refund", cents=4900),
    ]
    with ScriptedModel("ollama", script) as model:
        agent = CLERK.with_(base_url=model.base_url, store=folder / "runs.db")
        for text in ("My parcel never came. Please refund it.", "It is 0150."):
            agent.run_sync(text, conversation="ticket-7")
    command = [sys.executable, "-m", "turnstate", "console", "--agent", f"{folder}/desk.py:CLERK"]
    with subprocess.Popen(
        [*command, "--store", folder / "runs.db"], stdout=subprocess.PIPE
    ) as child:
        try:
            assert child.stdout
            yield child.stdout.readline().decode().strip()
        finally:
            child.terminate()


if __name__ == "__main__":
    (FOLDER / "orders.svg").write_text(orders_picture(), encoding="utf-8")
    for name, (source, group) in PICTURES.items():
        (FOLDER / f"{name}.svg").write_text(diagram(source, "svg", group=group), encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder, chromium_page() as page:
        (file := Path(folder) / "run.html").write_text(report(lost_run()), encoding="utf-8")
        page.goto(file.as_uri())
        page.screenshot(path=FOLDER / "report.png")
        page.context.set_offline(False)
        with _helpdesk(Path(folder)) as address:
            page.goto(f"{address}chat?id=ticket-7")
            page.wait_for_selector("#live:not(.moving)")  # Until then the buttons are dimmed.
            # In a picture of a page that scrolls, the navigation would cover a part of the chat.
            height = page.evaluate("document.documentElement.scrollHeight")
            page.set_viewport_size({"width": 1280, "height": height})
            page.screenshot(path=FOLDER / "console.png")
