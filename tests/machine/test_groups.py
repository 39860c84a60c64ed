"""Groups of states, the overview that folds them, and each group's own picture."""

import json
import re

import pytest

from devtools.diagrams import MACHINES, lost_run
from tests.support.command_line import invoke
from tests.support.nasty import NASTY
from tests.support.pictures import all_text, arrows, boxes, centres, words
from turnstate import MachineError, UsageError, diagram, load_machine
from turnstate.machine.graph import Graph
from turnstate.machine.load import shipped_machines
from turnstate.protocols import PROTOCOLS

RUDE = """
name: polite
extends: chat
states:
  {state}: {{kind: final, doc: The answer was rude.}}
transitions:
  - {{source: generating, trigger: wire.rude, dest: {state}}}
"""
ORDER = """
name: order
initial: new
states:
  new: {tools: [pay, check]}
  checked: {tools: [approve]}
  approved: {tools: [pay]}
  paid: {accepting: true}
transitions:
  - {source: [new, approved], trigger: pay, dest: paid}
  - {source: new, trigger: check, dest: checked}
  - {source: checked, trigger: approve, dest: approved}
"""
REVIEW = "groups:\n  review: {doc: Someone looks., states: [checked, approved]}\n"


@pytest.fixture
def write(tmp_path):
    def write(text):
        (path := tmp_path / "mine.yaml").write_text(text)
        return path

    return write


@pytest.mark.parametrize("name", PROTOCOLS)
def test_the_overview_has_the_normal_path_in_a_line_and_the_designs_states_in_sight(name):
    places = centres(svg := diagram(name, "svg"))
    xs, ys = zip(
        *(places[x] for x in ("ready", "generating", "answered", "completed")), strict=True
    )
    assert max(xs) - min(xs) < 1
    assert list(ys) == sorted(ys)
    in_sight = {"pending_tool", "refused", "incomplete", "unknown_disconnect"}
    assert in_sight | {"recovering", "waiting", "endings"} <= places.keys()
    assert ("paused_server_turn" in places) == (name == "messages")
    assert "backing_off" in boxes(svg)["recovering"]
    assert "backing_off" not in places
    assert len(arrows(svg)) <= 18
    assert "the normal path" in all_text(svg)


@pytest.mark.parametrize("name", shipped_machines())
def test_the_overview_names_every_state_and_the_groups_have_every_edge(name):
    spec = load_machine(name).spec
    assert {*spec.states} <= {*re.findall(r"\w+", all_text(diagram(name, "svg")))}
    drawn = set()
    for group in Graph.of(spec).all_groups:
        found = words(diagram(name, "svg", group=group.name))
        for source, dest in (x.split("_") for x in found if "_" in x):
            sources, dests = (_states_in(found[x], x, group) for x in (source, dest))
            drawn |= {(a, b) for a in sources for b in dests}
    assert drawn == {(row.source, row.dest) for row in spec.rows if row.dest}


def _states_in(lines, box, group):
    if box in ("all", "first"):
        return group.states if box == "all" else []
    if box.startswith("s"):
        return lines[:1]
    return " ".join(lines).partition(" on ")[0].split(", ")


def test_every_arrow_that_the_loop_names_is_in_each_protocol():
    for name in PROTOCOLS:
        labels = " ".join(all_text(diagram(name, "svg")).split())
        assert [x for x in load_machine(name).spec.outline.captions if x.label not in labels] == []


def test_a_runs_states_come_out_of_their_groups():
    svg = diagram(run=lost_run(), format="svg")
    assert "stream_lost" in arrows(svg)["generating", "backing_off"]
    assert "backing_off" not in boxes(svg)["recovering"]


def test_counts_are_added_up_for_a_group():
    counts = {("chat", "generating", "backing_off"): 3, ("chat", "generating", "mending"): 2}
    svg = diagram("chat", "svg", counts=counts)
    assert arrows(svg)["generating", "recovering"] == "5 times an error"
    assert {"backing_off (3)", "mending (2)", "compacting"} <= {*boxes(svg)["recovering"]}


@pytest.mark.parametrize("state", ["rude", "waiting"])
def test_a_users_own_ending_is_in_sight_even_with_a_groups_name(write, state):
    svg = diagram(write(RUDE.format(state=state)), "svg")
    assert arrows(svg)["generating", state] == "wire.rude"
    assert arrows(svg)["pending_tool", "waiting"] == "must wait"


def test_a_users_ending_can_join_a_shipped_group(write):
    path = write(RUDE.format(state="rude") + "groups: {endings: {states: [rude]}}")
    assert "rude" in " ".join(boxes(diagram(path, "svg"))["endings"])
    assert ("generating", "rude") in arrows(diagram(path, "svg", group="endings"))


def test_a_task_file_has_groups_and_captions(write):
    assert arrows(diagram(write(ORDER + REVIEW), "svg")) == {
        ("new", "review"): "check",
        ("new", "paid"): "pay",
        ("review", "paid"): "pay",
    }
    path = write(ORDER + REVIEW + "overview: [{source: review, dest: paid, label: is sound}]")
    assert arrows(diagram(path, "svg")) == {
        ("new", "review"): "check",
        ("review", "paid"): "is sound",
    }
    graph = Graph.of(load_machine(path).spec)
    assert Graph.from_dict(json.loads(json.dumps(graph.to_dict()))) == graph


def test_a_groups_words_stay_text(write):
    group = {"doc": NASTY, "states": ["checked"]}
    caption = {"source": "new", "dest": NASTY, "label": NASTY}
    path = write(f"{ORDER}groups: {json.dumps({NASTY: group})}\noverview: [{json.dumps(caption)}]")
    assert all_text(diagram(path, "svg")).count(NASTY) == 3
    assert all_text(diagram(path, "svg", group=NASTY)).count(NASTY) == 2


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("groups: {a: {states: [cheked]}}", "unknown state 'cheked'. Did you mean 'checked'?"),
        ("groups: {a: {states: new}, b: {states: new}}", "'new' is in the group 'a' already"),
        ("groups: {a: {states: []}}", "the group 'a' has no state"),
        ("groups: {a: {doc: Hm.}}", "the group 'a' has no 'states'"),
        ("groups: {a: {state: [new]}}", "Did you mean 'states'?"),
        ("groups: {a: [new]}", "Write it as {states: [...]}"),
        ("groups: [a]", "'groups' must be a mapping"),
        ("groups: {paid: {states: [new]}}", "'paid' is a state's name too"),
        ("groups: {main: {states: [new]}}", "'main' stands for the states in no group"),
        ("overview: [{source: new, dest: payd, label: a}]", "Did you mean 'paid'?"),
        ("overview: [{source: paid, dest: new, label: a}]", "no row leads from 'paid' to 'new'"),
        ("overview: [{dest: new, label: a}]", "no row leads from any state to 'new'"),
        ("overview: [{dest: paid}]", "an arrow has no 'label'"),
        ("overview: [{dest: paid, label: a}, {dest: paid, label: b}]", "twice"),
        (REVIEW + "overview: [{dest: checked, label: a}]", "inside the group 'review'"),
        (REVIEW + "overview: [{source: review, dest: review, label: a}]", "no arrow inside"),
    ],
)
def test_a_mistake_is_named_with_its_line(write, text, complaint):
    with pytest.raises(MachineError) as raised:
        load_machine(write(ORDER + text))
    assert f"mine.yaml:{len((ORDER + text).splitlines())}: " in str(raised.value)
    assert complaint in str(raised.value)


def test_the_command_draws_a_group():
    drawn = invoke("diagram", "chat", "--group", "waiting").stdout
    assert drawn == diagram("chat", group="waiting")
    assert ("awaiting_approval" in drawn, "backing_off" in drawn) == (True, False)
    with pytest.raises(UsageError, match=r"no group 'wating'\. Did you mean 'waiting'\?"):
        diagram("chat", group="wating")


def test_a_policys_picture_has_its_rules_words_and_each_facts_tools():
    text = all_text(diagram(MACHINES["refund-rules"], "svg"))
    assert "issue_refund must pass own_order if broken: \"That is another customer's order." in text
    assert "large args.cents <= 10000 (else supervisor must approve)" in text
    assert "orders from find_order refunded from issue_refund" in text


def test_a_policys_detailed_picture_has_each_rules_expression():
    plain, detailed = (
        all_text(diagram(MACHINES["refund-rules"], "svg", detail=x)) for x in (False, True)
    )
    assert "own_order order.customer == given.user if broken:" in detailed
    assert "given.user" not in plain


def test_the_legend_has_no_words_in_a_frame_as_a_state_has():
    assert 'height="11"></td><td><font color="#111827">the task may end here' in diagram(
        MACHINES["refund-rules"], "dot"
    )


@pytest.mark.parametrize("within", ["45s", "90m", "24h", "7d"])
def test_a_policys_picture_says_how_long_an_approval_may_take(task_file, within):
    rule = f"{{tools: [pay], require: 'false', else: approval, role: boss, within: {within}}}"
    drawn = diagram(task_file(f"name: shop\nrules:\n  large: {rule}"), "svg")
    assert f"(else boss must approve within {within})" in all_text(drawn)
