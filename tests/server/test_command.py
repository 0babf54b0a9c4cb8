"""`edgellm serve` itself: its flags, its warning, and SIGTERM."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgellm.cli.serve import _names
from edgellm.server import process
from edgellm.server.options import ServerOptions
from tests.server.servers import HI, KEY, ROOT, Clients, keeping_process_settings, wait_until
from tests.server.tiny_models import bundle_of, scripted_model


def needs_models(test):
    return pytest.mark.long(pytest.mark.xdist_group("server")(test))


def test_other_commands_import_no_web_framework():
    script = "import sys, edgellm.cli; print({'fastapi', 'starlette', 'uvicorn', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "set()\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a/b", "a/b"], "both be served as a/b"),
        (["a", "b", "--name", "c"], "2 models and 1 of --name"),
        (["a", "--api-key", ""], "The API key is empty"),
        (["a", "--max-queue", "-1"], "--max-queue must be"),
        (["a", "--port", "65536"], "--port must be"),
        (["a", "--allow-origin", "localhost:3000"], "--allow-origin takes a scheme"),
        (["a", "--allow-images-from", "*"], "--allow-images-from takes a scheme"),
        (["a", "--allow-images-from", "file://localhost"], "--allow-images-from takes a scheme"),
    ],
)
def test_a_slip_in_the_flags_is_refused_before_any_model_loads(cli, arguments, message):
    assert message in cli("serve", *arguments, status=2).err


def test_a_port_in_use_is_refused_before_any_model_loads(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in cli("serve", "a", "--port", taken.getsockname()[1], status=2).err


@needs_models
def test_a_compiles_flags_are_refused_for_bundles_alone(cli):
    assert "compiled already" in cli("serve", bundle_of("chat"), "--max-batch", 2, status=2).err


def test_a_model_is_named_by_its_hub_id_or_its_folder(tmp_path, monkeypatch):
    (tmp_path / "out/small").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert _names(["maker/model", "out/small/", "."], None) == ["maker/model", "small", tmp_path.name]


def test_it_warns_only_when_exposed_with_no_key():
    hosts = ["127.0.0.1", "::1", "0.0.0.0", "::"]
    assert [bool(process.exposure_warning(host, ServerOptions())) for host in hosts] == [False, False, True, True]
    assert not any(process.exposure_warning(host, ServerOptions(KEY)) for host in hosts)


@needs_models
@pytest.mark.parametrize("in_time", [True, False])
def test_sigterm_drains(cli, monkeypatch, in_time):
    """The command runs in this process, so that its steps can be held until it has stopped listening."""
    (model, runner), client, listeners, bind = scripted_model(), Clients(), [], process.bind
    monkeypatch.setattr(sys.modules["edgellm.cli.serve"], "open_model", lambda *_, **__: model)
    monkeypatch.setattr(process, "bind", lambda *given: listeners.append(bind(*given)) or listeners[0])
    runner.held = True

    def use():
        wait_until(lambda: listeners and listeners[0].getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
        client.url = process.url_of(listeners[0])
        try:
            with client.send("/v1/chat/completions", {"messages": HI, "max_tokens": 20}) as connection:
                wait_until(lambda: runner.requests)
                os.kill(os.getpid(), signal.SIGTERM)
                wait_until(lambda: listeners[0].fileno() < 0)
                if in_time:
                    runner.release()
                return b"".join(iter(lambda: connection.recv(2**16), b""))
        finally:
            runner.release()

    with keeping_process_settings(), ThreadPoolExecutor() as pool:
        response = pool.submit(use)
        cli("serve", "maker/model", "--port", 0, "--api-key", KEY, "--drain-seconds", 600 * in_time)
    assert client.url.startswith("http://127.0.0.1:")
    assert (b'"content":"' + b"." * 20 + b'"' if in_time else b"HTTP/1.1 503") in response.result()
    assert model._session.closed
