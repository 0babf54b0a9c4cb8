"""Schemathesis, seeded, sends what the server's OpenAPI document allows and what it forbids. None may give a 5xx."""

import os
from collections import Counter

import hypothesis
import pytest
import schemathesis
from hypothesis import strategies as st

from tests.server.samples import wav
from tests.server.servers import KEY, PATIENCE

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("server")]
EXAMPLES = 400 if os.environ.get("EDGELLM_TEST_SLOW") else 6  # of each route, valid and then invalid
# The field that keeps an answer short.
ROUTES = {
    "/v1/chat/completions": "max_completion_tokens",
    "/v1/completions": "max_tokens",
    "/v1/responses": "max_output_tokens",
    "/v1/messages": "max_tokens",
    "/v1/messages/count_tokens": None,
    "/v1/embeddings": None,
    "/v1/rerank": None,
    "/v1/audio/transcriptions": None,
    "/v1/audio/translations": None,
    "/v1/audio/transcriptions/live": None,
    "/v1/audio/speech": "max_frames",
    "/v1/models/{name}": None,
}
SELDOM_RIGHT = [
    ["model"],
    ["logit_bias", "regex", "best_of", "top_logprobs", "language", "voice", "prompt_name", "dimensions"],
    ["tools", "tool_choice"],
]
HEADERS = {"x-api-key": KEY}


@pytest.fixture(scope="module")
def schema(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json", headers=HEADERS)


def test_every_route_that_takes_input_is_listed(schema):
    assert set(schema.raw_schema["paths"]) - set(ROUTES) == {"/v1/models", "/health", "/metrics"}


def steer(body, limit, depth):
    """Some fields are nearly always refused when random. Leaving more of them out takes a request further in."""
    if limit and type(body.get(limit) or 3) is int and (body.get(limit) or 3) > 2:
        body[limit] = 2
    for name in [name for names in SELDOM_RIGHT[:depth] for name in names]:
        body.pop(name, None)
    if depth and "file" in body:
        body |= {"file": wav(0.1), "temperature": 0.5}


@pytest.mark.parametrize("path", ROUTES)
def test_no_request_gives_a_5xx(server, schema, path):
    operation, statuses = schema[path]["GET" if "{" in path else "POST"], Counter()
    modes = schemathesis.GenerationMode
    for mode in [modes.POSITIVE] if "{" in path else modes:  # no name is invalid

        @hypothesis.seed(17)
        @hypothesis.settings(
            max_examples=EXAMPLES, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
        )
        @hypothesis.given(operation.as_strategy(generation_mode=mode), st.integers(0, 3))
        def check(case, draw):
            if isinstance(case.body, dict):
                steer(case.body, ROUTES[path], depth=3 - draw)
            response = case.call(headers=HEADERS, timeout=PATIENCE)
            statuses[response.status_code] += 1
            assert response.status_code < 500, response.text

        check()
    print(path, dict(statuses))
    assert statuses.total() >= EXAMPLES
    assert sum(server.metric("requests_total", status=status) for status in ("500", "503")) == 0  # nor in mid-stream
