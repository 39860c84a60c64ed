"""The console in a real Chromium, served by the real command, and the parts of its pages."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from devtools import browser
from tests.support import helpdesk

IN_A_BROWSER = [
    pytest.mark.live,
    pytest.mark.skipif(not browser.PROGRAM, reason="NOT TESTED IN A BROWSER: install chromium"),
]
expect.set_options(timeout=30_000)


@contextmanager
def console_page(*options, **variables):
    """Yield a page, which is on a new chat if the console has an agent.

    It must raise no error, and ask no other server for anything.
    """
    with (
        helpdesk.console_process(*options, **variables) as address,
        browser.chromium_page() as page,
    ):
        page.context.set_offline(False)
        page.address, page.posted, problems = address, [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda x: x.url.startswith((address, "data:")) or problems.append(x.url))
        page.on("request", lambda x: x.method == "POST" and page.posted.append(x.post_data_json))
        page.clock.install()
        page.goto(address)
        if (new_chat := page.get_by_text("New chat")).count():
            new_chat.click()
            page.wait_for_url("**/chat?*")
        yield page
        assert not problems


def in_thread(function, *arguments, **options):
    """Playwright has an event loop running in this one."""
    with ThreadPoolExecutor() as thread:
        return thread.submit(function, *arguments, **options).result()


def send(page, text):
    page.fill("#composer textarea", text)
    page.keyboard.press("Enter")


def answers(page):
    return page.locator(".run > .bubble.assistant .markdown")


def box(page, choice):
    return page.locator(f"[data-choice={choice}] textarea")


def button(page, choice):
    return page.locator(f"[data-choice={choice}] button")


def refusal(page, choice):
    return page.locator(f"[data-choice={choice}] .problem")


class Gate:
    """Holds the page's requests to an address for as long as it is shut.

    Its route is never removed: Playwright would drop a request that it has paused just then.
    """

    def __init__(self, page, address):
        self.page, self.held, self.is_shut = page, [], True
        page.route(address, lambda x: self.held.append(x) if self.is_shut else x.continue_())

    def first_held(self):
        while not self.held:
            self.page.wait_for_timeout(20)
        return self.held[0]
