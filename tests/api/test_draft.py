"""`draft` from the outside: with other options, in a bundle and on the command line, and what it refuses."""

import os
import shutil

import eagle
import pytest
import tiny
import tiny_encoder_decoder
import tiny_vision
import torch
from safetensors.torch import load_file, save_file

import edgellm
from edgellm import EdgeLLMError
from edgellm.base.options import Options
from edgellm.frontend.families.choice import open_source

SHAPE = {"target": "sm110", "device": "cpu", "max_context": 64, "prefill_chunk": 16}
SLOW = pytest.mark.skipif(not os.environ.get("EDGELLM_TEST_SLOW"), reason="set EDGELLM_TEST_SLOW=1")
TAPS = "eagle_aux_hidden_state_layer_ids"
ONE_LAYER = {"num_hidden_layers": 1}


def assert_as_plain(model, prompt, count=8, **settings):
    """Returns the stats of the run with drafts."""
    settings |= {"temperature": 1.0, "seed": 1, "prefix_cache": False}
    plain, drafted = (model.generate(prompt, count, speculate=n, **settings) for n in (0, 3))
    assert drafted.tokens == plain.tokens
    assert plain.stats.rounds == 0 < drafted.stats.rounds
    return drafted.stats


def test_the_commands_export_ngrams_and_run_them(checkpoint, cli, tmp_path, no_builds):
    flags = ["--target", "thor", "--max-context", 64, "--prefill-chunk", 16, "--draft", "ngram"]
    assert "up to 7 drafts a round, from ngram" in cli("export", checkpoint, "-o", tmp_path, *flags).out
    model, settings = edgellm.load(tmp_path, "cpu"), {"logit_bias": {5: 99.0}}
    stats = model.generate([5] * 20, 17, **settings).stats
    assert (stats.rounds, stats.proposed_drafts, stats.acceptance_length) == (2, 14, 8.0)
    answer = cli("run", tmp_path, "abab", "--device", "cpu", "--max-new-tokens", 6).out
    assert answer == model.generate("abab", 6, speculate=0).text + "\n"
    assert "compiled already" in cli("run", tmp_path, "abab", "--device", "cpu", "--draft", "ngram", status=2).err
    with pytest.raises(EdgeLLMError, match="speculate"):
        model.generate([5], speculate=8)


@pytest.mark.parametrize("vocabulary", [260, pytest.param(300, marks=SLOW)])
def test_a_rounded_drafter_with_other_padding_is_held_by_the_bundle(vocabulary, tmp_path, no_builds):
    """It is the model itself, with the rows of its embeddings cut or added to."""
    made = tiny.model("qwen3", vocab_size=280, **ONE_LAYER)
    for name, size in (("model", 280), ("small", vocabulary)):
        made.resize_token_embeddings(size, mean_resizing=False)
        made.save_pretrained(tmp_path / name)
        tiny.tokenizer().save_pretrained(tmp_path / name)
    options = SHAPE | {"quantize": "int4", "draft": tmp_path / "small"}
    edgellm.compile(tmp_path / "model", **options).save(tmp_path / "bundle")
    shutil.rmtree(tmp_path / "small")
    model = edgellm.load(tmp_path / "bundle", "cpu")
    assert model.manifest.packed["draft.model.layers.0.mlp.down_proj.weight"] == "int4"
    assert assert_as_plain(model, [1, 2, 3], 9, suppress_tokens=list(range(256, 280))).acceptance_length == 4
    assert_as_plain(model, [1, 279, 3], logit_bias={278: 5.0})


@pytest.mark.parametrize("kind", ["ngram", pytest.param("model", marks=SLOW), pytest.param("eagle", marks=SLOW)])
def test_images_and_low_bits(kind, tmp_path, no_builds):
    stock, draft = tiny_vision.model("qwen2-vl"), tmp_path / "drafter"
    if kind == "model":
        tiny.model("qwen3", vocab_size=260, **ONE_LAYER).save_pretrained(draft)
    elif kind == "eagle":
        eagle.Head(stock, 200, **{TAPS: [0, 1]}).save(draft, "speculators")
    options = SHAPE | {"draft": "ngram" if kind == "ngram" else draft, "speculate": 3, "max_image_tokens": 16}
    options |= {"quantize": "fp8", "activations": "float", "quantize_head": True}
    model = edgellm.compile(tiny_vision.save(stock, tmp_path / "model"), **options)
    chat, few = tiny_vision.messages(tiny_vision.image(16, 24), "?"), dict.fromkeys(range(5, 7), 9.0)
    assert assert_as_plain(model, chat, 16, logit_bias=few).accepted_drafts


def test_wrong_options_are_refused(checkpoint, bundle, cli, tmp_path):
    for model, options, cause in [
        (checkpoint, {"draft": tiny.model("qwen3")}, "a hub id or a folder, not a Qwen3ForCausalLM"),
        (checkpoint, {"draft": " "}, "draft must be"),
        (checkpoint, {"draft": tmp_path / "none"}, "cannot be used. There is no folder"),
        (checkpoint, {"draft": "ngram", "speculate": 4, "prefill_chunk": 4}, "larger than speculate"),
        (tiny_encoder_decoder.original("t5"), {"draft": "ngram"}, "draft is for decoder-only models"),
        (torch.nn.ReLU(), {"draft": "ngram", "example_inputs": torch.zeros(2)}, "draft"),
    ]:
        with pytest.raises(EdgeLLMError, match=cause):
            edgellm.compile(model, **SHAPE | options)
    with pytest.raises(EdgeLLMError, match="has no drafter"):
        edgellm.load(bundle, "cpu").generate([1], speculate=1)
    flags = ["--target", "thor", "--standalone", "--draft", "ngram"]
    assert "leave out draft" in cli("export", checkpoint, "-o", tmp_path / "out", *flags, status=2).err


def test_a_model_with_another_tokenizer_is_refused(checkpoint, tmp_path):
    tiny.config("qwen3").save_pretrained(tmp_path)
    with pytest.raises(EdgeLLMError, match="it has 211 tokens, and the model has 256"):
        edgellm.compile(checkpoint, draft=tmp_path, **SHAPE)
    tiny.tokenizer().save_pretrained(tmp_path)
    (path := tmp_path / "tokenizer.json").write_text(path.read_text().replace('"a":', '"aa":'))
    with pytest.raises(EdgeLLMError, match="is 'aa', and the model's is 'a'"):
        edgellm.compile(checkpoint, draft=tmp_path, **SHAPE)


@pytest.fixture
def head(tmp_path):
    return eagle.Head(tiny.model("qwen3", vocab_size=256), 100, **{TAPS: [0, 1]})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"speculators_model_type": "dflash"}, "only eagle3 is read"),
        ({"target_hidden_size": 32}, "trained for this model"),
        ({TAPS: [1, 2]}, "must ascend from 0 to at most 1"),
        ({"quantization_config": {}}, "quantized EAGLE-3 head"),
        ({"transformer_layer_config": {"model_type": "gemma2"}}, "only llama and qwen3"),
        ({"draft_vocab_size": 99}, "lacks a d2t of its 99"),
        ({"fc_norm": True}, "lacks the tensor model.fc_norm"),
    ],
)
def test_a_head_whose_config_does_not_fit_is_refused(changes, cause, head, checkpoint, tmp_path):
    with pytest.raises(EdgeLLMError, match=f"draft=.* cannot be used.*{cause}"):
        edgellm.compile(checkpoint, draft=head.save(tmp_path, "speculators", **changes), **SHAPE)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [("d2t", torch.full([100], 200), "ascending tokens under 256"), ("mask_hidden", torch.zeros(4), "has no place")],
)
def test_a_head_whose_tensors_do_not_fit_is_refused(name, tensor, cause, head, checkpoint, tmp_path):
    path = head.save(tmp_path, "speculators") / "model.safetensors"
    save_file({key: each.clone() for key, each in load_file(path).items()} | {name: tensor}, path)
    with pytest.raises(EdgeLLMError, match=cause):
        edgellm.compile(checkpoint, draft=tmp_path, **SHAPE)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_heads_copy_of_the_models_embeddings_is_not_held_twice(offset, head, checkpoint, tmp_path):
    head.weights["embed_tokens"] = head.target.get_input_embeddings().weight.detach() + offset
    source = open_source(checkpoint, Options(draft=head.save(tmp_path, "speculators")))
    source.open_weights(fetch=False)
    assert source.drafter.open_weights(fetch=False) == bool(offset)  # it needs a table of its own after all
