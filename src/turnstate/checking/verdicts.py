"""What a check finds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from turnstate.journal.task_records import TaskMoved
from turnstate.machine.spec import FileTest, Place

NOTHING_LOOSER = "It lets nothing through that the old policy stopped."
About = Literal["promise", "against", "task", "dead_end", "tool", "rule"]


@dataclass(frozen=True)
class Verdict:
    about: About
    says: str
    """The claim."""
    place: Place
    verdict: Literal["proved", "refuted", "unknown", "warning"]
    why: str = ""
    test: FileTest | None = None
    """The steps that refute it. The real rules have borne them out."""
    moves: Sequence[TaskMoved] = ()

    @property
    def was_asked(self) -> bool:
        return self.about in ("promise", "against")
