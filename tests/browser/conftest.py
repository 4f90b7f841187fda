import os
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.stage import Stage, launch_chromium, launch_firefox
from tests.browser.user import DESKTOP, User
from tests.support.service import Serve

# The hash of `body {}`, a style that Playwright adds before a screenshot in Firefox, and the page's policy refuses.
_SCREENSHOT_STYLE = "YjaKGiklmzC6wjXA513HAMmzus8VE61XCOT+SmwNZWA="


@pytest.fixture(scope="session")
def playwright():
    expect.set_options(timeout=20_000)
    with sync_playwright() as running:
        yield running


@pytest.fixture(scope="session")
def chromium(playwright):
    with launch_chromium(playwright) as browser:
        yield browser


@pytest.fixture(scope="module")
def firefox(playwright):
    with launch_firefox(playwright) as browser:
        yield browser


@pytest.fixture(scope="session")
def sapling():
    with Serve("--threads", 1, "--ctx-size", 2048) as service:
        yield service


@pytest.fixture(scope="session")
def shared_stage():
    with Stage() as stage:
        yield stage


@pytest.fixture
def stage(shared_stage):
    yield shared_stage
    shared_stage.reset()


@pytest.fixture
def visit(request):
    """Opens the page as a new user. Afterwards it must have raised no error and asked for no other address."""
    contexts, faults = [], []

    def visit(url, device=DESKTOP, browser="chromium", within=None, **options):
        context = request.getfixturevalue(browser).new_context(**device | options)
        contexts.append(context)
        allowed = (within or url, "blob:")
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        context.on("request", lambda sent: sent.url.startswith(allowed) or faults.append(sent.url))
        return User(context, url)

    yield visit
    for context in contexts:
        context.close()
    assert not [fault for fault in faults if _SCREENSHOT_STYLE not in str(fault)]


@pytest.fixture
def picture(request):
    """With SCREENSHOTS=FOLDER, keeps a picture of each state that is checked for accessibility."""

    def picture(page, name):
        if folder := os.environ.get("SCREENSHOTS"):
            # To hide the caret takes an inline style, which the page's policy forbids.
            page.screenshot(path=Path(folder) / f"{request.node.name}-{name}.png", caret="initial")

    return picture
