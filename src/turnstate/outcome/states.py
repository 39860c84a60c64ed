"""The states that a run can be in."""

from enum import StrEnum


class State(StrEnum):
    """A state of a run. Each member equals its name as a string, such as `"completed"`."""

    READY = "ready"
    QUEUED = "queued"
    GENERATING = "generating"
    BACKING_OFF = "backing_off"
    COMPACTING = "compacting"
    SUMMARISING = "summarising"
    MENDING = "mending"
    FALLING_BACK = "falling_back"
    HANDING_OFF = "handing_off"
    RETRIEVING = "retrieving"
    PENDING_TOOL = "pending_tool"
    PAUSED_SERVER_TURN = "paused_server_turn"
    ANSWERED = "answered"
    AWAITING_APPROVAL = "awaiting_approval"
    AWAITING_CONFIRMATION = "awaiting_confirmation"
    AWAITING_RESULT = "awaiting_result"
    UNKNOWN_EFFECT = "unknown_effect"
    COMPLETED = "completed"
    AWAITING_USER = "awaiting_user"
    REJECTED = "rejected"
    BLOCKED = "blocked"
    REFUSED = "refused"
    INCOMPLETE = "incomplete"
    UNKNOWN_DISCONNECT = "unknown_disconnect"
    UNRECOGNIZED = "unrecognized"
    FAILED = "failed"
    EXHAUSTED = "exhausted"
    CANCELLED = "cancelled"
    TAKEN_IN = "taken_in"
    WITHDRAWN = "withdrawn"

    @classmethod
    def named(cls, name: str) -> "State":
        """Also for a final state that a user's machine adds."""
        if name in cls._value2member_map_:
            return cls(name)
        state = str.__new__(cls, name)
        state._name_, state._value_ = name.upper(), name
        return state
