"""Read a record of format 1, which is `[class name, fields]`, as the data of format 2.

One record stays one record, so positions in a journal hold. No class of today is named here.
"""

from collections.abc import Callable
from dataclasses import asdict

from pydantic.alias_generators import to_snake

from turnstate.journal.call_events import CallRef
from turnstate.journal.ledger import with_times_in_utc
from turnstate.protocols.values import Object

_RESULT = {"result": "result", "media": "media", "message": "note", "usage": "usage"}
_NO_RESULT = {"message": "message", "usage": "usage"}
_RUNNING = {"is_still_running": "is_still_running"}
# For each trigger of a `CallNoted`: the tag, and the fields that meant something, old and new.
_CALL_EVENTS: dict[str, tuple[str, dict[str, str]]] = {
    "returned": ("returned", _RESULT),
    "applied": ("found_applied", _RESULT),
    "declined": ("declined", _NO_RESULT),
    "errored": ("errored", _NO_RESULT),
    "stop": ("errored", _NO_RESULT),
    "interrupted": ("interrupted", _NO_RESULT | _RUNNING),
    "recover": ("owner_lost", _NO_RESULT),
    "orphaned": ("owner_lost", _NO_RESULT),
    "recheck": ("thread_ended", {}),
    "approve": ("approved", {}),
    "deny": ("denied", _NO_RESULT),
    "not_applied": ("found_not_applied", _RUNNING),
    "cannot_tell": ("found_nothing", _RUNNING),
    "forbidden": ("forbidden", {"message": "message"}),
    "held": ("inner_waits", _NO_RESULT),
    "forward": ("forwarded", {}),
}
_INHERITED = {"after", "receipts", "container", "tuning", "done_once", "anchor", "errored"}
_UNKNOWN_WORD = "The response ended for a reason that this machine does not know."


def upgraded(name: str, fields: Object) -> Object:
    """Return a record's data. A kind that is not in `_UPGRADES` has the same fields as before."""
    return {"tag": to_snake(name), **_UPGRADES.get(name, dict)(dict(fields))}


def _started(fields: Object) -> Object:
    length = len(fields["history"])
    if (prompt := fields.pop("prompt")) is not None:
        *fields["history"], message = fields["history"]
        fields["parts"] = [prompt]
        if message != {"role": "user", "content": prompt}:
            fields["prompt_as_sent"] = message
    for name in fields.keys() & {"receipts", "done_once"}:
        fields[name] = list(map(_with_key, fields[name]))
    if task := fields.pop("task", None):
        fields["tasks"] = [task]
    inherited = {name: fields.pop(name) for name in fields.keys() & _INHERITED}
    if anchor := inherited.get("anchor"):
        inherited["is_ahead_of_anchor"] = anchor.get("length", 0) < length
    return fields | {"inherited": inherited or None}


def _with_key(fields: Object) -> Object:
    return fields | {"key": with_times_in_utc(fields["key"])} if fields.get("key") else fields


def _transition(fields: Object) -> Object:
    return fields | {"pattern": "wire.*"} if fields.get("why") == _UNKNOWN_WORD else fields


def _call_opened(fields: Object) -> Object:
    call_id, wire = fields.pop("id"), fields.pop("wire")
    return {"id": call_id, "asked": wire, "terms": _with_key(fields)}


def _call_noted(fields: Object) -> Object:
    tag, kept = _CALL_EVENTS[fields["trigger"]]
    data = {"tag": tag, "call_id": fields["call_id"]}
    data |= {new: fields[old] for old, new in kept.items() if old in fields}
    if tag == "inner_waits":
        data["waits"] = list(map(_wait, fields.get("held", ())))
    if tag == "forwarded":
        data["decisions"] = list(map(_decision, fields.get("forwarded", ())))
    return data


def _wait(held: Object) -> Object:
    opened, ref = _call_opened(held.pop("opened")), asdict(CallRef.parse(held.pop("id")))
    return {"ref": ref, "wire": opened["asked"], "terms": opened["terms"], **held}


def _decision(fields: Object) -> Object:
    ref = CallRef.parse(fields["call_id"])
    return {"ref": asdict(ref), "verdict": _call_noted(fields | {"call_id": ref.path[-1]})}


_UPGRADES: dict[str, Callable[[Object], Object]] = {
    "Started": _started,
    "Transition": _transition,
    "CallOpened": _call_opened,
    "CallNoted": _call_noted,
    "ResultsReturned": lambda fields: {"as_sent": fields.pop("items"), **fields},
    # Its message was the problems of the `Checked` before it, in words that are still the same.
    "RepairAsked": lambda _: {},
}
