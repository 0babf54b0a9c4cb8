import io

import av
import numpy as np
import pytest

from edgellm.server.audio_formats import FORMATS, encode

RATE = 24000


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "pcm"])
def test_each_format_holds_the_tone_and_streams_if_it_can(name):
    tone = (0.5 * np.sin(2 * np.pi * 440 * np.arange(2 * RATE) / RATE)).astype(np.float32)
    chunks = list(encode(np.split(tone, 5), RATE, FORMATS[name]))
    assert [bool(chunk) for chunk in chunks[:5]] == [FORMATS[name].streams] * 5
    with av.open(io.BytesIO(b"".join(chunks))) as container:
        frames = list(container.decode(audio=0))
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    seconds = len(samples) / frames[0].sample_rate
    assert 2 <= seconds < 2.1  # a lossy codec pads to whole frames
    assert np.abs(np.fft.rfft(samples)).argmax() / seconds == pytest.approx(440, abs=1)
