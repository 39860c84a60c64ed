"""The exit status for each state. Scripts depend on these numbers."""

OTHER = 1
USAGE = 2
BUSY = 3
STORE = 4
ENDED = 5
UNDECIDED = 6
AUDIT_BLOCKED = 6
AUDIT_UNCHECKED = 7
BY_STATE = {
    "completed": 0,
    "awaiting_approval": 10,
    "unknown_effect": 11,
    "awaiting_user": 12,
    "awaiting_result": 13,
    "awaiting_confirmation": 14,
    "rejected": 20,
    "refused": 21,
    "incomplete": 22,
    "unknown_disconnect": 23,
    "unrecognized": 24,
    "failed": 25,
    "exhausted": 26,
    "blocked": 27,
    "cancelled": 130,
}
