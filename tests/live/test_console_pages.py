"""What the console's pages say, in a real Chromium."""

import json
import threading
from contextlib import suppress

import pytest
from playwright.sync_api import expect

from devtools.local_model import MODEL
from examples.orders import REFUND_REQUEST
from tests.support import helpdesk
from tests.support.console_page import (
    IN_A_BROWSER,
    answers,
    box,
    button,
    console_page,
    in_thread,
    refusal,
    send,
)
from tests.support.faulty_store import FaultyStore, entering
from tests.support.paths import ROOT
from tests.support.pictures import misplaced_text, smallest_text
from turnstate import Deferred, StoreError, report, tool
from turnstate.testing import call, http_error, say, stall

pytestmark = IN_A_BROWSER
PHONE = {"width": 390, "height": 800}
MARKDOWN = (
    "# Orders\n\n**Two** are `late`:\n\n| Order | Cents |\n|---|--:|\n| A-1 | 20000 |\n\n"
    "3. Third\n7. Seventh\n\n<img src=x> ![pixel](http://127.0.0.1:9/p.png) [here](javascript:1)"
    "\n\n" + "\n".join(f"Line {number}" for number in range(40))
)


@pytest.fixture
def kept_in(tmp_path):
    return str(tmp_path / "db")


@pytest.fixture
def desk(ollama, kept_in, tmp_path, monkeypatch):
    """The console's agent, for runs that begin elsewhere."""
    monkeypatch.setenv("HELPDESK_LEDGER", str(tmp_path / "ledger"))
    ollama.play(helpdesk.Obedient())
    return helpdesk.make(ollama.base_url, store=kept_in)


@pytest.fixture
def page(desk, ollama, kept_in, tmp_path):
    agent = helpdesk.agent_file(tmp_path, ollama.base_url)
    with console_page("--agent", agent, "--store", kept_in, "--label", "user=dev") as page:
        yield page


def visit(page, path):
    page.goto(page.address + path)


def run(agent, text, **options):
    return in_thread(agent.run_sync, text, **options)


def approve(agent, outcome):
    return in_thread(agent.resume_sync, outcome.run_id, approve=[outcome.waiting[0].id])


def test_an_answer_is_rendered_whole_and_a_retry_says_why_and_how_long(page, ollama):
    def limited(seconds):
        return http_error(429, "Slow down.", headers={"retry-after": str(seconds)})

    ollama.play([limited(0), limited(0), say(MARKDOWN), limited(55)])
    send(page, "**Which** are late?")
    answer = answers(page)
    expect(answer.locator("strong")).to_have_text("Two")
    expect(answer.locator("td")).to_have_text(["A-1", "20000"])
    expect(answer.get_by_text("Line 39")).to_be_visible()
    assert answer.locator("li").evaluate_all("all => all.map(x => x.value)") == [3, 7]
    assert answer.locator("img, details").count() == 0
    expect(answer.locator("a")).to_have_text(["pixel"])
    expect(answer).to_contain_text("<img src=x> !pixel (http://127.0.0.1:9/p.png) [here](java")
    expect(page.locator("#chat .user pre")).to_have_text("**Which** are late?")

    setbacks = page.locator(".setback")
    expect(setbacks).to_contain_text(["HTTP 429: Slow down. That happened 2 times. It was tried"])
    expect(setbacks).to_have_count(1)
    send(page, "And now?")
    expect(setbacks.last).to_contain_text("asked for a wait of 55 s, so the next try is at 20")


def test_each_queued_message_has_its_own_controls_and_the_draft_stays_with_its_own(page, ollama):
    may_end = threading.Event()

    def model(request):
        return say("Done.") if may_end.is_set() else stall(say("**Half** an ans"), keep_alive=True)

    ollama.play(model)
    for text in ("First", "Second", "Third"):
        send(page, text)
    runs = page.locator(".run")
    expect(runs.locator(".user pre")).to_have_text(["First", "Second", "Third"])
    expect(runs.nth(0).locator("#draft strong")).to_have_text("Half")
    expect(runs.locator(".ending .badge")).to_contain_text(["", "queued", "queued"])
    labels = ["Cancel the run", "Cancel this message", "Cancel this message"]
    expect(runs.locator("form button")).to_have_text(labels)
    runs.nth(1).locator("form button").click()
    page.click("#confirmation [value=yes]")
    expect(runs.nth(1).locator(".ending .badge")).to_have_text("cancelled")
    may_end.set()
    expect(answers(page)).to_have_text(["Done.", "Done."])


def test_whose_chat_it_is_shows_and_stays(page, desk):
    run(desk, "Hi", conversation="c", labels={"user": "u-19"}, given={"tier": 2})
    run(desk.with_(name="billing"), "Hi", conversation="other", labels={"team": "b"})
    visit(page, "chat?id=c")
    expect(page.locator("#whose")).to_contain_text("the agent helpdesk")
    expect(page.locator(".bubble time")).to_contain_text(["UTC", "UTC"])
    send(page, "Again")
    expect(answers(page)).to_have_count(2)
    expect(page.locator("#whose .label")).to_have_text(["user=u-19"])
    latest = in_thread(desk.conversations.get_sync, "c").runs[-1]
    assert (latest.labels, latest.given) == ({"user": "u-19"}, {"tier": 2})

    page.click("#whose .label")
    expect(page.locator(".rows .what .quiet")).to_contain_text(["helpdesk · c"])
    expect(page.locator(".rows li")).to_have_count(1)
    visit(page, "chat?id=other")
    expect(page.locator("#foreign")).to_contain_text("belongs to the agent billing")
    expect(page.locator("#composer")).to_be_hidden()

    for typed, reason in [
        ({"label": "usr=u-19"}, "Did you mean 'user'? Known labels: team, user."),
        ({"label": "=u-19"}, "A label is written as NAME=VALUE. Known labels: team, user."),
        ({"state": "compleded"}, "Did you mean 'completed'? Known states: "),
        ({"agent": "bill"}, "Known agents: billing, helpdesk."),
        ({"label": "user = u-19"}, None),
    ]:
        visit(page, "conversations")
        ((name, text),) = typed.items()
        page.fill(f"[name={name}]", text)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        expect(page.locator(".slip")).to_contain_text([reason] if reason else [])
        expect(page.locator(".rows li")).to_have_count(0 if reason else 1)
        expect(page.locator(f"[name={name}]")).to_have_value(text)


class TestOnEachStore:
    @pytest.fixture
    def kept_in(self, durable):
        return durable

    def test_the_inbox_and_an_interrupted_run(self, page, desk, kept_in):
        approve(desk, run(desk, "refund 13", run_id="doubt"))
        dying = desk.with_store(FaultyStore(kept_in, entering("succeeded")))
        with suppress(StoreError):
            run(dying, "refund 5", conversation="killed", run_id="killed")
        shares = {"route": ["a long way round by the harbour"], "amounts": {"somebody": 20000}}
        run(desk, f"split {json.dumps(shares)}", run_id="newest", labels={"user": "u-19"})

        page.set_viewport_size(PHONE)
        visit(page, "")
        rows = page.locator(".rows li")
        expect(rows.locator(".badge")).to_have_text(
            ["unknown_effect", "interrupted", "awaiting_approval"]
        )
        expect(rows.locator(".quiet")).to_contain_text(["doubt", "killed", "newest"])
        expect(page.locator("#count")).to_have_text("3 waiting, 1 with a write in doubt.")
        expect(rows.last.locator(".line").first).to_contain_text("20000")
        assert page.evaluate("all('.line').every(x => x.scrollWidth <= x.clientWidth)")
        rows.last.locator(".label").click()
        expect(page.locator("#count")).to_contain_text("The filter leaves 1.")

        for listing in ("", "runs", "conversations"):
            visit(page, f"{listing}?state=interrupted")
            expect(rows.locator(".badge")).to_have_text(["interrupted"])
        page.click(".rows a")
        expect(page.locator("#chat .badge")).to_have_text(["interrupted"] * 3)
        button(page, "resume").click()
        expect(page.locator(".ending .badge")).to_have_text("awaiting_approval")


def test_an_edit_and_the_advice_around_it(page):
    send(page, "refund 500")
    expect(button(page, "edit")).to_be_visible()
    send(page, "Any news?")
    held_up = page.locator("#outbox .problem")
    expect(held_up).to_contain_text("for a decision. Approve or deny its calls first.")
    expect(held_up).not_to_contain_text("=")
    box(page, "edit").fill('{"order_id": "A-1042", "cents": 9000}')
    button(page, "edit").click()
    expect(refusal(page, "edit")).to_contain_text("still waits. That is more than the order cost.")
    box(page, "edit").fill('{"order_id": "A-1042", "cents": 13}')
    button(page, "edit").click()
    expect(page.locator(".matter")).to_contain_text('the model asked{"cents": 500, ')
    expect(page.locator(".matter")).to_contain_text("cents13")

    with page.context.browser.new_page() as other:
        other.goto(page.locator(".ending a").evaluate("link => link.href"))
        known = other.locator(".summary .card").first
        expect(known).to_contain_text("Find out what happened, and then say so below.")
        expect(known).not_to_contain_text("=")
    button(page, "applied").click()
    expect(held_up).to_contain_text("Nothing waits now.")


def test_a_deferred_call_has_controls_beside_an_approval_and_comes_to_be_overdue(
    page, desk, ollama
):
    seconds = [None, 0.01]

    @tool(name="export")
    def export():
        raise Deferred(seconds.pop(0))

    both = call(export) + call(helpdesk.split, route=["a"], amounts={})
    ollama.play([both, call(export)])
    agent = desk.with_(tools=[*helpdesk.TOOLS[:3], export, helpdesk.split])
    run(agent, "Both.", conversation="both")
    run(agent, "Late.", conversation="late")

    visit(page, "chat?id=both")
    expect(page.locator(".matter h3")).to_have_text(
        ["split awaiting_approval", "export awaiting_result"]
    )
    box(page, "result").fill("file.csv")
    button(page, "result").click()
    expect(page.locator(".call", has_text="export").locator(".badge")).to_have_text("succeeded")
    expect(page.locator(".matter h3")).to_have_text(["split awaiting_approval"])

    for listing in ("", "runs?state=overdue", "conversations?state=overdue"):
        visit(page, listing)
        expect(page.locator(".rows .badge.bad")).to_have_text(["overdue"])
        expect(page.locator(".rows li")).to_have_count(1 if listing else 2)
    visit(page, "chat?id=late")
    expect(page.locator(".matter h3")).to_contain_text("overdue")
    page.click("text=Give up waiting")
    expect(page.locator(".ending .badge")).to_have_text("unknown_effect")


def test_a_later_runs_report_has_earlier_inner_calls_and_marks_what_went_wrong(
    page, desk, chat, kept_in, tmp_path
):
    lost, forbidden = http_error(500), call("ask", prompt="refund 9000")
    turns = [call("ask", prompt="refund 777"), say("Paid."), say("Welcome."), lost, forbidden]
    chat.play([*turns, call("absent"), say("No.")])
    outer = chat.agent(tools=[desk.as_tool("ask")], store=kept_in)
    approve(outer, run(outer, "Refund me.", conversation="c", run_id="first"))
    run(outer, "Thanks.", conversation="c", run_id="second")
    third = run(outer, "More.", conversation="c", run_id="third")
    (file := tmp_path / "run.html").write_text(report(third), encoding="utf-8")

    with page.context.browser.new_page() as other:
        other.goto(file.as_uri())
        visit(page, "run?id=third")
        for each in (other, page):
            refund = each.locator("#earlier .inner summary", has_text="issue_refund")
            expect(refund).to_be_visible()
            expect(refund).to_contain_text('"cents": 777')
            expect(each.locator(".earlier-run bdi")).to_have_text(["first", "second"])
            expect(each.locator("#timeline .bad b")).to_have_text(["backing_off", "invalid"])
    colours = "all => all.slice(0, 2).map(x => getComputedStyle(x).backgroundColor)"
    assert len(set(page.locator("#timeline li").evaluate_all(colours))) == 2
    page.click(".earlier-run a")
    expect(page.locator("h1")).to_contain_text("first")


@pytest.mark.parametrize("size", [{"width": 1280, "height": 800}, PHONE], ids=["wide", "phone"])
def test_what_outlasts_a_reload_and_what_stays_in_view(page, ollama, size):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    page.set_viewport_size(size)
    light = background()
    page.click("#theme")
    dark = background()
    ollama.play([say(MARKDOWN)])
    send(page, "Go.")
    expect(answers(page)).to_have_count(1)
    page.fill("#composer textarea", "Half a th")
    page.reload()
    expect(page.locator("#composer textarea")).to_have_value("Half a th")
    assert light != dark == background()

    page.context.set_offline(True)
    expect(page.locator("#offline")).to_be_visible()
    page.evaluate("scrollToBottom()")
    expect(page.locator("#whose")).not_to_be_in_viewport()
    for part in ("#offline", "nav >> text=Inbox"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == size["width"]

    page.context.set_offline(False)
    visit(page, "chat?id=typo")
    expect(page.locator("main > .problem")).to_contain_text("no conversation")
    page.click("text=Begin a conversation with that name")
    expect(page.locator("#whose")).to_contain_text("A new conversation")
    assert (page.input_value("#composer textarea"), background()) == ("", dark)


@pytest.mark.parametrize("size", [{"width": 1280, "height": 800}, PHONE], ids=["wide", "phone"])
def test_the_machines_can_be_read_whole_and_by_group(page, desk, size):
    def readable_words():
        picture = page.locator("main svg")
        assert smallest_text(picture) >= 11.9
        assert misplaced_text(picture) == []
        assert page.evaluate("document.documentElement.scrollWidth") == size["width"]
        return " ".join(picture.text_content().split())

    run(desk, "lose")
    page.set_viewport_size(size)
    page.click("nav >> text=Machines")
    words = readable_words()
    for expected in ("the normal path", "at work", "A response is under way", "backing_off (1)"):
        assert expected in words
    expect(page.locator(".drawing.is-wider")).to_have_count(1 if size == PHONE else 0)
    page.click("#groups >> text=recovering")
    assert "Waiting before a new attempt" in readable_words()
    page.click("#edges > summary")
    expect(page.locator("#edges details", has_text="generating → backing_off")).to_contain_text("1")
    expect(page.locator("#edges")).not_to_contain_text("answered → completed")
    page.click("#machines >> text=refunds")
    words = readable_words()
    assert "That is more than the order cost." in words
    assert "orders from find_order" in words
    for name in ("call", "line"):
        page.click(f"#machines >> text={name}")
        assert "the normal path" in readable_words()


def test_machines_opens_on_one_that_was_used_and_keeps_a_task_file_apart(
    desk, chat, kept_in, tmp_path
):
    (task := tmp_path / "call.yaml").write_text(
        helpdesk.TASK.read_text().replace("name: refunds", "name: call")
    )
    chat.play([call(helpdesk.find_order, order_id="A-1"), say("Found.")])
    run(chat.agent(tools=helpdesk.TOOLS, task=task, store=kept_in), "Look.")
    with console_page("--store", kept_in) as page:
        page.click("nav >> text=Machines")
        expect(page.locator("#machines [aria-current]")).to_have_text("chat")

    tools = "--tools", ROOT / "tests" / "support" / "helpdesk.py"
    model = "--model", "chat:scripted", "--base-url", chat.base_url
    options = *model, *tools, "--task", task, "--store", kept_in
    with console_page(*options, PYTHONPATH=str(ROOT)) as page:
        for name, own, foreign in [
            ("task:call", "unseen", "running"),
            ("call", "running", "unseen"),
        ]:
            visit(page, "machines")
            page.get_by_role("link", name=name, exact=True).click()
            expect(page.locator("main svg")).to_contain_text("1 time")
            expect(page.locator("main svg")).to_contain_text(own)
            expect(page.locator("main svg")).not_to_contain_text(foreign)


def test_a_real_models_stream_reaches_the_page(real_ollama, tmp_path):
    model = "--model", f"ollama:{MODEL}", "--base-url", real_ollama.url
    tools = "--tools", ROOT / "examples" / "orders.py"
    with console_page(*model, *tools, "--store", tmp_path / "db") as page:
        page.evaluate(
            """() => {
                window.drafts = new Set();
                const note = () => all("#draft .markdown").forEach(x => drafts.add(x.textContent));
                new MutationObserver(note).observe(live, {childList: true, subtree: true});
            }"""
        )
        send(page, REFUND_REQUEST)
        expect(page.locator("#chat [data-question]")).to_contain_text(
            "49.00 euros", timeout=600_000
        )
        send(page, "yes")
        expect(page.locator(".ending .badge")).to_have_text(["completed"], timeout=600_000)
        expect(page.locator(".call", has_text="issue_refund").last).to_contain_text("Refunded 49")
        expect(answers(page).last).not_to_be_empty()
        answer = answers(page).last.text_content()
        drafts = [text.strip() for text in page.evaluate("[...drafts]")]
        assert any(text and answer.startswith(text) for text in drafts)


def test_a_waiting_chat_opens_at_its_quote_and_first_choice_on_a_phone(
    desk, ollama, kept_in, tmp_path
):
    def is_uncovered(part):
        above, own, below = (
            x.bounding_box() for x in (page.locator("nav"), part, page.locator("#composer"))
        )
        return above["y"] + above["height"] <= own["y"] <= below["y"] - own["height"]

    asking = helpdesk.make_asking(ollama.base_url, store=kept_in)
    for text in ("refund 1500", "yes"):
        run(asking, text, conversation="ticket-7")
    agent = helpdesk.agent_file(tmp_path, ollama.base_url, asks=True)
    with console_page("--agent", agent, "--store", kept_in) as page:
        page.set_viewport_size({"width": 375, "height": 667})
        visit(page, "")
        visit(page, "conversations")
        page.get_by_label("A conversation's id").fill("ticket-7")
        page.keyboard.press("Enter")
        page.wait_for_url("**/chat?id=ticket-7")
        assert is_uncovered(page.locator(".matter [data-fact=quote]"))
        assert is_uncovered(button(page, "approve"))
