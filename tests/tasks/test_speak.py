"""Qwen3-TTS against what its makers' package made of the same tiny checkpoints."""

import json
import os
import shutil
import subprocess
import wave
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import sessions
import tiny
import tiny_speech
from emulator.device import TARGET
from tiny_speech import PROMPTS, SOUNDS, recorded

import edgellm
from edgellm import EdgeLLMError
from edgellm.base.options import Options
from edgellm.base.targets import TARGETS
from edgellm.cli import main
from edgellm.frontend.checkpoint.tensor_files import open_tensors
from edgellm.frontend.families.choice import open_source
from edgellm.frontend.hf import compat
from edgellm.generation.request import Request
from edgellm.passes.plan import Plan
from edgellm.runtime.sampling import Sampling
from edgellm.tasks.speak import Utterance, frames

pytestmark = pytest.mark.xdist_group("speak")
SHAPES = Path(__file__).parents[2] / "benchmarks/shapes/qwen3-tts-0.6b"
SMALL = {"max_context": 64, "prefill_chunk": 32}  # the longest prompt takes two chunks
CODEC = "speech_tokenizer"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: tiny_speech.save(name, tmp_path_factory.mktemp(name)) for name in PROMPTS}


@pytest.fixture(scope="module")
def models(folders):
    return {name: unbuilt(folder, **SMALL) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def narrow(folders):
    return unbuilt(folders["custom"], dtype="bfloat16", **SMALL)


@pytest.fixture
def copy(folders, tmp_path):
    return shutil.copytree(folders["design"], tmp_path / "copy")


def unbuilt(folder, **options):
    with mock.patch("edgellm.api.pipeline._build"):
        return edgellm.compile(folder, "sm110", device="cpu", **options)


def emulated(model, kernels="auto"):
    return sessions.emulated(model, kernels, replace(TARGET, multiprocessors=2))


def edit(path, change):
    config = json.loads(path.read_text())
    change(config)
    path.write_text(json.dumps(config))


def say(model, prompt, **settings):
    text, speaker, language, instruct = prompt
    return model.speak(text, speaker=speaker, language=language, instruct=instruct, **{"temperature": 0} | settings)


def assert_as_the_makers(model, name, prompts=None, **settings):
    expected = recorded(name)
    for n in prompts or range(len(PROMPTS[name])):
        speech, codes = say(model, PROMPTS[name][n], **settings), expected[f"codes{n}"][: settings.get("max_frames")]
        assert (speech.codes.tolist(), speech.rate) == (codes.tolist(), 24000)
        samples = expected[f"samples{n}"][: len(codes) * model.manifest.task["frame_samples"]]
        assert tiny.error(speech.samples, samples) <= 1e-4
        assert speech.stop_reason == ("max_frames" if settings or len(codes) == 13 else "stop_token")


def sound_of(model, codes):
    session = model.start()
    return np.concatenate([samples for _, samples in session.runner.codec.sounds(session, codes.tolist())])


def first_logits(model, prompt):
    session, script = model.start(), model.voices.script(*prompt, model.tokenizer, model.manifest.context)
    session.complete([Request([0] * len(script), conditioning=Utterance(script, Sampling()))])
    with session.exclusive():
        return session.machine.device.download(session.runner.logits, (SOUNDS,), np.dtype(np.float32))


def assert_accurate(model, dtype):
    """In 16 bits one differing code changes all that follows, so the talker and the codec are held apart."""
    expected = recorded("custom")
    ours = {
        "logits": np.stack([first_logits(model, prompt) for prompt in PROMPTS["custom"]]),
        "long": sound_of(model, tiny_speech.long_codes(16)[: None if dtype == "float32" else 40]),
    }
    for key, result in ours.items():
        exact = expected[f"float32.{key}"][: len(result)]
        limit = 1e-4 if dtype == "float32" else 2 * tiny.error(expected[f"{dtype}.{key}"], exact)
        assert tiny.error(result, exact) <= limit


@pytest.mark.parametrize("name", PROMPTS)
def test_the_reference_gives_the_makers_codes_and_waveform(models, name):
    assert_as_the_makers(models[name], name)


def test_the_logits_and_a_long_waveform_are_the_makers(models):
    assert_accurate(models["custom"], "float32")


def test_the_reference_is_as_accurate_as_the_makers_in_16_bits(narrow):
    assert_accurate(narrow, "bfloat16")


def test_the_runtime_gives_the_makers_codes_and_waveform_with_two_graphs_a_frame(models):
    model = emulated(models["custom"])
    assert_as_the_makers(model, "custom", [4])
    assert_as_the_makers(model, "custom", [1], max_frames=2)
    graphs = model.start().machine.device.graphs
    assert {key for key in graphs if key[0] != "prefill"} == {("head", 1), ("decode", 1), ("sample", 1), "codec"}


def test_plain_layers_give_the_makers_codes_and_draw_as_the_reference_does(models):
    model = emulated(models["design"], "none")
    assert_as_the_makers(model, "design", [0])
    drawn = [each.speak("Hi.", seed=3, max_frames=4).codes.tolist() for each in (model, models["design"])]
    assert drawn[0] == drawn[1]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "kernels"), [("custom", "auto"), ("design", "auto"), ("design", "none")])
def test_the_gpu_gives_the_makers_codes_and_waveform(folders, models, name, kernels):
    model = edgellm.compile(folders[name], kernels=kernels, **SMALL)
    assert_as_the_makers(model, name)
    expected = recorded(name)
    assert (
        tiny.error(sound_of(model, tiny_speech.long_codes(expected["codes0"].shape[1])), expected["float32.long"])
        <= 1e-4
    )
    drawn = models[name].speak("Hi.", seed=3)
    assert model.speak("Hi.", seed=3).codes.tolist() == drawn.codes.tolist()
    assert tiny.error(np.concatenate([p.samples for p in model.stream_speech("Hi.", seed=3)]), drawn.samples) <= 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_gpu_is_as_accurate_as_the_makers_in_16_bits(folders, dtype):
    model = edgellm.compile(folders["custom"], dtype=dtype, **SMALL)
    assert_accurate(model, dtype)
    assert say(model, PROMPTS["custom"][0]).codes.max() < SOUNDS


@pytest.mark.gpu
def test_the_predictor_goes_past_its_second_step_at_the_published_shapes():
    model = edgellm.compile(SHAPES, random_weights=True, max_context=256)
    speech = model.speak(list(range(100, 120)), "ryan", "english", seed=0, max_frames=12)
    assert (speech.codes.shape, speech.samples.shape) == ((12, 16), (12 * 1920,))
    assert speech.codes.max() < 2048
    assert len(np.unique(speech.codes)) > 100
    assert speech.samples.std() > 0


def test_a_frame_is_our_kernels_with_one_engine_a_step(narrow):
    plan = Plan(narrow.module, TARGETS["sm87"], "auto", 64)
    for name in ("talker", "predictor_first", "predictor", "code0_head", "code15_head"):
        steps = Counter(node.op for node in plan.programs[name].nodes if node.op != "reshape")
        each = (
            6 if name == "predictor_first" else 5
        )  # of its two tokens, one must reach the cache before the other attends
        assert steps == ({"kernel": 1} if name.endswith("head") else {"engine": 1, "kernel": 2 * each})


def test_pieces_of_a_stream_join_to_the_same_waveform_even_when_streams_take_turns(models):
    model, asked = models["design"], [("Hi.", {"temperature": 0}), ("Other words", {"seed": 1})]
    wholes = [model.speak(text, **settings) for text, settings in asked]
    streams, pieces = [model.stream_speech(text, **settings) for text, settings in asked], ([], [])
    for turn in range(8):
        pieces[turn % 2].extend(filter(None, [next(streams[turn % 2], None)]))
    assert [len(piece.codes) for piece in pieces[0]] == [5, 5, 3]
    for own, whole in zip(pieces, wholes, strict=True):
        assert np.array_equal(np.concatenate([piece.samples for piece in own]), whole.samples)
        assert np.array_equal(np.concatenate([piece.codes for piece in own]), whole.codes)


def test_threads_take_turns_and_a_closed_model_loads_again(models):
    model = models["design"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda n: assert_as_the_makers(model, "design", [n]), range(2)))
    stream = model.stream_speech("Hi.", temperature=0)
    next(stream)
    model.close()
    with pytest.raises(EdgeLLMError, match="closed"):
        next(stream)
    assert_as_the_makers(model, "design", [0])


def test_each_frame_and_group_draws_its_own_noise(models):
    flat = {"temperature": 0, "subtalker_temperature": 1e4, "subtalker_top_k": 0, "max_frames": 4}
    first, again, other = (models["custom"].speak("Hi.", seed=seed, **flat).codes[:, 1:] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert len(np.unique(first, axis=0)) == 4
    assert np.unique(first, axis=1).shape[1] == 15


def test_the_talker_never_picks_a_tag_nor_stops_before_two_frames(models):
    model = models["design"]
    session, script = model.start(), model.voices.script("Hi.", None, None, None, model.tokenizer, 64)
    with mock.patch.dict(session.runner.task, sounds=1):  # an even chance of stopping
        runs = [list(frames(session, script, Sampling(1e4, seed=n), Sampling(), 6)) for n in range(10)]
    assert min(map(len, runs)) == 2
    assert {frame[0] for run in runs for frame in run} == {0}


def test_speech_stops_at_the_end_of_the_context(models):
    speech = models["design"].speak("a" * 53, temperature=0)
    assert (len(speech.codes), speech.stop_reason) == (2, "context")


def test_token_ids_need_no_tokenizer_and_saved_files_may_be_untidy(models, copy):
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        (copy / name).unlink()
    edit(copy / "config.json", lambda config: config.pop("dtype"))
    edit(copy / "generation_config.json", lambda config: config.update(tiny_speech.GREEDY))
    for path in copy.rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    model, ids = unbuilt(copy, **SMALL), models["design"].tokenizer.encode("Hi.")
    for speech in (model.speak(ids), models["design"].speak(np.array(ids), temperature=0)):
        assert speech.codes.tolist() == recorded("design")["codes1"].tolist()
    with pytest.raises(EdgeLLMError, match="no tokenizer"):
        model.speak("Hi.")


def test_the_commands_export_for_orin_inspect_and_speak(folders, tmp_path, capsys):
    def command(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return ended.value.code, "".join(capsys.readouterr())

    bundle, sound = tmp_path / "bundle", tmp_path / "out.wav"
    assert command("export", folders["design"], "--target", "sm87", "--max-context", 64, "-o", bundle)[0] == 0
    assert {path.name.split("-")[0] for path in bundle.rglob("*.cubin")} >= {"attention", "gemv", "rope", "pick"}
    assert "like talker.code_predictor.model.layers.0" in command("inspect", bundle)[1]
    status, said = command("speak", bundle, "Hi.", "-o", sound, "--device", "cpu", "--temperature", 0)
    assert (status, "cut off after 13 frames" in said) == (0, True)
    with wave.open(str(sound)) as file:
        assert file.getparams()[:3] == (1, 2, 24000)
        samples = np.frombuffer(file.readframes(1000), "<i2") / 32767
    assert np.abs(samples - recorded("design")["samples1"]).max() <= 1 / 32767
    for arguments, cause in [
        (("verify", bundle), "docs/tts.md"),
        (("run", bundle, "Hi."), "edgellm speak"),
        (("speak", bundle, "Hi.", "-o", tmp_path / "absent/out.wav"), "folder that exists"),
        (("speak", bundle, "Hi.", "-o", tmp_path / "out.mp3"), "WAV"),
    ]:
        status, said = command(*arguments, "--device", "cpu")
        assert (status, cause in said) == (2, True)
    assert edgellm.load(bundle, device="cpu").languages == ["auto", "chinese", "english", "german"]


@pytest.mark.parametrize(
    ("text", "settings", "cause"),
    [
        (" \n", {}, "empty"),
        ([], {}, "empty"),
        (["One.", "Two."], {}, "one string"),
        (None, {}, "one string"),
        ([5, 9999], {}, "outside the vocabulary"),
        ("a" * 55, {}, "max_context"),
        ("Stop<|im_end|>", {}, "control token"),
        ("\udcff", {}, "Unicode"),
        ("Hi.", {"speaker": "nobody"}, "eric, ryan, vivian"),
        ("Hi.", {"language": "en"}, "auto, chinese, english, german"),
        ("Hi.", {"instruct": "Whisper."}, "no instructions"),
        ("Hi.", {"ref_audio": "me.wav"}, "cloning"),
        ("Hi.", {"max_frames": 0}, "max_frames"),
        ("Hi.", {"subtalker_top_p": 2}, "top_p"),
        ("Hi.", {"speed": 2}, "Unknown setting"),
    ],
)
def test_a_bad_request_is_refused_before_any_sound(models, text, settings, cause):
    with pytest.raises(EdgeLLMError, match=cause):
        models["custom"].stream_speech(text, **settings)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", lambda c: c.update(tts_model_type="base"), "cloning"),
        ("config.json", lambda c: c.pop("talker_config"), "lack 'talker_config'"),
        ("config.json", lambda c: c["talker_config"].update(num_code_groups=4), "num_quantizers"),
        ("config.json", lambda c: c["talker_config"].update(codec_bos_id=5000), "outside the talker's"),
        ("config.json", lambda c: c["talker_config"].update(hidden_size="wide"), "Cannot build"),
        (f"{CODEC}/config.json", lambda c: c.update(model_type="qwen3_tts_tokenizer_25hz"), "12Hz"),
        (f"{CODEC}/config.json", None, f"Cannot read .*{CODEC}"),
        (f"{CODEC}/model.safetensors", None, f"{CODEC} has neither"),
    ],
)
def test_a_bad_checkpoint_is_refused(copy, file, change, cause):
    edit(copy / file, change) if change else (copy / file).unlink()
    with pytest.raises(EdgeLLMError, match=cause):
        unbuilt(copy)


@pytest.mark.parametrize(
    "option", [{"max_batch": 2}, {"quantize": "int4"}, {"kv_cache": "fp8"}, {"speculate": 1}, {"draft": "ngram"}]
)
def test_options_for_language_models_are_refused(folders, option):
    with pytest.raises(EdgeLLMError, match=next(iter(option))):
        unbuilt(folders["design"], **option)


def test_logits_that_are_not_finite_are_refused_and_do_not_spoil_the_next_text(models):
    model = emulated(models["design"], "none")
    machine, table = model.start().machine, "talker.model.text_embedding.weight"
    width, (token,) = machine.plan.weights[table].dim(1), model.tokenizer.encode("#")
    machine.device.upload(machine.inputs[table] + 4 * width * token, np.full(width, np.nan, np.float32))
    with pytest.raises(EdgeLLMError, match="not finite"):
        model.speak("A long text, and then a #")
    assert_as_the_makers(model, "design", [1], max_frames=2)


def test_a_hub_name_fetches_the_codec_too(folders, tmp_path):
    from huggingface_hub.utils import filter_repo_objects

    def download(name, revision, **patterns):
        files = [str(path.relative_to(folders["design"])) for path in folders["design"].rglob("*.*")]
        for file in filter_repo_objects(files, **patterns):
            (tmp_path / file).parent.mkdir(exist_ok=True)
            shutil.copy(folders["design"] / file, tmp_path / file)
        return tmp_path

    def headers(name, snapshot, under):
        return open_tensors([folders["design"] / under / "model.safetensors"])

    with (
        mock.patch("edgellm.frontend.checkpoint.files.snapshot_download", download),
        mock.patch("edgellm.frontend.source.remote_tensors", headers),
    ):
        source = open_source("makers/tiny", Options())
        source.open_weights(fetch=False)
        assert not list(tmp_path.rglob("*.safetensors"))
        source.open_weights(fetch=True)
    assert {"talker.codec_head.weight", "decoder.pre_conv.conv.weight"} <= source.checkpoint.shapes.keys()
    assert not source.checkpoint.strays(compat.ignored_keys(source.model, "load_unexpected"))


@pytest.mark.skipif("QWEN_TTS_PYTHON" not in os.environ, reason="needs the makers' package; see docs/tts.md")
def test_the_recording_is_what_the_makers_package_gives(tmp_path):
    script = Path(__file__).parents[1] / "support/record_speech.py"
    subprocess.run([os.environ["QWEN_TTS_PYTHON"], script, tmp_path], check=True)
    with np.load(tmp_path / tiny_speech.RECORDING.name) as new, np.load(tiny_speech.RECORDING) as old:
        assert set(new) == set(old)
        for key in (key for key in old if "float16" not in key):  # 16 bits round differently from one CPU to another
            assert tiny.error(new[key], old[key]) <= (1e-5 if old[key].dtype == np.float32 else 0)
    for name in PROMPTS:  # from the files that their classes wrote
        assert_as_the_makers(unbuilt(tmp_path / name, **SMALL), name)
