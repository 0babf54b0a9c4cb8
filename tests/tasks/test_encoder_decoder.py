"""Tiny encoder-decoder models against transformers: on the reference, on the emulator, and on the GPU."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import speech
import tiny
import torch
import transformers as tf
from sessions import emulated
from tiny_encoder_decoder import (
    CONFIGS,
    CONTEXT,
    PROMPTS,
    RATE,
    SIZES,
    SPECIAL,
    UNGUARDED,
    compiled,
    logits,
    noise,
    original,
    score,
    sources,
)

import edgellm
from edgellm import EdgeLLMError
from edgellm.base.targets import TARGETS
from edgellm.cli import main
from edgellm.frontend.families import whisper
from edgellm.frontend.hf import skeleton
from edgellm.frontend.hf.hooks import Hooks
from edgellm.generation.request import Request
from edgellm.ir import Builder, DType, Graph, Module, TensorType, Value
from edgellm.passes.plan import Plan
from edgellm.passes.query_scale import fuse_query_scale
from edgellm.runtime.cpu.interpreter import run
from edgellm.runtime.sampling import Sampling
from edgellm.tasks.encoder_decoder import Source
from edgellm.tools.verify import verify_model


def group(name):
    return pytest.mark.xdist_group(f"tiny-{name}")


EVERY_MODEL = pytest.mark.parametrize("name", [pytest.param(name, marks=group(name)) for name in CONFIGS])
TEXT_MODELS = pytest.mark.parametrize("name", [pytest.param(name, marks=group(name)) for name in ("bart", "t5")])


def assert_accurate(model, name, cases=((2, 25, 3), (2, 5, 2), (1, CONTEXT, 3))):
    """Each case is a batch, a length, and how many of its last tokens are scored. Long ones are prefilled in chunks."""
    for batch, length, last in cases:
        given, texts = sources(name)[-batch:], [tiny.prompt(length, n) for n in range(batch)]
        for ours, source, text in zip(score(model, given, texts, last), given, texts, strict=True):
            assert tiny.error(ours, logits(original(name), source, text)[-last:]) <= 1e-4


def request_for(model, source, prompt, count, sampling, timestamps):
    given = Source(source, model.manifest.task, prompt_length=len(prompt), timestamps=timestamps)
    return Request(prompt, replace(sampling, logprobs=0), count, given)


def assert_transcribes(model):
    extract = tf.WhisperFeatureExtractor(128, chunk_length=1)
    clips = [noise(2.5), noise(1, 1), noise(1, 2)]
    for clip, result in zip(clips, model.transcribe_batch(clips, max_new_tokens=20, **UNGUARDED), strict=True):
        heard = extract(clip, sampling_rate=RATE, truncation=False, padding="longest", return_tensors="pt")
        expected = original("whisper").generate(
            heard.input_features, task="transcribe", return_timestamps=len(clip) > RATE, max_new_tokens=20
        )
        assert result.tokens == expected[0].tolist()


def assert_generates(model, name):
    for prompt, answer in zip(PROMPTS, model.generate_batch(PROMPTS), strict=True):
        expected = original(name).generate(torch.tensor([prompt]), max_length=CONTEXT)
        assert (answer.tokens, answer.stats.prompt_tokens) == (expected[0, 1:].tolist(), len(prompt))


@EVERY_MODEL
def test_the_reference_matches_pytorch(name):
    assert_accurate(compiled(name), name)


@TEXT_MODELS
def test_generate_gives_transformers_tokens_to_the_end_of_the_context(name):
    assert_generates(compiled(name), name)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        pytest.param(name, kernels, marks=group(name))
        for name, kernels in [*zip(CONFIGS, ("none", "auto", "auto"), strict=True)]
    ],
)
def test_the_runtime_matches_pytorch_and_the_reference(name, kernels):
    models, outputs = [emulated(compiled(name), kernels), compiled(name)], []
    assert_accurate(models[0], name, [(2, 25, 2)])
    for model in models:
        requests = [request_for(model, s, [149, 150, 155], 6, Sampling(1.0), n) for n, s in enumerate(sources(name))]
        model.start().complete(requests)
        outputs.append([pick for request in requests for pick in request.output])
    assert [pick.token for pick in outputs[0]] == [pick.token for pick in outputs[1]]
    assert tiny.error(*([pick.logprob for pick in output] for output in outputs)) <= 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["auto", "none"])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_gpu_matches_transformers(name, kernels):
    model = edgellm.compile(original(name), kernels=kernels, max_context=CONTEXT, max_batch=2, prefill_chunk=16)
    assert_accurate(model, name)
    if name == "whisper":
        assert_transcribes(model)
    else:
        assert_generates(model, name)


def test_float16_bart_is_as_accurate_as_pytorch_though_its_layers_branch_on_overflow(no_builds, tmp_path):
    published = {key: tensor for key, tensor in original("bart").state_dict().items() if key != "final_logits_bias"}
    copy.deepcopy(original("bart")).save_pretrained(tmp_path, state_dict=published)
    model = edgellm.compile(tmp_path, "sm87", dtype="float16", device="cpu")
    source, text = sources("bart")[1], tiny.prompt(12)
    exact, theirs = (logits(made, source, text) for made in (original("bart"), copy.deepcopy(original("bart")).half()))
    assert tiny.error(model.logits(source.tolist(), text), exact) <= 2 * tiny.error(theirs, exact)


@group("bart")
def test_a_stream_goes_on_after_another_call_and_an_opening_can_be_given():
    model = compiled("bart")
    whole, stream = (
        model.generate(PROMPTS[2], 20, temperature=1, seed=1),
        model.stream(PROMPTS[2], 20, temperature=1, seed=1),
    )
    tokens = [next(stream).token for _ in range(10)]
    model.generate(PROMPTS[0], 2)
    assert tokens + [piece.token for piece in stream] == whole.tokens
    expected = logits(original("bart"), sources("bart")[1], [2, 7, 9])[-1].argmax()
    assert model.generate(PROMPTS[2], 1, opening=[2, 7, 9]).tokens == [expected]


@group("whisper")
class TestWhisper:
    @pytest.mark.parametrize("target", ["sm87", "sm110"])
    def test_a_decode_step_is_kernels_after_the_embedding_and_the_encoder_has_the_attention_kernel(self, target):
        programs = Plan(compiled("whisper").module, TARGETS[target], "auto", CONTEXT).programs

        def steps(name):
            nodes = (node for node in programs[name].nodes if node.op != "reshape")
            return [node.attrs["launch"].kernel.name if node.op == "kernel" else node.op for node in nodes]

        layer = ["gemv", "attention", "gemv", "gemv", "attention", "gemv", "gemv", "gemv"]
        assert steps("decode") == steps("decode_batch") == ["engine", *layer]
        assert steps("encoder").count("attention") == 2

    def test_short_and_long_clips_in_one_batch_give_transformers_tokens(self):
        assert_transcribes(compiled("whisper"))

    @pytest.mark.parametrize("timestamps", [False, True])
    def test_the_rules_and_the_logprobs_are_transformers_processors(self, timestamps):
        model, prompt, source = compiled("whisper"), [149, 150, 155, 159][: 4 - timestamps], sources("whisper")[0]
        config = original("whisper").generation_config
        processors = tf.LogitsProcessorList(
            [
                tf.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, len(prompt)),
                tf.SuppressTokensLogitsProcessor(config.suppress_tokens),
                *[tf.WhisperTimeStampLogitsProcessor(config, len(prompt))] * timestamps,
            ]
        )
        for seed in range(4):
            model.start().complete(
                [request := request_for(model, source, prompt, 30, Sampling(2.0, seed=seed), timestamps)]
            )
            text = prompt + [pick.token for pick in request.output]
            rows = torch.from_numpy(logits(original("whisper"), source, text))
            expected = [
                processors(torch.tensor([text[:n]]), rows[None, n - 1]).log_softmax(1)[0, text[n]]
                for n in range(len(prompt), len(text))
            ]
            assert tiny.error([pick.logprob for pick in request.output], expected) <= 1e-4

    def test_decoding_stops_at_the_caches_end(self):
        assert len(compiled("whisper").transcribe(noise(1), **UNGUARDED).tokens) == CONTEXT - 4

    def test_silence_gives_nothing(self):
        model = compiled("whisper")
        assert model.transcribe(np.zeros(3 * RATE, np.int16)).segments == []
        assert model.transcribe(noise(1), max_new_tokens=3, no_speech_threshold=0.0).segments == []
        assert model.transcribe(noise(1), max_new_tokens=3, no_speech_threshold=0.0, logprob_threshold=-99).segments

    def test_a_window_that_repeats_itself_is_tried_again_hotter(self, monkeypatch):
        model, asked = compiled("whisper"), {"temperature": (0, 5.0), "logprob_threshold": None}
        monkeypatch.setattr(model, "tokenizer", tiny.tokenizer(), raising=False)
        greedy = model.transcribe(noise(1), compression_ratio_threshold=None, **asked)
        again = model.transcribe(noise(1), compression_ratio_threshold=1.5, **asked)
        assert len(set(again.tokens)) > 2 * len(set(greedy.tokens))

    def test_the_command_writes_a_file_for_each_clip_and_goes_on_past_a_bad_one(self, tmp_path, capsys):
        compiled("whisper").save(tmp_path / "bundle")
        for name in ("a", "b"):
            speech.write_wav(tmp_path / f"{name}.wav", noise(0.5))
        (tmp_path / "bad.mp3").write_text("not audio")
        files = [str(tmp_path / name) for name in ("bundle", "a.wav", "bad.mp3", "b.wav")]
        with pytest.raises(SystemExit, match="2"):
            main(["transcribe", *files, "--device=cpu", "--temperature=0", "--format=json", "-o", f"{tmp_path}/out"])
        assert "Cannot decode" in capsys.readouterr().err
        reports = [json.loads(path.read_text()) for path in sorted((tmp_path / "out").iterdir())]
        assert [(report["file"], report["seconds"]) for report in reports] == [(files[1], 0.5), (files[3], 0.5)]

    def test_a_saved_bundle_loads(self, tmp_path):
        compiled("whisper").save(tmp_path / "bundle")
        loaded, asked = edgellm.load(tmp_path / "bundle", device="cpu"), {"max_new_tokens": 5, **UNGUARDED}
        expected = compiled("whisper").transcribe(noise(1), **asked)
        assert loaded.transcribe(noise(1), **asked) == expected
        loaded.close()
        assert loaded.transcribe(noise(1), **asked) == expected

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda m: m.generate([1]), "takes speech, not text"),
            (lambda m: m.logits([1]), "takes speech, not text"),
            (lambda m: m.transcribe(noise(1), language="klingon"), "no language 'klingon'"),
            (lambda m: m.transcribe(noise(1), prompt="Hello"), "takes no prompt"),
            (lambda m: m.transcribe(noise(1), beams=5), "Unknown setting 'beams'"),
            (lambda m: m.transcribe(noise(1), timestamps="token"), "True for segments"),
            (lambda m: m.transcribe(noise(0)), "no samples"),
            (lambda m: m.transcribe_batch("talk.wav"), "takes a list"),
        ],
    )
    def test_refusals(self, call, message):
        with pytest.raises(EdgeLLMError, match=message):
            call(compiled("whisper"))


@pytest.mark.parametrize("name", [pytest.param(name, marks=group(name)) for name in ("t5", "whisper")])
def test_verify_passes_and_names_the_layer_that_differs(name, tmp_path):
    model = copy.deepcopy(original(name))
    model.save_pretrained(tmp_path / "same")
    assert verify_model(compiled(name), str(tmp_path / "same"), False, lambda _: None).passed
    next(weight for key, weight in model.named_parameters() if "encoder." in key and weight.ndim == 1).data += 0.5
    model.save_pretrained(tmp_path / "other")
    verdict = verify_model(compiled(name), str(tmp_path / "other"), False, lambda _: None)
    assert verdict.first_difference == "layer 0 cross keys"


def test_a_skeleton_can_be_built_again_after_a_trace():
    """That happens to a hub model whose head turns out not to be tied, as Flan-T5's is not."""
    traced = Hooks(skeleton.from_config(CONFIGS["t5"], torch.float32)).model
    assert isinstance(skeleton.from_config(traced.config, torch.float32), tf.T5ForConditionalGeneration)


@pytest.mark.parametrize(("factor", "fused"), [(0.25, 1), (-0.25, 0)])
def test_only_a_positive_factor_on_the_queries_moves_into_attention(factor, fused):
    b, q = Builder(), Value(TensorType(DType.F32, (1, 2, 2, 8)), "q", "input")
    lengths, how = Value(TensorType(DType.I32, (1,)), "lengths", "input"), {"window": 0, "chunk": 0, "causal": False}
    mixed = b.op("attention", b.mul(q, factor), q, q, lengths, None, scale=2.0, softcap=0.0, **how)
    graph, given = Graph("main", [q, lengths], b.nodes, [mixed]), [torch.randn(1, 2, 2, 8), torch.tensor([2]).int()]
    expected = run(graph, given, {})[0]
    assert fuse_query_scale(Module({"main": graph})) == fused
    assert tiny.error(run(graph, given, {})[0], expected) <= 1e-4


@group("bart")
def test_a_text_model_refuses_speech_and_too_long_a_prompt():
    with pytest.raises(EdgeLLMError, match="does not take speech"):
        compiled("bart").transcribe(noise(1))
    with pytest.raises(EdgeLLMError, match="The prompt has 49 tokens"):
        compiled("bart").generate(tiny.prompt(CONTEXT + 1))
    with pytest.raises(EdgeLLMError, match="regex is for decoder-only models"):
        compiled("bart").generate([3], regex="a")


@pytest.mark.parametrize(
    ("size", "start", "languages", "plain"),
    [(51864, 50257, 0, 50362), (51865, 50258, 99, 50363), (51866, 50258, 100, 50364)],
)
def test_each_published_vocabulary_is_understood_with_no_generation_config(size, start, languages, plain):
    config = tf.WhisperConfig(vocab_size=size, decoder_start_token_id=start, eos_token_id=start - 1).to_dict()
    found = whisper.settings(config, {}, {}, None)
    assert (len(found["languages"]), found["no_timestamps"], found["previous"]) == (languages, plain, plain - 2)
    if languages:
        assert (found["languages"]["de"], found["tasks"]["transcribe"]) == (50261, plain - 4)


def test_an_old_fine_tune_keeps_the_language_and_the_suppression_in_its_config(tmp_path, no_builds):
    shape = SIZES | {"vocab_size": 51865, "encoder_layers": 1, "decoder_layers": 1, "model_type": "whisper"}
    old = {"forced_decoder_ids": [[1, 50261], [2, 50358], [3, 50363]], "suppress_tokens": [1, 2]}
    config = shape | old | {"decoder_start_token_id": 50258, "eos_token_id": 50257, "max_source_positions": 50}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    model = edgellm.compile(tmp_path, "sm87", random_weights=True, device="cpu")
    assert (model.manifest.task["task"], model.manifest.task["suppress"]) == ("translate", [1, 2])
    result = model.transcribe(noise(1), max_new_tokens=3, **UNGUARDED)
    assert (result.language, len(result.tokens), result.text) == ("de", 3, "")


@pytest.mark.usefixtures("no_builds")
def test_a_table_that_is_computed_on_loading_needs_the_loaded_model(tmp_path):
    sizes = SIZES | SPECIAL | {"encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": CONTEXT}
    tiny.roughen(tf.MarianMTModel(tf.MarianConfig(**sizes))).save_pretrained(tmp_path)
    with pytest.raises(EdgeLLMError, match=r"does not store .*embed_positions\.weight, but computes it"):
        edgellm.compile(tmp_path, "sm110", device="cpu")
    loaded, prompt, answer = tf.MarianMTModel.from_pretrained(tmp_path), PROMPTS[2], [149, 4, 9]
    expected = loaded(torch.tensor([prompt]), decoder_input_ids=torch.tensor([answer])).logits[0].detach().numpy()
    assert tiny.error(edgellm.compile(loaded, "sm110", device="cpu").logits(prompt, answer), expected) < 1e-4
