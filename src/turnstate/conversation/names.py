"""The names that callers give to runs and conversations."""

from collections.abc import Mapping

from turnstate.errors import UsageError

_LONGEST = 200
_MOST_LABELS = 32


def _checked(what: str, name: object) -> str:
    if isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST:
        return "".join(name)  # A plain string, also of an enum's member.
    raise UsageError(f"{what} must be a string of 1 to {_LONGEST} printable characters.")


def checked_run_id(run_id: object) -> str:
    return _checked("A run id", run_id)


def checked_conversation_id(conversation: object) -> str:
    return _checked("A conversation's id", conversation)


def checked_labels(labels: object) -> dict[str, str]:
    if labels is None:
        return {}
    if not isinstance(labels, Mapping) or len(labels) > _MOST_LABELS:
        raise UsageError(f'labels= maps up to {_MOST_LABELS} names to values: {{"user": "u-19"}}.')
    return {
        _checked("A label's name", name): _checked(f"The value of the label {name!r}", value)
        for name, value in labels.items()
    }
