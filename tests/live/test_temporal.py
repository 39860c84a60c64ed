"""A real Temporal dev server, a real PostgreSQL, and workers in processes of their own."""

import asyncio
import io
import os
import signal
import subprocess
import sys
import tarfile
import threading
import uuid
from collections import Counter
from types import SimpleNamespace

import psycopg
import pytest
from temporalio.client import Client, WorkflowFailureError

from devtools.local_temporal import local_temporal
from tests.live import earlier_release, temporal_clerk
from tests.support.chatting import Desk
from tests.support.command_line import COMMAND
from tests.support.doc_pages import run_page
from tests.support.paths import ROOT
from tests.support.refunds import Refunds
from tests.support.stores import query
from tests.support.till import Till
from turnstate import (
    Agent,
    Applied,
    Blocked,
    Deferred,
    Limits,
    NotApplied,
    RunBusy,
    StoreError,
    UsageError,
    tool,
)
from turnstate.journal.records import Decided, MessageReceived
from turnstate.temporal import TemporalAgent, worker
from turnstate.temporal import client as temporal_client
from turnstate.temporal import workflow as temporal_workflow
from turnstate.temporal.worker import tell_of_ending
from turnstate.testing import call, say, stall

pytestmark = pytest.mark.live


@pytest.fixture(scope="module")
def address():
    with local_temporal() as address:
        yield address


class Site:
    def __init__(self, address, client, model, store):
        self.address, self.client, self.model, self.store = address, client, model, store
        self.queue, self.workers = uuid.uuid4().hex, []
        self.agent = temporal_clerk.make(model.base_url, store)
        model.play(self.script)
        with psycopg.connect(store) as connection:
            connection.execute("CREATE TABLE ledger (run_id TEXT)")

    @staticmethod
    def script(request):
        cents = int(request.history[0]["content"].split()[-1])
        return say("private answer") if request.results else call("pay", cents=cents)

    def remote(self, **settings):
        return TemporalAgent(self.agent, self.client, task_queue=self.queue, **settings)

    def start_worker(self, **variables):
        command = [COMMAND, "worker", "--agent", f"{temporal_clerk.__file__}:agent"]
        command += ["--address", self.address, "--task-queue", self.queue, "--max-runs", "20"]
        variables |= {"CLERK_URL": self.model.base_url, "CLERK_STORE": self.store}
        self.workers.append(subprocess.Popen(command, env=os.environ | variables))
        return self.workers[-1]

    def ledger(self):
        with psycopg.connect(self.store) as connection:
            return Counter(row[0] for row in connection.execute("SELECT run_id FROM ledger"))


@pytest.fixture
async def site(address, postgres_server, ollama):
    site = Site(address, await Client.connect(address), ollama, postgres_server.new_database())
    yield site
    for process in site.workers:
        process.kill()
        process.wait()


def within(seconds, work):
    return asyncio.wait_for(work, seconds)


async def test_200_runs_and_a_worker_that_is_killed_inside_a_write(site):
    doomed, remote = site.start_worker(MAY_DIE="1"), site.remote()
    site.start_worker()
    ids = [await remote.start(f"Pay {66 if n >= 100 else 5}") for n in range(200)]
    outcomes = await within(240, asyncio.gather(*map(remote.outcome, ids)))
    assert doomed.wait(1) == -signal.SIGKILL
    states, ledger = Counter(outcome.state.value for outcome in outcomes), site.ledger()
    assert states.keys() == {"completed", "unknown_effect"}
    assert set(ledger.values()) == {1}
    assert all(ledger[outcome.run_id] for outcome in outcomes if outcome.ok)
    for outcome in (outcome for outcome in outcomes if not outcome.ok):
        verdict = Applied("seen") if ledger[outcome.run_id] else NotApplied()
        assert (
            await within(60, remote.resume(outcome.run_id, settle={outcome.waiting[0].id: verdict}))
        ).ok
    assert site.ledger() == Counter(ids)
    statuses = await within(120, asyncio.gather(*(remote.handle(x).result() for x in ids)))
    assert {status.state for status in statuses} == {"completed"}


async def test_an_approval_holds_no_worker_and_the_history_no_conversation(site):
    first, remote = site.start_worker(), site.remote()
    for _ in range(2):
        run_id = await remote.start("private prompt 500", run_id=site.queue)
    ids = [(await within(60, remote.outcome(run_id))).waiting[0].id]
    while (status := await remote.status(run_id)).is_working:
        await asyncio.sleep(0.05)
    assert (status.state, status.waiting) == ("awaiting_approval", ids)
    assert not (await remote.handle(run_id).describe()).raw_description.pending_activities
    first.terminate()
    assert await asyncio.to_thread(first.wait, 60) == 0
    site.start_worker()
    with pytest.raises(UsageError, match="no call 'x'"):
        await within(60, remote.resume(run_id, approve=["x"]))
    for _ in range(2):
        assert (await within(60, remote.resume(run_id, approve=ids))).output == "private answer"
    with pytest.raises(UsageError, match="cannot be denied"):
        await remote.resume(run_id, deny=ids)
    history = await history_of(remote, run_id)
    assert (b"awaiting_approval" in history, b"private" in history) == (True, False)
    assert site.ledger() == {run_id: 1}


async def test_timing_out_denying_cancelling_and_moving_on(site):
    site.start_worker()
    remote = site.remote()
    late = await site.remote(approval_seconds=1).start("Pay 500")
    denied, cancelled, in_the_ui, passed = [await remote.start("Pay 500") for _ in range(4)]
    waiting = await within(
        60, asyncio.gather(*map(remote.outcome, [denied, cancelled, in_the_ui, passed]))
    )
    outcome = await remote.resume(denied, deny={waiting[0].waiting[0].id: "Too much."})
    assert outcome.calls[0].error.endswith("Too much.")
    assert (await remote.cancel(cancelled)).state == "cancelled"
    await remote.handle(in_the_ui).cancel()
    with pytest.raises(WorkflowFailureError):
        await within(60, remote.handle(in_the_ui).result())
    assert (await remote.outcome(in_the_ui)).state == "cancelled"
    await remote.start("Never mind.", after=passed)
    assert (await within(60, remote.handle(passed).result())).state == "cancelled"
    await within(60, remote.handle(late).result())
    assert (await remote.outcome(late)).calls[0].error.endswith("Nobody answered in time.")
    assert site.ledger() == {}


async def test_a_worker_that_stops_hands_its_runs_over_and_a_live_run_can_be_cancelled(site):
    site.model.play([stall(say("Hm"))])
    remote, settings = site.remote(), {"task_queue": site.queue, "shutdown_seconds": 0}

    async def requests(count):
        while len(site.model.requests) < count:
            await asyncio.sleep(0.05)

    async with worker(site.client, site.agent, **settings):
        run_id = await remote.start("Go.")
        await within(60, requests(1))
    assert (await site.agent.runs.get(run_id)).state == "generating"
    async with worker(site.client, site.agent, **settings):
        await within(60, requests(2))
        outcome = await within(60, remote.cancel(run_id))
    assert (outcome.state, [turn.transport for turn in outcome.turns]) == (
        "cancelled",
        ["lost", "abandoned"],
    )


async def test_a_write_that_outlives_its_worker_is_not_started_again(site):
    starts, may_end = [], threading.Event()

    def make():
        @tool(reconcile=lambda: NotApplied())
        def pay(cents: int):
            starts.append(cents)
            return may_end.wait(120)

        return site.model.agent(tools=[pay], store=site.store, limits=Limits(lease_seconds=4))

    remote = TemporalAgent(make(), site.client, task_queue=site.queue)
    settings = {"task_queue": site.queue, "shutdown_seconds": 0}
    async with worker(site.client, make(), **settings):
        run_id = await remote.start("Pay 5")
        while not starts:
            await asyncio.sleep(0.05)
    async with worker(site.client, make(), **settings):
        assert (await within(60, remote.outcome(run_id))).state == "unknown_effect"
        may_end.set()
        assert (await within(60, remote.handle(run_id).result())).state == "completed"
    assert starts == [5]


async def history_of(remote, run_id):
    events = (await remote.handle(run_id).fetch_history()).events
    return b"".join(event.SerializeToString() for event in events)


async def test_reasons_and_results_go_through_the_inbox(site):
    desk = Desk(site.model, site.store)
    remote = TemporalAgent(desk.agent, site.client, task_queue=site.queue)
    async with worker(site.client, desk.agent, task_queue=site.queue):
        waiting, doubt = [await remote.outcome(await remote.start(x)) for x in ("pay", "break")]
        denied = await remote.resume(waiting.run_id, deny={waiting.waiting[0].id: "private why"})
        settled = await remote.resume(
            doubt.run_id, settle={doubt.waiting[0].id: Applied("private")}
        )
    assert ("private why" in denied.calls[0].error, settled.calls[0].result) == (True, "private")
    for outcome in (denied, settled):
        assert b"private" not in await history_of(remote, outcome.run_id)
    assert query(site.store, "SELECT 1 FROM turnstate_inbox") == []


async def test_the_ledger_holds_and_a_doubt_is_settled(site, chat, task_file):
    till = Till(chat, site.store, task_file)
    till.trouble, agent = "errs", till.agent("machine")
    remote = TemporalAgent(agent, site.client, task_queue=site.queue)

    async def refund():
        return await remote.outcome(await remote.start('refund "A"', conversation="c"))

    async with worker(site.client, agent, task_queue=site.queue):
        erred, till.trouble = await refund(), None
        stopped = await refund()
        settled = await remote.resume(stopped.run_id, settle={erred.doubts[0].id: NotApplied()})
        later = [await refund(), await refund()]
    assert [x.calls[0].state for x in (stopped, *later)] == ["forbidden", "succeeded", "forbidden"]
    assert settled.doubts == []


async def test_a_conversation_keeps_its_order_on_few_slots(site):
    desk = Desk(site.model, site.store, instructions=str)
    remote = TemporalAgent(desk.agent, site.client, task_queue=site.queue)
    texts = [f"m{number}" for number in range(8)]
    ids = [await remote.start(text, conversation="c", labels={"user": "ann"}) for text in texts]
    with pytest.raises(RunBusy):
        await remote.start("x", conversation="c", if_busy="reject")

    async def deps_for(run_id):
        return run_id

    async with worker(
        site.client, desk.agent, task_queue=site.queue, deps_for=deps_for, max_runs=2
    ):
        statuses = await within(120, asyncio.gather(*(remote.handle(x).result() for x in ids)))
    assert {status.state for status in statuses} == {"completed"}
    assert await desk.said() == [line for text in texts for line in (text, f"Re: {text}")]
    assert [request.history[0]["content"] for request in site.model.requests] == ids


async def test_waiting_steering_and_replacing_beside_an_approval(site):
    desk = Desk(site.model, site.store)
    remote = TemporalAgent(desk.agent, site.client, task_queue=site.queue)
    paying, behind = [await remote.start(text, conversation="c") for text in ("pay", "behind")]
    async with worker(site.client, desk.agent, task_queue=site.queue):
        waiting = await within(60, remote.outcome(paying))
        while (await desk.agent.runs.find("awaiting_approval"))[0].has_owner:
            await asyncio.sleep(0.05)
        with pytest.raises(RunBusy):
            await remote.start("Any news?", conversation="c")
        news = await remote.start("news", conversation="c", if_busy="steer", run_id=site.queue)
        assert (await within(60, remote.outcome(news))).run_id == paying
        assert (await remote.resume(paying, approve=[waiting.waiting[0].id])).reply == "Re: news"
        await remote.start("news", conversation="c", if_busy="steer", run_id=news)
        await within(60, asyncio.gather(*(remote.handle(x).result() for x in (news, behind))))
        again = await remote.start("pay again", conversation="c")
        await within(60, remote.outcome(again))
        await remote.outcome(await remote.start("no", conversation="c", if_busy="replace"))
        assert (await within(60, remote.handle(again).result())).state == "cancelled"
    assert await desk.said() == [
        *("pay", "news", "Re: news", "behind", "Re: behind", "pay again", "no", "Re: no")
    ]
    assert desk.paid == ["pay"]


async def ended(remote, *run_ids):
    statuses = await within(60, asyncio.gather(*(remote.handle(x).result() for x in run_ids)))
    return [status.state for status in statuses]


@pytest.mark.parametrize("way", ["conversation", "after"])
@pytest.mark.parametrize("answer", ["yes", "no"])
async def test_a_typed_answer_ends_the_asking_runs_workflow(site, way, answer):
    shop = Refunds(site.model, site.store)
    remote = TemporalAgent(shop.agent, site.client, task_queue=site.queue)
    async with worker(site.client, shop.agent, task_queue=site.queue):
        asking = await remote.start("refund A", conversation="c" if way == "conversation" else None)
        assert (await within(60, remote.outcome(asking))).state == "awaiting_confirmation"
        place = {"conversation": "c"} if way == "conversation" else {"after": asking}
        for _ in range(2):
            sent = await within(60, remote.start(answer, run_id=site.queue, **place))
            done = await within(60, remote.outcome(sent))
            assert (done.state, done.run_id == asking) == ("completed", answer == "yes")
        first = "completed" if answer == "yes" else "cancelled"
        assert await ended(remote, asking, sent) == [first, "completed"]
    assert answer in [x.text for x in done.transcript]
    assert len(shop.paid) == (answer == "yes")
    assert b"Refund 500" not in await history_of(remote, asking)


@pytest.mark.parametrize("answer", ["yes", "no"])
async def test_the_asking_runs_workflow_learns_of_an_answer_whose_worker_was_lost(
    site, monkeypatch, answer
):
    async def lost(client, run_id):
        raise OSError

    monkeypatch.setattr(sys.modules[tell_of_ending.__module__], "tell_of_ending", lost)
    shop = Refunds(site.model, site.store)
    remote = TemporalAgent(shop.agent, site.client, task_queue=site.queue)
    async with worker(site.client, shop.agent, task_queue=site.queue):
        await within(60, remote.outcome(asking := await remote.start("refund A", conversation="c")))
        sent = await remote.start(answer, conversation="c")
        first = "completed" if answer == "yes" else "cancelled"
        assert await ended(remote, asking, sent) == [first, "completed"]
    assert len(shop.paid) == (answer == "yes")


async def test_a_worker_that_stops_inside_a_confirmed_call(site):
    shop = Refunds(site.model, site.store, limits=Limits(lease_seconds=2))
    remote = TemporalAgent(shop.agent, site.client, task_queue=site.queue)
    settings = {"task_queue": site.queue, "shutdown_seconds": 0}
    shop.may_pay.clear()
    async with worker(site.client, shop.agent, **settings):
        await within(60, remote.outcome(asking := await remote.start("refund A", conversation="c")))
        sent = await remote.start("yes", conversation="c")
        await within(60, shop.is_paying.wait())
    async with worker(site.client, shop.agent, **settings):
        doubt = await within(60, remote.outcome(sent))
        assert (doubt.run_id, doubt.state) == (asking, "unknown_effect")
        await within(60, remote.resume(asking, settle={doubt.waiting[0].id: Applied("seen")}))
        assert (await ended(remote, asking, sent))[0] == "completed"
    assert shop.paid == []


async def test_a_blocked_no_declines_and_a_stale_yes_is_refused(site):
    class Polite:
        def on_prompt(self, text):
            if "fool" in text:
                raise Blocked("That is rude.")

    shop = Refunds(site.model, site.store, hooks=[Polite()])
    remote = TemporalAgent(shop.agent, site.client, task_queue=site.queue)
    async with worker(site.client, shop.agent, task_queue=site.queue):
        await within(60, remote.outcome(asking := await remote.start("refund A", conversation="c")))
        stale = MessageReceived("late", 0, ["yes"], answers="an earlier question")
        with pytest.raises(UsageError, match="no longer waits for an answer"):
            await within(60, remote._decide(asking, Decided([], stale)))
        sent = await remote.start("No, you fool.", conversation="c")
        assert await ended(remote, asking, sent) == ["cancelled", "blocked"]
    assert shop.paid == []


async def test_buttons_roles_and_their_deadlines(site, tmp_path):
    (path := tmp_path / "shop.yaml").write_text(
        "name: shop\nrules:\n"
        "  a: {writes: true, require: args.order_id != 'A', else: approval, role: boss}\n"
        "  b: {writes: true, require: args.order_id != 'B', else: approval, role: boss, within: 1s}"
    )
    shop = Refunds(site.model, site.store, task=path)
    remote = TemporalAgent(shop.agent, site.client, task_queue=site.queue)
    hasty = TemporalAgent(shop.agent, site.client, task_queue=site.queue, approval_seconds=1)
    async with worker(site.client, shop.agent, task_queue=site.queue):
        unanswered = await hasty.start("refund C")
        await within(60, remote.outcome(late := await remote.start("refund B", conversation="c")))
        waits = await within(60, remote.outcome(await remote.start("yes", conversation="c")))
        assert (waits.run_id, waits.waiting[0].needs) == (late, ["boss"])
        run = await within(60, remote.outcome(await remote.start("refund A")))
        with pytest.raises(UsageError, match="It needs role='user'"):
            await remote.resume(run.run_id, approve=[run.waiting[0].id])
        deciders = [("ann", "user"), ("sam", "boss")]
        for by, role in deciders:
            run = await remote.resume(run.run_id, approve=[run.waiting[0].id], by=by, role=role)
        assert [(x.by, x.role) for x in run.calls[0].decisions] == deciders
        assert await ended(remote, unanswered, late, run.run_id) == ["completed"] * 3
    assert (await remote.outcome(late)).calls[0].decisions[-1].verdict == "expired"
    assert (await remote.outcome(unanswered)).calls[0].error.endswith("Nobody answered in time.")
    assert shop.paid == ["Refund 500 cents for A."]


async def test_two_stores_do_not_share_a_workflow(site, postgres_server, monkeypatch):
    other = site.agent.with_store(postgres_server.new_database())
    theirs, run_id = TemporalAgent(other, site.client, task_queue="theirs"), uuid.uuid4().hex
    await site.remote().start("Pay 500", run_id=run_id)
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="No worker"):
        patch.setattr(temporal_client, "_ANSWER_SECONDS", 0.2)
        await theirs.start("Pay 500", run_id=run_id)
    async with worker(site.client, site.agent, task_queue=site.queue):
        with pytest.raises(UsageError, match="a run of another store"):
            await theirs.start("Pay 500", run_id=run_id)
        assert await other.runs.find() == []
        await other.run("Pay 500", run_id=run_id)
        with pytest.raises(UsageError, match="a run of another store"):
            await theirs.cancel(run_id)
    assert not (await site.remote().handle(run_id).describe()).close_time


async def test_the_memory_store_is_refused(site):
    with pytest.raises(UsageError, match="all workers share"):
        TemporalAgent(Agent("chat:m"), site.client)


def test_the_example_in_the_docs(address, postgres_server, models, monkeypatch):
    monkeypatch.setenv("TEMPORAL_ADDRESS", address)
    monkeypatch.setenv("DATABASE_URL", postgres_server.new_database())
    assert run_page(ROOT / "docs" / "temporal.md", models)["outcome"].ok


async def test_outside_results_edits_messages_and_deadlines(site):
    @tool(effect="read", approval=lambda seconds: seconds > 100)
    def job(seconds: int):
        raise Deferred(seconds)

    def script(request):
        asked = call(job, seconds=int(request.history[0]["content"]))
        return say(f"{request.results[0]} {len(request.history)}") if request.results else asked

    site.model.play(script)
    mask = SimpleNamespace(after_call=lambda call, result: result.replace("private", "masked"))
    agent = site.model.agent(tools=[job], store=site.store, hooks=[mask])
    remote = TemporalAgent(agent, site.client, task_queue=site.queue)
    async with worker(site.client, agent, task_queue=site.queue):
        patient, hasty = await remote.start("500"), await remote.start("1")
        (asked,) = (await within(60, remote.outcome(patient))).waiting
        waiting = await within(60, remote.resume(patient, edit={asked.id: {"seconds": 900}}))
        assert waiting.state == "awaiting_result"
        await remote.send(patient, "Hurry.")
        for _ in range(2):
            outcome = await within(60, remote.resume(patient, results={asked.id: "private"}))
        assert outcome.output.endswith("masked 4")
        assert (await within(60, remote.handle(hasty).result())).state == "completed"
        assert "did not arrive in time" in (await remote.outcome(hasty)).output
    assert "private" not in str(query(site.store, "SELECT records FROM turnstate_records"))


async def at_rest(remote, run_id):
    while (status := await remote.status(run_id)).is_working or status.state == "ready":
        await asyncio.sleep(0.05)
    return status


async def test_an_erased_runs_id_is_free_at_once(site):
    remote = site.remote()
    async with worker(site.client, site.agent, task_queue=site.queue):
        await at_rest(remote, await remote.start("Pay 500", conversation="c", run_id=site.queue))
        await site.agent.conversations.delete("c", force=True)
        await remote.start("Pay 5", conversation="c", run_id=site.queue)
        assert (await within(60, remote.handle(site.queue).result())).state == "completed"


@pytest.mark.parametrize("id_is_used_again", [False, True])
async def test_an_erased_runs_workflow_ends_by_itself(site, monkeypatch, id_is_used_again):
    monkeypatch.setattr(temporal_workflow, "_FIRST_LOOK", 0.5)
    remote = site.remote()
    async with worker(site.client, site.agent, task_queue=site.queue):
        await at_rest(remote, run_id := await remote.start("Pay 500", conversation="c"))
    await site.agent.conversations.delete("c", force=True)
    if id_is_used_again:
        await site.agent.run("Pay 500", run_id=run_id)
    async with worker(site.client, site.agent, task_queue=site.queue):
        assert (await within(60, remote.handle(run_id).result())).state == "erased"


async def test_a_run_that_is_erased_before_its_first_step(site):
    run_id = await site.remote().start("Pay 5", conversation="c")
    await site.agent.conversations.delete("c", force=True)
    async with worker(site.client, site.agent, task_queue=site.queue):
        assert (await within(60, site.remote().handle(run_id).result())).state == "erased"


def failing_instructions(times):
    tries = iter(range(times))

    def instructions(deps):
        if next(tries, None) is not None:
            raise RuntimeError("private password")
        return "Be brief."

    return instructions


@pytest.mark.parametrize(("failures", "state"), [(3, "completed"), (4, "failed")])
async def test_instructions_are_tried_as_often_as_a_turn(site, failures, state):
    site.model.play([say("Done.")])
    agent = site.agent.with_(instructions=failing_instructions(failures))
    remote = TemporalAgent(agent, site.client, task_queue=site.queue)
    async with worker(site.client, agent, task_queue=site.queue):
        run_id = await remote.start("Pay 5", conversation="c")
        behind = await remote.start("Pay 5", conversation="c")
        await within(60, remote.handle(behind).result())
        assert (await within(60, remote.handle(run_id).result())).state == state
    outcome = await remote.outcome(run_id)
    assert ("instructions function failed with RuntimeError" in outcome.explanation) != outcome.ok
    assert "password" not in f"{outcome.journal}{await history_of(remote, run_id)}"


@pytest.mark.parametrize(("way", "state"), [("as_tool", "completed"), ("as_handoff", "failed")])
async def test_another_agents_instructions_keep_failing(site, way, state):
    other = site.agent.with_(name="other", tools=[], instructions=failing_instructions(100))
    arguments = {"prompt": "Go."} if way == "as_tool" else {}
    site.model.play([call("other", **arguments), say("It failed.")])
    agent = site.agent.with_(tools=[getattr(other, way)("other")])
    remote = TemporalAgent(agent, site.client, task_queue=site.queue)
    async with worker(site.client, agent, task_queue=site.queue):
        assert (await within(60, remote.handle(await remote.start("Go.")).result())).state == state


@pytest.mark.parametrize("kind", [RuntimeError, SystemExit, StoreError, UsageError, RunBusy])
async def test_no_exceptions_text_reaches_temporal(site, kind):
    async def deps_for(run_id):
        if not is_mended:
            raise kind("private text") from ValueError("private cause")

    async def last_failure():
        while True:
            for pending in (await handle.describe()).raw_description.pending_activities:
                if pending.HasField("last_failure"):
                    return str(pending.last_failure)
            await asyncio.sleep(0.05)

    is_mended, remote = False, site.remote()
    async with worker(site.client, site.agent, task_queue=site.queue, deps_for=deps_for):
        handle = remote.handle(run_id := await remote.start("Pay 5"))
        failure, is_mended = await within(60, last_failure()), True
        assert (await within(60, handle.result())).state == "completed"
    assert {RunBusy: "busy", SystemExit: "RuntimeError"}.get(kind, kind.__name__) in failure
    assert "private" not in f"{failure}{await history_of(remote, run_id)}"


async def test_the_reason_for_refusing_a_decision_goes_through_the_inbox(site):
    remote = site.remote()
    async with worker(site.client, site.agent, task_queue=site.queue):
        (asked,) = (await at_rest(remote, run_id := await remote.start("Pay 500"))).waiting
        with pytest.raises(UsageError, match=r"cannot be edited.*private"):
            await remote.resume(run_id, edit={asked: {"cents": 5, "private": 1}})
        assert (await remote.resume(run_id, approve=[asked])).ok
    assert b"private" not in await history_of(remote, run_id)
    assert query(site.store, "SELECT 1 FROM turnstate_inbox") == []


@pytest.mark.parametrize("release", ["4d7be0e", "47a3bba"])
async def test_workflows_that_a_release_left_open_go_on(site, tmp_path, release):
    source = subprocess.run(["git", "archive", release], cwd=ROOT, capture_output=True)
    if source.returncode:
        pytest.skip(f"This clone lacks the commit {release}.")
    with tarfile.open(fileobj=io.BytesIO(source.stdout)) as archive:
        archive.extractall(tmp_path, filter="data")
    site.model.play(earlier_release.script)
    place = [site.address, site.queue, site.model.base_url, site.store]
    subprocess.run(
        [sys.executable, earlier_release.__file__, *place],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "src")},
        check=True,
    )
    agent = earlier_release.make(site.model.base_url, site.store)
    remote = TemporalAgent(agent, site.client, task_queue=site.queue)
    async with worker(site.client, agent, task_queue=site.queue):
        for name in earlier_release.NAMES:
            outcome = await within(60, remote.outcome(run_id := f"{site.queue}-{name}"))
            while outcome.waiting and name != "expired_once":
                outcome = await within(60, remote.resume(run_id, approve=[outcome.waiting[0].id]))
            assert (await within(60, remote.handle(run_id).result())).state == "completed"


def test_a_worker_stops_where_the_event_loop_takes_no_signals(site):
    """As on Windows."""
    program = """
import asyncio
from turnstate.cli import app
asyncio.SelectorEventLoop.add_signal_handler = asyncio.AbstractEventLoop.add_signal_handler
app()
"""
    command = [sys.executable, "-c", program, "worker", "--address", site.address]
    command += ["--agent", f"{temporal_clerk.__file__}:agent", "--task-queue", site.queue]
    variables = os.environ | {"CLERK_URL": site.model.base_url, "CLERK_STORE": site.store}
    site.workers.append(process := subprocess.Popen(command, env=variables, stderr=subprocess.PIPE))
    with process.stderr:
        assert b"Working on" in process.stderr.readline()
        process.terminate()
        assert process.wait(60) == 0


async def test_a_worker_tells_of_each_wait_and_ending(site):
    @tool(effect="write", approval=True)
    def pay(cents: int) -> str:
        return "paid"

    told = asyncio.Queue()

    async def note(outcome):
        told.put_nowait(outcome)

    agent = site.agent.with_(name="clerk", tools=[pay], done_when=[])
    remote = TemporalAgent(agent, site.client, task_queue=site.queue)
    async with worker(site.client, agent, task_queue=site.queue, on_change=note):
        run_id = await remote.start("Pay 5")
        waiting = await within(60, told.get())
        await remote.resume(run_id, approve=[call.id for call in waiting.waiting])
        assert [waiting.state, (await within(60, told.get())).state] == [
            "awaiting_approval",
            "completed",
        ]
    assert told.empty()
