"""`make diagrams`: draw the machines, and a run's report, for the docs."""

import re
import tempfile
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

from devtools.browser import chromium_page
from examples import verified_refund as example
from turnstate import Limits, Outcome, diagram, report
from turnstate.testing import ScriptedModel, cut, say

FOLDER = Path(__file__).parents[1] / "docs" / "diagrams"
MACHINES: dict[str, str | Path] = {
    **{name: name for name in ("responses", "messages", "chat", "ollama", "call")},
    "refund": example.TASK,
}


def lost_run() -> Outcome[Any]:
    script = [example.HASTY_MODEL[0], example.HASTY_MODEL[3], cut(say("Your refund of 4"))]
    with ScriptedModel("messages", script) as model:
        agent = model.agent(tools=example.TOOLS, task=example.TASK, limits=Limits(retries=1))
        return agent.run_sync("Refund my order. My postcode is 0150.", run_id="ticket-881")


def readme_picture() -> str:
    """The path of the README's first example, which is run for it."""
    readme = (FOLDER.parents[1] / "README.md").read_text(encoding="utf-8")
    task, code = re.findall(r"```(?:yaml|python)\n(.*?)```", readme, re.DOTALL)[:2]
    names: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stdout(None):
        Path("orders.yaml").write_text(task, encoding="utf-8")
        exec(code, names)
    return diagram("task", "svg", run=names["outcome"])


if __name__ == "__main__":
    (FOLDER / "orders.svg").write_text(readme_picture(), encoding="utf-8")
    for name, source in MACHINES.items():
        (FOLDER / f"{name}.svg").write_text(diagram(source, "svg"), encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder, chromium_page() as page:
        (file := Path(folder) / "run.html").write_text(report(lost_run()), encoding="utf-8")
        page.goto(file.as_uri())
        page.screenshot(path=FOLDER / "report.png")
