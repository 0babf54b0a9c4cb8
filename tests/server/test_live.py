"""The route whose body is PCM that is still being recorded."""

import contextlib
import json

import numpy as np
import pytest

from edgellm.server.guard import LIVE_PATH
from tests.server.samples import wav
from tests.server.servers import KEY, wait_until
from tests.server.tiny_models import local

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("server")]
SPEECH = wav(0.4)[44:] + bytes(32000)


def test_a_body_over_the_servers_limit_gives_the_streams_segments(server):
    samples, asked = np.frombuffer(SPEECH, np.int16), {"timestamps": "word", "temperature": 0.5}
    (expected,) = local("whisper").transcribe_stream([samples], **asked)
    response = server.http.post(LIVE_PATH, params=asked, content=iter([SPEECH, bytes(35 * 32000)]))
    segment, done = (json.loads(line.removeprefix("data: ")) for line in response.text.split("\n\n")[:-1])
    assert (segment["text"], segment["words"][0]["end"]) == (expected.text, expected.words[0].end)
    assert (done["type"], done["seconds"]) == ("transcript.done", 36.4)


def test_text_comes_while_the_body_is_open_and_others_are_served_meanwhile(server):
    with contextlib.closing(server.connect()) as connection, connection.makefile("rb") as lines:
        head = (
            f"POST {LIVE_PATH}?temperature=0.5 HTTP/1.1\r\nHost: test\r\nx-api-key: {KEY}\r\nTransfer-Encoding: chunked"
        )
        connection.sendall(f"{head}\r\n\r\n{len(SPEECH):x}\r\n".encode() + SPEECH + b"\r\n")
        assert json.loads(next(line for line in lines if line.startswith(b"data: "))[6:])["ends_utterance"]
        assert server.openai.audio.transcriptions.create(model="whisper", file=wav(), temperature=0.5).text
    wait_until(lambda: not server.metric("slots_in_use", model="whisper"))


def test_refusals(server):
    for name, value in [("language", "latin"), ("sample_rate", 1), ("pause", 0), ("speed", 2), ("model", "chat")]:
        response = server.http.post(LIVE_PATH, params={name: value}, content=SPEECH)
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)
    assert "not raw PCM" in server.http.post(LIVE_PATH, content=wav()).text
    assert server.http.post(LIVE_PATH, content=SPEECH, headers={"Authorization": ""}).status_code == 401
