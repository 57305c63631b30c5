"""A browser, and the dashboard with no workers, served from this process so that a test can change its store."""

import threading

import pytest
from werkzeug.serving import make_server

from chatplate.services.registry import Registry
from chatplate.settings import Settings
from chatplate.web.app import create_app
from tests.support.browser import chromium, sign_in, tab
from tests.support.hub import QuietHandler
from tests.support.pages import make_token


class Site:
    def __init__(self):
        self.registry = Registry(Settings(bot_mode="approve", rate_limit=6000))
        self.token = make_token(self.registry, "admin")[1]
        self._server = make_server("127.0.0.1", 0, create_app(self.registry), True, request_handler=QuietHandler)
        self.url = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self.registry.store.engine.dispose()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def site():
    site = Site()
    yield site
    site.close()


@pytest.fixture
def page(browser, site):
    with tab(browser, site.url) as page:
        yield page


@pytest.fixture
def admin(page, site):
    page.goto("/sign-in")
    sign_in(page, site.token)
    return page
