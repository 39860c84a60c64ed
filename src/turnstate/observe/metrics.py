"""Measure a run from the records that its owner has just stored.

Only one owner can store a record, and a journal that is read back never comes here. So nothing is
counted twice, however often a run is resumed.
"""

import time
from collections.abc import Iterable, Sequence

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal.task_records import BrokenRule, Ruled, TextRuled
from turnstate.observe import conventions
from turnstate.observe.conventions import Attributes, present
from turnstate.observe.instruments import Instruments, instruments
from turnstate.run.call import Call
from turnstate.run.state import Attempt, Run


def start_metrics(run: Run, agent_name: str | None, *, is_summary: bool) -> "RunMetrics | None":
    """Start to measure a run, or return None if the application records no metrics."""
    found = instruments()
    return RunMetrics(found, run, agent_name, is_summary) if found else None


class RunMetrics:
    """Measures one owner's turn at a run. Of a run that writes a summary, only requests count."""

    def __init__(self, to: Instruments, run: Run, agent_name: str | None, is_summary: bool) -> None:
        self._to, self._is_summary = to, is_summary
        # Another agent may have been handed the run only to cancel it.
        name = run.requirements.agent if run.requirements else agent_name
        self._agent = present({"gen_ai.agent.name": name})
        self._url = ""
        self._first_model: Attributes | None = None
        self._held_since, self._has_moved = time.monotonic(), False
        self._latest_step = run.path[-1] if run.path else None
        self._attempts = len(run.attempts)
        self._began: dict[str | None, float] = {}
        """When this owner started each call that is running, and under None the attempt."""

    def use_server(self, url: str) -> None:
        """Note where the requests go from now on."""
        self._url = url

    def show_records(self, run: Run, records: Sequence[r.Record]) -> None:
        self._has_moved |= bool(records)
        for record in records:
            match record:
                case r.Requested():
                    self._attempts += 1
                    self._began[None] = time.monotonic()
                case r.Transition(call_id=None):
                    self._move_run(run, record)
                case r.Transition(call_id=str(call_id)):
                    self._move_call(run.calls[call_id], record)
                case Ruled() if not record.forbidding:
                    self._count_rules(_newly_broken(run, record), "call", run.calls[record.call_id])
                case c.WithResult() | c.WithoutResult():
                    broken = (rule for verdict in record.verdicts for rule in verdict.broken_rules)
                    self._count_rules(broken, "result", run.calls[record.call_id])
                case TextRuled(broken=rules) | r.Checked(broken_rules=rules):
                    self._count_rules(rules, "text", None)

    def end(self, run: Run, error: BaseException | None) -> None:
        if self._has_moved and not self._is_summary:
            model = self._first_model or conventions.model_attributes(run.origin, self._url)
            attributes = {**model, "gen_ai.operation.name": "invoke_agent"}
            self._time(self._held_since, attributes, conventions.error_of_run(run, error))

    def _move_run(self, run: Run, step: r.Transition) -> None:
        before, self._latest_step = self._latest_step, step
        is_inner = run.start.parent is not None
        if conventions.ends_attempt(step):
            self._end_attempt(run.attempts[self._attempts - 1], step)
        # When an inner run waits, so does the run around it.
        if before and before.kind == "waiting" and not is_inner:
            attributes = {**self._agent, "turnstate.state": before.dest}
            if before.needs:
                attributes["turnstate.role"] = ",".join(sorted(before.needs))
            self._to.wait_durations.record(max(0.0, step.at - before.at), attributes)
        if step.kind == "final" and not self._is_summary:
            ending: Attributes = {"turnstate.state": step.dest, "turnstate.is_inner": is_inner}
            self._to.endings.add(1, self._agent | ending)

    def _end_attempt(self, attempt: Attempt, step: r.Transition) -> None:
        model = conventions.model_attributes(attempt.origin, self._url)
        self._first_model = self._first_model or model
        attributes = {**model, "gen_ai.operation.name": "chat"}
        if fullest := attempt.fullest:
            attributes["gen_ai.response.model"] = conventions.shortened(fullest.reply.model)
            for kind, count in conventions.known_tokens(fullest.reply.usage).items():
                of_tokens = {**self._agent, **attributes, "gen_ai.token.type": kind}
                self._to.tokens.record(count, present(of_tokens))
        state = attempt.replies[-1].establishes if attempt.replies else step.dest
        self._time(self._began.pop(None, None), attributes, conventions.error_of_state(state))

    def _move_call(self, call: Call, step: r.Transition) -> None:
        if step.source == "running":
            attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": call.name}
            began = self._began.pop(call.id, None)
            self._time(began, attributes, conventions.error_of_try(call, step))
        if step.dest == "running":
            self._began[call.id] = time.monotonic()
        if step.dest == "forbidden":
            self._count_rules((x for x in call.broken_rules if not x.asks_approval), "call", call)

    def _time(self, began: float | None, attributes: Attributes, error: str | None) -> None:
        """Record an operation's duration, unless an earlier owner began it."""
        if began is not None:
            attributes = present({**self._agent, **attributes, "error.type": error})
            self._to.durations.record(time.monotonic() - began, attributes)

    def _count_rules(self, rules: Iterable[BrokenRule], about: str, call: Call | None) -> None:
        for broken in rules:
            attributes = {
                **self._agent,
                # A name that the model invented is content.
                "gen_ai.tool.name": call.name if call and call.effect else None,
                "turnstate.task": broken.task,
                "turnstate.rule": broken.rule,
                "turnstate.about": about,
                "turnstate.verdict": "approval" if broken.asks_approval else "forbidden",
            }
            self._to.broken_rules.add(1, present(attributes))


def _newly_broken(run: Run, ruled: Ruled) -> list[BrokenRule]:
    """Return the rules that ask for the call's approval for the first time.

    A call is ruled on again before it starts, and that may be under another owner.
    """
    if not ruled.broken:
        return []
    asked: set[tuple[str, str | None]] = set()
    for record in run.journal:
        if record is ruled:
            break
        if isinstance(record, Ruled) and record.call_id == ruled.call_id and not record.forbidding:
            asked.update((broken.task, broken.rule) for broken in record.broken)
    return [broken for broken in ruled.broken if (broken.task, broken.rule) not in asked]
