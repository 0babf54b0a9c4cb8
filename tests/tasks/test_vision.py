"""Tiny stock models with their towers against eager PyTorch: on the reference, on the emulator, and on the GPU."""

import functools
import io
import os
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import mtp
import numpy as np
import pytest
import seeing
import sessions
import tiny
import tiny_vision
import torch
from emulator.device import TARGET
from tiny_vision import PREPROCESSOR, image, messages, video
from transformers import AutoModelForImageTextToText

import edgellm
from edgellm.api.standalone import write_standalone
from edgellm.base.artifacts import Artifacts
from edgellm.base.options import Options
from edgellm.base.targets import TARGETS
from edgellm.cli import main
from edgellm.frontend.families.vision.probe import probe
from edgellm.frontend.source import Source
from edgellm.generation.request import Request
from edgellm.kernels.nvrtc import cubin_key
from edgellm.passes.plan import Plan
from edgellm.tasks.images import encode_images
from edgellm.tasks.tower import ImageConditioning, run_tower
from edgellm.tools.verify import verify_model

# 5 by 9 tokens, with four sizes of window, and 6 by 2. Each lies across the end of a prefill chunk.
TWO = messages("Is ", image(41, 70), " like ", image(50, 17, 1), "?")
ONE, NONE = messages(image(24, 16, 2), "Hm."), messages("No image.")
FOLLOWING = [17, tiny_vision.IDS["image_token_id"], 5]  # a generated image token is a token like any other
SHAPE = {"max_batch": 3, "max_context": 160, "prefill_chunk": 32, "max_image_tokens": 64}
NAMES = ("qwen2.5-vl", "qwen3.5") if os.environ.get("EDGELLM_TEST_SLOW") else ("qwen2.5-vl",)
ON_THE_CPU = [pytest.param(name, marks=pytest.mark.xdist_group(f"tower-{name}")) for name in NAMES]
SHARED = pytest.mark.xdist_group("tower-qwen2.5-vl")
original = functools.cache(tiny_vision.model)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: tiny_vision.save(original(name), tmp_path_factory.mktemp("vision")))


@pytest.fixture(scope="module")
def compiled(saved):
    @functools.cache
    def make(name):
        with pytest.MonkeyPatch.context() as patch:
            if name != "qwen2.5-vl":
                patch.setattr("edgellm.api.pipeline._build", lambda *_: None)
            return edgellm.compile(saved(name), "sm110", device="cpu", **SHAPE)

    return make


def loaded(folder, dtype):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=getattr(torch, dtype), attn_implementation="eager")


def emulated(model, kernels="auto"):
    return sessions.emulated(model, kernels, replace(TARGET, multiprocessors=2))


def logits(model, chats):
    """Of each prompt, then of FOLLOWING in batched decode steps."""
    requests = []
    for chat in chats:
        requests.append(Request(tiny_vision.inputs(chat)["input_ids"][0].tolist() + FOLLOWING, reuse=False))
        if chat is not NONE:
            requests[-1].conditioning = ImageConditioning(
                encode_images(chat, model.tokenizer, model.manifest.task, 160)
            )
    return model.start().logits(requests, len(FOLLOWING))


def assert_accurate(model, stock, chats, rounded=None):
    for ours, chat in zip(logits(model, chats), chats, strict=True):
        exact = tiny_vision.logits(stock, chat, FOLLOWING)
        for rows in (slice(None), slice(-len(FOLLOWING), None)):
            theirs = rounded and tiny.error(tiny_vision.logits(rounded, chat, FOLLOWING)[rows], exact[rows])
            assert tiny.error(ours[rows], exact[rows]) <= (2 * theirs if rounded else 1e-4)


def assert_greedy(model, stock, chats, count):
    tokens = [generation.tokens for generation in model.generate_batch(chats, count)]
    assert tokens == [tiny_vision.generate(stock, chat, count) for chat in chats]


@pytest.mark.parametrize("name", ON_THE_CPU)
class TestWithoutGpu:
    def test_the_reference_matches_pytorch(self, name, compiled):
        assert_accurate(compiled(name), original(name), [ONE, NONE, TWO])
        assert_greedy(compiled(name), original(name), [NONE, TWO, ONE, NONE], 4)

    def test_the_runtime_matches_pytorch(self, name, compiled):
        model = emulated(compiled(name))
        assert_accurate(model, original(name), [NONE, TWO])
        for chat in (ONE, NONE):
            assert_greedy(model, original(name), [chat], 3)


@SHARED
def test_a_stream_resumes_after_other_images_and_sampling_follows_the_seed(compiled):
    model, settings = compiled("qwen2.5-vl"), {"temperature": 1.0, "seed": 3}
    expected, stream = model.generate(TWO, 5, **settings), model.stream(TWO, 5, **settings)
    first = [next(stream), next(stream)]
    model.generate(ONE, 1)
    assert [piece.token for piece in [*first, *stream]] == expected.tokens
    assert expected.stats.prompt_tokens == tiny_vision.inputs(TWO)["input_ids"].shape[1]


@SHARED
def test_a_prefix_with_the_same_image_is_reused_and_one_with_another_image_is_not(compiled, monkeypatch):
    model, seen = compiled("qwen2.5-vl"), []
    first, other = (messages(image(32, 32, seed), "a long question") for seed in (11, 12))
    expected = [model.generate(chat, 4, prefix_cache=False).tokens for chat in (first, other)]
    monkeypatch.setattr("edgellm.tasks.patches.run_tower", lambda *given: seen.append(1) or run_tower(*given))
    results = [model.generate(chat, 4) for chat in (first, first, other)]
    assert [result.tokens for result in results] == [expected[0], expected[0], expected[1]]
    start = encode_images(other, model.tokenizer, model.manifest.task, 160).places[0][0]
    assert results[1].stats.cached_tokens == results[1].stats.prompt_tokens - 1
    assert (results[2].stats.cached_tokens <= start, len(seen)) == (True, 2)
    again = messages("Once more: ", first[0]["content"][0]["image"])  # in no prefix, and still not encoded again
    assert (model.generate(again, 4).tokens, len(seen)) == (tiny_vision.generate(original("qwen2.5-vl"), again, 4), 2)
    model.generate(again, 1, prefix_cache=False)
    assert len(seen) == 3


def stock_video_logits(stock, frames, fps):
    """For frames of 2 by 3 tokens, which need no scaling, and then an image."""
    pixels = (np.stack([*frames, frames[-1]]) / 255 - PREPROCESSOR["image_mean"]) / PREPROCESSOR["image_std"]
    patches = torch.tensor(pixels).float().view(-1, 2, 2, 2, 4, 3, 2, 4, 3).permute(0, 2, 5, 3, 6, 8, 1, 4, 7)
    given = tiny_vision.inputs(messages({"type": "video"}, image(16, 16), "Hm."))
    ids = given["input_ids"][0]
    ids = ids.repeat_interleave(torch.where(ids == 259, 6 * len(patches), 1))[None]
    given |= {"input_ids": ids, "mm_token_type_ids": (ids == 258) + 2 * (ids == 259)}
    given |= {"pixel_values_videos": patches.reshape(-1, 96), "video_grid_thw": torch.tensor([[len(patches), 4, 6]])}
    stock.model.rope_deltas = None
    with torch.no_grad():
        return stock(**given, second_per_grid_ts=torch.tensor([2 / fps])).logits[0]


@SHARED
@pytest.mark.parametrize("fps", [24, 1.5, 0.01])
def test_a_video_beside_an_image_matches_pytorch(fps, compiled):
    """Its last frame has no pair. At the lowest rate its time runs far past the context."""
    chat = messages(clip := video(7, 16, 24, fps), image(16, 16), "Hm.")
    ((_, ours),) = seeing.compiled_logits(compiled("qwen2.5-vl"), [chat])
    expected = stock_video_logits(original("qwen2.5-vl"), clip["video"], fps)
    assert tiny.error(ours[: len(expected)], expected) <= 1e-4


@SHARED
def test_a_video_that_grows_reuses_its_first_frames_but_not_at_another_rate(compiled, tmp_path, caplog):
    model, frames = compiled("qwen2.5-vl"), video(6, 16, 24)["video"]
    frames[0].save(path := tmp_path / "<|image_pad|>.png")
    clips = [
        {"video": [str(path), *frames[1:4]], "fps": 2},
        {"video": np.stack(frames), "fps": 2},
        {"video": deque(frames)},
    ]
    answers = [model.generate(messages(clip, "<|video_pad|>?"), 3, split_special_tokens=True) for clip in clips]
    assert answers[2].stats.cached_tokens <= len("<user>") + 1 == answers[1].stats.cached_tokens - 2 * 6
    fresh = model.generate(messages(clips[1], "<|video_pad|>?"), 3, split_special_tokens=True, prefix_cache=False)
    assert answers[1].tokens == fresh.tokens
    assert model.generate(messages(video(3, 80, 80)), 1).stats.prompt_tokens == len("<user><assistant>") + 2 + 2 * 64
    assert caplog.text.count("Scaled video 1 to 64 by 64") == 1


BAD_VIDEOS = {
    "no file is decoded": {"type": "video", "video": "clip.mp4"},
    "a list of images": {"type": "video", "video": []},
    "fps of video 1": video(2, 16, 16, 0),
    "Frame 2 of video 1 differs in size": {"video": [image(16, 16), image(16, 24)]},
    "Cannot read frame 2 of video 1": {"video": [image(16, 16), b""]},
    "With video 1 the prompt has at least 2,000,004": {"video": [image(16, 16), *[b""] * 10**6]},
}


@SHARED
@pytest.mark.parametrize("cause", BAD_VIDEOS)
def test_a_bad_video_is_refused_with_its_cause(cause, compiled):
    with pytest.raises(edgellm.EdgeLLMError, match=cause):
        compiled("qwen2.5-vl").generate(messages(BAD_VIDEOS[cause]))


@SHARED
def test_the_task_of_a_released_bundle_still_gives_the_stock_patches_and_positions(compiled, monkeypatch):
    model, stored, seen = compiled("qwen2.5-vl"), PREPROCESSOR, []
    old = {"kind": "images", "image_token": 258, "patch_size": 4, "temporal_patch_size": 2, "merge_size": 2}
    old |= {"window_side": 4, "table_side": 0, "max_tokens": 64, "max_windows": 16, "resample": 3, "rescale": 1 / 255}
    old |= {"checkpoint_pixels": 8192, "min_pixels": 256, "max_pixels": 4096}
    old |= {"mean": stored["image_mean"], "std": stored["image_std"]}
    prompt, new = (encode_images(ONE, model.tokenizer, task, 160) for task in (old, model.manifest.task))
    assert (prompt.tokens, prompt.by_token["image_shift"].tolist()) == (
        new.tokens,
        new.by_token["image_shift"].tolist(),
    )
    monkeypatch.setattr("edgellm.tasks.patches.run_tower", lambda _, arrays, *__: seen.append(arrays["patches"]))
    prompt.parts[0].encode(None)
    assert tiny.error(seen[0][:6].reshape(24, -1), tiny_vision.inputs(ONE)["pixel_values"]) == 0


@SHARED
@pytest.mark.parametrize("size", [(3, 3), (8, 8 * 64), (8 * 32, 16), (64, 64), (300, 200)])
def test_the_tower_matches_from_the_least_image_to_past_the_limit(size, compiled):
    model, chat = compiled("qwen2.5-vl"), messages(image(*size))
    given = tiny_vision.inputs(chat, size={"shortest_edge": 4 * 64, "longest_edge": 64 * 64})
    with torch.no_grad():
        expected = original("qwen2.5-vl").model.visual(given["pixel_values"], given["image_grid_thw"]).pooler_output
    prompt = encode_images(chat, model.tokenizer, model.manifest.task, 160)
    assert tiny.error(prompt.parts[0].encode(model.start().machine), expected) <= 1e-4


@SHARED
def test_qwen_vl_exports_for_thor_and_orin_with_every_kernel_that_decode_needs(saved, compiled):
    orin = edgellm.compile(saved("qwen2.5-vl"), "sm87", dtype="bfloat16", device="cpu", **SHAPE | {"max_batch": 1})
    for model in (compiled("qwen2.5-vl"), orin):
        plan = Plan(model.module, TARGETS[model.manifest.target], "auto", 160)
        stored = Artifacts([model.bundle.path])
        assert all(stored.find(cubin_key(kernel, plan.target), "cubin") for kernel in plan.kernels([]))
        launched = [(graph.name, launch.kernel.name) for launch, graph in plan.launches]
        assert launched.count(("decode", "attention")) == 2
        assert launched.count(("tower", "attention")) == 3
        assert model.manifest.unused_tensors == []
    assert_accurate(orin, original("qwen2.5-vl"), [TWO], loaded(saved("qwen2.5-vl"), "bfloat16"))


@SHARED
def test_the_tower_never_holds_a_score_for_each_pair_of_patches(compiled):
    plan = Plan(compiled("qwen2.5-vl").module, TARGET, "auto", 160)
    networks = [node.attrs["graph"] for node in plan.programs["tower"].nodes if node.op == "engine"]
    patches = 4 * SHAPE["max_image_tokens"]
    assert networks
    assert all(node.output.type.concrete(each.largest).count(patches) < 2 for each in networks for node in each.nodes)


@SHARED
def test_run_shows_images_once_or_with_the_first_message_of_a_chat(compiled, tmp_path, capsys, monkeypatch):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["run", str(model.bundle.path), "--device", "cpu", "--max-new-tokens", "3", *map(str, arguments)])
        return stop.value.code, capsys.readouterr()

    model, paths = compiled("qwen2.5-vl"), [tmp_path / "a b.png", tmp_path / "ç.jpg"]
    for n, path in enumerate(paths):
        image(20, 30 + 9 * n).save(path)
    chat, flags = messages(*paths, "Hi"), ["--image", paths[0], "--image", paths[1]]
    first = model.generate(chat, 3)
    assert first.tokens == tiny_vision.generate(original("qwen2.5-vl"), chat, 3)
    assert run("Hi", *flags) == (0, (first.text + "\n", ""))
    second = model.generate(
        [*chat, {"role": "assistant", "content": first.text}, {"role": "user", "content": "So?"}], 3
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nSo?\n"))
    assert run(*flags)[1].out == f"{first.text}\n{second.text}\n"
    for arguments, cause in [(["--image", tmp_path / "gone.png"], "gone.png"), ([*flags, "--raw"], "--raw")]:
        status, printed = run("Hi", *arguments)
        assert status == 2
        assert cause in printed.err


@SHARED
def test_verify_names_a_tower_that_differs(compiled, tmp_path):
    model, other = compiled("qwen2.5-vl"), tiny_vision.model("qwen2.5-vl")
    verdict = verify_model(model, None, False, lambda _: None)
    assert (len(verdict.comparisons), verdict.first_difference) == (5, None)
    other.model.visual.blocks[1].norm1.weight.data *= 1.1
    assert (
        verify_model(model, str(tiny_vision.save(other, tmp_path)), False, lambda _: None).first_difference == "tower"
    )


@SHARED
def test_a_standalone_engine_with_a_tower_is_refused(compiled):
    model = compiled("qwen2.5-vl")
    with pytest.raises(edgellm.EdgeLLMError, match="vision=False"):
        write_standalone(model.bundle, SimpleNamespace(engines="built"), "auto", model.bundle.path / "x", print)


def test_a_checkpoint_that_is_also_a_language_model_leaves_its_tower_out_unless_asked(saved):
    source = Source(saved("qwen3.5"), Options())
    assert (type(source.model).__name__, source.has_tower) == ("Qwen3_5ForCausalLM", False)
    assert not Source(original("qwen3.5"), Options()).has_tower
    assert probe(Source(saved("qwen3.5"), Options(vision=True)))[0]["max_tokens"] == 128
    assert Source(saved("qwen2.5-vl"), Options()).has_tower
    with pytest.raises(edgellm.EdgeLLMError, match="no vision tower"):
        Source(tiny.model("qwen3"), Options(vision=True))


def test_a_loaded_model_compiles_without_its_tower_and_then_refuses_images(no_builds):
    stock, text = original("qwen2.5-vl"), tiny.prompt(9)
    model = edgellm.compile(stock, "sm110", device="cpu", max_context=32, vision=False)
    assert tiny.error(model.logits(text), tiny.logits(stock, text)) <= 1e-4
    assert not any("visual" in name or "image" in name for name in model.module.inputs("weight", "input"))
    with pytest.raises(edgellm.EdgeLLMError, match="vision=True"):
        model.generate(ONE)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_speculation_keeps_the_tokens_and_quantize_leaves_the_tower_as_it_is(device, tmp_path, no_builds):
    stock = original("qwen3.5")
    mtp.add_to(tiny_vision.save(stock, tmp_path), mtp.make_head(stock.model.language_model))
    options = SHAPE | {"max_batch": 2, "speculate": 2, "quantize": "fp8", "activations": "float"}
    model = edgellm.compile(tmp_path, "sm110" if device == "cpu" else "auto", device=device, **options)
    drafted, plain = model.generate(TWO, 8), model.generate(TWO, 8, speculate=0)
    assert (drafted.tokens, plain.stats.rounds) == (plain.tokens, 0)
    assert drafted.stats.rounds
    assert model.manifest.packed
    assert not any("visual" in name for name in model.manifest.packed)
    assert verify_model(model, None, False, lambda _: None).first_difference is None


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "kernels"), [*((name, "auto") for name in tiny_vision.CONFIGS), ("qwen2.5-vl", "none")]
)
def test_the_gpu_matches_pytorch_with_two_images_alone_and_in_a_batch(name, kernels, saved):
    model = edgellm.compile(loaded(saved(name), "float32"), kernels=kernels, **SHAPE)
    for chats in ([NONE, TWO, ONE], [TWO], [NONE]):
        assert_accurate(model, original(name), chats)
        assert_greedy(model, original(name), chats, 10)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "dtype"), [("qwen2.5-vl", "bfloat16"), ("qwen3.5", "float16")])
def test_the_gpu_is_as_accurate_as_pytorch_in_16_bits(name, dtype, saved):
    model = edgellm.compile(saved(name), dtype=dtype, **SHAPE | {"max_batch": 1})
    assert_accurate(model, original(name), [TWO], loaded(saved(name), dtype))


@SHARED
def test_tools_a_regex_and_spelled_control_tokens_go_with_an_image(compiled, tmp_path):
    model, spelled = compiled("qwen2.5-vl"), "<|vision_end|><|image_pad|>"
    image(24, 16).save(path := tmp_path / "<|video_pad|>.png")
    chat, settings = messages(path, spelled), {"split_special_tokens": True}
    chat[0]["content"][0]["image"] = str(path)
    tokens = model.prepare([chat], **settings)[0].request.prompt
    assert [token for token in tokens if token >= 256] == [256, *[258] * 6, 257]
    assert spelled in model.tokenizer.decode(tokens)
    assert model.generate(chat, 2, regex="[0-9]{2}", **settings).text.isdigit()
    tools = [{"type": "function", "function": {"name": "f"}}]
    shown = model._chat(chat, model._settings(None, {"tools": tools, **settings}))
    prompt = encode_images(shown.prompt, shown.tokenizer, model.manifest.task, 1024)  # past this model's context
    assert (len(prompt.parts), "<tools>" in model.tokenizer.decode(prompt.tokens)) == (1, True)
