"""The choices of `quantize`: 8 bits, group sizes, heads and embeddings; and what `verify` says they cost."""

import json
import logging

import eagle
import mtp
import pytest
import tiny
import torch
from sessions import decode, emulated, logits_of

import edgellm
from edgellm.frontend.quantized import choice
from edgellm.frontend.quantized.original import Rounding
from edgellm.ir import DType
from tests.frontend.test_quantized import TEXT, compile_on_cpu, verify, write

pytestmark = pytest.mark.usefixtures("no_builds")
TABLE = "model.embed_tokens.weight"
ONE = {"num_hidden_layers": 1}


def saved(folder, name="qwen3", **changes):
    (made := tiny.model(name, **changes)).save_pretrained(folder)
    return made


def by_token(model):
    """The weights with a row for each token."""
    return {name: v.dtype for name, v in model.module.inputs("weight").items() if v.shape[:1] == (model.vocabulary,)}


def test_a_tied_head_and_its_embedding_share_one_packed_copy(tmp_path, caplog):
    saved(tmp_path, **ONE)
    with caplog.at_level(logging.WARNING, "edgellm"):
        model = compile_on_cpu(tmp_path, quantize="int4", group_size=32, quantize_embeddings=True)
    (table,) = model.manifest.tables
    assert by_token(model) == {f"{table}:codes": DType.I32, f"{table}:factors": DType.F32}
    assert {(model.manifest.packed[n], size) for n, size in model.manifest.rounded.items()} == {
        ("int4", 32),
        ("int8", 0),
    }
    assert f"{table} is held in int8" in caplog.text
    assert 'head_format="int4"' in caplog.text
    assert verify(model).passed
    ours, expected = (logits_of(each.start(), [TEXT[0][:9]], 1)[0] for each in (emulated(model), model))
    assert tiny.error(ours, expected) < 1e-4


def test_a_wide_head_that_is_not_tied_takes_4_bits_and_large_tables_go_too(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(choice, "WIDE_TABLE", 64)
    saved(tmp_path, "gemma4-shared", tie_word_embeddings=False)
    model = compile_on_cpu(tmp_path, quantize="nvfp4", quantize_head=True, quantize_embeddings=True)
    assert set(model.manifest.packed.values()) == {"nvfp4"}
    assert sorted(model.manifest.tables) == [TABLE, "model.embed_tokens_per_layer.weight"]
    assert all(":" in name for name in by_token(model))
    assert "int8" not in caplog.text
    assert verify(model).passed


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int4", "int8", "fp8", "nvfp4"])
def test_packed_embeddings_verify_on_the_gpu(tmp_path, format):
    saved(tmp_path)
    options = {"quantize": format, "head_format": format, "quantize_embeddings": True, "max_context": 128}
    assert verify(edgellm.compile(tmp_path, dtype="bfloat16", **options)).passed


@pytest.mark.parametrize("drafter", ["eagle", "mtp"])
def test_a_draft_head_reads_the_models_packed_embedding(tmp_path, drafter):
    if drafter == "mtp":
        target, head = mtp.pair("qwen3.5", 0.3, num_hidden_layers=1, layer_types=["full_attention"])
        target.save_pretrained(tmp_path)
        mtp.add_to(tmp_path, head)
        drafts = {"speculate": 2}
    else:
        head = eagle.Head(saved(tmp_path), **{eagle.TAPS: [0, 1]})
        drafts = {"draft": head.save(tmp_path / "head", "speculators")}
    model = compile_on_cpu(tmp_path, quantize="int8", quantize_embeddings=True, **drafts)
    tables = [
        [v.name for v in model.module[role].inputs if "embed" in v.name and v.rank == 2]
        for role in ("decoder", "draft")
    ]
    assert sorted(tables[0]) == sorted(tables[1]) == [f"{TABLE}:codes", f"{TABLE}:factors"]
    answer = decode(model.start(), TEXT, 8)[0]
    assert answer == model.logits(TEXT[0] + answer[:-1])[-8:].argmax(-1).tolist()


def test_verify_gives_the_divergence_from_the_float_model_on_a_text(tmp_path, cli):
    made, words = saved(tmp_path / "in", vocab_size=256, **ONE), "Ein Büschel Gras,\nzwei Steine."
    tiny.tokenizer().save_pretrained(tmp_path / "in")
    (tmp_path / "text").write_text(words + "\n", "utf-8-sig", newline="\r\n")
    said = cli("export", tmp_path / "in", "-o", tmp_path / "out", "--target", "orin", "--quantize", "int4").out
    assert "--calibration self" in said
    command = ("verify", tmp_path / "out", "--device", "cpu")  # which also finds the model untrained
    cost = json.loads(cli(*command, "--text", tmp_path / "text", "--json", status=1).out)["cost"]
    ids = tiny.tokenizer().encode(words)
    theirs = torch.tensor(tiny.logits(made, ids)).log_softmax(-1)
    Rounding(edgellm.load(tmp_path / "out", device="cpu").manifest.packed, DType.F32).apply(made)
    ours = torch.tensor(tiny.logits(made, ids)).log_softmax(-1)
    divergence = torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True).item()
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).float().mean().item()
    assert cost == pytest.approx({"kl_divergence": divergence, "top1_agreement": agreement, "tokens": len(ids)}, 1e-3)
    assert "over 1,536 tokens: KL divergence 0.0" in cli(*command, status=1).out


def test_a_quantized_checkpoints_cost_needs_its_original(tmp_path, cli_json):
    write("ct-w8a16", tmp_path / "in")
    saved(tmp_path / "float", hidden_size=128, intermediate_size=256, vocab_size=208, **ONE)
    compile_on_cpu(tmp_path / "in").save(tmp_path / "out")
    assert cli_json("verify", tmp_path / "out", "--device", "cpu")["cost"] is None
    cost = cli_json("verify", tmp_path / "out", "--device", "cpu", "--float-model", tmp_path / "float")["cost"]
    assert 0 < cost["kl_divergence"] < 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize_embeddings": True}, "quantize_embeddings goes with quantize"),
        ({"quantize": "int4", "head_format": "int8"}, "head_format goes with"),
        ({"quantize": "int4", "group_size": 48}, "group_size must be one of"),
        ({"quantize": "nvfp4", "group_size": 32}, "group_size goes with"),
        ({"calibration": "self"}, "calibration goes with quantize"),
        ({"quantize": "int4", "calibration": [" "]}, "calibration must be"),
        ({"quantize": "int4", "calibration": "self", "random_weights": True}, "does not go with random_weights"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(edgellm.EdgeLLMError, match=message):
        compile_on_cpu("unread", **options)
