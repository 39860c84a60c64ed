"""The bounds of a run."""

import copy
import math
from dataclasses import dataclass, fields, replace

from turnstate.errors import UsageError

_MAY_BE_NONE = {"output_tokens", "total_tokens", "context_tokens", "cost", "seconds"}
_MAY_BE_ZERO = {"tool_calls", "retries", "repairs", "backoff_seconds", "grace_seconds"}


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The bounds of a run. The defaults always end it. Time in a waiting state does not count."""

    turns: int = 25
    """Responses that enter the conversation. Retries are not turns."""
    tool_calls: int = 100
    """Calls in the whole run."""
    retries: int = 3
    """New attempts at one turn, and new tries at one call."""
    repairs: int = 2
    """Times that the model is told what its answer lacks."""
    repeats: int = 3
    """Rounds in a row whose calls and results have all been seen before."""
    handoffs: int = 5
    """Times that the conversation goes to another agent."""
    context_tokens: int | None = None
    """A conversation that is larger is compacted before the next request."""
    output_tokens: int | None = None
    """For each response. When set, it is never raised."""
    total_tokens: int | None = None
    """For the whole run, with its inner runs."""
    cost: float | None = None
    """US dollars at list prices. Like `total_tokens`, it is checked before each request."""
    seconds: float | None = 3600
    """For the whole run."""
    stall_seconds: float = 600
    """How long a response may send nothing but keep-alives."""
    backoff_seconds: float = 0.5
    """The first wait before a retry. It doubles each time, up to 16 times this."""
    grace_seconds: float = 5
    """How long a write in flight may go on after a cancellation."""
    lease_seconds: float = 10
    """How long after its owner's last sign of life a run can be taken over."""
    result_chars: int = 50_000
    """How much of a tool's result the model sees. The receipt keeps all of it."""
    result_bytes: int = 8 * 2**20
    """For a tool's structured result, as JSON. A larger one is not kept."""
    event_bytes: int = 64 * 2**20
    """For one event of a stream."""
    response_bytes: int = 256 * 2**20
    """For one response."""

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is None and name in _MAY_BE_NONE:
                continue
            may_be_fraction, may_be_zero = name.endswith(("seconds", "cost")), name in _MAY_BE_ZERO
            is_number = type(value) is int or (may_be_fraction and type(value) is float)
            if not (
                is_number and math.isfinite(value) and (value > 0 or (may_be_zero and not value))
            ):
                wanted = "a number" if may_be_fraction else "a whole number"
                bound = "zero or more" if may_be_zero else "above zero"
                raise UsageError(f"Limits.{name} must be {wanted}, {bound}; got {value!r}.")

    def within(self, total_tokens: int | None, cost: float | None) -> "Limits":
        """Narrow the limits to what is left of an outer run's budget, which may be nothing."""
        narrower = copy.copy(self)
        for name, left in (("total_tokens", total_tokens), ("cost", cost)):
            bounds = [bound for bound in (getattr(self, name), left) if bound is not None]
            object.__setattr__(narrower, name, min(bounds, default=None))
        return narrower

    def for_one_answer(self) -> "Limits":
        """Return the limits for a summary, which the run that asks for it pays and times."""
        unbounded = replace(self, total_tokens=None, cost=None, seconds=None, output_tokens=None)
        return replace(unbounded, turns=1, repairs=0)
