"""Fixtures for the page: one Chromium for all tests, and for each a new tab with nothing stored.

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
    """In the module's one profile, since a new one takes longer to open than most tests run."""
    if not browser.contexts:
        browser.new_context(viewport=DESKTOP).new_page()  # which keeps its window open
    context, origins = browser.contexts[0], set()
    with _watched(context) as opened:
        opened.on("framenavigated", lambda frame: origins.add(urlsplit(frame.url).netloc))
        yield opened
    session = context.new_cdp_session(context.pages[0])
    for each in filter(None, origins):
        stored = {"origin": f"http://{each}", "storageTypes": "all"}
        session.send("Storage.clearDataForOrigin", stored)
    session.detach()
    context.clear_permissions()


@pytest.fixture
def page_in_new_profile(browser):
    context = browser.new_context(viewport=DESKTOP)
    with contextlib.closing(context), _watched(context) as opened:
        yield opened


@contextlib.contextmanager
def _watched(context):
    """A new tab. It fails a test in which a script throws, or the page breaks its own policy."""
    faults, n_earlier = [], len(context.pages)

    def note_error(fault):
        faults.append(fault.error)

    def note_violation(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    context.set_default_timeout(PATIENCE * 1000)
    context.on("weberror", note_error)
    context.on("console", note_violation)
    yield context.new_page()
    for tab in context.pages[n_earlier:]:
        tab.close()
    context.remove_listener("weberror", note_error)
    context.remove_listener("console", note_violation)
    assert not faults


def address_of(served):
    return f"http://{urlsplit(served.url).netloc}/"


def visit(page, served):
    """Opens the page, and waits for its list of models."""
    page.goto(address_of(served))
    expect(page.locator("#model")).not_to_have_value("")
    return page
