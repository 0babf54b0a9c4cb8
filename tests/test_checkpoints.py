"""Checkpoints as users have them: sharded, multimodal, edited by hand, and damaged."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import edgellm
from edgellm import EdgeLLMError

pytestmark = pytest.mark.usefixtures("no_builds")
TEXT = tiny.prompt(20)


def compiled(source, **options):
    return edgellm.compile(source, "sm110", **{"device": "cpu", "max_context": 32} | options)


def assert_matches(source, original, **options):
    model = compiled(source, **options)
    assert tiny.error(model.logits(TEXT), tiny.logits(original, TEXT)) < 1e-4
    return model


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "my modèl [v2]")


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_shards_with_experts_stored_one_by_one(tmp_path):
    original = tiny.model("qwen3-moe")
    original.save_pretrained(tmp_path, max_shard_size="100KB")
    assert "experts.7.up_proj" in (tmp_path / "model.safetensors.index.json").read_text()
    assert assert_matches(tmp_path, original).manifest.unused_tensors == []


def test_a_16_bit_checkpoint_widened(tmp_path):
    tiny.model("llama3").bfloat16().save_pretrained(tmp_path)
    assert_matches(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32"), dtype="float32")


@pytest.mark.parametrize(
    ("name", "model_type", "vision"),
    [
        ("qwen3.5", "qwen3_5", {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
        ("gemma4", "gemma4", {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}),
    ],
)
def test_the_text_model_inside_a_multimodal_checkpoint(tmp_path, name, model_type, vision):
    vision = vision | {"hidden_size": 32, "intermediate_size": 32}
    config = AutoConfig.for_model(model_type, text_config=tiny.config(name).to_dict(), vision_config=vision)
    original = tiny.roughen(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    original.save_pretrained(tmp_path)
    unused = assert_matches(tmp_path, original).manifest.unused_tensors
    assert unused
    assert all("vis" in name for name in unused)


def test_a_stored_head_wins_over_a_config_that_ties_it(folder):
    edit_weights(folder, lambda tensors: tensors.update({"lm_head.weight": torch.randn(256, 64)}))
    assert_matches(folder, AutoModelForCausalLM.from_pretrained(folder))


def test_the_callers_model_is_left_as_it_was_and_not_shared():
    original = tiny.model("qwen3").train()
    before, config = tiny.logits(original, TEXT), original.config.to_dict()
    model = compiled(original)
    assert (original.training, original.config._attn_implementation) == (True, "eager")
    assert original.config.to_dict() == config
    assert np.array_equal(tiny.logits(original, TEXT), before)
    torch.nn.init.zeros_(original.lm_head.weight)
    assert tiny.error(model.logits(TEXT), before) < 1e-4


def test_random_weights_need_only_the_config_and_are_seeded(tmp_path):
    tiny.config("qwen3.5").save_pretrained(tmp_path)
    first, second = (compiled(tmp_path, random_weights=True) for _ in range(2))
    assert (first.bundle.path / "weights.safetensors").stat().st_size < 10_000
    assert np.array_equal(first.logits(TEXT), second.logits(TEXT))
    assert 0.3 < first.logits(TEXT).std() < 3


def test_longrope_switches_at_the_length_that_the_model_does():
    factors = {"short_factor": [1.0] * 8, "long_factor": np.linspace(1, 9, 8).tolist()}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16, "factor": 64.0}
    original = tiny.model("yarn", rope_parameters=rope | factors)
    model = assert_matches(original, original, prefill_chunk=8)
    assert tiny.error(model.logits(TEXT[:16]), tiny.logits(original, TEXT[:16])) < 1e-4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_saved_by_a_windows_editor(checkpoint, folder, encoding):
    (folder / "generation_config.json").write_text('{\n"eos_token_id": 5\n}')
    for name in ("config.json", "generation_config.json"):
        (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")
    model = assert_matches(folder, AutoModelForCausalLM.from_pretrained(checkpoint))
    assert model.manifest.generation["stop_tokens"] == [5]


def test_tensors_that_the_config_has_no_place_for_are_reported(folder, caplog):
    edit_config(folder, num_hidden_layers=1, layer_types=None)
    assert len(compiled(folder).manifest.unused_tensors) == 11
    assert "11 tensors that its config has no place for, such as model.layers.1." in caplog.text


DAMAGE = {
    "cut off": (lambda f: (p := f / "model.safetensors").write_bytes(p.read_bytes()[:-99]), "download it again"),
    "a pointer": (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "Git LFS pointer"),
    "no weights": (lambda f: (f / "model.safetensors").unlink(), "neither model.safetensors"),
    "no config": (lambda f: (f / "config.json").unlink(), "config.json"),
    "bad config": (lambda f: (f / "config.json").write_text("{,}"), "config.json"),
    "bad tokenizer": (lambda f: (f / "tokenizer.json").write_text("{"), "tokenizer"),
    "a missing tensor": (lambda f: edit_weights(f, lambda t: t.pop("model.norm.weight")), "lacks .* model.norm.weight"),
    "another's config": (lambda f: edit_config(f, intermediate_size=128), "but config.json implies"),
    "a number as text": (lambda f: edit_config(f, vocab_size="256"), "vocab_size.*expected int, got str"),
    "too deep": (lambda f: edit_config(f, num_hidden_layers=10**9), "the limit is 1,024"),
    "unknown": (lambda f: edit_config(f, model_type="nonesuch"), "nonesuch"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_gets_one_message_and_leaves_nothing(folder, damage, monkeypatch, tmp_path):
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path / "cache"))
    spoil, cause = DAMAGE[damage]
    spoil(folder)
    with pytest.raises(EdgeLLMError, match=cause) as refusal:
        compiled(folder)
    assert "\n" not in str(refusal.value)
    assert not list(tmp_path.glob("cache/unsaved/*"))
