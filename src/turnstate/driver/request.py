"""What a caller asks for when starting a run."""

from dataclasses import dataclass
from typing import Any

from turnstate.conversation.opening import Opening
from turnstate.outcome.outcome import Outcome

After = Outcome[Any] | str | None


@dataclass(frozen=True)
class RunRequest:
    """A caller's wish for a new run."""

    opening: Opening
    run_id: str | None = None
    after: After = None

    @property
    def after_id(self) -> str | None:
        return self.after.run_id if isinstance(self.after, Outcome) else self.after
