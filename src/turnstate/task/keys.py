"""What the ledger says of a call's business key, and of a write that errored before."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from rpds import HashTrieMap, HashTrieSet

from turnstate.journal.ledger import Content, Entry, Ledger, Receipt
from turnstate.protocols.values import JSON
from turnstate.task.facts import why_unsure
from turnstate.task.tables import loosely

_Uses: TypeAlias = "HashTrieMap[str | None, tuple[tuple[str | None, Entry], ...]]"
_SHOWN = 200
NAMELESS = ""
"""The tool's name in an entry of which format 2 had kept only a digest of the name and the key."""


@dataclass(frozen=True)
class KeyRuling:
    """At most one of the first three is set. If none is, the call may start."""

    first: Entry | None = None
    """The call that has used the key, and whose receipt stands for this one."""
    awaited: Entry | None = None
    """The call of another run that has started with the key."""
    refusal: str | None = None
    """What the model is told."""
    key: str | None = None
    claims: str | None = None
    doubt: str | None = None
    """With a refusal, the id of the call that a person can settle."""

    @property
    def receipt(self) -> Receipt:
        assert self.first
        return replace(
            self.first.receipt, arguments=json.loads(self.first.content.written), key=self.key
        )


class BusinessKey:
    """A tool's `once=`. It is a fold, so it knows the calls from before it was declared."""

    first: _Uses = HashTrieMap()

    def __init__(self, tool: str, key_of: Callable[[Content], str | None], form: str) -> None:
        self.tool, self._key_of, self.subject = tool, key_of, f"key {tool}"
        self.form = form
        """For a key that holds in the whole store, a digest of how it is made. Otherwise empty."""

    def concerns(self, entry: Entry) -> bool:
        is_ours = self.tool in entry.names or entry.name == NAMELESS
        return is_ours and entry.is_write and entry.status not in ("repeated", "void")

    def step(self, value: _Uses, entry: Entry) -> _Uses:
        key = None if entry.name == NAMELESS else self._key_of(entry.content)
        if key is None and self.subject in entry.waived:
            return value
        place = entry.content.key if entry.name == NAMELESS else key and _loosely(key)
        return value.insert(place, (*value.get(place, ()), (key, entry)))

    def digest_of(self, entry: Entry) -> str | None:
        """Return what the store keeps of the entry's key. Every spelling gives the same."""
        key = self._key_of(entry.content) if self.concerns(entry) else None
        return key and _digest(self.tool, _loosely(key))

    def ruling(self, ledger: Ledger, call: Entry, taken: frozenset[str]) -> KeyRuling:
        """Decide on a call by its key. `taken` are the digests other conversations have."""
        if (key := self._key_of(call.content)) is None:
            return KeyRuling(refusal="its business key could not be worked out.")
        uses = ledger.fold(self)
        for entry in ledger.started.values():
            uses = self.step(uses, entry) if entry.id != call.id and self.concerns(entry) else uses
        places = _loosely(key), _digest(self.tool, key), None
        rivals = [use for place in places for use in uses.get(place, ())]
        for theirs, entry in rivals:
            if theirs == key and not why_unsure(entry):
                return KeyRuling(first=entry, key=key)
        for theirs, entry in rivals:
            if theirs not in (key, None):
                return KeyRuling(refusal=_misspelt(key, str(theirs)))
            is_elsewhere = entry.run_id not in (None, call.run_id) and entry.server_id is None
            if entry.status == "started" and is_elsewhere:
                return KeyRuling(awaited=entry)
            return KeyRuling(refusal=_IN_DOUBT, doubt=entry.call_id)
        claims = _digest(self.tool, _loosely(key)) if self.form else None
        return KeyRuling(refusal=_ELSEWHERE) if claims in taken else KeyRuling(claims=claims)

    def unreadable(self, ledger: Ledger) -> list[Entry]:
        """Return the calls whose key cannot be worked out, and so could be any."""
        return [entry for _, entry in ledger.fold(self).get(None, ())]


def ruling_by_arguments(done: Iterable[Entry], call: Entry) -> KeyRuling:
    """Let the latest of those writes with the same tool and arguments stand for the call."""
    signatures = set(call.signatures) if call.is_write else set()
    same = [entry for entry in done if not signatures.isdisjoint(entry.signatures)]
    return KeyRuling(first=same[-1] if same else None)


_IN_DOUBT = (
    "the same thing may have been started before in this conversation, and whether it happened is "
    "not known. A person has to settle that first."
)
_ELSEWHERE = (
    "this may be done only once, and it was begun in another conversation, or an erased one."
)


def _misspelt(key: str, earlier: str) -> str:
    now, then = _shown(key), _shown(earlier)
    return f"this was begun before for {then}, and {now} is only another way to write that."


def _shown(key: str) -> str:
    parts = json.loads(key)
    is_single = isinstance(parts, list) and len(parts) == 1
    return json.dumps(parts[0] if is_single else parts, ensure_ascii=False)[:_SHOWN]


def _digest(tool: str, key: str) -> str:
    return hashlib.sha256(f"{tool} {key}".encode()).hexdigest()


def _loosely(key: str) -> str:
    def loose(part: JSON) -> JSON:
        if isinstance(part, dict):
            return {name: loose(value) for name, value in part.items()}
        return list(map(loose, part)) if isinstance(part, list) else loosely(part)

    # A function that returns one value gives the same key as the name of that argument.
    parts = json.loads(key)
    return json.dumps(loose(parts if isinstance(parts, list) else [parts]), sort_keys=True)


class _ErroredWrites:
    """The writes that reported an error, by tool and arguments."""

    first: "HashTrieSet[tuple[str, str]]" = HashTrieSet()

    def concerns(self, entry: Entry) -> bool:
        return entry.effect == "write" and (entry.status == "errored" or entry.is_settled)

    def step(self, value: "HashTrieSet[Any]", entry: Entry) -> "HashTrieSet[Any]":
        return value.update(entry.signatures) if entry.status == "errored" else value


_ERRORED_WRITES = _ErroredWrites()


def has_errored(ledger: Ledger, call: Entry) -> bool:
    """Return whether the very same write has reported an error that nobody has settled."""
    errored = ledger.fold(_ERRORED_WRITES)
    return bool(errored) and any(signature in errored for signature in call.signatures)
