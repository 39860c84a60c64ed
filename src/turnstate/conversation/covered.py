"""The runs for which a summary stands from start to end, as far as the view still needs them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from turnstate.conversation.phrases import MOST_WRITES_NAMED
from turnstate.conversation.transcript import CallResults, Entry, Transcript
from turnstate.journal.view_changes import Residue
from turnstate.run.call import Call
from turnstate.run.state import Run


@dataclass(frozen=True)
class Covered:
    writes: int = 0
    """How many all of them have tried."""
    by_distance: dict[int, Run] = field(default_factory=dict)
    """The earliest first. The run right before the first one that is shown has the distance 1."""

    @staticmethod
    def before(first_shown: Run, residue: Residue | None) -> "Covered":
        if residue is None:
            return Covered().and_then(list(first_shown.lineage())[:0:-1])
        lineage = list(islice(first_shown.lineage(), max(residue.runs, default=0) + 1))
        return Covered(residue.writes, {distance: lineage[distance] for distance in residue.runs})

    @property
    def runs(self) -> list[Run]:
        return list(self.by_distance.values())

    @property
    def latest_writes(self) -> list[Call]:
        return [call for run in self.runs for call in _writes_of(run)]

    @property
    def residue(self) -> Residue:
        return Residue(self.writes, list(self.by_distance))

    def and_then(self, runs: Sequence[Run]) -> "Covered":
        """Cover the next runs too."""
        candidates = {distance + len(runs): run for distance, run in self.by_distance.items()}
        candidates |= {len(runs) - place: run for place, run in enumerate(runs)}
        needed, named = {}, 0
        for distance, run in reversed(candidates.items()):
            writes = len(_writes_of(run)) if named < MOST_WRITES_NAMED else 0
            if writes or _has_lasting_mend(run):
                needed[distance], named = run, named + writes
        count = self.writes + sum(len(_writes_of(run)) for run in runs)
        return Covered(count, dict(reversed(needed.items())))


def writes_among(entries: Iterable[Entry]) -> list[Call]:
    calls = (call for entry in entries if isinstance(entry, CallResults) for call in entry.calls)
    return [call for call in calls if call.effect != "read" and call.tries]


def _writes_of(run: Run) -> list[Call]:
    has_any = any(call.effect != "read" for call in run.calls.values())
    return writes_among(Transcript(run).entries()) if has_any else []


def _has_lasting_mend(run: Run) -> bool:
    """Whether a mend of the run's holds for entries that came after it."""
    return any(mend.entries is None for mend in run.mends_in_force)
