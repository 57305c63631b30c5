import pytest

from chatplate.services import tokens
from chatplate.web.app import create_app


@pytest.fixture
def client(registry):
    return create_app(registry).test_client()


@pytest.fixture
def bearer(registry):
    def headers(scope="write"):
        with registry.store.write() as session:
            return {"Authorization": f"Bearer {tokens.create(session, 'test', scope, 'test')[1]}"}

    return headers
