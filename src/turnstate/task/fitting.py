"""Check task files against the tools that they name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from turnstate.journal.receipts import Effect
from turnstate.machine.document import suggest
from turnstate.machine.spec import Place
from turnstate.protocols.values import Object
from turnstate.task.definitions import Bound, Fact, Source
from turnstate.task.policy import Policy
from turnstate.task.shapes import Inference, Shape, Table, Typed, either, shape_of


@dataclass(frozen=True)
class ToolTypes:
    name: str
    effect: Effect
    arguments: Object
    result: Callable[[], Object | None]
    is_inner: bool
    aliases: tuple[str, ...] = ()


def check_fit(policy: Policy, tools: Sequence[ToolTypes], *, are_all_known: bool) -> None:
    """`are_all_known` is false while an inner agent has MCP servers that have not been asked."""
    by_name: dict[str, list[ToolTypes]] = {}
    for tool in tools:
        for name in (tool.name, *tool.aliases):
            by_name.setdefault(name, []).append(tool)
    for name, place in named_tools(policy):
        if name not in by_name and are_all_known:
            raise place.error(f"the agent has no tool {name!r}. {suggest(name, by_name)}")
    for task in (task for task in policy.tasks if task.per):
        for tool in (tool for tool in tools if {tool.name, *tool.aliases} & {*task.tools}):
            if (
                arguments := tool.arguments.get("properties")
            ) is not None and task.per not in arguments:
                raise (task.spec.business.per_place or task.spec.place).error(
                    f"{tool.name} has no argument {task.per!r}. "
                    f"{suggest(str(task.per), arguments)} "
                    "A tool that is about no single one needs no place in this machine."
                )
    _Fields(policy, by_name).check()


def named_tools(policy: Policy) -> Iterator[tuple[str, Place]]:
    for file in policy.files:
        for state in file.spec.states.values():
            yield from ((name, state.place) for name in sorted(state.triggers))
        yield from ((name, rule.spec.place) for rule in file.rules for name in rule.spec.tools)
    for source in (source for fact in policy.facts for source in fact.sources):
        yield from ((name, source.place) for name in source.tools)


def ungoverned_writes(policy: Policy | None, tools: Sequence[ToolTypes]) -> list[str]:
    """Those that no rule guards and that every state allows, unless a file says that it is so."""
    said = {
        name for x in (policy.tasks if policy else ()) for name, _ in x.spec.business.ungoverned
    }
    writes = (
        tool
        for tool in tools
        if tool.effect != "read"
        and tool.name not in said
        and (
            policy is None or policy.always_allows(tool.name, *tool.aliases, is_inner=tool.is_inner)
        )
    )
    return list(dict.fromkeys(tool.name for tool in writes))


class _Fields:
    def __init__(self, policy: Policy, tools: Mapping[str, list[ToolTypes]]) -> None:
        self._policy, self._tools = policy, tools
        self._facts: dict[Fact, Shape] = {}
        machines: Object = {}
        for task in policy.tasks:
            state = {"type": "string", "enum": list(task.spec.states)}
            machines[task.name] = (
                {"type": "object", "additionalProperties": state} if task.per else state
            )
        self._states = shape_of({"properties": machines}, {}, "the machines")

    def check(self) -> None:
        # Twice, since a fact may be made of one that stands further down.
        for fact in self._policy.facts * 2:
            shape = either(*map(self._supplied_by, fact.sources), *[None] * bool(fact.initial))
            self._facts[fact] = [Table(shape)] if fact.is_table else shape
        for file in self._policy.files:
            for rule in file.rules:
                self._shape(rule.require, rule.spec.tools, is_condition=True)
            for row in (row for row in file.spec.rows if row.when):
                self._shape(file.conditions[row.conditions[-1]], [row.trigger], is_condition=True)

    def _supplied_by(self, source: Source) -> Shape:
        item = _elements(self._shape(source.each, source.tools)) if source.each else None
        for bound in filter(None, [source.when, source.key]):
            self._shape(bound, source.tools, item)
        return self._shape(source.value, source.tools, item)

    def _shape(
        self, bound: Bound, names: Sequence[str], item: Shape = None, *, is_condition: bool = False
    ) -> Shape:
        """A field must be there for each tool, unless the expression asks for tool or field."""
        if not all(name in self._tools for name in names):
            return None
        tools = [tool for name in names for tool in self._tools[name]]
        used = {name for each in bound.with_lets for name in each.expression.variables}

        def infer(among: Sequence[ToolTypes], *, trusts_has: bool) -> Shape:
            built_in = {
                "args": either(*map(_arguments, among)),
                "result": either(*map(_result, among)) if "result" in used else None,
                "item": item,
                "states": self._states,
            }
            return Inference(built_in, self._facts, trusts_has=trusts_has).of(
                bound, is_condition=is_condition
            )

        shape = infer(tools, trusts_has=False)
        for tool in tools if len(tools) > 1 and "tool" not in used else ():
            infer([tool], trusts_has=True)
        return shape


def _arguments(tool: ToolTypes) -> Shape:
    return shape_of(tool.arguments, tool.arguments, f"the arguments of {tool.name}")


def _result(tool: ToolTypes) -> Shape:
    schema = tool.result()
    shape = schema and shape_of(schema, schema, f"the result of {tool.name}")
    # A text may be JSON, of any shape.
    is_text = any(isinstance(x, Typed) and x.schema.get("type") == "string" for x in shape or ())
    return None if is_text else shape or None


def _elements(shape: Shape) -> Shape:
    """Of a list, through any lists inside it."""
    for _ in range(8):
        lists = [x for x in shape or () if isinstance(x, Typed) and x.schema.get("type") == "array"]
        if not lists:
            return shape
        shape = either(*(shape_of(x.schema.get("items"), x.root, x.origin) for x in lists))
    return None
