"""The example's React page in Chromium, on the refund service behind a real server."""

import base64
import json
import shutil
import socket
import threading
from contextlib import ExitStack

import httpx2
import pytest
import uvicorn
from playwright.sync_api import expect

from devtools.browser import chromium_page
from devtools.local_model import MODEL
from devtools.local_node import npm
from examples import refund_service
from tests.support.front_ends import PDF, PNG
from turnstate.testing import call, http_error, say, stall

pytestmark = [pytest.mark.live, pytest.mark.timeout(300)]

QUESTION = "Refund 49.00 euros for order A-1042. Shall I go ahead? Reply yes to confirm."


def refunding(order="A-1042", cents=4900):
    return [call("find_order", order_id=order), call("issue_refund", order_id=order, cents=cents)]


class WatchedShop(refund_service.Shop):
    """Counts each payment, a repeated one too, and can be held up before it."""

    def __init__(self, books):
        super().__init__(books)
        self.paid, self.may_pay = [], threading.Event()
        self.may_pay.set()

    def pay(self, key, order_id, cents):
        self.may_pay.wait(60)
        self.paid.append(cents)
        super().pay(key, order_id, cents)


class Visitor:
    def __init__(self, page):
        self.page, self.log = page, page.get_by_role("log")
        self.box, self.alert = page.get_by_label("Message"), page.get_by_role("alert")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.box.fill(text)
        self.button("Send").click()

    def attach(self, name, content, type):
        file = {"name": name, "mimeType": type, "buffer": content}
        self.page.get_by_label("Attach").set_input_files(file)
        expect(self.button(f"Remove {name}")).to_be_visible()

    def sees(self, *texts):
        """Check that these are all the texts of the messages, once the page is at rest."""
        expect(self.log.locator("article > p")).to_have_text(list(texts))
        expect(self.button("Edit my last message")).to_be_visible()


@pytest.fixture(scope="module")
def built_page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example") / "page"
    built = shutil.ignore_patterns("node_modules", "dist", "package-lock.json")
    shutil.copytree(refund_service.PAGE.parent, folder, ignore=built)
    npm(folder, "install")
    npm(folder, "run", "build")
    return folder / "dist"


@pytest.fixture
def books(tmp_path):
    return WatchedShop(tmp_path / "books.db")


@pytest.fixture
def visit(built_page, books, tmp_path, monkeypatch):
    """Starts the service on a model, and returns a visitor on its page."""

    def visit(model, base_url, store=tmp_path / "runs.db"):
        monkeypatch.setattr(refund_service, "PAGE", built_page)
        monkeypatch.setenv("TURNSTATE_MODEL", model)
        monkeypatch.setenv("REFUNDS_BASE_URL", base_url)
        monkeypatch.setenv("REFUNDS_STORE", str(store))
        app = refund_service.create_app(books)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        page = stack.enter_context(chromium_page())
        page.context.set_offline(False)
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}/")
        return Visitor(page)

    errors = []
    expect.set_options(timeout=30_000)
    with ExitStack() as stack:
        yield visit
    assert errors == []


def test_an_upload_a_button_and_reloads(visit, chat, books, durable):
    chat.play([*refunding(), say("<b>Refunded.</b>")])
    ann = visit(chat.name, chat.base_url, durable)
    for file in (PNG, PDF):
        ann.attach(file.name, base64.b64decode(file.base64), file.type)
    ann.send("My vase broke.")
    ann.sees("My vase broke.", QUESTION)
    assert all(x.base64 in json.dumps(chat.requests[0].body) for x in (PNG, PDF))
    ann.page.reload()
    expect(ann.page.get_by_alt_text(PNG.name)).to_have_js_property("naturalWidth", 1)
    expect(ann.page.get_by_role("link", name=PDF.name)).to_have_attribute("href", PDF.url)
    ann.sees("My vase broke.", QUESTION)
    books.may_pay.clear()
    ann.button("Yes, refund").click()
    expect(ann.log).to_contain_text("Sending the money")
    ann.page.reload()
    expect(ann.log).to_contain_text("Sending the money")
    books.may_pay.set()
    ann.sees("My vase broke.", QUESTION, "<b>Refunded.</b>")
    assert books.paid == [4900]


def test_a_typed_yes_an_outage_and_a_retry(visit, chat, books):
    chat.play([*refunding(), http_error(401)])
    ann = visit(chat.name, chat.base_url)
    ann.send("Refund A-1042.")
    ann.sees("Refund A-1042.", QUESTION)
    ann.send("Yes, please.")
    expect(ann.alert).to_contain_text("The assistant could not finish.")
    expect(ann.button("Yes, refund")).to_have_count(0)
    chat.play(lambda request: say("Refunded."))
    ann.page.reload()
    ann.button("Retry").click()
    whole = ["Refund A-1042.", QUESTION, "Yes, please.", "Refunded."]
    ann.sees(*whole)
    ann.button("Answer again").click()
    expect(ann.alert).to_contain_text("An action was taken")
    ann.sees(*whole)
    assert (books.paid, len(chat.requests)) == ([4900], 1)


def test_stop_retry_answer_again_and_edit(visit, chat):
    steps = [stall(say("Let me think")), say("Which order?"), say("Which one?"), say("I see.")]
    chat.play(lambda request: steps.pop(0))
    ann = visit(chat.name, chat.base_url)
    ann.send("A refund.")
    expect(ann.log).to_contain_text("Let me think")
    ann.button("Stop").click()
    expect(ann.alert).to_contain_text("This was cancelled.")
    ann.sees("A refund.")
    ann.button("Retry").click()
    ann.sees("A refund.", "Which order?")
    ann.button("Answer again").click()
    ann.sees("A refund.", "Which one?")
    ann.button("Edit my last message").click()
    expect(ann.box).to_have_value("A refund.")
    ann.send("No refund.")
    ann.sees("No refund.", "I see.")
    ann.page.reload()
    ann.sees("No refund.", "I see.")


def test_a_refused_message_returns_to_the_box_and_an_unsent_one_is_retried(visit, chat):
    chat.play([say("Hello.")])
    ann = visit(chat.name, chat.base_url)
    ann.attach("notes.png", b"plain text", "image/png")
    ann.send("Hi.")
    expect(ann.alert).to_contain_text("A file must be a PNG")
    expect(ann.box).to_have_value("Hi.")
    expect(ann.log.locator("article")).to_have_count(0)
    ann.button("Remove notes.png").click()
    ann.page.context.set_offline(True)
    ann.button("Send").click()
    expect(ann.button("Retry")).to_be_visible()
    ann.page.context.set_offline(False)
    ann.button("Retry").click()
    ann.sees("Hi.", "Hello.")


def test_no_slip_pays_stops_or_joins_two_messages(visit, chat, books):
    may_answer, steps = threading.Event(), [*refunding(), say("Very well.")]
    chat.play(lambda request: may_answer.wait(60) and steps.pop(0))
    ann = visit(chat.name, chat.base_url)
    ann.send("Refund A-1042.")
    ann.button("Stop").dispatch_event("click", {"detail": 2})
    ann.box.press_sequentially("No, keep it.\n")
    may_answer.set()
    ann.sees("Refund A-1042.", QUESTION)
    expect(ann.button("Yes, refund")).to_be_disabled()
    ann.box.press("Tab")
    ann.page.keyboard.press("Enter")
    ann.sees("Refund A-1042.", QUESTION, "No, keep it.", "Very well.")
    expect(ann.log).to_contain_text("Declined by you")
    assert books.paid == []


@pytest.mark.parametrize(
    ("allow", "fate", "paid"), [(True, "Done", [25000]), (False, "Denied by a supervisor", [])]
)
def test_a_large_refund_waits_for_the_supervisor(visit, chat, books, allow, fate, paid):
    chat.play([*refunding("A-1043", 25000), say("It is decided.")])
    ann = visit(chat.name, chat.base_url)
    ann.send("Refund A-1043.")
    ann.button("Yes, refund").click()
    status = ann.page.get_by_role("status")
    expect(status).to_contain_text("A supervisor has to approve")
    ann.send("Any news?")
    expect(status).to_contain_text("Your message was not sent.")
    expect(ann.box).to_have_value("Any news?")
    expect(ann.log).not_to_contain_text("A call is waiting")
    cookies = {"user": refund_service.SUPERVISOR}
    address = ann.page.url.partition("#")[0]
    with httpx2.Client(base_url=address, cookies=cookies, trust_env=False) as desk:
        (run,) = desk.get("queue").json()
        assert books.paid == []
        desk.post(f"queue/{run['run_id']}/{run['waiting'][0]['id']}", json={"allow": allow})
    ann.button("Check again").click()
    expect(ann.log.locator("article > p").last).to_have_text("It is decided.")
    expect(ann.log.locator(".call span").last).to_have_text(fate)
    ann.page.reload()
    expect(ann.log.locator(".call span").last).to_have_text(fate)
    assert books.paid == paid


def test_a_real_models_answer_grows_on_the_page_and_outlasts_a_reload(visit, real_ollama):
    ann = visit(f"ollama:{MODEL}", real_ollama.url)
    ann.page.evaluate("""() => {
        window.drafts = new Set();
        const note = () => drafts.add(document.querySelector(".assistant > p")?.textContent);
        const changes = {subtree: true, childList: true, characterData: true};
        new MutationObserver(note).observe(document.body, changes);
    }""")
    ann.send("Hello! Who are you?")
    expect(ann.button("Answer again")).to_be_visible(timeout=240_000)
    texts = ann.log.locator("article > p").all_text_contents()
    drafts = ann.page.evaluate("[...drafts]")
    assert len([x for x in drafts if x and texts[1].startswith(x)]) > 1
    ann.page.reload()
    ann.sees(*texts)
