"""`edgellm serve --adapter`."""

import asyncio

import httpx
import lora
import pytest

from edgellm.server import process
from edgellm.server.app import open_app
from tests.api.test_lora import opened
from tests.server.servers import HI

pytestmark = pytest.mark.xdist_group("lora")
# Each route's own fields, and where its answer has the text.
ROUTES = {
    "chat/completions": ({"messages": HI, "max_tokens": 4}, lambda body: body["choices"][0]["message"]["content"]),
    "messages": ({"messages": HI, "max_tokens": 4}, lambda body: body["content"][0]["text"]),
    "responses": ({"input": HI, "max_output_tokens": 4}, lambda body: body["output"][0]["content"][0]["text"]),
    "completions": ({"prompt": "<user>Hi<assistant>", "max_tokens": 4}, lambda body: body["choices"][0]["text"]),
}


def test_an_adapter_is_listed_and_chosen_as_a_model(cli, monkeypatch):
    local, served = opened(), []
    names = {"bundle": None, "all": "all", "team/some": "some"}
    expected = {name: local.generate(HI, 4, temperature=0, adapter=own).text for name, own in names.items()}
    assert len(set(expected.values())) == 3

    async def use(models, options):
        with open_app(models, options) as app:
            client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")
            listed = (await client.get("/v1/models")).json()["data"]
            assert {each["id"]: each.get("parent") for each in listed} == {
                n: own and "bundle" for n, own in names.items()
            }
            assert (await client.get("/v1/models/team/some")).json() == listed[2]
            for route, (fields, text_of) in ROUTES.items():
                for name in (*names, None):
                    body = (await client.post(f"/v1/{route}", json=fields | {"model": name, "temperature": 0})).json()
                    assert (body["model"], text_of(body)) == (name or "bundle", expected[name or "bundle"])
            missing = await client.post("/v1/completions", json={"model": "some", "prompt": "a"})
            assert (missing.status_code, "has bundle, all, team/some, and no" in missing.text) == (404, True)
            served.extend(models)

    monkeypatch.setattr(process, "run", lambda models, _, options: asyncio.run(use(models, options)))
    flags = (f"--adapter={name}={lora.files() / own}" for name, own in names.items() if own)
    cli("serve", lora.files() / "bundle", *flags, "--device", "cpu", "--port", 0)
    assert served == ["bundle"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["sql"], "--adapter takes NAME=PATH"),
        (["=sql"], "--adapter takes NAME=PATH"),
        (["a=./b"], "both be served as a"),
        (["b=./c", "b=./d"], "both be served as b"),
        (["b=./gone"], "There is no folder './gone'"),
    ],
)
def test_a_slip_is_refused_before_any_model_compiles(cli, given, message):
    flags = (f"--adapter={each}" for each in given)
    assert message in cli("serve", "a", *flags, "--device", "cpu", "--port", 0, status=2).err
