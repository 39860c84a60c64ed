"""The refund service, as three uvicorn workers on PostgreSQL that are restarted twenty times."""

from collections import Counter

import pytest

from devtools.deploys import LARGE, after_deploys, until
from turnstate import Conversations, Runs
from turnstate.journal.records import Recovered, Released

pytestmark = pytest.mark.live


def test_every_message_is_answered_once_and_every_wait_is_told(postgres_server, tmp_path):
    store = postgres_server.new_database()
    with after_deploys(store, tmp_path) as deploys:
        shop, runs = deploys.workers.shop, Runs(store)
        until(lambda: all(x.kind != "working" for x in runs.find_sync(limit=None)), "quiet")
        chats = {chat.id: Conversations(store).get_sync(chat.id) for chat in deploys.chats}
        outcomes = [run for chat in chats.values() for run in chat.runs]
        changes = {
            f"{run.run_id} {number}"
            for run in outcomes
            for number, step in enumerate(run.path, 1)
            if step.kind != "working"
        }
        until(lambda: {x["key"] for x in shop.query("SELECT key FROM mail")} == changes, "mail")

    payments = Counter(row["order_id"] for row in shop.query("SELECT order_id FROM payments"))
    for chat in deploys.chats:
        stored = chats[chat.id]
        said = [x.text for x in stored.messages if x.role == "user" and not x.is_internal]
        answers = [x.text for x in stored.messages if x.role == "assistant"].count("Refunded.")
        assert said == chat.accepted
        found = stored.state, answers, payments[chat.order]
        may_wait = [("awaiting_approval", 0, 0)] if chat.cents == LARGE else []
        assert found in [("completed", 1, 1), *may_wait]
    # The restarts have hit runs at work, in both ways.
    kinds = Counter(type(record) for run in outcomes for record in run.journal)
    assert 0 < kinds[Released] < kinds[Recovered]
    assert {chat.state for chat in chats.values()} == {"completed", "awaiting_approval"}
