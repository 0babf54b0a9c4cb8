"""Whisper's word times against transformers', and its stream against its whole file, on speech made by espeak-ng.

python benchmarks/live_speech.py openai/whisper-tiny --device cpu
"""

import argparse
import json
import re
import resource
import subprocess
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import edgellm
from edgellm.tasks.audio import open_audio

RATE, PIECE = 16000, 1600
SCRIPT = """\
The market opens early on Saturday, and the farmers arrive before the sun comes up.
My mother always buys bread, cheese and a large bag of apples.
Please turn off the lights when you leave the room.
Last winter the river was covered with ice, so the children walked across it to school.
Nobody knew where the old man came from, but everyone liked to listen to his stories.
Could you tell me the way to the nearest hospital?
The doctor said that I should drink more water and go to bed earlier.
We have been waiting for the bus for almost an hour, and it is starting to rain.
She opened the letter, read it slowly, and put it back on the table without a word.
Thank you very much for your help.
The new bridge will be finished next year, if the company can find enough workers.
When I was a child, we spent every summer in a little house in the mountains.
Move the red box to the other side of the kitchen, and then come back here.
He wanted to become a musician, but his father asked him to study history instead.
What time does the museum close this evening?
There is a small restaurant behind the station where they make very good soup.
The teacher wrote a question on the board and gave the students a few minutes to think.
After the storm, the streets were full of broken branches and the power was out.
I would like a cup of tea with milk and no sugar.
They sold their car and bought a boat, because they wanted to travel around the world.
Remember to call your sister before the end of the week.
At the end of the day, we sat in the garden and watched the birds fly home.""".splitlines()
PAUSES = (0.8, 0.3, 1.5, 0.6, 2.5)  # seconds, in turn. The shortest does not end an utterance


def speech(voice: str) -> tuple[np.ndarray, np.ndarray]:
    """Samples over a faint hiss, and each sentence's start and end in seconds."""
    parts, spans = [np.zeros(RATE // 2)], []
    for n, line in enumerate(SCRIPT):
        wav = subprocess.check_output(["espeak-ng", "-v", voice, "-s", "150", "-z", "--stdout", line])
        said, start = np.trim_zeros(np.concatenate(list(open_audio(wav).chunks(RATE)))), sum(map(len, parts))
        spans.append((start / RATE, (start + len(said)) / RATE))
        parts += [said, np.zeros(int(PAUSES[n % len(PAUSES)] * RATE))]
    whole = np.concatenate(parts)
    return (whole + np.random.default_rng(0).normal(0, 3e-4, len(whole))).astype(np.float32), np.array(spans)


def error_rate(text: str) -> float:
    """In percent, with case and punctuation left out."""
    said, written = (re.findall(r"[\w']+", each.lower()) for each in (" ".join(SCRIPT), text))
    row = list(range(len(written) + 1))
    for n, word in enumerate(said, 1):
        above, row = row, [n]
        for m, other in enumerate(written):
            row.append(min(above[m] + (word != other), above[m + 1] + 1, row[m] + 1))
    return round(100 * row[-1] / len(said), 1)


def word_times(model: Any, name: str, samples: np.ndarray) -> dict[str, Any]:
    """A word runs from the time of the token before it to that of its last, as in transformers' pipeline."""
    processor, original = WhisperProcessor.from_pretrained(name), WhisperForConditionalGeneration.from_pretrained(name)
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
    heard = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
    made = original.generate(**heard, return_timestamps=True, return_token_timestamps=True, return_segments=True)
    ours, theirs = model.transcribe(samples, timestamps="word", temperature=0, no_speech_threshold=None), []
    assert ours.tokens == made["sequences"][0].tolist()
    for segment in made["segments"][0]:
        times = segment["token_timestamps"].tolist()
        for n, token in enumerate(segment["tokens"].tolist()):
            if token < processor.tokenizer.eos_token_id:
                if n == 1 or processor.decode(token).startswith(" "):
                    theirs.append([times[n - 1], 0])
                theirs[-1][1] = times[n]
    gaps = np.abs(np.array([(word.start, word.end) for word in ours.words]) - theirs)
    return {"words": len(theirs), "largest_gap_ms": round(1000 * gaps.max())}


def stream(model: Any, samples: np.ndarray, spans: np.ndarray) -> dict[str, Any]:
    fed, texts, delays = [0.0], [], []

    def pieces() -> Iterator[np.ndarray]:
        for at in range(0, len(samples), PIECE):
            fed[0] = min(at + PIECE, len(samples)) / RATE
            yield samples[at : at + PIECE]

    for segment in model.transcribe_stream(pieces(), timestamps="word"):
        texts.append(segment.text)
        for word in segment.words:  # Whisper lets a sentence's last word run on into the pause
            sentence = max(0, np.searchsorted(spans[:, 0], word.start) - 1)
            delays.append(fed[0] - min(word.end, spans[sentence, 1]) if word.text[-1] in ".?!" else fed[0] - word.end)
    median, most = np.percentile(delays, [50, 90]).round(2)
    return {
        "error_rate": error_rate(" ".join(texts)),
        "median_delay": median,
        "p90_delay": most,
        "text": "|".join(texts),
    }


def noises(minutes: int) -> dict[str, Iterable[np.ndarray]]:
    rng, count, time = np.random.default_rng(0), minutes * 600, np.arange(PIECE) / RATE

    def rumble() -> Iterator[np.ndarray]:
        for _ in range(count // 100):
            spectrum = np.fft.rfft(rng.normal(size=100 * PIECE))
            noise = np.fft.irfft(spectrum / np.maximum(np.arange(len(spectrum)), 200))
            yield from (0.1 * noise / noise.std()).reshape(-1, PIECE)

    return {
        "silence": (np.zeros(PIECE) for _ in range(count)),
        "white noise": (rng.normal(0, 0.1, PIECE) for _ in range(count)),
        "rumble": rumble(),
        "hum": (0.1 * np.sign(np.sin(100 * np.pi * time + 0.1)) + rng.normal(0, 0.003, PIECE) for _ in range(count)),
        "bursts": (rng.normal(0, 0.1 if 300 <= n % 600 < 302 + n // 200 else 0.001, PIECE) for n in range(count)),
    }


def resident_megabytes() -> float:
    with open("/proc/self/statm") as status:
        return int(status.read().split()[1]) * resource.getpagesize() / 1e6


def without_speech(model: Any, pieces: Iterable[np.ndarray]) -> dict[str, Any]:
    sizes = []

    def watched() -> Iterator[np.ndarray]:
        for n, piece in enumerate(pieces, 1):
            yield piece
            if n % 600 == 0:
                sizes.append(resident_megabytes())

    text = " ".join(segment.text for segment in model.transcribe_stream(watched()))
    return {"text": text, "megabytes_after_the_first_minute": round(sizes[-1] - sizes[0], 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--bundle", help="The model, compiled already.")
    parser.add_argument("--voice", default="en-us")
    parser.add_argument("--only", nargs="+", default=["words", "file", "stream", "noise"])
    given = parser.parse_args()
    if given.bundle:
        model = edgellm.load(given.bundle, given.device)
    else:
        target = "sm110" if given.device == "cpu" else "auto"
        model = edgellm.compile(given.model, target, dtype="float32", device=given.device)
    samples, spans = speech(given.voice)

    def report(case: str, **figures: Any) -> None:
        print(json.dumps({"case": case, **figures}), flush=True)

    for clip in (samples[: int(spans[2, 1] * RATE)], samples) if "words" in given.only else ():
        report("word times", seconds=len(clip) / RATE, **word_times(model, given.model, clip))
    if "file" in given.only:
        text = model.transcribe(samples).text
        report("whole file", seconds=len(samples) / RATE, error_rate=error_rate(text), text=text)
    if "stream" in given.only:
        report("stream", **stream(model, samples, spans))
    for name, pieces in noises(10).items() if "noise" in given.only else ():
        report(name, **without_speech(model, pieces))


if __name__ == "__main__":
    main()
