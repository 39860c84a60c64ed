"""A receipt needs a result that the tool could have given, from an owner who still has the run."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from pydantic import BaseModel, HttpUrl

from tests.support.faulty_store import entering
from tests.support.orders import DONE, fates
from tests.support.shop import PAY
from tests.support.stores import change
from turnstate import Applied, Deferred, Limits, RunBusy, ToolError, UsageError, tool
from turnstate.store.base import Lease
from turnstate.store.locate import open_store
from turnstate.store.sql import SqlStore
from turnstate.testing import call


class Refund(BaseModel):
    cents: int


async def test_an_error_that_is_returned_is_an_error(chat):
    chat.play([call("pay"), DONE])
    outcome = await chat.agent(tools=[tool(name="pay")(lambda: ToolError("No funds."))]).run("Go.")
    assert (fates(outcome), outcome.receipts) == (["failed"], [])
    assert "No funds." in chat.requests[1].results[0]


@pytest.mark.parametrize(
    ("ending", "answer"),
    [
        (Deferred, lambda call_id, result: {"results": {call_id: result}}),
        (ConnectionError, lambda call_id, result: {"settle": {call_id: Applied(result)}}),
    ],
)
@pytest.mark.parametrize("unfit", ["failed", {"error": "No funds."}, {"cents": "many"}])
async def test_a_result_must_fit_the_return_type(chat, store, ending, answer, unfit):
    def pay() -> Refund:
        raise ending()

    chat.play([call(pay), DONE])
    agent = chat.agent(tools=[pay], store=store)
    waiting = await agent.run("Go.", run_id="r")
    with pytest.raises(UsageError, match="return type"):
        await agent.resume("r", **answer(waiting.waiting[0].id, unfit))
    assert (await agent.runs.get("r")).state == waiting.state
    outcome = await agent.resume("r", **answer(waiting.waiting[0].id, Refund(cents=5)))
    assert [x.result for x in outcome.receipts] == [{"cents": 5}]


@pytest.mark.parametrize(
    ("kind", "fit"),
    [
        (datetime, datetime(2030, 1, 1, tzinfo=UTC)),
        (timedelta, timedelta(hours=1)),
        (Decimal, Decimal("1.50")),
        (HttpUrl, "https://shop.example/a"),
    ],
)
async def test_a_text_must_be_of_its_kind(chat, kind, fit):
    def book() -> kind:
        raise Deferred()

    chat.play([call(book), DONE])
    (waiting,) = (await (agent := chat.agent(tools=[book])).run("Go.", run_id="r")).waiting
    with pytest.raises(UsageError, match="return type"):
        await agent.resume("r", results={waiting.id: "soon"})
    assert (await agent.resume("r", results={waiting.id: fit})).ok


async def test_a_reconcilers_result_that_does_not_fit_is_missing(chat):
    @tool(reconcile=lambda: Applied("yes"))
    def pay() -> Refund:
        raise ConnectionError

    chat.play([call(pay), DONE])
    outcome = await chat.agent(tools=[pay]).run("Go.")
    assert [x.result for x in outcome.receipts] == [None]


@pytest.mark.parametrize(("rows", "is_kept"), [(10, True), (1000, False)])
async def test_a_structured_result_has_a_limit(chat, rows, is_kept):
    chat.play([call("export"), DONE])
    export = tool(name="export")(lambda: list(range(rows)))
    outcome = await chat.agent(tools=[export], limits=Limits(result_bytes=500)).run("Go.")
    assert (fates(outcome), outcome.receipts[0].result is not None) == (["succeeded"], is_kept)
    assert ("Limits.result_bytes" in chat.requests[1].results[0]) != is_kept


async def test_an_owner_that_has_lost_its_lease_begins_no_tool(chat, durable, shop, monkeypatch):
    class Overtaken(SqlStore):
        """Its process is paused for an hour, right after it has recorded the start."""

        async def append(self, lease, sequence, records, posting=None):
            await super().append(lease, sequence, records, posting)
            if entering("running")(records):
                change(durable, "UPDATE turnstate_runs SET epoch = epoch + 1")
                monkeypatch.setattr(Lease, "age", 3600)

    chat.play([PAY, DONE])
    store = Overtaken(open_store(durable)._make_database)
    with pytest.raises(RunBusy):
        await chat.agent(tools=shop.tools, store=store).run("Go.")
    assert shop.paid == []
