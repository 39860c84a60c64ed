"""Join an agent with those to which it can hand a conversation, and fit them to their tools."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from turnstate.driver.agent_tool import HandoffTool
from turnstate.driver.runtime import Runtime
from turnstate.errors import UsageError
from turnstate.governance import require_fit, require_no_way_round, require_one_tool_for_a_name
from turnstate.machine.firing import Machine
from turnstate.run.answer.acceptance import Check, ReceiptCheck
from turnstate.run.consent import Consent
from turnstate.run.plan import DEFAULT_COMPACTION, Plan, Team
from turnstate.run.policy import with_result_rules
from turnstate.task.policy import Policy
from turnstate.tools.base import Tool
from turnstate.tools.toolbox import Toolbox


def assembled(first: Runtime, like: Runtime | None) -> Runtime:
    """Join an agent with those it can hand over to. What `like` has worked out is kept."""
    others = _reachable(first)
    agents = [first, *others.values()]
    policy = _joint_policy(agents, like)
    boxes = [agent.toolbox for agent in agents]
    is_fitted = bool(
        like
        and like.plan.policy is policy
        and boxes == [agent.toolbox for agent in [like, *like.team.values()]]
    )
    team = Team(
        {*others}, {name for box in boxes for name in box.local}, hook_names=first.plan.hooks.names
    )

    def member(agent: Runtime, plan: Plan) -> Runtime:
        own = {x.spec.name for x in own_tasks(agent)}
        foreign = {task.name for task in policy.tasks} - own if policy else set()
        unowed = foreign - {x.spec.name for x in own_tasks(first)}
        place = replace(plan.team, others_tasks=foreign, unowed_tasks=unowed)
        hooks = with_result_rules(plan.hooks, policy)
        plan, box = replace(plan, policy=policy, team=place, hooks=hooks), agent.toolbox
        mates = [other for other in boxes if other is not box]
        if not (box.sources or is_fitted):
            require_fit(plan, box.local, mates)
        plan = _with_checks(mates, plan, box.local, are_all_known=not box.sources)
        return _with_plan(agent, plan, with_tools=partial(_with_tools, mates))

    root = member(first, replace(first.plan, team=team))
    held = {name: member(x, _under(root.plan, x.plan, team)) for name, x in others.items()}
    root = replace(root, team=held, flaw=next(_flaws(root.plan, others), None))
    require_no_way_round(root, policy)
    require_one_tool_for_a_name(root)
    return root


def own_tasks(agent: Runtime) -> list[Machine]:
    plan = agent.plan
    tasks = plan.policy.tasks if plan.policy else ()
    return [task.machine for task in tasks if task.name not in plan.team.others_tasks]


def _reachable(first: Runtime) -> dict[str, Runtime]:
    """Find the agents by name. The nearest has a name, which lets two agents name each other."""
    found: dict[str, Runtime] = {}
    for agent in (queue := [first]):
        for tool in agent.toolbox.local.values():
            name = tool.hands_to
            if isinstance(tool, HandoffTool) and name and name not in (first.plan.agent, *found):
                found[name] = tool.runtime
                queue.append(tool.runtime)
    return found


def _joint_policy(agents: Sequence[Runtime], like: Runtime | None) -> Policy | None:
    """Return one policy for all, so that facts are the same whoever has the conversation."""
    machines: dict[str, Machine] = {}
    for machine in (machine for agent in agents for machine in own_tasks(agent)):
        spec, first = machine.spec, machines.setdefault(machine.spec.name, machine).spec
        if first.place.file != spec.place.file:
            raise spec.place.error(f"{first.place} has the name {spec.name!r} too. Rename one.")
    for policy in filter(None, [x.plan.policy for x in (like, agents[0]) if x]):
        if [task.machine for task in policy.tasks] == [*machines.values()]:
            return policy
    return Policy([*machines.values()]) if machines else None


def _flaws(first: Plan, others: Mapping[str, Runtime]) -> Iterator[str]:
    for name, other in ((name, agent.plan) for name, agent in others.items()):
        if other.output and not (first.output and first.output.schema == other.output.schema):
            yield (
                f"The agent {name!r} has another output= than the one that hands off to it. "
                "A run has one type of output: give it to the first agent."
            )
        for hook in (x for x in other.hooks.at("on_prompt") if x not in first.hooks.all):
            yield (
                f"{hook.name}.on_prompt is asked before it is known which agent gets the message. "
                "Give that same hook to the first agent too."
            )


def _under(first: Plan, other: Plan, team: Team) -> Plan:
    """Put an agent under the first one's limits and checks, which the run's caller relies on."""
    team = replace(team, active_checks=other.done_when, active_hook_names=other.hooks.names)
    return replace(
        other,
        compaction=first.compaction if other.compaction is DEFAULT_COMPACTION else other.compaction,
        agent=first.agent,
        limits=first.limits,
        output=first.output,
        consent=first.consent if other.consent == Consent() else other.consent,
        now=first.now,
        done_when=first.done_when,
        hooks=other.hooks.then(first.hooks.all),
        team=replace(team, active_agent=other.agent),
    )


def _with_plan(agent: Runtime, plan: Plan, **changes: object) -> Runtime:
    def on_each_model() -> Iterator[Runtime]:
        for rank, each in enumerate([agent, *agent.fallbacks]):
            model, machine = each.plan.model, each.plan.machine
            if model.cap_is_in_params and plan.limits.output_tokens:
                raise UsageError(
                    "The token cap is set in both params and Limits. Keep one of them."
                )
            has_fallback = rank < len(agent.fallbacks)
            own = replace(plan, model=model, machine=machine, rank=rank, has_fallback=has_fallback)
            yield agent.variant(plan=own, endpoint=each.endpoint, fallbacks=(), team={}, **changes)

    main, *fallbacks = on_each_model()
    return replace(main, fallbacks=fallbacks)


def _with_tools(mates: Sequence[Toolbox], plan: Plan, tools: Mapping[str, Tool]) -> Plan:
    """Give a plan all its tools, and check the names that its checks and its task use."""
    require_fit(plan, tools, mates)
    return _with_checks(mates, plan, tools, are_all_known=True)


def _with_checks(
    mates: Sequence[Toolbox], plan: Plan, tools: Mapping[str, Tool], *, are_all_known: bool
) -> Plan:
    known = [pair for each in [tools, *(mate.local for mate in mates)] for pair in each.items()]

    def resolved(check: Check) -> Check:
        if not isinstance(check, ReceiptCheck):
            return check
        # A check that was given a function means the tool that was made of it, under its name.
        names = [name for name, tool in known if check.function and tool.is_for(check.function)]
        check = replace(check, tool=names[0]) if names and check.tool not in names else check
        if check.tool in dict(known) or not are_all_known or any(x.sources for x in mates):
            return check
        if check.function or not (check.on_server or plan.model.server_tool_types):
            raise UsageError(f"done_when wants a receipt of {check.tool!r}, which is not in tools.")
        return replace(check, on_server=True)

    team = replace(plan.team, active_checks=list(map(resolved, plan.team.active_checks)))
    return replace(plan, tools=tools, done_when=list(map(resolved, plan.done_when)), team=team)
