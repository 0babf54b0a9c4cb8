"""Adapters at run time: against what PEFT gave, and beside each other feature."""

import os
import shutil
import weakref
from pathlib import Path

import formats
import lora
import numpy as np
import pytest
import tiny
import tiny_encoder_decoder
import tiny_vision
import torch
from harness import steps
from plans import WIDE, with_mtp_head
from safetensors.torch import load_file, save_file
from sessions import emulated
from transformers import AutoModelForCausalLM

import edgellm
from edgellm import EdgeLLMError
from edgellm.api.model import Model
from edgellm.base.targets import TARGETS
from edgellm.bundle import Bundle
from edgellm.generation.request import Request
from edgellm.passes.adapters import projections_of
from edgellm.passes.plan import Plan
from tests.frontend.test_adapters import QUERY, UP, adapt, save

pytestmark = pytest.mark.xdist_group("lora")
slow = pytest.mark.skipif(not os.environ.get("EDGELLM_TEST_SLOW"), reason="set EDGELLM_TEST_SLOW=1")
GPU, GREEDY, TEXT = pytest.param("cuda", marks=pytest.mark.gpu), {"temperature": 0}, lora.TEXTS[0]
SLOWLY_EMULATED = ["cpu", pytest.param("emulated", marks=slow), GPU]


def on(where, model):
    return emulated(model) if where == "emulated" else Model(model.bundle, where)


def opened(where="cpu"):
    made = on(where, Model(Bundle(lora.files() / "bundle"), "cpu"))
    for name in lora.CONFIGS:
        made.load_adapter(name, lora.files() / name)
    return made


def batch_logits(model, texts, names):
    """The last rows come from decode steps that all the texts share."""
    adapters = model._adapters.for_each(names, len(texts))
    return model.start().logits([Request(text, adapter=own) for text, own in zip(texts, adapters, strict=True)], 2)


def adapt_all(model, original, folder):
    """Loads "all", an adapter of every projection, which `original` applies from then on."""
    tensors = {key: x for path in projections_of(model.module) for key, x in adapt(original, path, 0.5).items()}
    model.load_adapter("all", save(folder / "all", "", tensors, lora_alpha=2))


def assert_greedy(original, prompt, tokens):
    assert tiny.logits(original, prompt + tokens)[len(prompt) - 1 : -1].argmax(-1).tolist() == tokens


@pytest.mark.parametrize("where", ["cpu", "emulated", GPU])
def test_two_adapters_and_the_base_in_one_batch_each_match_peft(where):
    found = batch_logits(model := opened(where), lora.TEXTS, lora.NAMES)
    for own, expected in zip(found, lora.recorded_logits(), strict=True):
        assert tiny.error(own[lora.KEPT], expected) < 1e-4
    generations = model.generate_batch(lora.TEXTS, 1, adapter=lora.NAMES, **GREEDY)
    assert [each.tokens[0] for each in generations] == [own[-1].argmax() for own in found]


def test_decode_gains_one_small_kernel_for_each_gemm_and_no_engine():
    bundle = Bundle(lora.files() / "bundle")
    plan = Plan.of(bundle.module(), TARGETS["sm90"], bundle.manifest)
    layer = ["lora_shrink", "gemv", "attention", *["lora_shrink", "gemv"] * 3]
    assert steps(plan.programs["decode"]) == steps(plan.programs["decode_batch"]) == ["engine", *layer * 2]
    stored, factors = (
        sum(value.type.nbytes() for value in plan.weights.values()),
        5 * 64 + 128 + 96 + 576,
    )  # inputs, and outputs
    assert plan.memory.weights - stored == 2 * 2 * 16 * factors * 4  # entries, layers, the padded rank, float32


def test_more_adapters_than_entries_take_turns_and_each_way_to_generate_agrees():
    model, names = opened(), ["all", "some", "again", None, "some", "all"]
    model.load_adapter("again", lora.files() / "some")
    together = [each.tokens for each in model.generate_batch([TEXT] * 6, 5, adapter=names, **GREEDY)]
    assert len({tuple(tokens) for tokens in together}) == 3
    assert together[1] == together[2] == together[4]
    for name, tokens in zip(names[:4], together, strict=False):
        assert [piece.token for piece in model.stream(TEXT, 5, adapter=name, **GREEDY)] == tokens
        assert model.logits(TEXT + tokens, adapter=name)[len(TEXT) - 1 : -1].argmax(-1).tolist() == tokens


def test_prefixes_are_kept_apart_even_under_one_name():
    model = opened()

    def ask(name):
        answer = model.generate(TEXT, 4, adapter=name, **GREEDY)
        return answer.tokens, answer.stats.cached_tokens

    (first, _), base, other = ask("all"), ask(None), ask("some")
    assert (base[1], other[1], ask("all")) == (0, 0, (first, len(TEXT) - 1))
    model.unload_adapter("all")
    model.load_adapter("all", lora.files() / "some")
    assert ask("all") == other != (first, 0)


def test_a_stream_outlives_its_adapters_name_and_a_closed_model_keeps_its_adapters():
    model = opened()
    expected, held = model.generate(TEXT, 4, adapter="all", **GREEDY).tokens, weakref.ref(model._adapters.named("all"))
    model.close()
    stream = model.stream(TEXT, 4, adapter="all", **GREEDY)
    model.unload_adapter("all")
    assert ([piece.token for piece in stream], model.adapters) == (expected, ["some"])
    model.generate(TEXT, 1)
    assert held() is None


@pytest.mark.parametrize("where", SLOWLY_EMULATED)
@pytest.mark.parametrize("format", ["gptq-actorder", "modelopt-awq", pytest.param("ct-nvfp4", marks=slow)])
def test_a_quantized_base_that_reorders_or_smooths_its_inputs(tmp_path, format, where):
    original = formats.write(format, tiny.model("qwen3", num_hidden_layers=1, **WIDE), tmp_path)
    model, base = on(where, lora.compiled(tmp_path, max_batch=2, lora_rank=4)), tiny.logits(original, TEXT)
    adapt_all(model, original, tmp_path)
    assert len(model.manifest.packed) == len(projections_of(model.module)) == 7
    found = batch_logits(model, [TEXT, TEXT], [None, "all"])
    assert max(map(tiny.error, found, (base, tiny.logits(original, TEXT)))) < 1e-4


@slow
@pytest.mark.parametrize("where", SLOWLY_EMULATED)
@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"quantize": "int4", "calibration": "self"}], ids=str)
def test_a_base_that_is_rounded_here_is_the_same_with_room_for_adapters(tmp_path, options, where):
    tiny.model("qwen3", num_hidden_layers=1, **WIDE).save_pretrained(tmp_path)
    plain, model = (lora.compiled(tmp_path, quantize_embeddings=True, lora_rank=rank, **options) for rank in (0, 4))
    elsewhere, original = on(where, model), AutoModelForCausalLM.from_pretrained(tmp_path)
    adapt_all(model, original, tmp_path)
    elsewhere.load_adapter("all", tmp_path / "all")
    adapted, expected = elsewhere.logits(TEXT, adapter="all"), tiny.logits(original, TEXT)
    assert tiny.error(elsewhere.logits(TEXT), plain.logits(TEXT)) < 1e-4
    assert tiny.error(adapted, model.logits(TEXT, adapter="all")) < 1e-4
    assert tiny.error(adapted, expected) < tiny.error(plain.logits(TEXT), expected) / 3


def with_rings(folder):
    layers = ["sliding_attention", "full_attention"]
    tiny.model("gemma4", num_hidden_layers=2, layer_types=layers).save_pretrained(folder)
    return {"draft": "ngram"}


def with_recurrent_state(folder):
    tiny.model("mamba2").save_pretrained(folder)
    return {"draft": "ngram"}


def with_a_head(folder):
    with_mtp_head(folder)
    return {"speculate": 3}


def with_a_model(folder):
    tiny.model("gpt2").save_pretrained(folder)
    return {"draft": folder}


@pytest.mark.parametrize("where", SLOWLY_EMULATED)
@pytest.mark.parametrize(
    "make", [with_rings, with_recurrent_state, *(pytest.param(f, marks=slow) for f in (with_a_head, with_a_model))]
)
def test_each_kind_of_drafter_and_of_state(tmp_path, make, where):
    model = on(where, lora.compiled(tmp_path, max_batch=2, lora_rank=4, **make(tmp_path)))
    base, original = (AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager") for _ in range(2))
    adapt_all(model, original, tmp_path)
    prompt = [*TEXT, *range(211)[::9], *TEXT]
    answers = model.generate_batch([prompt] * 2, 10, adapter=[None, "all"], speculate=3, **GREEDY)
    assert all(answer.stats.rounds for answer in answers)
    for own, answer in zip((base, original), answers, strict=True):
        assert_greedy(own, prompt, answer.tokens)
    later = model.generate(prompt := prompt + answers[1].tokens + [5], 2, adapter="all", **GREEDY)
    assert later.stats.cached_tokens > len(TEXT)
    assert_greedy(original, prompt, later.tokens)


@pytest.mark.parametrize("where", ["cpu", GPU])
def test_images_with_an_adapter_that_has_older_names_and_an_untrained_part_in_the_tower(tmp_path, where):
    tiny_vision.save(original := tiny_vision.model("qwen2-vl"), tmp_path)
    model, chat = on(where, lora.compiled(tmp_path, lora_rank=4)), tiny_vision.messages(tiny_vision.image(16, 24), "?")
    base = tiny_vision.generate(original, chat, 4)
    own = adapt(original, "model.language_model.layers.0.mlp.up_proj")
    tensors = {key.replace("language_model.", ""): x for key, x in own.items()}
    tower = {"visual.blocks.0.attn.proj.lora_A.weight": torch.ones(4, 48)}
    tower["visual.blocks.0.attn.proj.lora_B.weight"] = b = torch.zeros(48, 4)
    model.load_adapter("text", save(tmp_path / "text", "", tensors | tower))
    assert model.generate(chat, 4, adapter="text", **GREEDY).tokens == tiny_vision.generate(original, chat, 4) != base
    b += 1
    with pytest.raises(EdgeLLMError, match=r"changes visual\.blocks\.0\.attn\.proj, .* a vision tower"):
        model.load_adapter("tower", save(tmp_path / "tower", "", tensors | tower))


@pytest.mark.parametrize("pickled", [False, True])
def test_an_adapter_in_bfloat16_with_a_config_that_was_edited_on_windows(tmp_path, pickled):
    model, folder = opened(), shutil.copytree(lora.files() / "some", tmp_path / "é ü")
    path = folder / "adapter_model.safetensors"
    tensors = {key: x.bfloat16() for key, x in load_file(path).items()}
    path.unlink()
    torch.save(tensors, path.with_suffix(".bin")) if pickled else save_file(tensors, path)
    (config := folder / "adapter_config.json").write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    model.load_adapter("half", f"{folder}/")
    assert 0 < tiny.error(model.logits(TEXT, adapter="half"), model.logits(TEXT, adapter="some")) < 2e-2


def factors(path=UP, rank=4, inputs=64, outputs=96, value=1.0):
    a, b = torch.ones(rank, inputs), torch.full((outputs, rank), value)
    return {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}


REFUSED = {
    "rank 13 in model.layers.1.mlp.up_proj, .* lora_rank=12. Compile it with lora_rank=13": (
        factors(QUERY, outputs=128) | factors(rank=13),
        {"rank_pattern": {"up_proj": 13}},
    ),
    r"up_proj.lora_A .* has shape \[4, 80\], .* this base": (factors(inputs=80), {}),
    r"up_proj.lora_B .* has shape \[64, 4\]": (factors(outputs=64), {}),
    "changes model.layers.7.mlp.up_proj, which is none": (factors() | factors(UP.replace("1", "7")), {}),
    "changes transformer.h.0.attn.c_attn": (factors("transformer.h.0.attn.c_attn", value=0.0), {}),
    "changes lm_head, .* compile the adapter's folder": (factors("lm_head", outputs=256), {}),
    "changes model.embed_tokens": ({f"model.embed_tokens.lora_embedding_{x}": torch.ones(4, 4) for x in "AB"}, {}),
    "changes model.layers.1.mlp.experts.0.up_proj": (factors("model.layers.1.mlp.experts.0.up_proj"), {}),
    "replaces lm_head.weight, as modules_to_save": (factors() | {"lm_head.weight": torch.ones(256, 64)}, {}),
    "lacks model.layers.1.mlp.up_proj.lora_B": ({f"{UP}.lora_A.weight": torch.ones(4, 64)}, {}),
    "up_proj.lora_B in .* is not finite": (factors(value=np.nan), {}),
    "up_proj.lora_B in .* holds int64": (factors(value=1), {}),
    "sets use_dora": (factors(), {"use_dora": True}),
    "sets target_parameters": (factors(), {"target_parameters": ["mlp.experts.down_proj"]}),
    "sets lora_bias": (factors(), {"lora_bias": True}),
    "the r 0, which is no rank": (factors(), {"r": 0}),
    "holds no tensors": ({}, {}),
}


def test_what_does_not_fit_is_refused_by_name_and_the_model_goes_on(tmp_path):
    model = opened()
    before = model.logits(TEXT, adapter="all")
    for cause, (tensors, settings) in REFUSED.items():
        with pytest.raises(EdgeLLMError, match=f"Cannot load the adapter 'new'. .*{cause}"):
            model.load_adapter("new", save(tmp_path / "new", "", tensors, **settings))
    os.truncate(save(tmp_path / "new", "", factors()) / "adapter_model.safetensors", 500)
    for call, cause in (
        (lambda: model.load_adapter("new", tmp_path / "new"), "Cannot read .*safetensors.* cut off"),
        (lambda: model.load_adapter("new", tmp_path), "has no adapter_config.json. Did you mean .*new"),
        (lambda: model.load_adapter("new", tmp_path / "gone"), "There is no folder"),
        (lambda: model.load_adapter("new", None), "must be a folder or a hub id"),
        (lambda: model.load_adapter("", lora.files() / "all"), "name must be a string that is not empty"),
        (lambda: model.load_adapter("all", lora.files() / "some"), "loaded as 'all' already"),
        (lambda: model.unload_adapter("new"), "No adapter is loaded as 'new'. The loaded ones are all, some"),
        (lambda: model.stream(TEXT, adapter="new"), "No adapter is loaded as 'new'"),
        (lambda: model.generate(TEXT, adapter={"all": 1}), "No adapter is loaded as {"),
        (lambda: model.generate_batch([TEXT], adapter=["all", None]), "2 names for 1 prompts"),
    ):
        with pytest.raises(EdgeLLMError, match=cause):
            call()
    assert model.adapters == ["all", "some"]
    np.testing.assert_array_equal(model.logits(TEXT, adapter="all"), before)


def test_what_has_no_room_for_adapters_says_so(tmp_path):
    plain = edgellm.load(Path(__file__).parents[1] / "bundle/released/format-4", "cpu")
    for call, cause in (
        (lambda: plain.load_adapter("all", lora.files() / "all"), "'all'. The model has no room .* lora_rank"),
        (lambda: plain.generate([1, 2], adapter="all"), "no room for an adapter"),
        (lambda: lora.compiled(tiny_encoder_decoder.original("t5"), lora_rank=4), "lora_rank is for decoder-only"),
        (lambda: lora.compiled(torch.nn.ReLU(), example_inputs=torch.ones(1), lora_rank=4), "lora_rank is for lang"),
        (lambda: lora.compiled("model", lora_rank=257), "lora_rank must be a whole number from 0 to 256"),
        (lambda: edgellm.export_engine(lora.files() / "bundle", tmp_path, "sm120"), "leave out lora_rank"),
    ):
        with pytest.raises(EdgeLLMError, match=cause):
            call()


def test_run_takes_an_adapter_with_a_bundle_and_makes_room_in_a_model(cli, no_builds):
    flags = "--adapter", lora.files() / "some", "--device", "cpu", "--max-new-tokens", 6, "--temperature", 0
    expected, base = (opened().generate("Hi", 6, adapter=name, **GREEDY).text for name in ("some", None))
    assert cli("run", lora.files() / "bundle", "Hi", *flags).out == expected + "\n" != base + "\n"
    assert cli("run", lora.files() / "base", "Hi", "--target", "thor", *flags).out == expected + "\n"
