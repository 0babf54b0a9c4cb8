"""Tiny stock models with their towers against eager PyTorch: on the reference, on the emulator, and on the GPU."""

import functools
from dataclasses import replace

import pytest
import tiny
import tiny_vision
from emulator.device import TARGET, EmulatedDevice
from tiny_vision import image, messages

import edgellm
from edgellm.model import Model
from edgellm.plan import Plan
from edgellm.runtime.session import GpuSession
from edgellm.tasks.images import encode_images
from edgellm.tasks.tower import look

# 5 by 9 tokens, with four sizes of window, and 6 by 2. Each lies across the end of a prefill chunk.
TWO = messages("Is ", image(41, 70), " like ", image(50, 17, 1), "?")
ONE, NONE = messages(image(24, 16, 2), "Hm."), messages("No image.")
FOLLOWING = [17, tiny_vision.IDS["image_token_id"], 5]  # a generated image token is a token like any other
SHAPE = {"max_batch": 3, "max_context": 160, "prefill_chunk": 32, "max_image_tokens": 64}
BOTH = [pytest.param(name, marks=pytest.mark.xdist_group(f"tower-{name}")) for name in ("qwen2.5-vl", "qwen3.5")]
original = functools.cache(tiny_vision.model)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: tiny_vision.save(original(name), tmp_path_factory.mktemp("vision")))


@pytest.fixture(scope="module")
def compiled(saved):
    @functools.cache
    def make(name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("edgellm.pipeline._build", lambda *_: None)
            return edgellm.compile(saved(name), "sm110", device="cpu", **SHAPE)

    return make


def emulated(model, kernels="auto"):
    twin, plan = Model(model.bundle, "cpu"), Plan(model.module, replace(TARGET, multiprocessors=2), kernels, 160)
    twin._open = lambda: GpuSession(model.bundle, plan, EmulatedDevice(plan.target))
    return twin


def logits(model, chats):
    """Of each prompt, then of FOLLOWING in batched decode steps."""
    session, texts, merges = model.start().take(None), [], {}
    for n, chat in enumerate(chats):
        texts.append(tiny_vision.inputs(chat)["input_ids"][0].tolist() + FOLLOWING)
        if chat is not NONE:
            merges[n] = look(session.machine, encode_images(chat, model.tokenizer, model.manifest.task, 160))
    return session.logits(texts, len(FOLLOWING), merges=merges)


def assert_accurate(model, stock, chats, rounded=None):
    for ours, chat in zip(logits(model, chats), chats, strict=True):
        exact = tiny_vision.logits(stock, chat, FOLLOWING)
        for rows in (slice(None), slice(-len(FOLLOWING), None)):
            theirs = rounded and tiny.error(tiny_vision.logits(rounded, chat, FOLLOWING)[rows], exact[rows])
            assert tiny.error(ours[rows], exact[rows]) <= (2 * theirs if rounded else 1e-4)


def assert_greedy(model, stock, chats, count):
    tokens = [generation.tokens for generation in model.generate_batch(chats, count)]
    assert tokens == [tiny_vision.generate(stock, chat, count) for chat in chats]


@pytest.mark.parametrize("name", BOTH)
class TestWithoutGpu:
    def test_the_reference_matches_pytorch(self, name, compiled):
        assert_accurate(compiled(name), original(name), [ONE, NONE, TWO])
        assert_greedy(compiled(name), original(name), [NONE, TWO, ONE, NONE], 4)

    def test_the_runtime_matches_pytorch(self, name, compiled):
        model = emulated(compiled(name))
        assert_accurate(model, original(name), [NONE, TWO])
        for chat in (ONE, NONE):
            assert_greedy(model, original(name), [chat], 3)
