"""What a machine is made of."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeVar

from turnstate.errors import MachineError
from turnstate.support.cached import cached_property

Kind = Literal["working", "waiting", "final"]
About = Literal["call", "result", "text", "quote", "promise"]
Ending = Literal["succeeded", "failed", "lost", "without_result"]
ANY_WIRE_WORD = "wire.*"
USER = "user"
"""The role of the person with whom the agent talks."""
MAIN_GROUP = "main"
"""Stands for the states that are in no group."""
Action = Callable[[Any], None]
_Test = TypeVar("_Test", bound=Callable[[Any], object])


@dataclass(frozen=True)
class Place:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def error(self, message: str) -> MachineError:
        return MachineError(f"{self}: {message}")


@dataclass(frozen=True)
class Formula:
    """An expression as the file has it."""

    text: str
    place: Place
    doubt: str = ""
    """What to add if it cannot be parsed, since YAML may have cut it short."""


@dataclass(frozen=True)
class SourceSpec:
    """How the receipts of some tools set a fact."""

    tools: tuple[str, ...]
    place: Place
    value: Formula
    when: Formula | None
    key: Formula | None
    each: Formula | None


@dataclass(frozen=True)
class FactSpec:
    name: str
    place: Place
    sources: tuple[SourceSpec, ...]
    initial: Formula | None


@dataclass(frozen=True)
class RuleSpec:
    """A rule. Also a promise with `always`, or an entry of `confirm`, with that as `require`."""

    name: str
    place: Place
    tools: tuple[str, ...]
    """Names and patterns."""
    require: Formula
    says: str
    asks_approval: bool = False
    about: About = "call"
    covers_writes: bool = False
    role: str | None = None
    within: float | None = None
    """In seconds."""
    has_own_words: bool = False
    """Whether the file gives `says`."""

    def name_for(self, names: Sequence[str], *, is_write: bool) -> str | None:
        """Return the one of a tool's names by which the rule covers it, if it does."""
        if self.about == "text":
            return ""
        if self.covers_writes:
            return names[0] if is_write else None
        return next((x for x in names if any(fnmatchcase(x, each) for each in self.tools)), None)


def plain_says(rule: str) -> str:
    """Return what a rule without `says` tells the model."""
    return f"It breaks the rule {rule}."


@dataclass(frozen=True)
class StepSpec:
    """One step of a test: a call, a text of the model's, a user's message or a new task."""

    call: str | None = None
    args: Mapping[str, Any] = field(default_factory=dict)
    result: Any = None
    ends: Ending = "succeeded"
    text: str | None = None
    user: str | None = None
    is_new_task: bool = False
    given: Mapping[str, Any] | None = None
    now: datetime | None = None
    """It holds from this step on, as does `given`."""
    expect: tuple[str, ...] = ()
    """Any one of these."""
    quote: str | None = None
    place: Place | None = None


@dataclass(frozen=True)
class FileTest:
    says: str
    steps: tuple[StepSpec, ...]
    given: Mapping[str, Any] = field(default_factory=dict)
    now: datetime | None = None
    place: Place | None = None


@dataclass(frozen=True)
class Business:
    """What only a task file has."""

    lasts: bool = False
    """Whether its states outlast a task, for the whole conversation."""
    per: str | None = None
    per_place: Place | None = None
    facts: tuple[FactSpec, ...] = ()
    lets: tuple[tuple[str, Formula], ...] = ()
    rules: tuple[RuleSpec, ...] = ()
    ungoverned: tuple[tuple[str, Place], ...] = ()
    quotes: tuple[RuleSpec, ...] = ()
    given: Mapping[str, Any] | None = None
    """The declared shape of `given`, as a JSON Schema."""
    promises: tuple[RuleSpec, ...] = ()
    tests: tuple[FileTest, ...] = ()


@dataclass(frozen=True)
class Guard:
    """A pure test of the facts. `spends` names the limit that it tests."""

    test: Callable[[Any], object]
    spends: str | None = None


class Guards(dict[str, Guard]):
    """Registers functions as guards, under their own names."""

    def add(self, test: _Test, spends: str | None = None) -> _Test:
        self[test.__name__] = Guard(test, spends)
        return test

    def spending(self, limit: str) -> Callable[[_Test], _Test]:
        return lambda test: self.add(test, limit)


@dataclass(frozen=True)
class Vocabulary:
    """The names that a machine file may use."""

    guards: Mapping[str, Guard]
    actions: Mapping[str, Action]
    draws_on: Mapping[str, str] = field(default_factory=dict)
    """For each action that uses up some of a limit, that limit."""
    refills: Mapping[str, Collection[str]] = field(default_factory=dict)
    """For each action after which some limits start afresh, those limits."""


@dataclass(frozen=True)
class StateSpec:
    name: str
    kind: Kind
    place: Place
    doc: str = ""
    triggers: tuple[str, ...] = ()
    on_enter: tuple[str, ...] = ()
    next: str | None = None
    entered_by: tuple[str, ...] = ()
    is_accepting: bool = False
    ends_like: str | None = None
    ignores: tuple[str, ...] = ()
    ends_run: bool = False
    is_models_turn: bool = False
    tells_model: str = ""
    tells_user: Formula | None = None


@dataclass(frozen=True)
class Row:
    """One edge. With no `dest` the state stays as it is and only the `after` actions run."""

    source: str
    trigger: str
    dest: str | None
    place: Place
    conditions: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    why: str = ""
    is_veto: bool = False
    is_sealed: bool = False
    when: Formula | None = None
    """It is among the `conditions` too, as `when` and its text."""

    @property
    def is_guarded(self) -> bool:
        return bool(self.conditions or self.unless)

    @property
    def guard_label(self) -> str:
        return " & ".join([*self.conditions, *(f"not {name}" for name in self.unless)])

    @property
    def trigger_label(self) -> str:
        return ANY_WIRE_WORD if self.is_veto else self.trigger

    @property
    def label(self) -> str:
        if self.is_guarded:
            return f"{self.trigger_label} [{self.guard_label}]"
        return self.trigger_label


@dataclass(frozen=True)
class Promise:
    """Every path from `sources` to `dests` that begins with one of `triggers` passes a need."""

    says: str
    sources: tuple[str, ...]
    triggers: tuple[str, ...]
    actions: tuple[str, ...]
    """If there are any, the path begins with a row that does one of them."""
    dests: tuple[str, ...]
    needs: tuple[str, ...]
    place: Place


@dataclass(frozen=True)
class StateGroup:
    """States that the overview draws as one box."""

    name: str
    doc: str
    states: list[str]


@dataclass(frozen=True)
class Caption:
    """An arrow of the overview, in plain words. Each end is a group or a state."""

    source: str | None
    """None for one arrow that stands for all the ways into `dest`."""
    dest: str
    label: str


@dataclass(frozen=True)
class Outline:
    """How a machine is summed up in its overview. It has no bearing on what the machine does."""

    groups: tuple[StateGroup, ...] = ()
    captions: tuple[Caption, ...] = ()
    selective_files: frozenset[str] = frozenset()
    """The files that have an `overview`, and so choose which of their arrows it shows."""


@dataclass(frozen=True, eq=False)
class MachineSpec:
    """A machine with its parents folded in; `rows` stand in the order in which they are tried."""

    name: str
    initial: str
    states: Mapping[str, StateSpec]
    rows: tuple[Row, ...]
    place: Place
    lineage: tuple[str, ...]
    """The names of this machine and its parents. `files` are in the same order."""
    files: tuple[str, ...]
    shipped_parent: str | None
    is_abstract: bool
    is_task: bool
    own_guards: tuple[str, ...]
    promises: tuple[Promise, ...]
    normal_path: tuple[str, ...]
    folded: tuple[str, ...]
    # Rows that can never be taken, each with the row that wins: by mistake, and on purpose.
    shadowed: tuple[tuple[Row, Row], ...] = field(repr=False)
    overridden: tuple[tuple[Row, Row], ...] = field(repr=False)
    business: Business = field(default=Business(), repr=False)
    doc: str = field(default="", repr=False)
    outline: Outline = field(default=Outline(), repr=False)

    @cached_property
    def guard_names(self) -> set[str]:
        return {name for row in self.rows for name in row.conditions + row.unless}

    @cached_property
    def groups(self) -> Mapping[tuple[str, str], list[Row]]:
        groups: dict[tuple[str, str], list[Row]] = {}
        for row in self.rows:
            groups.setdefault((row.source, row.trigger), []).append(row)
        return groups

    def actions_of(self, row: Row) -> tuple[str, ...]:
        """Return the row's own actions, and then the actions of the state that it enters."""
        return (*row.after, *(self.states[row.dest].on_enter if row.dest else ()))


def patterns_for(trigger: str) -> Iterator[str]:
    """Yield what can match a trigger, closest first: `wire.a.b`, `wire.a.*`, `wire.*`."""
    yield trigger
    while "." in trigger:
        trigger = trigger.rpartition(".")[0]
        yield f"{trigger}.*"


def is_wire(trigger: str) -> bool:
    return trigger.startswith("wire.")


def is_pattern(tool: str) -> bool:
    return not {"*", "?", "["}.isdisjoint(tool)
