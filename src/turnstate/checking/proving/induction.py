"""Show that no conversation of any length reaches a goal.

Often a goal is out of reach whatever is known. Otherwise Z3's Horn solver looks for an invariant
that holds for every key, of that key's rows and copies together with all that has no key. A step
may rely on it for each key that it asks about.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, starmap
from typing import NamedTuple

import z3

from turnstate.checking.proving.conversation import Business, Moment
from turnstate.checking.proving.functions import apply
from turnstate.checking.proving.goals import Goal, Question
from turnstate.checking.proving.horn import have_solution, is_impossible
from turnstate.checking.proving.machines import situation_in
from turnstate.checking.proving.parts import Part, Parts
from turnstate.checking.proving.shapes import Shape
from turnstate.checking.proving.tables import NO_KEY, Table
from turnstate.checking.proving.terms import (
    Term,
    all_of,
    any_of,
    as_real,
    as_z3,
    choose,
    equal,
    negated,
)
from turnstate.checking.proving.unknowns import unknown
from turnstate.checking.proving.values import WITH_TERMS, Value, World, known
from turnstate.checking.uses import NUMBERS
from turnstate.task.cel.tree import INDEX

_MOST_KEYS = 6


class _Clause(NamedTuple):
    world: World
    before: list[list[Term]]
    condition: Term
    after: list[Term] | None


class _Watched(dict[object, Table]):
    """A moment's tables, which note those that are asked for."""

    def __init__(self, tables: Mapping[object, Table]) -> None:
        super().__init__(tables)
        self.read: set[object] = set()

    def __getitem__(self, name: object) -> Table:
        self.read.add(name)
        return super().__getitem__(name)


class Induction:
    def __init__(self, business: Business, parts: Parts) -> None:
        self._business, self._parts = business, parts
        self._steps: dict[object, _Clause] = {}
        self.left_free: dict[str, None] = {}
        """What the latest goal's reasoning did not translate."""
        self.tables_read: set[object] = set()
        """Those that the latest goal reads."""

    def rules_out_at_once(self, goal: Goal, deadline: float) -> bool:
        moment, _, condition = self._at_any_moment(goal)
        world = moment.world
        self.left_free = world.left_free
        conditions = list(map(as_z3, [condition, *world.assumptions]))
        return condition is False or is_impossible(conditions, deadline)

    def rules_out(self, question: Question, goal: Goal, deadline: float) -> bool:
        moment, key, reached = self._at_any_moment(goal)
        part = self._parts.around(self.tables_read, question.opening)
        last = _Clause(moment.world, _relied_on(question, part, moment, key), reached, None)
        clauses = [self._first(question, part), self._step(question, part), last]
        self.left_free = {x: None for each in clauses[::-1] for x in each.world.left_free}
        return _has_invariant(clauses, deadline)

    def _at_any_moment(self, goal: Goal) -> tuple[Moment, Term, Term]:
        """Return a moment and a key of which nothing is known, and the goal's condition there."""
        moment = Moment.any(self._business, world := World(self._business.codes))
        moment, key = replace(moment, tables=(tables := _Watched(moment.tables))), world.whole()
        condition, self.tables_read = goal.condition(moment, key), tables.read
        return moment, key, condition

    def _first(self, question: Question, part: Part) -> _Clause:
        world = World(self._business.codes)
        moment, key, conditions = Moment.first(self._business, world), world.whole(), []
        for tool in question.opening:
            step = moment.step([tool])
            moment = step.then
            conditions += [*step.calls.values(), step.is_calm]
        if question.after_opening:
            conditions.append(question.after_opening(moment, key))
        return _Clause(world, [], all_of(*conditions), _known_at(part, moment, key))

    def _step(self, question: Question, part: Part) -> _Clause:
        # What a step is like.
        name = part, replace(question, goals=(), opening=(), after_opening=None)
        if name not in self._steps:
            world = World(self._business.codes)
            moment, key = Moment.any(self._business, world), world.whole()
            step = moment.step(part.tools)
            is_calm = step.is_calm if question.is_calm else True
            condition = all_of(is_calm, negated(step.is_new_task) if question.is_one_task else True)
            before = _relied_on(question, part, moment, key)
            then = step.then
            if question.may_given_change:
                then = replace(then, given=unknown(world, self._business.inputs.given))
            self._steps[name] = _Clause(world, before, condition, _known_at(part, then, key))
        return self._steps[name]


def _relied_on(question: Question, part: Part, moment: Moment, key: Term) -> list[list[Term]]:
    """After an opening that was about one key, the invariant holds for that key alone."""
    asked = [] if question.follows_key else [code for code, _ in moment.world.keys.values()]
    return [_known_at(part, moment, each) for each in [key, *asked[:_MOST_KEYS]]]


def _known_at(part: Part, moment: Moment, key: Term) -> list[Term]:
    """List what an invariant may speak of."""
    business, world = moment.business, moment.world
    terms = [key, *_parts(world, moment.given, business.inputs.given)]
    terms += [moment.time] if "now" in business.variables else []
    the_one = world.keys_in(NO_KEY)[1]
    for name, (_, _, situations) in business.machines.items():
        if name not in part.tables:
            continue
        terms.append(situation_in(moment.tables[name].row(key if situations.task.per else the_one)))
    for name, (_, fact) in business.facts.items():
        if name not in part.tables:
            continue
        table = moment.tables[name]
        terms += [table.is_in_doubt, *table.counts]
        row = table.row(key if fact.is_table else the_one)
        terms += [*row[1:], *_parts(world, row.value, table.layout.row)]
    return list(map(as_z3, terms))


def _parts(world: World, value: Value, shape: Shape) -> Iterator[Term]:
    """Yield a value as terms, each of which is zero where it has no meaning."""
    for kind in sorted({"number" if x in NUMBERS[1:] else x for x in shape.kinds}):
        is_real = kind == "number"
        options = value.of_kind(*NUMBERS) if is_real else value.of_kind(kind)
        yield any_of(*(option.when for option in options))
        if kind == "map":
            for name, part in shape.fields.items():
                field = apply(world, INDEX, [Value(options), known(world, name)])
                yield from _parts(world, field, part)
        elif kind in (*WITH_TERMS, "list"):
            term = False if kind == "bool" else as_real(0) if is_real else 0
            for option in options:
                own = option.content.length if kind == "list" else world.term_of(option)
                term = choose(option.when, as_real(own) if is_real else own, term)
            yield term


def _has_invariant(clauses: Sequence[_Clause], deadline: float) -> bool:
    invariant = z3.Function("invariant", *(x.sort() for x in clauses[0].after or ()), z3.BoolSort())
    rules = []
    for world, before, condition, after in clauses:
        # The Horn solver can crash on an argument that is no variable.
        named = [[z3.FreshConst(term.sort()) for term in terms] for terms in [*before, after or []]]
        pairs = zip(chain(*named), chain(*before, after or []), strict=True)
        relied_on = (invariant(*names) for names in named[:-1])
        body = all_of(*relied_on, *starmap(equal, pairs), condition, *world.assumptions)
        rule = z3.Implies(as_z3(body), invariant(*named[-1]) if after else False)
        rules.append(z3.ForAll([*world.unknowns, *chain(*named)], rule))
    return have_solution(rules, deadline)
