"""Debian's Chromium, and the checks that every page must pass in it."""

import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import servers

AXE = Path(sys.prefix) / "node_modules/axe-core/axe.min.js"
PHONE, DESKTOP = {"width": 360, "height": 740}, {"width": 1280, "height": 800}
_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_SERIOUS = """async (options) => (await axe.run({ resultTypes: ["violations"], ...options })).violations
    .filter(({ impact }) => impact === "serious" || impact === "critical")
    .map(({ id, nodes }) => `${id}: ${nodes[0].html} ${nodes[0].failureSummary}`)"""


@contextmanager
def chromium():
    program = servers.program("chromium")
    if not AXE.exists():
        pytest.skip("axe-core is not installed. Run: npm install --no-save --prefix .venv axe-core")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser:
        expect.set_options(timeout=30_000)
        yield browser


@contextmanager
def tab(browser, url, **options):
    """A new visitor. The block fails on any console error, and on any request to another host."""
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(base_url=url, viewport=DESKTOP, permissions=permissions, **options) as context:
        page = context.new_page()
        page.complaints = []
        page.on("console", lambda said: said.type in ("error", "warning") and page.complaints.append(said.text))
        page.on("pageerror", lambda error: page.complaints.append(str(error)))
        page.on("request", lambda sent: sent.url.startswith(url) or page.complaints.append(sent.url))
        yield page
        assert not page.complaints, page.complaints


def audit(page):
    """Light on a desktop. Then dark on a phone, for what colour and width can change."""
    page.evaluate(AXE.read_text())
    findings = page.evaluate(_SERIOUS, {})
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size(PHONE)
    rules = ["color-contrast", "link-in-text-block", "scrollable-region-focusable"]
    findings += page.evaluate(_SERIOUS, {"runOnly": rules})
    assert not findings, (page.url, findings)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], page.url
    page.emulate_media(color_scheme="light")
    page.set_viewport_size(DESKTOP)


def thin_out(page, selector):
    """An audit takes time for each element, so of many that are alike, two at each end stay."""
    page.eval_on_selector_all(selector, "alike => alike.slice(2, -2).forEach((one) => one.remove())")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def copied_by(page, name):
    press(page, name)
    expect(page.locator("#announcements")).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()
    page.wait_for_load_state()


def box(page, name):
    return page.get_by_role("textbox", name=name, exact=True)


def sign_in(page, token):
    """On the page for that."""
    page.get_by_label("API token").fill(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def excuse(page, text):
    """The browser logs each refusal and lost connection, also those that a test asks for."""
    page.complaints[:] = [one for one in page.complaints if text not in one]
