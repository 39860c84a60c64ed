"""What `decide` asks the driver to do, once its records are stored."""

from dataclasses import dataclass

from turnstate.journal.ledger import Entry
from turnstate.journal.view_changes import SummaryAsked
from turnstate.protocols.reply import Reply
from turnstate.protocols.requests import Draft
from turnstate.protocols.server_state import Anchor
from turnstate.run.call import Call
from turnstate.run.plan import ParentPolicy


class Effect:
    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Generate(Effect):
    draft: Draft
    id_prefix: str
    anchor: Anchor | None
    """Set if the part of the history that the server holds is to be left out."""
    longest_wait: float
    """For a pause that the server has asked of another run."""


@dataclass(frozen=True, slots=True)
class Compact(Effect):
    pass


@dataclass(frozen=True, slots=True)
class Mend(Effect):
    pass


@dataclass(frozen=True, slots=True)
class Summarise(Effect):
    asked: SummaryAsked


@dataclass(frozen=True, slots=True)
class FillOnServer(Effect):
    """The object on the server is on record, so the request that fills it may go."""


@dataclass(frozen=True, slots=True)
class Retrieve(Effect):
    response_id: str
    id_prefix: str
    earlier_tries: int
    resume_from: Reply | None


@dataclass(frozen=True, slots=True)
class CancelRemoteJob(Effect):
    response_id: str


@dataclass(frozen=True, slots=True)
class BackOff(Effect):
    retry: int
    cause: str
    hint: float | None = None
    call_id: str | None = None


@dataclass(frozen=True, slots=True)
class RunTool(Effect):
    call: Call


@dataclass(frozen=True, slots=True)
class Delegate(Effect):
    call: Call
    total_tokens: int | None
    cost: float | None
    """These two are what the inner run may use in all. None is no limit."""
    is_stopping: bool
    parent_policy: ParentPolicy


@dataclass(frozen=True, slots=True)
class AwaitKey(Effect):
    call: Call
    holder: Entry


@dataclass(frozen=True, slots=True)
class AskHooks(Effect):
    call: Call
    is_early: bool = False


@dataclass(frozen=True, slots=True)
class AskForQuote(Effect):
    call: Call


@dataclass(frozen=True, slots=True)
class Reconcile(Effect):
    call: Call


@dataclass(frozen=True, slots=True)
class Interrupt(Effect):
    call: Call
    grace_seconds: float


@dataclass(frozen=True, slots=True)
class CheckAnswer(Effect):
    pass
