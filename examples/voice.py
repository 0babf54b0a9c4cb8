"""A voice assistant in one process: it hears a question, and speaks each sentence of its answer as that is written.

    arecord -q -t raw -f S16_LE -r 16000 | python examples/voice.py whisper chat voice | aplay -q -f S16_LE -r 24000

The three are bundles of Whisper, a chat model and Qwen3-TTS. The conversation is printed on stderr. Use headphones, or
a microphone that cancels echoes, or it will answer itself.
"""

import argparse
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

import edgellm

SYSTEM = {"role": "system", "content": "Answer in a few spoken sentences."}
TURNS = 4  # that the model is reminded of
SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n")


def microphone() -> Iterator[np.ndarray]:
    while data := sys.stdin.buffer.read(3200):  # 100 ms
        yield np.frombuffer(data, "<i2", len(data) // 2)


def questions(segments: Iterable[Any]) -> Iterator[str]:
    heard = []
    for segment in segments:
        heard.append(segment.text)
        if segment.ends_utterance:
            yield " ".join(heard).strip()
            heard = []


def sentences(pieces: Iterable[str]) -> Iterator[str]:
    text = ""
    for piece in pieces:
        *whole, text = SENTENCE_END.split(text + piece)
        yield from filter(None, map(str.strip, whole))
    if text.strip():
        yield text.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("whisper", "chat", "voice"):
        parser.add_argument(name)
    parser.add_argument("--speaker")
    parser.add_argument("--max-new-tokens", type=int, default=200)
    parser.add_argument("--device", default="cuda")
    given = parser.parse_args()
    whisper, chat, voice = (edgellm.load(path, given.device) for path in (given.whisper, given.chat, given.voice))
    history: list[dict[str, str]] = []
    for question in questions(whisper.transcribe_stream(microphone(), pause=0.8)):
        print(f"> {question}", file=sys.stderr)
        history = [*history[-2 * TURNS :], {"role": "user", "content": question}]
        answer = chat.stream([SYSTEM, *history], given.max_new_tokens, chat_template_kwargs={"enable_thinking": False})
        said = []
        for sentence in sentences(piece.content for piece in answer):  # which leaves out any reasoning
            print(sentence, file=sys.stderr)
            said.append(sentence)
            for sound in voice.stream_speech(sentence, given.speaker):
                sys.stdout.buffer.write(np.rint(sound.samples * 32767).astype("<i2").tobytes())
                sys.stdout.buffer.flush()
        history.append({"role": "assistant", "content": " ".join(said)})


if __name__ == "__main__":
    main()
