"""Values that are not known: each is one of several options, or else a failure."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, TypeVar, cast

import z3

from turnstate.checking.proving.shapes import ANYTHING, Shape
from turnstate.checking.proving.terms import (
    Term,
    all_of,
    any_of,
    as_real,
    as_z3,
    choose,
    equal,
    identity,
    is_symbolic,
    negated,
    total,
)
from turnstate.checking.uses import NUMBERS
from turnstate.support.cached import cached_property
from turnstate.task.cel.values import kind_of, read

T = TypeVar("T")
EPOCH, MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
CONTAINERS = ("list", "map")
WITH_TERMS = ("bool", *NUMBERS, "string", "timestamp", "duration")
"""A text is a whole number that stands for it, and a time is in microseconds."""


class World:
    """The unknowns of one piece of reasoning, and all that is assumed of them.

    A proof must allow all that can happen, and may allow more. A search need not allow all, since
    it replays what it finds.
    """

    def __init__(
        self,
        codes: dict[str, int],
        *,
        is_search: bool = False,
        number: str = "number",
        texts: Sequence[str] = (),
    ) -> None:
        self.is_search, self.number, self.texts = is_search, number, texts
        """`number` is the kind of a number of no declared type. A search tries these `texts`."""
        self.assumptions: list[Term] = []
        self.preferences: list[Term] = []
        """What makes steps easier to read, or more likely to replay."""
        self.unknowns: list[Term] = []
        self.codes = codes
        """The number that stands for each known text."""
        self.keys: dict[object, tuple[Term, Value]] = {}
        """The keys that tables were asked for, each with its code."""
        self.left_free: dict[str, None] = {}
        """The expressions that were not translated, each with its place."""
        self.place = ""
        self._kept: dict[object, Any] = {}

    def unknown(self, make: Callable[[str], Term]) -> Term:
        self.unknowns.append(term := make(f"x{len(self.unknowns)}"))
        return term

    def truth(self) -> Term:
        return self.unknown(z3.Bool)

    def whole(self, least: int | None = None, most: int | None = None) -> Term:
        term = self.unknown(z3.Int)
        self.assume(least is None or term >= least, most is None or term <= most)
        return term

    def one_of(self, count: int) -> list[Term]:
        """Return conditions of which exactly one holds."""
        found: list[Term] = []
        none_so_far: Term = True
        for _ in range(count - 1):
            picked = self.truth()
            found.append(all_of(none_so_far, picked))
            none_so_far = all_of(none_so_far, negated(picked))
        return [*found, none_so_far][:count]

    def assume(self, *conditions: Term) -> None:
        self.assumptions += (as_z3(each) for each in conditions if each is not True)

    def once(self, key: object, make: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = make()
        value: T = self._kept[key]
        return value

    def leave_free(self, what: str) -> None:
        self.left_free[f"{self.place}: {what}"] = None

    def term_of(self, option: "Option") -> Term:
        if is_symbolic(content := option.content):
            return content
        if isinstance(content, str):
            return self.codes.setdefault(content, -1 - len(self.codes))
        if isinstance(content, datetime):
            content -= EPOCH
        return content // MICROSECOND if isinstance(content, timedelta) else content

    def joined(self, options: Iterable["Option"]) -> "Value":
        """Make one value of options that exclude one another. Known texts are kept apart."""
        groups: dict[object, list[Option]] = {}
        for option in (option for option in options if option.when is not False):
            is_known_text = isinstance(option.content, str)
            is_mergeable = option.kind in WITH_TERMS and not is_known_text
            groups.setdefault((option.kind, is_mergeable or option.content), []).append(option)
        return Value([self._merged(group) for group in groups.values()])

    def _merged(self, group: "list[Option]") -> "Option":
        first, when = group[0], any_of(*(option.when for option in group))
        if len({identity(option.content) for option in group}) == 1:
            return first._replace(when=when)
        term = self.term_of(first)
        for option in group[1:]:
            term = choose(option.when, self.term_of(option), term)
        return Option(when, first.kind, term if first.kind == "bool" else as_z3(term))

    def either(self, condition: Term, then: "Value", otherwise: "Value") -> "Value":
        if then is otherwise or not is_symbolic(condition):
            return otherwise if condition is False else then
        return self.joined([*then.only(condition), *otherwise.only(negated(condition))])

    def keys_in(self, value: "Value") -> tuple[Term, Term]:
        """Return whether a value can be a key, and a whole number that stands for it as one."""
        fits: list[Term] = []
        code: Term = 0
        for option in value.options:
            if option.kind == "string":
                is_key, own = True, self.term_of(option) * 2
            elif option.kind == "int":
                is_key, own = True, option.content * 2 + 1
            elif option.kind in NUMBERS and option.is_known:
                is_key, own = option.content.denominator == 1, option.content.numerator * 2 + 1
            elif option.kind in (*NUMBERS, "bool"):
                term = choose(option.content, 1, 0) if option.kind == "bool" else option.content
                is_key = True if option.kind == "bool" else z3.IsInt(term)
                own = (term if option.kind == "bool" else z3.ToInt(term)) * 2 + 1
            else:
                continue
            code = choose(option.when, own, code) if fits else own
            fits.append(all_of(option.when, is_key))
        return any_of(*fits), code


class Option(NamedTuple):
    when: Term
    kind: str
    content: Any
    """A value as the evaluator has it, a term, `Elements` or `Fields`."""

    @property
    def is_known(self) -> bool:
        return self.kind not in CONTAINERS and not is_symbolic(self.content)


@dataclass(eq=False)
class Value:
    """Its options exclude one another. Where none holds, the expression has failed."""

    options: Sequence[Option] = ()

    def only(self, condition: Term) -> Iterator[Option]:
        for option in self.options if condition is not False else ():
            yield option._replace(when=all_of(condition, option.when))

    def where(self, condition: Term) -> "Value":
        return self if condition is True else Value(list(self.only(condition)))

    def of_kind(self, *kinds: str) -> list[Option]:
        return [option for option in self.options if option.kind in kinds]

    @cached_property
    def identity(self) -> object:
        """The same for values that are made of the same terms."""
        return tuple((identity(x.when), x.kind, identity(x.content)) for x in self.options)

    @cached_property
    def exists(self) -> Term:
        return any_of(*(option.when for option in self.options))

    @cached_property
    def is_true(self) -> Term:
        return any_of(*(all_of(x.when, x.content) for x in self.of_kind("bool")))

    @cached_property
    def is_false(self) -> Term:
        return any_of(*(all_of(x.when, negated(x.content)) for x in self.of_kind("bool")))

    @property
    def is_truth(self) -> Term:
        return any_of(*(option.when for option in self.of_kind("bool")))

    @property
    def shape(self) -> Shape:
        shape = Shape()
        for option in self.options:
            shape.absorb(
                option.content.shape if option.kind in CONTAINERS else Shape({option.kind})
            )
        return shape


FAILURE = Value()


def single(kind: str, content: Any, when: Term = True) -> Value:
    if kind in ("double", "number"):
        content = as_real(content)
    return FAILURE if when is False else Value([Option(when, kind, content)])


def verdict(is_true: Term, is_false: Term) -> Value:
    return single("bool", is_true, any_of(is_true, is_false))


def known(world: World, value: Any) -> Value:
    """Return one of the evaluator's values as a symbolic one."""
    value = read(value)
    if isinstance(value, list):
        return single("list", Listed(world, [Member(True, known(world, x)) for x in value]))
    if isinstance(value, dict):
        pairs = [(known(world, key), known(world, part)) for key, part in value.items()]
        return single("map", Built(world, pairs))
    return single(kind_of(value), value)


class Member(NamedTuple):
    when: Term
    value: Value
    times: Term = 1
    """How often it stands in the list, in a row."""

    @property
    def share(self) -> Term:
        return choose(self.when, self.times, 0)


class Elements(ABC):
    """A list."""

    is_whole = True
    """Whether `members` are all of it. If not, they are samples, which may be the same element."""
    length: Term

    @abstractmethod
    def members(self, purpose: object) -> Sequence[Member]:
        """Return the members, among them whichever one decides the loop that `purpose` names."""

    @abstractmethod
    def at(self, place: Term) -> Value:
        """Return an element. The place is known to be in range."""

    @property
    def shape(self) -> Shape:
        element = Shape()
        for member in self.members("shape"):
            element.absorb(member.value.shape, 1)
        return Shape({"list"}, element=element)


class Composite(ABC):
    """A list or a map that is equal to any other which is made of the same terms."""

    @property
    @abstractmethod
    def parts(self) -> object: ...

    @cached_property
    def _hash(self) -> int:
        return hash(self.parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, Composite) and type(other) is type(self)
        return other is self or (is_alike and self.parts == cast(Composite, other).parts)


class Listed(Composite, Elements):
    def __init__(self, world: World, members: Sequence[Member]) -> None:
        self._world, self._members = world, [x for x in members if x.when is not False]
        self.length = total(member.share for member in self._members)

    @property
    def parts(self) -> object:
        return tuple((identity(x.when), x.value.identity, identity(x.times)) for x in self._members)

    def members(self, purpose: object) -> Sequence[Member]:
        return self._members

    def at(self, place: Term) -> Value:
        options: list[Option] = []
        start: Term = 0
        for member in self._members:
            end = start + member.share
            options += member.value.only(all_of(start <= place, place < end))
            start = end
        return self._world.joined(options)


class Fields(ABC):
    """A map."""

    @abstractmethod
    def has(self, key: Value) -> Value: ...

    @abstractmethod
    def row(self, key: Value) -> Value: ...

    @abstractmethod
    def keys(self) -> Value:
        """Return them as a list."""

    def total(self) -> Value | None:
        """Return the sum of its values, if that is kept track of."""
        return None

    @property
    def shape(self) -> Shape:
        return Shape({"map"}, element=ANYTHING)


@dataclass(eq=False)
class Built(Composite, Fields):
    """A map whose keys and values are all at hand."""

    world: World
    pairs: Sequence[tuple[Value, Value]] = field(default_factory=list)

    @property
    def parts(self) -> object:
        return tuple((key.identity, part.identity) for key, part in self.pairs)

    def _matches(self, key: Value) -> tuple[Term, list[Term]]:
        is_key, code = self.world.keys_in(key)
        own = (self.world.keys_in(each)[1] for each, _ in self.pairs)
        return is_key, [equal(code, each) for each in own]

    def has(self, key: Value) -> Value:
        is_key, matches = self._matches(key)
        return single("bool", any_of(*matches), is_key)

    def row(self, key: Value) -> Value:
        is_key, matches = self._matches(key)
        found = zip(matches, self.pairs, strict=True)
        return self.world.joined(x for hit, (_, y) in found for x in y.only(all_of(is_key, hit)))

    def keys(self) -> Value:
        return single("list", Listed(self.world, [Member(True, key) for key, _ in self.pairs]))

    @property
    def shape(self) -> Shape:
        names = [key.options[0].content if len(key.options) == 1 else None for key, _ in self.pairs]
        if not all(isinstance(name, str) for name in names):
            return super().shape
        fields = {str(name): part.shape for name, (_, part) in zip(names, self.pairs, strict=True)}
        return Shape({"map"}, fields, {*fields}, is_closed=True)
