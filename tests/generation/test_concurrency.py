"""Whatever runs beside a request or before it, it gets the tokens that it gets alone, for each kind of state."""

import functools
import os
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tiny
import tiny_encoder_decoder
import tiny_vision
import torch
import transformers as tf
from plans import with_mtp_head, with_tower
from sessions import emulated

import edgellm
from edgellm.errors import NotFiniteError

CONTEXT = 120
SHAPE = {"max_context": CONTEXT, "prefill_chunk": 16, "dtype": "float32"}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.4, "logprobs": 2},
    {"temperature": 0.8, "top_k": 20, "presence_penalty": 0.7},
    {"temperature": 1.2, "top_p": 0.8, "frequency_penalty": 0.3, "logprobs": 0},
    {"temperature": 1.0, "min_p": 0.1, "logit_bias": {9: 2.0}},
    {"temperature": 1.0, "stop_tokens": list(range(0, 200, 6)), "min_new_tokens": 3},
    {"temperature": 0.7, "prefix_cache": False},
]


def stock(kind, **changes):
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(kind, **tiny.BASE | changes)
    return tiny.roughen(tf.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def longrope(switch):
    rope = LONGROPE | {"original_max_position_embeddings": switch}
    return stock("phi3", original_max_position_embeddings=switch, rope_parameters=rope)


# How to make each model in an empty folder, and its options.
KINDS = {
    "full": (lambda _: tiny.model("qwen3-moe"), {"max_batch": 12}),
    "rings": (lambda _: tiny.model("gemma4-shared"), {"max_batch": 5}),
    "convolution": (lambda _: stock("lfm2", layer_types=["conv", "full_attention"]), {"max_batch": 3}),
    "delta": (lambda _: tiny.model("qwen3.5"), {"max_batch": 12}),
    "scan": (lambda _: tiny.model("mamba2"), {"max_batch": 4}),
    "one-slot": (lambda _: tiny.model("qwen3.5"), {}),
    "drafts": (with_mtp_head, {"max_batch": 2, "speculate": 3}),
    "longrope": (lambda _: longrope(40), {"max_batch": 3}),
    "lockstep": (lambda _: tiny_encoder_decoder.original("t5"), {"max_batch": 4}),
    "images": (with_tower, {"max_batch": 3, "max_image_tokens": 16}),
}


@functools.cache
def compiled(kind, **more):
    """Engines and kernels are built when it is loaded."""
    make, options = KINDS[kind]
    with tempfile.TemporaryDirectory() as folder, mock.patch("edgellm.api.pipeline._build"):
        return edgellm.compile(make(Path(folder)), "sm110", device="cpu", **SHAPE | options | more)


def on(where, kind, **more):
    model = compiled(kind, **more)
    return emulated(model) if where == "emulated" else type(model)(model.bundle, where)


def next_prompt(kind, rng, known):
    """A known text, whole or cut, with more after it."""
    if kind == "images":
        pictures = [tiny_vision.image(16, 24, rng.randrange(2)) for _ in range(rng.randrange(3))]
        return tiny_vision.messages("Look at this: ", *pictures, "what is there?"[: rng.choice([4, 14])])
    base = rng.choice(known)
    kept = base[: rng.choice([len(base), len(base), rng.randint(1, len(base))])]
    return (kept + tiny.prompt(rng.choice([0, 1, 4, 21]), rng.randrange(999)))[: CONTEXT - 1]


def drive(model, kind, seed, turns, longest=24):
    """Opens, reads and closes streams at random. Returns what each was asked, and its generation."""
    rng, known, live, asked = random.Random(seed), [tiny.prompt(30, seed)], [], []
    for _ in range(turns):
        while not live or (len(live) < model.manifest.max_batch + 2 and rng.random() < 0.5):
            prompt, settings = next_prompt(kind, rng, known), rng.choice(SETTINGS) | {"seed": rng.randrange(99)}
            settings["max_new_tokens"] = rng.randint(1, longest)
            live.append((stream := model.stream(prompt, **settings), prompt, generation := next(stream).generation))
            asked.append((prompt, settings, generation))
            known.append(prompt)
        stream, prompt, generation = entry = rng.choice(live)
        if rng.random() < 0.08:
            stream.close()
        for _ in range(rng.choice([1, 1, 6])):
            next(stream, None)
        if generation.stop_reason:
            live.remove(entry)
            known.append(prompt + generation.tokens)
    for stream, _, _ in live:
        list(stream)
    return asked


def assert_as_alone(asked, alone):
    for prompt, settings, generation in asked:
        cut = {"max_new_tokens": len(generation.tokens)} if generation.stop_reason == "cancelled" else {}
        expected = alone.generate(prompt, **settings | cut | {"prefix_cache": False})
        assert generation.tokens == expected.tokens
        assert cut or generation.stop_reason == expected.stop_reason
        for ours, theirs in zip(generation.logprobs or (), expected.logprobs or (), strict=True):
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-3)


def case(kind, *values, gpu=False):
    return pytest.param(kind, *values, marks=[pytest.mark.gpu] if gpu else [pytest.mark.xdist_group(f"slots-{kind}")])


@pytest.mark.parametrize(
    ("kind", "where", "more"),
    [
        *(case(kind, "cpu", {}) for kind in KINDS),
        *(case(kind, "cuda", {}, gpu=True) for kind in KINDS),
        *(case(kind, "cuda", {"kernels": "none"}, gpu=True) for kind in ("rings", "drafts")),
    ],
    ids=lambda value: "-".join(value.values()) if isinstance(value, dict) else None,
)
def test_each_request_gets_the_tokens_that_it_gets_alone(kind, where, more):
    model, alone, cached = on(where, kind, **more), on(where, kind, **more), 0
    for seed in range(6 if where == "cuda" or os.environ.get("EDGELLM_TEST_SLOW") else 1):
        asked = drive(model, kind, seed, 150 if where == "cuda" else 40, 24 if where == "cuda" else 12)
        assert_as_alone(asked, alone)
        cached += sum(generation.stats.cached_tokens for _, _, generation in asked)
    assert cached > 0


@pytest.mark.parametrize("kind", [case("delta")])
def test_the_kernels_pad_a_batch_and_copy_a_prefix_and_a_snapshot(kind):
    model, first = on("emulated", kind), tiny.prompt(10)
    model.generate(first, 1)
    prompts = [[*first, n] for n in range(3)]  # padded to four rows
    asked = {"max_new_tokens": 3, "logprobs": 1}
    results = model.generate_batch(prompts, **asked)
    assert [result.stats.cached_tokens for result in results] == [10] * 3
    assert_as_alone([(prompt, asked, result) for prompt, result in zip(prompts, results, strict=True)], on("cpu", kind))


@pytest.mark.parametrize(("kind", "where"), [case("delta", "cpu"), case("delta", "cuda", gpu=True)])
def test_threads_share_the_batch(kind, where):
    model = on(where, kind)
    asked = [
        (tiny.prompt(20) + tiny.prompt(n, n), SETTINGS[n % 7] | {"seed": n, "max_new_tokens": 6}) for n in range(16)
    ]
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda each: model.generate(each[0], **each[1]), asked))
    assert_as_alone([(*each, result) for each, result in zip(asked, results, strict=True)], on(where, kind))


@pytest.mark.parametrize(
    ("kind", "where", "more"),
    [
        case("full", "cpu", {}),
        *(case(kind, "cuda", {}, gpu=True) for kind in ("full", "drafts")),
        case("rings", "cuda", {"kernels": "none"}, gpu=True),
    ],
)
def test_nan_fails_its_own_request_alone(kind, where, more):
    model, prompts = on(where, kind, **more), [[5, 6, 7], [8, 1, 9], [10, 11], [12] * 20, [13], [14, 15]]
    expected = [result.tokens for result in model.generate_batch(prompts, 6, suppress_tokens=[1], prefix_cache=False)]
    session, table = model.start(), model.module.inputs("weight")["model.embed_tokens.weight"]
    if table.name in {value.name for value in model.module["head"].inputs}:
        table = model.module.inputs("weight")["model.embed_tokens_per_layer.weight"]  # the head shares the other
    with session.exclusive():
        row = np.full(table.dim(1), np.nan, np.float32)
        if where == "cpu":  # the reference's weights may be read-only
            whole = session.machine.device.download(
                session.machine.inputs[table.name], table.type.concrete(), row.dtype
            )
            session.machine.inputs[table.name] = session.machine.device.adopt(whole)
        session.machine.device.upload(session.machine.inputs[table.name] + row.nbytes, row)
    with pytest.raises(NotFiniteError) as refusal:
        model.generate_batch(prompts, 6, suppress_tokens=[1])
    assert [result.tokens for result in refusal.value.generations] == [expected[0], [], *expected[2:]]
    assert refusal.value.generations[1].stop_reason == "error"


@pytest.mark.parametrize(("kind", "where"), [case("longrope", "cpu"), case("longrope", "cuda", gpu=True)])
def test_longrope_gives_the_tokens_of_a_run_with_no_cache_as_it_passes_its_switch(kind, where):
    original, text = longrope(40), tiny.prompt(35)
    for _ in range(12):
        text.append(int(tiny.logits(original, text)[-1].argmax()))
    assert on(where, kind).generate(text[:35], 12).tokens == text[35:]


@pytest.mark.xdist_group("slots-one-slot")
def test_a_hybrid_reuses_a_chat_whose_template_drops_the_end_of_its_last_prompt():
    model = on("cpu", "one-slot")
    model.tokenizer = tiny.tokenizer()
    model.tokenizer.chat_template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:{{ tail }}"
    asked, chat = {"chat_template_kwargs": {"tail": "<think>"}}, [{"role": "user", "content": "x" * 30}]
    model.generate(chat, 5, **asked)
    chat += [{"role": "assistant", "content": "yes"}, {"role": "user", "content": "more"}]
    result = model.generate(chat, 5, **asked)
    assert result.stats.cached_tokens == len("u:" + "x" * 30 + ";a:")
    assert result.tokens == model.generate(chat, 5, prefix_cache=False, **asked).tokens


@pytest.mark.xdist_group("slots-one-slot")
def test_snapshots_count_in_inspect_and_the_switch_leaves_them_out(cli, cli_json, tmp_path):
    model = compiled("one-slot")
    model.save(tmp_path / "bundle")
    recurrent = sum(value.type.nbytes() for value in model.module.inputs("recurrent").values())
    memory = cli_json("inspect", tmp_path / "bundle")["memory"]
    assert memory["snapshots"] == 2 * (recurrent + 4 * tiny.BASE["hidden_size"])
    assert memory["total"] == sum(memory[part] for part in ("weights", "state", "workspace", "snapshots"))
    assert "snapshots" in cli("inspect", tmp_path / "bundle").out
    for prefix_cache, cached in ((None, 20), (False, 0)):
        loaded = edgellm.load(tmp_path / "bundle", "cpu", prefix_cache=prefix_cache)
        assert [loaded.generate(tiny.prompt(20), 1).stats.cached_tokens for _ in range(2)] == [0, cached]
    tiny.config("qwen3.5").save_pretrained(tmp_path)
    checked = cli_json("check", tmp_path, "--target", "thor", "--max-context", 16, "--no-prefix-cache")
    assert checked["memory"]["snapshots"] == 0
