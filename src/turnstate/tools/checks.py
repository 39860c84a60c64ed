"""Put an answer to the agent's checks."""

import json
import re
import time
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from turnstate.errors import USER_FAILURES
from turnstate.journal.call_events import block_in
from turnstate.journal.ledger import Receipt
from turnstate.journal.records import Checked
from turnstate.protocols.reply import Reply
from turnstate.protocols.values import clean_text
from turnstate.run.answer.acceptance import Answer, ReceiptCheck, complaint
from turnstate.run.answer.markup import (
    WRITTEN_CALL,
    call_written_as_text,
    describes_a_call,
    is_only_thinking,
    is_prose,
    unwrapped,
)
from turnstate.run.answer.output import RESULT, TEXT, place_of
from turnstate.run.answer.validation import Invalid
from turnstate.run.call import Call
from turnstate.run.plan import Plan
from turnstate.run.policy import PolicySnapshot, broken_by_text, obligations, shortfalls
from turnstate.run.requirements import checks_for
from turnstate.run.state import Run
from turnstate.support.logs import warn
from turnstate.tools import invocation
from turnstate.tools.declare import context_of
from turnstate.tools.hooks import on_answer
from turnstate.tools.invocation import Collected

_JSON_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


@dataclass
class _Findings:
    flaws: list[str]
    """What is wrong with the answer itself."""
    missing: list[str] = field(default_factory=list)
    """The evidence that the task still lacks."""
    dead_end: str | None = None
    """The first of that which the model cannot supply in this run."""

    def lack(self, problem: str, can_be_supplied: bool) -> None:
        self.missing.append(problem)
        self.dead_end = self.dead_end or (None if can_be_supplied else problem)

    def verdict(self, run: Run, reply: Reply, is_format_flaw: bool) -> Checked:
        if run.start.is_chat and self.missing:
            # The output's type is owed once the task is done. Until then, plain words will do.
            if self.flaws and not (is_format_flaw and is_prose(reply.last_text)):
                # Told of the rest too, the model would act without the answer that it asks for.
                return Checked(self.flaws)
            return Checked(self.missing, not self.dead_end, lacks_only_evidence=True)
        if self.dead_end:
            return Checked([self.dead_end], can_be_repaired=False)
        problems = [*self.flaws, *self.missing]
        return Checked(problems, lacks_only_format=is_format_flaw and len(problems) == 1)


async def check_answer(plan: Plan, run: Run, deps: Any) -> Checked:
    """Put the answer to the hooks and then to the checks, which so see any replacement."""
    if not plan.hooks.at("on_answer"):
        return await _checked(plan, run, None, deps)
    # Commentary beside the answer is shown too.
    text = run.answer if run.ending_call else run.reply.text
    hooked = await on_answer(plan, text, context_of(plan, run, None, deps))
    if block := hooked.block:
        return Checked([block.reason], False, verdicts=hooked.verdicts, exception=block.exception)
    replacement = hooked.value if hooked.is_changed else None
    checked = await _checked(plan, run, replacement, deps)
    return replace(checked, verdicts=hooked.verdicts, replacement=replacement)


async def _checked(plan: Plan, run: Run, replacement: str | None, deps: Any) -> Checked:
    reply = run.reply.saying(replacement)
    result = run.ending_call.receipt if run.ending_call and replacement is None else None
    if result and run.ending_call and _is_withheld(run, run.ending_call):
        why = f"The result of {result.name} is withheld, so there is no answer."
        return Checked([why], can_be_repaired=False)
    text = run.answer if result else reply.text
    if plan.output or (result and not isinstance(result.result, str)):
        text = _unescaped(text)
    if broken := broken_by_text(plan, run, text, time.time()):
        return Checked(list(dict.fromkeys(each.says for each in broken)), broken_rules=broken)
    denied = {call.name for call in run.calls.values() if call.state == "denied"}
    if not run.ending_call and (owed := obligations(plan, run, denied | _just_declined(run))):
        return Checked(owed)
    output, flaw, is_format_flaw = _read_answer(plan, run.id, reply, result)
    findings = _Findings([flaw] if flaw else [])
    answer = Answer(
        output,
        run.answer if result else reply.answer,
        run.receipts(seen_by_model=True),
        deps,
        PolicySnapshot(plan, run),
    )
    for check in checks_for(plan, run):
        # A predicate expects an output of the right type; a receipt does not depend on one.
        if flaw and not isinstance(check, ReceiptCheck):
            continue
        ending = await invocation.call(partial(check, answer))
        if ending.exception:
            return _broken(run, "A done_when check", ending.exception)
        if isinstance(ending.value, Collected):
            return _broken(run, "A done_when check", TypeError("it must return one verdict"))
        if not (problem := complaint(check, ending.value)):
            continue
        if not isinstance(check, ReceiptCheck):
            findings.flaws.append(clean_text(problem))
        elif check.tool in denied:
            findings.lack(f"The task needs {check.tool}, and a person denied that call.", False)
        elif check.on_server or check.tool in plan.tools or check.tool in plan.team.tools:
            findings.lack(clean_text(problem), True)
        else:
            problem = f"The task needs {check.tool}, and this agent has no such tool."
            return Checked([problem], can_be_repaired=False)
        if findings.dead_end and not run.start.is_chat:
            break
    for shortfall in shortfalls(plan, run, denied):
        findings.lack(*shortfall)
    if findings.flaws or findings.missing:
        return findings.verdict(run, reply, is_format_flaw)
    if plan.output is None:
        return Checked([], output_at=RESULT if result else TEXT, value=(output,))
    try:
        data = plan.output.to_json_data(output)
    except USER_FAILURES as error:
        return _broken(run, "Serialising the output", error)
    if result:
        return Checked([], output=data, value=(output,))
    member, named = plan.output.member_names_in(reply.last_text)
    place = place_of(data, reply)
    return Checked(
        [],
        output_at=place,
        output=None if place else data,
        member=member,
        named_at=None if named is None else place_of(named, reply),
        undone=unwrapped(reply.last_text)[1],
        value=(output,),
    )


def _is_withheld(run: Run, call: Call) -> bool:
    """Return whether a hook or a rule has withheld the result, or that of the call it repeats."""
    if call.state != "repeated":
        return call.result is None and block_in(call.verdicts) is not None
    first = run.ledger.get(call.idempotency_key)
    return call.result is None and first is not None and first.content.result != (None,)


def _just_declined(run: Run) -> set[str]:
    """Name the tools that the user has declined with the very message that this run answers."""
    calls = run.earlier.calls.values() if run.earlier else ()
    return {name for call in calls for name, _ in call.declined}


def _broken(run: Run, what: str, exception: BaseException) -> Checked:
    warn("check_failed", exception, run_id=run.id)
    problem = f"{what} raised {type(exception).__name__}."
    return Checked([problem], can_be_repaired=False, exception=exception)


def _unescaped(text: str) -> str:
    """Return JSON with its texts as they will be read, so that no escape hides one from a rule."""
    return clean_text(_JSON_ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), text))


def _read_answer(
    plan: Plan, run_id: str, reply: Reply, receipt: Receipt | None
) -> tuple[Any, str | None, bool]:
    """Return the output, the answer's flaw if it has one, and whether only its form is wrong."""
    if receipt:
        try:
            output = plan.output.parse_result(receipt.result) if plan.output else receipt.result
            return output, None, False
        except Invalid as error:
            return None, f"The result of {receipt.name} does not fit the output: {error}.", False
    mismatch = None
    if not reply.answer.strip():
        return None, "It was empty. Call a tool or give your answer.", False
    if is_only_thinking(reply.answer):
        return None, "It held only your reasoning. Call a tool or give your answer.", False
    written = call_written_as_text(reply.answer, plan.tools)
    if plan.output:
        try:
            output = plan.output.parse(reply.last_text)
        except Invalid as error:
            if error.__cause__:
                warn("output_validator_failed", error.__cause__, run_id=run_id)
            mismatch = f"It does not fit the schema: {error}. {plan.output.hint}"
        else:
            if not written or describes_a_call(plan.output.schema.get("properties", {})):
                return output, None, False
    if written and plan.model.text_calls:
        flaw = f"Its call to {written} is not whole, or has other text beside it, so nothing ran."
        return None, f"{flaw} Write the call alone, and leave out what is null.", False
    if written:
        flaw = f"{WRITTEN_CALL} {written} as text, so nothing ran. Make a real tool call."
        return None, flaw, False
    return (None, mismatch, True) if mismatch else (reply.answer, None, False)
