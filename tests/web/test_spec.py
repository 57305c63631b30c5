"""schemathesis makes requests from the OpenAPI document, valid and not."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from chatplate.services.publishing import publish_tools
from chatplate.services.registry import Registry
from chatplate.web.app import create_app
from tests.support.records import record

CHECKS = [status_code_conformance, content_type_conformance, response_schema_conformance]
# Half of the requests get past the 404.
KNOWN = {"owner": "owner", "name": "chatml", "version": "1", "proposal_id": 1, "tag": "stable"}


@pytest.mark.usefixtures("hub")
def test_no_request_gets_a_server_error_or_an_undocumented_answer(registry, bearer):
    record(registry, "owner/chatml")
    publish_tools(registry.store, "chatml", [{"name": "f"}], "test")
    app = create_app(Registry(registry.settings.model_copy(update={"rate_limit": 10**6})))
    schema = schemathesis.openapi.from_wsgi("/api/v1/openapi.json", app)
    assert schema.raw_schema["openapi"].startswith("3.1")
    for operation in (result.ok() for result in schema.get_all_operations()):
        headers = bearer("admin")  # a request may revoke it
        modes = [operation.as_strategy(generation_mode=mode) for mode in GenerationMode]

        @settings(max_examples=12, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(case=st.one_of(modes), is_known=st.booleans(), headers=st.just(headers))
        def check(case, is_known, headers):
            if is_known and case.path_parameters:
                case.path_parameters.update({key: KNOWN[key] for key in KNOWN.keys() & case.path_parameters.keys()})
            response = case.call(headers=headers)
            assert response.status_code < 500, response.text
            case.validate_response(response, checks=CHECKS)

        check()
