"""What comes before and after the model in a transcription: reading audio, its features, and subtitles."""

import io
import json
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import speech
import tiny
from transformers import WhisperFeatureExtractor

from edgellm import EdgeLLMError
from edgellm.tasks.audio import open_audio
from edgellm.tasks.mel import Spectrogram
from edgellm.tasks.subtitles import render
from edgellm.tasks.transcript import Segment, Transcript

RATE = 16000
FEATURES = {"rate": RATE, "fft": 400, "hop": 160, "mels": 80, "window": 3000}


def tone(rate, seconds=1.0, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)).astype(np.float32)


def read(audio, sample_rate=None):
    return np.concatenate(list(open_audio(audio, sample_rate).chunks(RATE)))


def write(path, codec, rate, layout, gain=1):
    import av  # a GPU host may lack it, and still collects this file

    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(gain * np.tile(tone(rate), (stream.layout.nb_channels, 1)), "fltp", layout)
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.wav", "pcm_u8", 8000, "mono"),
        ("a.wav", "pcm_mulaw", 8000, "mono"),
        ("a.wav", "pcm_s24le", 96000, "5.1"),
        ("Grüße: a b.WAV", "pcm_f32le", 44100, "stereo"),
        ("a.flac", "flac", 22050, "stereo"),
        ("a.mp3", "libmp3lame", 44100, "stereo"),
        ("a.m4a", "aac", 48000, "mono"),
        ("a.ogg", "libopus", 48000, "stereo"),
    ],
)
def test_each_format_gives_the_same_tone(tmp_path, name, codec, rate, layout):
    samples = read(write(tmp_path / name, codec, rate, layout))
    assert abs(len(samples) - RATE) < RATE // 10  # a lossy codec pads to whole frames
    middle = samples[RATE // 4 : 3 * RATE // 4]
    assert 2 * np.abs(np.fft.rfft(middle)).argmax() == 440
    assert middle.std() == pytest.approx(tone(RATE).std(), rel=0.05)


@pytest.mark.parametrize(
    "change",
    [
        lambda wav: wav[:12] + b"JUNK\3\0\0\0abc\0" + wav[12:],
        lambda wav: wav + b"LIST\x12\0\0\0INFOINAM\6\0\0\0caf\xe9\0\0",
        lambda wav: wav[:4] + b"\xff" * 4 + wav[8:40] + b"\xff" * 4 + wav[44:],
        lambda wav: wav[:40] + bytes(4) + wav[44:],
    ],
    ids=["an odd chunk first", "a Latin-1 title last", "written to a pipe", "never closed"],
)
def test_a_wav_file_as_recorders_leave_it(tmp_path, change, caplog):
    speech.write_wav(path := tmp_path / "a.wav", tone(RATE))
    expected = read(path)
    path.write_bytes(change(path.read_bytes()))
    assert np.array_equal(read(path), expected)
    assert not caplog.text


@pytest.mark.parametrize(
    ("array", "rate"),
    [
        (tone(RATE).tolist(), None),
        ((tone(8000) * 2**15).astype(np.int16), 8000),
        (np.stack([2 * tone(44100), 0 * tone(44100)]), 44100),
        (np.stack([tone(48000) + tone(48000, hertz=12000)] * 2, axis=1), 48000),
    ],
)
def test_arrays_of_each_type_and_rate_give_the_same_tone(array, rate, monkeypatch):
    if rate is None:
        monkeypatch.setitem(sys.modules, "av", None)  # only resampling needs it
    assert tiny.error(read(array, rate)[200:-200], tone(RATE)[200:-200]) < 1e-3


def test_an_awkward_rate_takes_little_memory():
    array = tone(767_999)
    tracemalloc.start()
    try:
        assert tiny.error(read(array, 767_999)[200:-200], tone(RATE)[200:-200]) < 1e-3
        assert tracemalloc.get_traced_memory()[1] < array.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_s16le"), ("a.m4a", "aac")])
def test_bytes_and_open_files_read_as_their_path_does(tmp_path, name, codec):
    data = (path := write(tmp_path / name, codec, 44100, "stereo")).read_bytes()
    (written := io.BytesIO()).write(data)  # and so at its end
    with path.open("rb") as file:
        for given in (data, bytearray(data), written, file, SimpleNamespace(read=io.BytesIO(data).read)):
            audio = open_audio(given)
            for _ in range(2):
                assert np.array_equal(np.concatenate(list(audio.chunks(RATE))), read(path))
        assert not file.closed


def test_channels_in_antiphase_do_not_cancel(tmp_path, caplog):
    assert (
        tiny.error(read(np.stack([tone(RATE), tone(RATE, hertz=700)])), (tone(RATE) + tone(RATE, hertz=700)) / 2) < 1e-6
    )
    assert not caplog.text
    path = write(tmp_path / "a.wav", "pcm_s16le", RATE, "stereo", np.array([[1], [-1]], np.float32))
    for audio in (path, np.stack([tone(RATE), -tone(RATE)]), np.outer(tone(RATE), [1.1, -0.9, -1, 1])):
        caplog.clear()
        assert tiny.error(read(audio), tone(RATE)) < 1e-3
        assert caplog.text.count("in antiphase") == 1


@pytest.mark.parametrize(
    ("name", "codec"), [("a.wav", "pcm_s16le"), ("a.flac", "flac"), ("a.mp3", "libmp3lame"), ("a.webm", "libopus")]
)
def test_a_file_that_is_cut_short_is_read_with_a_warning(tmp_path, caplog, name, codec):
    read(data := write(tmp_path / name, codec, 48000, "mono").read_bytes())
    assert not caplog.text
    assert 0.2 < len(read(data[: len(data) * 2 // 3])) / RATE < 0.7
    assert "cut short" in caplog.text


def test_bad_audio_is_refused_with_its_cause(tmp_path, monkeypatch):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.mp3").write_text("not audio")
    speech.write_wav(tmp_path / "header.wav", np.zeros(0))
    cases = [
        (tmp_path / "missing.wav", "Cannot open"),
        (tmp_path, "is a folder"),
        (tmp_path / "empty.wav", "is empty"),
        (tmp_path / "text.mp3", "Cannot decode"),
        (tmp_path / "header.wav", "holds no samples"),
        (np.array([0, np.nan]), "NaN"),
        (tone(RATE) * 2**15, "Scale it"),
        (write(tmp_path / "unscaled.wav", "pcm_f32le", RATE, "mono", 2**15), "unscaled.wav reaches 16384"),
        (None, "Audio is a path, or an array"),
        (b"", "is empty"),
        (bytes(9000), "Raw PCM goes in as an array"),
        (io.StringIO("a"), "open as text"),
    ]
    for audio, message in cases:
        with pytest.raises(EdgeLLMError, match=message):
            read(audio)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(EdgeLLMError, match="pip install av"):
        read(tmp_path / "header.wav")


@pytest.mark.parametrize(("mels", "count"), [(80, 100), (128, 30 * RATE), (80, 41 * RATE + 77)])
def test_features_are_transformers(mels, count):
    samples = (np.random.default_rng(0).normal(0, 0.1, count) * np.linspace(0, 1, count) ** 8).astype(np.float32)
    whole = {"truncation": False, "padding": "longest"} if count > 30 * RATE else {}
    expected = WhisperFeatureExtractor(mels)(samples, sampling_rate=RATE, **whole).input_features[0]
    spectrogram = Spectrogram(open_audio(samples), FEATURES | {"mels": mels})
    assert spectrogram.frames == expected.shape[1]
    for start in (0, 2000) if whole else (0,):
        part = expected[:, start : start + 3000]
        assert tiny.error(spectrogram.window(start), np.pad(part, ((0, 0), (0, 3000 - part.shape[1])))) <= 1e-4


def test_a_longer_file_takes_no_more_memory(tmp_path):
    def peak(minutes):
        speech.write_wav(tmp_path / "a.wav", tone(RATE, 60 * minutes))
        tracemalloc.start()
        spectrogram = Spectrogram(open_audio(tmp_path / "a.wav"), FEATURES)
        for start in range(0, spectrogram.end, 3000):
            spectrogram.window(start)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(8) < 1.2 * peak(2)


def test_subtitles_keep_text_as_text():
    segments = [Segment(0, 1.5, "a <b> & c\n\n--> d", [1]), Segment(2, 3, " ", []), Segment(3661.25, 3661.25, "é", [2])]
    transcript, joiner = Transcript("a\nb", "en", 3662, segments), "\N{WORD JOINER}"
    assert render(transcript, "srt") == (
        f"1\n00:00:00,000 --> 00:00:01,500\na <{joiner}b> & c --{joiner}> d\n\n2\n01:01:01,250 --> 01:01:01,251\né\n\n"
    )
    assert render(transcript, "vtt").startswith(
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\na &lt;b&gt; &amp; c --&gt; d\n\n"
    )
    assert render(transcript, "text") == "a b\n"
    assert json.loads(render(transcript, "json"))["segments"][0]["text"] == segments[0].text
