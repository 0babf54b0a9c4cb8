"""Hang-ups, slow readers, a full queue and faults. The scripted runner's steps come one at a time, when allowed."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from edgellm.errors import DeviceError, NotFiniteError, OutOfMemoryError
from edgellm.generation.steps import Decode
from edgellm.runtime.sampling import NOT_FINITE
from edgellm.server import driver
from edgellm.server.errors import ApiError
from tests.server.servers import HI, PATIENCE, wait_until
from tests.server.tiny_models import SLOTS

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("server")]
CHAT, LONG = "/v1/chat/completions", {"messages": HI, "max_tokens": 500}


def is_idle(server):
    return not server.metric("slots_in_use") and not server.metric("requests_waiting")


def running(server, body):
    """The socket of a request that has had three tokens. Its fourth step waits."""
    server.runner.held = True
    connection = server.send(CHAT, body)
    server.runner.allow(3)
    wait_until(lambda: server.runner.requests and server.runner.requests[-1].read == 3)
    return connection


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_frees_its_slot_within_two_steps(start, stream):
    server = start()
    with running(server, LONG | {"stream": stream}):
        assert server.metric("slots_in_use") == 1
    wait_until(lambda: server.metric("requests_total", status="499"))
    server.runner.allow(2)
    wait_until(lambda: is_idle(server))
    assert server.metric("generated_tokens_total") <= 3 + 2


def test_a_full_queue_gives_429_and_a_hang_up_makes_room(start):
    server = start(max_queue=2)
    with contextlib.ExitStack() as stack:
        stack.enter_context(running(server, LONG))
        others = [stack.enter_context(server.send(CHAT, LONG | {"stream": True})) for _ in range(SLOTS + 1)]
        assert [connection.recv(12) for connection in others] == [b"HTTP/1.1 200"] * len(others)
        response = server.chat()
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
            server.anthropic.messages.create(model="chat", **LONG)
        assert server.http.get("/health").status_code == 200
        others.pop().close()
        wait_until(lambda: server.metric("requests_total", status="499"))
        assert stack.enter_context(server.send(CHAT, LONG | {"stream": True})).recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: server.served.accepted == 0)
    server.runner.release()
    wait_until(lambda: is_idle(server))
    assert len(server.runner.requests) == 1  # those that hung up while they waited never ran
    assert server.chat(n=SLOTS + 2).status_code == 200
    assert server.chat(n=SLOTS + 3).json()["error"]["param"] == "n"


def test_a_refusal_gives_its_place_back(start):
    server = start(max_queue=0)
    assert [server.chat(regex="(", n=SLOTS).status_code for _ in range(2)] == [400, 400]
    assert server.chat(n=SLOTS).status_code == 200


def test_a_slow_reader_holds_up_nobody_and_loses_nothing(start):
    server = start(max_queue=0)
    with server.send(CHAT, LONG | {"stream": True, "n": SLOTS}, receive_buffer=1024) as slow:
        wait_until(lambda: server.metric("generated_tokens_total") == 500 * SLOTS)
        assert server.chat(n=SLOTS).status_code == 200
        assert server.metric("requests_total", route=CHAT) == 1  # the first is still being written
        data = b"".join(iter(lambda: slow.recv(2**16), b""))
    assert data.count(b'"content":"."') == 500 * SLOTS
    assert b"data: [DONE]" in data


def test_requests_share_steps_and_each_step_wakes_the_loop_once(start, monkeypatch):
    server, wakes, deliver = start(), [], driver._deliver
    monkeypatch.setattr(driver, "_deliver", lambda news: (wakes.append(len(news)), deliver(news)))
    server.runner.held = True
    with ThreadPoolExecutor(SLOTS) as pool:
        replies = [pool.submit(server.chat, stream=True, max_tokens=50) for _ in range(SLOTS)]
        wait_until(lambda: len(server.served.driver._rows) + server.served.driver._arrivals.qsize() == SLOTS)
        server.runner.release()
    assert [reply.result().text.count('"content":"."') for reply in replies] == [50] * SLOTS
    assert max(len(step.requests) for step in server.runner.steps if isinstance(step, Decode)) == SLOTS
    assert len(wakes) <= 50 + 2 * SLOTS


def test_a_failed_step_is_put_down_to_the_new_prompt(start):
    server = start()
    with running(server, LONG | {"stream": True}) as first, ThreadPoolExecutor() as pool:
        launch = server.runner.launch

        def failing(step):
            if getattr(step, "request", None) not in (None, server.runner.requests[0]):
                raise OutOfMemoryError("The GPU is full.")
            return launch(step)

        server.runner.launch, second = failing, pool.submit(server.chat)
        wait_until(lambda: server.served.driver._arrivals.qsize())
        server.runner.release()
        assert (second.result().status_code, second.result().json()["error"]["message"]) == (500, "The GPU is full.")
        assert b"".join(iter(lambda: first.recv(2**16), b"")).count(b'"content":"."') == 500
    assert server.http.get("/health").status_code == 200


def test_an_error_in_mid_stream_has_each_vendors_form(start):
    server = start()
    server.runner.script = [server.runner.dot, NOT_FINITE]
    with pytest.raises(openai.APIError, match="not finite"):
        list(server.openai.chat.completions.create(model="chat", **LONG, stream=True))
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(server.anthropic.messages.create(model="chat", **LONG, stream=True))
    *_, last = server.openai.responses.create(model="chat", input="Hi", stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    wait_until(lambda: server.metric("requests_total", status="500") == 3)
    wait_until(lambda: is_idle(server))


@pytest.mark.parametrize("busy", [True, False])
def test_a_lost_gpu_makes_health_fail(start, busy):
    server = start()
    server.runner.fault = DeviceError("One launch failed.")
    assert [server.chat().status_code, server.http.get("/health").status_code] == [500, 200]
    with running(server, LONG | {"stream": True}) if busy else contextlib.nullcontext() as connection:
        server.runner.lost = True
        server.runner.release()
        assert not busy or b'"code":"device_lost"' in b"".join(iter(lambda: connection.recv(2**16), b""))
    for response in (server.http.get("/health"), server.chat()):
        assert (response.status_code, response.json()["error"]["code"]) == (503, "device_lost")


def test_the_metrics_count_tokens_and_requests(start):
    server = start()
    usages = [server.chat(max_tokens=3).json()["usage"] for _ in range(2)]
    server.http.get("/a/path/of/the/clients/choice")
    prompt, cached = usages[0]["prompt_tokens"], usages[1]["prompt_tokens_details"]["cached_tokens"]
    counts = [server.metric(f"{kind}_tokens_total", model="chat") for kind in ("prompt", "cached", "generated")]
    assert counts == [2 * prompt, cached, 6]
    assert server.metric("time_to_first_token_seconds_count") == server.metric("requests_total", route=CHAT) == 2
    assert (server.metric("slots"), server.metric("requests_total", route="other", status="404")) == (SLOTS, 1)


def test_work_on_a_thread_stops_at_a_hang_up_and_reports_its_fault(start):
    """Speech, transcriptions and embeddings all run this way."""
    served, made, go_on, closed = start().served, [], threading.Semaphore(0), threading.Event()

    def endless():
        try:
            while True:
                made.append(len(made))
                yield made[-1]
                go_on.acquire()
        finally:
            closed.set()

    def failing():
        yield 0
        raise NotFiniteError.of()

    async def use():
        served.produce(endless(), channel := served.admit())
        await channel.started()
        channel.close()
        go_on.release()
        assert await asyncio.to_thread(closed.wait, PATIENCE)
        served.produce(failing(), channel := served.admit())
        with pytest.raises(ApiError, match="500: The model's logits are not finite"):
            await channel.collect()

    asyncio.run(use())
    assert len(made) <= 2
    assert served.accepted == 0
