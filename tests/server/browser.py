"""Fixtures for the page: one Chromium for all tests, and a fresh profile for each.

A test file imports the ones that it needs, and `browser` with them.
"""

import contextlib
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.conftest import missing
from tests.server.helpers import PATIENCE

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 740}
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser(request):
    """For a module only: while Playwright's event loop runs, no test can call `asyncio.run`."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        missing(request, "Chromium on the PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=path, args=OFFLINE)
        with contextlib.closing(launched):
            yield launched


@pytest.fixture
def page(browser):
    """It fails a test in which a script throws, or the page breaks its own policy."""
    faults = []

    def note_violation(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    with contextlib.closing(browser.new_context(viewport=DESKTOP)) as context:
        context.set_default_timeout(PATIENCE * 1000)
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", note_violation)
        yield context.new_page()
    assert not faults


def address_of(served):
    return f"http://{urlsplit(served.url).netloc}/"


def visit(page, served):
    """Opens the page, and waits for its list of models."""
    page.goto(address_of(served))
    expect(page.locator("#model")).not_to_have_value("")
    return page
