"""How long to wait before another attempt. The machines decide whether there is one."""

import math
from collections.abc import Callable, Iterator

import tenacity

from turnstate.errors import USER_FAILURES, TurnstateError
from turnstate.support.logs import warn

WaitStrategy = Callable[[tenacity.RetryCallState], float]
"""One of tenacity's `wait_...` objects, or any function that it accepts as `wait=`."""

_LONGEST_WAIT_FACTOR = 16


def _doubling(first_wait: float) -> WaitStrategy:
    """Return the default strategy: a wait that doubles with each retry, and has jitter."""
    growing = tenacity.wait_exponential(first_wait, max=first_wait * _LONGEST_WAIT_FACTOR)
    return growing + tenacity.wait_random(0, first_wait / 2)


class Backoff:
    """The waits between the attempts at one thing. tenacity counts those, and times them."""

    def __init__(self, first_wait: float, strategy: WaitStrategy | None = None) -> None:
        self._fallback = _doubling(first_wait)
        self._strategy = strategy or self._fallback
        self._waits: list[float] = []
        self._attempts: Iterator[tenacity.AttemptManager]
        self._attempt: tenacity.AttemptManager
        self._begin()

    def seconds(self, retry: int, cause: str) -> float:
        """Return the wait before that retry. A resumed run may come in at any number."""
        if retry <= len(self._waits):
            self._begin()
        while len(self._waits) < retry:
            with self._attempt:
                raise TurnstateError(cause)
            self._attempt = next(self._attempts)
        return self._waits[-1] if retry else 0

    def _begin(self) -> None:
        self._waits.clear()
        # The wait is only noted. The run's own timer takes it, so that a stop can cut it short.
        self._attempts = iter(tenacity.Retrying(wait=self._wait, sleep=self._waits.append))
        self._attempt = next(self._attempts)

    def _wait(self, state: tenacity.RetryCallState) -> float:
        try:
            if not 0 <= (seconds := float(self._strategy(state))) < math.inf:
                raise ValueError("a wait must be a number of seconds, zero or more")
        except USER_FAILURES as error:
            warn("backoff_failed", error)
            return self._fallback(state)
        return seconds
