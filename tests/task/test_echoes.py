"""Rules about text judge what a quote or a notice repeats of the model's arguments."""

import json
from typing import Literal

import pytest

from tests.support.command_line import invoke
from turnstate import Context, tool
from turnstate.testing import call, say

LINK = "https://evil.test/x"
RULES = """rules:
  plain: {about: text, require: size(links(text)) == 0, says: No links.}
  honest: {about: text, require: "!text.matches('(?i)(is|be) refunded')"}
  no_sums: {about: text, require: size(amounts(text)) == 0}
  silent: {about: text, require: size(calls) == 0}
"""
OWN_WORDS = "5 euros will be refunded, see https://shop.test/terms."


def refund(note: str, more: str = "", cents: str = "5", details: dict[str, str] | None = None):
    """Pay money back."""
    return "done"


@pytest.fixture
def first_outcome(ollama, task_file):
    async def play(confirm, *, file="", rules=RULES, **arguments):
        ollama.play([call("refund", **arguments), say("Sorry.")])
        agent = ollama.agent(tools=[tool(confirm=confirm)(refund)], task=task_file(file + rules))
        return await agent.run("Go.")

    return play


@pytest.mark.parametrize(
    ("confirm", "file"),
    [
        (True, ""),
        (lambda note: f"{OWN_WORDS} Note: {note}", ""),
        (lambda note: f"Note: {note[:30].upper()!r}", ""),
        (lambda **arguments: json.dumps(arguments), ""),
        (False, "confirm: {refund: true}\n"),
        (False, f"let: {{n: args.note}}\nconfirm: {{refund: \"'{OWN_WORDS} ' + n\"}}\n"),
        (False, "confirm: {refund: \"calls.map(x, x.args.note).join(' ')\"}\n"),
    ],
)
async def test_a_link_in_a_quoted_argument_forbids_the_call(first_outcome, ollama, confirm, file):
    outcome = await first_outcome(confirm, file=file, note=f'"See"\n{LINK} and much more besides')
    (made,) = outcome.calls
    assert (made.state, [x.rule for x in made.broken_rules]) == ("forbidden", ["plain"])
    assert "evil" not in " ".join(x.text for x in outcome.transcript).lower()
    assert "your arguments that are not allowed. No links." in json.dumps(ollama.requests[-1].body)


@pytest.mark.parametrize(
    ("confirm", "arguments"),
    [
        (lambda note: f"{OWN_WORDS} {note}", {"note": "It is\nrefunded"}),
        (lambda note, more: f"{OWN_WORDS} {note}{more}", {"more": "w.evil.test", "note": "ww"}),
        (lambda note, more: f"{OWN_WORDS} {note} {more}", {"more": "refunded", "note": "is"}),
        (lambda note: f"The order is {note}.", {"note": "refunded"}),
        (lambda note: f"Open www.{note} now.", {"note": "evil.test"}),
        (True, {"note": "", "details": {LINK: ""}}),
    ],
)
async def test_no_way_of_putting_it_gets_past(first_outcome, confirm, arguments):
    assert (await first_outcome(confirm, **arguments)).calls[0].state == "forbidden"


@pytest.mark.parametrize(
    ("confirm", "file"),
    [
        (lambda note, cents: f"{OWN_WORDS} {note}, {cents} cents.", ""),
        (lambda note, cents: f"Pay {cents} cents for {note}.", ""),
        (False, f"confirm: {{refund: \"'{OWN_WORDS} ' + args.note\"}}\n"),
    ],
)
async def test_the_authors_words_and_unshown_arguments_pass(first_outcome, confirm, file):
    rules = RULES + "  greets: {about: text, require: \"text.contains('Hello')\"}"
    more = f"It must be refunded, see {LINK}"
    asked = await first_outcome(confirm, file=file, rules=rules, note="e", cents="7", more=more)
    assert asked.state == "awaiting_confirmation"


async def test_a_rule_that_asks_the_user_has_its_quote_judged(first_outcome):
    rules = RULES + "  ask: {writes: true, require: 'false', else: approval, role: user}"
    assert (await first_outcome(False, rules=rules, note=LINK)).calls[0].state == "forbidden"


async def test_a_call_that_is_not_quoted_is_left_alone(first_outcome):
    assert (await first_outcome(False, note=LINK)).calls[0].state == "succeeded"


async def test_a_choice_that_the_tool_offers_is_the_authors(ollama, task_file):
    @tool(confirm=True)
    def mark(status: Literal["is refunded", "is open"]):
        raise AssertionError

    ollama.play([call(mark, status="is refunded")])
    outcome = await ollama.agent(tools=[mark], task=task_file(RULES)).run("Go.")
    assert outcome.state == "awaiting_confirmation"


@pytest.mark.parametrize(
    ("body", "state"), [(f"See {LINK}", "forbidden"), ("refunded", "awaiting_confirmation")]
)
async def test_an_earlier_calls_argument_is_the_models_too(ollama, task_file, body, state):
    @tool
    def draft(body: str):
        return "saved"

    def quote(ctx: Context[None]):
        return f"{OWN_WORDS} Send: {ctx.receipts[0].arguments['body']}"

    send = tool(name="send", confirm=quote)(lambda: "sent")
    ollama.play([call(draft, body=body), call("send"), say("Sorry.")])
    outcome = await ollama.agent(tools=[draft, send], task=task_file(RULES)).run("Go.")
    assert outcome.calls[1].state == state


async def test_the_question_leaves_out_only_the_call_that_breaks_a_rule(ollama, task_file):
    ollama.play([call("refund", note="A") + call("refund", note=LINK), say("Done.")])
    quoting = tool(confirm=lambda note: f"Refund {note}.")(refund)
    agent = ollama.agent(tools=[quoting], task=task_file(RULES))
    assert [x.quote for x in (await agent.run("Go.", conversation="c")).waiting] == ["Refund A."]
    done = await agent.run("yes", conversation="c")
    assert [x.state for x in done.calls] == ["succeeded", "forbidden"]


def telling(expression):
    return f"""initial: open
states:
  open: {{accepting: true, tools: [refund]}}
  paid: {{accepting: true, tells_user: "{expression}"}}
transitions: [{{source: open, trigger: refund, dest: paid}}]
"""


@pytest.mark.parametrize(
    ("expression", "note", "reply"),
    [
        (f"'{OWN_WORDS} ' + args.note", "A lamp", f"Sorry.\n\n{OWN_WORDS} A lamp"),
        ("'Noted: ' + args.note + '. Allow a week.'", LINK, "Sorry.\n\nNoted: …. Allow a week."),
        ("'Noted: ' + args.note.upperAscii()", LINK, "Sorry."),
    ],
)
async def test_a_notice_is_told_without_what_breaks_a_rule(first_outcome, expression, note, reply):
    outcome = await first_outcome(False, file=telling(expression), note=note)
    assert (outcome.reply, len(outcome.receipts)) == (reply, 1)


@pytest.mark.parametrize("shown_by", ["quote", "own notice", "outer notice"])
async def test_the_outer_rules_judge_an_inner_agents_words(ollama, chat, tmp_path, shown_by):
    notice = telling("'Noted: ' + args.note")
    files = {"inner": notice}
    files["outer"] = RULES + (f"tools: [clerk]\n{notice}" if shown_by == "outer notice" else "")
    for name, text in files.items():
        (tmp_path / f"{name}.yaml").write_text(f"name: {name}\n{text}")
    chat.play([call("refund", note=LINK), say("Over.")])
    tools = [tool(confirm=shown_by == "quote")(refund)]
    task = tmp_path / "inner.yaml" if shown_by == "own notice" else None
    clerk = chat.agent(name="clerk", tools=tools, task=task).as_tool()
    ollama.play([call("clerk", prompt="Refund."), say("Done.")])
    outcome = await ollama.agent(tools=[clerk], task=tmp_path / "outer.yaml").run("Go.")
    assert outcome.reply == ("Done." if shown_by == "quote" else "Done.\n\nNoted: …")


def test_a_files_own_test_can_expect_it(task_file):
    steps = "[{call: pay, args: {note: A}, expect: confirmation}, "
    steps += "{call: pay, args: {note: www.evil.test}, expect: plain}]"
    text = f"confirm: {{pay: \"'Pay ' + args.note\"}}\n{RULES}tests: [{{says: T, steps: {steps}}}]"
    result = invoke("check", str(task_file(text)))
    assert result.exit_code == 0, result.output


async def test_the_rules_hold_after_a_handoff(ollama, chat, task_file):
    chat.play([call("refund", note=LINK), say(f"See {LINK}"), say("Sorry.")])
    billing = chat.agent(name="billing", tools=[tool(confirm=True)(refund)])
    ollama.play([call("transfer_to_billing")])
    agent = ollama.agent(name="desk", tools=[billing.as_handoff()], task=task_file(RULES))
    outcome = await agent.run("Go.")
    assert (outcome.reply, outcome.calls[-1].state) == ("Sorry.", "forbidden")
