"""`turnstate check` and `schema`."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from textwrap import indent
from typing import Annotated

from typer import Argument, Option

from turnstate.checking.file_tests import as_yaml
from turnstate.checking.picture import graph_of
from turnstate.checking.report import SECONDS, Report, check_policy
from turnstate.checking.tools import Tools, lookalike_tools, tools_in_files, tools_of_agent
from turnstate.cli import exit_status
from turnstate.cli import options as o
from turnstate.cli.commands.pictures import BY_SUFFIX, writing_to
from turnstate.cli.inputs import guards_in
from turnstate.cli.progress_bar import progress_bar
from turnstate.cli.streams import counted, print_err, print_err_lines, print_out
from turnstate.errors import MachineError, UsageError
from turnstate.machine.draw import FORMATS
from turnstate.machine.firing import Machine
from turnstate.machine.load import SCHEMA, shipped_machines
from turnstate.run.machines import load_alone
from turnstate.support.blocking import run_blocking
from turnstate.support.escaping import harmless
from turnstate.task.policy import Governor, Policy

_SHOWN = {
    "tool": ("tool", "can run"),
    "task": ("task", "can be done"),
    "dead_end": ("machine", "without a dead end"),
    "rule": ("rule", "can fail"),
}


def check(
    files: Annotated[
        list[str] | None, Argument(metavar="FILE", help="By default, the shipped machines.")
    ] = None,
    agent: Annotated[
        str | None,
        Option(help="Check its task files, or these, against its tools.", metavar="FILE.py:NAME"),
    ] = None,
    against: Annotated[
        list[str] | None,
        Option(help="Find a call that this older file stopped.", metavar="OLD.yaml"),
    ] = None,
    seconds: Annotated[
        float, Option(min=0.001, help="For each search or proof.", metavar="N")
    ] = SECONDS,
    diagram: Annotated[
        Path | None, Option(help="Draw the first refutation's path.", metavar="FILE")
    ] = None,
    guards: o.Guards = None,
    as_json: o.AsJson = False,
) -> int:
    """Task files that are named together may use one another's facts."""
    own_guards, errors, machines = guards_in(guards), list[str](), dict[str, Machine]()
    for source in files or (() if agent else shipped_machines()):
        try:
            machines[source] = load_alone(source, own_guards)
        except MachineError as error:
            errors.append(str(error))
    tasks = [machine for machine in machines.values() if machine.spec.is_task]
    subject, older = _Subject(), [load_alone(x, own_guards) for x in against or ()]
    try:
        subject = _subject(Policy(tasks) if tasks else None, None if errors else agent)
    except MachineError as error:
        # It may only lack the facts of a file that did not load.
        later = "The other task files can be checked once that is mended."
        errors.append(later if errors else str(error))
        machines = {source: x for source, x in machines.items() if not x.spec.is_task}
    if subject.governor and not tasks:
        machines |= {x.spec.place.file: x.machine for x in subject.governor.policy.tasks}
    missing = {name for x in tasks + older for name in x.spec.own_guards} - {*own_guards}
    report = Report() if errors else _report(subject, older, seconds, missing)
    if as_json:
        proved = {source: machine.proved for source, machine in machines.items()}
        print_out(json.dumps({"errors": errors, "machines": proved, **report.to_dict()}, indent=2))
    else:
        for message in errors:
            print_err_lines(message)
        loaded = (line for pair in machines.items() for line in _proved(*pair, report))
        for line in [*loaded, *subject.notes, *_lines(report)]:
            print_out(harmless(line))
    if diagram and subject.governor:
        _draw(subject.governor, report, diagram)
    if errors or report.has_failed:
        return exit_status.OTHER
    return exit_status.UNDECIDED if report.is_undecided else 0


@dataclass
class _Subject:
    governor: Governor | None = None
    tools: Tools | None = None
    """None without an agent."""
    notes: list[str] = field(default_factory=list)


def _subject(policy: Policy | None, reference: str | None) -> _Subject:
    if reference is None:
        return _Subject(Governor(policy) if policy else None)
    from turnstate.cli.launch import LaunchOptions
    from turnstate.governance import survey

    runtime = LaunchOptions(agent=reference).build()._runtime
    own = policy or runtime.plan.policy
    tools, writes = run_blocking(partial(survey, runtime, own))
    others = () if policy else runtime.plan.team.others_tasks
    inner = (agent.policy for tool in tools for agent in tool.inside if agent.policy)
    subject = _Subject(Governor(own, others=others) if own else None, tools_of_agent(tools))
    if files := dict.fromkeys(x.spec.place.file for each in inner for x in each.tasks):
        subject.notes.append(
            f"Not checked, and no proof counts on them: the inner agents' {', '.join(files)}. "
            "Name those agents with --agent."
        )
    if own:
        subject.notes.append(
            "Every tool and every field that the task files name is there, where types say."
        )
    subject.notes.append(f"Write tools that nothing governs: {', '.join(writes) or 'none'}.")
    return subject


def _report(subject: _Subject, older: list[Machine], seconds: float, missing: set[str]) -> Report:
    if older and not (subject.governor and all(machine.spec.is_task for machine in older)):
        raise UsageError("--against compares task files. Name the new ones, and then the old.")
    if subject.governor is None:
        return Report()
    old = Governor(Policy(older)) if older else None
    tools = subject.tools or tools_in_files(*(x.policy for x in (subject.governor, old) if x))
    reads = [x.name for x in tools.values() if not (x.is_write or x.is_stand_in)]
    if subject.tools is None and reads:
        subject.notes.append(f"Without --agent, these are taken for reads: {', '.join(reads)}.")
    with progress_bar():
        report = check_policy(subject.governor, tools, old, seconds, missing)
    if subject.tools is None:
        report.verdicts += lookalike_tools(subject.governor.policy)
        if any(verdict.test for verdict in report.verdicts):
            subject.notes.append(
                "Without --agent, a test that is printed may lack arguments that a tool needs."
            )
    return report


def _lines(report: Report) -> Iterator[str]:
    """Yield the tests, and then the verdicts. Those that nobody asked for are summed up."""
    failed = [test for test in report.tests if test.failure]
    for test in failed:
        yield f"\nFAILED {test.says}\n{indent(str(test.failure), '  ')}"
    if report.tests:
        yield f"\nTests: {len(report.tests) - len(failed)} passed, {len(failed)} failed."
        yield from (f"  {line}" for line in report.untried)
    quiet = [x for x in report.verdicts if x.verdict == "proved" and not x.was_asked]
    if report.verdicts or report.not_checked:
        yield ""
    for verdict in (verdict for verdict in report.verdicts if verdict not in quiet):
        yield f"{verdict.verdict.capitalize()}: {verdict.says} ({verdict.place})"
        if verdict.why and verdict.why != report.not_checked:
            yield f"  {verdict.why}"
        if verdict.test:
            yield f"tests:\n{as_yaml(verdict.test)}\n"
    counts = Counter[str](verdict.about for verdict in quiet)
    shown = [f"{counted(counts[x], noun)} {can}" for x, (noun, can) in _SHOWN.items() if counts[x]]
    if shown:
        yield f"Also shown: {', '.join(shown)}."
    if report.not_checked:
        yield f"Nothing was proved of rules and facts. {report.not_checked}"


def _draw(governor: Governor, report: Report, output: Path) -> None:
    if refutation := next((verdict for verdict in report.verdicts if verdict.test), None):
        drawn = FORMATS[BY_SUFFIX.get(output.suffix.lower(), "mermaid")](
            graph_of(governor, refutation)
        )
        with writing_to(output):
            output.write_bytes(drawn.encode() if isinstance(drawn, str) else drawn)
    else:
        print_err("No refutation has steps, so nothing was drawn.")


def _proved(source: str | Path, machine: Machine, report: Report) -> Iterator[str]:
    spec, business = machine.spec, machine.spec.business
    parts = [f"{len(spec.states)} states, {len(spec.rows)} rows"] if spec.states else []
    counts = {
        "fact": len(business.facts),
        "rule": len(business.rules),
        "quote": len(business.quotes),
    }
    parts += (counted(count, noun) for noun, count in counts.items() if count)
    if business.given is not None:
        parts.append(f"{counted(len(business.given['properties']), 'field')} of given")
    is_ok = not (spec.is_task and (report.has_failed or report.is_undecided))
    yield f"{source}: {'ok' if is_ok else 'loaded'} ({', '.join(parts) or 'lets alone'})"
    yield from (f"  {proved}" for proved in machine.proved)
    if confirmed := [tool for quote in business.quotes for tool in quote.tools]:
        yield f"  The user must say yes to a quote before: {', '.join(confirmed)}."
    if any(counts.values()) or business.lets or any(row.when for row in spec.rows):
        yield "  Every expression is valid, and uses only names that it can see."


def schema() -> int:
    print_out(SCHEMA.read_text(encoding="utf-8").rstrip())
    return 0
