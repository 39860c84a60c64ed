"""A page's ids for its messages, and the ids of the runs that answer them.

A run's id is a prefix for the conversation and then the message's id. Each further run for the same
message, which a retry or an edit begins, has a number at its end: `PREFIX-m1~2`.
"""

import hashlib
import re
from functools import lru_cache
from typing import Any

from turnstate.journal.records import MessageReceived
from turnstate.outcome.outcome import Outcome, shared_run_of
from turnstate.run.retries import tries_of

MESSAGE_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_BEFORE_NUMBER = "~"


@lru_cache(maxsize=1024)
def run_prefix(conversation: str) -> str:
    """Return what goes before a message's id to make a run id that no other conversation has."""
    return f"ui-{hashlib.sha256(conversation.encode()).hexdigest()[:32]}-"


def is_from_a_page(outcome: Outcome[Any]) -> bool:
    return outcome.run_id.startswith(run_prefix(outcome.conversation_id))


def short_run_id(outcome: Outcome[Any]) -> str:
    return outcome.run_id.removeprefix(run_prefix(outcome.conversation_id))


def message_id(outcome: Outcome[Any]) -> str:
    """Return the page's own id for the message that the run answers."""
    if not is_from_a_page(outcome):
        return outcome.run_id
    return short_run_id(outcome).partition(_BEFORE_NUMBER)[0]


def heard_ids(outcome: Outcome[Any]) -> list[str]:
    """Return the page's ids for the messages that the run or an earlier try has taken in."""
    prefix = run_prefix(outcome.conversation_id)
    records = (record for run in tries_of(shared_run_of(outcome)) for record in run.journal)
    return [x.id.removeprefix(prefix) for x in records if isinstance(x, MessageReceived)]


def message_ids(outcome: Outcome[Any]) -> list[str]:
    return [message_id(outcome), *heard_ids(outcome)]


def next_run_id(outcome: Outcome[Any]) -> str:
    """Return the id for another run that answers the same message of a page."""
    first, _, number = outcome.run_id.partition(_BEFORE_NUMBER)
    return f"{first}{_BEFORE_NUMBER}{int(number or 1) + 1}"


def text_id(run: str, role: str, attempt: int) -> str:
    return f"{run}#{role}-{attempt}"
