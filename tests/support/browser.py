"""Debian's Chromium, and the checks that every page must pass in it."""

import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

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
