"""Types carry through to a user's program, for mypy and for pyright."""

import inspect
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from typing import Annotated, Any, NewType, Protocol, TypedDict, get_args

import pytest

from tests.support.paths import ROOT
from turnstate import Agent, Answer, Context, Runs, UsageError, tool
from turnstate.driver.arguments import ResumeOptions, RunOptions
from turnstate.testing import call, say

PROGRAM = ROOT / "tests" / "fixtures" / "typing" / "program.py"


def printed_by(*command, **variables):
    done = subprocess.run(
        [sys.executable, "-m", *map(str, command)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout and done.returncode in (0, 1), done.stdout + done.stderr
    return done.stdout


def mypy_errors(tmp_path):
    report = printed_by("mypy", "--config-file", "", "--strict", PROGRAM)
    return {int(x): text for x, text in re.findall(r"program\.py:(\d+): error: (.*)", report)}


def pyright_errors(tmp_path):
    # Its own configuration, so that the project's folder is not searched.
    (config := tmp_path / "pyrightconfig.json").write_text('{"typeCheckingMode": "standard"}')
    options = "--outputjson", "--project", config, "--pythonpath", sys.executable
    # The variable keeps its launcher from asking the network for a newer release.
    report = printed_by("pyright", *options, PROGRAM, PYRIGHT_PYTHON_IGNORE_WARNINGS="1")
    found = json.loads(report)["generalDiagnostics"]
    return {
        x["range"]["start"]["line"] + 1: x["message"] for x in found if x["severity"] == "error"
    }


@pytest.mark.parametrize("errors_of", [mypy_errors, pyright_errors])
def test_a_checker_refuses_the_marked_lines_and_no_others(errors_of, tmp_path):
    lines = dict(enumerate(PROGRAM.read_text().splitlines(), 1))
    marked = {number for number, line in lines.items() if line.endswith("  # refused")}
    errors = errors_of(tmp_path)
    wrong = [f"{lines[x].strip()}: {errors.get(x, 'accepted')}" for x in marked ^ errors.keys()]
    assert marked and not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    ("options", "names"),
    [(RunOptions, "run run_sync stream"), (ResumeOptions, "resume resume_sync resume_stream")],
)
def test_the_overloads_have_every_keyword(options, names):
    for name in names.split():
        parameters = inspect.signature(getattr(Agent, name)).parameters.values()
        keywords = {x.name: x.annotation for x in parameters if x.kind is x.KEYWORD_ONLY}
        assert options.__annotations__ == {
            key: kind for key, kind in keywords.items() if key not in ("deps", "detach")
        }


def test_later_type_parameters_may_be_left_out():
    assert get_args(Agent[int])[0] is get_args(Answer[int])[0] is get_args(Runs[int])[0] is int
    assert get_args(Agent[int, str])[:2] == (int, str)
    assert isinstance(Agent[str]("chat:m"), Agent)


class Shop:
    name = "shop"


class Outlet(Shop): ...


class Bank: ...


class Named(Protocol):
    name: str


class Row(TypedDict):
    name: str


def wanting(kind):
    def look(word: str, ctx: Context[kind]):
        return ctx.deps.name

    return look


@pytest.mark.parametrize("wanted", [Outlet, Shop, Shop | None, Named, Any, object])
def test_an_agent_with_a_deps_type_runs(chat, wanted):
    chat.play([call("look", word="x"), say("Done.")])
    agent = chat.agent(deps_type=Outlet, tools=[wanting(wanted)])
    assert agent.run_sync("Go.", deps=Outlet()).receipts[0].result == "shop"


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (dict[str, int], Mapping[str, int]),
        (Row, Mapping[str, object]),
        (NewType("UserId", str), str),
        (Shop, Annotated[Shop, "ours"]),
        (Shop | None, Shop | None),
    ],
)
def test_types_that_are_no_plain_classes_fit(given, wanted):
    assert Agent("chat:m", deps_type=given, tools=[wanting(wanted)])


def test_a_context_that_type_checkers_cannot_see_is_refused_at_once():
    def quote(ctx: Context[Bank]):
        return "OK?"

    def pay(cents: int): ...

    inner = Agent("chat:m", name="teller", tools=[wanting(Bank)])
    for misfit in wanting(Bank), tool(confirm=quote)(pay), inner.as_tool(), inner.as_handoff():
        with pytest.raises(UsageError, match=r"wants a Context\[Bank\], and deps_type is Shop"):
            Agent("chat:m", deps_type=Shop, tools=[misfit])
    with pytest.raises(UsageError, match="'look' wants"):
        Agent("chat:m", deps_type=Shop).with_(tools=[wanting(Outlet | Bank)])
    with pytest.raises(UsageError, match="deps_type takes a class"):
        Agent("chat:m", deps_type=Shop())
