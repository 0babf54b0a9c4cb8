"""A tiny bundle for each task, and a runner that says what it is told to."""

import contextlib
import functools
import json
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import tiny
import tiny_encoder_decoder
import tiny_encoders
import tiny_speech
import tiny_vision

import edgellm
from edgellm.api.model import Model
from edgellm.errors import DeviceError
from edgellm.generation.runner import Launched
from edgellm.generation.session import Session
from edgellm.generation.steps import Admit, Decode
from edgellm.runtime.sampling import Pick

CONTEXT, SLOTS = 768, 4
# ChatML with Hermes' tool calls and Qwen's reasoning, kept short, since each byte is a token.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)
_FOLDER = tempfile.TemporaryDirectory()


def save_chat(folder):
    tokenizer = tiny_vision.tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = TEMPLATE
    text = tiny_vision.TEXT | {"vocab_size": len(tokenizer), "num_hidden_layers": 1}
    with mock.patch.dict(
        tiny_vision.CONFIGS, {"chat": ("qwen2_vl", text, {**tiny_vision.CONFIGS["qwen2-vl"][2], "depth": 1})}
    ):
        tiny_vision.save(tiny_vision.model("chat"), folder)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.eos_token_id}))


def save_whisper(folder):
    tiny_encoder_decoder.original("whisper").save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)


RECIPES = {
    "chat": (save_chat, {"max_context": CONTEXT, "max_batch": SLOTS, "prefill_chunk": 128, "max_image_tokens": 16}),
    "embedder": (functools.partial(tiny_encoders.save, "every setting"), {"max_batch": 2}),
    "reranker": (functools.partial(tiny_encoders.save, "reranker"), {"max_batch": 2}),
    "whisper": (save_whisper, {"max_context": 16, "prefill_chunk": 8}),
    "voice": (functools.partial(tiny_speech.save, "design"), {"max_context": 64, "prefill_chunk": 32}),
}


@functools.cache
def bundle_of(name):
    """Its folder has that name. It holds no engines, which the CPU reference does not need."""
    (save, options), folder = RECIPES[name], Path(_FOLDER.name)
    (source := folder / f"{name}-checkpoint").mkdir()
    save(source)
    with mock.patch("edgellm.api.pipeline._build"):
        edgellm.compile(source, "sm110", device="cpu", **options).save(folder / name)
    return folder / name


@functools.cache
def local(name):
    """The same bundle in this process, whose results the server's must equal."""
    return edgellm.load(bundle_of(name), "cpu")


class ScriptedRunner:
    """Each answer is `script`, and then dots. While `held` is set, a step waits for `allow`."""

    speculator = None

    def __init__(self, traits, tokenizer):
        self.traits, self.tokenizer, self.script, self.steps = traits, tokenizer, [], []
        self.held, self.allowed, self.fault, self.lost = False, threading.Semaphore(0), None, False
        device = SimpleNamespace(current=contextlib.nullcontext, allocate=lambda _: 0, download=self._download)
        self.machine = SimpleNamespace(device=device, close=lambda: None)
        self.dot = tokenizer.convert_tokens_to_ids(".")

    def say(self, text):
        self.script = self.tokenizer.encode(text)

    def allow(self, steps=1):
        self.allowed.release(steps)

    def release(self):
        self.held = False
        self.allow()

    @property
    def requests(self):
        return [step.request for step in self.steps if isinstance(step, Admit)]

    @property
    def last_prompt(self):
        return self.tokenizer.decode(self.requests[-1].prompt)

    def launch(self, step):
        self.steps.append(step)
        return None if isinstance(step, Admit) or not getattr(step, "samples", True) else Launched(step, ())

    def collect(self, launched):
        if self.held:
            self.allowed.acquire()
        self._download()
        if fault := self.fault:
            self.fault = None
            raise fault
        step = launched.step
        requests = step.requests if isinstance(step, Decode) else [step.request]
        return [[Pick([*self.script[request.generated :], self.dot][0])] for request in requests]

    def reset(self):
        """It keeps no state."""

    def resume(self):
        """It holds no step back."""

    def _download(self, *_):
        if self.lost:
            raise DeviceError("cuStreamSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS.")
        return np.zeros(1, np.int32)


def scripted_model():
    """The chat model with no network behind it, and its runner."""
    model = Model(local("chat").bundle, "cpu")
    model.tokenizer = local("chat").tokenizer
    runner = ScriptedRunner(model._traits, model.tokenizer)
    model._open = lambda: Session(runner)
    return model, runner
