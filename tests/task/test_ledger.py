"""Whatever becomes of a run, a rule, a machine and a key all know the same writes."""

import asyncio
import random

import pytest

from tests.support.orders import fates
from tests.support.till import BY_FACT, BY_MACHINE, WAYS, Till, ask
from turnstate import Applied, MachineError, NotApplied, UsageError, audit
from turnstate.store.sql import SqlStore
from turnstate.testing import ScriptedModel, call, say

every_way = pytest.mark.parametrize("way", WAYS)
LOOK_FIRST = """
name: shop
facts:
  orders: {from: look, key: args.order}
rules:
  paid: {tools: [refund], require: "orders[args.order].status == 'paid'"}
"""
OPENED_BY_A_LOOK = """
name: shop
lasts: conversation
per: order
initial: unseen
tools: [look]
states:
  unseen: {accepting: true}
  open: {accepting: true, tools: [refund]}
  refunded: {accepting: true}
transitions:
  - {source: unseen, trigger: look, dest: open}
  - {source: open, trigger: refund, dest: refunded}
"""
ASKS = 'name: shop\nrules: {ask: {tools: [refund], require: "false", else: approval}}'


def forget(till):
    """Go on as another process would, which has only what was stored."""
    if isinstance(till.store, SqlStore):
        till.store = SqlStore(till.store._make_database)


async def assert_refunded_once(till, way, **options):
    """Both here and in another process, A is not refunded again, and another order is."""
    for other in ("B", "C"):
        till.trouble, agent = None, till.agent(way)
        assert fates(await ask(agent, **options))[0] in ("forbidden", "repeated", "contested")
        assert fates(await ask(agent, f'refund "{other}"', **options)) == ["succeeded"]
        forget(till)
    assert till.paid == ["A", "B", "C"]


@every_way
async def test_a_write_that_was_settled_without_a_result(till, way):
    till.trouble, agent = "lost", till.agent(way)
    lost = await ask(agent)
    settled = await agent.resume(lost.run_id, settle={lost.waiting[0].id: Applied()})
    assert [x.result for x in settled.receipts] == [None]
    await assert_refunded_once(till, way)


@every_way
async def test_a_write_whose_result_a_hook_has_failed_on(till, way):
    class Broken:
        def after_call(self, call, result):
            raise ValueError

    await ask(till.agent(way, hooks=[Broken()]))
    await assert_refunded_once(till, way)


@every_way
async def test_a_write_on_another_branch(till, way):
    first = await ask(agent := till.agent(way), "hello")
    await ask(agent)
    await assert_refunded_once(till, way, after=first)
    assert [x.arguments["order"] for x in till.receipts] == ["A", "B"]


@pytest.mark.parametrize("seed", range(4))
async def test_every_branch_reports_the_states_that_all_the_calls_add_up_to(till, seed):
    chance, expected = random.Random(seed), {}
    outcomes = [await ask(till.agent(text=OPENED_BY_A_LOOK), "hello")]
    for _ in range(25):
        order, deed = chance.choice("ABCDE"), chance.choice(["look", "refund", "refund", "hello"])
        is_refunded = deed == "refund" and expected.get(order, "unseen") == "open"
        till.trouble = chance.choice([None, None, "errs"]) if is_refunded else None
        if is_refunded:
            expected[order] = None if till.trouble else "refunded"
        elif deed == "look":
            expected.setdefault(order, "open")
        if chance.random() < 0.3:
            forget(till)
        agent = till.agent(text=OPENED_BY_A_LOOK)
        text = deed if deed == "hello" else f'{deed} "{order}"'
        outcomes.append(outcome := await ask(agent, text, after=chance.choice(outcomes)))
        assert outcome.task_states == {"shop": expected}
        assert (await agent.runs.get(outcome.run_id)).task_states == {"shop": expected}


@every_way
@pytest.mark.parametrize("trouble", [None, "lost"])
async def test_a_write_of_a_deleted_run(till, way, trouble):
    await ask(agent := till.agent(way), "hello")
    till.trouble = trouble
    await agent.runs.delete((await ask(agent)).run_id, force=True)
    await assert_refunded_once(till, way)


@every_way
async def test_a_write_that_reported_an_error(till, way):
    till.trouble = "errs"
    await ask(till.agent(way))
    await assert_refunded_once(till, way)


@every_way
async def test_a_write_from_before_the_policy(till, way):
    await ask(till.agent())
    await assert_refunded_once(till, way)


@every_way
async def test_a_write_by_an_earlier_inner_run(till, way):
    clerk = till.agent(way).with_(name="clerk")
    with ScriptedModel("chat", [call("clerk", prompt='refund "A"')] * 2 + [say("Done.")]) as model:
        await ask(model.agent(tools=[clerk.as_tool()], store=till.store), "Go.")
    await assert_refunded_once(till, way)


@every_way
async def test_a_call_that_was_waiting_when_the_policy_came(till, way):
    before = till.agent(approval=True)
    first = await ask(before, "hello")
    await ask(before, "hello")
    waiting = await ask(before, after=first)
    await ask(till.agent())
    await till.agent(way, approval=True).resume(waiting.run_id, approve=[waiting.waiting[0].id])
    await assert_refunded_once(till, way)


@every_way
async def test_two_branches_at_once(till, way):
    first = await ask(agent := till.agent(way), "hello")
    await ask(agent, "hello")
    forget(till)
    agents = [agent, till.agent(way)] * 3
    outcomes = await asyncio.gather(*(ask(each, after=first) for each in agents))
    assert [fates(x) for x in outcomes].count(["succeeded"]) == 1
    await assert_refunded_once(till, way)


@every_way
@pytest.mark.parametrize(("first", "second"), [("A-1", "a-1"), ("A-1", " A-1"), (7, "7")])
async def test_another_spelling(till, way, first, second):
    agent = till.agent(way)
    await ask(agent, f"refund {first!r}".replace("'", '"'))
    await ask(agent, f'refund "{second}"')
    assert till.paid == [first]
    assert str(first) in till.model.requests[-1].results[-1]


@every_way
async def test_what_had_no_effect_is_not_held_against_the_next_try(till, way):
    till.trouble, agent = "declines", till.agent(way)
    await ask(agent)
    till.trouble = None
    assert fates(await ask(agent)) == ["succeeded"]


@every_way
async def test_erasing_the_conversation_erases_its_ledger(till, way):
    await ask(agent := till.agent(way))
    await agent.conversations.delete("c")
    await ask(agent)
    assert till.paid == ["A", "A"]


@every_way
@pytest.mark.parametrize(("word", "times"), [(NotApplied(), 2), (Applied({"cents": 5}), 1)])
@pytest.mark.parametrize("is_deleted", [False, True])
async def test_a_person_settles_a_doubt_after_its_run_has_ended(till, way, word, times, is_deleted):
    first = await ask(agent := till.agent(way), "hello")
    till.trouble = "errs"
    erred = await ask(agent)
    if is_deleted:
        await agent.runs.delete(erred.run_id)
    (doubt,) = (await agent.conversations.get("c")).doubts
    assert (doubt.name, doubt.arguments, doubt.id) == ("refund", {"order": "A"}, erred.calls[0].id)
    for _ in range(2):
        assert not (await agent.resume(first.run_id, settle={doubt.id: word})).doubts
    with pytest.raises(UsageError, match="not applied"):
        await agent.resume(
            first.run_id, settle={doubt.id: Applied() if times == 2 else NotApplied()}
        )
    forget(till)
    till.trouble = None
    await ask(till.agent(way))
    assert till.paid == ["A"] * times


async def test_a_missing_result_can_be_supplied_later(till):
    budget = BY_FACT.replace("!(args.order in refunded)", "sum(refunded.map(x, refunded[x])) < 9")
    till.trouble, agent = "lost", till.agent(text=budget)
    lost = await ask(agent)
    await agent.resume(lost.run_id, settle={(call_id := lost.waiting[0].id): Applied()})
    till.trouble = None
    stopped = await ask(agent, 'refund "B"')
    assert (fates(stopped), [x.id for x in stopped.doubts]) == (["forbidden"], [call_id])
    with pytest.raises(UsageError, match="return type"):
        await agent.resume(stopped.run_id, settle={call_id: Applied("five")})
    await agent.resume(stopped.run_id, settle={call_id: Applied({"cents": 5})})
    assert [fates(await ask(agent, f'refund "{x}"')) for x in "BC"] == [
        ["succeeded"],
        ["forbidden"],
    ]


@every_way
async def test_doubt_leaves_reads_legal(till, way):
    till.trouble, agent = "errs", till.agent(way)
    await ask(agent)
    till.trouble = None
    assert fates(await ask(agent, 'look "A"')) == ["succeeded"]


async def test_a_failed_look_up_is_in_doubt_until_one_succeeds(till):
    agent, seen = till.agent(text=LOOK_FIRST), []
    for trouble in (None, "fails", None):
        till.trouble = trouble
        await ask(agent, 'look "A"')
        till.trouble = None
        seen += fates(await ask(agent))
    assert seen == ["succeeded", "forbidden", "succeeded"]


async def test_a_deleted_run_takes_the_results_of_its_reads_along(till):
    await ask(agent := till.agent(text=LOOK_FIRST), "hello")
    await agent.runs.delete((await ask(agent, 'look "A"')).run_id)
    assert fates(outcome := await ask(agent)) == ["forbidden"]
    assert "Private" not in str((await till.store.ledger(outcome.journal[0])).entries())


async def test_a_file_and_its_states_are_renamed(till):
    await ask(till.agent("machine"))
    renamed = BY_MACHINE.replace("name: shop", "name: store").replace("refunded", "paid_back")
    outcome = await ask(till.agent(text=renamed))
    assert (fates(outcome), outcome.task_states) == (["forbidden"], {"store": {"A": "paid_back"}})


async def test_a_new_machine_doubts_a_write_that_it_would_not_have_allowed(till):
    for _ in range(2):
        twice = await ask(till.agent())
    ship_after = BY_MACHINE.replace("refunded: {", "refunded: {tools: [look], ")
    outcome = await ask(agent := till.agent(text=ship_after.replace("tools: [look]\n", "")), "hi")
    assert [x.id for x in outcome.doubts] == [twice.calls[0].id]
    await agent.resume(outcome.run_id, settle={twice.calls[0].id: Applied()})
    outcome = await ask(agent, 'look "A"')
    assert (outcome.doubts, outcome.task_states) == ([], {"shop": {"A": "refunded"}})


async def test_a_waiting_call_can_be_denied_without_its_file(till):
    waiting = await ask(till.agent("machine", approval=True))
    outcome = await till.agent(approval=True).resume(waiting.run_id, deny=[waiting.waiting[0].id])
    assert (fates(outcome), outcome.waiting) == (["denied"], [])
    assert (await ask(till.agent(), "hello")).ok


async def test_an_audit_reads_the_same_ledger(chat, durable, task_file):
    till = Till(chat, durable, task_file)
    first = await ask(agent := till.agent(), "hello")
    await agent.runs.delete((await ask(agent)).run_id)
    await ask(agent, "hello")
    second = await ask(agent, after=first)
    found = await asyncio.to_thread(audit, task_file(BY_FACT), durable)
    assert [x.place for x in found.blocked] == [second.calls[0].id]


async def test_a_deleted_run_leaves_the_reads_that_its_write_rested_on(till):
    seen_first = BY_MACHINE.replace("initial: open", "initial: unseen").replace(
        "transitions:",
        "  unseen: {accepting: true}\ntransitions:\n"
        "  - {source: unseen, trigger: look, when: \"result.status == 'paid'\", dest: open}",
    )
    await ask(agent := till.agent(text=seen_first), "hello")
    for outcome in [await ask(agent, 'look "A"'), await ask(agent)][::-1]:
        await agent.runs.delete(outcome.run_id)
    forget(till)
    outcome = await ask(till.agent(text=seen_first), "hello")
    assert (outcome.task_states, outcome.doubts) == ({"shop": {"A": "refunded"}}, [])


async def test_a_row_is_there_although_its_value_is_missing(till):
    till.trouble, agent = "lost", till.agent("fact")
    lost = await ask(agent)
    await agent.resume(lost.run_id, settle={lost.waiting[0].id: Applied()})
    again = await ask(agent)
    assert (again.calls[0].broken_rules[0].says, again.doubts) == ("Not twice.", [])


async def test_a_person_lets_a_write_stand_that_a_fact_cannot_account_for(till):
    first = await ask(till.agent())
    agent = till.agent(text=BY_FACT.replace("key: args.order", "key: given.user + args.order"))
    given, call_id = {"given": {"user": "ann"}}, first.calls[0].id
    stopped = await ask(agent, 'refund "B"', **given)
    assert [(x.id, x.lacks) for x in stopped.doubts] == [(call_id, None)]
    assert (await agent.resume(stopped.run_id, settle={call_id: Applied({"cents": 5})})).doubts
    assert not (await agent.resume(stopped.run_id, settle={call_id: Applied()})).doubts
    assert fates(await ask(agent, 'refund "B"', **given)) == ["succeeded"]
    # The word was about that fact, and not about whatever comes later.
    later = BY_FACT.replace("refunded", "paid").replace("key: args.order", "key: given.shop")
    assert call_id in [x.id for x in (await ask(till.agent(text=later), 'refund "C"')).doubts]


async def test_a_second_settlement_with_another_result_is_refused(till):
    till.trouble, agent = "lost", till.agent("fact")
    lost = await ask(agent)
    for _ in range(2):
        await agent.resume(lost.run_id, settle={lost.waiting[0].id: Applied({"cents": 5})})
    with pytest.raises(UsageError, match="another result"):
        await agent.resume(lost.run_id, settle={lost.waiting[0].id: Applied({"cents": 50})})


@every_way
async def test_a_doubt_names_the_run_that_waits_on_another_branch(till, way):
    first = await ask(agent := till.agent(way), "hello")
    await ask(agent, "hello")
    till.trouble = "lost"
    await ask(agent, after=first, run_id="branch")
    (doubt,) = (await ask(agent)).doubts
    assert "open in run 'branch'" in doubt.why


@pytest.mark.parametrize(
    ("then", "take_over"), [(ASKS.replace("name: shop", "name: store"), False), (None, True)]
)
async def test_an_approval_goes_through_after_its_file_is_renamed_or_dropped(till, then, take_over):
    outcome = await ask(till.agent(text=ASKS))
    for _ in range(2):  # It is asked for anew if the rule has another name.
        approve = [x.id for x in outcome.waiting]
        agent = till.agent(text=then)
        outcome = await agent.resume(outcome.run_id, approve=approve, take_over=take_over)
    assert (outcome.ok, till.paid) == (True, ["A"])


async def test_a_file_about_other_tools_is_not_taken_for_a_renamed_one(till):
    waiting = await ask(till.agent(text=ASKS))
    other = till.agent(text=ASKS.replace("shop", "privacy").replace("refund", "look"))
    with pytest.raises(UsageError, match="task file 'shop'"):
        await other.resume(waiting.run_id, approve=[waiting.waiting[0].id])


async def test_there_and_back_between_two_stores(till, tmp_path):
    till.trouble, here = "errs", till.agent("key")
    there = here.with_store(tmp_path / "other.db")
    erred, till.trouble = await ask(here, 'refund "B"'), None
    paid = await ask(there, after=erred)
    paid = await there.resume(paid.run_id, settle={erred.calls[0].id: NotApplied()})
    back = await ask(here, after=paid)
    assert (fates(back), back.doubts) == (["repeated"], [])


async def test_erasing_a_copy_in_another_store_leaves_the_ledger(till):
    first = await ask(agent := till.agent("key"))
    other = till.model.agent()
    await ask(other, "hello", after=first)
    await other.conversations.delete("c")
    assert fates(await ask(agent)) == ["repeated"]


def test_an_inner_agents_file_needs_its_tools_name_for_itself(till):
    def refund(customer: str): ...

    with pytest.raises(MachineError, match="another tool that is named 'refund'"):
        till.model.agent(tools=[refund, till.agent("fact").as_tool("clerk")])
