"""The work to be done, and the tools. It imports no runner, so every environment can load it."""

import re
from typing import NamedTuple, Self

WORD = "word"


class Job(NamedTuple):
    turns: int = 1
    deltas: int = 4
    result_size: int = 20
    argument_size: int = 0
    pause_ms: int = 0
    """Between a response's content and its ending."""
    pace_ms: int = 0
    """Between one event and the next."""

    @property
    def prompt(self) -> str:
        return f"job:{','.join(map(str, self))}"

    @property
    def answer(self) -> str:
        return WORD * self.deltas

    @classmethod
    def in_request(cls, body: bytes) -> Self:
        found = re.search(rb"job:([\d,]+)", body)
        assert found
        return cls(*map(int, found[1].split(b",")))


class Workload(NamedTuple):
    title: str
    job: Job
    at_once: int
    in_a_row: int
    scale: float
    """From the seconds of one round to the title's unit."""


PACE_MS = 20
WORKLOADS = {
    "live": Workload("µs per paced delta", Job(deltas=250, pace_ms=PACE_MS), 100, 1, 1e6 / 25_000),
    "turn": Workload("ms per turn", Job(turns=20), 1, 5, 1000 / 100),
    "delta": Workload("µs per delta", Job(deltas=5000), 1, 2, 1e6 / 10_000),
    "long": Workload("s for 200 turns", Job(turns=200, result_size=2000), 1, 1, 1),
    "many": Workload("s for 200 runs at once", Job(turns=3), 200, 1, 1),
}

MESSAGE = Job(turns=2, deltas=75, result_size=1000)
MESSAGE_TEXT = f"{MESSAGE.prompt} ".ljust(100, "m")

looked_up: list[int] = []
paid: list[int] = []


def lookup(number: int, size: int, note: str) -> str:
    """Look something up."""
    looked_up.append(number)
    return "r" * size


def pay(cents: int) -> str:
    """Pay money out."""
    paid.append(cents)
    return "paid"
