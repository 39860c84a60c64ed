"""Run the tests in task files, say what they leave untried, and write a test down."""

import copy
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from typing import Any, NamedTuple, cast

import yaml

from turnstate.checking.tools import InvalidArguments, Tools
from turnstate.checking.trial import (
    FIRST_MOMENT,
    UNEVALUABLE,
    VERDICTS,
    BrokenPromise,
    Played,
    Trial,
    roles_named_by,
)
from turnstate.checking.uses import Use, Uses
from turnstate.errors import UsageError
from turnstate.journal.task_records import BrokenRule
from turnstate.machine.document import suggest
from turnstate.machine.firing import Machine, OnRow
from turnstate.machine.spec import FileTest, Row, StepSpec, plain_says
from turnstate.support.cached import cached_property
from turnstate.task.given import require_declared
from turnstate.task.policy import Governor, Policy, is_undecided

_NEARLY_THE_SAME = 0.75
_MOST_CORRECTIONS = 50


class Misspelling(NamedTuple):
    written: str
    meant: str

    @property
    def is_close(self) -> bool:
        return (
            SequenceMatcher(None, self.written.lower(), self.meant.lower()).ratio()
            >= _NEARLY_THE_SAME
        )


class Speller:
    """Finds the fields of a test that may be misspelt: the files read none, and lack another."""

    def __init__(self, uses: Uses, tools: Tools) -> None:
        self._uses, self._tools = uses, tools

    def misspellings(self, test: FileTest) -> list[Misspelling]:
        """Return each pairing of an unread field with one that is missing beside it."""
        found = list(_unread(test.given, self._uses.given))
        for step in test.steps:
            for part, use in self._uses_in(step).items():
                found += _unread(getattr(step, part), use)
        return list(dict.fromkeys(found))

    def corrected(self, test: FileTest, slips: Sequence[Misspelling]) -> FileTest:
        def corrected_step(step: StepSpec) -> StepSpec:
            uses = self._uses_in(step).items()
            return replace(step, **{x: _renamed(getattr(step, x), use, slips) for x, use in uses})

        given = _renamed(test.given, self._uses.given, slips)
        return replace(test, given=given, steps=tuple(map(corrected_step, test.steps)))

    def _uses_in(self, step: StepSpec) -> dict[str, Use]:
        of_call = self._uses.calls[self._tools[step.call]] if step.call else {}
        return {"given": self._uses.given, **of_call}


def _inside(use: Use, name: str | None = None) -> Use:
    return use.root.fields.get(name or "") or use.root.inner.get("element") or Use()


def _beside_one_another(data: Mapping[str, Any], use: Use) -> list[Misspelling]:
    read = use.root.fields
    return [Misspelling(str(x), y) for x in data if x not in read for y in read if y not in data]


def _unread(data: Any, use: Use) -> Iterator[Misspelling]:
    if isinstance(data, list):
        for element in data:
            yield from _unread(element, _inside(use))
    elif isinstance(data, Mapping):
        yield from _beside_one_another(data, use)
        for name, part in data.items():
            yield from _unread(part, _inside(use, name))


def _renamed(data: Any, use: Use, slips: Sequence[Misspelling]) -> Any:
    if isinstance(data, list):
        return [_renamed(element, _inside(use), slips) for element in data]
    if not isinstance(data, Mapping):
        return data
    meant = dict(slip for slip in _beside_one_another(data, use) if slip in slips)
    renamed = {meant.get(name, name): part for name, part in data.items()}
    return {name: _renamed(part, _inside(use, name), slips) for name, part in renamed.items()}


@dataclass(frozen=True)
class TestResult:
    says: str
    place: str
    failure: str | None = None
    """It names the step, the rule and the values that it saw."""


@dataclass
class FileTests:
    """Runs tests, and remembers which rules and rows they have made pass and fail."""

    governor: Governor
    tools: Tools
    _passed: set[object] = field(default_factory=set)
    _failed: set[object] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._unwatched = self.governor
        machines = [self._watched(task.machine) for task in self.governor.policy.tasks]
        self.governor = replace(self.governor, policy=Policy(machines))

    @property
    def all(self) -> list[FileTest]:
        return [x for task in self.governor.policy.tasks for x in task.spec.business.tests]

    def run(self, test: FileTest) -> TestResult:
        for number, failure in self._all_failures(test):
            step = test.steps[number - 1]
            what = f"step {number}" + (f", {step.call}" if step.call else "")
            return TestResult(test.says, str(test.place), f"{step.place}: {what}: {failure}")
        return TestResult(test.says, str(test.place))

    def _all_failures(self, test: FileTest) -> Iterator[tuple[int, str]]:
        trial = self._trial(self.governor, test)
        for number, step in enumerate(test.steps, 1):
            yield from ((number, failure) for failure in self._failures(trial, step))
        yield from self._stops_by_misspelling(test)
        yield from self._stops_by_mistake(test)

    def _trial(self, governor: Governor, test: FileTest) -> Trial:
        return Trial(governor, self.tools, dict(test.given), test.now or FIRST_MOMENT)

    @cached_property
    def _speller(self) -> Speller:
        return Speller(Uses([self._unwatched.policy], self.tools), self.tools)

    def _stops_by_misspelling(self, test: FileTest) -> Iterator[tuple[int, str]]:
        """Yield the steps that are stopped as expected, and are not once a name is corrected."""
        slips = self._speller.misspellings(test)
        close = [slip for slip in slips if slip.is_close]
        corrections = [*([slip] for slip in [*close, *slips][:_MOST_CORRECTIONS]), close]
        for correction in filter(None, corrections):
            corrected = self._speller.corrected(test, correction)
            before, after = self._trial(self._unwatched, test), self._trial(self._unwatched, test)
            after.given = dict(corrected.given)
            for number, step in enumerate(corrected.steps, 1):
                played = before.play(test.steps[number - 1])
                try:
                    if _seems_as_expected(after.play(step), step):
                        continue
                except InvalidArguments:
                    break
                objections = played.broken + played.withheld_by
                # A name that is far from the missing one may be meant, if the rules can do without.
                if any(x.error or correction[0].is_close for x in objections):
                    yield number, _about_misspellings(correction)
                break

    def _stops_by_mistake(self, test: FileTest) -> Iterator[tuple[int, str]]:
        """Yield the steps that are stopped as expected only since something has no value."""
        trial = self._trial(self._unwatched, test)
        for number, step in enumerate(test.steps, 1):
            if not _is_as_expected(played := trial.play(step), step):
                reasons = "".join(f"\n  {about_rule(x)}" for x in played.unevaluable)
                advice = f"Correct the test's values, or expect {UNEVALUABLE} if you mean them."
                yield number, f"it is stopped by a rule that has no value. {advice}{reasons}"

    def untried(self) -> Iterator[str]:
        """Say which rules and rows no test has made both pass and fail."""
        for file, rule in self.governor.policy.rules:
            spec = rule.spec
            if spec.about != "quote" and (
                lack := self._lack(spec.name, (file.spec.name, spec.name))
            ):
                yield f"{spec.place}: no test makes the rule {spec.name} {lack}."
        for task in self.governor.policy.tasks:
            for row in (row for row in task.spec.rows if row.dest):
                if lack := self._lack(row, row if row.is_guarded else None):
                    name = f"{row.source} --{row.label}--> {row.dest}"
                    yield f"{row.place}: no test makes the row {name} {lack}."

    def _lack(self, passing: object, failing: object) -> str:
        lacks = [] if passing in self._passed else ["pass"]
        lacks += [] if failing is None or failing in self._failed else ["fail"]
        return " or ".join(lacks)

    def _watched(self, machine: Machine) -> Machine:
        def fire(state: str, trigger: str, subject: object, on_row: OnRow | None = None) -> Row:
            taken = machine.fire(state, trigger, subject, on_row)
            group = machine.spec.groups[taken.source, taken.trigger]
            self._passed.add(taken)
            self._failed.update(group[: group.index(taken)])
            return taken

        watched: Any = copy.copy(machine)
        watched.fire = fire
        return cast(Machine, watched)

    def _failures(self, trial: Trial, step: StepSpec) -> Iterator[str]:
        policy = self.governor.policy
        known = [
            *VERDICTS,
            *(x.name for x in policy.tasks),
            *(x.spec.name for _, x in policy.rules),
            *(x.spec.role for _, x in policy.rules if x.spec.role),
            *(role for file in policy.files for x in file.promises for role in roles_named_by(x)),
        ]
        for word in (word for word in step.expect if word not in known):
            yield f"there is no rule or verdict {word!r}. {suggest(word, known)}"
        if step.call is not None and step.call not in self.tools:
            yield f"there is no tool {step.call!r}. {suggest(step.call, self.tools)}"
        try:
            require_declared(dict(trial.given if step.given is None else step.given), policy.files)
            played = trial.play(step)
        except (InvalidArguments, UsageError) as flaw:
            yield str(flaw)
            return
        self._passed.update(played.passed)
        objections = played.broken + played.withheld_by
        self._failed.update((x.task, x.rule) for x in objections if x not in played.unevaluable)
        if not _seems_as_expected(played, step):
            expected = " or ".join(step.expect) or "it to go through"
            reasons = "".join(f"\n  {about_rule(x)}" for x in objections)
            yield f"expected {expected}, and got {played.verdicts[0]}.{reasons}"
        if step.quote is not None and step.quote != played.quote:
            yield f"expected the quote {step.quote!r}, and got {played.quote!r}."
        yield from map(about_promise, played.broken_promises)


def _is_as_expected(played: Played, step: StepSpec) -> bool:
    if step.expect in ((), ("allowed",)) and (played.is_forbidden or played.withheld_by):
        return False
    return not step.expect or not {*step.expect}.isdisjoint(played.verdicts)


def _seems_as_expected(played: Played, step: StepSpec) -> bool:
    """Count a rule that has no value as broken. A later round says why it has none."""
    return _is_as_expected(played, step) or _is_as_expected(replace(played, unevaluable=[]), step)


def _about_misspellings(slips: list[Misspelling]) -> str:
    found = " and ".join(f"{slip.written!r} in place of {slip.meant!r}" for slip in slips)
    return f"it is stopped only because the test has {found}. Correct that name, or take it out."


def values_seen(saw: dict[str, Any], error: str | None) -> str:
    values = ", ".join(f"{x} = {json.dumps(y, ensure_ascii=False)}" for x, y in saw.items())
    parts = [f" It saw {values}."] if values else []
    return "".join([*parts, f" It has no value: {error}." if error else ""])


def about_rule(broken: BrokenRule) -> str:
    name = f"rule {broken.rule}" if broken.rule else f"machine {broken.task}"
    is_named = is_undecided(broken) or broken.says == plain_says(str(broken.rule))
    says = broken.says if is_named else f"The {name}: {broken.says}"
    return f"{says}{values_seen(broken.saw, broken.error)}"


def about_promise(broken: BrokenPromise) -> str:
    return (
        f"it breaks the promise: {broken.promise.spec.says}{values_seen(broken.saw, broken.error)}"
    )


def as_data(test: FileTest) -> dict[str, Any]:
    """Return a test as a file would hold it, without what is at its default."""

    def step_data(step: StepSpec) -> dict[str, Any]:
        fields = {
            "new_task": step.is_new_task or None,
            "user": step.user,
            "call": step.call,
            "args": dict(step.args) or None,
            "result": step.result,
            "ends": None if step.ends == "succeeded" else step.ends,
            "now": step.now and step.now.isoformat(),
            "expect": step.expect[0] if len(step.expect) == 1 else list(step.expect) or None,
        }
        return {key: value for key, value in fields.items() if value is not None}

    given = {"given": dict(test.given)} if test.given else {}
    return {"says": test.says, **given, "steps": list(map(step_data, test.steps))}


class _Dumper(yaml.SafeDumper):
    """Quotes a text such as 1e3, which is a number to the reader of task files."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.\d]"), [*"-+.0123456789"])


def as_yaml(test: FileTest) -> str:
    """Write a test so that it can be pasted under `tests`."""

    def flow(value: object) -> str:
        text = yaml.dump(
            [value], Dumper=_Dumper, default_flow_style=True, sort_keys=False, width=10**9
        )
        return text.strip()[1:-1]

    data = as_data(test)
    lines = [f"  - says: {flow(data['says'])}"]
    lines += [f"    given: {flow(data['given'])}"] if "given" in data else []
    return "\n".join([*lines, "    steps:", *(f"      - {flow(x)}" for x in data["steps"])])
