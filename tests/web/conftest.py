import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.live_server import until

expect.set_options(timeout=60_000)


@pytest.fixture(scope="session")
def chromium():
    return shutil.which("chromium") or pytest.skip("chromium is not installed")


@pytest.fixture(scope="module")  # Playwright's event loop must be gone before other tests' start
def browser(chromium):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


class Tab:
    """A page that keeps what its console was told, and acts as a user does."""

    def __init__(self, context):
        self.page, self.errors = context.new_page(), []
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.on("console", self._told)
        self.text, self.field = self.page.get_by_text, self.page.get_by_label

    def _told(self, message):
        if message.type == "error":
            self.errors.append(message.text)

    def open(self, route=""):
        self.page.goto(f"/#/{route}")

    def press(self, name, within="body"):
        part = self.page.locator(within)
        button, link = (
            part.get_by_role(role, name=name, exact=True) for role in ("button", "link")
        )
        button.or_(link).first.click()

    def fill(self, **values):
        for label, value in values.items():
            self.field(label.replace("_", " ").capitalize(), exact=True).fill(str(value))

    def drop(self, *paths):
        """Drags files from the disk onto the page's drop zone."""
        zone = self.page.locator(".dropzone")
        zone.scroll_into_view_if_needed()
        box, session = zone.bounding_box(), self.page.context.new_cdp_session(self.page)
        data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
        for step in ("dragEnter", "dragOver", "drop"):
            event = {"type": step, "x": box["x"] + 20, "y": box["y"] + 20, "data": data}
            session.send("Input.dispatchDragEvent", event)

    def download(self, name):
        with self.page.expect_download() as started:
            self.press(name)
        return Path(started.value.path()).read_bytes()

    def until(self, condition):
        """Playwright delivers events only during a call to it, hence the one for the title."""
        until(lambda: self.page.title() and condition())

    def has_status(self, status):
        expect(self.page.locator(".title .status")).to_have_text(status)

    def refusals(self):
        """Takes the statuses of refused requests, which Chromium reports as errors."""
        told, self.errors = self.errors, []
        return {int(error.partition("a status of ")[2][:3]) for error in told}

    @property
    def shown_id(self):
        return self.page.url.rpartition("/")[2]


@pytest.fixture
def tab(browser, server):
    """Any error in its console, a breach of the content policy included, fails the test."""
    with browser.new_context(base_url=server.url) as context:
        yield (tab := Tab(context))
        assert tab.errors == []
