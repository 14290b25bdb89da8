"""A real Chromium, for the tests of our two pages."""

import shutil
from contextlib import contextmanager

import pytest

_OFF_THE_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextmanager
def open_browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic", "--no-first-run", *_OFF_THE_NETWORK]
        browser = driver.chromium.launch(executable_path=program, args=flags)
        yield browser
        browser.close()


def watched_page(browser, **options):
    """A page, the addresses that it asks for, and its script errors and dialogs."""
    page, addresses, surprises = browser.new_page(**options), [], []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("pageerror", surprises.append)
    page.on("dialog", lambda dialog: (surprises.append(dialog.message), dialog.dismiss()))
    return page, addresses, surprises
