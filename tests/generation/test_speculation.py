"""Speculative decoding gives the tokens of plain decoding, and accepts the drafts that PyTorch would."""

import functools
from unittest import mock

import formats
import mtp
import pytest
import tiny
from sessions import emulated, session_on

import edgellm
from edgellm.base.targets import TARGETS
from edgellm.generation.request import Request
from edgellm.passes.plan import Plan
from edgellm.runtime.sampling import Sampling
from edgellm.tools.describe import describe
from tests.api.test_models import assert_accurate, assert_greedy

PROMPT, SHAPE = tiny.prompt(21), {"max_context": 64, "prefill_chunk": 16}
MIXING = {"all": 0.0, "some": 0.025, "none": 1.0}
SAMPLED = Sampling(temperature=0.3, top_k=20, top_p=0.9, repetition_penalty=1.3, frequency_penalty=0.1, seed=5)
GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(accepted, name="qwen3.5"):
        (model, head), folder = mtp.pair(name, MIXING[accepted]), tmp_path_factory.mktemp("mtp")
        model.save_pretrained(folder)
        mtp.add_to(folder, head)
        return model, head, folder

    return save


@functools.cache
def speculating(folder, max_batch):
    """Traced once for the reference and the emulator, whichever kernels that runs."""
    return edgellm.compile(folder, "sm120", device="cpu", speculate=3, max_batch=max_batch, **SHAPE)


def started(where, folder, kernels="auto", max_batch=2):
    if where == "gpu":
        return session_on(where, folder, speculate=3, max_batch=max_batch, kernels=kernels, **SHAPE)
    model = speculating(folder, max_batch)
    return (emulated(model, kernels) if where == "emulated" else model).start()


def run(session, steps, sampling=Sampling(), prompt=PROMPT, drafts=3):  # noqa: B008 (immutable)
    """The new tokens, and how many of them each round gave."""
    request, speculator = Request(prompt, sampling, steps, reuse=False, speculate=drafts), session.runner.speculator
    with mock.patch.object(speculator, "finish_round", wraps=speculator.finish_round) as rounds:
        session.complete([request])
        lengths = [call.args[1][0] for call in rounds.call_args_list if call.args[0].requests == (request,)]
    return [pick.token for pick in request.output], lengths


@pytest.mark.parametrize(
    ("where", "accepted", "kernels"),
    [
        *(("reference", accepted, "auto") for accepted in MIXING),
        *(("emulated", "some", kernels) for kernels in ("auto", "none")),
        *(pytest.param("gpu", accepted, "auto", marks=pytest.mark.gpu) for accepted in MIXING),
        pytest.param("gpu", "some", "none", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.xdist_group("speculation")
def test_greedy_output_is_that_of_plain_decoding(saved, no_builds, where, accepted, kernels):
    model, head, folder = saved(accepted)
    session = started(where, folder, kernels, max_batch=1 + (accepted == "some"))
    tokens, lengths = run(session, 24 if where == "emulated" else 43)  # to the end of the context
    assert_greedy([tokens], model, [PROMPT])
    expected = mtp.round_lengths(model, head, PROMPT, tokens, 3)
    assert lengths[: len(expected)] == expected
    assert {"all": set(expected) == {4}, "some": len(set(expected)) >= 3, "none": set(expected) == {1}}[accepted]


@pytest.mark.parametrize("where", ["reference", "emulated", GPU])
@pytest.mark.xdist_group("speculation")
def test_a_seed_gives_the_same_sample_with_and_without_drafts(saved, no_builds, where):
    session = started(where, saved("some")[2])
    tokens, lengths = run(session, 12, SAMPLED, PROMPT[:1])
    assert run(session, 12, SAMPLED, PROMPT[:1], drafts=0) == (tokens, [])
    assert max(lengths) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"quantize": "int4", "kv_cache": "fp8"}], ids=["float", "low-bit"])
def test_near_ties_in_16_bits_fall_the_same_way(saved, options):
    options = {"dtype": "bfloat16", "max_context": 512, **options}
    plain, drafting = (edgellm.compile(saved("some")[2], speculate=n, **options) for n in (0, 3))
    for settings in ({}, {"temperature": 1, "seed": 3}):
        assert drafting.generate(PROMPT, speculate=3, **settings).tokens == plain.generate(PROMPT, **settings).tokens


def test_stats_and_a_head_with_experts(saved, no_builds):
    model, _, folder = saved("all", "qwen3.5-moe")
    compiled = edgellm.compile(folder, "thor", device="cpu", speculate=3, **SHAPE)
    result = compiled.generate(PROMPT, 9)
    assert_greedy([result.tokens], model, [PROMPT])
    assert (result.stats.rounds, result.stats.acceptance_length) == (2, 4.0)
    assert min(result.stats.draft_seconds, result.stats.verify_seconds) > 0
    assert compiled.manifest.unused_tensors == []


def test_speculating_without_a_head_is_refused(checkpoint):
    with pytest.raises(edgellm.EdgeLLMError, match=r"lacks mtp\.fc\.weight"):
        edgellm.compile(checkpoint, "thor", speculate=3)
    with pytest.raises(edgellm.EdgeLLMError, match="give the folder"):
        edgellm.compile(tiny.model("qwen3.5"), "thor", speculate=3)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """NVFP4, with a global scale of its own on each of a layer's four input projections, and a BF16 head."""
    folder = tmp_path_factory.mktemp("published")
    model, head = mtp.pair("qwen3.5", MIXING["some"], linear_num_value_heads=8, intermediate_size=128)
    model = formats.write("modelopt-nvfp4", model, folder)
    mtp.add_to(folder, head)
    scales = mtp.load_file(folder / "model.safetensors")
    assert len({x.item() for key, x in scales.items() if ".0.linear_attn.in_" in key and key.endswith("_2")}) == 4
    return model, head, folder


@pytest.mark.parametrize(("target", "prefill"), [("sm110", "nvfp4"), ("sm87", "bfloat16"), ("sm120", "nvfp4")])
@pytest.mark.xdist_group("published")
def test_an_nvfp4_hybrid_with_a_float_head_compiles_as_published(published, cli_json, tmp_path, target, prefill):
    flags = ["--target", target, "--dtype", "bfloat16", "--speculate", 3, "--max-context", 64]
    products = cli_json("export", published[2], "-o", tmp_path, *flags)["products"]
    joined = {
        name: next(p for p in found if p["name"].count("in_proj") == 4)
        for name, found in products.items()
        if name in ("prefill", "verify")
    }
    assert (joined["prefill"]["weights"], joined["prefill"]["runs_in"]) == ("nvfp4", prefill)
    assert joined["verify"]["by"] == "gemv"
    assert {p["weights"] for p in products["draft"]} == {"bfloat16"}


def test_a_low_bit_models_drafts_read_an_int4_copy_of_a_large_head(no_builds, tmp_path):
    model, head = mtp.pair("qwen3.5", MIXING["some"], vocab_size=1100)
    model.save_pretrained(tmp_path)
    mtp.add_to(tmp_path, head)
    compiled = edgellm.compile(tmp_path, "thor", device="cpu", quantize="int4", speculate=3, **SHAPE)
    products = describe(compiled.manifest, Plan.of(compiled.module, TARGETS["sm110"], compiled.manifest))["products"]
    assert [products[name][0]["weights"] for name in ("head", "draft_head")] == ["float32", "int4"]
    drafted, plain = (compiled.generate(PROMPT, 30, temperature=0, speculate=n) for n in (3, 0))
    assert drafted.tokens == plain.tokens
    assert drafted.stats.accepted_drafts > 0


@pytest.mark.parametrize(
    ("where", "dtype"),
    [("reference", "float32"), *(pytest.param("gpu", t, marks=pytest.mark.gpu) for t in ("float32", "bfloat16"))],
)
def test_that_hybrid_is_right(published, no_builds, where, dtype):
    model, head, folder = published
    session = session_on(where, folder, speculate=3, dtype=dtype, **SHAPE)
    assert_accurate(session, model, [tiny.prompt(60)], 20, dtype)
    if dtype == "float32":
        tokens, lengths = run(session, 40)
        assert_greedy([tokens], model, [PROMPT])
        expected = mtp.round_lengths(model, head, PROMPT, tokens, 3)
        assert lengths[: len(expected)] == expected
