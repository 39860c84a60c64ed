"""One call that arrives more than once: repeated, respaced, or as snapshots that grow."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from turnstate.protocols.reply import WireCall, function_call
from turnstate.protocols.values import JSON

# Looking for a new beginning joins all the pieces so far, which must not become quadratic.
_MAX_FALSE_BEGINNINGS = 32
_MAX_LOOKBACK = 200


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A call with the id that the server gave it, and where in the stream it stood, if known."""

    call: WireCall
    slot: JSON = None


def joined_arguments(pieces: Sequence[str]) -> str:
    """Join the pieces. If they make no JSON and are versions of one value, pick the fullest."""
    joined = "".join(pieces)
    if len(pieces) < 2 or not _call(joined).problem:
        return joined
    versions = list(map(_call, _versions(pieces)))
    fullest = max(versions, key=lambda version: len(_squeezed(version.text)))
    is_one = not fullest.problem and all(_is_part_of(x, fullest, may_be_cut=True) for x in versions)
    return fullest.text if is_one else joined


def superseded(snapshots: Sequence[Snapshot | None]) -> dict[int, int]:
    """Map the position of each needless snapshot to the position of the one that replaces it."""
    found: dict[int, int] = {}
    kept: dict[str, list[tuple[int, Snapshot]]] = {}
    for position, new in enumerate(snapshots):
        if new is None:
            continue
        earlier = kept.get(new.call.name, [])
        for before, old in reversed(earlier):
            ids = {old.call.id, new.call.id} - {""}
            is_same_slot = old.slot is not None and old.slot == new.slot
            if len(ids) > 1 or not (is_same_slot or (ids and old.call.id == new.call.id)):
                continue
            if _is_part_of(new.call, old.call, may_be_cut=is_same_slot):
                found[position] = before
                break
            if _is_part_of(old.call, new.call, may_be_cut=is_same_slot):
                found[before] = position
        kept[new.call.name] = [
            pair for pair in [*earlier[-_MAX_LOOKBACK:], (position, new)] if pair[0] not in found
        ]
    return found


def _call(text: str) -> WireCall:
    return function_call("", "", text)


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _versions(pieces: Sequence[str]) -> list[str]:
    versions, current, chances = [], list[str](), _MAX_FALSE_BEGINNINGS
    for piece in pieces:
        if current and chances and piece.lstrip().startswith("{"):
            text = "".join(current)
            if _squeezed(piece).startswith(_squeezed(text)) or not _call(text).problem:
                versions.append(text)
                current = []
            else:
                chances -= 1
        current.append(piece)
    return [*versions, "".join(current)]


def _is_part_of(part: WireCall, whole: WireCall, *, may_be_cut: bool) -> bool:
    if part.problem or whole.problem:
        return bool(part.problem) and _squeezed(whole.text).startswith(_squeezed(part.text))
    return _holds(whole.arguments, part.arguments, may_be_cut)


def _holds(whole: JSON, part: JSON, may_be_cut: bool) -> bool:
    """Return whether `whole` contains `part`, in which `may_be_cut` allows unfinished values."""
    if isinstance(whole, dict) and isinstance(part, dict):
        return all(key in whole and _holds(whole[key], part[key], may_be_cut) for key in part)
    if not may_be_cut or part == whole:
        return bool(part == whole)
    if isinstance(whole, list) and isinstance(part, list):
        pairs = zip(whole, part, strict=False)
        return len(part) <= len(whole) and all(_holds(*pair, may_be_cut) for pair in pairs)
    return part is None or json.dumps(whole).startswith(json.dumps(part).removesuffix('"'))
