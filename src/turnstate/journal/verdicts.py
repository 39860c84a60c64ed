"""What hooks have said."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Point = Literal["on_prompt", "before_call", "after_call", "on_answer"]


@dataclass(frozen=True, slots=True)
class HookVerdict:
    """What one hook made of a prompt, a call, a result or an answer."""

    hook: str
    """The name of its class."""
    point: Point
    """The method that was asked."""
    verdict: Literal["passed", "replaced", "blocked"]
    reason: str = ""
    """Why it blocked."""
    exception: BaseException | None = field(default=None, compare=False, repr=False)
    """What a hook that failed raised. It is there only in the process that asked."""


def block_in(verdicts: Sequence[HookVerdict]) -> HookVerdict | None:
    return next((x for x in verdicts if x.verdict == "blocked"), None)


def have_changed(verdicts: Sequence[HookVerdict]) -> bool:
    return any(x.verdict != "passed" for x in verdicts)
