"""The dashboard through Flask's test client."""

import html
import re

from chatplate.services import tokens
from chatplate.web.app import create_app


def text_of(response):
    """What a reader sees."""
    return html.unescape(re.sub(r"<[^>]*>", "", response.text))


def field(response, name):
    return html.unescape(re.search(rf'name="{name}" value="([^"]*)"', response.text)[1])


def make_token(registry, scope):
    with registry.store.write() as session:
        row, token = tokens.create(session, "tester", scope, "test")
        return row.id, token


class Visitor:
    def __init__(self, registry, scope=None):
        self.client = create_app(registry).test_client()
        self.get = self.client.get
        if scope:
            self.token_id, self.token = make_token(registry, scope)
            assert self.send("/sign-in", token=self.token).status_code == 303

    def csrf(self):
        return field(self.get("/sign-in"), "csrf")

    def send(self, path, **fields):
        return self.client.post(path, data={"csrf": self.csrf(), **fields})

    def read(self, path):
        response = self.get(path, follow_redirects=True)
        assert response.status_code == 200, text_of(response)
        return text_of(response)
