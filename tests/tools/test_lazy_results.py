"""Work that a tool returns undone is finished inside its call, or gives no receipt."""

import asyncio
import itertools
import operator
import sqlite3
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from tests.support.shop import play
from turnstate import Applied, ToolError, receipt, tool
from turnstate.testing import call, say
from turnstate.tools import invocation

SCRIPT = [call("pay"), say("Paid.")]


@dataclass(frozen=True)
class Batch:
    sent: object


class Page(BaseModel):
    sent: Iterable[str]


class Loose(BaseModel, extra="allow"):
    pass


class Plain:
    def __init__(self, sent):
        self.sent = sent


async def later(work):
    return work()


async def each(work):
    yield work()


FORMS = {
    "coroutine": (lambda work: later(work), "ok"),
    "coroutine twice": (lambda work: later(lambda: later(work)), "ok"),
    "map": (lambda work: map(operator.call, [work]), ["ok"]),
    "async generator": (each, ["ok"]),
    "future": (lambda work: ThreadPoolExecutor(1).submit(work), "ok"),
    "coroutines in a list": (lambda work: [later(work)], ["ok"]),
    "generator of coroutines": (lambda work: (later(work) for _ in [1]), ["ok"]),
    "in a dict": (lambda work: {"sent": (work() for _ in [1])}, {"sent": ["ok"]}),
    "in a dataclass": (lambda work: Batch(later(work)), {"sent": "ok"}),
    "in a model": (lambda work: Page(sent=(work() for _ in [1])), {"sent": ["ok"]}),
}


def declared(make, is_async, **options):
    async def pay():
        return make()

    return tool(name="pay", **options)(pay if is_async else lambda: make())


each_kind = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


@each_kind
@pytest.mark.parametrize("form", FORMS)
async def test_the_work_is_done_once_and_is_the_result(chat, form, is_async):
    done, (make, result) = [], FORMS[form]
    pay = declared(lambda: make(lambda: done.append(1) or "ok"), is_async)
    outcome = await play(chat, SCRIPT, tools=[pay])
    assert (outcome.receipts[0].result, done) == (result, [1])


@each_kind
@pytest.mark.parametrize("form", FORMS)
async def test_work_that_fails_gives_no_receipt(chat, form, is_async):
    pay = declared(lambda: FORMS[form][0](lambda: 1 / 0), is_async)
    outcome = await play(chat, SCRIPT, tools=[pay], done_when=[receipt(pay)])
    assert (outcome.state, outcome.receipts) == ("unknown_effect", [])


@each_kind
async def test_an_endless_iterator_meets_the_timeout_and_stops(chat, is_async):
    counter = itertools.count()
    pay = declared(lambda: (time.sleep(0.001) for _ in counter), is_async, timeout=0.05)
    outcome = await play(chat, SCRIPT, tools=[pay])
    assert (outcome.state, outcome.receipts) == ("unknown_effect", [])
    await asyncio.sleep(0.2)
    before = next(counter)
    await asyncio.sleep(0.05)
    assert next(counter) == before + 1


@each_kind
async def test_an_endless_iterator_without_a_timeout(chat, is_async, monkeypatch):
    monkeypatch.setattr(invocation, "MAX_ITEMS", 100)
    outcome = await play(chat, SCRIPT, tools=[declared(itertools.count, is_async)])
    assert outcome.state == "unknown_effect"


@each_kind
@pytest.mark.parametrize(("form", "state"), [("coroutine", "failed"), ("map", "unknown")])
async def test_one_step_cannot_say_that_nothing_happened(chat, form, state, is_async):
    def decline():
        raise ToolError("No.")

    outcome = await play(chat, SCRIPT, tools=[declared(lambda: FORMS[form][0](decline), is_async)])
    assert outcome.calls[0].state == state


@each_kind
async def test_a_cursor_is_read_on_its_own_thread(chat, is_async):
    pay = declared(lambda: sqlite3.connect(":memory:").execute("SELECT 7"), is_async)
    assert (await play(chat, SCRIPT, tools=[pay])).receipts[0].result == [[7]]


async def test_a_check_or_a_reconciler_that_forgets_to_await(chat):
    async def check(answer):
        return later(lambda: False)

    assert (await play(chat, [say("Hi.")], done_when=[check])).state == "rejected"
    pay = declared(lambda: 1 / 0, False, reconcile=lambda: Applied(later(lambda: 1 / 0)))
    assert (await play(chat, SCRIPT, tools=[pay])).state == "unknown_effect"


async def test_a_condition_that_returns_a_generator(chat):
    pay = declared(lambda: [0], False)
    check = receipt(pay, where=lambda found: (x > 0 for x in found.result))
    assert (await play(chat, SCRIPT, tools=[pay], done_when=[check])).state == "rejected"


@pytest.mark.parametrize(
    "wrap", [Loose, SimpleNamespace, Plain, lambda sent: {"sent": sent}.items()]
)
async def test_a_coroutine_is_finished_whatever_holds_it(chat, wrap):
    ran = []

    def pay():
        return wrap(sent=later(lambda: ran.append(1)))

    outcome = await play(chat, SCRIPT, tools=[pay], done_when=[receipt(pay)])
    assert (outcome.ok, ran) == (True, [1])


@pytest.mark.parametrize(
    "check", [lambda _: (verdict for verdict in [False]), lambda _: [later(lambda: False)]]
)
async def test_a_check_that_returns_several_undone_verdicts_does_not_pass(chat, check):
    outcome = await play(chat, [say("Paid.")], done_when=[check])
    assert (outcome.state, type(outcome.exception)) == ("rejected", TypeError)
