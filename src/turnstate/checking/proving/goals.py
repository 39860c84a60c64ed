"""What a search looks for, and a proof rules out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from turnstate.checking.proving.conversation import Moment
from turnstate.checking.proving.terms import Term
from turnstate.checking.tools import KnownTool
from turnstate.checking.trial import Played, Trial

Condition = Callable[[Moment, Term], Term]
"""Takes a moment, and the code of the key whose copies of machines are followed."""


@dataclass(frozen=True)
class Goal:
    condition: Condition
    is_met: Callable[[Sequence[Trial], Sequence[Played]], bool]
    """The same question for the real rules. It takes each policy's trial, and its last step."""
    tool: KnownTool | None = None
    """That of the last call, if the goal is about one."""
    preferred: Condition | None = None


@dataclass(frozen=True)
class Question:
    """Whether any conversation reaches one of the goals."""

    goals: Sequence[Goal]
    is_calm: bool = False
    """Whether every call succeeds."""
    is_one_task: bool = False
    may_given_change: bool = False
    """From one call to the next. Only a proof can allow for that."""
    opening: Sequence[KnownTool] = ()
    """The calls with which the conversation begins."""
    after_opening: Condition | None = None
    follows_key: bool = False
    """Whether `after_opening` speaks of the key."""
