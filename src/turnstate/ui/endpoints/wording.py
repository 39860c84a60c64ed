"""What a page is told. Explanations and errors can hold internals, so these stand in for them."""

BROKEN = "The server could not go on."
_RUNS = {
    "awaiting_approval": "This is waiting for an approval.",
    "awaiting_result": "This is waiting for a result.",
    "unknown_effect": "It is not known whether an action took effect. Someone has to check.",
    "rejected": "No answer passed the checks.",
    "blocked": "The message or its answer was blocked.",
    "refused": "The model declined to answer.",
    "incomplete": "The answer was cut off.",
    "unknown_disconnect": "The connection to the model was lost.",
    "exhausted": "A limit was reached before there was an answer.",
    "cancelled": "This was cancelled.",
}
_CALLS = {
    "denied": "The call was denied.",
    "forbidden": "The call is not allowed.",
    "blocked": "The call is not allowed.",
    "failed": "The call failed.",
    "errored": "The call failed, possibly after some effect.",
    "repeated": "This was done before, and was not done again.",
    "handed_over": "The call was left to the model's server.",
}


def of_run(state: str) -> str:
    return _RUNS.get(state, "The assistant could not finish.")


def of_call(state: str) -> str:
    return _CALLS.get(state, "The call was not run.")
