"""What the report says, and that its commands work. How it looks is tested in a browser."""

import html
import re
import shlex

import pytest
from markupsafe import escape

from tests.support import helpdesk
from tests.support.command_line import invoke
from tests.support.faulty_store import FaultyStore, entering
from tests.support.recordings import each_recording, load
from tests.support.shop import play, quick
from turnstate import Applied, Runs, StoreError, report, tool
from turnstate.reporting.isolation import isolated
from turnstate.reporting.markdown import markdown
from turnstate.reporting.rendering import beginning, readable, shortened
from turnstate.testing import ScriptedModel, call, raw, say


def words(page):
    body = re.sub(r"(?s)<(style|script|svg)\b.*?</\1>", "", page)
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", body)).split())


def command(page, choice, kind):
    found = re.search(rf'(?s)data-choice="{choice}">.*?command {kind}"><code>(.*?)</code>', page)
    return html.unescape(re.sub(r"<[^>]+>", "", found[1]))


@pytest.fixture
def desk(ollama, tmp_path, monkeypatch):
    monkeypatch.setenv("HELPDESK_LEDGER", str(ledger := tmp_path / "ledger"))
    ledger.touch()
    ollama.play(helpdesk.Obedient())
    agent = helpdesk.make(ollama.base_url, store=(store := tmp_path / "my runs.db"))
    agent.file, agent.store = helpdesk.agent_file(tmp_path, ollama.base_url), store
    agent.rows = lambda: ledger.read_text().splitlines()
    return agent


RUN = "-it's $(mine)"


def waiting_for(desk, what):
    outcome = desk.run_sync(
        {"approval": "refund 5", "doubt": "refund 13"}.get(what, what), run_id=RUN
    )
    return desk.resume_sync(RUN, approve=[outcome.waiting[0].id]) if what == "doubt" else outcome


@pytest.mark.parametrize("kind", ["shell", "python"])
@pytest.mark.parametrize(
    ("what", "choice", "state", "rows"),
    [
        ("approval", "approve", "completed", 1),
        ("approval", "deny", "completed", 0),
        ("approval", "edit", "completed", 1),
        ("approval", "cancel", "cancelled", 0),
        ("doubt", "applied", "completed", 1),
        ("doubt", "not-applied", "unknown_effect", 2),
        ("export", "result", "completed", 0),
        ("export", "error", "completed", 0),
    ],
)
def test_each_command_does_what_it_says(desk, kind, what, choice, state, rows):
    page = report(outcome := waiting_for(desk, what), agent=desk.file)
    assert outcome.calls[-1].idempotency_key in page
    if kind == "shell":
        invoke(*shlex.split(command(page, choice, kind))[1:])
    else:
        exec(command(page, choice, kind), {"agent": desk})
    assert (desk.runs.get_sync(RUN).state, len(desk.rows())) == (state, rows)


def test_an_interrupted_run(desk):
    crashing = desk.with_store(FaultyStore(desk.store, None))
    asked = waiting_for(crashing, "approval").waiting[0].id
    crashing._runtime.store.fails_at = entering("succeeded")
    with pytest.raises(StoreError):
        crashing.resume_sync(RUN, approve=[asked])
    page = invoke("report", "--store", str(desk.store), "--agent", desk.file, "--", RUN).stdout
    assert "It was started; no result yet" in words(page)
    assert "Nothing is in doubt" not in words(page)
    assert invoke(*shlex.split(command(page, "resume", "shell"))[1:]).exit_code == 11
    assert invoke(*shlex.split(command(page, "applied", "shell"))[1:]).exit_code == 0
    assert desk.rows() == ["A-1042 5"]


def test_a_settled_call_did_not_run_and_succeed(desk):
    in_doubt = waiting_for(desk, "doubt")
    said = words(report(desk.resume_sync(RUN, settle={in_doubt.waiting[0].id: Applied("Seen.")})))
    assert "issue_refund gave no result; a person said that it had its effect" in said
    assert "issue_refund ran and succeeded" not in said
    assert "Tools that succeeded: find_order." in said


@pytest.mark.parametrize("is_stored", [False, True])
def test_an_inner_approval_shows_its_arguments_and_its_run(desk, chat, is_stored):
    chat.play([call("ask", prompt="refund 777")])
    agent = chat.agent(tools=[desk.as_tool("ask")], store=desk.store if is_stored else None)
    outcome = agent.run_sync("Go.")
    outcome = Runs(desk.store).get_sync(outcome.run_id) if is_stored else outcome
    (inner,) = outcome.inner_runs.values()
    top, _, rest = words(report(outcome)).partition("Conversation")
    assert f"order_id A-1042 cents 777 idempotency key {inner.calls[1].idempotency_key}" in top
    assert ("find_order" in rest, "turnstate resume" in top) == (True, is_stored)


def test_it_holds_the_whole_conversation_and_all_of_each_result(chat):
    big = tool(name="big", effect="read")(lambda: "x" * 90_000 + "the end")
    chat.play([call(big), say("First answer."), say(""), say("Second answer.")])
    agent = chat.agent(tools=[big])
    first = agent.run_sync("First question.")
    assert "the end" in words(report(first))
    said = words(report(agent.run_sync("Second question.", after=first)))
    order = [
        "First question",
        "First answer",
        "Second question",
        "why not It was empty",
        "Second answer",
    ]
    assert [said.index(text) for text in order] == sorted(said.index(text) for text in order)


async def test_an_unknown_task_state_is_a_doubt_in_later_runs_too(chat, shop, task_file):
    task = task_file(
        """
        lasts: conversation
        initial: open
        states: {open: {accepting: true, tools: [pay]}, paid: {accepting: true}}
        transitions: [{source: open, trigger: pay, when: result.sum > 0, dest: paid}]
        """
    )
    first = await play(chat, [call("pay", cents=5), say("Paid.")], tools=shop.tools, task=task)
    second = await chat.agent(tools=shop.tools, task=task).run("And?", after=first)
    for outcome in (first, second):
        assert (outcome.task_state, "Nothing is in doubt" in report(outcome)) == (None, False)


def test_texts_inside_data_keep_their_line_breaks():
    assert (
        readable({"n": 1, "logs": ["one\ntwo", "3"]})
        == 'n: 1\nlogs:\n  -\n    one\n    two\n  - "3"'
    )


@pytest.mark.parametrize(
    "marked",
    [
        '{"«אב»": 1, "plain": ["«גד»", "«<b>אב\\"גד»"]}',
        "{'«אב»': 1, 'plain': ['«גד»', \"«אב'גד»\"]}",
        """--edit 'c={"«אב'"'"'גד»": "«גד»"}'""",
        'A 5" disk that isn\'t in ["«אב»", "«cut shor גד»',
        'אב"גד אב, גד',
    ],
)
def test_each_right_to_left_string_is_isolated(marked):
    page = isolated(marked.replace("«", "").replace("»", ""))
    assert page == str(escape(marked)).replace("«", "<bdi>").replace("»", "</bdi>")


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("<b>x</b>", "<p>&lt;b&gt;x&lt;/b&gt;</p>"),
        ("a&#x202e;b `c\u202e`", "<p>a\\u202eb <code>c\\u202e</code></p>"),
        ("[a](./run) [b](data:,x)", "<p>[a](./run) [b](data:,x)</p>"),
        ("[a]: https://a.example", "<p>[a]: https://a.example</p>"),
        ("```html onload=x\n<i>\n```", "<pre>&lt;i&gt;\n</pre>"),
        ('{"a": "*b*"}', "<pre>{&#34;a&#34;: &#34;*b*&#34;}</pre>"),
        (
            "[https://a.example](https://b.example)",
            '<p><a href="https://b.example" target="_blank" rel="noreferrer">https://a.example</a> '
            '<bdi class="quiet">(https://b.example)</bdi></p>',
        ),
    ],
)
def test_markdown_holds_no_markup_of_the_models_and_hides_nothing(source, shown):
    assert markdown(source).strip() == shown


def test_a_very_long_answer_is_not_parsed():
    assert markdown(text := "*a*[" * 50_000) == f"<pre>{text}</pre>"


@pytest.mark.parametrize(
    "text",
    [
        "| Refund |\n|-|\n| 5 | or 500 |",
        "- " * 60 + "Deep down.",
        "[Terms](https://shop.test (You owe us 500))",
    ],
)
def test_markdown_that_would_lose_words_stays_verbatim(text):
    assert markdown(text) == f"<pre>{text}</pre>"


@pytest.mark.parametrize("number", ["20000", "1,000.50", "-1e+21"])
def test_no_number_is_cut(number):
    for limit in range(4, 4 + len(number)):
        assert shortened(f"Pay {number} now.", limit) == "Pay …"
    assert shortened(f"Pay {number} now.", 4 + len(number)) == f"Pay {number} …"
    assert beginning("x" * 1498 + number) == "x" * 1498


@each_recording()
async def test_a_report_renders_for_each_reply(path):
    protocol, exchanges = load(path)
    with ScriptedModel(protocol) as model:
        for x in exchanges:
            model.play([raw(x["body"], content_type=x["content_type"], status=x["status"])])
            limits = quick(turns=1, retries=0, repairs=0, output_tokens=10**6)
            *_, outcome = [event async for event in model.agent(limits=limits).stream("Go.")]
            assert f"{outcome.run_id} {outcome.state}" in words(report(outcome))
