"""The facts, lets and rules of task files, with each name bound to what it means."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from turnstate.machine.document import suggest
from turnstate.machine.spec import About, FactSpec, Formula, MachineSpec, Place, RuleSpec
from turnstate.support.cached import cached_property
from turnstate.task.cel.evaluation import TYPES
from turnstate.task.cel.expression import Expression
from turnstate.task.cel.tree import USER_SAID

OF_A_CALL = frozenset({"args", "tool", "now", "given", "facts"})
_RESERVED = OF_A_CALL | {"states", "result", "item", USER_SAID}
_OF_THE_DIALOGUE = frozenset({"calls", "shown", USER_SAID})
OF_AGREEMENT = frozenset({"approved", "confirmed", "roles"})
BUILT_IN = _RESERVED | _OF_THE_DIALOGUE | OF_AGREEMENT | {"text"}
"""A fact or a let may take one that is not reserved, and then hides it."""
_OF_A_RULE = OF_A_CALL | _OF_THE_DIALOGUE | {"states"}
_OF_A_MOVE = OF_A_CALL | {"states", "result"}
_VISIBLE: Mapping[About, frozenset[str]] = {
    "call": _OF_A_RULE,
    "quote": _OF_A_RULE,
    "result": _OF_A_RULE | {"result"},
    "text": _OF_A_RULE - {"args", "tool"} | {"text"},
    "promise": _OF_A_RULE | OF_AGREEMENT,
}
_AT_ALL_TIMES = frozenset({"given", "facts", "states"})
_KEYWORDS = (
    "as break const continue else false for function if import in let loop namespace null package "
    "return true var void while"
)
_DEEPEST_LET = 32
_ONLY_IN = {
    "result": "a rule is asked before its call has a result. Keep the result in a fact, "
    "or write 'about: result'",
    "item": "it is the element of a fact's 'each', for that fact's 'when', 'key' and 'value'",
    "states": "a fact comes from receipts alone",
    "text": "only a rule with 'about: text' has it",
    **dict.fromkeys(["args", "tool"], "a text belongs to no call. See 'calls'"),
    **dict.fromkeys(OF_AGREEMENT, "only a promise about tools has it"),
    **dict.fromkeys(_OF_THE_DIALOGUE, "facts and states come from receipts alone"),
}


@dataclass(eq=False)
class BoundExpression:
    """An expression, with the facts and lets that its file can name."""

    expression: Expression
    names: "Mapping[str, Fact | Let]"

    @cached_property
    def uses(self) -> "list[Fact | Let]":
        variables = self.expression.variables | self.expression.fields_of("facts")
        return [self.names[name] for name in sorted(map(str, variables)) if name in self.names]

    @cached_property
    def with_lets(self) -> "list[BoundExpression]":
        """The expression itself, and each let that it depends on."""
        lets = (let.value for let in self.uses if isinstance(let, Let))
        return list(dict.fromkeys([self, *(each for let in lets for each in let.with_lets)]))

    @cached_property
    def variables(self) -> frozenset[str]:
        """The built-in names that it reads, by itself or through its lets."""
        return frozenset[str]().union(
            *(x.expression.variables - {*x.names} for x in self.with_lets)
        )

    @cached_property
    def facts(self) -> "list[Fact]":
        used = (each for bound in self.with_lets for each in bound.uses)
        return list(dict.fromkeys(each for each in used if isinstance(each, Fact)))

    @cached_property
    def arguments_read(self) -> set[str | None]:
        """The fields of `args` that it reads, also through its lets. None stands for all."""
        return {name for each in self.with_lets for name in each.expression.fields_of("args")}

    @cached_property
    def reads_item(self) -> bool:
        return any("item" in each.expression.variables for each in self.with_lets)

    @cached_property
    def depends_on_given(self) -> bool:
        """Whether it reads `given`, by itself or through its lets or facts."""
        for each in (found := [self]):
            further = [*each.with_lets, *(bound for fact in each.facts for bound in fact.bounds)]
            found += [bound for bound in dict.fromkeys(further) if bound not in found]
        return any("given" in each.expression.variables for each in found)


@dataclass(eq=False)
class Let:
    name: str
    place: Place
    value: BoundExpression


@dataclass(eq=False)
class Source:
    tools: tuple[str, ...]
    place: Place
    value: BoundExpression
    when: BoundExpression | None
    key: BoundExpression | None
    each: BoundExpression | None


@dataclass(eq=False)
class Fact:
    name: str
    place: Place
    sources: list[Source]
    initial: BoundExpression | None

    @cached_property
    def bounds(self) -> list[BoundExpression]:
        return [x for s in self.sources for x in (s.value, s.when, s.key, s.each) if x]

    @property
    def subject(self) -> str:
        """The fact's name in `Entry.waived`."""
        return f"fact {self.name}"

    @property
    def is_table(self) -> bool:
        return self.sources[0].key is not None


@dataclass(eq=False)
class Rule:
    spec: RuleSpec
    require: BoundExpression

    @property
    def is_about_calls(self) -> bool:
        return bool(self.spec.tools) or self.spec.covers_writes


@dataclass(eq=False)
class Definitions:
    """Those of one file."""

    spec: MachineSpec
    names: dict[str, Fact | Let] = field(default_factory=dict)
    own: list[Fact | Let] = field(default_factory=list)
    rules: list[Rule] = field(default_factory=list)
    """With the entries of `confirm`."""
    conditions: dict[str, BoundExpression] = field(default_factory=dict)
    """Each row's `when`, by its name as a guard."""
    notices: dict[str, BoundExpression] = field(default_factory=dict)
    """Each `tells_user`, by its state."""
    promises: list[Rule] = field(default_factory=list)

    def bind(self, formula: Formula) -> BoundExpression:
        return BoundExpression(Expression(formula), self.names)


def machines_read(files: Sequence[Definitions]) -> set[str | None]:
    """Return the machines whose states some expression reads. None stands for all."""
    bounds = (bound for file in files for bound, _, _ in _expressions(file))
    return {name for bound in bounds for name in bound.expression.fields_of("states")}


def given_read(file: Definitions) -> set[str | None]:
    """Return the fields of `given` that the file reads. None stands for all."""
    return {x for bound, _, _ in _expressions(file) for x in bound.expression.fields_of("given")}


def define(specs: Sequence[MachineSpec]) -> list[Definitions]:
    """Bind each file's names: its own first, then any that only one other file has."""
    files = list(map(_parsed, specs))
    everywhere: dict[str, list[Fact | Let]] = {}
    for named in (named for file in files for named in file.own):
        everywhere.setdefault(named.name, []).append(named)
    for file in files:
        for name, found in everywhere.items():
            if len({named.place for named in found}) == 1:
                file.names.setdefault(name, found[0])
    machines = [spec.name for spec in specs if spec.states]
    for file in files:
        for bound, _, is_condition in _with_promises(file):
            _check_names(bound, everywhere, machines, is_condition)
            _check_given(bound, file.spec)
    depths: dict[Let, int] = {}
    for let in (let for file in files for let in file.own if isinstance(let, Let)):
        _depth(let, [], depths)
    for bound, visible, _ in (each for file in files for each in _with_promises(file)):
        _check_visible(bound, visible)
    return files


def _parsed(spec: MachineSpec) -> Definitions:
    file, business = Definitions(spec), spec.business
    file.own += (_fact(file, fact) for fact in business.facts)
    file.own += (Let(name, formula.place, file.bind(formula)) for name, formula in business.lets)
    for named in file.own:
        name, is_taken = named.name, named.name in (*_RESERVED, *TYPES, *_KEYWORDS.split())
        if is_taken or not (name.isidentifier() and name.isascii()):
            why = "means something else in an expression" if is_taken else "is no name for one"
            raise named.place.error(f"{name!r} {why}. Choose another, of letters, digits and '_'.")
        if (first := file.names.setdefault(name, named)) is not named:
            raise named.place.error(f"{name!r} is already a fact, at {first.place}. Rename one.")
    file.rules += (Rule(rule, file.bind(rule.require)) for rule in business.rules + business.quotes)
    file.promises += (Rule(promise, file.bind(promise.require)) for promise in business.promises)
    file.notices = {
        name: file.bind(x.tells_user) for name, x in spec.states.items() if x.tells_user
    }
    for row in spec.rows:
        if row.when and row.conditions[-1] not in file.conditions:
            file.conditions[row.conditions[-1]] = file.bind(row.when)
    return file


def _fact(file: Definitions, spec: FactSpec) -> Fact:
    def bind(formula: Formula | None) -> BoundExpression | None:
        return file.bind(formula) if formula else None

    sources = [
        Source(x.tools, x.place, file.bind(x.value), bind(x.when), bind(x.key), bind(x.each))
        for x in spec.sources
    ]
    return Fact(spec.name, spec.place, sources, bind(spec.initial))


def _expressions(file: Definitions) -> Iterator[tuple[BoundExpression, frozenset[str], bool]]:
    """Yield each expression, the built-in names it may see, and whether it is a condition."""
    for named in file.own:
        if isinstance(named, Let):
            yield named.value, BUILT_IN, False
            continue
        if named.initial:
            yield named.initial, frozenset(), False
        for source in named.sources:
            visible = OF_A_CALL | {"result"}
            if source.each:
                yield source.each, visible, False
                visible |= {"item"}
            for bound in filter(None, [source.when, source.key, source.value]):
                yield bound, visible, bound is source.when
    yield from ((x.require, _VISIBLE[x.spec.about], x.spec.about != "quote") for x in file.rules)
    yield from ((when, _OF_A_MOVE, True) for when in file.conditions.values())
    yield from ((notice, _OF_A_MOVE, False) for notice in file.notices.values())


def _with_promises(file: Definitions) -> Iterator[tuple[BoundExpression, frozenset[str], bool]]:
    yield from _expressions(file)
    for promise in file.promises:
        visible = _VISIBLE["promise"] if promise.is_about_calls else _AT_ALL_TIMES
        yield promise.require, visible, True


def expressions_in(file: Definitions) -> list[BoundExpression]:
    return [bound for bound, _, _ in _with_promises(file)]


def _check_given(bound: BoundExpression, spec: MachineSpec) -> None:
    if spec.business.given is not None:
        declared = spec.business.given["properties"]
        for name in bound.expression.fields_of("given") - {*declared, None}:
            raise bound.expression.place.error(
                f"'given' declares no field {name!r}. {suggest(str(name), declared)}"
            )


def _check_names(
    bound: BoundExpression,
    everywhere: Mapping[str, list[Fact | Let]],
    machines: list[str],
    is_condition: bool,
) -> None:
    expression, place = bound.expression, bound.expression.place
    for name in (expression.variables & everywhere.keys()) - bound.names.keys():
        places = " and at ".join(str(named.place) for named in everywhere[name])
        raise place.error(f"{name!r} is defined at {places}. Define it in this file, or only once.")
    expression.check([*bound.names, *BUILT_IN], is_condition=is_condition)
    facts = [name for name, named in bound.names.items() if isinstance(named, Fact)]
    for field_name in expression.fields_of("facts") - {*facts}:
        if field_name is None:
            raise place.error(
                "'facts' must be followed by a fact's name, as in has(facts.customer)."
            )
        raise place.error(f"unknown fact {field_name!r}. {suggest(field_name, facts)}")
    for machine in expression.fields_of("states") - {*machines, None}:
        raise place.error(f"unknown machine {machine!r}. {suggest(str(machine), machines)}")


def _depth(let: Let, way: list[Let], depths: dict[Let, int]) -> int:
    if let in way:
        circle = " -> ".join(each.name for each in [*way[way.index(let) :], let])
        raise let.place.error(f"these lets go round in a circle: {circle}. Break it.")
    if let not in depths and len(way) <= _DEEPEST_LET:
        used = (_depth(x, [*way, let], depths) for x in let.value.uses if isinstance(x, Let))
        depths[let] = 1 + max(used, default=0)
    if len(way) + depths.get(let, 1) > _DEEPEST_LET:
        raise let.place.error(f"lets may build on one another {_DEEPEST_LET} deep at most.")
    return depths[let]


def _check_visible(bound: BoundExpression, visible: frozenset[str]) -> None:
    place = bound.expression.place
    for each in bound.with_lets:
        for name in sorted((each.expression.variables & BUILT_IN) - visible - {*each.names}):
            through = "" if each is bound else f" (through the let at {each.expression.place})"
            why = "'initial' holds before any call"
            if visible == _AT_ALL_TIMES:
                why = "a promise without 'tools' is about no call"
            elif visible:
                why = _ONLY_IN[name]
            raise place.error(f"{name!r} cannot be used here{through}: {why}.")
    if bound.facts and not visible:
        raise place.error("'initial' holds before any call, so it cannot use a fact.")
