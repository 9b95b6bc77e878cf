import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=10_000)


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("SENNIT_CHROMIUM") or shutil.which("chromium")
    if not path:
        pytest.fail("These tests need Chromium. Put it on PATH, or set SENNIT_CHROMIUM to its path.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def window(browser):
    return browser.new_context(viewport={"width": 1280, "height": 800})


@pytest.fixture
def tab(window):
    """A new tab, in which any error, dialog or request for more than the page fails the test."""
    tab, faults = window.new_page(), []
    tab.on("pageerror", faults.append)
    tab.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    tab.on("console", lambda message: message.type == "error" and faults.append(message.text))
    tab.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
    yield tab
    tab.close()
    assert faults == []
