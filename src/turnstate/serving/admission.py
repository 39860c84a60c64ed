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
    if _destination(other) != _destination(served):
        return "another model, server or key"
    if not other.toolbox.covers(served.toolbox):
        return "other or fewer tools"
    if other.plan.policy is not served.plan.policy and _task_files(other) != _task_files(served):
        return "other task files"
    return None


def _destination(runtime: Runtime) -> object:
    return runtime.plan.model.name, runtime.endpoint and runtime.endpoint.destination


def _task_files(runtime: Runtime) -> object:
    return [task.spec for task in runtime.plan.policy.tasks] if runtime.plan.policy else []
