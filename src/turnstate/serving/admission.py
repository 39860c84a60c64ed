"""Refuse a run that a service could not carry on as its caller means it."""

from turnstate.driver.runtime import Runtime
from turnstate.errors import UsageError

NEEDS_DEPS_FOR = (
    "serving() carries runs on with no caller to bring their deps, and this agent needs some. "
    "Give it a deps_for=."
)


def require_servable(served: Runtime, other: Runtime, deps: object) -> None:
    """Raise if a deploy would strand the other agent's run, send it elsewhere or allow it more."""
    if deps is not None and served.deps_for is None and served.may_read_deps():
        raise UsageError(NEEDS_DEPS_FOR)
    if difference := _difference(served, other):
        raise UsageError(
            f"This process serves an agent named {served.plan.agent!r}, which would carry this "
            f"one's runs on after a deploy, but this one has {difference}. Give it a name= and a "
            "serving() of its own."
        )


def _difference(served: Runtime, other: Runtime) -> str | None:
    if other.plan is served.plan:
        return None
    if not other.toolbox.covers(served.toolbox):
        return "other or fewer tools"
    ours, theirs = _aspects(served), _aspects(other)
    return next((name for name in ours if ours[name] != theirs[name]), None)


def _aspects(agent: Runtime) -> dict[str, object]:
    """Return what a run's meaning rests on, each under the words for a difference in it."""
    plan, models = agent.plan, [agent, *agent.fallbacks]
    return {
        "another model, server or key": [
            (x.plan.model.name, x.endpoint and x.endpoint.destination) for x in models
        ],
        "other instructions": (plan.instructions, agent.instructions),
        "other task files": [task.spec for task in plan.policy.tasks] if plan.policy else [],
        "other hooks or checks": ([x for x in plan.hooks.all if not x.is_rules], plan.done_when),
        "another output": plan.output and plan.output.schema,
    }
