"""What `decide` asks the driver to do, once its records are stored."""

from dataclasses import dataclass

from turnstate.journal.ledger import Entry
from turnstate.journal.view_changes import SummaryAsked
from turnstate.protocols.reply import Reply
from turnstate.protocols.requests import Draft
from turnstate.protocols.server_state import Anchor
from turnstate.run.call import Call
from turnstate.run.plan import ParentPolicy


@dataclass(frozen=True, slots=True)
class Generate:
    draft: Draft
    id_prefix: str
    anchor: Anchor | None
    """Set if the part of the history that the server holds is to be left out."""
    longest_wait: float
    """For a pause that the server has asked of another run."""


@dataclass(frozen=True, slots=True)
class Compact:
    pass


@dataclass(frozen=True, slots=True)
class Mend:
    pass


@dataclass(frozen=True, slots=True)
class Summarise:
    asked: SummaryAsked


@dataclass(frozen=True, slots=True)
class FillOnServer:
    """The object on the server is on record, so the request that fills it may go."""


@dataclass(frozen=True, slots=True)
class Retrieve:
    response_id: str
    id_prefix: str
    earlier_tries: int
    resume_from: Reply | None


@dataclass(frozen=True, slots=True)
class CancelRemoteJob:
    response_id: str


@dataclass(frozen=True, slots=True)
class BackOff:
    retry: int
    cause: str
    hint: float | None = None
    call_id: str | None = None


@dataclass(frozen=True, slots=True)
class RunTool:
    call: Call


@dataclass(frozen=True, slots=True)
class Budget:
    """What an inner run may use in all. None is no limit."""

    total_tokens: int | None = None
    cost: float | None = None


@dataclass(frozen=True, slots=True)
class Delegate:
    call: Call
    budget: Budget
    is_stopping: bool
    parent_policy: ParentPolicy


@dataclass(frozen=True, slots=True)
class AwaitKey:
    call: Call
    holder: Entry


@dataclass(frozen=True, slots=True)
class AskHooks:
    call: Call
    is_early: bool = False


@dataclass(frozen=True, slots=True)
class AskForQuote:
    call: Call


@dataclass(frozen=True, slots=True)
class Reconcile:
    call: Call


@dataclass(frozen=True, slots=True)
class Interrupt:
    call: Call
    grace_seconds: float


@dataclass(frozen=True, slots=True)
class CheckAnswer:
    pass


Effect = (
    Generate
    | Compact
    | Mend
    | Summarise
    | AskHooks
    | AskForQuote
    | FillOnServer
    | Retrieve
    | CancelRemoteJob
    | BackOff
    | RunTool
    | Delegate
    | AwaitKey
    | Reconcile
    | Interrupt
    | CheckAnswer
)
