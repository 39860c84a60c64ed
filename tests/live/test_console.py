"""Chatting and deciding in the console, in a real Chromium."""

import json

import pytest
from playwright.sync_api import expect

from tests.support import helpdesk
from tests.support.console_page import (
    IN_A_BROWSER,
    Gate,
    answers,
    box,
    button,
    console_page,
    refusal,
    send,
)
from tests.support.right_to_left import (
    ALICE,
    BOB,
    SHARES,
    as_it_should_look,
    as_laid_out,
    words_along,
)

pytestmark = IN_A_BROWSER


@pytest.fixture
def is_slow():
    return False


@pytest.fixture
def asks():
    return False


@pytest.fixture
def page(ollama, tmp_path, is_slow, asks):
    ollama.play(model := helpdesk.Obedient())
    (ledger := tmp_path / "ledger").touch()
    agent = helpdesk.agent_file(tmp_path, ollama.base_url, is_slow=is_slow, asks=asks)
    options = "--agent", agent, "--store", tmp_path / "db"
    with console_page(*options, HELPDESK_LEDGER=str(ledger)) as page:
        page.ledger, page.model = ledger, model
        yield page


def choices_sent(page):
    return [fields["choice"] for fields in page.posted if "choice" in fields]


def middle_of(locator):
    place = locator.bounding_box()
    return place["x"] + place["width"] / 2, place["y"] + place["height"] / 2


def tab_and_enter(page, box):
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")


def tap_below(page, box):
    expect(page.locator("#live")).not_to_have_class("moving")
    box.evaluate("box => box.scrollIntoView({block: 'center'})")
    place = box.bounding_box()
    page.mouse.click(place["x"] + place["width"] / 2, place["y"] + place["height"] + 25)


def stop_the_clock(page):
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 5)


def test_a_rules_refusal_an_approval_and_a_reload(page):
    send(page, "refund 9000")
    expect(page.locator(".call", has_text="forbidden")).to_contain_text("more than the order cost")
    expect(page.locator(".ending")).to_contain_text("completed")
    send(page, "refund 500")
    expect(page.locator(".matter")).to_contain_text("cents500")
    send(page, "Any news?")
    expect(page.locator("#outbox .problem")).to_contain_text("waits")
    expect(page.locator("#outbox pre")).to_have_text("Any news?")
    page.reload()
    page.fill("[data-choice=edit] textarea", '{"order_id": "A-1042"}')
    page.click("text=Edit and approve")
    expect(page.locator("[data-choice=edit] .problem")).to_contain_text("cents: Field required")
    page.click("[data-choice=approve] button")
    expect(page.locator("[data-choice=approve] .problem")).to_contain_text("undo your changes")
    page.reload()
    page.dblclick("[data-choice=approve] button")
    expect(answers(page).last).to_have_text("Refunded 500 cents.")
    expect(page.locator(".matter")).to_have_count(0)
    assert page.ledger.read_text() == "A-1042 500\n"


def test_a_lost_stream_is_taken_back_and_a_reload_picks_the_run_up(page):
    send(page, "stall <img src=x>")
    for _ in range(2):
        expect(page.locator("#draft")).to_contain_text("Hm.")
        expect(page.locator("#draft")).to_contain_text("Half an ans")
        page.reload()
    expect(page.locator("#chat .badge.bad")).to_have_text("lost")
    expect(page.locator("#chat")).not_to_contain_text("Half an ans")
    page.click("text=open the run")
    expect(page.locator("svg .node.lit text").first).to_have_text("generating")
    page.model.may_answer.set()
    expect(page.locator("svg .node.lit text").first).to_have_text("completed")
    expect(page.locator(".bubble.assistant").first).to_contain_text("You said: stall <img src=x>")


def test_a_doubt_is_settled_from_the_inbox(page):
    send(page, "refund 13")
    page.click("[data-choice=approve] button")
    expect(page.locator(".matter .badge")).to_have_text("unknown")
    page.click("nav >> text=Inbox")
    page.click(".rows a:has-text('issue_refund')")
    page.fill("[data-choice=applied] textarea", "Seen in the bank.")
    page.click("[data-choice=applied] button")
    expect(page.locator("h1 .badge")).to_have_text("completed")
    expect(page.locator("#troubles")).to_contain_text("a person said")
    assert page.ledger.read_text() == "A-1042 13\n"


def test_another_sites_page_cannot_read_it_or_act_even_with_the_address(page, chat):
    other = page.context.browser.new_page()
    other.goto(chat.base_url)
    attempts = """async address => {
        const body = new URLSearchParams({run: "r", conversation: "c", text: "refund 5"});
        await fetch(`${address}send`, {method: "POST", body, mode: "no-cors"}).catch(() => {});
        return fetch(`${address}runs`).then(x => x.text(), () => "unreadable");
    }"""
    assert other.evaluate(attempts, page.address) == "unreadable"
    page.click("nav >> text=Runs")
    expect(page.locator("main")).to_contain_text("No run fits.")


def test_a_button_that_has_just_come_under_the_pointer_takes_no_click(page):
    send(page, "refund 5")
    expect(button(page, "approve")).to_be_visible()
    stop_the_clock(page)
    page.reload()
    page.mouse.click(*middle_of(button(page, "approve")))
    page.clock.run_for(1000)
    page.evaluate("replaceContent('<p>One more line.</p>' + live.innerHTML)")
    page.mouse.click(*middle_of(button(page, "approve")))
    page.clock.run_for(1000)
    page.click(".call > summary >> nth=0")
    expect(page.locator("#live")).to_have_class("moving")
    page.clock.run_for(1000)
    button(page, "cancel").click()
    page.click("text=Go back")
    expect(page.locator("#live")).to_have_class("moving")
    page.clock.resume()
    button(page, "deny").click()
    expect(answers(page).last).to_contain_text("Denied")
    assert (choices_sent(page), page.ledger.read_text()) == (["deny"], "")


@pytest.mark.parametrize(("width", "go_on"), [(1280, tab_and_enter), (390, tap_below)])
def test_what_follows_a_box_is_its_own_button(page, width, go_on):
    def decide(choice, text):
        box(page, choice).fill(text)
        go_on(page, box(page, choice))

    page.set_viewport_size({"width": width, "height": 800})
    send(page, "refund 500")
    decide("deny", "It came after all.")
    expect(answers(page).last).to_contain_text("The reason: It came after all.")
    send(page, "refund 500")
    decide("edit", '{"order_id": "A-1042", "cents": 13}')
    decide("applied", "Seen in the bank.")
    expect(answers(page).last).to_contain_text("Seen in the bank.")
    send(page, "export")
    decide("result", "file.csv\n")
    expect(answers(page).last).to_have_text("file.csv")
    send(page, 'split {"route": ["nobody"], "amounts": {}}')
    button(page, "approve").click()
    expect(page.locator(".matter .badge")).to_have_text("in doubt")
    decide("applied", '{"paid": []}')
    expect(page.locator(".matter")).to_have_count(0)
    assert choices_sent(page) == ["deny", "edit", "applied", "result", "approve", "applied"]
    assert page.ledger.read_text() == "A-1042 13\nnobody\n"
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_no_choice_is_taken_while_another_choices_box_holds_text(page):
    def try_all_but(choice, text, label):
        box(page, choice).fill(text)
        others = page.locator(f".act:not([data-choice={choice}])").all()
        assert len(others) >= 2
        for other in others:
            other.locator("button").press("Enter")
            expect(other.locator(".problem")).to_contain_text(f"the box for “{label}”")
        page.click(f"[data-choice={choice}] [type=reset]")

    send(page, "refund 13")
    try_all_but("deny", "No.", "Deny")
    try_all_but("edit", '{"order_id": "A-1042", "cents": 1}', "Edit and approve")
    button(page, "approve").click()
    try_all_but("applied", "Seen.", "It happened")
    button(page, "applied").click()
    expect(page.locator(".ending")).to_contain_text("completed")
    send(page, "export")
    try_all_but("result", "file.csv", "Give the result")
    try_all_but("error", "It broke.", "It had no effect")
    assert (choices_sent(page), page.ledger.read_text()) == (["approve", "applied"], "A-1042 13\n")


def test_what_is_typed_for_one_call_stays_with_it(page):
    send(page, f"split {json.dumps([{'route': [name], 'amounts': {}} for name in 'ab'])}")
    box(page, "deny").nth(1).fill("Not b.")
    button(page, "approve").first.click()
    expect(refusal(page, "approve").first).to_contain_text("of another call")
    box(page, "edit").first.fill('{"route": ["c"], "amounts": {}}')
    button(page, "edit").first.click()
    expect(box(page, "deny")).to_have_count(1)
    expect(box(page, "deny")).to_have_value("Not b.")
    box(page, "deny").press("Home")
    page.evaluate("refresh({wantsAll: true})")
    page.keyboard.type("No. ")
    page.keyboard.press("Tab")
    page.evaluate("refresh({wantsAll: true})")
    page.keyboard.press("Enter")
    expect(answers(page).last).to_contain_text("The reason: No. Not b.")
    assert page.ledger.read_text() == "c\n"


@pytest.mark.parametrize(
    ("steps", "choice", "subject"),
    [
        (["refund 5"], "cancel", ""),
        (["refund 13", "approve"], "not-applied", "issue_refund"),
        (["export"], "error", "export"),
        (['split {"route": ["nobody"], "amounts": {}}', "approve"], "not-applied", "nobody"),
    ],
)
def test_a_choice_that_repeats_a_write_or_cancels_asks_once_more(page, steps, choice, subject):
    text, *earlier = steps
    send(page, text)
    for each in earlier:
        button(page, each).click()
    dialog = page.locator("#confirmation")
    for key in ("Enter", "Escape"):
        button(page, choice).press("Enter")
        expect(dialog).to_be_visible()
        expect(dialog.locator(".subject")).to_contain_text(subject)
        page.keyboard.press(key)
        expect(dialog).to_be_hidden()
    stop_the_clock(page)
    button(page, choice).press("Enter")
    page.mouse.click(*middle_of(dialog.locator("[value=yes]")))
    expect(dialog).to_be_visible()
    assert choices_sent(page) == earlier
    page.clock.resume()
    with page.expect_response("**/act") as answered:
        dialog.locator("[value=yes]").dblclick()
    assert (answered.value.status, choices_sent(page)) == (204, [*earlier, choice])


def test_approving_a_write_again_that_may_have_happened_asks_once_more(page):
    send(page, text := 'split {"route": ["nobody"], "amounts": {}}')
    button(page, "approve").click()
    expect(page.locator(".matter .badge")).to_have_text("in doubt")
    send(page, text)
    button(page, "approve").click()
    expect(page.locator("#confirmation")).to_contain_text("may repeat it")
    page.keyboard.press("Escape")
    box(page, "edit").fill('{"route": ["somebody"], "amounts": {}}')
    button(page, "edit").click()
    expect(page.locator("#confirmation .subject")).to_contain_text("somebody")
    assert page.ledger.read_text() == "nobody\n"


def test_an_edit_that_changes_nothing_is_not_recorded_as_one(page):
    send(page, "refund 500")
    button(page, "edit").click()
    expect(refusal(page, "edit")).to_contain_text("Change the arguments first")
    expect(box(page, "edit")).to_be_focused()
    assert choices_sent(page) == []
    box(page, "edit").fill('{"cents":500, "order_id":"A-1042"}')
    button(page, "edit").click()
    expect(answers(page).last).to_have_text("Refunded 500 cents.")
    expect(page.locator("#chat .badge", has_text="edited")).to_have_count(0)


def test_one_choice_is_under_way_at_a_time(page):
    gate = Gate(page, "**/act")
    send(page, "refund 5")
    button(page, "deny").dblclick()
    page.evaluate("refresh({wantsAll: true})")
    for choice in ("deny", "approve"):
        expect(button(page, choice)).to_be_disabled()
        button(page, choice).press("Enter")
    expect(button(page, "cancel")).to_be_enabled()
    gate.first_held().continue_()
    expect(answers(page).last).to_contain_text("Denied")
    assert (choices_sent(page), page.ledger.read_text()) == (["deny"], "")


@pytest.mark.parametrize("is_slow", [True])
def test_messages_to_an_agent_that_is_slow_to_start_stay_apart_and_in_order(page, tmp_path):
    texts = ["Hello", "What time is it?", "Hello"]
    page.click("#composer textarea")
    for text in texts:
        page.keyboard.type(f"{text}\n\n")
    page.keyboard.type("Half a th")
    expect(page.locator(".bubble.user:visible pre")).to_have_text(texts)
    (tmp_path / "may-start").touch()
    expect(answers(page)).to_have_text([f"You said: {text}" for text in texts])
    expect(page.locator("#outbox .bubble")).to_have_count(0)
    assert page.input_value("#composer textarea") == "Half a th"


def test_a_message_whose_answer_was_lost_is_sent_again_and_runs_once(page):
    gate = Gate(page, "**/send")
    page.click("#composer textarea")
    page.keyboard.type("One\nTwo\nThr")
    expect(page.locator("#outbox .bubble")).to_have_count(2)
    gate.first_held().fetch()
    gate.is_shut = False
    gate.first_held().abort()
    expect(page.locator("#outbox .problem")).to_contain_text(["does not answer", "before this one"])
    for left in (1, 0):
        page.locator("#outbox .again").first.click()
        expect(page.locator("#outbox .bubble")).to_have_count(left)
    expect(answers(page)).to_have_text(["You said: One", "You said: Two"])
    assert page.input_value("#composer textarea") == "Thr"


def test_a_poll_that_hangs_holds_up_no_refusal_and_is_given_up(page):
    send(page, "refund 5")
    expect(button(page, "approve")).to_be_visible()
    polls = Gate(page, "**/chat?*")
    polls.first_held()
    stop_the_clock(page)
    send(page, "Any news?")
    expect(page.locator("#outbox .problem")).to_contain_text("waits")
    page.clock.run_for(15_000)
    expect(page.locator("#offline")).to_be_visible()
    polls.is_shut = False
    page.clock.run_for(15_000)
    page.clock.resume()
    expect(page.locator("#offline")).to_be_hidden()


def test_right_to_left_strings_keep_their_places(page):
    def looks_right(locator):
        return as_laid_out(locator) == as_it_should_look(locator.text_content())

    send(page, f"split {json.dumps(SHARES)}")
    expect(page.locator(".matter")).to_be_visible()
    shown = page.locator(".call .line, .matter dd pre").all()
    assert list(map(looks_right, shown)) == [True] * 3
    page.click("nav >> text=Inbox")
    assert looks_right(page.locator(".rows .line").first)
    page.click(".rows a")
    edit, words = box(page, "edit"), [ALICE, BOB, "100", "900"]
    assert words_along(edit, words) == [ALICE, BOB, ALICE, "100", BOB, "900"]
    edit.press("End")
    for _ in "900}}":
        page.keyboard.press("Backspace")
    page.keyboard.type(f'100, "{BOB} {ALICE}": 900}}}}')
    assert words_along(edit, words)[2:] == [ALICE, "100", BOB, "100", ALICE, BOB, "900"]
    tab_and_enter(page, edit)
    expect(page.locator("h1 .badge")).to_have_text("completed")
    assert json.loads(page.posted[-1]["value"])["amounts"] == {
        ALICE: 100,
        BOB: 100,
        f"{BOB} {ALICE}": 900,
    }


@pytest.mark.parametrize(("start", "key"), [("Home", "Delete"), ("End", "Backspace")])
def test_the_marks_in_a_box_do_not_stop_a_key_that_deletes(page, start, key):
    send(page, "export")
    box(page, "result").fill(text := json.dumps([ALICE, BOB], ensure_ascii=False))
    page.keyboard.press(start)
    for _ in range(len(text) + 4):
        page.keyboard.press(key)
    assert box(page, "result").input_value() == ""


@pytest.mark.parametrize("asks", [True])
def test_a_typed_yes_pays_once_the_question_has_been_shown(page):
    question = page.locator("#chat [data-question] pre")
    send(page, "refund 5")
    expect(question).to_have_text(helpdesk.QUESTION.format(5))
    page.keyboard.press("Enter")
    send(page, "yes, but not yet")
    expect(answers(page).last).to_contain_text("You said: yes, but not yet")
    assert page.ledger.read_text() == ""

    # The page has not heard of the next question when the yes is typed.
    is_cut_off = True
    page.route("**/chat?*", lambda x: x.abort() if is_cut_off else x.continue_())
    send(page, "refund 7")
    while "data-question=" not in page.request.get(page.url).text():
        page.wait_for_timeout(50)
    send(page, "yes")
    expect(page.locator("#outbox .problem")).to_contain_text("before the question was shown")
    is_cut_off = False
    expect(question).to_have_text(helpdesk.QUESTION.format(7))
    assert page.ledger.read_text() == ""
    page.click("text=Discard")
    send(page, "Yes, please.")
    expect(answers(page).last).to_contain_text("Refunded 7 cents.")
    expect(page.locator("#chat .bubble.user pre").last).to_have_text("Yes, please.")
    in_order = page.locator(".run").last.locator("> .bubble, > .call")
    expect(in_order).to_contain_text(
        ["Shall I go ahead?", "Yes, please.", "issue_refund", "Refunded"]
    )
    assert page.ledger.read_text() == "A-1042 7\n"


@pytest.mark.parametrize("asks", [True])
def test_each_role_takes_a_press_of_its_own_and_another_persons_name(page):
    def choice(label):
        return page.get_by_role("button", name=label, exact=True)

    send(page, "refund 3000")
    choice("Confirm").dblclick()
    expect(choice("Approve as supervisor")).to_be_visible()
    page.keyboard.press("Enter")
    page.fill("#decider", "Ann <b>")
    page.keyboard.press("Enter")
    page.click("nav >> text=Inbox")
    page.fill("[name=needs]", "user")
    page.keyboard.press("Enter")
    expect(page.locator("#live")).to_contain_text("Nothing waits for the role 'user'.")
    page.fill("[name=needs]", "head office")
    page.keyboard.press("Enter")
    page.click(".rows a:has-text('needs supervisor, head office')")
    choice("Approve as supervisor").dblclick()
    expect(page.locator(".matter")).to_contain_text("approved by Ann <b> as supervisor")
    page.keyboard.press("Enter")
    assert (choices_sent(page), page.ledger.read_text()) == (["approve", "approve"], "")
    choice("Approve as head office").click()
    expect(refusal(page, "approve")).to_contain_text("Ann <b>")
    page.fill("#decider", "Bob")
    choice("Approve as head office").click()
    expect(page.locator("h1 .badge")).to_have_text("completed")
    expect(page.locator("#conversation")).to_contain_text("approved by Bob as head office")
    assert page.ledger.read_text() == "A-1042 3000\n"
