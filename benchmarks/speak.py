"""Times Qwen3-TTS 0.6B with random weights: a frame of codes, a chunk of sound, and the wait for the first."""

import statistics
import time
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import edgellm
from edgellm.sampling import Sampling

TEXT, FRAMES = list(range(100, 140)), 200


def waits(items: Iterable[object]) -> list[float]:
    """Milliseconds before each item."""
    times = [time.perf_counter(), *(time.perf_counter() for _ in items)]
    return [1000 * (later - earlier) for earlier, later in pairwise(times)]


model = edgellm.compile(Path(__file__).parent / "shapes/qwen3-tts-0.6b", random_weights=True)
codes = model.speak(TEXT, "ryan", "english", seed=0, max_frames=FRAMES).codes  # captures the graphs
speaker, drawn = model.start().session, Sampling(0.9, 50)
script = model.voices.script(TEXT, "ryan", "english", None, None, model.manifest.context)
print(f"A frame of codes: {statistics.median(waits(speaker.frames(script, drawn, drawn, FRAMES))):.2f} ms")
print(f"A chunk of {speaker.chunk} frames of sound: {statistics.median(waits(speaker.sounds(codes.tolist()))):.2f} ms")
print(f"The first sound: {waits(model.stream_speech(TEXT, 'ryan', 'english', max_frames=10))[0]:.1f} ms")
