"""The evaluator's functions, on values that are not known.

Known values go to the evaluator itself, and its overloads say which kinds fit. A function that has
no translation here may give anything of its type.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from itertools import product
from math import prod
from typing import Any

import z3

from turnstate.checking.proving.shapes import ANYTHING, Shape
from turnstate.checking.proving.terms import (
    Term,
    all_of,
    any_of,
    as_real,
    as_z3,
    choose,
    combined,
    equal,
    identity,
    implies,
    is_symbolic,
    negated,
)
from turnstate.checking.proving.unknowns import MOST_TEXTS, unknown
from turnstate.checking.proving.values import (
    CONTAINERS,
    FAILURE,
    WITH_TERMS,
    Composite,
    Elements,
    Member,
    Option,
    Value,
    World,
    known,
    single,
)
from turnstate.checking.proving.wording import format_succeeds, note_blankness
from turnstate.checking.uses import NUMBERS
from turnstate.task.cel.evaluation import called
from turnstate.task.cel.functions import OVERLOADS
from turnstate.task.cel.tree import INDEX
from turnstate.task.cel.values import Failed, Type

_ORDER = {"_<_": operator.lt, "_<=_": operator.le, "_>_": operator.gt, "_>=_": operator.ge}
_ARITHMETIC = {"_+_": operator.add, "_-_": operator.sub, "_*_": operator.mul}
_NEVER_FAIL = (*_ORDER, "_+_", "size", "contains", "startsWith", "endsWith", "string", "trim")
_NEVER_FAIL += ("lowerAscii", "upperAscii", "_==_")
_MOST_COMBINATIONS, _MOST_REPEATS_IN_A_SUM = 400, 3


def apply(world: World, name: str, values: Sequence[Value]) -> Value:
    if name == "_!=_":
        return apply(world, "!_", [apply(world, "_==_", values)])
    if name == "dyn":
        return values[0]
    if name in (INDEX, "@in"):
        container, key = values if name == INDEX else values[::-1]
        look = _element if name == INDEX else _membership
        found = (look(world, each, key).only(each.when) for each in container.of_kind(*CONTAINERS))
        return world.joined(option for options in found for option in options)
    if prod(len(value.options) for value in values) > _MOST_COMBINATIONS:
        values = [_with_texts_merged(world, value) for value in values]
    options: list[Option] = []
    for operands in product(*(value.options for value in values)):
        if (when := all_of(*(operand.when for operand in operands))) is not False:
            options += _applied(world, name, operands).only(when)
    return world.joined(options)


def _with_texts_merged(world: World, value: Value) -> Value:
    return world.joined(
        x._replace(content=as_z3(world.term_of(x))) if x.kind == "string" else x
        for x in value.options
    )


def _applied(world: World, name: str, operands: Sequence[Option]) -> Value:
    kinds = [operand.kind for operand in operands]
    if name == "type":
        is_whole = world.once(("is whole", identity(operands[0].content)), world.truth)
        as_int, as_double = (single("type", Type(kind)) for kind in NUMBERS[:2])
        if kinds == ["number"]:
            return world.either(is_whole, as_int, as_double)
        return single("type", Type(kinds[0]))
    if "number" not in kinds and all(operand.is_known for operand in operands):
        return _evaluated(world, name, [operand.content for operand in operands])
    if name == "_==_":
        return _equality(world, *operands)
    readings = product(*(NUMBERS[:2] if kind == "number" else [kind] for kind in kinds))
    overloads = [OVERLOADS[name].get(reading) for reading in readings]
    if not any(overloads):
        return FAILURE
    returned = {overload.returns for overload in overloads if overload}
    kind = "number" if returned == {"int", "double"} else returned.pop()
    found = _translated(world, name, operands, kind) if all(overloads) else None
    return found or _untranslated(world, name, operands, kind)


def _evaluated(world: World, name: str, values: list[Any]) -> Value:
    try:
        return known(world, called(name, values))
    except Failed:
        return FAILURE


def _terms(world: World, operands: Sequence[Option]) -> list[Term]:
    """Return the operands as terms of one sort."""
    terms = [world.term_of(operand) for operand in operands]
    is_real = any(operand.kind in NUMBERS[1:] for operand in operands)
    return list(map(as_real, terms)) if is_real else terms


def _translated(world: World, name: str, operands: Sequence[Option], kind: Any) -> Value | None:
    first, kinds = operands[0], {operand.kind for operand in operands}
    if first.kind in CONTAINERS:
        return _of_container(world, name, operands)
    if name == "!_":
        return single("bool", negated(first.content))
    if name == first.kind and name != "int":
        return single(kind, first.content)
    if not kinds <= {*NUMBERS, "timestamp", "duration"}:
        return None
    one, *others = _terms(world, operands)
    if name in _ORDER or name in _ARITHMETIC:
        return single(kind, combined((_ORDER | _ARITHMETIC)[name], one, *others))
    if name in ("min", "max"):
        is_first = combined(operator.le if name == "min" else operator.ge, one, *others)
        return world.either(is_first, *(Value([x._replace(when=True)]) for x in operands))
    if name in ("-_", "abs"):
        return single(kind, choose(name == "-_" or one < 0, -one, one))
    if not kinds <= {*NUMBERS}:
        return None
    return _of_numbers(world, name, operands, kind)


def _of_numbers(world: World, name: str, operands: Sequence[Option], kind: str) -> Value | None:
    one, *others = _terms(world, operands)
    if name in ("int", "double"):
        return single(kind, _truncated(one) if name == "int" else one)
    if name == "round" and all(x.is_known and abs(x.content) < 20 for x in operands[1:]):
        scale = as_z3(as_real(10) ** (int(others[0]) if others else 0))
        size = z3.ToInt(choose(one < 0, -one, one) * scale + as_z3(as_real(1) / 2))
        return single(kind, z3.ToReal(choose(one < 0, -size, size)) / scale)
    if name not in ("_/_", "_%_"):
        return None
    one, divisor = as_z3(one), as_z3(others[0])
    is_defined = others[0] != 0
    if kind == "int":
        size = choose(one < 0, -one, one) / choose(others[0] < 0, -divisor, divisor)
        quotient = choose(equal(one < 0, others[0] < 0), size, -size)
        return single(kind, quotient if name == "_/_" else one - divisor * quotient, is_defined)
    if name == "_%_":
        return single(kind, one - divisor * _truncated(one / divisor), is_defined)
    if kind == "double":
        return single(kind, one / divisor, is_defined)
    # Between two whole numbers the rest is dropped, and these may be whole or not.
    quotient = _free(world, name, operands, Shape({kind}), may_fail=False).options[0].content
    rest = one / divisor - quotient
    world.assume(implies(is_defined, all_of(rest > -1, rest < 1)))
    return single(kind, quotient, is_defined)


def _truncated(number: Term) -> Term:
    if not as_z3(number).is_real():
        return number
    return choose(number < 0, -z3.ToInt(as_z3(-number)), z3.ToInt(as_z3(number)))


def _equality(world: World, one: Option, other: Option) -> Value:
    kinds = {one.kind, other.kind}
    if len(kinds) > 1 and not kinds <= {*NUMBERS}:
        return single("bool", False)
    if one.kind in WITH_TERMS:
        return single("bool", equal(*_terms(world, [one, other])))
    lengths = (x.content.length for x in (one, other) if x.kind == "list")
    if (length := next((x for x in lengths if not is_symbolic(x)), None)) is not None:
        pairs = ([x.content.at(place) for x in (one, other)] for place in range(length))
        alike = (apply(world, "_==_", pair).is_true for pair in pairs)
        return single("bool", all_of(equal(one.content.length, other.content.length), *alike))
    return _free(world, "_==_", [one, other], Shape({"bool"}), may_fail=one.kind == "map")


def _element(world: World, container: Option, key: Value) -> Value:
    if container.kind == "map":
        row: Value = container.content.row(key)
        return row
    options: list[Option] = []
    for each in key.of_kind(*NUMBERS):
        is_whole, place = world.keys_in(Value([each]))[0], _truncated(each.content)
        is_inside = all_of(is_whole, place >= 0, place < container.content.length)
        options += container.content.at(place).only(is_inside)
    return world.joined(options)


def _membership(world: World, container: Option, key: Value) -> Value:
    if container.kind == "map":
        found: Value = container.content.has(key)
        return found
    members = container.content.members(("in", key.identity))
    hits = (all_of(x.when, apply(world, "_==_", [key, x.value]).is_true) for x in members)
    return single("bool", any_of(*hits), key.exists)


def _of_container(world: World, name: str, operands: Sequence[Option]) -> Value | None:
    content = operands[0].content
    if name == "size" and operands[0].kind == "map":
        return apply(world, name, [content.keys()])
    if name == "size":
        return single("int", content.length)
    if name == "_+_":
        return single("list", Joined(world, content, operands[1].content))
    if name == "sum" and content.is_whole:
        shares = (_share_of(world, member) for member in content.members(None))
        return reduce(lambda x, y: apply(world, "_+_", [x, y]), shares, single("int", 0))
    if name in ("min", "max") and content.is_whole and content.members(None):
        picked: Value = content.at(0).where(content.length > 0)
        for member in content.members(None):
            better = apply(world, name, [picked, member.value])
            picked = world.either(member.when, better, picked)
        return picked
    return None


def _share_of(world: World, member: Member) -> Value:
    """Return a member's part of a sum. Only a search has repeats, and it may limit them."""
    share = number = Value(member.value.of_kind(*NUMBERS))
    if is_symbolic(member.times):
        world.assume(member.times <= _MOST_REPEATS_IN_A_SUM)
        for times in range(2, _MOST_REPEATS_IN_A_SUM + 1):
            several = apply(world, "_*_", [number, single("int", times)])
            share = world.either(equal(member.times, times), several, share)
    return world.either(member.when, share, single("int", 0))


class Joined(Composite, Elements):
    def __init__(self, world: World, first: Elements, second: Elements) -> None:
        self._world, self._first, self._second = world, first, second
        self.length = first.length + second.length
        self.is_whole = first.is_whole and second.is_whole

    @property
    def parts(self) -> object:
        return self._first, self._second

    def members(self, purpose: object) -> Sequence[Member]:
        return [*self._first.members(purpose), *self._second.members(purpose)]

    def at(self, place: Term) -> Value:
        later = self._second.at(place - self._first.length)
        return self._world.either(place < self._first.length, self._first.at(place), later)


def _untranslated(world: World, name: str, operands: Sequence[Option], kind: str | None) -> Value:
    open_kinds = [operand.kind for operand in operands if not operand.is_known]
    if world.is_search and kind == "string" and {*open_kinds} == {"string"}:
        return single(kind, _made_text(world, name, operands))
    if world.is_search and open_kinds == ["string"]:
        return world.joined(_tried_on_texts(world, name, operands))
    shape = Shape(
        {kind or "number"}, element=ANYTHING, schema={"minimum": 0} if name == "size" else {}
    )
    succeeds = format_succeeds(*operands) if name == "format" else None
    made = _free(
        world, name, operands, shape, may_fail=succeeds is None and name not in _NEVER_FAIL
    )
    note_blankness(world, name, operands, made)
    return made if succeeds is None else made.where(succeeds)


def _made_text(world: World, name: str, operands: Sequence[Option]) -> Term:
    """Return a code that is the same for texts which are made in the same way of the same parts."""
    code: Term = world.term_of(Option(True, "string", name))
    for operand in operands:
        part = world.term_of(operand) if operand.kind == "string" else hash(operand.content)
        code = code * 4 * MOST_TEXTS + part
    if sum(not operand.is_known for operand in operands) == 1:
        _texts_behind(world, code, _tried_on_texts(world, name, operands))
    return code


def _texts_behind(world: World, code: Term, texts: Iterator[Option]) -> Callable[[], list[Option]]:
    """Return what lists the texts that a code may stand for. Those that were given first hold."""
    return world.once(("texts", identity(code)), lambda: cache(lambda: list(texts)))


def _tried_on_texts(world: World, name: str, operands: Sequence[Option]) -> Iterator[Option]:
    """Yield what the evaluator makes of each text that a search tries for the open operand."""
    (text,) = (operand for operand in operands if not operand.is_known)
    for each in _texts_behind(world, text.content, _texts_for(world, text))():
        values = [each.content if operand is text else operand.content for operand in operands]
        yield from _evaluated(world, name, values).only(each.when)


def _texts_for(world: World, text: Option) -> Iterator[Option]:
    known_texts = (Option(True, "string", each) for each in world.texts)
    options = [x._replace(when=equal(text.content, world.term_of(x))) for x in known_texts]
    world.preferences.append(any_of(*(option.when for option in options)))
    yield from options


def _free(
    world: World, name: str, operands: Sequence[Option], shape: Shape, *, may_fail: bool
) -> Value:
    """Return anything of the shape, but the same for the same operands."""

    def make() -> tuple[Value, object]:
        exists = world.truth() if may_fail and not world.is_search else True
        return unknown(world, shape).where(exists), operands

    world.leave_free(f"{name.strip('_')} of {' and '.join(x.kind for x in operands)}")
    return world.once((name, *((x.kind, identity(x.content)) for x in operands)), make)[0]
