"""The filters above a listing: what they ask for, and why nothing fits them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import get_args

from turnstate.errors import UsageError
from turnstate.outcome.states import State
from turnstate.store.summaries import Due, RunSummary

DUE: tuple[Due, ...] = get_args(Due)
"""No states of a machine, but they are shown and filtered as such."""
STATES = sorted([*map(str, State), *DUE])
_LABEL_FORM = "A label is written as NAME=VALUE."
_MOST_NAMES = 50


@dataclass(frozen=True)
class Filters:
    """Each is as it was typed, and empty if it was not."""

    state: str
    agent: str
    label: str
    conversation: str
    needs: str

    @classmethod
    def of(cls, query: Mapping[str, str]) -> "Filters":
        return cls(*(query.get(field.name, "").strip() for field in fields(cls)))

    @property
    def due(self) -> list[Due]:
        return [word for word in DUE if word == self.state]

    @property
    def states(self) -> list[str]:
        return [self.state] if self.state and not self.due else []

    @property
    def labels(self) -> dict[str, str]:
        name, value = self._label_parts
        if self.label and not (name and value):
            raise UsageError(_LABEL_FORM)
        return {name: value} if self.label else {}

    @property
    def _label_parts(self) -> tuple[str, str]:
        name, _, value = self.label.partition("=")
        return name.strip(), value.strip()

    def fit(self, run: RunSummary) -> bool:
        return (
            self.state in ("", run.state, run.due)
            and self.agent in ("", run.agent)
            and self.needs in ("", *run.needs)
            and self.labels.items() <= run.labels.items()
        )

    def slips(self, runs: Sequence[RunSummary], which: str) -> Iterator[str]:
        """Name each word that none of the runs has, with those that they do have."""
        states = {*STATES, *(run.state for run in runs)}
        if self.state and self.state not in states:
            yield f"There is no state {self.state!r}. {_known(self.state, states, 'states')}"
        agents = {run.agent for run in runs if run.agent}
        if self.agent and self.agent not in agents:
            known = _known(self.agent, agents, "agents")
            yield f"No {which} run is of the agent {self.agent!r}. {known}"
        roles = {role for run in runs for role in run.needs}
        if self.needs and self.needs not in roles:
            yield f"Nothing waits for the role {self.needs!r}. {_known(self.needs, roles, 'roles')}"
        name, value = self._label_parts
        names = {name for run in runs for name in run.labels}
        if self.label and not (name and value):
            yield f"{_LABEL_FORM} {_known('', names, 'labels')}"
        elif self.label and name not in names:
            yield f"No {which} run has the label {name!r}. {_known(name, names, 'labels')}"


def shown_state(run: RunSummary) -> str:
    return "interrupted" if run.is_interrupted else run.state


def _known(word: str, names: Collection[str], plural: str) -> str:
    listed = sorted(names)[:_MOST_NAMES] + (["…"] if len(names) > _MOST_NAMES else [])
    containing = [name for name in listed if word and word.lower() in name.lower()]
    guesses = containing or get_close_matches(word.lower(), names, n=1)
    sentences = [f"Did you mean {' or '.join(map(repr, guesses))}?"] if guesses else []
    return " ".join([*sentences, f"Known {plural}: {', '.join(listed) or 'none'}."])
