"""Visit every situation that a small policy can be in, through the real fold and evaluator."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from turnstate.checking.tools import Tools
from turnstate.checking.trial import Played, Trial
from turnstate.machine.spec import Ending, StepSpec
from turnstate.task.definitions import Source
from turnstate.task.policy import Governor
from turnstate.task.tables import Doubt, Table

MOST_SITUATIONS = 150
_MISHAPS: tuple[Ending, ...] = "lost", "without_result"


class TooMany(Exception):
    pass


@dataclass
class Reached:
    """What happens in some conversation."""

    broken_promises: dict[str, int] = field(default_factory=dict)
    """Each with the fewest steps that break it."""
    running_tools: set[str] = field(default_factory=set)
    failing_rules: set[str | None] = field(default_factory=set)
    states: set[str | None] = field(default_factory=set)
    copies: set[tuple[str, str | None]] = field(default_factory=set)
    """Each key, with a state that it has moved to."""
    is_looser: bool = False
    situations: int = 0


def explore(
    trials: Sequence[Sequence[Trial]], *, is_calm: bool, is_one_task: bool = False
) -> Reached:
    """Go breadth first from each start, which has a trial of each policy. Raises `TooMany`."""
    reached, seen = Reached(), set(map(_outline, trials))
    queue = [(start, 0) for start in trials]
    for own, depth in queue:
        for broken in own[0].broken_promises():
            reached.broken_promises.setdefault(broken.promise.spec.says, depth)
        for task in (task for task in own[0].governor.policy.tasks if task.spec.states):
            reached.copies.update(own[0].states_of(task).items())
            reached.states.update(own[0].states_of(task).values() or [task.spec.initial])
        for after, played, step in _successors(own, is_calm=is_calm, is_one_task=is_one_task):
            _note(reached, played, step, depth + 1)
            if not any(x.is_forbidden for x in played) and (outline := _outline(after)) not in seen:
                seen.add(outline)
                queue.append((after, depth + 1))
        if len(seen) > MOST_SITUATIONS:
            raise TooMany
    reached.situations = len(seen)
    return reached


def starts(governors: Sequence[Governor], tools: Tools, users: Sequence[Any]) -> list[list[Trial]]:
    givens = [{"user": user} for user in users] or [{}]
    return [[Trial(governor, tools, given) for governor in governors] for given in givens]


def _note(reached: Reached, played: list[Played], step: StepSpec, depth: int) -> None:
    new, old = played[0], played[-1]
    reached.failing_rules.update(each.rule for each in new.broken + new.withheld_by)
    if step.call and not new.is_forbidden:
        reached.running_tools.add(step.call)
        reached.is_looser |= old.is_forbidden or (old.is_approved and not new.is_approved)
    for broken in new.broken_promises:
        reached.broken_promises.setdefault(broken.promise.spec.says, depth)


def _successors(
    trials: Sequence[Trial], *, is_calm: bool, is_one_task: bool
) -> Iterator[tuple[list[Trial], list[Played], StepSpec]]:
    def taken(step: StepSpec) -> tuple[list[Trial], list[Played], StepSpec]:
        after = [replace(trial) for trial in trials]
        return after, [trial.play(step) for trial in after], step

    if not is_one_task:
        yield taken(StepSpec(is_new_task=True))
    for tool in trials[0].tools.values():
        for arguments in _all_of(tool.arguments):
            steps = [StepSpec(tool.name, arguments, result) for result in _all_of(tool.result)]
            steps += (StepSpec(tool.name, arguments, ends=x) for x in (() if is_calm else _MISHAPS))
            for step in steps:
                yield (found := taken(step))
                if found[1][0].is_forbidden:
                    break


def _all_of(schema: Any) -> list[dict[str, Any]]:
    return list(schema["examples"])


def _outline(trials: Sequence[Trial]) -> str:
    """Return a text that is the same for two situations only if the same can follow from both."""
    parts: list[object] = [trials[0].given]
    for trial in trials:
        known = trial.known
        parts += (_of_table(table) for table in known.facts.values())
        for task in trial.governor.policy.tasks:
            parts.append(_of_table(known.copies_of(task, f"task {trial.task}")))
        parts.append(
            sorted(
                (call, sorted(map(str, keys)))
                for (source, call), keys in known.listed.items()
                if keys and _may_vary(source)
            )
        )
    return repr(parts)


def _may_vary(source: Source) -> bool:
    """Return whether a look-up's rows are not known from its arguments."""
    return source.key is not None and source.key.expression.text != "args.id"


def _of_table(table: Table) -> object:
    def of_doubt(doubt: Doubt) -> object:
        return doubt.lacks, doubt.state, doubt.cause.names

    doubts = sorted((str(key), of_doubt(doubt)) for key, doubt in table.doubts.items())
    failed = sorted((str(key), doubt.cause.names) for key, doubt in table.failed.items())
    rows = sorted((str(key), repr(row)) for key, row in table.rows.items())
    return rows, doubts, failed, table.whole_doubt is not None
