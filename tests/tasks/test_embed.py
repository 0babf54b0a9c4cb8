"""Text encoders give what sentence-transformers gave in recorded_encoders.npz, and refuse what they cannot follow."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tiny_encoders
import transformers as tf
from emulator.device import TARGET
from sessions import emulated, model_on
from tiny_encoders import CASES, MEAN, QUERIES, REAL, SENTENCES, SIZES, reranks, save

import edgellm
from edgellm.base.driver import Gpu
from edgellm.base.options import Options
from edgellm.errors import ContextLengthError, EdgeLLMError, NotFiniteError, OutOfMemoryError
from edgellm.frontend.families.choice import open_source
from edgellm.frontend.source import Source
from edgellm.tasks import encoder_texts
from edgellm.tasks.embed import padded_shape

SUPPORT = Path(tiny_encoders.__file__).parent
RECORDED = dict(np.load(SUPPORT / "recorded_encoders.npz"))
FULL = "every setting"
slow = pytest.mark.skipif(not os.environ.get("EDGELLM_TEST_SLOW"), reason="set EDGELLM_TEST_SLOW=1")


def cases(names, quick):
    return [name if name in quick else pytest.param(name, marks=slow) for name in names]


def results(model, name):
    if reranks(name):
        return np.stack([model.rerank(query, SENTENCES) for query in QUERIES])
    return model.embed(SENTENCES)


def assert_close(ours, theirs, limit=1e-4):
    assert (ours.dtype, ours.shape) == (np.float32, theirs.shape)
    assert np.abs(ours - theirs).max() <= limit * np.abs(theirs).max()


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: save(name, tmp_path_factory.mktemp("encoder")))


@pytest.fixture(scope="module")
def compiled(folder_of):
    @cache
    def make(name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("edgellm.api.pipeline._build", lambda *_: None)
            return model_on("reference", folder_of(name), max_batch=6)

    return make


@pytest.fixture
def copy(folder_of, tmp_path):
    return shutil.copytree(folder_of(FULL), tmp_path / "copy")


@pytest.mark.parametrize("name", cases(REAL, ["minilm"]))
def test_a_real_model_gives_the_recorded_numbers(name, no_builds, caplog):
    assert_close(results(model_on("reference", REAL[name], max_batch=2), name), RECORDED[name])
    assert not [record for record in caplog.records if record.name == "edgellm" and record.levelname == "WARNING"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["minilm", "e5", "ms-marco"])
def test_a_real_model_gives_the_recorded_numbers_on_the_gpu(name):
    assert_close(results(edgellm.compile(REAL[name], max_batch=4), name), RECORDED[name])


@pytest.mark.parametrize("name", cases(CASES, [FULL]))
def test_a_tiny_model_gives_the_recorded_numbers(name, compiled):
    assert_close(results(compiled(name), name), RECORDED[name])


@pytest.mark.parametrize("name", cases([FULL, "mpnet"], [FULL]))
def test_prompts(name, compiled):
    model = compiled(name)
    assert model.prompts == {"query": "Find: ", "document": ""}
    assert_close(model.embed(SENTENCES, prompt_name="document"), RECORDED[f"{name}, as documents"])
    assert_close(model.embed(SENTENCES, prompt="Sort this"), RECORDED[f"{name}, with a prompt"])


def test_a_reranker_gives_the_recorded_logits(compiled):
    assert_close(compiled("reranker").rerank(QUERIES[0], SENTENCES), RECORDED["reranker"][0])


def test_a_text_alone_gives_what_it_gives_in_a_batch(compiled):
    assert_close(np.concatenate([compiled(FULL).embed([text]) for text in SENTENCES]), RECORDED[FULL])
    assert compiled(FULL).embed(iter([])).shape == (0, 16)
    assert compiled("reranker").rerank("a", []).shape == (0,)


def test_the_emulated_gpu_gives_the_recorded_numbers(compiled):
    model, short = emulated(compiled(FULL)), [1, 2, 8]
    assert_close(model.embed([SENTENCES[n] for n in short]), RECORDED[FULL][short])
    assert_close(model.embed(SENTENCES[6:7]), RECORDED[FULL][6:7])
    assert "attention" in {launch.kernel.name for launch, _ in model.start().machine.plan.launches}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options", "limit"),
    [
        *((name, {"max_batch": 6}, 1e-4) for name in CASES),
        (FULL, {}, 1e-4),
        (FULL, {"max_batch": 6, "kernels": "none"}, 1e-4),
        (FULL, {"max_batch": 6, "dtype": "float16"}, 1e-2),
        (FULL, {"max_batch": 6, "dtype": "bfloat16"}, 5e-2),
    ],
    ids=lambda value: "-".join(map(str, value.values())) or "default" if isinstance(value, dict) else str(value),
)
def test_the_gpu_gives_the_recorded_numbers(name, options, limit, folder_of, compiled):
    """Releases of tokenizers cut a pair of two long texts differently, so a reranker is held to the reference."""
    model = model_on("gpu", folder_of(name), **options)
    for _ in range(2):  # the second replays the CUDA graphs
        assert_close(results(model, name), results(compiled(name), name) if reranks(name) else RECORDED[name], limit)
    model.close()
    if not reranks(name):
        assert_close(np.concatenate([model.embed([text]) for text in SENTENCES]), RECORDED[name], limit)
    model.close()


@slow
@pytest.mark.parametrize("name", CASES)
def test_engines_build_and_hold_the_right_networks(name, folder_of):
    assert_close(results(model_on("emulated", folder_of(name), max_batch=6), name), RECORDED[name])


@slow
def test_a_loaded_model_in_half_precision(folder_of, no_builds):
    model = model_on("reference", tf.AutoModel.from_pretrained(folder_of(FULL)), dtype="float16")
    assert_close(model.embed(SENTENCES), RECORDED[FULL], 1e-2)


def test_a_bundle_runs_with_no_torch(compiled, tmp_path):
    compiled(FULL).save(tmp_path / "out")
    program = """if True:
        import json, sys
        sys.modules["torch"] = None
        import edgellm, edgellm.api.model as api
        from edgellm.base.driver import Gpu
        from emulator.device import TARGET, EmulatedDevice
        api.require_gpu = lambda _: Gpu("Emulator", TARGET.sm, TARGET.multiprocessors, 2**33, "13.0")
        api.Device = lambda gpu, *_: EmulatedDevice(gpu.target)
        print(json.dumps(edgellm.load(sys.argv[1]).embed(["Stop!"]).tolist()))
    """
    paths = {"PYTHONPATH": f"{SUPPORT.parents[1]}:{SUPPORT}"}
    done = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "out"], env=os.environ | paths, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert_close(np.float32(json.loads(done.stdout)), RECORDED[FULL][1:2])


def test_threads_share_a_model_that_is_closed_under_them(compiled):
    model = compiled(FULL)

    def work(n):
        if n % 3 == 0:
            model.close()
        return model.embed(SENTENCES[n : n + 1])

    with ThreadPoolExecutor(4) as threads:
        assert_close(np.concatenate(list(threads.map(work, range(len(SENTENCES))))), RECORDED[FULL])
    session = model.start()
    model.close()
    assert session.closed
    assert not session.machine.device.blocks


def test_a_full_gpu_is_told_what_the_model_needs(compiled, monkeypatch):
    def full(*_):
        raise OutOfMemoryError("The GPU is out of memory.")

    gpu = Gpu("A card", TARGET.sm, TARGET.multiprocessors, 2**33, "13.0")
    monkeypatch.setattr("edgellm.api.model.require_gpu", lambda _: gpu)
    monkeypatch.setattr("edgellm.api.model.Device", full)
    with pytest.raises(OutOfMemoryError, match=r"The model needs .* for weights.*smaller max_context or max_batch"):
        type(compiled(FULL))(compiled(FULL).bundle, "cuda").embed(["a"])


def test_results_that_are_not_finite_are_refused(compiled):
    model = compiled.__wrapped__(FULL)  # a bundle of its own, since the reference runs on the bundle's arrays
    machine = model.start().machine
    machine.device.upload(machine.inputs["embeddings.LayerNorm.bias"], np.float32([np.inf]))
    with pytest.raises(NotFiniteError, match="embeddings are not finite"):
        model.embed(["a"])


def test_shapes_are_few_and_hold_their_texts():
    shapes = {(rows, tokens): padded_shape(rows, tokens, 24, 500) for rows in range(1, 25) for tokens in range(1, 501)}
    assert all(shape[0] >= rows and shape[1] >= tokens for (rows, tokens), shape in shapes.items())
    assert sorted({rows for rows, _ in shapes.values()}) == [1, 2, 4, 8, 16, 24]
    assert sorted({tokens for _, tokens in shapes.values()}) == [16, 32, 64, 128, 192, 256, 384, 500]


def test_a_huge_text_is_not_tokenized_whole(compiled, monkeypatch):
    model, sizes = compiled(FULL), []
    kind = type(model._texts.tokenizer)
    original = kind._encode_plus

    def counting(self, text, *args, **kwargs):
        sizes.append(len(text) if isinstance(text, str) else sum(map(len, text)))
        return original(self, text, *args, **kwargs)

    monkeypatch.setattr(kind, "_encode_plus", counting)
    assert_close(model.embed([SENTENCES[7] * 300]), RECORDED[FULL][7:8])
    assert max(sizes) == encoder_texts.FIRST_READ
    monkeypatch.setattr(encoder_texts, "LAST_READ", 2**16)
    assert_close(model.embed([" " * 20_000 + SENTENCES[7] * 300]), RECORDED[FULL][7:8])
    with pytest.raises(ContextLengthError, match="runs of spaces"):
        model.embed([" " * 10**6 + "a"])
    assert max(sizes) == 2**16


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        (FULL, lambda m: m.embed("one"), "list of strings, not a str"),
        (FULL, lambda m: m.embed(["a", None]), r"texts\[1\] must be a string"),
        (FULL, lambda m: m.embed(["\udc80"]), "not valid UTF-8"),
        (FULL, lambda m: m.embed(["a"], prompt_name="passage"), "Its prompts are query, document"),
        (FULL, lambda m: m.embed(["a"], prompt_name="query", prompt="b"), "not both"),
        (FULL, lambda m: m.generate("a"), "generates nothing. Call embed"),
        (FULL, lambda m: m.stream("a"), "generates nothing"),
        (FULL, lambda m: m.logits([1]), "generates nothing"),
        (FULL, lambda m: m.rerank("a", ["b"]), "does not rerank"),
        ("reranker", lambda m: m.embed(["a"]), "gives no embeddings"),
        ("reranker", lambda m: m.rerank(["a"], ["b"]), "query must be a string"),
    ],
)
def test_a_wrong_call_is_refused(name, call, message, compiled):
    with pytest.raises(EdgeLLMError, match=message):
        call(compiled(name))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("draft", "ngram"),
        *[("speculate", 2), ("kv_cache", "fp8"), ("quantize", "int4"), ("vision", True), ("prefill_chunk", 64)],
        *[("max_context", 2), ("max_context", 83)],
    ],
)
def test_an_option_that_cannot_apply_is_refused(option, value, folder_of):
    with pytest.raises(EdgeLLMError, match=option):
        model_on("reference", folder_of(FULL), **{option: value})


def test_the_length_is_the_options_or_the_files_or_the_positions(folder_of, copy, tmp_path):
    assert open_source(copy, Options(max_context=82)).context == 82
    assert open_source(copy, Options()).context == 70
    tf.RobertaConfig(**SIZES).save_pretrained(tmp_path)
    assert open_source(tmp_path, Options()).context == 80


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", lambda x: x[2].update(type="sentence_transformers.models.LSTM"), "module .*LSTM"),
        ("modules.json", lambda x: x[0].update(type="mine.Transformer"), "module mine.Transformer"),
        ("modules.json", lambda x: x[1].update(path="../1_Pooling"), "outside its folder"),
        ("modules.json", lambda x: x[1].update(path="gone"), "gone/config.json is missing"),
        ("modules.json", lambda x: x[1].pop("type"), "Cannot read .*modules.json"),
        ("1_Pooling/config.json", lambda x: x.update(pooling_mode="median"), "pooling_mode to 'median'"),
        ("1_Pooling/config.json", lambda x: x.update(pooling_mode="mean"), "maps 192 features to 24, and is given 32"),
        ("2_Dense/config.json", lambda x: x.update(activation_function="os.abort"), "activation_function"),
        ("2_Dense/config.json", lambda x: x.update(module_input_name="token_embeddings"), "module_input_name"),
        ("sentence_bert_config.json", lambda x: x.update(query_length=32), "query_length to 32"),
        ("sentence_bert_config.json", lambda x: x.update(max_seq_length="long"), "max_seq_length to 'long'"),
        ("config_sentence_transformers.json", lambda x: x.update(default_prompt_name="x"), "default_prompt_name"),
        ("config_sentence_transformers.json", lambda x: x.update(model_type="SparseEncoder"), "SparseEncoder"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(file, change, message, copy):
    change(settings := json.loads((copy / file).read_text()))
    (copy / file).write_text(json.dumps(settings))
    with pytest.raises(EdgeLLMError, match=message):
        model_on("reference", copy)


def test_dense_weights_of_another_shape_are_refused(copy):
    shutil.copy(copy / "3_Dense/model.safetensors", copy / "2_Dense")
    with pytest.raises(EdgeLLMError, match=r"2_Dense has no linear.weight of shape \[24, 192\]"):
        open_source(copy, Options()).open_weights(fetch=True)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (lambda: tf.ResNetConfig(architectures=["ResNetForImageClassification"]), "neither generates"),
        (lambda: tf.Dinov2Config(), "dinov2 neither generates"),
        (lambda: tf.BertConfig(architectures=["BertForTokenClassification"]), "neither embeddings nor scores"),
        (lambda: tf.BertConfig(architectures=["BertForSequenceClassification"], num_labels=3), "has 3 labels"),
        (lambda: tf.ConvBertConfig(**SIZES, embedding_size=32), "change with the padding"),
    ],
)
def test_what_needs_example_inputs_says_so(config, cause, tmp_path):
    config().save_pretrained(tmp_path)
    with pytest.raises(EdgeLLMError, match=f"{cause}.* needs example_inputs"):
        model_on("reference", tmp_path)


def test_a_causal_decoder_with_the_files_is_still_a_generator(checkpoint, tmp_path):
    decoder = shutil.copytree(checkpoint, tmp_path / "qwen3")
    tf.BertConfig(**SIZES, is_decoder=True).save_pretrained(tmp_path / "bert")
    for folder in (decoder, tmp_path / "bert"):
        tiny_encoders.write_files(folder, [MEAN], {}, {})
        assert type(open_source(folder, Options())) is Source


def test_the_commands_work_or_refuse_in_a_line(folder_of, tmp_path, cli, cli_json, no_builds):
    out = tmp_path / "out"
    assert "80 tokens" in cli("export", folder_of("roberta"), "-o", out, "--target", "sm120").out
    assert list(cli_json("inspect", out)["programs"]) == ["encoder"]
    assert_close(edgellm.load(out, "cpu").embed(SENTENCES), RECORDED["roberta"])
    tight = cli("check", folder_of("roberta"), "--target", "sm120", "--memory", 1e-6, status=2)
    assert "smaller max_context or max_batch" in tight.err
    for command, message in [
        (("run", out, "Hello", "--device", "cpu"), "Call embed from Python"),
        (("run", out, "--device", "cpu"), "Call embed from Python"),
        (("verify", out, "--device", "cpu"), "does not take text encoders"),
        (("bench", out), "bench times text decoders"),
        (("export", out, "--standalone", "-o", tmp_path / "engine", "--target", "sm120"), "no standalone engine"),
    ]:
        assert message in cli(*command, status=2).err.splitlines()[-1]


def test_text_that_spells_a_special_token_can_stay_text(compiled):
    model = compiled(FULL)
    spelled = model.tokenizer.sep_token
    texts = [f"a {spelled} b", f"a {spelled[0]} {spelled[1:]} b", "a b"]
    split, usual = model.embed(texts, split_special_tokens=True), model.embed(texts)
    assert_close(split[[0, 2]], usual[1:])
    assert not np.allclose(split[0], usual[0], atol=1e-3)
