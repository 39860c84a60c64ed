"""What every store does. PostgreSQL takes part under `make test-live`."""

import asyncio
import threading
from dataclasses import replace

import pytest

from turnstate import RunBusy, UnknownRun, UsageError
from turnstate.journal.call_events import Returned
from turnstate.journal.records import Requirements, Started, Transition, TurnKept
from turnstate.run.folding import fold
from turnstate.store.base import Lease
from turnstate.store.summaries import Query


def started(run_id="r", at=1.0, prompt="Hi"):
    return Started(
        at,
        run_id,
        run_id,
        "chat",
        "m",
        "chat",
        [prompt],
        [{"content": prompt}],
        duty=Requirements(),
    )


def moved(dest, kind="working"):
    return Transition(2.0, "chat", "ready", "send", dest, kind)


async def begin(store, start=None, **options):
    start = start or started()
    lease = Lease(start.run_id, 10, **options)
    assert await store.create(lease, start, is_named=True)
    return lease


async def test_records_come_back_as_they_went_in(store):
    odd = ["\0", "é\u2028😀", "%s ? {now} '", 2**80, 1e-300, 0, False, {"": None}]
    start = started("a'%s?{now}é", prompt="x\0y")
    lease = await begin(store, start)
    batches = [[moved("generating"), TurnKept()], [Returned("c", x) for x in odd]]
    await store.append(lease, 1, batches[0])
    await store.append(lease, 3, batches[1])
    assert repr(await store.read(start.run_id)) == repr([start, *batches[0], *batches[1]])


async def test_a_reader_gets_what_its_own_run_has_gained(store):
    lease = await begin(store)
    known = fold(await store.read("r"))
    assert await store.read_after(known) == []
    await store.append(lease, 1, [moved("generating")])
    assert await store.read_after(known) == [moved("generating")]
    known = fold(await store.read("r"))

    await store.release(lease)
    await store.delete("r", force=True)
    await store.append(await begin(store, started(at=3.0)), 1, [moved("ready")] * 2)
    with pytest.raises(UnknownRun):
        await store.read_after(known)


async def test_an_id_is_taken_once(store):
    tries = (store.create(Lease("r", 10), started(at=n), is_named=True) for n in range(8))
    assert sum(map(bool, await asyncio.gather(*tries))) == 1


async def test_one_owner_at_a_time(store):
    await store.release(await begin(store))
    claims = (store.claim(Lease("r", 10)) for _ in range(8))
    results = await asyncio.gather(*claims, return_exceptions=True)
    assert sum(isinstance(result, RunBusy) for result in results) == 7
    assert [started()] in results


async def test_only_the_owner_appends_and_only_at_the_end(store):
    old = await begin(store)
    await store.release(old)
    await store.claim(new := Lease("r", 10))
    await store.release(old)
    await store.append(new, 1, [moved("generating")])
    for lease, sequence in [(old, 2), (new, 1), (new, 3)]:
        with pytest.raises(RunBusy):
            await store.append(lease, sequence, [TurnKept()])
    assert len(await store.read("r")) == 2


async def test_an_unknown_run(store):
    for attempt in (
        *(store.read("x"), store.claim(Lease("x", 10)), store.summary("x")),
        store.read_after(fold([started("x")])),
        *(store.ask_to_stop("x"), store.delete("x", force=True)),
    ):
        with pytest.raises(UnknownRun):
            await attempt


async def test_a_stop_reaches_the_owner_and_the_next_one(store):
    told = threading.Event()
    lease = await begin(store, on_stop=told.set)
    await store.ask_to_stop("r")
    assert told.is_set()
    await store.release(lease)
    await store.claim(later := Lease("r", 10))
    assert later.is_stop_asked


async def test_a_tool_at_work_shows_until_it_ends(store):
    first = await begin(store)
    await store.release(first, is_tool_at_work=True)
    for expected in (True, True, False):
        if not expected:
            await store.end_work(first)
        await store.claim(lease := Lease("r", 10))
        assert lease.finds_tool_at_work == expected
        await store.release(lease)


async def test_finding_runs(store):
    for at, (name, state) in enumerate([("a", "failed"), ("b", "completed"), ("c", "failed")]):
        lease = await begin(store, started(name, at))
        await store.append(lease, 1, [moved(state, "final"), replace(moved("x"), call_id="c")])

    async def ids(**query):
        return "".join(run.run_id for run in await store.find(Query(**query)))

    assert (await ids(), await ids(states=["failed"]), await ids(limit=1)) == ("cba", "ca", "c")
    assert (await ids(updated_before=1), await ids(updated_before=1e12)) == ("", "cba")
    run = await store.summary("b")
    assert (run.state, run.model, run.prompt, run.has_owner) == ("completed", "chat:m", "Hi", True)


async def test_deleting(store):
    lease = await begin(store)
    with pytest.raises(RunBusy):
        await store.delete("r", force=True)
    await store.release(lease)
    with pytest.raises(UsageError, match="only record"):
        await store.delete("r", force=False)
    await store.delete("r", force=True)
    await begin(store, started(prompt="Anew"))
    with pytest.raises(RunBusy):
        await store.append(lease, 1, [TurnKept()])
    assert await store.read("r") == [started(prompt="Anew")]
