"""Fit an agent's task files to all that it and its inner agents can do."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from turnstate.driver.calls.agent_tool import AgentTool
from turnstate.driver.runtime import Runtime, require_needed_tools
from turnstate.protocols.server_tools import writing_tools
from turnstate.run.plan import Plan
from turnstate.task.fitting import ToolTypes, check_fit, ungoverned_writes
from turnstate.task.policy import Policy
from turnstate.tools.base import Tool


def tool_types(tools: Mapping[str, Tool], *, is_inner: bool = False) -> Iterator[ToolTypes]:
    """An agent as a tool has no effect of its own: its tools have."""
    for name, tool in tools.items():
        effect = "read" if isinstance(tool, AgentTool) else tool.effect
        yield ToolTypes(name, effect, tool.schema.parameters, tool.result_schema, is_inner)
        if isinstance(tool, AgentTool):
            yield from tool_types(tool.runtime.toolbox.local, is_inner=True)


def _inner_agents(tools: Mapping[str, Tool]) -> Iterator[AgentTool]:
    for tool in tools.values():
        if isinstance(tool, AgentTool):
            yield tool
            yield from _inner_agents(tool.runtime.toolbox.local)


async def survey(runtime: Runtime, other: Policy | None) -> tuple[Policy | None, list[str]]:
    """Check the agent's policy, or another, with its MCP servers' tools too.

    Returns that policy, and the write tools that nothing governs.
    """
    plan = replace(runtime.plan, policy=other or runtime.plan.policy)
    require_no_way_round(plan, runtime.toolbox.local)
    _, writes = await _survey(runtime, plan.policy)
    return plan.policy, writes


async def _survey(runtime: Runtime, policy: Policy | None) -> tuple[list[ToolTypes], list[str]]:
    """An inner agent's own files govern its tools too."""
    own = await runtime.toolbox.all_tools()
    require_needed_tools(replace(runtime.plan, policy=policy), own)
    tools = [x for x in tool_types(own) if not x.is_inner]
    unguarded = [x for x in tools if x.effect != "read"]
    for inner in runtime.inner.values():
        theirs, writes = await _survey(inner, inner.plan.policy)
        tools += (theirs := [replace(x, is_inner=True) for x in theirs])
        unguarded += (x for x in theirs if x.name in writes)
    if policy:
        check_fit(policy, tools, are_all_known=True)
    return tools, ungoverned_writes(policy, unguarded)


def require_fit(plan: Plan, tools: Mapping[str, Tool]) -> None:
    if plan.policy:
        are_all_known = not any(x.runtime.toolbox.sources for x in _inner_agents(tools))
        check_fit(plan.policy, list(tool_types(tools)), are_all_known=are_all_known)


def require_no_way_round(plan: Plan, tools: Mapping[str, Tool]) -> None:
    """A server runs its own tools without asking, so no rule can stop one."""
    if plan.policy is None:
        return
    tasks = plan.policy.tasks
    ungoverned = {name for task in tasks for name, _ in task.spec.business.ungoverned}
    for model in [plan.model, *(inner.runtime.plan.model for inner in _inner_agents(tools))]:
        for names in writing_tools(model.params):
            if ungoverned.isdisjoint(names):
                raise tasks[0].spec.place.error(
                    f"the server tool {names[0]!r} may write, and no rule can stop it. Take it "
                    f"away, or accept that with 'ungoverned: [{names[0]}]'."
                )
