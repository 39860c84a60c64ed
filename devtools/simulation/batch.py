"""Play many seeds, and add up what they exercised."""

import gc
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from devtools.machine_rows import row_name, shipped_rows
from devtools.simulation.schedule import play
from devtools.simulation.seams import replaced
from turnstate.machine.firing import Machine
from turnstate.machine.spec import Row


@dataclass
class Batch:
    schedules: int = 0
    cpu_seconds: float = 0.0
    failures: list[str] = field(default_factory=list)
    exercised: Counter[str] = field(default_factory=Counter)
    rows: set[str] = field(default_factory=set)

    def add(self, other: "Batch") -> None:
        self.schedules += other.schedules
        self.cpu_seconds += other.cpu_seconds
        self.failures += other.failures
        self.exercised += other.exercised
        self.rows |= other.rows

    def summary(self) -> str:
        rows = shipped_rows()
        by_file = Counter(map(_file_of, rows))
        taken = Counter(map(_file_of, rows & self.rows))
        return "\n".join(
            [
                *(f"{times:>10,}  {what}" for what, times in sorted(self.exercised.items())),
                *(f"Rows of {x}: {taken[x]} of {by_file[x]}" for x in sorted(by_file)),
                f"Rows taken: {taken.total()} of {len(rows)} ({taken.total() / len(rows):.0%})",
                f"Schedules: {self.schedules:,}, of which {len(self.failures):,} failed, at "
                f"{self.schedules / self.cpu_seconds:.0f} a second of CPU time",
            ]
        )


def _file_of(row: str) -> str:
    return row.partition(":")[0].rpartition("/")[2]


def play_all(seeds: range) -> Batch:
    batch, began, fire = Batch(len(seeds)), time.process_time(), Machine.fire
    rows: dict[int, Row] = {}

    def noting(*arguments: Any) -> Row:
        row = fire(*arguments)
        rows[id(row)] = row
        return row

    with replaced(Machine, "fire", noting):
        for played in map(play, seeds):
            batch.exercised.update(played.exercised)
            if played.complaints:
                batch.failures.append(played.verdict)
    batch.rows = set(map(row_name, rows.values()))
    batch.cpu_seconds = time.process_time() - began
    return batch


def warm_up() -> None:
    """Keep the libraries' own objects from the garbage collector, a quarter of the time."""
    play_all(range(20))
    gc.freeze()
    gc.set_threshold(100_000)
