"""The OpenTelemetry instruments, and the gauges of the waits that are open now."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from turnstate.observe.conventions import Attributes, present

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider, Observation

# The GenAI conventions advise the first two.
_TOKEN_BUCKETS = [4**power for power in range(14)]
_OPERATION_BUCKETS = [0.01 * 2**power for power in range(14)]
_WAIT_BUCKETS = [1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 86400, 3 * 86400, 7 * 86400]


class Instruments:
    def __init__(self, provider: "MeterProvider") -> None:
        meter = provider.get_meter("turnstate")
        self.tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "Number of input and output tokens used.",
            explicit_bucket_boundaries_advisory=_TOKEN_BUCKETS,
        )
        self.durations = meter.create_histogram(
            "gen_ai.client.operation.duration",
            "s",
            "GenAI operation duration.",
            explicit_bucket_boundaries_advisory=_OPERATION_BUCKETS,
        )
        self.endings = meter.create_counter("turnstate.runs.ended", "{run}", "Runs that ended.")
        self.broken_rules = meter.create_counter(
            "turnstate.rules.broken", "{rule}", "Times that a rule stopped a call, result or text."
        )
        self.wait_durations = meter.create_histogram(
            "turnstate.wait.duration",
            "s",
            "How long runs waited before they went on or ended.",
            explicit_bucket_boundaries_advisory=_WAIT_BUCKETS,
        )
        count = partial(_observations, lambda waits: waits.count)
        meter.create_observable_gauge(
            "turnstate.waits.open", [count], "{run}", "Runs that wait now."
        )
        age = partial(_observations, lambda waits: max(0.0, time.time() - waits.since))
        meter.create_observable_gauge(
            "turnstate.waits.oldest_age", [age], "s", "Age of the oldest open wait."
        )


_instruments_of = lru_cache(maxsize=1)(Instruments)


def instruments() -> Instruments | None:
    """Return the instruments, or None if the application records no metrics."""
    # An application cannot record metrics without importing the API.
    if "opentelemetry.metrics" not in sys.modules:
        return None
    from opentelemetry import metrics

    provider = metrics.get_meter_provider()
    # The API's stand-in for a provider that has not been set has no public name.
    if type(provider).__name__ in ("_ProxyMeterProvider", "NoOpMeterProvider"):
        return None
    return _instruments_of(provider)


@dataclass(frozen=True, slots=True)
class OpenWaits:
    """The runs of one agent that wait in one state, for one role."""

    state: str
    role: str | None
    """Who can decide now. None if the wait names no role."""
    count: int
    since: float
    """When the oldest of them began to wait, as a Unix time."""


class _WaitSource:
    def __init__(self, agent: str | None, read: Callable[[], Iterable[OpenWaits]]) -> None:
        self._agent, self._read = agent, read
        self._seen: set[tuple[str, str | None]] = set()

    def figures(self) -> Iterator[tuple[Attributes, OpenWaits | None]]:
        """Yield the waits of each kind that there has been. A backend would keep a last value."""
        now = {(waits.state, waits.role): waits for waits in self._read()}
        self._seen = self._seen | now.keys()
        for state, role in self._seen:
            attributes = {
                "gen_ai.agent.name": self._agent,
                "turnstate.state": state,
                "turnstate.role": role,
            }
            yield present(attributes), now.get((state, role))


_wait_sources: list[_WaitSource] = []


@contextmanager
def observing_waits(agent: str | None, read: Callable[[], Iterable[OpenWaits]]) -> Iterator[None]:
    """Report an agent's open waits as gauges, for as long as the block lasts.

    `read` is called from the exporter's thread. It returns the latest figures, and does no I/O.
    They are worth fetching only while `instruments()` returns something.
    """
    instruments()  # The gauges must exist even if this process never drives a run.
    _wait_sources.append(source := _WaitSource(agent, read))
    try:
        yield
    finally:
        _wait_sources.remove(source)


def _observations(value_of: Callable[[OpenWaits], float], _: object) -> "Iterator[Observation]":
    from opentelemetry.metrics import Observation

    for source in _wait_sources.copy():
        for attributes, waits in source.figures():
            yield Observation(value_of(waits) if waits else 0, attributes)
