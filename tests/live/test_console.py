"""The console in a real Chromium, served by the real command."""

import pytest
from playwright.sync_api import expect

from devtools import browser
from tests.support import helpdesk

pytestmark = [
    pytest.mark.live,
    pytest.mark.skipif(not browser.PROGRAM, reason="NOT TESTED IN A BROWSER: install chromium"),
]
expect.set_options(timeout=30_000)


@pytest.fixture
def page(ollama, tmp_path):
    ollama.play(model := helpdesk.Obedient())
    (ledger := tmp_path / "ledger").touch()
    options = "--agent", helpdesk.agent_file(tmp_path, ollama.base_url), "--store", tmp_path / "db"
    with (
        helpdesk.console_process(*options, HELPDESK_LEDGER=str(ledger)) as address,
        browser.chromium_page() as page,
    ):
        page.context.set_offline(False)
        page.address, page.ledger, page.model, problems = address, ledger, model, []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda x: x.url.startswith((address, "data:")) or problems.append(x.url))
        page.goto(address)
        page.click("text=New chat")
        yield page
        assert not problems


def send(page, text):
    page.fill("#composer textarea", text)
    page.keyboard.press("Enter")


def answers(page):
    return page.locator("#chat > .bubble.assistant pre")


def test_a_rules_refusal_an_approval_and_a_reload(page):
    send(page, "refund 9000")
    expect(page.locator(".call", has_text="forbidden")).to_contain_text("more than the order cost")
    expect(page.locator(".ending")).to_contain_text("completed")
    send(page, "refund 500")
    expect(page.locator(".matter")).to_contain_text("cents500")
    send(page, "Any news?")
    expect(page.locator("#composer .problem")).to_contain_text("waits")
    assert page.input_value("#composer textarea") == "Any news?"
    page.reload()
    page.fill("[data-choice=edit] textarea", '{"order_id": "A-1042"}')
    page.click("text=Edit and approve")
    expect(page.locator("[data-choice=edit] .problem")).to_contain_text("cents: Field required")
    page.click("[data-choice=approve] button")
    expect(page.locator("[data-choice=approve] .problem")).to_contain_text("changed the arguments")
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
    expect(page.locator("svg .node.lit").first).to_have_text("generating")
    page.model.may_answer.set()
    expect(page.locator("svg .node.lit").first).to_have_text("completed")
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
    expect(approve := page.locator("[data-choice=approve] button")).to_be_enabled()
    page.evaluate(
        """() => {
          const content = live.innerHTML;
          replaceContent("");
          replaceContent(content);
          document.querySelector("[data-choice=approve] button").click();
        }"""
    )
    expect(approve).to_be_enabled()
    assert page.ledger.read_text() == ""
    approve.click()
    expect(answers(page).last).to_have_text("Refunded 5 cents.")
