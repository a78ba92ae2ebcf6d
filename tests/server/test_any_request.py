"""Whatever is sent, the answer is one that the OpenAPI document describes, and never a 500."""

import json
from contextlib import nullcontext, suppress
from unittest.mock import Mock

import pytest
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis.errors import Unsatisfiable
from schemathesis.checks import not_a_server_error
from schemathesis.core.control import SkipTest
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from raytrain.server.auth.openid import OpenId
from raytrain.spec import Spec
from raytrain.spec.overrides import with_override
from raytrain.spec.traits import keys_of
from tests.support.homes import finish

EXTREMES = (
    0,
    10**15,
    10**400,
    1e308,
    float("nan"),
    "",
    "\ud800",
    "x" * 4000,
    "/" + "é" * 300,
    ["/"],
    {"a": 1},
)
CHECKS = (not_a_server_error, status_code_conformance, response_schema_conformance)


def send(api, method, path, body):
    """As text, since a client library would refuse some of these."""
    headers = {"Content-Type": "application/json"}
    return api.request(method, path, content=json.dumps(body), headers=headers)


def fuzz(api, operation, mode, real_names, requests):
    @settings(max_examples=requests, phases=[Phase.generate])
    @given(operation.as_strategy(mode))
    def check(case):
        for name in real_names.keys() & case.path_parameters.keys():
            case.path_parameters[name] = real_names[name]  # a made-up one would never get past the 404
        case.call_and_validate(headers=dict(api.headers), checks=CHECKS)

    with suppress(SkipTest, Unsatisfiable) if mode.is_negative else nullcontext():  # nothing can be wrong
        check()


@pytest.mark.long
def test_schemathesis_finds_no_fault_in_any_route(
    api, home, store, values, as_user, pytestconfig, monkeypatch
):
    monkeypatch.setattr(OpenId, "_client", Mock(side_effect=OSError))  # or it would ask a made-up host
    as_user("ann")
    schema = schemathesis.openapi.from_asgi("/api/v1/openapi.json", api.app)
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) > 50
    for operation in sorted(operations, key=lambda each: each.method == "delete"):
        run = finish(home, store, api.post("/runs", json={"spec": values}).json()["id"])
        for mode in schemathesis.GenerationMode:
            fuzz(api, operation, mode, {"run": run, "user": "ann"}, pytestconfig.getoption("--requests"))


@pytest.mark.long
def test_an_extreme_value_of_any_spec_key_is_taken_or_refused(api, values):
    in_a_source = [
        ("data", "sources", 0, *key[2:]) for key in keys_of(Spec) if key[:2] == ("data", "sources")
    ]
    in_the_config = [("model", "config", name) for name in ("head_dim", "initializer_range", "rope_theta")]
    for key in (
        *(key for key in keys_of(Spec) if key[0] != "data" or len(key) == 2),
        *in_a_source,
        *in_the_config,
    ):
        for value in EXTREMES:
            answer = send(api, "POST", "/runs", {"spec": with_override(values, key, value)})
            assert answer.status_code in (201, 400), (key, str(value)[:20], answer.text[:300])
    assert api.get("/status").status_code == api.get("http://test/metrics").status_code == 200


@pytest.mark.parametrize("text", ["\ud800", "\0", "x" * 5000], ids=["half a pair", "NUL", "long"])
def test_odd_text_in_any_field_is_taken_or_refused(api, values, text):
    sweep = {"name": "s", "members": [{"overrides": {text: text}, "spec": values}]}
    for method, path, body in (
        ("POST", "/sweeps", sweep),
        ("POST", "/runs", {"spec": values, "owner": text}),
        ("POST", "/runs", {text: 1}),
        ("POST", "/drain", {"node": text}),
        ("POST", "/passes", {"path": text}),
        ("POST", "/session", {"token": text, "code": text}),
        ("POST", "/session/invitation", {"code": text, "name": "ann"}),
        ("POST", "/users", {"name": text}),
        ("POST", "/uploads/bundles", {"files": {text: "0" * 64}}),
        ("PATCH", "/settings", {"allowed": [f"/{text}"]}),
    ):
        answer = send(api, method, path, body)
        assert answer.status_code < 500, (path, answer.text[:300])


def test_every_error_has_the_same_shape(api):
    deep = api.post("/runs", content="[" * 10**6, headers={"Content-Type": "application/json"})
    answers = [api.get("/nowhere"), api.put("/status"), deep]
    assert [answer.status_code for answer in answers] == [404, 405, 400]
    assert all(answer.json()["error"] for answer in answers)
