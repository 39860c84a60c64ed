"""Seed faults in the example policies, and count those that `check` finds without any test."""

import copy
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from devtools.proofs.comparison import governor_of
from turnstate.checking.proving.against import against
from turnstate.checking.proving.questions import Questions
from turnstate.checking.report import SECONDS
from turnstate.checking.tools import tools_in_files

EXAMPLES = Path(__file__).parents[2] / "examples"
POLICIES = ("refund_rules.yaml", "refund_task.yaml", "airline/policy.yaml")
_NUMBER = re.compile(r"(?<=[<>=*] )[0-9]+|[0-9]+(?= \*)|(?<=duration\(')[0-9]+")
_SLIPS = {" <= ": " >= ", " >= ": " <= ", " == ": " != ", " != ": " == ", " > ": " >= "}


class Fault(NamedTuple):
    kind: str
    where: str
    policy: dict[str, Any]


def all_faults() -> list[Fault]:
    found = []
    for name in POLICIES:
        policy = yaml.safe_load((EXAMPLES / name).read_text())
        policy.pop("tests", None)
        found += [x._replace(where=f"{name}: {x.where}") for x in _faults_in(policy)]
    return found


def _faults_in(policy: dict[str, Any]) -> Iterator[Fault]:
    for name, rule in policy.get("rules", {}).items():
        others = {x: y for x, y in policy["rules"].items() if x != name}
        yield Fault("a dropped rule", name, policy | {"rules": others})
        for kind, where, change in _changes_of(rule):
            rules = policy["rules"] | {name: rule | change}
            yield Fault(kind, f"{name}, {where}", policy | {"rules": rules})
    looks_up = [
        *policy.get("tools", ()),
        *(x["trigger"] for x in policy.get("transitions", ())[:1]),
    ]
    for tool in dict.fromkeys(looks_up):
        if "states" in policy and (tool in str(policy.get("facts")) or tool not in policy["tools"]):
            yield Fault("a late look-up", tool, _with_late(policy, tool))
    if "states" not in policy:
        for tool in ("get_user_details", "get_reservation_details"):
            yield Fault("a late look-up", tool, _only_after_a_write(policy, tool))


def _changes_of(rule: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield edits that let more through, or that turn a comparison round."""
    text = rule["require"]

    def written(found: re.Match[str], words: str) -> dict[str, Any]:
        return {"require": text[: found.start()] + words + text[found.end() :]}

    for found in _NUMBER.finditer(text):
        number, is_least = int(found[0]), text[: found.start()].endswith(("> ", ">= "))
        for wrong in (number - 1, -10) if is_least else (number + 1, number * 10 + 5):
            yield "a wrong bound", f"{number} as {wrong}", written(found, str(wrong))
    for found in re.finditer("|".join(_SLIPS), text):
        yield "a wrong comparison", f"at {found.start()}", written(found, _SLIPS[found[0]])
    for found in re.finditer("&&", text):
        yield "|| for &&", f"at {found.start()}", written(found, "||")
    for tool in rule["tools"] if len(rule["tools"]) > 1 else ():
        yield "a dropped tool", tool, {"tools": [x for x in rule["tools"] if x != tool]}
    if "else" not in rule:
        yield "an approval for a ban", "else", {"else": "approval"}


def _with_late(policy: dict[str, Any], tool: str) -> dict[str, Any]:
    """Make a look-up legal only once the task is done, and let any call take its row."""
    late = copy.deepcopy(policy)
    *_, last = late["states"].values()
    last["tools"] = [tool]
    late["tools"] = [x for x in late["tools"] if x != tool] + ["wait"]
    for state in [*late["states"].values()][:-1]:
        state["tools"] = [x for x in state.get("tools", ()) if x != tool]
    late["transitions"][0] = {x: late["transitions"][0][x] for x in ("source", "dest")}
    late["transitions"][0]["trigger"] = "wait"
    return late


def _only_after_a_write(policy: dict[str, Any], tool: str) -> dict[str, Any]:
    rule = {"tools": [tool], "require": "size(changed) > 0"}
    return policy | {"rules": policy["rules"] | {"late": rule}}


def is_found(fault: Fault) -> bool:
    governor = governor_of(yaml.safe_dump(fault.policy))
    questions = Questions(governor, tools_in_files(governor.policy), SECONDS)
    checks = questions.promises(), questions.unasked()
    return any(verdict.verdict == "refuted" for verdicts in checks for verdict in verdicts)


def is_harmless(fault: Fault) -> bool:
    """Return whether it is proved to change no verdict, as when another rule covers for it."""
    new = governor_of(yaml.safe_dump(fault.policy))
    old = governor_of((EXAMPLES / fault.where.partition(":")[0]).read_text())
    tools = tools_in_files(new.policy, old.policy)
    pairs = (new, old), (old, new)
    return all(against(*pair, tools, SECONDS).verdict == "proved" for pair in pairs)


def main() -> None:
    faults = all_faults()
    missed = [fault for fault in faults if not is_found(fault)]
    harmless = [fault for fault in missed if is_harmless(fault)]
    for fault in missed:
        print(f"{'Harmless:' if fault in harmless else 'Missed:'} {fault.kind} in {fault.where}.")
    print(f"Of {len(faults)} edits, {len(harmless)} change no verdict on any call.")
    print(f"Found {len(faults) - len(missed)} of the other {len(faults) - len(harmless)}.")


if __name__ == "__main__":
    main()
