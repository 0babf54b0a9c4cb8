"""A tiny model of each way to take images, against transformers' processor and model. The survey tries every type."""

import functools
import json
import os
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import pytest
import seeing
import sessions
import tiny
import torch
from emulator.device import TARGET
from harness import Case
from seeing import ONE, TWO
from tiny_vision import image, messages, video

import edgellm
from edgellm.canary.trials import parse
from edgellm.generation.steps import fit_blocks
from edgellm.ir import DType
from edgellm.passes.decompose import decompose
from edgellm.passes.plan import Plan
from edgellm.runtime.cpu.interpreter import run
from edgellm.tasks.images import encode_images
from edgellm.tools.verify import verify_model

FAMILIES = {
    "llava_onevision": "tiles that are joined and scaled on the host, but only for an image that is alone",
    "gemma3": "attention that is bidirectional inside an image, over rings",
    "paligemma": "a prompt that is bidirectional throughout, and no chat template",
    "mistral3": "whole images of any size",
    "qwen3_vl": "features for the first layers too",
    "lfm2_vl": "tiles that are partly padding, from a processor of our own",
}
# On the CPU, EDGELLM_TEST_SLOW runs these, and gives every family's engines a trial build.
MORE = ("smolvlm", "llava", "llava_next", "internvl", "glm4v", "gemma4", "llama4")
SLOW = bool(os.environ.get("EDGELLM_TEST_SLOW"))
SHAPE = {"max_batch": 2, "max_context": 320, "prefill_chunk": 80, "vision": True}
GEMMA, SMALL = pytest.mark.xdist_group("tower-gemma3"), pytest.mark.xdist_group("tower-llava_onevision")
ON_THE_CPU = [pytest.param(name, "cpu", marks=pytest.mark.xdist_group(f"tower-{name}")) for name in FAMILIES]
ON_THE_CPU += [(name, "cpu") for name in MORE if SLOW]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def make(name):
        if name == "llama4":
            pytest.importorskip("transformers", "5.27")  # 5.17 has an earlier form of this tower, which is refused
        return (folder := tmp_path_factory.mktemp(name)), *seeing.save(name, folder)

    return make


@pytest.fixture(scope="module")
def compiled(saved):
    @functools.cache
    def make(name, where, dtype):
        with pytest.MonkeyPatch.context() as patch:
            if where == "cpu" and not SLOW:
                patch.setattr("edgellm.api.pipeline._build", lambda *_: None)
            options = SHAPE | ({"draft": "ngram", "speculate": 2} if name == "gemma3" else {})
            options |= {"max_context": 400} if name == "gemma4" else {}  # each frame has 70 tokens
            return edgellm.compile(
                saved(name)[0], "sm110" if where == "cpu" else "auto", device=where, dtype=dtype, **options
            )

    return lambda name, where="cpu", dtype="float32": make(name, where, dtype)


def greedy(original, processor, chat, count):
    given = seeing.inputs(processor, chat)
    tokens = original.generate(**given, max_new_tokens=count, do_sample=False, eos_token_id=-1)
    return tokens[0, given["input_ids"].shape[1] :].tolist()


def assert_accurate(model, original, processor, chats):
    for chat, ours in zip(chats, seeing.compiled_logits(model, chats), strict=True):
        assert seeing.error(ours, seeing.expected(original, processor, chat)) <= 1e-4


@pytest.mark.parametrize(
    ("name", "where"),
    [*ON_THE_CPU, *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in (*FAMILIES, *MORE))],
)
def test_one_image_and_two_match_pytorch_in_a_batch(name, where, saved, compiled):
    model, stock = compiled(name, where), saved(name)[1:]
    assert_accurate(model, *stock, [ONE, TWO])
    assert any(run.program == "tower" and run.checks for trial in parse(model.bundle.canary) for run in trial)
    answers = model.generate_batch([TWO, ONE], 3, stop_tokens=[])
    assert [answer.tokens for answer in answers] == [greedy(*stock, chat, 3) for chat in (TWO, ONE)]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "dtype"), [("gemma3", "bfloat16"), ("mistral3", "float16")])
def test_the_gpu_is_as_accurate_as_pytorch_in_16_bits(name, dtype, saved, compiled):
    folder, original, processor = saved(name)
    rounded = type(original).from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    exact, theirs = (seeing.expected(each, processor, TWO)[1] for each in (original, rounded))
    ((_, ours),) = seeing.compiled_logits(compiled(name, "cuda", dtype), [TWO])
    assert tiny.error(ours, exact) <= 2 * tiny.error(theirs, exact)


@pytest.mark.skipif(not find_spec("torchvision"), reason="transformers' processors for video need torchvision")
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["qwen3_vl", "glm4v", "internvl", "gemma4"])
def test_videos_match_the_stock_processor_and_model(name, where, saved, compiled):
    stock = saved(name)[1:]
    assert_accurate(compiled(name, where), *stock, seeing.with_videos(name, stock[1]))


@pytest.mark.xdist_group("tower-qwen3_vl")
def test_a_video_with_timestamps_is_the_images_that_its_text_names(saved, compiled):
    """Each frame comes twice, as an image does in a patch."""
    first, second = video(2, 64, 96)["video"]
    shown = messages({"video": [first, first, second, second], "fps": 0.5}, "?")
    (ours,) = seeing.compiled_logits(compiled("qwen3_vl"), [shown])
    spelled = messages("<1.0 seconds>", first, "<5.0 seconds>", second, "?")
    assert seeing.error(ours, seeing.expected(*saved("qwen3_vl")[1:], spelled)) <= 1e-4


@SMALL
def test_a_model_that_encodes_frames_in_its_own_way_refuses_them(compiled):
    with pytest.raises(edgellm.EdgeLLMError, match="takes no video: it does not encode frames as it does images"):
        compiled("llava_onevision").generate(messages(video(2, 20, 20)))


@GEMMA
def test_only_prefill_takes_blocks_so_decode_keeps_its_kernel(saved, compiled):
    model = compiled("gemma3")
    plan = Plan(model.module, TARGET, "auto", SHAPE["max_context"])
    launched = [graph.name for launch, graph in plan.launches if launch.kernel.name == "attention"]
    assert [launched.count(name) for name in ("tower", "prefill", "decode")] == [2, 0, 2]
    assert any(state.kind == "ring" for state in plan.states.values())


@GEMMA
@pytest.mark.skipif(not SLOW, reason="EDGELLM_TEST_SLOW runs it")
@pytest.mark.parametrize("kernels", ["auto", "none"])
def test_blocks_match_pytorch_on_the_emulator(kernels, saved, compiled):
    model = sessions.emulated(compiled("gemma3"), kernels, replace(TARGET, multiprocessors=2))
    assert_accurate(model, *saved("gemma3")[1:], [messages("x" * 60, image(30, 40), "y")])


def test_the_plain_form_of_a_mask_with_blocks_is_its_reference():
    """Over a ring that has wrapped."""
    case = Case()
    past, within = case.input(DType.I32, 1, values=9), case.input(DType.F32, 1, 1, 4, 4)
    mask = case.op("causal_mask", past, case.binary("gt", within, 0), tokens=4, capacity=6, window=3, chunk=0)
    module, given = case.module_of(mask), [torch.tensor(x) for x in case.arrays({}).values()]
    (expected,) = run(module.graphs["main"], given, {})
    assert decompose(module) == 1
    assert torch.equal(run(module.graphs["main"], given, {})[0], expected)
    assert expected[0, 0, 0, [4, 5, 0]].tolist() == (given[1][0, 0, 0, 1:] > 0).tolist()


@GEMMA
def test_blocks_go_with_reused_prefixes_and_drafts(saved, compiled):
    model, stock = compiled("gemma3"), saved("gemma3")[1:]
    first = messages("ab" * 30, image(30, 40, 5), "ab")
    later = [*first, {"role": "assistant", "content": [{"type": "text", "text": "c"}]}, *messages(image(30, 40, 6))]
    answers = [model.generate(chat, 5, stop_tokens=[]) for chat in (first, later)]
    assert [answer.tokens for answer in answers] == [greedy(*stock, chat, 5) for chat in (first, later)]
    assert answers[1].stats.cached_tokens >= answers[0].stats.prompt_tokens
    few = {"logit_bias": {7: 50.0}, "stop_tokens": []}
    drafted = model.generate(first, 8, speculate=2, **few)
    assert (drafted.tokens, drafted.stats.rounds > 0) == (model.generate(first, 8, speculate=0, **few).tokens, True)


@pytest.mark.parametrize(
    ("start", "wanted", "expected"), [(0, 90, (20, 32)), (20, 70, (32, 32)), (52, 40, (18, 32)), (70, 25, (22, 30))]
)
def test_no_chunk_ends_inside_a_block(start, wanted, expected):
    """The last is too near the context's end for a standard length."""
    assert fit_blocks([range(20, 50), range(70, 92)], start, wanted, 32, 100) == expected


@pytest.mark.xdist_group("tower-paligemma")
def test_a_prompt_that_is_one_block_shares_no_prefix_and_must_fit_a_chunk(saved, compiled):
    model, chats = compiled("paligemma"), [messages(image(20, 20), f"the same start {end}") for end in "ab"]
    answers = [model.generate(chat, 2, stop_tokens=[]) for chat in chats]
    assert (answers[1].tokens, answers[1].stats.cached_tokens) == (greedy(*saved("paligemma")[1:], chats[1], 2), 0)
    with pytest.raises(edgellm.EdgeLLMError, match="prefill_chunk of at least"):
        model.generate(messages(image(20, 20), "x" * 70))
    with pytest.raises(edgellm.EdgeLLMError, match="takes one message"):
        model.generate([*ONE, *ONE])


@GEMMA
def test_text_that_spells_a_placeholder_stays_text(compiled):
    model, spelled = compiled("gemma3"), "<boi_token><image_token>"
    prompt, plain = (
        encode_images(messages(text, image(20, 20)), model.tokenizer, model.manifest.task, 320)
        for text in (spelled, "")
    )
    assert len(prompt.tokens) == len(plain.tokens) + len(spelled)
    assert prompt.blocks == [range(block.start + len(spelled), block.stop + len(spelled)) for block in plain.blocks]


@SMALL
def test_many_small_images_are_refused_before_all_are_cut(compiled):
    model, unread = compiled("llava_onevision"), [b"not an image"] * 9
    with pytest.raises(edgellm.errors.ContextLengthError, match="With image 32 "):
        model.generate(messages(*[image(2, 2)] * 32, *unread))


def test_quantize_leaves_a_tower_of_tiles_as_it_is_and_verify_checks_it(saved, no_builds):
    model = edgellm.compile(
        saved("llava_next")[0], "sm110", device="cpu", max_context=64, quantize="fp8", activations="float"
    )
    assert len(model.manifest.packed) == 14
    verdict = verify_model(model, None, False, lambda _: None)
    assert (verdict.comparisons[0].name, verdict.first_difference) == ("tower", None)


def test_a_tower_that_does_not_compile_is_refused_if_asked_for_and_else_left_out(tmp_path, caplog, no_builds):
    original, _ = seeing.save("llava", tmp_path)
    stored = json.loads((path := tmp_path / "preprocessor_config.json").read_text())
    path.write_text(json.dumps(stored | {"size": {"shortest_edge": 56}, "do_center_crop": False}))
    compile_it = functools.partial(edgellm.compile, tmp_path, "sm110", device="cpu", max_context=32)
    with pytest.raises(edgellm.errors.UnsupportedError, match="takes pixel_values in any size"):
        compile_it(vision=True)
    model, text = compile_it(), tiny.prompt(9)
    assert "Compiled for text only" in caplog.text
    assert tiny.error(model.logits(text), tiny.logits(original, text)) <= 1e-4
    with pytest.raises(edgellm.EdgeLLMError, match="in any size"):
        model.generate(ONE)


@SMALL
def test_a_rule_of_the_hosts_that_the_model_does_not_follow_is_refused(saved):
    def upside_down(self, image_features, image_sizes, image_newline, vision_aspect_ratio):
        return [stock(self, image_features, image_sizes, image_newline, vision_aspect_ratio)[0][0].flip(0)], None

    folder, original, _ = saved("llava_onevision")
    stock = type(original.model).pack_image_features
    with (
        mock.patch.object(type(original.model), "pack_image_features", upside_down),
        pytest.raises(edgellm.errors.UnsupportedError, match="its own way to join tiles"),
    ):
        edgellm.compile(folder, "sm110", device="cpu", vision=True)
    with pytest.raises(edgellm.EdgeLLMError, match="max_image_tokens does not go with"):
        edgellm.compile(folder, "sm110", device="cpu", max_image_tokens=64)
