"""Servers on a free port of 127.0.0.1: the real process, and one in a thread that has a scripted runner."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from functools import cached_property
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest import mock

import anthropic
import httpx
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from edgellm.server import process
from edgellm.server.app import open_app
from edgellm.server.options import ServerOptions
from tests.server.tiny_models import scripted_model

ROOT = Path(__file__).parents[2]
KEY = "the-key"
PATIENCE = 120  # seconds, after which a test has hung
HI = [{"role": "user", "content": "Hi"}]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.005)
    return found


class Clients:
    url: str

    @cached_property
    def http(self):
        headers = {"Authorization": f"Bearer {KEY}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False, verify=False)

    @cached_property
    def openai(self):
        """Both packages check each response against their own types."""
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True)

    @cached_property
    def lenient(self):
        """As users have it."""
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key=KEY, max_retries=0, _strict_response_validation=True)

    def chat(self, **fields):
        return self.http.post("/v1/chat/completions", json={"messages": HI, "max_tokens": 2} | fields)

    def metric(self, name, **labels):
        samples = (
            s for family in text_string_to_metric_families(self.http.get("/metrics").text) for s in family.samples
        )
        return sum(s.value for s in samples if s.name == f"edgellm_{name}" and labels.items() <= s.labels.items())

    def connect(self, receive_buffer=None):
        connection, address = socket.socket(), httpx.URL(self.url)
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(PATIENCE)
        connection.connect((address.host, address.port))
        return connection

    def send(self, path, body, receive_buffer=None):
        """The socket, with nothing read from it."""
        data, connection = json.dumps(body), self.connect(receive_buffer)
        headers = f"Host: test\r\nx-api-key: {KEY}\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
        connection.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\r\n{data}".encode())
        return connection


class Process(Clients):
    """`edgellm serve` on the CPU reference. It starts at once, and `url` waits for it."""

    def __init__(self, *arguments, python=(sys.executable, "-m", "edgellm"), cwd=ROOT, **variables):
        self.output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [*python, "serve", *arguments, "--port", 0]
        environment = os.environ | {"EDGELLM_API_KEY": KEY, "OMP_NUM_THREADS": "1"} | variables
        self.process = subprocess.Popen(
            list(map(str, command)), cwd=cwd, env=environment, stdout=self.output, stderr=self.output
        )

    @property
    def log(self):
        return Path(self.output.name).read_text()

    @cached_property
    def url(self):
        wait_until(lambda: "Serving at " in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        return self.log.split("Serving at ")[1].split()[0]

    def close(self):
        self.process.kill()
        self.process.wait()
        self.output.close()


class Scripted(Clients):
    def __init__(self, **options):
        self.model, self.runner = scripted_model()
        self.listener = process.bind("127.0.0.1", 0)
        self.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that a slow reader is soon felt
        self.listener.listen()
        self.url, self.server = process.url_of(self.listener), None
        self.thread = threading.Thread(target=asyncio.run, args=[self._serve(ServerOptions(KEY, **options))])
        self.thread.start()
        wait_until(lambda: self.server)

    async def _serve(self, options):
        with open_app({"chat": self.model}, options) as app:
            self.served = app.state.models["chat"]
            self.server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
            await self.server.serve([self.listener])

    def close(self):
        self.runner.release()
        self.server.should_exit = True
        self.thread.join()


@contextlib.contextmanager
def file_server(files):
    """Serves `files`, by path. A string is where to redirect to. Yields its origin, and the paths asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            found = files.get(self.path)
            self.send_response(404 if found is None else 302 if isinstance(found, str) else 200)
            if isinstance(found, str):
                self.send_header("Location", found)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(found if isinstance(found, bytes) else b"")

        def log_message(self, *_):
            """Quiet."""

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


@contextlib.contextmanager
def keeping_process_settings():
    """For `edgellm serve` inside the tests' own process."""
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGINT):
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        stack.enter_context(mock.patch.object(process, "gc"))
        yield
