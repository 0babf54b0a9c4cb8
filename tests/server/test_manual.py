"""The examples in docs/serving.md, and the recipe for an agent, run against the real process."""

import json
import shlex
import shutil
import subprocess

import pytest
import typer

from edgellm.cli import app
from tests.server.samples import Order, wav
from tests.server.servers import KEY, ROOT
from tests.test_docs import RECIPES, blocks, snippets

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("server")]
PAGE, URL = ROOT / "docs/serving.md", "http://127.0.0.1:8000"


def run_clients(page, server):
    names = {}
    for block in snippets(page, clients=True):
        exec(block.replace(URL, server.url).replace('"unused"', repr(KEY)), names)
    return names


def test_the_agent_calls_its_tool_and_answers(server):
    names = run_clients(RECIPES, server)
    assert names["chat"][2]["content"].isdigit()
    assert (names["reply"].tool_calls, type(names["reply"].content)) == (None, str)


def test_the_python_examples(server):
    names = run_clients(PAGE, server)
    assert Order.model_validate(names["parsed"].model_dump())
    assert names["message"].content[0].type == "text"


@pytest.mark.skipif(not shutil.which("curl"), reason="no curl")
def test_the_curl_examples(server, tmp_path):
    (tmp_path / "talk.wav").write_bytes(wav())
    lines = [line for block in blocks(PAGE, "sh") for line in block.replace("\\\n", "").splitlines()]
    commands = [shlex.split(line.replace(URL, server.url)) for line in lines if line.startswith("curl ")]
    more = ["--fail", "--silent", "--noproxy", "*", "-H", f"x-api-key: {KEY}"]
    chat, transcript = (json.loads(subprocess.check_output([*words, *more], cwd=tmp_path)) for words in commands)
    assert (chat["object"], transcript["usage"]["seconds"]) == ("chat.completion", 0.5)


def test_the_systemd_unit_has_the_commands_flags():
    (unit,) = blocks(PAGE, "ini")
    settings = dict(line.split("=", 1) for line in unit.splitlines() if "=" in line)
    _, name, *words = settings["ExecStart"].split()
    given = typer.main.get_command(app).commands[name].make_context(name, words).params
    assert given["drain_seconds"] < int(settings["TimeoutStopSec"])
