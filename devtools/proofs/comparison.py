"""Compare the prover's verdicts on one seeded policy with what brute force finds."""

import random
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from devtools.proofs.brute_force import Reached, TooMany, explore, starts
from devtools.proofs.policies import (
    IDS,
    Typed,
    as_told,
    changed,
    random_policy,
    tools_for,
    with_ids,
)
from turnstate.checking.file_tests import FileTests
from turnstate.checking.proving.against import against
from turnstate.checking.proving.questions import Questions
from turnstate.checking.tools import KnownTool, Tools
from turnstate.checking.trial import Trial
from turnstate.checking.verdicts import Verdict
from turnstate.run.machines import policy_for
from turnstate.task.policy import Governor

SECONDS = 0.5
_TYPED: tuple[Typed, ...] = "all", "nothing", "all", "arguments"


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
            return _compared(chance, _TYPED[seed % len(_TYPED)])
        except TooMany:
            continue


def _compared(chance: random.Random, typed: Typed) -> Comparison:
    ids: list[Any] = IDS if typed == "all" else chance.choice([IDS, [7, 8]])
    policy = random_policy(chance, typed)
    is_edited = chance.random() < 0.15
    policies = [policy, changed(chance, policy)] if is_edited else [policy]
    texts = [yaml.safe_dump(with_ids(x, ids), width=200) for x in policies]
    result = Comparison(f"# The prover has the types of {typed}.\n" + "--- against\n".join(texts))
    governors, tools = list(map(governor_of, texts)), tools_for(texts[0], ids, typed)
    governor, users = governors[0], ids if "given" in texts[0] else []
    own = starts([governor], tools, users)
    reached = explore(own, is_calm=False)
    reached.failing_rules = explore(own, is_calm=True).failing_rules
    if is_edited:
        reached.is_looser = explore(starts(governors, tools, users), is_calm=False).is_looser
    questions = Questions(governor, as_told(tools, typed), SECONDS)
    verdicts = [*questions.promises(), *questions.unasked()]
    verdicts += (against(governor, old, as_told(tools, typed), SECONDS) for old in governors[1:])
    result.counts["situations"] = reached.situations
    for verdict in verdicts:
        result.counts[f"{verdict.about} {verdict.verdict}"] += 1
        if verdict.verdict == "unknown":
            continue
        # Without types the prover may find steps with values that brute force does not try.
        if typed == "all" or not _rests_on_steps(verdict):
            found = _faults(verdict, reached, governor, tools)
        else:
            found = _faults_in_steps(verdict, governor, tools)
        result.faults += (f"{verdict.says}: {verdict.verdict}, but {x}" for x in found)
    return result


def _rests_on_steps(verdict: Verdict) -> bool:
    if verdict.about in ("tool", "rule", "task"):
        return verdict.verdict == "proved"
    return verdict.verdict == "refuted" and verdict.about != "dead_end"


def _faults_in_steps(verdict: Verdict, governor: Governor, tools: Tools) -> Iterator[str]:
    """Replay a refutation. As a test it must fail, though every step goes through."""
    if test := verdict.test:
        if FileTests(governor, tools).run(test).failure is None:
            yield "its test passes"
        trial = Trial(governor, tools, dict(test.given))
        if any(trial.play(step).is_forbidden for step in test.steps):
            yield "one of its steps is forbidden"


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
    # Brute force has to go on with the ids that the steps have, which may be none of its own.
    ids = list(dict.fromkeys(x.args["id"] for x in verdict.test.steps if "id" in x.args))
    tools = {name: _also_for(ids, tool) for name, tool in tools.items()}
    trial, (task,) = Trial(governor, tools, dict(verdict.test.given)), governor.policy.tasks
    for step in verdict.test.steps:
        trial.play(step)
    reached = explore([[trial]], is_calm=False, is_one_task=True)
    keys = {str(step.args.get("id")) for step in verdict.test.steps} if task.per else {""}
    return all(any((key, end) in reached.copies for end in ends) for key in keys)


def _also_for(ids: list[Any], tool: KnownTool) -> KnownTool:
    assert tool.arguments
    usual = tool.arguments["examples"]
    more = (x | {"id": each} for each in ids for x in usual if x.get("id") == usual[0]["id"])
    return replace(tool, arguments={"examples": [*usual, *(x for x in more if x not in usual)]})
