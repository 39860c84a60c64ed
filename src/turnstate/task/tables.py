"""A table of a fact's rows or of a machine's copies, which knows what it does not know."""

import json
import unicodedata
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from rpds import HashTrieMap

from turnstate.journal.ledger import Entry
from turnstate.task.cel.values import Failed

Key = str | int | None
"""None is the one row of a fact that has no `key`."""

_EMPTY: "HashTrieMap[Any, Any]" = HashTrieMap()


Lack = Literal["evidence", "value", "waiver"]
"""What would lift a doubt.

- `evidence`: a call's effect or result.
- `value`: the same, but only the row's value is in doubt, and not that there is such a row.
- `waiver`: the write is known, and the file cannot account for it. Only a person can let it go on.
"""


class NoResult(Failed):
    def __init__(self) -> None:
        super().__init__("the call's result is not known")


class NoCopy(Failed):
    """No call has been about that copy of a machine."""


@dataclass(frozen=True, slots=True)
class Doubt:
    cause: Entry
    why: str
    state: str | None = None
    """For a machine's copy, where it would be without the doubt."""
    lacks: Lack = "evidence"


class InDoubt(Failed):
    def __init__(self, subject: str, doubt: Doubt) -> None:
        super().__init__(f"{subject} is in doubt since call {doubt.cause.call_id}: {doubt.why}")
        self.doubt = doubt


def lack_behind(failure: BaseException | None) -> Lack:
    causes = failure.causes if isinstance(failure, Failed) else []
    return "evidence" if any(isinstance(x, NoResult | InDoubt) for x in causes) else "waiver"


class Misspelt(Failed):
    """A key is neither a known one nor new. The message is meant for the model."""

    def __init__(self, key: object, earlier: object, *, may_look_again: bool = False) -> None:
        now, then = shown(key), shown(earlier)
        remedy = "Look up the one that is right" if may_look_again else "Write it that way"
        super().__init__(f"{now} was written {then} earlier. {remedy}.")


def shown(key: object) -> str:
    return json.dumps(key[:100] if isinstance(key, str) else key, ensure_ascii=False)


def loosely(key: object) -> str:
    """Return the same text for keys that differ only in case, outer spaces, or number and text."""
    return unicodedata.normalize("NFC", str(key).strip().casefold())


class _Spelling(NamedTuple):
    keys: tuple[Key, ...]
    """Those that may be used. One result can list several, which then are different things."""
    set_by: Entry
    number: int
    """Rows are listed in the order in which they came."""


@dataclass(frozen=True, slots=True)
class Table:
    """It is never changed in place, and shares its rows with the table that it was made from."""

    rows: "HashTrieMap[Key, Any]" = _EMPTY
    doubts: "HashTrieMap[Key, Doubt]" = _EMPTY
    failed: "HashTrieMap[Key, Doubt]" = _EMPTY
    """The rows whose latest look-up failed. They keep their values, for when one succeeds."""
    spellings: "HashTrieMap[str, _Spelling]" = _EMPTY
    whole_doubt: Doubt | None = None
    """A write may have set any row."""

    def with_row(self, key: Key, value: Any, entry: Entry, doubt: Doubt | None = None) -> "Table":
        doubts = self.doubts.insert(key, doubt) if doubt else self.doubts.discard(key)
        rows, spellings = self.rows.insert(key, value), self._spelt(key, entry)
        return Table(rows, doubts, self.failed.discard(key), spellings, self.whole_doubt)

    def with_look_up(self, key: Key, failure: Doubt | None) -> "Table":
        failed = self.failed.insert(key, failure) if failure else self.failed.discard(key)
        return replace(self, failed=failed)

    def wholly_in_doubt(self, doubt: Doubt) -> "Table":
        return replace(self, whole_doubt=self.whole_doubt or doubt)

    def _spelt(self, key: Key, entry: Entry) -> "HashTrieMap[str, _Spelling]":
        """Note a key's spelling. A write's stands for good; until then, the latest look-up's."""
        known = self.spellings.get(loose := loosely(key))
        if known is None:
            return self.spellings.insert(loose, _Spelling((key,), entry, len(self.spellings)))
        if known.set_by.is_write and not entry.is_write:
            return self.spellings
        kept = known.keys if known.set_by.is_write or known.set_by is entry else ()
        keys = kept if key in kept else (*kept, key)
        return self.spellings.insert(loose, _Spelling(keys, entry, known.number))

    def other_spelling(self, key: Key) -> Key:
        """Return the known key that `key` merely resembles, or None."""
        known = self.spellings.get(loosely(key))
        return None if known is None or key in known.keys else known.keys[0]

    def set_by(self, key: Key) -> Entry | None:
        return known.set_by if (known := self.spellings.get(loosely(key))) else None

    def require_spelling(self, key: Key) -> None:
        if (earlier := self.other_spelling(key)) is not None:
            is_final = self.spellings[loosely(key)].set_by.is_write
            raise Misspelt(key, earlier, may_look_again=not is_final)

    def doubt_on(self, key: Key) -> Doubt | None:
        return self.whole_doubt or self.doubts.get(key)

    def all_doubts(self) -> list[Doubt]:
        """Return them in an order that is the same in every process."""
        found = [*self.doubts.values(), *self.failed.values(), *filter(None, [self.whole_doubt])]
        return sorted(found, key=lambda doubt: (doubt.cause.at, doubt.cause.id, doubt.why))

    def keys_in_order(self) -> list[Key]:
        return sorted(self.rows.keys(), key=lambda x: (self.spellings[loosely(x)].number, repr(x)))
