"""Evidence that a call succeeded, and the business keys that it uses up."""

import re
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Literal

from turnstate.protocols.values import JSON, Object, copied

Effect = Literal["read", "idempotent", "write"]


_TIME_WITH_OFFSET = re.compile(r'"(\d{4}-\d\d-\d\dT[\d:.]+[+-]\d\d:\d\d)"')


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
        """One whose data can be changed without changing this one's."""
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
    """A business key, as JSON text, in which one instant is always written in the same way."""

    def in_utc(found: re.Match[str]) -> str:
        try:
            instant = datetime.fromisoformat(found[1]).astimezone(UTC)
        except (ValueError, OverflowError):
            return found[0]
        return f'"{instant.isoformat().removesuffix("+00:00")}Z"'

    return _TIME_WITH_OFFSET.sub(in_utc, key)
