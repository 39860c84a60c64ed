"""Make a value that may be anything of some shape, and read what a solver has made of it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import count
from string import ascii_uppercase
from typing import Any

import z3

from turnstate.checking.proving.shapes import ANYTHING, Shape
from turnstate.checking.proving.terms import (
    Term,
    all_of,
    any_of,
    as_z3,
    equal,
    identity,
    implies,
    is_symbolic,
    negated,
)
from turnstate.checking.proving.values import (
    FAILURE,
    Elements,
    Fields,
    Listed,
    Member,
    Option,
    Value,
    World,
    known,
    single,
)
from turnstate.checking.uses import NUMBERS
from turnstate.protocols.values import JSON
from turnstate.support.cached import cached_property
from turnstate.task.tables import loosely

TEXT, _KEY = Shape({"string"}), Shape({"string", "int", "bool"})
_DISTINCT_ELEMENTS, _LONGEST_LIST = 2, 1000
MOST_TEXTS = 10_000
"""In a search, the codes of texts from outside lie within this of zero."""
_PLACES = 1000
"""A search takes fractions in thousandths, which JSON can hold."""
_BOUNDS: dict[str, Callable[[Term, Term], Term]] = {
    "minimum": lambda number, bound: number >= bound,
    "maximum": lambda number, bound: number <= bound,
    "exclusiveMinimum": lambda number, bound: number > bound,
    "exclusiveMaximum": lambda number, bound: number < bound,
}
_ROUND_NUMBERS = (1, 10, 100)
_SAMPLES = {"date": "2030-01-01", "date-time": "2030-01-01T00:00:00Z", "decimal": "1"}


def unknown(world: World, shape: Shape) -> Value:
    if not (shape.is_checked or world.is_search):
        shape = replace(shape, choices=None, schema={})
    if shape.choices and not shape.kinds & {"double", "number"}:
        picked = zip(world.one_of(len(shape.choices)), shape.choices, strict=True)
        return world.joined(x for when, choice in picked for x in known(world, choice).only(when))
    kinds = sorted(shape.kinds, key=lambda kind: (kind == "null_type", kind))
    if len(kinds) == 1:
        return Value([_option(world, True, kinds[0], shape)])
    picked_kinds = list(zip(world.one_of(len(kinds)), kinds, strict=True))
    if world.is_search and kinds[-1:] == ["null_type"]:
        world.preferences.append(negated(picked_kinds[-1][0]))
    return Value([_option(world, when, kind, shape) for when, kind in picked_kinds])


def _option(world: World, when: Term, kind: str, shape: Shape) -> Option:
    kind = world.number if kind == "number" else kind
    content: Any = None
    if kind in NUMBERS:
        content = _number(world, kind, shape)
    elif kind == "list":
        content = _list(world, shape)
    elif kind == "map":
        content = UnknownFields(world, shape)
    elif kind == "string" and world.is_search:
        content = world.whole(-MOST_TEXTS, MOST_TEXTS)
    elif kind != "null_type":
        content = world.truth() if kind == "bool" else world.whole()
    if (
        world.is_search
        and kind == "string"
        and (sample := _SAMPLES.get(shape.schema.get("format", "")))
    ):
        world.preferences.append(equal(content, world.term_of(Option(True, kind, sample))))
    return Option(when, kind, content)


def _number(world: World, kind: str, shape: Shape) -> Term:
    if kind == "int":
        number = world.whole()
    else:
        number = z3.ToReal(world.whole()) / _PLACES if world.is_search else world.unknown(z3.Real)
    for name, holds in _BOUNDS.items():
        if isinstance(bound := shape.schema.get(name), int | float) and math.isfinite(bound):
            world.assume(
                holds(number, as_z3(bound if type(bound) is int else Fraction(str(bound))))
            )
    if shape.choices:
        numbers = (Fraction(str(x)) for x in shape.choices if type(x) in (int, float))
        world.assume(any_of(*(number == as_z3(choice) for choice in numbers)))
    if world.is_search:
        world.preferences.append(number >= 0)
    return number


def _list(world: World, shape: Shape) -> Elements:
    element, schema = shape.element or ANYTHING, shape.schema
    made: Elements
    if world.is_search:
        made = _Searched(world, element)
    else:
        made = Sampled(
            world, world.whole(0), lambda _: Member(True, unknown(world, element)), shape
        )
    if "minItems" in schema or "maxItems" in schema:
        world.assume(made.length >= schema.get("minItems", 0))
        world.assume("maxItems" not in schema or made.length <= schema["maxItems"])
    return made


class _Searched(Elements):
    """A few distinct elements, each any number of times. They are made when they are first read."""

    def __init__(self, world: World, element: Shape) -> None:
        self._world, self._element = world, element
        self._times = [world.whole(0, _LONGEST_LIST) for _ in range(_DISTINCT_ELEMENTS)]
        self.length = sum(self._times[1:], self._times[0])
        world.preferences.append(self.length <= 1)

    @cached_property
    def _listed(self) -> Listed:
        members = [Member(x > 0, unknown(self._world, self._element), x) for x in self._times]
        return Listed(self._world, members)

    def members(self, purpose: object) -> Sequence[Member]:
        return self._listed.members(purpose)

    def at(self, place: Term) -> Value:
        return self._listed.at(place)

    @property
    def shape(self) -> Shape:
        return Shape({"list"}, element=self._element)


class Sampled(Elements):
    """A list of any length. Each loop over it gets one more sample, which may be any element.

    So a loop over the samples has the value of the loop over all: some element decides it, and that
    may be its sample.
    """

    is_whole = False

    def __init__(
        self, world: World, length: Term, sample: Callable[[object], Member], shape: Shape
    ) -> None:
        self._world, self.length, self._sample, self._shape = world, length, sample, shape
        self._samples: dict[object, Member] = {}
        self._places: list[tuple[Term, Value]] = []

    def members(self, purpose: object) -> Sequence[Member]:
        if purpose not in self._samples:
            member, is_there = self._sample(purpose), self.length > 0
            self._world.assume(implies(is_there, member.when))
            self._samples[purpose] = member._replace(when=is_there)
        return list(self._samples.values())

    def at(self, place: Term) -> Value:
        purpose = "at", identity(place)
        if purpose not in self._samples:
            self.members(purpose)
            self._places.append((place, self._samples[purpose].value))
        value = self._samples[purpose].value
        for other, earlier in reversed(self._places):
            value = self._world.either(equal(place, other), earlier, value)
        return value

    @property
    def shape(self) -> Shape:
        return Shape({"list"}, element=self._shape.element)


class UnknownFields(Fields):
    """A map of some shape. A field is made when it is first read."""

    def __init__(self, world: World, shape: Shape) -> None:
        self._world, self._shape = world, shape
        self.entries: list[tuple[Term, Value, Value]] = []
        """Each key's code, the key, and its value, which fails where the map lacks it."""
        self._rows: dict[object, Value] = {}

    @property
    def shape(self) -> Shape:
        return self._shape

    def has(self, key: Value) -> Value:
        return single("bool", self.row(key).exists, self._world.keys_in(key)[0])

    def row(self, key: Value) -> Value:
        world = self._world
        is_key, code = world.keys_in(key)
        if (found := self._rows.get(identity(code))) is None:
            name = key.options[0].content if len(key.options) == 1 else None
            if not (isinstance(name, str) and name in self._shape.fields):
                name = ""
                for each in self._shape.fields:
                    self.row(known(world, each))
            found = own = self._made(name, code)
            for other, _, value in reversed(self.entries):
                found = world.either(equal(code, other), value, found)
            self.entries.append((code, key, own))
            self._rows[identity(code)] = found
        return found.where(is_key)

    def _made(self, name: str, code: Term) -> Value:
        shape = self._shape
        part = shape.fields.get(name) or (None if shape.is_closed else shape.element or ANYTHING)
        if part is None:
            return FAILURE
        if name in shape.required:
            return unknown(self._world, part)
        # JSON has no keys but texts.
        is_text = not is_symbolic(code) and code % 2 == 0
        may_be_there = is_text or not self._world.is_search or code % 2 == 0
        return unknown(self._world, part).where(all_of(self._world.truth(), may_be_there))

    def keys(self) -> Value:
        return self._world.once((self, "keys"), self._keys)

    def _keys(self) -> Value:
        # A map that an expression has built may have keys that JSON's cannot.
        world, keys = self._world, TEXT if self._world.is_search else _KEY

        def sample(_: object) -> Member:
            return Member(self.row(key := unknown(world, keys)).exists, key)

        if world.is_search:
            names = [known(world, name) for name in self._shape.fields]
            members = [Member(self.row(x).exists, x) for x in names]
            return single("list", Listed(world, members or [sample(None)]))
        return single("list", Sampled(world, world.whole(0), sample, Shape(element=keys)))


class Reading:
    """Turns symbolic values into JSON data, as one model has them."""

    def __init__(self, world: World, model: z3.ModelRef) -> None:
        self._world, self._model = world, model
        self._texts = {code: text for text, code in world.codes.items()}
        self._new_names = _names(set(map(loosely, world.codes)))
        self._read: dict[str, list[Term]] = {"repeats": [], "numbers": [], "texts": []}

    def plainer(self) -> Iterator[list[Term]]:
        """Yield for each value that was read what would make it plainer, the best first."""
        repeats, numbers, texts = (filter(is_symbolic, x) for x in self._read.values())
        for times in repeats:
            yield [times <= most for most in (0, 1, 2)]
        for number in numbers:
            is_whole = z3.IsInt(number) if number.is_real() else True
            round_ones = [number == each for each in _ROUND_NUMBERS]
            yield [*round_ones, all_of(is_whole, number > 0), is_whole]
        # Only a known text has a negative code. The others get names, if possible one each.
        letters = [self._world.codes[x] for x in "AB" if x in self._world.codes]
        for own_code, code in enumerate(texts):
            yield [code == own_code, code >= 0, *(code == letter for letter in letters)]

    def holds(self, term: Term) -> bool:
        return z3.is_true(self._model.eval(term, True)) if is_symbolic(term) else bool(term)

    def number(self, term: Term) -> Any:
        if not is_symbolic(term):
            return term
        found = self._model.eval(term, True)
        return found.as_long() if z3.is_int_value(found) else found.as_fraction()

    def data(self, value: Value) -> JSON:
        option = next((x for x in value.options if self.holds(x.when)), None)
        if option is None or option.kind == "null_type":
            return None
        if option.kind == "map":
            return self._fields(option.content)
        if option.kind == "list":
            members = [x for x in option.content.members(None) if self.holds(x.when)]
            self._read["repeats"] += (x.times for x in members)
            return [y for x in members for y in [self.data(x.value)] * self.number(x.times)]
        if option.kind == "bool":
            return self.holds(option.content)
        if option.kind in NUMBERS:
            self._read["numbers"].append(option.content)
            number = self.number(option.content)
            return number if option.kind == "int" else float(number)
        self._read["texts"].append(option.content)
        if (code := self.number(self._world.term_of(option))) not in self._texts:
            self._texts[code] = option.content if option.is_known else next(self._new_names)
        return self._texts[code]

    def _fields(self, fields: UnknownFields) -> dict[str, JSON]:
        found: dict[str, JSON] = {}
        for name in (name for name in fields.shape.fields if name in fields.shape.required):
            fields.row(known(self._world, name))
        seen = set()
        for _, key, value in list(fields.entries):
            if isinstance(name := self.data(key), str) and name not in seen:
                seen.add(name)
                if self.holds(value.exists):
                    found[name] = self.data(value)
        return found


def _names(taken: set[str]) -> Iterator[str]:
    names = (f"{letter}{round or ''}" for round in count() for letter in ascii_uppercase)
    return (name for name in names if loosely(name) not in taken)
