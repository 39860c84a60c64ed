"""`turnstate audit`."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated

from typer import Argument, Option

from turnstate.auditing import audit as auditing
from turnstate.auditing.audit import Audit, Finding
from turnstate.auditing.logs import ERRORS
from turnstate.cli import exit_status
from turnstate.cli import options as o
from turnstate.cli.inputs import given_in, guards_in
from turnstate.cli.progress_bar import progress_bar
from turnstate.cli.streams import one_line, print_out
from turnstate.errors import UsageError
from turnstate.journal.call_events import CallDecision
from turnstate.outcome.wording import as_json_text, broken_rule_text

_CALL_WIDTH = 160


def audit(
    paths: Annotated[
        list[str],
        Argument(
            metavar="PATH",
            help="Any task files, and last a store (.db, .sqlite, postgresql://) or a JSON log.",
        ),
    ],
    task: o.Task = None,
    agent: o.OfAgent = None,
    given: o.Given = None,
    now: Annotated[
        str | None,
        Option(help="For a store's rules, and a file's lines that have no `now`.", metavar="TIME"),
    ] = None,
    errors: Annotated[
        str, Option(help="A result in a file that begins so is no receipt.", metavar="REGEX")
    ] = ERRORS,
    reads: Annotated[
        list[str] | None,
        Option(help="A file's tool that only reads, or a pattern. Repeat it.", metavar="TOOL"),
    ] = None,
    guards: o.Guards = None,
    as_json: o.AsJson = False,
) -> int:
    *more, source = paths
    if not (task or more) or source.endswith((".yaml", ".yml")):
        raise UsageError("Name task files and then a source: audit --task rules.yaml runs.db")
    tasks, data, own_guards = [*(task or ()), *more], given_in(given), guards_in(guards)
    with progress_bar():
        found = auditing.audit(
            tasks,
            source,
            agent=agent,
            given=data,
            now=now,
            errors=errors,
            reads=reads or None,
            guards=own_guards,
        )
    print_out(json.dumps(found.to_dict()) if as_json else "\n".join(_lines(found)))
    if found.blocked:
        return exit_status.AUDIT_BLOCKED
    return exit_status.AUDIT_UNCHECKED if found.unchecked else 0


def _lines(found: Audit) -> Iterator[str]:
    sections = {
        "Blocked": found.blocked,
        "Held for the user's yes": found.confirmations,
        "Held for approval": found.approvals,
        "Could not be checked": found.unchecked,
        "Decided at the time": found.decided,
    }
    for title, findings in sections.items():
        if findings:
            yield from [title, *(line for finding in findings for line in _finding(finding)), ""]
    if found.by_rule:
        yield "Calls by rule"
        yield from (f"{count:>7,}  {one_line(name)}" for name, count in found.by_rule.items())
        yield ""
    if found.never_called:
        yield one_line(f"Named, but never called: {', '.join(found.never_called)}.")
    went_through = sum(finding.succeeded for finding in found.blocked)
    yield (
        f"Conversations: {found.conversations:,}. Calls: {found.calls:,}. "
        f"Blocked: {len(found.blocked):,}, of which {went_through:,} went through at the time. "
        f"Held for a yes: {len(found.confirmations):,}. "
        f"Held for approval: {len(found.approvals):,}. "
        f"Could not be checked: {len(found.unchecked):,}."
    )


def _finding(finding: Finding) -> Iterator[str]:
    unit = "response" if finding.about == "text" else "call"
    where = f"run {finding.run_id}, {unit}" if finding.run_id else "message"
    subject = one_line(_subject(finding), _CALL_WIDTH)
    yield f"  {one_line(f'{finding.conversation}, {where} {finding.place}')}: {subject}"
    if finding.why_unread:
        yield f"    {finding.why_unread}"
    for broken in finding.broken_rules:
        yield f"    {one_line(broken.says)}"
        yield f"      {one_line(broken_rule_text(broken))}"
    if finding.quote:
        yield f"    Quote: {one_line(finding.quote)}"
    if finding.needs:
        yield f"    Needs: {one_line(', '.join(finding.needs))}"
    yield from (f"    {one_line(_decision(each))}" for each in finding.decisions)


def _subject(finding: Finding) -> str:
    if finding.about == "text":
        return f"the text {as_json_text(finding.text)}"
    if finding.why_unread:
        return finding.tool or "an unknown tool"
    call = f"{finding.tool}({as_json_text(finding.arguments)})"
    return f"the result of {call}" if finding.about == "result" else call


def _decision(decision: CallDecision) -> str:
    by = f" by {decision.by}" if decision.by else ""
    role = f" as {decision.role}" if decision.role else ""
    reason = f": {decision.reason}" if decision.reason else ""
    verdict = decision.verdict.replace("_", " ").capitalize()
    when = datetime.fromtimestamp(decision.at, UTC)
    return f"{verdict}{by}{role} at {when:%Y-%m-%d %H:%M:%S} UTC{reason}"
