"""How long to wait before another attempt."""

import tenacity

_LONGEST_WAIT_FACTOR = 16


def backoff_seconds(retry: int, first_wait: float, hint: float | None = None) -> float:
    """The server's hint, or else a wait that doubles with each retry and has jitter."""
    if hint is not None:
        return hint
    if retry < 1:
        return 0
    state = tenacity.RetryCallState(tenacity.Retrying(), None, (), {})
    state.attempt_number = retry
    doubling = tenacity.wait_exponential(first_wait, max=first_wait * _LONGEST_WAIT_FACTOR)
    return (doubling + tenacity.wait_random(0, first_wait / 2))(state)
