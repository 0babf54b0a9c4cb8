"""The server's process: its socket, uvicorn, and the signals that drain it."""

from __future__ import annotations

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import sys
from collections.abc import Mapping

import uvicorn

from edgellm.api.model import Model
from edgellm.base.options import check_integer
from edgellm.errors import EdgeLLMError
from edgellm.server.app import open_app
from edgellm.server.options import ServerOptions

# The driver gives up the GIL at each call into CUDA. With Python's 5 ms, a thread that renders a long chat template
# could then keep it for longer than a decode step.
SWITCH_SECONDS = 0.0002


def bind(host: str, port: int) -> socket.socket:
    """It does not listen yet, so clients are refused until the models have loaded."""
    check_integer("--port", port, 0, 65535)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)  # asyncio turns Nagle's algorithm off only if it is named TCP
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from None
    return listener


def run(models: Mapping[str, Model], listener: socket.socket, options: ServerOptions) -> None:
    """Until SIGTERM or SIGINT, and then until the requests in progress have ended. It closes the models."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("uvicorn.access").setLevel(logging.INFO)
    sys.setswitchinterval(SWITCH_SECONDS)
    asyncio.run(_serve(models, listener, options))


async def _serve(models: Mapping[str, Model], listener: socket.socket, options: ServerOptions) -> None:
    with open_app(models, options) as app:
        server = uvicorn.Server(
            uvicorn.Config(
                app,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=options.access_log,
                server_header=False,
                timeout_keep_alive=75,  # longer than clients keep theirs, or one might be closed just as it is reused
                timeout_graceful_shutdown=options.drain_seconds,
            )
        )
        # uvicorn raises a signal again once it has drained. The default handlers would then kill the process.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        gc.collect()
        gc.freeze()  # a full collection stops every thread, and would walk all of transformers
        _listen(listener, options)
        for served in app.state.models.values():
            slots = f"{served.slots} slot{'s' * (served.slots != 1)}"
            print(f"{served.name}: {served.task}, {served.model.manifest.context:,} tokens, {slots}", file=sys.stderr)
            for name in served.adapters:
                print(f"{name}: an adapter of {served.name}", file=sys.stderr)
        print(f"Serving at {url_of(listener)}", file=sys.stderr, flush=True)
        await server.serve([listener])
        if unfinished := server.server_state.tasks:  # cancelled, or cut short by a second Ctrl-C
            for task in unfinished:
                task.cancel()
            await asyncio.wait(unfinished, timeout=1)


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def exposure_warning(host: str, options: ServerOptions) -> str | None:
    """`host` is the address that the socket is bound to."""
    if options.api_key is not None or ipaddress.ip_address(host).is_loopback:
        return None
    return f"Anyone who can reach {host} can use this server, as it has no API key. Set --api-key or EDGELLM_API_KEY."


def _listen(listener: socket.socket, options: ServerOptions) -> None:
    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:  # another server has started on the port in the meantime
        raise _cannot_listen(host, port, error) from None
    if warning := exposure_warning(host, options):
        print(f"edgellm: warning: {warning}", file=sys.stderr)


def _cannot_listen(host: str, port: int, error: Exception) -> EdgeLLMError:
    reason = getattr(error, "strerror", None) or error
    return EdgeLLMError(f"Cannot listen on {host}, port {port}: {reason}. Choose another --host or --port.")
