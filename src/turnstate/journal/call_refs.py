"""How a call is named from outside: by a person who approves it, or who settles it."""

import re
from dataclasses import dataclass
from typing import Self

_TEXT = re.compile(r"(.*?)(?:\.([2-9]|[1-9][0-9]{1,8}))?", re.DOTALL)


@dataclass(frozen=True, slots=True)
class CallRef:
    """Users see it as text, such as `1a2b-3/4c5d-1.2`. Only this class reads or writes that."""

    path: tuple[str, ...]
    """Call ids, from one of this run's calls down through the inner runs that it started."""
    round: int = 1
    """It goes up each time that the call is tried or asked about again, so no old word counts."""

    @classmethod
    def parse(cls, text: str) -> Self:
        found = _TEXT.fullmatch(text)
        assert found, "every text fits"
        return cls(tuple(found[1].split("/")), int(found[2] or 1))

    def __str__(self) -> str:
        return "/".join(self.path) + f".{self.round}" * (self.round != 1)

    @property
    def is_inner(self) -> bool:
        return len(self.path) > 1

    def inside(self, outer_call_id: str) -> "CallRef":
        """The same call, as the outer run names it."""
        return CallRef((outer_call_id, *self.path), self.round)

    def inner(self) -> "CallRef":
        """The same call, as the inner run names it."""
        return CallRef(self.path[1:], self.round)


def short_id(entry_id: str) -> str:
    """Return the id by which people know a call, from the one that it has in the ledger."""
    nonce, _, number = entry_id.rpartition("-")
    return f"{nonce[:8]}-{number}"
