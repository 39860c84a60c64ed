"""Apply a run's task files to the ledger: what they know now, and what they say of a call."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from turnstate.errors import Blocked
from turnstate.journal.ledger import Entry, Receipt
from turnstate.journal.records import Record
from turnstate.journal.task_records import (
    BrokenRule,
    Ruled,
    StatesDoubted,
    StatesRefolded,
    TaskMoved,
    TasksChanged,
)
from turnstate.protocols.values import JSON
from turnstate.run.call import Call
from turnstate.run.dialogue import dialogue_of
from turnstate.run.echoes import Echoes
from turnstate.run.ledger import as_started
from turnstate.run.plan import Hook, Hooks, ParentPolicy, Plan
from turnstate.run.retries import done_by_earlier_tries
from turnstate.run.state import Run
from turnstate.task.policy import Governor, Policy, PolicyView, entry_for_text


def governors(plan: Plan) -> list[Governor]:
    """Return the governors of the outer runs, the outermost first, and then the run's own."""
    parent = plan.parent_policy
    if plan.policy is None:
        return [*parent.governors]
    return [*parent.governors, Governor(plan.policy, parent.depth, plan.team.others_tasks)]


def policy_for_inner_runs(plan: Plan, run: Run) -> ParentPolicy:
    return ParentPolicy(
        governors(plan),
        plan.hooks.at("before_call", "after_call"),
        len(run.tasks),
        dialogue_of(plan, run),
        plan.fixed_now,
        done_by_earlier_tries(plan, run),
    )


def own_policy_state(plan: Plan, run: Run) -> PolicyView | None:
    if plan.policy is None:
        return None
    return PolicyView(Governor(plan.policy, len(run.outer_tasks)), run.ledger, run.tasks)


def missing_files(plan: Plan, run: Run) -> list[str]:
    """Name the run's task files that the agent lacks, also under any other name."""
    tasks, had = plan.policy.tasks if plan.policy else [], [task.name for task in run.task.files]
    new, kept = [x for x in tasks if x.name not in had], {x.name for x in tasks}
    return [
        name
        for name in had
        if name not in kept
        and not any(task.shares_a_tool_with(run.graph_of_task(name) or {}) for task in new)
    ]


def judge(plan: Plan, run: Run, call_id: str, entry: Entry) -> Ruled:
    ruled = Ruled(call_id, entry.at)
    for name in missing_files(plan, run)[:1]:
        says = "The rules for this task are not at hand, so no tool can run. Tell the user so."
        ruled.broken.append(BrokenRule(name, None, says, error="the agent lacks this task file"))
    for governor in governors(plan):
        found = PolicyView(governor, run.ledger, run.tasks).judge(entry, dialogue_of(plan, run))
        ruled.passed.extend(found.passed)
        ruled.broken.extend(found.broken)
        ruled.quotes.extend(found.quotes)
    return ruled


def broken_by_text(plan: Plan, run: Run, text: str, at: float) -> list[BrokenRule]:
    """Put a text to the run's own files. An inner agent's text is not shown to the user."""
    if not (plan.has_text_rules and (policy_state := own_policy_state(plan, run))):
        return []
    no_call = entry_for_text(at, run.tasks, run.start.given, plan.fixed_now)
    return policy_state.broken_by("text", no_call, dialogue_of(plan, run, text))


def echoes_of(plan: Plan, run: Run, call: Entry) -> Echoes:
    """Return the judge of a call's quote and notices. The outer runs' rules count too."""
    return Echoes(governors(plan), run.ledger, call, dialogue_of(plan, run), plan.declared_texts)


def with_screened_notice(plan: Plan, run: Run, moved: TaskMoved) -> TaskMoved:
    if not (moved.tells_user and plan.policy):
        return moved
    file = next(file for file in plan.policy.files if file.spec.name == moved.machine)
    mover = next(entry for entry in run.ledger.entries() if entry.call_id == moved.call_id)
    echoes = echoes_of(plan, run, replace(mover, tasks=run.tasks))
    notice = echoes.screened_notice(moved.tells_user, file.notices[str(moved.dest)])
    return replace(moved, tells_user=notice)


class ResultWithheld(Blocked):
    def __init__(self, broken: list[BrokenRule]) -> None:
        super().__init__(" ".join(dict.fromkeys(each.says for each in broken)))
        self.broken = broken


def with_result_rules(hooks: Hooks, policy: Policy | None) -> Hooks:
    """Return the hooks with one for the policy's rules on results, so that both take one path."""
    own = Hooks(tuple(hook for hook in hooks.all if not hook.is_rules))
    if policy is None or "result" not in policy.subjects:
        return own
    return own.then([Hook("rules", "after_call", partial(_require_shown, policy), True, True)])


async def _require_shown(policy: Policy, call: Call, result: JSON, context: Any) -> None:
    if broken := context.snapshot.broken_by_result(policy, call, result):
        raise ResultWithheld(broken)


def obligations(plan: Plan, run: Run, denied: Collection[str]) -> list[str]:
    """Say why it is not the user's turn yet."""
    policy_state = own_policy_state(plan, run)
    return policy_state.obligations(denied, plan.team.unowed_tasks) if policy_state else []


def shortfalls(plan: Plan, run: Run, denied: Collection[str]) -> list[tuple[str, bool]]:
    """Say why the task is not done, and for each cause whether the model can still mend it."""
    policy_state, unowed = own_policy_state(plan, run), plan.team.unowed_tasks
    missing = [name for name in missing_files(plan, run) if name in run.task.states]
    found = [(f"The task machine {name!r} is not at hand.", False) for name in missing]
    return found + (policy_state.shortfalls(denied, unowed) if policy_state else [])


def restatements(plan: Plan, run: Run, *, drops_files: bool) -> Iterator[Record]:
    """Yield what makes the journal say what today's files make of the ledger.

    Each is to be recorded before the next is taken. Then the run can be read without the files.
    """
    if missing_files(plan, run) and not drops_files:
        return
    machines = plan.policy.tasks if plan.policy else []
    if (files := [machine.start() for machine in machines]) != [
        replace(file, graph={}) for file in run.task.files
    ]:
        yield TasksChanged(files)
    if (policy_state := own_policy_state(plan, run)) is None:
        return
    for machine in (machine for machine in machines if machine.spec.states):
        stated, folded = run.task.states[machine.name], policy_state.copies_of(machine).rows
        if not (machine.per or folded):
            folded = folded.insert("", machine.spec.initial)
        # In rpds, `!=` misses a changed value among equal ones, and `==` takes None for no key.
        is_same = stated.keys() == folded.keys() and stated == folded
        if not is_same:
            is_whole = any(key not in folded for key in stated)
            news = (x for x in folded.items() if is_whole or stated.get(str(x[0]), ...) != x[1])
            yield StatesRefolded(
                machine.name, {str(x): y for x, y in sorted(news, key=str)}, is_whole
            )
    if (causes := {x.cause.call_id: x.why for x in policy_state.state_doubts()}) != run.task.doubts:
        yield StatesDoubted(causes)


class PolicySnapshot:
    """For a tool or a hook: what was known when it was started. It is worked out if asked."""

    def __init__(self, plan: Plan, run: Run, own_id: str = "") -> None:
        self._plan, self._ledger, self._tasks, self._own_id = plan, run.ledger, run.tasks, own_id
        self._run = run

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        for governor in governors(self._plan):
            facts |= PolicyView(governor, self._ledger, self._tasks).facts(self._own_id)
        return facts

    def broken_by_result(self, policy: Policy, call: Call, result: JSON) -> list[BrokenRule]:
        """Judge a result. Its `now` is when the call started."""
        plan, run = self._plan, self._run
        entry = self._ledger.get(call.idempotency_key) or as_started(run, call, run.start.at)
        entry = replace(entry, content=replace(entry.content, result=(result,)))
        governor = next((x for x in governors(plan) if x.policy is policy), Governor(policy))
        view = PolicyView(governor, self._ledger, self._tasks)
        return view.broken_by("result", entry, dialogue_of(plan, run))

    def receipts(self) -> list[Receipt]:
        return [x.receipt.copy() for x in self._ledger.entries() if x.status == "succeeded"]
