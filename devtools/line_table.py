"""Make the manual's table of `if_busy=` by firing `line.yaml` in each of its situations."""

import re
from pathlib import Path

from turnstate.machine.firing import Machine
from turnstate.machine.spec import Guard, Vocabulary
from turnstate.run.machines import load_machine

PAGE = Path(__file__).parents[1] / "docs" / "conversations.md"

_WAITS = {"front_waits", "is_held_up"}
_FRONTS = {
    "The earlier run is at work": set(),
    "It waits for the user's yes": {*_WAITS, "front_asks_user", "question_is_open", "may_answer"},
    "It waits for an approval, or a read's result": _WAITS,
    "It waits for a write's result": {*_WAITS, "front_awaits_write"},
    "It waits in `unknown_effect`": {*_WAITS, "front_is_in_doubt"},
}
_MESSAGES = {
    '`"wait"`, the default': set(),
    '`"reject"`': {"rejects"},
    '`"replace"`': {"replaces"},
    '`"steer"`': {"steers", "front_takes_it_in"},
}
_WORDS = {
    ("refuse",): "Raises `RunBusy`",
    ("wait",): "Waits for its turn, in the state `queued`",
    ("stop", "wait"): "Cancels it, and those queued behind it",
    ("stop", "supersede"): "Denies its calls or ends its wait, and cancels those behind it",
    ("post", "wait"): "Joins it before its next request",
    ("post",): "Is left with it",
    ("judge",): "Is the answer",
}


def table() -> str:
    spec = load_machine("line").spec
    guards = {name: Guard(lambda true, name=name: name in true) for name in spec.guard_names}  # type: ignore[misc]
    actions = {name: len for row in spec.rows for name in row.after}
    machine = Machine(spec, Vocabulary(guards, actions), [])  # type: ignore[arg-type]

    def cell(true_guards: set[str]) -> str:
        row = machine.fire("sent", "look", true_guards)
        if row.dest and spec.states[row.dest].kind != "final":
            row = machine.fire(row.dest, "look", true_guards)
        return _WORDS[row.after]

    lines = [f"| `if_busy=` | {' | '.join(_FRONTS)} |", "|---" * (len(_FRONTS) + 1) + "|"]
    for name, of_message in _MESSAGES.items():
        cells = (cell(of_message | of_front) for of_front in _FRONTS.values())
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    text = PAGE.read_text(encoding="utf-8")
    PAGE.write_text(re.sub(r"\| `if_busy=` .*\n(\|.*\n)+", table(), text), encoding="utf-8")
