"""Compare the prover's verdicts on one seeded policy with what brute force finds."""

import random
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from devtools.proofs.brute_force import Reached, TooMany, explore, starts
from devtools.proofs.policies import IDS, Policy, changed, random_policy, tools_for
from turnstate.checking.proving.questions import Questions, against
from turnstate.checking.tools import Tools
from turnstate.checking.trial import Trial
from turnstate.checking.verdicts import Verdict
from turnstate.run.machines import policy_for
from turnstate.task.policy import Governor

SECONDS = 0.5


@dataclass
class Comparison:
    text: str
    faults: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


def governor_of(*texts: str) -> Governor:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.yaml") for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return Governor(policy_for(paths, ()))


def compare(seed: int) -> Comparison:
    """A policy with too many situations to visit is passed over for the seed's next one."""
    chance = random.Random(seed)
    while True:
        try:
            return _compared(random_policy(chance), chance)
        except TooMany:
            continue


def _compared(policy: Policy, chance: random.Random) -> Comparison:
    if reads_given := "given" in str(policy):
        policy["given"] = {"user": IDS}
    result = Comparison(text := yaml.safe_dump(policy, width=200))
    governor, tools = governor_of(text), tools_for(text)
    own = starts([governor], tools, reads_given=reads_given)
    reached = explore(own, is_calm=False)
    reached.failing_rules = explore(own, is_calm=True).failing_rules
    questions = Questions(governor, tools, SECONDS)
    verdicts = [*questions.promises(), *questions.unasked()]
    if chance.random() < 0.15:
        old = governor_of(old_text := yaml.safe_dump(changed(chance, policy), width=200))
        result.text += f"--- against\n{old_text}"
        both = starts([governor, old], tools, reads_given=reads_given)
        reached.is_looser = explore(both, is_calm=False).is_looser
        verdicts.append(against(governor, old, tools, SECONDS))
    result.counts["situations"] = reached.situations
    for verdict in verdicts:
        result.counts[f"{verdict.about} {verdict.verdict}"] += 1
        if verdict.verdict != "unknown":
            found = _faults(verdict, reached, governor, tools)
            result.faults += (f"{verdict.says}: {verdict.verdict}, but {x}" for x in found)
    return result


def _faults(verdict: Verdict, reached: Reached, governor: Governor, tools: Tools) -> Iterator[str]:
    states = governor.policy.tasks[0].spec.states
    accepting = {name for name, state in states.items() if state.is_accepting}
    match verdict.about:
        case "promise":
            holds = verdict.says not in reached.broken_promises
            fewest = reached.broken_promises.get(verdict.says)
            if verdict.test and fewest is not None and fewest < len(verdict.test.steps):
                yield f"{fewest} steps are enough"
        case "against":
            holds = not reached.is_looser
        case "tool":
            holds = verdict.says.split()[0] in reached.running_tools
        case "rule":
            holds = verdict.says.split()[2] in reached.failing_rules
        case "task":
            holds = not accepting.isdisjoint(reached.states)
        case "dead_end":
            holds = verdict.test is None or _can_end_after(verdict, governor, tools, accepting)
    if holds != (verdict.verdict == "proved"):
        yield "brute force says otherwise"


def _can_end_after(verdict: Verdict, governor: Governor, tools: Tools, ends: set[str]) -> bool:
    """Return whether every copy can still get to an ending after the steps."""
    assert verdict.test
    trial, (task,) = Trial(governor, tools, dict(verdict.test.given)), governor.policy.tasks
    for step in verdict.test.steps:
        trial.play(step)
    reached = explore([[trial]], is_calm=False, is_one_task=True)
    return all(any((x, end) in reached.copies for end in ends) for x in (IDS if task.per else [""]))
