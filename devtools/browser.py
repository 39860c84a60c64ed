"""A real headless Chromium, for the report and for Mermaid."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Page, sync_playwright

PROGRAM = shutil.which("chromium") or shutil.which("google-chrome")


@contextmanager
def chromium_page() -> Iterator[Page]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=PROGRAM)
        try:
            yield browser.new_page(viewport={"width": 1280, "height": 880}, offline=True)
        finally:
            browser.close()
