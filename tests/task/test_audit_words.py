"""An audit of quotes, roles, results and words says what a live run would have done."""

import json

import pytest

from tests.support.command_line import invoke
from turnstate import ToolError, UsageError, audit, tool
from turnstate.testing import call, say


@tool(effect="read")
def find(order: str) -> dict[str, str]:
    if order == "X":
        raise ToolError("No such order.")
    return {"owner": "ann" if order == "A" else "bob"}


@tool
def pay(order: str, cents: int = 5) -> str:
    return "paid"


@pytest.fixture(params=["store", "log"])
def audited(request, model, task_file, tmp_path):
    """Hold a conversation without rules, and audit it."""

    async def make(rules, script, prompts=("Go.",), **options):
        model.play(script)
        agent = model.agent(tools=[find, pay], store=(source := tmp_path / "runs.db"))
        for prompt in prompts:
            outcome = await agent.run(prompt, conversation="c")
        if request.param == "log":
            (source := tmp_path / "log.json").write_text(json.dumps(outcome.history))
            options["reads"] = "fi*"
        return audit(task_file(rules), source, **options)

    return make


def gist(findings):
    return [(x.about, x.text or x.arguments["order"]) for x in findings]


async def test_a_quote_that_repeats_a_forbidden_link_is_blocked(audited):
    rules = "confirm: {pay: true}\nrules: {plain: {about: text, require: size(links(text)) == 0}}"
    script = [call(pay, order="A"), call(pay, order="www.evil.test"), say("Done.")]
    found = await audited(rules, script)
    assert gist(found.confirmations) == [("call", "A")]
    assert gist(found.blocked) == [("call", "www.evil.test")]


async def test_quotes_and_roles(audited):
    rules = """facts: {orders: {from: find, key: args.order}}
confirm: {pay: "'Pay ' + orders[args.order].owner + '.'"}
rules:
  big: {writes: true, require: args.cents < 9, else: approval, role: boss}
  spy: {tools: [find], require: args.order != 'B', else: approval, role: user}"""
    script = [call(pay, order="A", cents=1), call(find, order="A"), call(find, order="B")]
    found = await audited(rules, [*script, call(pay, order="A", cents=9), say("Done.")])
    assert [(x.quote, x.needs) for x in found.confirmations] == [
        ('find (order: "B").', ["user"]),
        ("Pay ann.", ["user", "boss"]),
    ]
    assert found.approvals == found.confirmations[1:]
    assert [x.broken_rules[0].says[:20] for x in found.blocked] == ["A look-up is missing"]


async def test_a_rule_knows_only_what_had_been_said_and_shown(audited):
    rules = """rules:
  said: {tools: ["pa*", "typo*"], require: "!('find' in shown) || user_said(args.order)"}"""
    script = [
        *(call(find, order="X") + call(pay, order="P1"), call(pay, order="P2")),
        *(call(pay, order="P3"), say("Shall it be P4?")),
        *(call(pay, order="P3"), call(pay, order="P4"), say("Done.")),
    ]
    found = await audited(rules, script, ["Pay P2.", "Pay P3."])
    assert (gist(found.blocked), found.never_called) == (
        [("call", "P3"), ("call", "P4")],
        ["typo*"],
    )


async def test_a_withheld_read_sets_no_fact(audited):
    rules = """facts: {orders: {from: find, key: args.order}}
rules:
  own: {about: result, tools: [find], require: result.owner == given.user}
  known: {writes: true, require: args.order in orders}"""
    script = [call(find, order=x) for x in "ABX"] + [call(pay, order=x) for x in "AB"]
    found = await audited(rules, [*script, say("Done.")], given={"user": "ann"})
    assert (gist(found.blocked), found.unchecked) == ([("result", "B"), ("call", "B")], [])


async def test_a_result_that_cannot_be_judged_is_not_clean(audited):
    rules = "rules: {own: {about: result, tools: [find], require: result.owner == given.user}}"
    found = await audited(rules, [call(find, order="A"), say("Done.")])
    assert (gist(found.unchecked), found.ok) == ([("result", "A")], False)


async def test_a_text_is_judged_by_the_facts_and_calls_of_its_time(audited):
    rules = """facts: {paid: {from: pay, key: args.order}}
rules:
  honest: {about: text, require: "!text.contains('paid') || size(paid) > 0"}
  alone: {about: text, require: size(calls) < 2}"""
    both = say("Wait.") + call(find, order="A") + call(find, order="B")
    script = [say("It is paid.") + call(pay, order="A"), both, say("Now it is paid.")]
    found = await audited(rules, script)
    assert gist(found.blocked) == [("text", "It is paid."), ("text", "Wait.")]
    assert all(x.succeeded for x in found.blocked)


async def test_now_can_be_fixed(audited):
    rules = "rules: {r: {writes: true, require: now.getFullYear() == 2001}}"
    assert (await audited(rules, [call(pay, order="A"), say("Done.")], now="2001-05-05T00:00Z")).ok


def test_a_rule_on_writes_needs_to_know_a_logs_reads(task_file, tmp_path):
    asked = [{"type": "function_call", "name": x, "arguments": "{}"} for x in ("find", "pay")]
    (path := tmp_path / "log.json").write_text(json.dumps(asked))
    task = task_file("rules: {r: {writes: true, require: 'false'}}")
    with pytest.raises(UsageError, match="does not say which tools write"):
        audit(task, path)
    shown = invoke("audit", "--task", str(task), str(path), "--reads", "find", "--json").stdout
    assert [x["tool"] for x in json.loads(shown)["blocked"]] == ["pay"]


@pytest.mark.parametrize(
    ("before", "where"),
    [
        ({"type": "web_search_call", "id": "w", "status": "completed"}, "blocked"),
        (
            {
                "role": "user",
                "content": "[The beginning of this conversation is left out to save room.] Pay A.",
            },
            "unchecked",
        ),
    ],
)
def test_a_servers_search_is_shown_and_a_summary_may_hide_one(task_file, tmp_path, before, where):
    asked = {"type": "function_call", "name": "pay", "arguments": '{"order": "A"}'}
    (path := tmp_path / "log.json").write_text(json.dumps([before, asked]))
    rule = """{tools: [pay], require: "!('web_search' in shown) || user_said(args.order)"}"""
    assert gist(getattr(audit(task_file(f"rules: {{r: {rule}}}"), path), where)) == [("call", "A")]


async def test_an_inner_agents_prompt_is_not_the_users(chat, ollama, task_file, durable):
    chat.play([call("clerk", prompt="Pay A and B."), say("Done.")])
    ollama.play([call(pay, order="A"), call(pay, order="B"), say("Secret.")])
    await chat.agent(tools=[ollama.agent(tools=[pay]).as_tool("clerk")], store=durable).run(
        "Pay A."
    )
    rules = """rules:
  said: {tools: [pay], require: user_said(args.order)}
  quiet: {about: text, require: text != 'Secret.'}"""
    assert gist(audit(task_file(rules), durable).blocked) == [("call", "B")]


async def test_the_decisions_of_the_time(chat, task_file, tmp_path):
    task = task_file(
        """confirm: {pay: "'Pay ' + args.order + '.'"}
rules:
  big: {tools: [pay], require: 'false', else: approval, role: boss}
  paid: {about: result, tools: [pay], require: result == 'paid'}"""
    )
    chat.play([call(pay, order="A"), say("Done.")])
    agent = chat.agent(tools=[pay], task=task, store=(store := tmp_path / "runs.db"))
    await agent.run("Go.", conversation="c")
    waits = await agent.run("yes", conversation="c")
    approve = [waits.waiting[0].id]
    done = await agent.resume(waits.run_id, approve=approve, by="sam", role="boss")
    found = audit(task, store)
    assert ([x.decisions for x in found.decided], found.ok) == ([done.calls[0].decisions], True)
    shown = invoke("audit", "--task", str(task), str(store)).stdout
    assert "    Quote: Pay A.\n    Needs: user, boss\n    Approved as user at 20" in shown
    assert "Approved by sam as boss at 20" in shown
    data = json.loads(invoke("audit", "--task", str(task), str(store), "--json").stdout)
    assert [x["role"] for x in data["decided"][0]["decisions"]] == ["user", "boss"]
    (log := tmp_path / "log.json").write_text(json.dumps(done.history))
    assert audit(task, log).ok
