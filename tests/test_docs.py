"""Every Python example in the docs runs, against a model that does as it is asked."""

import ast
import dataclasses
import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, STDOUT

import pytest

from devtools import line_table, reference
from examples import orders
from tests.support.doc_pages import blocks, run_page
from tests.support.paths import ROOT
from turnstate import Limits, mcp_servers, tool
from turnstate.cli import exit_status
from turnstate.testing import ScriptedModel, call, say

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if blocks(page, "python") and page.stem not in ("temporal", "tutorial")
    ],
    ids=lambda page: page.name,
)
def test_the_examples_of_a_page(page, models):
    run_page(page, models)


def test_the_rule_in_the_readme(tmp_path):
    @tool(effect="read")
    def find_order(order_id: str) -> dict[str, str]:
        return {"customer": order_id}

    def issue_refund(order_id: str) -> str:
        return "refunded"

    (task := tmp_path / "refunds.yaml").write_text(blocks(ROOT / "README.md", "yaml")[0])
    script = [
        call(issue_refund, order_id="ann"),
        call(find_order, order_id="ann") + call(find_order, order_id="bob"),
        call(issue_refund, order_id="bob"),
        call(issue_refund, order_id="ann"),
        say("Done."),
    ]
    with ScriptedModel("ollama", script) as model:
        agent = model.agent(tools=[find_order, issue_refund], task=task)
        outcome = agent.run_sync("Refund my order.", given={"user": "ann"})
    refunds = [made.state for made in outcome.calls if made.name == "issue_refund"]
    assert refunds == ["forbidden", "forbidden", "succeeded"]


def test_the_mcp_file(tmp_path):
    (path := tmp_path / "mcp.json").write_text(blocks(ROOT / "docs/mcp.md", "json")[0])
    assert len(mcp_servers(path)) == 2


@pytest.mark.parametrize("name", ["orders", "verified_refund"])
def test_an_example_script(name, models, monkeypatch, capsys):
    models("OLLAMA_HOST", "ollama")
    monkeypatch.setattr(sys, "argv", [name, "ollama:m"])
    with suppress(SystemExit):
        runpy.run_path(str(Path(orders.__file__).with_stem(name)), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[-1].startswith("completed")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text(encoding="utf-8")


def test_the_tables_of_defaults_and_exit_statuses_are_true():
    limits, states = (ROOT.joinpath("docs", x).read_text() for x in ("limits.md", "outcomes.md"))
    for field in dataclasses.fields(Limits):
        assert f"| `{field.name}` | {field.default} |" in limits
    for state, status in exit_status.BY_STATE.items():
        assert re.search(rf"\| `{state}` \|.*\| {status} \|", states)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_asserts_something(page):
    for code in blocks(page, "python"):
        assert any(isinstance(node, ast.Assert) for node in ast.walk(ast.parse(code))), code


def test_the_tutorial_prints_what_it_says(tmp_path, monkeypatch):
    page = ROOT / "docs" / "tutorial.md"
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for code in blocks(page, "python"):
        (tmp_path / code.split()[1]).write_text(code, encoding="utf-8")
    _, *commands = re.split(r"(?m)^\$ ", "".join(blocks(page, "console")))
    assert len(commands) > 5
    for command, _, shown in (text.partition("\n") for text in commands):
        done = subprocess.run(
            shlex.split(command), cwd=tmp_path, text=True, stdout=PIPE, stderr=STDOUT, check=False
        )
        expected = ".*".join(map(re.escape, shown.replace("…\n", "…").split("…")))
        printed = re.sub(r"(?m)^Fontconfig.*\n", "", done.stdout)  # The system's, on some machines.
        assert re.fullmatch(expected, printed, re.DOTALL), printed


def test_the_table_of_the_line_is_fresh():
    assert line_table.table() in line_table.PAGE.read_text(encoding="utf-8"), "run `make reference`"


def test_the_reference_is_fresh():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.reference(), (
        "run `make reference`"
    )
