"""A worker that has not seen a long chat decodes only what its next request needs."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from unittest.mock import Mock

import pytest

from tests.support.chatting import said
from tests.support.shop import LOOK, PAY, quick
from tests.support.stores import afresh, change
from turnstate import Model, UsageError, receipt, summarise, tool
from turnstate.conversation.view import Renderer, items_before
from turnstate.outcome.outcome import run_of
from turnstate.store.statements import journals, ledgers
from turnstate.support.cached import cached_property
from turnstate.support.deferred import Deferrable, deferred, is_deferred
from turnstate.testing import ScriptedModel, call, http_error, say

MESSAGES = 120


@pytest.fixture
def decoded(monkeypatch):
    """Give, by the id of each run that is decoded, the thread that first did so."""
    run_ids, decode = {}, journals.decoded

    def noting(run_id, *rest):
        run_ids.setdefault(run_id, threading.current_thread())
        return decode(run_id, *rest)

    monkeypatch.setattr(journals, "decoded", noting)
    return run_ids


def decoded_on_the_loop(decoded):
    """The view may decode one there: the run that mended the order of roles, behind the summary."""
    return list(decoded.values()).count(threading.current_thread())


@pytest.fixture
def workers(durable, shop):
    """Give a function that makes an agent of a new process, and the model that they all ask."""

    def answer(request):
        last = request.history[-1]
        if last["role"] == "tool":
            return say("Done. " * 40).with_usage(len(str(request.history)) // 4, 60)
        number, _, deed = last["content"].rpartition("\n")[2].partition(" ")
        steps = {"pay": call("pay", cents=int(number)), "look": LOOK, "fail": http_error(401)}
        return steps[deed]

    with (
        ScriptedModel("chat", answer, objects_like="alternating") as model,
        ScriptedModel("chat", lambda _: say("A summary.")) as writer,
    ):
        strategy = summarise(Model("chat:writer", base_url=writer.base_url))
        settings = {"tools": shop.tools, "compact": strategy, "limits": quick(context_tokens=1500)}
        yield lambda **more: model.agent(store=afresh(durable), **settings | more), model


@pytest.mark.parametrize(
    ("writes", "named", "most_decoded"),
    [
        ((), None, 15),
        ((3, 40), "The calls in that part", 17),
        (range(2, 82), "The latest of 80 calls in that part", 45),
    ],
)
async def test_a_new_worker_sends_what_the_whole_chat_adds_up_to(
    workers, decoded, monkeypatch, writes, named, most_decoded
):
    new_worker, model = workers
    first, prompts = new_worker(), ["0 fail"]  # No answer, so roles have to be mended for good.
    prompts += [f"{n} {'pay' if n in writes else 'look'}" for n in range(1, MESSAGES)]
    for prompt in prompts[:-1]:
        await first.run(prompt, conversation="c")
    decoded.clear()
    cold = new_worker()
    outcome = await cold.run(prompts[-1], conversation="c")
    assert (outcome.ok, len(model.objections)) == (True, 1)
    assert len(decoded) <= most_decoded
    summary = model.requests[-1].history[0]["content"]
    assert named in summary if named else "in that part" not in summary

    await cold.conversations.delete("c")
    assert [x for x in said(outcome.transcript) if x in prompts] == prompts
    assert len(decoded) >= MESSAGES - 1

    run = run_of(outcome)
    assert Renderer(run, run.origin).alternates
    shown = items_before(run, run.origin, has_prompt=True)
    for each in run.lineage():
        each.rendered = None
        for summary in each.edits.summaries:
            summary.asked = replace(summary.asked, residue=None)
    assert items_before(run, run.origin, has_prompt=True) == shown


FIRST_PAYMENTS = """
name: desk
facts:
  total: {from: pay, initial: 0, value: total + args.cents}
rules:
  cap: {tools: [pay], require: total + args.cents <= 130}
"""
FIRST_WORDS = """
name: desk
let:
  is_asked: "!user_said('3 pay') || args.cents < 100"
rules:
  cap: {tools: [pay], require: is_asked}
"""
FIRST_TOOLS = """
name: desk
rules:
  cap: {tools: [pay], require: "!('pay' in shown) || args.cents < 100"}
"""
FIRST_MOVES = """
name: desk
lasts: conversation
initial: none
tools: [balance]
states:
  none: {accepting: true, tools: [pay]}
  one: {accepting: true, tools: [pay]}
  two: {accepting: true}
transitions:
  - {source: none, trigger: pay, dest: one}
  - {source: one, trigger: pay, dest: two}
"""


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize(
    ("policy", "most_decoded"),
    [
        (FIRST_PAYMENTS, 17),
        (FIRST_WORDS, MESSAGES),
        (FIRST_TOOLS, MESSAGES),
        (FIRST_MOVES, MESSAGES),
    ],
    ids=["fact", "user_said", "shown", "machine"],
)
async def test_a_new_worker_decodes_what_its_policy_rests_on_in_a_thread(
    workers, decoded, shop, tmp_path, policy, most_decoded, is_new
):
    new_worker, _ = workers
    (task := tmp_path / "desk.yaml").write_text(policy)
    first = new_worker(task=None if is_new else task)
    for number in range(1, MESSAGES):
        await first.run(f"{number} {'pay' if number in (3, 40) else 'look'}", conversation="c")
    decoded.clear()
    outcome = await new_worker(task=task).run("100 pay", conversation="c")
    assert (shop.paid, [x.state for x in outcome.calls]) == ([3, 40], ["forbidden"])
    assert outcome.doubts == []
    assert run_of(outcome).graph_of_task("desk")
    assert len(decoded) <= most_decoded
    assert decoded_on_the_loop(decoded) <= 1


async def test_a_new_worker_decodes_the_writes_for_a_business_key_in_a_thread(
    workers, decoded, shop
):
    @tool(effect="write", once="cents")
    async def pay(cents: int) -> None:
        shop.paid.append(cents)

    new_worker, writes = workers[0], range(2, 82, 2)
    first = new_worker(tools=[pay, shop.balance])
    for number in range(1, MESSAGES):
        await first.run(f"{number} {'pay' if number in writes else 'look'}", conversation="c")
    decoded.clear()
    outcome = await new_worker(tools=[pay, shop.balance]).run("2 pay", conversation="c")
    assert (shop.paid, [x.state for x in outcome.calls]) == ([*writes], ["repeated"])
    assert len(decoded) <= len(writes) + 15
    assert decoded_on_the_loop(decoded) <= 1


async def test_a_graph_is_recorded_once_for_each_summary_at_most(workers, tmp_path):
    (task := tmp_path / "desk.yaml").write_text(FIRST_PAYMENTS)
    agent = workers[0](task=task)
    for number in range(60):
        outcome = await agent.run(f"{number} look", conversation="c")
    runs = list(run_of(outcome).lineage())
    summaries = sum(len(run.edits.summaries) for run in runs)
    assert 1 < sum(bool(run.task.graphs) for run in runs) <= 1 + summaries < 15


async def test_a_task_that_has_gone_on_for_hundreds_of_messages(chat, durable, shop):
    def agent():
        settings = {"tools": shop.tools, "done_when": [receipt(shop.pay), receipt(shop.balance)]}
        return chat.agent(store=afresh(durable), **settings)

    first = agent()
    chat.play([LOOK, say("And?")])
    await first.run("Go.", conversation="c")
    chat.play(lambda _: say("And?"))
    for _ in range(300):
        assert (await first.run("Go on.", conversation="c")).state == "awaiting_user"
    chat.play([PAY, say("Paid.")])
    outcome = await agent().run("Now.", conversation="c")
    assert (outcome.state, [x.name for x in outcome.receipts]) == ("completed", ["balance", "pay"])


@dataclass(frozen=True, slots=True)
class Link(Deferrable):
    number: int
    total: list


def chain(length):
    link = Link(0, [0])
    for number in range(1, length + 1):
        link = deferred(
            Link, lambda n=number, x=link: Link(n, [x.total[0] + n]), {"number": number}
        )
    return link


def test_a_known_field_makes_nothing_and_another_makes_a_chain_of_any_length():
    link = chain(5000)
    assert (link.number, is_deferred(link)) == (5000, True)
    assert (link.total, type(link)) == ([5000 * 5001 // 2], Link)


@pytest.mark.parametrize(
    "use", [lambda x: x, replace, copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_deferred_instance_passes_for_an_ordinary_one(use):
    assert use(chain(3)) == Link(3, [6])
    assert Link(3, [6]) == use(chain(3))


def test_threads_all_get_the_same_fields():
    link = chain(3000)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(map(id, list(pool.map(lambda _: link.total, range(8)))))) == 1


def test_a_failure_is_raised_at_each_use():
    link = deferred(Link, lambda: 1 / 0, {})
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            _ = link.total
    assert chain(2).total == [3]


def test_a_walk_along_a_chain_is_not_begun_again_for_each_link():
    links, walks = [chain(1) for _ in range(100)], []

    def walk():
        walks.append(1)
        return Link(0, [sum(link.total[0] for link in links)])

    last = deferred(Link, walk, {})
    for _ in range(50):
        last = deferred(Link, lambda x=last: Link(0, x.total), {})
    assert (last.total, len(walks) <= 2) == ([100], True)


def test_a_cached_property_under_way_holds_up_no_other_instance():
    """A child process would inherit such a lock, and nobody there would release it."""
    has_begun, may_end = threading.Event(), threading.Event()

    @dataclass
    class Slow:
        waits: bool

        @cached_property
        def value(self):
            has_begun.set()
            return not self.waits or may_end.wait(60)

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(lambda: Slow(waits=True).value)
        assert has_begun.wait(60) and Slow(waits=False).value
        may_end.set()
        assert slow.result()


async def test_a_deletion_is_whole_or_not_at_all(chat, durable, shop, monkeypatch):
    chat.play([PAY, say("Paid.")])
    agent = chat.agent(tools=shop.tools, store=durable)
    await agent.run("Pay.", conversation="c", run_id="first")
    chat.play([PAY, say("Paid.")])
    await agent.run("Again.", conversation="c", run_id="r")
    with monkeypatch.context() as patched:
        patched.setattr(ledgers, "detach", Mock(side_effect=UsageError("Midway.")))
        with pytest.raises(UsageError, match="Midway"):
            await agent.runs.delete("r")
    assert (await agent.runs.get("r")).ok
    change(durable, "DELETE FROM turnstate_records WHERE run_id = 'r'")
    assert await agent.runs.delete("r")
