import json
import sys

import pytest

from devtools.diagrams import FOLDER, PICTURES, lost_run, orders_picture
from tests.support.command_line import invoke, run
from tests.support.nasty import NASTY, nasty_machine
from tests.support.pictures import words
from turnstate import UsageError, diagram, load_machine
from turnstate.machine import draw
from turnstate.machine.load import shipped_machines
from turnstate.testing import say


@pytest.mark.parametrize("name", PICTURES)
def test_the_diagrams_in_the_docs_are_fresh(name):
    source, group = PICTURES[name]
    stored = (FOLDER / f"{name}.svg").read_text(encoding="utf-8")
    assert words(stored) == words(diagram(source, "svg", group=group)), "run `make diagrams`"


def test_the_picture_of_the_orders_example_is_fresh():
    assert words((FOLDER / "orders.svg").read_text(encoding="utf-8")) == words(orders_picture())


@pytest.mark.parametrize("name", shipped_machines())
def test_every_state_is_drawn_and_parallel_edges_are_merged(name):
    graph = json.loads(diagram(name, "json"))
    assert [node["name"] for node in graph["states"]] == list(load_machine(name).spec.states)
    pairs = [(edge["source"], edge["dest"]) for edge in graph["edges"]]
    assert len(set(pairs)) == len(pairs)
    folded = [source for source, dest in pairs if dest in ("cancelled", "skipped")]
    assert folded == ([] if name == "line" else [None])


def test_a_users_names_stay_text(tmp_path):
    assert words(diagram(nasty_machine(tmp_path), "svg"))["s0"][0] == NASTY


def test_a_runs_path_is_numbered():
    outcome = lost_run()
    edges = json.loads(diagram(run=outcome, format="json"))["edges"]
    taken = {step: (edge["source"], edge["dest"]) for edge in edges for step in edge["steps"]}
    assert taken == {n: (step.source, step.dest) for n, step in enumerate(outcome.path, 1)}
    assert "#2" in words(diagram("task", "svg", run=outcome))["s1_s2"][0]
    assert "unknown_disconnect" in outcome._repr_mimebundle_()["image/svg+xml"]
    assert "paused_server_turn" in load_machine("messages")._repr_mimebundle_()["image/svg+xml"]


def test_the_command(chat, tmp_path):
    run(chat, [say("Hi")], "Hi", "--run-id", "r")
    assert "linkStyle" in invoke("diagram", "--run", "r").stdout
    invoke("diagram", "--run", "r", "-o", str(tmp_path / "run.png"))
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    assert "no task machine" in invoke("diagram", "task", "--run", "r").stderr


def test_a_picture_without_the_extra_names_its_install_command(monkeypatch):
    draw._picture.cache_clear()
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[pygraphviz\]'"):
        diagram("chat", "svg")


def test_guards_are_left_to_the_detailed_diagram():
    guards = load_machine("chat").spec.guard_names
    plain, detailed = (diagram("chat", "dot", detail=detail) for detail in (False, True))
    assert not [name for name in guards if name in plain]
    assert {"retries_left", "has_refusal", "prompt_was_cut"} <= {x for x in guards if x in detailed}
    assert "retries_left" in diagram("chat", "json")
