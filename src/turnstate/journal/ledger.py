"""A conversation's ledger: every call that was started in it, its effect, and its receipt.

Facts, machines' states, business keys and audits are all folds of the ledger.
"""

import json
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import islice
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from rpds import HashTrieMap

from turnstate.protocols.values import JSON, Object, copied
from turnstate.support.deferred import Deferrable

Effect = Literal["read", "idempotent", "write"]


_TIME_WITH_OFFSET = re.compile(r'"(\d{4}-\d\d-\d\dT[\d:.]+[+-]\d\d:\d\d)"')

T = TypeVar("T")

Status = Literal["started", "succeeded", "errored", "failed", "void", "repeated"]
"""What is known of a call.

- `started`: it is running, waits for its result, or was lost.
- `errored`: a write reported an error, possibly after some effect.
- `failed`: a read gave no result.
- `void`: it had no effect, and counts for nothing.
- `repeated`: it did not run, and its task takes an earlier call's receipt for its own.
"""


@dataclass(frozen=True, slots=True)
class Receipt:
    """Evidence that a call succeeded. `arguments` and `result` are JSON data."""

    id: str
    """The id of the call."""
    name: str
    """The name of the tool."""
    arguments: Object
    result: JSON
    effect: Effect
    key: str | None = None
    """The business key of a tool that is declared `once`."""
    on_server: bool = False
    """Whether the provider ran the tool."""
    validated: Object | None = field(default=None, repr=False)
    """Format 2 kept here the arguments that validation had changed."""

    def copy(self) -> "Receipt":
        """Return a receipt whose data can be changed without changing the original."""
        return replace(self, arguments=copied(self.arguments), result=copied(self.result))


@dataclass(frozen=True, slots=True)
class ExactNumber:
    """A decimal in a call's arguments that has more digits than a float."""

    path: list[str | int]
    text: str


@dataclass(frozen=True, slots=True)
class Evidence:
    """Format 2's copy of a receipt for the rules, with the arguments that the tool was given."""

    receipt: Receipt
    at: float
    given: Object | None = None


def with_times_in_utc(key: str) -> str:
    """Rewrite a business key's JSON text, so that one instant is always written the same way."""

    def in_utc(found: re.Match[str]) -> str:
        try:
            instant = datetime.fromisoformat(found[1]).astimezone(UTC)
        except (ValueError, OverflowError):
            return found[0]
        return f'"{instant.isoformat().removesuffix("+00:00")}Z"'

    return _TIME_WITH_OFFSET.sub(in_utc, key)


def short_id(entry_id: str) -> str:
    """Return the id by which people know a call, from the one that it has in the ledger."""
    nonce, _, number = entry_id.rpartition("-")
    return f"{nonce[:8]}-{number}"


@dataclass(frozen=True, slots=True)
class Content:
    """What a call was given and what it gave. A store keeps it in the journal of its run."""

    written: str = "{}"
    """The arguments as the model wrote them."""
    arguments: Object = field(default_factory=dict)
    """As the tool was given them."""
    exact: list[ExactNumber] = field(default_factory=list)
    given: Object = field(default_factory=dict)
    key: str | None = None
    """The business key that it had then."""
    result: tuple[JSON] | None = None
    """None while there is none, and if it is missing although the call succeeded."""


@dataclass(frozen=True, slots=True)
class Entry(Deferrable):
    id: str
    """Unique in any store. For a call that ran here, it is the idempotency key."""
    names: tuple[str, ...]
    """The name under which the model called the tool, and then the tool's others."""
    effect: Effect
    status: Status
    at: float
    tasks: tuple[str, ...]
    """The task of the outermost run, and then each inner run down to the call's own."""
    run_id: str | None = None
    """None once the run is deleted, and for a run of another store."""
    inner_run: str | None = None
    """For a call to another agent, the id of that agent's run."""
    round: int = 1
    """As in `CallRef`."""
    server_id: str | None = None
    """For a tool that the provider ran, its id of the call."""
    is_unheard: bool = False
    """Whether it is part of a response that did not enter the history."""
    repeats: str | None = None
    """The id of the call whose receipt it stands for."""
    is_settled: bool = False
    """Whether its status is a person's word, given after the call or its run had ended."""
    waived: tuple[str, ...] = ()
    """The facts, machines and keys that cannot account for it, and that a person lets go on."""
    cleared_at: float = 0
    """When a settlement last left it the cause of no doubt."""
    content: Content = field(default_factory=Content)
    now: float | None = None
    """What expressions take for its time in place of `at`, if `Agent(now=)` has fixed that."""
    claims: str | None = field(default=None, compare=False)
    """For the store: the digest of a key that this start takes in all conversations."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def call_id(self) -> str:
        return short_id(self.id)

    @property
    def is_write(self) -> bool:
        return self.effect != "read"

    @property
    def is_in_doubt(self) -> bool:
        """Whether it may have written, and may not."""
        return self.is_write and self.status in ("started", "errored")

    @property
    def receipt(self) -> Receipt:
        """Its receipt, with the arguments that the tool was given. The data is the ledger's own."""
        content = self.content
        (result,) = content.result or (None,)
        call_id = self.server_id or self.call_id
        is_on_server = self.server_id is not None
        return Receipt(
            call_id, self.name, content.arguments, result, self.effect, content.key, is_on_server
        )

    @property
    def signatures(self) -> list[tuple[str, str]]:
        """A pair for each name, shared by all calls to the same tool with the same arguments."""
        arguments = json.dumps(self.content.arguments, sort_keys=True)
        return [(name, arguments) for name in self.names]


class Fold(Protocol[T]):
    """A way to add up the entries that have ended. Its values are never changed in place."""

    @property
    def first(self) -> T: ...

    def concerns(self, entry: Entry) -> bool: ...

    def step(self, value: T, entry: Entry) -> T: ...


@dataclass(slots=True, eq=False)
class _Change:
    entry: Entry
    place: int
    is_revision: bool
    """Whether the call had ended before, and so may be part of a fold already."""
    previous: "_Change | None" = field(repr=False)


class _Folded(NamedTuple):
    value: Any
    up_to: _Change | None
    last_place: int


_NO_ENTRIES: "HashTrieMap[str, _Change]" = HashTrieMap()
_UNCOUNTED = ("started", "void")


class Ledger:
    """The ledger at one moment. A change makes a new one, which shares all that is the same.

    A write has its place where it ended, and a read where it began. So what a read saw never
    overrules a write that was under way meanwhile.
    """

    __slots__ = ("_current", "_folded", "_latest", "length", "started")

    def __init__(self) -> None:
        self.length = 0
        """How many changes it has had."""
        self.started: Mapping[str, Entry] = {}
        """By id, the writes that have not ended."""
        self._latest: _Change | None = None
        self._current = _NO_ENTRIES
        self._folded: Mapping[weakref.ref[Any], _Folded] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _ledger_of, (self.changes_since(0),)

    def get(self, entry_id: str) -> Entry | None:
        return change.entry if (change := self._current.get(entry_id)) else None

    def entries(self) -> list[Entry]:
        """Return each call as it stands now, in order."""
        return [change.entry for change in self._in_order()]

    def changes_since(self, length: int) -> list[Entry]:
        latest_first = zip(range(self.length - length), self.latest_changes(), strict=False)
        return [entry for _, entry in latest_first][::-1]

    def latest_changes(self) -> Iterator[Entry]:
        return (change.entry for change in self._back_to(None))

    def with_change(self, entry: Entry) -> "Ledger":
        return self.with_changes([entry])

    def with_changes(self, entries: Iterable[Entry]) -> "Ledger":
        length, latest, started = self.length, self._latest, dict(self.started)
        changed: dict[str, _Change] = {}
        for entry in entries:
            before = changed.get(entry.id) or self._current.get(entry.id)
            is_revision = before is not None and before.entry.status not in _UNCOUNTED
            place = before.place if before and (is_revision or not entry.is_write) else length
            changed[entry.id] = latest = _Change(entry, place, is_revision, latest)
            length += 1
            started.pop(entry.id, None)
            if entry.status == "started" and entry.is_write:
                started[entry.id] = entry
        if not changed:
            return self
        ledger = Ledger()
        ledger.length, ledger.started, ledger._latest = length, started, latest
        ledger._current, ledger._folded = self._current.update(changed), self._folded
        return ledger

    def with_missing(self, other: "Ledger") -> "Ledger":
        """Add the entries and endings that only another store's ledger knows."""
        if self._includes(other):
            return self
        news = (x for x in other.entries() if _is_news(x, self.get(x.id)))
        return self.with_changes(replace(entry, run_id=None, claims=None) for entry in news)

    def _includes(self, other: "Ledger") -> bool:
        """Whether the ledger is `other`, or was made from it."""
        later = islice(self._back_to(None), max(0, self.length - other.length), None)
        return other._latest is None or next(later, None) is other._latest

    def left_of(self, is_deleted: Callable[[Entry], bool]) -> list[Entry]:
        """Return what stays of the calls of deleted runs.

        A read loses its result, unless a later write may rest on it.
        """
        left, is_followed = [], False
        for entry in reversed(self.entries()):
            is_followed |= entry.is_write and entry.status != "void"
            if is_deleted(entry):
                content = entry.content if is_followed else replace(entry.content, result=None)
                left.append(replace(entry, run_id=None, content=content, claims=None))
        return left[::-1]

    def fold(self, fold: Fold[T]) -> T:
        """Add up the entries, going on from an earlier ledger's sum if their order allows."""
        folded = self._folded.get(key := weakref.ref(fold))
        if folded is None or folded.up_to is not self._latest:
            folded = (folded and self._continued(fold, folded)) or self._from_the_start(fold)
            # Replaced whole, as other ledgers and threads share the old one.
            alive = {x: y for x, y in self._folded.items() if x() is not None}
            self._folded = alive | {key: folded}
        value: T = folded.value
        return value

    def still_to_fold(self, fold: Fold[Any]) -> list[Entry]:
        """Return the changes that concern a fold and are in no sum of it yet."""
        folded = self._folded.get(weakref.ref(fold))
        changes = (change.entry for change in self._back_to(folded.up_to if folded else None))
        return [x for x in changes if x.status not in _UNCOUNTED and fold.concerns(x)]

    def _continued(self, fold: Fold[T], folded: _Folded) -> _Folded | None:
        value, place = folded.value, folded.last_place
        for change in reversed([x for x in self._back_to(folded.up_to) if fold.concerns(x.entry)]):
            if change.is_revision:
                return None
            if change.entry.status not in _UNCOUNTED:
                if change.place < place:
                    return None
                value, place = fold.step(value, change.entry), change.place
        return _Folded(value, self._latest, place)

    def _from_the_start(self, fold: Fold[T]) -> _Folded:
        value, place = fold.first, 0
        for change in self._in_order():
            if change.entry.status not in _UNCOUNTED and fold.concerns(change.entry):
                value, place = fold.step(value, change.entry), change.place
        return _Folded(value, self._latest, place)

    def _in_order(self) -> list[_Change]:
        return sorted(self._current.values(), key=lambda change: change.place)

    def _back_to(self, last: _Change | None) -> Iterator[_Change]:
        change = self._latest
        while change is not None and change is not last:
            yield change
            change = change.previous


def _is_news(theirs: Entry, ours: Entry | None) -> bool:
    if ours is None:
        return True
    if ours.status == "started" and ours.run_id and ours.server_id is None:
        return False  # Its own run will say.
    is_further = (theirs.is_settled, theirs.cleared_at) > (ours.is_settled, ours.cleared_at)
    return is_further or (ours.status == "started" and theirs.status != "started")


def _ledger_of(changes: list[Entry]) -> Ledger:
    return Ledger().with_changes(changes)


UNREAD = Ledger()
"""Stands for the ledger of a run that nobody has asked the store about yet."""


@dataclass(eq=False)
class LedgerInMemory:
    """Where memory stores keep a conversation's ledger, for as long as it can go on."""

    ledger: Ledger = field(default_factory=Ledger)
    driven: set[str] = field(default_factory=set)
    """The ids of its runs that have an owner, in any such store."""
