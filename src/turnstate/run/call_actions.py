"""What `after` and `on_enter` name in `call.yaml`."""

from turnstate.protocols.reply import Usage
from turnstate.run import events as e
from turnstate.run import records as r
from turnstate.run.call import Call
from turnstate.run.decision import CallAction, Decision


def run_tool(step: Decision, call: Call) -> None:
    step.effects.append(_order(step, call) if step.plan.delegates(call) else e.RunTool(call))


def claim_key(step: Decision, call: Call) -> None:
    step.effects.append(e.ClaimKey(call))


def settle_key(step: Decision, call: Call) -> None:
    if call.opened.key is not None:
        step.record(r.KeySettled(call.id, call.receipt))


def _order(step: Decision, call: Call) -> e.Delegate:
    run, limits, used = step.run, step.plan.limits, call.usage or Usage()
    tokens = limits.total_tokens and limits.total_tokens - run.tokens + used.total_tokens
    cost = limits.cost and limits.cost - run.cost + (used.cost or 0)
    return e.Delegate(call, e.Budget(tokens, cost), bool(run.stopping or step.stop_trigger))


def move_task(step: Decision, call: Call) -> None:
    run, task, receipt = step.run, step.plan.task, call.receipt
    if not (task and receipt) or any(moved.call_id == receipt.id for moved in run.task_path):
        return
    if moved := task.move(run.task_state, receipt, step.at):
        step.record(moved)


def explain_task(step: Decision, call: Call) -> None:
    if task := step.plan.task:
        refusal = task.refusal(step.run.task_state, call.name)
        step.record(r.CallNoted(call.id, "forbidden", message=refusal))


def reconcile(step: Decision, call: Call) -> None:
    step.effects.append(e.Reconcile(call))


def wait_to_retry(step: Decision, call: Call) -> None:
    step.effects.append(e.Wait(call.tries, call_id=call.id))


def interrupt(step: Decision, call: Call) -> None:
    """A write gets time to finish after the first cancellation, but not past the deadline."""
    is_patient = call.effect != "read" and step.stop_trigger == "cancel" and not step.run.stopping
    grace = step.plan.limits.grace_seconds if is_patient else 0
    step.effects.append(e.Interrupt(call, grace))


CALL_ACTIONS: dict[str, CallAction] = {
    "run_tool": run_tool,
    "claim_key": claim_key,
    "settle_key": settle_key,
    "reconcile": reconcile,
    "wait": wait_to_retry,
    "interrupt": interrupt,
    "move_task": move_task,
    "explain_task": explain_task,
}
CALL_DRAWS_ON = {"run_tool": "retries"}
