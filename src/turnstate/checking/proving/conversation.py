"""A conversation whose calls are not known: what the files say of each, and what it leads to."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, get_args

from turnstate.checking.proving.functions import apply
from turnstate.checking.proving.machines import (
    LAYOUT,
    Answer,
    CopyRows,
    Situations,
    any_copies,
    as_row,
    copy_key,
    situation_in,
)
from turnstate.checking.proving.shapes import ANYTHING, Inputs, Shape
from turnstate.checking.proving.signatures import signature_of, tables_read_whole, tables_summed
from turnstate.checking.proving.tables import (
    NO_KEY,
    Ending,
    FactRows,
    Layout,
    ScopeFor,
    Table,
    after_call,
    any_table,
    first_table,
    updates_of,
)
from turnstate.checking.proving.terms import Term, all_of, any_of, as_z3, implies, negated
from turnstate.checking.proving.translation import SymbolicScope
from turnstate.checking.proving.unknowns import TEXT, unknown
from turnstate.checking.proving.values import (
    EPOCH,
    FAILURE,
    MICROSECOND,
    Built,
    Fields,
    Listed,
    Member,
    Value,
    World,
    known,
    single,
)
from turnstate.checking.proving.wording import has_words
from turnstate.checking.tools import KnownTool, Tools
from turnstate.checking.trial import FIRST_MOMENT
from turnstate.checking.uses import NUMBERS
from turnstate.machine.spec import USER, About
from turnstate.support.cached import cached_property
from turnstate.task.cel.tree import INDEX
from turnstate.task.definitions import Definitions, Fact, Rule, Source, expressions_in
from turnstate.task.facts import heeds_failures
from turnstate.task.policy import Governor
from turnstate.task.task import Task

_MOST_WIDENINGS = 10
_SECOND, _YEAR = 10**6, 365 * 86400


class Business:
    """What all reasoning about some policies shares. A call is made only if each allows it.

    Facts and machines that mean the same in two policies are kept once, under their signature.
    """

    def __init__(self, governors: Sequence[Governor], tools: Tools) -> None:
        self.governors, self.tools, self.codes = governors, tools, dict[str, int]()
        policies = [governor.policy for governor in governors]
        self.inputs = Inputs(policies, tools)
        self.bounds = [x for y in policies for file in y.files for x in expressions_in(file)]
        self.variables = frozenset[str]().union(*(bound.variables for bound in self.bounds))
        self.signatures: dict[Fact | Task, object] = {}
        self.facts: dict[object, tuple[Governor, Fact]] = {}
        self.machines: dict[object, tuple[Governor, Definitions, Situations]] = {}
        for governor in governors:
            self._add(governor)
        counted = {self.signatures[fact] for fact in tables_read_whole(self.bounds)}
        summed = {self.signatures[fact] for fact in tables_summed(self.bounds)}
        self.layouts = {
            x: Layout(is_counted=x in counted, is_summed=x in summed) for x in self.facts
        }
        self._widen_layouts()

    def _add(self, governor: Governor) -> None:
        policy = governor.policy
        for fact in policy.facts:
            self.signatures[fact] = name = signature_of(fact, policy)
            self.facts.setdefault(name, (governor, fact))
        for task, file in zip(policy.tasks, policy.files, strict=True):
            self.signatures[task] = name = signature_of(task, policy)
            if task.spec.states and name not in self.machines:
                self.machines[name] = governor, file, Situations(task, self.tools)

    def situations_of(self, task: Task) -> Situations:
        return self.machines[self.signatures[task]][2]

    def key_kind_of(self, task: Task) -> str:
        """Return the kind of key by which a machine's copies are told apart."""
        shapes = (self.inputs.arguments[tool] for tool in self.situations_of(task).branches)
        keys = filter(None, (shape.field(str(task.per)) for shape in shapes))
        return "string" if any(key.kinds & {"string", "bool"} for key in keys) else "int"

    @cached_property
    def informing(self) -> list[KnownTool]:
        """The tools whose calls can change what later ones may do."""
        names = set[str]().union(*(x.policy.informing_tools for x in self.governors))
        moving = {tool for _, _, each in self.machines.values() for tool in each.branches}
        return [
            tool
            for tool in self.tools.values()
            if "shown" in self.variables
            or not names.isdisjoint(tool.names)
            or (tool in moving and tool.is_write)
        ]

    def _widen_layouts(self) -> None:
        """Find what each fact may hold, from what its sources give while it holds just that."""
        for name, (governor, fact) in self.facts.items():
            self.layouts[name].row.absorb(_initial(World(self.codes), governor, fact).shape)
        for _ in range(_MOST_WIDENINGS):
            before = [(x.row.outline, x.key.outline) for x in self.layouts.values()]
            moment = Moment.any(self, World(self.codes))
            for tool in self.informing:
                for name, source, scope_for in moment.attempt(tool).sources(True):
                    for update in updates_of(moment.world, source, scope_for):
                        self.layouts[name].row.absorb(update.value.shape)
                        keys = update.key.of_kind("string", "bool", *NUMBERS)
                        kinds = {"int" if x.kind in NUMBERS else x.kind for x in keys}
                        self.layouts[name].key.absorb(Shape(kinds))
            if before == [(x.row.outline, x.key.outline) for x in self.layouts.values()]:
                return
        for layout in self.layouts.values():
            layout.row, layout.key = ANYTHING, Shape({"string", "int", "bool"})


def _initial(world: World, governor: Governor, fact: Fact) -> Value:
    rows = governor.policy.at_first.facts[fact].rows
    return known(world, rows[None]) if None in rows else FAILURE


class Step(NamedTuple):
    """One step from a moment. If none of its conditions holds, nothing happens."""

    calls: "Mapping[Attempt, Term]"
    is_new_task: Term
    endings: Mapping[str, Term]
    """By the word for it in a test. One of them holds."""
    then: "Moment"

    @property
    def is_calm(self) -> Term:
        return self.endings["succeeded"]


@dataclass(frozen=True, eq=False)
class Moment:
    """A conversation between two calls."""

    business: Business
    world: World
    given: Value
    tables: Mapping[object, Table]
    """Of facts and of machines, by signature."""
    time: Term
    called: Mapping[KnownTool, Term]
    """Only a search knows it."""

    @classmethod
    def first(cls, business: Business, world: World) -> "Moment":
        tables = {name: first_copies(world) for name in business.machines}
        for name, (governor, fact) in business.facts.items():
            initial = _initial(world, governor, fact) if fact.initial else None
            tables[name] = first_table(world, business.layouts[name], initial)
        return cls._with(business, world, tables)

    @classmethod
    def any(cls, business: Business, world: World) -> "Moment":
        tables = {name: any_table(world, layout) for name, layout in business.layouts.items()}
        tables |= {name: any_copies(world, x) for name, (_, _, x) in business.machines.items()}
        return cls._with(business, world, tables)

    @classmethod
    def _with(cls, business: Business, world: World, tables: Mapping[object, Table]) -> "Moment":
        time = (FIRST_MOMENT - EPOCH) // MICROSECOND
        if "now" in business.variables:
            usual, time = time, world.whole(0) * (_SECOND if world.is_search else 1)
            world.preferences.append(time == usual)
        return cls(business, world, unknown(world, business.inputs.given), tables, time, {})

    def attempt(self, tool: KnownTool | None) -> "Attempt":
        """Return a call of the tool with any arguments, or the view of no call."""
        return self.world.once((self, tool), lambda: Attempt(self, tool))

    def situation_of(self, task: Task, code: Term) -> Term:
        table = self.tables[self.business.signatures[task]]
        return situation_in(table.row(code if task.per else table.code_of(NO_KEY)[1]))

    def later(self, time: Term) -> Term:
        if "now" not in self.business.variables:
            return time
        if not self.world.is_search:
            return time + self.world.whole(0)
        self.world.preferences.append((seconds := self.world.whole(0, 100 * _YEAR)) == 0)
        return time + seconds * _SECOND

    def step(self, tools: Sequence[KnownTool]) -> Step:
        business, world = self.business, self.world
        attempts = [self.attempt(tool) for tool in tools]
        once = [] if world.is_search else [x for x in attempts if x.tool and x.tool.is_once]
        *picks, is_new_task, _ = world.one_of(len(attempts) + len(once) + 2)
        calls = dict(zip(attempts, picks, strict=False))
        repeats = dict(zip(once, picks[len(attempts) :], strict=True))
        words = "succeeded", "without_result", "lost"
        endings = dict(zip(words, world.one_of(len(words)), strict=True))
        tables, called = dict(self.tables), dict(self.called)
        for attempt, is_made in calls.items():
            rulings = map(attempt.ruling, business.governors)
            world.assume(implies(is_made, all_of(*(ruling.is_allowed for ruling in rulings))))
            assert attempt.tool
            called[attempt.tool] = any_of(called.get(attempt.tool, False), is_made)
            for name, source, scope_for in attempt.sources(endings["succeeded"]):
                ending = attempt.ending(business.facts[name][0], is_made, endings)
                tables[name] = after_call(tables[name], source, scope_for, ending)
        with_facts = dict(tables)
        for name, (_, _, situations) in business.machines.items():
            for attempt in (attempt for attempt in calls if attempt.tool in situations.branches):
                moves = calls[attempt]
                if attempt in repeats and not situations.task.lasts:
                    # A repeat passes no rule and sets no fact, but its receipt moves a new task.
                    moves = any_of(moves, all_of(repeats[attempt], endings["succeeded"]))
                    world.left_free[f"{situations.task.spec.place}: repeats by once="] = None
                tables[name] = attempt.moved(name, tables[name], with_facts, moves, endings)
            if not situations.task.lasts:
                tables[name] = tables[name].replaced(is_new_task, first_copies(world))
        then = replace(self, tables=tables, time=self.end, called=called)
        return Step(calls, is_new_task, endings, then)

    @cached_property
    def start(self) -> Term:
        """When the next call is ruled on."""
        return self.later(self.time)

    @cached_property
    def end(self) -> Term:
        return self.start if self.world.is_search else self.later(self.start)


def first_copies(world: World) -> Table:
    return Table(world, LAYOUT, lambda _: as_row(0))


class Ruling(NamedTuple):
    hurdles: Mapping[Rule | Task, Term]
    """Whether it gets past each machine, rule and quote."""
    rules: Mapping[Rule, Value]
    is_allowed: Term
    """Whether it starts if everyone agrees."""
    is_approved: Term
    is_confirmed: Term
    roles: Mapping[str, Term]


class UserWords(Fields):
    """What `user_said` looks in."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.asked: list[tuple[Value, Term]] = []

    def has(self, key: Value) -> Value:
        key = Value(key.of_kind("string", "int", "double", "number"))
        is_said = self._world.once((self, key.identity), self._world.truth)
        self._world.preferences.append(negated(is_said))
        self.asked.append((key, is_said))
        return single("bool", is_said, key.exists)

    def row(self, key: Value) -> Value:
        return FAILURE

    def keys(self) -> Value:
        return FAILURE


class Attempt:
    """A call that the model may make at some moment."""

    def __init__(self, moment: Moment, tool: KnownTool | None) -> None:
        self.moment, self.tool = moment, tool
        self._world, self._business = moment.world, moment.business
        self._names = tool.names if tool else ("",)
        self._is_write = bool(tool and tool.is_write)
        self.user_words = UserWords(moment.world)

    @cached_property
    def arguments(self) -> Value:
        shapes = self._business.inputs.arguments
        return unknown(self._world, shapes[self.tool]) if self.tool else FAILURE

    @cached_property
    def result(self) -> Value:
        assert self.tool
        return unknown(self._world, self._business.inputs.results[self.tool])

    def scope(
        self,
        governor: Governor,
        name: str,
        more: Mapping[str, Value] | None = None,
        tables: Mapping[object, Table] | None = None,
    ) -> SymbolicScope:
        """Return what an expression sees, which knows the tool by that name."""
        return SymbolicScope(self._world, *self.bindings(governor, name, more, tables))

    def bindings(
        self,
        governor: Governor,
        name: str,
        more: Mapping[str, Value] | None = None,
        tables: Mapping[object, Table] | None = None,
    ) -> tuple[Callable[[str], Value], Callable[[Fact], Value]]:
        """Return what gives a scope its built-in names, and what gives it its facts."""
        facts = tables or self.moment.tables

        def variable(word: str) -> Value:
            if more and word in more:
                return more[word]
            if word == "tool":
                return self._name(name)
            return self._world.once(
                (self, governor.policy, word), partial(self._built_in, governor, word)
            )

        def rows(fact: Fact) -> Value:
            heeds = heeds_failures(fact, self._names, is_write=self._is_write)
            return single("map", FactRows(facts[self._business.signatures[fact]], heeds))

        return variable, rows

    def _name(self, name: str) -> Value:
        """Return `tool`. In a proof, a stand-in may have any name but that of a known tool."""
        world = self._world
        if world.is_search or not (self.tool and self.tool.is_stand_in):
            return known(world, name)

        def any_other() -> Value:
            named = (x.name for x in self._business.tools.values() if not x.is_stand_in)
            own = unknown(world, TEXT)
            world.assume(*(apply(world, "_!=_", [own, known(world, x)]).is_true for x in named))
            return own

        return world.once((self, "name"), any_other)

    def _built_in(self, governor: Governor, word: str) -> Value:
        world, moment = self._world, self.moment
        match word:
            case "args":
                return self.arguments
            case "given":
                return moment.given
            case "now":
                return single("timestamp", as_z3(moment.start))
            case "states":
                tasks = (task for task in governor.policy.tasks if task.spec.states)
                pairs = [(known(world, x.name), self._copies(x).value) for x in tasks]
                return single("map", Built(world, pairs))
            case "user_said":
                return single("map", self.user_words)
        return world.once((self, word), partial(self._of_dialogue, word))

    def _of_dialogue(self, word: str) -> Value:
        """A response may hold other calls, and a `history=` other tools. A search has neither."""
        world = self._world
        if not world.is_search:
            world.leave_free(f"'{word}' beyond one call to each response")
            call = Shape(
                {"map"}, {"tool": TEXT, "args": ANYTHING}, {"tool", "args"}, is_closed=True
            )
            return unknown(world, Shape({"list"}, element=TEXT if word == "shown" else call))
        if word == "shown":
            called = sorted(self.moment.called.items(), key=lambda pair: pair[0].name)
            members = [Member(when, known(world, x)) for tool, when in called for x in tool.names]
            return single("list", Listed(world, members))
        own = [
            (known(world, "tool"), known(world, self._names[0])),
            (known(world, "args"), self.arguments),
        ]
        return single("list", Listed(world, [Member(True, single("map", Built(world, own)))]))

    def _key_for(self, task: Task) -> Value:
        if not task.per:
            return NO_KEY
        key = apply(self._world, INDEX, [self.arguments, known(self._world, task.per)])
        return copy_key(self._world, key, self._business.key_kind_of(task))

    def _copies(self, task: Task) -> CopyRows:
        business = self._business
        table, kind = self.moment.tables[business.signatures[task]], business.key_kind_of(task)
        return CopyRows(business.situations_of(task), table, self.tool, self._key_for(task), kind)

    def evaluated(self, governor: Governor, about: About) -> dict[Rule, Value]:
        def evaluate() -> dict[Rule, Value]:
            rules = governor.policy.rules_for(about, self._names, is_write=self._is_write)
            more = {"result": self.result} if rules and about == "result" else None
            scopes = {name: self.scope(governor, name, more) for name, _, _ in rules}
            return {rule: scopes[name].value(rule.require) for name, _, rule in rules}

        return self._world.once((self, governor.policy, about), evaluate)

    def ruling(self, governor: Governor) -> Ruling:
        return self._world.once((self, governor.policy), partial(self._ruling, governor))

    def _ruling(self, governor: Governor) -> Ruling:
        tool = self.tool
        assert tool
        hurdles: dict[Rule | Task, Term] = {
            task: self._is_legal(governor, task) for task in governor.policy.tasks
        }
        rules, quotes = self.evaluated(governor, "call"), self.evaluated(governor, "quote")
        for rule, value in rules.items():
            hurdles[rule] = value.is_truth if rule.spec.asks_approval else value.is_true
        for rule, value in quotes.items():
            hurdles[rule] = any_of(value.is_true, has_words(self._world, value))
        asked: dict[str | None, Term] = {None: tool.approval, USER: tool.confirms or bool(quotes)}
        if tool.approval is None:
            asked[None] = self._world.once((self, "approval"), self._world.truth)
        for rule in (rule for rule in rules if rule.spec.asks_approval):
            asked[rule.spec.role] = any_of(asked.get(rule.spec.role, False), rules[rule].is_false)
        is_confirmed, roles = asked.pop(USER), {x: y for x, y in asked.items() if x}
        is_allowed = all_of(*hurdles.values())
        return Ruling(hurdles, rules, is_allowed, any_of(*asked.values()), is_confirmed, roles)

    def _is_legal(self, governor: Governor, task: Task) -> Term:
        tool = self.tool
        assert tool
        is_inner = tool.is_inner or task.name in governor.others
        if not task.governs(task.name_for(tool.names), is_inner=is_inner):
            return True
        table = self.moment.tables[self._business.signatures[task]]
        is_key, code = table.code_of(self._key_for(task))
        situations, number = self._business.situations_of(task), situation_in(table.row(code))
        return all_of(is_key, situations.where(number, lambda x: situations.allows(x, tool)))

    def has_result(self, governor: Governor, has_succeeded: Term) -> Term:
        return all_of(
            has_succeeded, *(x.is_true for x in self.evaluated(governor, "result").values())
        )

    def ending(self, governor: Governor, is_made: Term, endings: Mapping[str, Term]) -> Ending:
        has_result = self.has_result(governor, endings["succeeded"])
        is_unsure = endings["lost"] if self._is_write else False
        lacks_result = all_of(negated(has_result), negated(is_unsure))
        conditions = (all_of(is_made, each) for each in (has_result, lacks_result, is_unsure))
        return Ending(self._is_write, *conditions)

    def _when_ended(self, governor: Governor, has_succeeded: Term) -> dict[str, Value]:
        result = self.result.where(self.has_result(governor, has_succeeded))
        return {"result": result, "now": single("timestamp", as_z3(self.moment.end))}

    def sources(self, has_succeeded: Term) -> Iterator[tuple[object, Source, ScopeFor]]:
        """Yield each source that the call feeds, with the signature of its fact."""

        def scope_for(governor: Governor, tool: str, item: Value | None) -> SymbolicScope:
            more = self._when_ended(governor, has_succeeded) | {"item": item or FAILURE}
            return self.scope(governor, tool, more)

        for governor in self._business.governors:
            for tool, fact, source in governor.policy.sources_for(self._names):
                if self._business.facts[name := self._business.signatures[fact]][1] is fact:
                    yield name, source, partial(scope_for, governor, tool)

    def moved(
        self,
        name: object,
        table: Table,
        with_facts: Mapping[object, Table],
        is_made: Term,
        endings: Mapping[str, Term],
    ) -> Table:
        """Return a machine's copies after the call. Its rows see the facts that were just set."""
        tool = self.tool
        assert tool
        world, (governor, file, situations) = self._world, self._business.machines[name]
        more = self._when_ended(governor, endings["succeeded"])
        scope = self.scope(governor, situations.task.name_for(tool.names), more, with_facts)

        def answers(guard: str) -> Mapping[Answer, Term]:
            if guard in file.spec.own_guards:
                world.left_free[f"{file.spec.place}: the guard {guard}"] = None
                return dict(zip(get_args(Answer), world.one_of(4), strict=True))
            if guard in file.conditions:
                value = scope.value(file.conditions[guard])
            else:
                value = self._result_is_true(guard, more["result"])
            return {
                "true": value.is_true,
                "false": value.is_false,
                "failed": negated(value.is_truth),
            }

        fates = {"has_succeeded": negated(endings["lost"]), "has_mishap": endings["lost"]}
        return table.changed(
            is_made,
            self._key_for(situations.task),
            lambda row: as_row(situations.after(situation_in(row), tool, fates, answers)),
        )

    def _result_is_true(self, path: str, result: Value) -> Value:
        assert self.tool
        value = result
        for name in path.split(".")[1:]:
            value = apply(
                self._world, INDEX, [Value(value.of_kind("map")), known(self._world, name)]
            )
        # Unlike an expression, such a guard does not look inside JSON that comes as a text.
        may_be_text = self.tool.result and result.of_kind("string")
        is_true = all_of(value.is_true, self._world.truth() if may_be_text else True)
        return single("bool", is_true, result.exists)
