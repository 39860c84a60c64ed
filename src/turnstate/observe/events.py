"""The events of `Agent.stream`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from turnstate.journal.records import Transition
from turnstate.journal.task_records import TaskMoved
from turnstate.protocols.values import JSON
from turnstate.run.call import Call


@dataclass(frozen=True, slots=True, kw_only=True)
class _OfAnAttempt:
    run_id: str = field(default="", compare=False)
    attempt: int = field(default=0, compare=False)


@dataclass(frozen=True, slots=True)
class Preview(_OfAnAttempt):
    """More text of the response under way. It is not an answer until the run is `completed`."""

    text: str
    _parse: Callable[[], JSON] | None = field(default=None, compare=False, repr=False)

    @property
    def partial(self) -> JSON:
        """With `output=`: the output so far, as JSON data that nothing has checked. Else None."""
        return self._parse() if self._parse else None


@dataclass(frozen=True, slots=True)
class PreviewRetracted(_OfAnAttempt):
    """Take `text` back: the response that it came from was lost, cut or turned down."""

    text: str


@dataclass(frozen=True, slots=True)
class Reasoning(_OfAnAttempt):
    """More of what the model thinks before it answers, as far as its server shows that."""

    text: str


@dataclass(frozen=True, slots=True)
class CallPreview(_OfAnAttempt):
    """More of a call's arguments, for display only. It is no call until its response has ended."""

    index: int
    """Which call of the response it is, counting from 0."""
    name: str
    text: str


@dataclass(frozen=True, slots=True)
class _OfACall(_OfAnAttempt):
    call: Call

    @property
    def call_id(self) -> str:
        return self.call.id


@dataclass(frozen=True, slots=True)
class CallStarted(_OfACall):
    """A tool was started, for `call`. It comes again for each new try."""


@dataclass(frozen=True, slots=True)
class CallWaiting(_OfACall):
    """The run has stopped for `call`, which is as in `Outcome.waiting`."""


@dataclass(frozen=True, slots=True)
class CallFinished(_OfACall):
    """`call` has reached a final state, with or without having started."""


@dataclass(frozen=True, slots=True)
class CallProgress(_OfAnAttempt):
    """What a tool has told `ctx.progress`."""

    call_id: str
    message: str
    share: float | None


@dataclass(frozen=True, slots=True)
class InnerEvent(_OfAnAttempt):
    """An event of the agent behind a call. It is wrapped, since its text is not the outer run's."""

    call_id: str
    event: "Progress"


Progress = (
    Preview
    | PreviewRetracted
    | Reasoning
    | CallPreview
    | Transition
    | TaskMoved
    | CallStarted
    | CallProgress
    | CallWaiting
    | CallFinished
    | InnerEvent
)
