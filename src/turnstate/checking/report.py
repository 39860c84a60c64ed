"""Check a policy: run its tests, and have Z3 reason about it if that is installed."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from turnstate.checking.file_tests import FileTests, TestResult, as_data
from turnstate.checking.tools import Tools
from turnstate.checking.verdicts import NOTHING_LOOSER, Verdict
from turnstate.support.progress import with_progress
from turnstate.task.policy import Governor

SECONDS = 3.0
NO_PROVER = "Proofs need the prove extra: pip install 'turnstate[prove]'."


@dataclass
class Report:
    tests: list[TestResult] = field(default_factory=list)
    untried: list[str] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    not_checked: str | None = None
    """Why nothing was proved."""

    @property
    def has_failed(self) -> bool:
        return any(x.failure for x in self.tests) or any(
            x.verdict == "refuted" for x in self.verdicts
        )

    @property
    def is_undecided(self) -> bool:
        return any(x.was_asked and x.verdict == "unknown" for x in self.verdicts)

    def to_dict(self) -> dict[str, Any]:
        verdicts = [
            {
                "about": x.about,
                "says": x.says,
                "place": str(x.place),
                "verdict": x.verdict,
                "why": x.why,
                "test": x.test and as_data(x.test),
            }
            for x in self.verdicts
        ]
        tests = [{"says": x.says, "place": x.place, "failure": x.failure} for x in self.tests]
        return {
            "tests": tests,
            "untried": self.untried,
            "verdicts": verdicts,
            "not_checked": self.not_checked,
        }


def check_policy(
    governor: Governor,
    tools: Tools,
    old: Governor | None = None,
    seconds: float = SECONDS,
    missing_guards: Collection[str] = (),
) -> Report:
    tests = FileTests(governor, tools)
    if missing_guards:
        why = f"The code of the guard {min(missing_guards)} is not at hand. Pass --guards FILE.py."
        not_run = [TestResult(test.says, str(test.place), why) for test in tests.all]
        return Report(not_run, [], list(undecided(governor, old, why)), why)
    report = Report(list(map(tests.run, with_progress("Running tests", tests.all))))
    report.untried = list(tests.untried()) if report.tests else []
    report.not_checked = None if find_spec("z3") else NO_PROVER
    if report.not_checked is None:
        from turnstate.checking.proving.against import against
        from turnstate.checking.proving.machines import TooLarge
        from turnstate.checking.proving.questions import Questions

        try:
            questions = Questions(governor, tools, seconds)
            report.verdicts = [*questions.promises(), *questions.unasked()]
            report.verdicts += [against(governor, old, tools, seconds)] if old else []
        except TooLarge as cause:
            report.not_checked = str(cause)
    if report.not_checked:
        report.verdicts = list(undecided(governor, old, report.not_checked))
    return report


def undecided(governor: Governor, old: Governor | None, why: str) -> Iterator[Verdict]:
    """Yield a verdict of unknown on all that was asked."""
    files = governor.policy.files
    for spec in (promise.spec for file in files for promise in file.promises):
        yield Verdict("promise", spec.says, spec.place, "unknown", why)
    if old:
        yield Verdict("against", NOTHING_LOOSER, files[0].spec.place, "unknown", why)
