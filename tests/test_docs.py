"""Every Python example in the docs runs, against a model that does as it is asked."""

import ast
import asyncio
import dataclasses
import json
import re
import runpy
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from examples import orders
from turnstate import Limits, mcp_servers
from turnstate.cli import exit_status
from turnstate.testing import ScriptedModel, call, say

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = {"string": "A-1042", "integer": 4900}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def sample(schema):
    return {name: SAMPLES[field["type"]] for name, field in schema["properties"].items()}


def obliging(request):
    """Call each function once, in order, and then answer."""
    tools = [tool.get("function", tool) for tool in request.body.get("tools", [])]
    functions = [tool for tool in tools if tool.keys() & {"parameters", "input_schema"}]
    for tool in functions[len(request.results) :]:
        return call(tool["name"], sample(tool.get("parameters") or tool["input_schema"]))
    schema = request.body.get("format")
    return say(json.dumps(sample(schema)) if schema else "Hello.")


@pytest.fixture
def models(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "screenshot.png").write_bytes((ROOT / "docs/diagrams/report.png").read_bytes())
    with ExitStack() as stack:

        def serve(variable, protocol):
            model = stack.enter_context(ScriptedModel(protocol, obliging))
            monkeypatch.setenv(variable, model.base_url)

        yield serve


def run_page(page, serve, **names):
    code = blocks(page, "python")
    serve("OLLAMA_HOST", "ollama")
    serve("ANTHROPIC_BASE_URL", "messages")
    serve("OPENAI_BASE_URL", "chat" if '"chat:' in "".join(code) else "responses")
    for text in blocks(page, "yaml"):
        Path(text.split()[1]).write_text(text)
    names["__name__"] = "example"
    with asyncio.Runner() as loop:
        for text in code:
            compiled = compile(text, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if pending := eval(compiled, names):
                loop.run(pending)
    return names


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page.stem != "temporal"],
    ids=lambda page: page.name,
)
def test_the_examples_of_a_page(page, models):
    outcome = run_page(page, models).get("outcome")
    assert outcome is None or outcome.ok or page.stem == "testing", outcome.explanation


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
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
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
