"""What a run has learnt about its server, and the part of it that a `Model` keeps."""

from dataclasses import dataclass, field, replace
from typing import Literal

Addition = Literal["strict", "format", "format_beside_tools", "usage", "cache_mark"]
"""Something that we put into a request of our own accord."""


@dataclass(frozen=True, slots=True)
class Tuning:
    """None stands for the default."""

    cap: int | None = None
    cap_field: str | None = None
    cap_ceiling: int | None = None
    window: int | None = None
    server_cap: int | None = None
    """The most that is worth asking of this server, whatever the prompt."""
    without: list[Addition] = field(default_factory=list)
    stale_reasoning: str | None = None
    """Formats 1 and 2 noted here which thinking was left out. A mend now does that."""


_NOTHING = Tuning()


@dataclass(eq=False)
class TuningCache:
    """One for each `Model`. It holds only what a request has then succeeded with."""

    _kept: Tuning = _NOTHING

    def added_to(self, tuning: Tuning) -> Tuning:
        if (kept := self._kept) is _NOTHING:
            return tuning
        return replace(
            tuning,
            cap_field=tuning.cap_field or kept.cap_field,
            server_cap=tuning.server_cap or kept.server_cap,
            without=sorted({*tuning.without, *kept.without}),
        )

    def keep(self, tuning: Tuning, since: Tuning) -> None:
        """Remember only what is new, since a run may bring along what another server taught it."""
        if tuning == since:
            return
        news = Tuning(
            cap_field=None if tuning.cap_field == since.cap_field else tuning.cap_field,
            server_cap=None if tuning.server_cap == since.server_cap else tuning.server_cap,
            without=[addition for addition in tuning.without if addition not in since.without],
        )
        self._kept = self.added_to(news)
