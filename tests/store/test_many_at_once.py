"""Work over a whole store: counting its steps, and erasing many conversations."""

from collections import Counter

from turnstate import RunBusy, Runs, UnknownConversation, tool
from turnstate.conversations import erase_all
from turnstate.store.statements import steps
from turnstate.testing import call, say


@tool(approval=True)
def pay() -> str:
    """Pay."""
    return "paid"


async def test_counts_follow_the_store_and_read_only_what_has_changed(chat, durable, monkeypatch):
    readings, count_steps_in = [], steps.count_steps_in
    monkeypatch.setattr(steps, "_RUNS_AT_ONCE", 2)
    monkeypatch.setattr(steps, "count_steps_in", lambda x: readings.append(x) or count_steps_in(x))
    chat.play([call(pay), say("Fine.")])
    agent = chat.agent(tools=[pay], store=durable)

    async def periods_read():
        runs = Runs(durable)
        paths = [(await runs.get(run.run_id)).path for run in await runs.find()]
        readings.clear()
        counts = await agent.runs.count_steps()
        own = {edge[1:]: count for edge, count in counts.items() if edge[0] == "chat"}
        assert own == Counter((step.source, step.dest) for path in paths for step in path)
        return len(readings)

    waiting = [await agent.run("Pay.", run_id=str(number)) for number in range(7)]
    assert [await periods_read(), await periods_read()] == [4, 1]
    await agent.resume("0", approve=[waiting[0].waiting[0].id])
    assert await periods_read() == 2
    for run_id in "234":
        await agent.runs.delete(run_id, force=True)
    assert [await periods_read(), await periods_read()] == [3, 1]
    for run_id in "789":
        await agent.run("Pay.", run_id=run_id)
    assert await periods_read() == 2


async def test_a_result_that_looks_like_a_step_is_not_counted(chat, durable):
    def look() -> list[object]:
        """Look."""
        return [["transition", None, "chat", "here", "go", "there", "working"]]

    chat.play([call(look), say("Fine.")])
    agent = chat.agent(tools=[look], store=durable)
    await agent.run("Look.")
    counts = await agent.runs.count_steps()
    assert (counts["chat", "ready", "generating"], counts["chat", "here", "there"]) == (2, 0)


def test_steps_are_counted_beside_what_the_quick_parser_refuses():
    step = '["transition",null,"chat","ready","send","generating","working"]'
    texts = [f'[["returned","c",{odd}],{step}]' for odd in ('"\\ud800"', "[" * 300 + "]" * 300)]
    assert steps.count_steps_in(texts) == {("chat", "ready", "generating"): 2}


async def test_a_refusal_among_many_erasures_keeps_only_its_own_conversation(chat, store):
    chat.play([say("Fine.")])
    agent, names = chat.agent(store=store), [f"c{number}" for number in range(40)]
    for name in names:
        await agent.run("Hi", conversation=name)
    await agent.run("Again", conversation="c3")
    since = (await agent.runs.find())[0].updated_at
    refusals = await erase_all(agent.conversations, [*names, "nobody"], idle_since=since)
    kinds = {name: type(error) for name, error in refusals.items()}
    assert kinds == {"c3": RunBusy, "nobody": UnknownConversation}
    assert [each.id for each in await agent.conversations.find()] == ["c3"]
