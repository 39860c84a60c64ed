"""`transitions` is given each row's own guards and actions, and it picks the row."""

from dataclasses import replace

import pytest
import transitions

from turnstate.machine.firing import Machine
from turnstate.machine.load import read_machine
from turnstate.machine.spec import Guard, Vocabulary

TEXT = """
name: door
initial: shut
states:
  shut: {kind: working, triggers: [push]}
  open: {kind: final, on_enter: greet}
transitions:
  - {source: shut, trigger: push, conditions: [has_key, tries_left], unless: is_barred, dest: open,
     after: creak}
  - {source: shut, trigger: push, dest: null, after: rattle}
"""


@pytest.fixture
def door(tmp_path):
    (path := tmp_path / "door.yaml").write_text(TEXT)
    guards = {x: Guard(lambda seen, x=x: x in seen) for x in ("has_key", "is_barred", "tries_left")}
    guards["tries_left"] = replace(guards["tries_left"], spends="tries")
    actions = {x: lambda seen, x=x: seen.append(x) for x in ("creak", "greet", "rattle")}
    return Machine(read_machine(path), Vocabulary(guards, actions), [])


@pytest.mark.parametrize(
    ("facts", "done"),
    [
        (["has_key", "tries_left"], ["open", "creak", "greet"]),
        (["has_key"], [None, "rattle"]),
        (["has_key", "tries_left", "is_barred"], [None, "rattle"]),
    ],
)
def test_a_row_is_heard_of_and_then_acts(door, facts, done):
    seen = list(facts)
    door.fire("shut", "push", seen, lambda row: seen.append(row.dest))
    assert seen == facts + done


def test_a_peek_spends_nothing_and_does_nothing(door):
    seen = ["has_key", "tries_left"]
    assert (door.peek("shut", "push", seen).dest, seen) == (None, ["has_key", "tries_left"])


def test_the_library_holds_the_guards_and_actions_and_asks_them(door, monkeypatch):
    executed, execute = [], transitions.Transition.execute

    def noting(transition, event):
        executed.append(([x.target for x in transition.conditions], len(transition.after)))
        return execute(transition, event)

    monkeypatch.setattr(transitions.Transition, "execute", noting)
    door.fire("shut", "push", [])
    assert executed == [([True, True, False], 2), ([], 1)]
