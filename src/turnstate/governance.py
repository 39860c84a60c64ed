"""Fit an agent's task files to all that it and its inner agents can do."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from turnstate.driver.agent_tool import AgentTool
from turnstate.driver.runtime import Runtime, require_needed_tools
from turnstate.protocols.server_tools import writing_tools
from turnstate.run.plan import Plan
from turnstate.task.policy import Policy
from turnstate.task.typecheck import (
    InnerAgent,
    ToolTypes,
    check_fit,
    named_tools,
    ungoverned_writes,
)
from turnstate.tools.base import Tool
from turnstate.tools.signature import origin_of
from turnstate.tools.toolbox import Toolbox


def tool_types(tools: Mapping[str, Tool], *, is_inner: bool = False) -> Iterator[ToolTypes]:
    """Yield the tools' types. An agent as a tool has no effect of its own: its tools have."""
    for name, tool in tools.items():
        effect = "read" if isinstance(tool, AgentTool) else tool.effect
        yield ToolTypes(
            name, effect, tool.schema.parameters, tool.result_schema, is_inner, tool.aliases, tool
        )
        if isinstance(tool, AgentTool):
            for agent in [tool.runtime, *tool.runtime.team.values()]:
                yield from tool_types(agent.toolbox.local, is_inner=True)


async def survey(runtime: Runtime, policy: Policy | None) -> tuple[list[ToolTypes], list[str]]:
    """Check the agent's policy, or another, with its MCP servers' tools too."""
    require_no_way_round(runtime, policy := policy or runtime.plan.policy)
    return await _survey(runtime, policy)


async def _survey(runtime: Runtime, policy: Policy | None) -> tuple[list[ToolTypes], list[str]]:
    """List the team's tools, and the writes that no file governs, an inner agent's included."""
    tools, agents = list[ToolTypes](), [runtime, *runtime.team.values()]
    for agent in agents:
        own = await agent.toolbox.all_tools()
        require_needed_tools(replace(agent.plan, policy=policy), own)
        types = (x for x in tool_types(own) if not x.is_inner)
        tools += (replace(x, is_inner=agent is not runtime) for x in types)
    unguarded = [x for x in tools if x.effect != "read"]
    for name, inner in (pair for agent in agents for pair in agent.inner.items()):
        theirs, writes = await _survey(inner, inner.plan.policy)
        owner = InnerAgent(name, inner.plan.policy)
        tools += (theirs := [replace(x, is_inner=True, inside=(owner, *x.inside)) for x in theirs])
        unguarded += (x for x in theirs if x.name in writes)
    if policy:
        check_fit(policy, tools, are_all_known=True)
    return tools, ungoverned_writes(policy, unguarded)


def require_fit(plan: Plan, tools: Mapping[str, Tool], others: Sequence[Toolbox]) -> None:
    """Raise unless the files fit the tools. `others` are those of the rest of the team."""
    if plan.policy:
        all_tools = [tools, *(other.local for other in others)]
        inner = (x.runtime for each in all_tools for x in each.values() if isinstance(x, AgentTool))
        boxes = [*others, *(each.toolbox for agent in inner for each in agent.everyone())]
        types = [x for each in all_tools for x in tool_types(each)]
        check_fit(plan.policy, types, are_all_known=not any(box.sources for box in boxes))
        for name, place in named_tools(plan.policy):
            source = tools[name].source if name in tools else None
            if source and any(name in box.local and source in box.sources for box in boxes):
                raise place.error(
                    f"another agent has this server's {name!r} beside a function of that name, so "
                    "there the server's would escape this file. Rename the function."
                )


def require_one_tool_for_a_name(runtime: Runtime) -> None:
    """Refuse two tools of one name, since the ledger's folds know a tool by its name."""
    agents = list(runtime.at_each_depth())
    for inner in (agent for depth, agent in agents if depth and agent.plan.policy):
        assert inner.plan.policy
        for name, place in named_tools(inner.plan.policy):
            ours = inner.toolbox.local.get(name)
            others = (x.toolbox.local[name] for _, x in agents if name in x.toolbox.local)
            if ours and any(_code_of(other) != _code_of(ours) for other in others):
                raise place.error(
                    f"another agent of the conversation has another tool that is named {name!r}, "
                    "and this file would take its calls for those of its own. Rename one of them."
                )


def _code_of(tool: Tool) -> object:
    return getattr(origin_of(tool.made_of)[0], "__code__", None) if tool.made_of else None


def require_no_way_round(runtime: Runtime, policy: Policy | None) -> None:
    """Refuse a server's tool that may write. It runs without asking, so no rule can stop it."""
    if policy is None:
        return
    tasks = policy.tasks
    ungoverned = {name for task in tasks for name, _ in task.spec.business.ungoverned}
    for each in runtime.everyone():
        for names in writing_tools(each.plan.model.params):
            if ungoverned.isdisjoint(names):
                raise tasks[0].spec.place.error(
                    f"the server tool {names[0]!r} may write, and no rule can stop it. Take it "
                    f"away, or accept that with 'ungoverned: [{names[0]}]'."
                )
