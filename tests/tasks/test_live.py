"""Transcribing a stream: its rules with a scripted decoder, and its commands with a tiny Whisper."""

import contextlib
import io
import json
import runpy
import tracemalloc
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
import pytest
from sessions import emulated
from tiny_encoder_decoder import RATE, UNGUARDED, compiled, noise

import edgellm
from edgellm import EdgeLLMError
from edgellm.runtime.sampling import Pick
from edgellm.tasks import live
from edgellm.tasks.pipes import AudioPipe, Pcm
from edgellm.tasks.subtitles import render_live
from edgellm.tasks.transcribe_options import StreamOptions
from edgellm.tasks.windows import Attempt, Impression, WindowDecoder
from tests.server.samples import wav
from tests.server.tiny_models import bundle_of, local

PIECE, WORD = RATE // 10, 0.4
SETTINGS = {"rate": RATE, "hop": 160, "window": 800, "positions": 448, "first_timestamp": 999, "start": 900}
SETTINGS |= {"languages": {}, "language": None, "language_names": {}, "task": "transcribe", "no_timestamps": None}


def said(numbers):
    """Each word is a tone whose loudness is its number, and then a short gap."""
    tone = np.pad(np.cos(np.arange(int(0.3 * RATE)) * np.pi / 8), (0, int(0.1 * RATE)))
    return np.concatenate([(0.2 + n / 1000) * tone for n in numbers])


def quiet(seconds):
    return np.zeros(int(seconds * RATE))


def pieces(samples, size=PIECE):
    return (samples[at : at + size] for at in range(0, len(samples), size))


class Numbers:
    def decode(self, tokens, **_):
        return "".join(f" {token}" for token in tokens)


@pytest.fixture
def scripted(monkeypatch):
    """Streams through a decoder that reads `said`'s words, and mishears one that is cut off. `windows` is its work."""

    class Decoder(WindowDecoder):
        def impressions(self, features, openings, detect):
            return [Impression({}, run.no_speech)]

        def attempts(self, windows, turn):
            run.windows.append(window := windows[0])
            peaks = np.abs(window.features[: len(window.features) // 800 * 800]).reshape(-1, 800).max(1).round(3)
            tones = [(peak, len(list(same))) for peak, same in groupby(peaks) if peak > 0.1]
            tokens = [round(1000 * peak) - 200 if length == 6 else 777 for peak, length in tones]
            forced = window.prompt[1:] + [pick.token for pick in window.settled]
            assert tokens[: len(forced)] == forced
            return [Attempt([Pick(token, -0.1) for token in tokens[len(window.prompt) - 1 :]], -0.1, True, 0, 1)]

    def run(chunks, **options):
        return live.LiveTranscriber(contextlib.nullcontext, SETTINGS, Numbers(), StreamOptions(**options)).segments(
            chunks
        )

    run.windows, run.no_speech = [], 0.0
    monkeypatch.setattr(live, "WindowDecoder", Decoder)
    monkeypatch.setattr(live.LiveTranscriber, "_features", lambda _, parts: np.concatenate(parts))
    return run


@pytest.mark.parametrize("size", [PIECE, 333, 10**7])
def test_every_word_comes_once_and_in_order_however_the_audio_is_cut(scripted, size):
    """The second utterance is three windows long."""
    audio = np.concatenate([said(range(5)), quiet(2), said(range(5, 65)), quiet(0.7), said([65])])
    segments = list(scripted(pieces(audio, size)))
    lines = [" ".join(map(str, range(*ends))) for ends in pairwise([0, 5, 65, 66])]
    assert "".join(render_live(segments, "text")).splitlines() == lines
    times = [time for segment in segments for time in (segment.start, segment.end)]
    assert times == sorted(times)
    assert times[-1] == len(audio) / RATE
    assert max(len(window.features) for window in scripted.windows) <= 8 * RATE
    assert any(window.lead for window in scripted.windows)


def test_a_word_is_settled_within_two_intervals_while_the_speaker_goes_on(scripted):
    fed = []
    chunks = (fed.append(piece) or piece for piece in pieces(said(range(50))))
    delays = [len(fed) / 10 - WORD * (token + 1) for segment in scripted(chunks) for token in segment.tokens]
    assert len(delays) == 50
    assert np.median(delays) < 2


def test_what_the_model_takes_for_no_speech_gives_nothing(scripted):
    scripted.no_speech = 0.7
    assert list(scripted(pieces(said(range(6))))) == scripted.windows == []
    assert list(scripted(pieces(said(range(6))), no_speech_threshold=None))


@pytest.mark.parametrize("loudness", [0, 0.003, 0.3])
def test_silence_and_steady_noise_are_not_decoded_and_take_no_memory(scripted, loudness):
    rng, held = np.random.default_rng(0), []

    def chunks():
        for _ in range(60):
            yield rng.normal(0, loudness, RATE)
            held.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        assert list(scripted(chunks())) == scripted.windows == []
    finally:
        tracemalloc.stop()
    assert held[-1] - held[10] < 2 * RATE  # half a second of samples


def test_speech_is_found_in_noise(scripted):
    audio = np.concatenate([quiet(5), said(range(3)), quiet(2)])
    scripted.no_speech = 1.0
    transcriber = live.LiveTranscriber(contextlib.nullcontext, SETTINGS, Numbers(), StreamOptions())
    states = []
    for piece in pieces(audio + np.random.default_rng(0).normal(0, 0.1, len(audio))):
        list(transcriber.feed(piece))
        states.append(transcriber._open is not None)
    assert np.flatnonzero(states).tolist() == list(range(50, 65))


@pytest.mark.xdist_group("tiny-whisper")
@pytest.mark.parametrize("where", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_runtime_streams_as_the_reference_does(where):
    model = (
        emulated(compiled("whisper"))
        if where == "emulated"
        else type(compiled("whisper"))(compiled("whisper").bundle, "cuda")
    )
    ours, expected = (
        list(each.transcribe_stream([noise(0.6)], "en", max_new_tokens=3, **UNGUARDED))
        for each in (model, compiled("whisper"))
    )
    assert ours == expected != []


@pytest.mark.xdist_group("tiny-whisper")
@pytest.mark.parametrize(
    ("chunks", "settings", "message"),
    [
        (noise(1), {}, "iterable of arrays"),
        ("talk.wav", {}, "iterable of arrays"),
        ([b"ab"], {}, "frombuffer"),
        ([np.array([np.nan])], {}, "NaN"),
        ([], {"interval": 0}, "interval must be"),
        ([], {"sample_rate": 1}, "sample_rate"),
        ([], {"timestamps": "word"}, "without a tokenizer"),
    ],
)
def test_refusals(chunks, settings, message):
    with pytest.raises(EdgeLLMError, match=message):
        list(compiled("whisper").transcribe_stream(chunks, **settings))


class Pipe(io.BytesIO):
    def seekable(self):
        return False

    def read1(self, size):
        return super().read1(min(size, 3201))


def test_a_pipe_is_passed_on_as_it_comes():
    pipe, count, lags = Pipe(wav(5)), 0, []
    for chunk in AudioPipe(pipe).chunks(RATE):
        lags.append(pipe.tell() // 2 - (count := count + len(chunk)))
    assert count == 5 * RATE
    assert np.median(lags) < RATE / 4
    pcm, data = Pcm(), wav()[44:]
    assert np.concatenate([pcm.samples(data[at : at + 3]) for at in range(0, 99, 3)]).tobytes() == data[:98]


def test_ctrl_c_ends_a_pipe_and_keeps_what_has_come():
    class Interrupted(Pipe):
        def read1(self, size):
            if self.tell() == 30 * 3201:
                self.seek(1, io.SEEK_CUR)
                raise KeyboardInterrupt
            return super().read1(size)

    assert sum(map(len, AudioPipe(Interrupted(wav(5))).chunks(RATE))) == (30 * 3201 - 44) // 2


@pytest.mark.long  # as the other users of these bundles are
@pytest.mark.xdist_group("server")
class TestCommands:
    @pytest.fixture
    def piped(self, cli, monkeypatch):
        def call(data, *flags, status=0):
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(Pipe(data)))
            return cli(
                "transcribe", bundle_of("whisper"), "-", "--device=cpu", "--temperature=0", *flags, status=status
            )

        return call

    def test_a_container_and_raw_pcm_give_the_streams_words(self, piped, tmp_path):
        samples = np.frombuffer(wav(0.8)[44:], np.int16)
        expected = list(local("whisper").transcribe_stream([samples], timestamps="word", temperature=0))
        assert expected[0].words
        lines = piped(wav(0.8), "--format=json", "--words").out.splitlines()
        assert [json.loads(line)["words"][0]["end"] for line in lines] == [each.words[0].end for each in expected]
        piped(samples.tobytes(), "--sample-rate=16000", "--words", "-o", tmp_path / "a.vtt")
        assert (tmp_path / "a.vtt").read_text() == "".join(render_live(expected, "vtt"))

    def test_a_slip_is_named_and_leaves_an_earlier_file(self, piped, tmp_path):
        (earlier := tmp_path / "a.vtt").write_text("earlier")
        assert "give its rate with --sample-rate" in piped(bytes(9000), "-o", earlier, status=2).err
        assert earlier.read_text() == "earlier"
        assert "Leave --sample-rate out" in piped(wav(), "--sample-rate=16000", status=2).err
        assert "goes alone" in piped(b"", "other.wav", status=2).err
        assert "--format json" in piped(b"", "--words", status=2).err

    def test_the_voice_example_answers_aloud(self, monkeypatch, capsysbinary):
        models, spoken = {name: local(name) for name in ("whisper", "chat", "voice")}, []
        speak, hear = models["voice"].stream_speech, models["whisper"].transcribe_stream

        def speak_briefly(text, speaker):
            spoken.append((text, list(speak(text, speaker, max_frames=2))))
            return spoken[-1][1]

        monkeypatch.setattr(models["voice"], "stream_speech", speak_briefly)
        monkeypatch.setattr(models["whisper"], "transcribe_stream", lambda *a, **k: hear(*a, **k, temperature=0))
        monkeypatch.setattr(edgellm, "load", lambda name, device: models[name])
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(Pipe(wav(0.8)[44:])))
        monkeypatch.setattr("sys.argv", ["voice.py", *models, "--max-new-tokens=6"])
        capsysbinary.readouterr()
        names = runpy.run_path(str(Path(__file__).parents[2] / "examples/voice.py"), run_name="__main__")
        printed = capsysbinary.readouterr()
        question, *answer = printed.err.decode().split("\n")[:-1]
        assert question.startswith("> ")
        assert answer == [text for text, _ in spoken] != []
        samples = np.concatenate([sound.samples for _, sounds in spoken for sound in sounds])
        assert np.array_equal(np.frombuffer(printed.out, "<i2"), np.rint(samples * 32767))
        written = iter(["It is 3", ".5 m", ". Go", " on"])
        assert (next(names["sentences"](written)), next(written)) == ("It is 3.5 m.", " on")
