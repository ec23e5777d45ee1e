import json

import pytest
from openapi_spec_validator import validate
from openapi_spec_validator.validation.exceptions import OpenAPIValidationError

from scripts.manual import openapi
from strongroom_host.broker.api.server import _SERVICES
from tests.shared import CHECKOUT

TEXT = (CHECKOUT / "docs/reference" / openapi.NAME).read_text()


def test_file_is_valid_openapi():
    validate(document := json.loads(TEXT))
    with pytest.raises(OpenAPIValidationError):
        validate(document | {"info": {}})


def test_file_has_each_unary_rpc_with_its_comment_and_roles():
    unary = {
        f"/{service.full_name}/{method.name}"
        for service in _SERVICES
        for method in service.methods
        if not method.client_streaming and not method.server_streaming
    }
    document = json.loads(TEXT)
    assert document["paths"].keys() == unary
    said = document["paths"]["/strongroom.v1.RunService/RunAgent"]["post"]["description"]
    assert said.startswith("Runs an agent and returns its result.")
    assert said.endswith("Who may call: caller.")
    fields = document["components"]["schemas"]["RunSpec"]["properties"]
    assert fields["taskJson"]["description"].startswith("JSON text")


def test_file_that_differs_from_the_protos_is_stale(tmp_path):
    (path := tmp_path / openapi.NAME).write_text(TEXT.replace("RunAgent", "Run"))
    assert openapi.stale(tmp_path) == {path: TEXT}
