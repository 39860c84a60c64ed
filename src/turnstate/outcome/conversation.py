"""What a conversation comes to."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import takewhile
from typing import Any

from turnstate.conversation.transcript import messages_of, messages_up_to
from turnstate.journal.ledger import Ledger
from turnstate.outcome.outcome import Doubt, Outcome, doubts_in
from turnstate.outcome.states import State
from turnstate.protocols.history.messages import Message
from turnstate.protocols.reply import Usage
from turnstate.protocols.values import Object
from turnstate.run.answer.output import OutputType
from turnstate.run.folding import latest_at_work
from turnstate.run.state import Run
from turnstate.support.cached import cached_property


class Conversation:
    """A conversation as it stood when it was read."""

    def __init__(
        self,
        id: str,
        labels: Mapping[str, str],
        line: Sequence[Run],
        branches: Sequence[Run],
        ledger: Ledger,
        output_type: OutputType | None,
    ) -> None:
        # Copies, since the store's cache shares its runs with others.
        line, branches = ([replace(run, ledger=ledger) for run in x] for x in (line, branches))
        line, replaced = _without_replaced(line)
        branches = sorted([*branches, *replaced], key=lambda run: run.start.at)
        self._line, self._ledger = line, ledger
        self.id = id
        """As given in `conversation=`, or else as turnstate made it up."""
        self.labels = dict(labels)
        """The latest value of each label that a run of it was given."""
        self.runs: list[Outcome[Any]] = [Outcome(run, output_type) for run in line]
        """Its runs in order, without branches and inner runs."""
        self.branches: list[Outcome[Any]] = [Outcome(run, output_type) for run in branches]
        """The runs that `after=` began beside those or a page has replaced, the oldest first."""
        self.state: State = State.named(
            next((x for x in line if x.kind != "final"), line[-1]).state
        )
        """That of the first run that has not ended, or else of the latest."""

    def __repr__(self) -> str:
        return f"Conversation(id={self.id!r}, state={self.state.value!r})"

    @cached_property
    def messages(self) -> list[Message]:
        """The transcript, followed by the messages that still wait for their turn."""
        begun = [
            place for place, run in enumerate(self._line) if run.earlier or not run.awaits_turn
        ]
        waiting = self._line[begun[-1] + 1 :] if begun else self._line
        said = messages_up_to(self._line[begun[-1]]) if begun else []
        return said + [message for run in waiting for message in messages_of(run)]

    @cached_property
    def doubts(self) -> list[Doubt]:
        """Its calls that a person can settle, with `resume(settle=)` on any of its runs."""
        return doubts_in(self._ledger, latest_at_work(self._line[-1]))

    @property
    def usage(self) -> Usage:
        """The tokens of its runs, with their inner runs, and of its branches."""
        return sum((run.usage for run in [*self.runs, *self.branches]), Usage())

    def to_dict(self) -> Object:
        """Return plain JSON data, under the names of the attributes. A run is its id and state."""
        runs, branches = (
            [{"run_id": run.run_id, "state": run.state.value} for run in part]
            for part in (self.runs, self.branches)
        )
        return {
            "id": self.id,
            "state": self.state.value,
            "labels": self.labels,
            "messages": [message.to_dict() for message in self.messages],
            "doubts": [asdict(doubt) for doubt in self.doubts],
            "runs": runs,
            "branches": branches,
            "usage": asdict(usage := self.usage) | {"total_tokens": usage.total_tokens},
        }


def _without_replaced(line: Sequence[Run]) -> tuple[list[Run], list[Run]]:
    """Divide a line into the runs that stand, and those that a later run has replaced."""
    # A deleted run is in no line, and may still be in the history.
    latest = next((run for run in reversed(line) if run.earlier), line[-1])
    since = takewhile(lambda run: run.start.at >= line[0].start.at, latest.lineage())
    nonces = {nonce for run in [*line, *since] for nonce in run.inherited.replaces}
    standing = [run for run in line if run.start.nonce not in nonces]
    return standing, [run for run in line if run.start.nonce in nonces]
