"""What earlier releases stored opens whole, and goes on."""

import itertools
import json
import os
import signal
import sqlite3
from collections import ChainMap
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import psycopg
import pytest
from pydantic import BaseModel

from tests.support.chatting import Desk
from tests.support.paths import FIXTURES
from tests.support.shop import LOOK
from tests.support.stores import change, query
from tests.support.teller import PROCESSES, exit_code
from tests.support.till import BY_FACT, WAYS, Till, ask
from turnstate import (
    Applied,
    Context,
    Conversations,
    NotApplied,
    Outcome,
    Runs,
    StoreError,
    UsageError,
    tool,
)
from turnstate.journal import encoding, format_1
from turnstate.journal.call_events import CallRef, Decision, Denied
from turnstate.journal.records import Decided, DecisionsRefused, Posted
from turnstate.journal.tags import KINDS
from turnstate.run.folding import fold
from turnstate.store import schema
from turnstate.testing import call, say
from turnstate.tools.sameness import business_key

FORMAT_1, FORMAT_2 = FIXTURES / "format-1", FIXTURES / "format-2"


def restored(durable, folder):
    script = "".join(file.read_text(encoding="utf-8") for file in sorted(folder.glob("*.sql")))
    if not durable.startswith("postgresql:"):
        script = f"PRAGMA application_id = {int.from_bytes(b'trns')}; {script}"
    change(durable, script)
    return durable


@pytest.fixture
def released(durable):
    """A store as the first release wrote it."""
    return restored(durable, FORMAT_1)


@pytest.fixture
def old_till(durable, chat, task_file):
    """On a store of format 2, in each of whose conversations the order A has been refunded."""
    return Till(chat, restored(durable, FORMAT_2), task_file)


def holds(now, then):
    """Later releases may say more, but nothing less and nothing else."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def as_then(outcome):
    """Return the explanation without the advice that is newer than the fixtures."""
    return outcome.explanation.replace(', or for an MCP server with effects={NAME: "read"}', "")


def assert_opens_whole(store, folder):
    expected = ChainMap(*(json.loads(file.read_bytes()) for file in folder.glob("*.json")))
    runs = Runs(store)
    assert {run.run_id for run in runs.find_sync()} == expected.keys()
    for run_id, then in expected.items():
        outcome = runs.get_sync(run_id)
        now = outcome.to_dict() | {"history": outcome.history, "explanation": as_then(outcome)}
        assert holds(now, then), run_id


@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_2], ids=["format-1", "format-2"])
def test_a_store_opens_whole(durable, folder):
    assert_opens_whole(restored(durable, folder), folder)


@pytest.mark.parametrize("way", WAYS)
async def test_the_writes_of_format_2_are_in_the_ledger(old_till, way):
    agent = old_till.agent(way)
    for name in (
        "plain",
        "machine",
        "branch",
        "deleted-key",
        "hidden",
        "settled",
        "errored",
        "inner",
    ):
        outcome = await ask(agent, conversation=name)
        assert (len(outcome.calls), old_till.paid) == (1, []), name
    assert (await ask(agent, 'refund "B"', conversation="plain")).receipts


async def test_a_key_of_format_2_that_was_left_in_doubt_can_be_settled(old_till):
    stopped = await ask(agent := old_till.agent("key"), conversation="lost")
    assert stopped.calls[0].state == "contested"
    await agent.resume(stopped.run_id, settle={stopped.doubts[0].id: NotApplied()})
    assert (await ask(agent, conversation="lost")).calls[0].state == "succeeded"


async def test_a_call_that_waits_in_format_2_carries_on(old_till):
    agent = old_till.agent("machine", approval=True)
    waiting = await agent.runs.get("waiting-write")
    outcome = await agent.resume(waiting.run_id, approve=[waiting.waiting[0].id])
    assert (outcome.task_states, old_till.paid) == ({"shop": {"A": "refunded"}}, ["A"])


async def test_a_rule_knows_the_writes_of_format_1(released, chat, task_file):
    def pay(order: str):
        raise AssertionError

    task = task_file(BY_FACT.replace("refund,", "pay,").replace("[refund]", "[pay]"))
    chat.play([call(pay, order="A") + call(pay, order="B"), say("Done.")])
    outcome = await chat.agent(store=released, tools=[pay], task=task).run("Pay.", after="second")
    assert [made.state for made in outcome.calls] == ["forbidden", "forbidden"]


async def test_runs_of_format_1_carry_on(released, messages, shop):
    messages.play([say("Done.")])
    agent = messages.agent(store=released, tools=[tool(approval=True)(shop.pay), shop.balance])
    approval, doubt = [(await agent.runs.get(x)).waiting[0].id for x in ("approval", "doubt")]
    assert (await agent.resume("approval", approve=[approval])).ok
    assert (await agent.resume("doubt", settle={doubt: Applied()})).ok
    assert (await agent.resume("interrupted")).ok
    assert shop.paid == [1000]


async def test_the_business_keys_of_format_1_hold_in_new_branches(released, chat):
    paid = []
    chat.play([call("pay", order="A") + call("pay", order="B"), say("Done.")])

    @tool(once="order")
    def pay(order: str):
        paid.append(order)

    outcome = await chat.agent(store=released, tools=[pay]).run("Pay both.", after="second")
    assert ([made.state for made in outcome.calls], paid) == (["repeated", "contested"], [])


async def test_a_chain_of_format_1_is_a_conversation(released, chat):
    chat.play([say("Fine.")])
    agent = chat.agent(store=released)
    first, latest = [await agent.runs.get(name) for name in ("completed", "continued")]
    name, others = first.conversation_id, len(await agent.runs.find()) - 2
    assert name == latest.conversation_id in [x.id for x in await agent.conversations.find()]
    outcome = await agent.run("More.", conversation=name)
    assert latest.state == "refused" and outcome.history[:6] == latest.history[:6]
    assert len(outcome.history) == len(latest.history) + 2
    conversation = await agent.conversations.get(name)
    assert [run.run_id for run in conversation.runs] == ["completed", "continued", outcome.run_id]
    now, then = (
        [(x.role, x.text, x.is_internal) for x in messages if x.text]
        for messages in (conversation.messages, first.transcript)
    )
    assert now[: len(then)] == then
    await agent.runs.delete("continued")
    assert (await agent.runs.get(outcome.run_id)).history == outcome.history
    await agent.conversations.delete(name)
    assert len(await agent.runs.find()) == others
    assert not query(released, "SELECT 1 FROM turnstate_records WHERE records LIKE '%e26a2efe%'")


async def test_a_branch_of_format_1_is_not_in_the_line(released):
    copied = (
        "SELECT 'older', position, replace(records, '\"run_id\":\"continued', '\"run_id\":\"older')"
    )
    change(
        released,
        f"INSERT INTO turnstate_entries {copied} FROM turnstate_entries WHERE run_id = 'continued';"
        "INSERT INTO turnstate_runs (id, state, kind, model, prompt, started_at, updated_at, "
        "length, owned_until) SELECT 'older', state, kind, model, prompt, started_at - 0.001, "
        "updated_at, length, 0 FROM turnstate_runs WHERE id = 'continued'",
    )
    chain = await Conversations(released).get((await Runs(released).get("older")).conversation_id)
    assert [[run.run_id for run in part] for part in (chain.runs, chain.branches)] == [
        ["completed", "continued"],
        ["older"],
    ]


async def test_every_run_of_format_1_is_erased_with_some_conversation(released):
    conversations = Conversations(released)
    for summary in await conversations.find():
        assert (await conversations.get(summary.id)).messages[0].role == "user"
        await conversations.delete(summary.id, force=True)
    assert (
        query(released, "SELECT 1 FROM turnstate_records UNION SELECT 1 FROM turnstate_ledger")
        == []
    )


async def test_a_union_output_of_format_1_is_still_read(released, chat):
    class Approve(BaseModel):
        reason: str

    class Reject(BaseModel):
        why: str

    agent = chat.agent(store=released, output=Approve | Reject)
    assert (await agent.runs.get("union")).output == Reject(why="Fraud.")


async def test_an_inner_run_of_format_1_goes_with_its_outer_run(released):
    runs = Runs(released)
    inner = (await runs.get("held")).calls[0].inner_run_id
    assert not await runs.delete(inner, force=True)
    await runs.delete("held", force=True)
    assert inner not in [run.run_id for run in await runs.find()]


async def test_a_run_of_format_1_needs_the_deps_that_its_tools_declare(released, messages):
    @tool(approval=True)
    def pay(ctx: Context[list], cents: int):
        ctx.deps.append(cents)

    agent = messages.agent(store=released, tools=[pay])
    approve = [(await agent.runs.get("approval")).waiting[0].id]
    with pytest.raises(UsageError, match="deps="):
        await agent.resume("approval", approve=approve)


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("UPDATE turnstate_format SET version = 4", "format 4"),
        ("UPDATE turnstate_entries SET records = replace(records, 'TurnKept', 'New')", "upgrade"),
        ("""UPDATE turnstate_entries SET records = replace(records, '"cap"', '"x"')""", "upgrade"),
        ("DELETE FROM turnstate_entries WHERE position = 1", "gap"),
    ],
)
async def test_a_newer_or_damaged_journal_is_refused(released, messages, sql, cause):
    change(released, sql)
    before = Path(released).read_bytes() if cause == "format 4" and "://" not in released else None
    messages.play([LOOK])
    with pytest.raises(StoreError, match=cause):
        await messages.agent(store=released).resume("interrupted")
    assert not messages.requests
    assert before is None or Path(released).read_bytes() == before


def journals(folder):
    """Runs as that format wrote them, each with what its outcome said then."""
    lines = (FIXTURES / folder / "journals.jsonl").read_text(encoding="utf-8").splitlines()
    return list(map(json.loads, lines))


@pytest.mark.parametrize("folder", ["format-1", "format-2", "format-3"])
def test_stored_journals_still_say_what_they_said(folder):
    for stored in journals(folder):
        records = encoding.decode(json.dumps(stored["records"]), "r")
        outcome = Outcome(fold(records))
        # The first release did not tell a call that a person settled from one that succeeded.
        said = as_then(outcome).replace(
            "Had their effect, on a person's word", "Tools that succeeded"
        )
        now = outcome.to_dict() | {"history": outcome.history, "explanation": said}
        assert holds(now, stored["outcome"])
        assert encoding.decode(encoding.encode(records), "r") == records


def test_every_kind_of_record_has_a_fixture():
    texts = [
        json.dumps(stored["records"]) for stored in journals("format-2") + journals("format-3")
    ]
    kinds = {type(x) for text in texts for x in encoding.decode(text, "r")}
    assert kinds == {*KINDS.values()} - {Decided, DecisionsRefused, Posted}


def test_a_letter_is_read_as_it_was_written():
    text = (
        '{"tag":"decided","decisions":[{"ref":{"path":["c"]},'
        '"verdict":{"tag":"denied","call_id":"c","message":"No."}}]}'
    )
    letter = Decided([Decision(CallRef(("c",)), Denied("c", "No."))])
    assert (encoding.decode_letter(text), encoding.encode_letter(letter)) == (letter, text)


def test_every_trigger_of_a_call_in_format_1_has_a_fixture():
    rows = [row for stored in journals("format-1") for row in stored["records"]]
    noted = {fields["trigger"] for name, fields in rows if name == "CallNoted"}
    assert noted == format_1._CALL_EVENTS.keys()


def test_a_time_in_a_business_key_of_format_1_is_the_same_instant():
    opened = {"id": "c", "wire": {"id": "c", "name": "book", "text": "{}"}, "effect": "write"}
    text = json.dumps([["CallOpened", opened | {"key": '["2027-01-01T11:00:00+01:00"]'}]])
    assert encoding.decode(text, "r")[0].terms.key == '["2027-01-01T10:00:00Z"]'


def open_and_die_after(store, statements):
    migrate, left = schema.bring_up_to_date, itertools.count(statements - 1, -1)

    def dying(execute, *arguments):
        def counted(*statement):
            rows = execute(*statement)
            if not next(left):
                os.kill(os.getpid(), signal.SIGKILL)
            return rows

        migrate(counted, *arguments)

    schema.bring_up_to_date = dying
    Runs(store).find_sync()


def test_a_kill_at_any_point_of_the_migration_leaves_format_1(released):
    everything = ["turnstate_format", "turnstate_runs", "turnstate_entries"]

    def contents():
        return [sorted(query(released, f"SELECT * FROM {name}"), key=str) for name in everything]

    before = contents()
    for statements in itertools.count(1):
        process = PROCESSES.Process(target=open_and_die_after, args=(released, statements))
        process.start()
        if exit_code(process) == 0:
            break
        assert (process.exitcode, contents()) == (-signal.SIGKILL, before)
    assert statements > 50
    assert_opens_whole(released, FORMAT_1)


def test_several_processes_migrate_at_once(released):
    processes = [PROCESSES.Process(target=open_and_die_after, args=(released, 0)) for _ in range(4)]
    for process in processes:
        process.start()
    assert list(map(exit_code, processes)) == [0] * 4
    assert_opens_whole(released, FORMAT_1)


def test_the_release_before_can_no_longer_touch_a_journal(released):
    """It refuses another version when it connects, and uses this table for every read and write."""
    Runs(released).find_sync()
    assert query(released, "SELECT version FROM turnstate_format") == [(3,)]
    with pytest.raises((sqlite3.Error, psycopg.Error), match="turnstate_entries"):
        query(released, "SELECT 1 FROM turnstate_entries")


@dataclass
class Money:
    amount: Decimal
    rate: float


def test_a_business_key_is_written_as_format_1_wrote_it():
    key = [Money(Decimal("10.50"), 19.99), {"b", "a"}, 1.50, 2.0]
    assert business_key(key) == '[{"amount": "10.50", "rate": 19.99}, ["a", "b"], "1.5", 2]'


@pytest.mark.parametrize(
    ("is_before", "state"), [(True, "cancelled"), (False, "awaiting_approval")]
)
async def test_a_stop_of_the_release_before_counts_until_the_migration(
    released, messages, is_before, state
):
    agent = messages.agent(store=released)
    if not is_before:
        await agent.runs.find()
    change(released, "UPDATE turnstate_runs SET is_stop_asked = TRUE")
    assert (await agent.resume("approval")).state == state


@pytest.mark.parametrize("name", ["heard", "unheard"])
async def test_the_messages_in_format_2s_inboxes_are_each_there_once(durable, chat, name):
    desk = Desk(chat, restored(durable, FIXTURES / "format-2-inboxes"))
    agent, steering = desk.agent, {"run_id": f"{name}-steers", "if_busy": "steer"}
    assert (await agent.run("steers", conversation=name, **steering)).run_id == name
    assert await agent.send(name, "sent", message_id="1") == f"{name}+1"
    waiting = (await agent.runs.get(name)).waiting
    outcome = await agent.resume(name, approve=[call.id for call in waiting])
    assert [x.text for x in outcome.transcript if x.role == "user"] == ["pay", "steers", "sent"]
    assert (await agent.runs.get(f"{name}-steers")).run_id == name
    await agent.conversations.delete(name)
    assert not query(durable, f"SELECT 1 FROM turnstate_records WHERE run_id = '{name}-steers'")


def test_a_deadline_that_format_2_left_open_is_due(durable):
    (stored,) = [x for x in journals("format-2") if '{"deadline": ' in json.dumps(x["records"])]
    waiting = list(itertools.takewhile(lambda x: "expired" not in x, stored["records"]))
    text, length = json.dumps(waiting).replace("'", "''"), len(waiting)
    change(
        restored(durable, FORMAT_2),
        "INSERT INTO turnstate_runs (id, state, kind, model, prompt, started_at, updated_at, "
        "length, owned_until, conversation, place) VALUES "
        f"('late', 'awaiting_result', 'waiting', 'chat:m', '', 1, 1, {length}, 0, 'late', 1); "
        f"INSERT INTO turnstate_journal VALUES ('late', 0, '{text}');",
    )
    (summary,) = Runs(durable).find_sync("awaiting_result")
    assert summary.deadline == waiting[-3][2]["deadline"]
