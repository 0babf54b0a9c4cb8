"""Every `edgellm` command in the docs runs, with a tiny model or file under each name that it gives.

A command that takes a device runs on the CPU reference, and the others have the emulated GPU. An export builds no
engines or kernels, unless it is standalone: test_cli.py and test_bundle.py cover those.
"""

import glob
import json
import re
import runpy
import shlex
import shutil
import wave
from pathlib import Path
from unittest import mock

import kinds
import mtp
import pytest
import speech
import tiny
import tiny_encoder_decoder as encoder_decoder
import tiny_speech
import tiny_vision
import typer
from emulator.driver import GPU, Driver

import edgellm
from edgellm.base.options import MAX_DRAFTS
from edgellm.base.targets import parse_target
from edgellm.bundle import Bundle
from edgellm.cli import app
from edgellm.lowering.worker import build_apart
from edgellm.tools import selftest
from edgellm.tools.bench.timing import READ_BLOCK, read_ceiling
from tests.frontend import test_adapters as adapters
from tests.server import tiny_models as served
from tests.server.servers import keeping_process_settings
from tests.test_docs import PAGES, ROOT, blocks, save_lora, save_vl

COMMANDS = typer.main.get_command(app).commands
# How each of the other lines starts, and why it is not run here.
NOT_RUN = {
    "make demo": "test_the_demo runs its script",
    "make test": "it is this suite",
    "sudo apt install": "it needs a Jetson",
    "python3 -m venv --system-site-packages": "test_jetpack.py runs it",
    "pip install": "test_install.py installs the wheel, the lean set and a git URL",
    "pytest benchmarks": "it needs a GPU",
    "python benchmarks/conversations.py": "it needs a GPU",
    "python benchmarks/serving.py": "server/test_soak.py runs it on a tiny model",
    "EDGELLM_TEST_SLOW=1 pytest tests/server": "it is a part of this suite",
    "arecord ": "it needs a microphone. tasks/test_live.py and server/test_live.py pipe audio in",
    "curl ": "server/test_manual.py runs it",
    "python benchmarks/comparison.py": "it needs the benchmarks' results",
    "python benchmarks/report.py": "it needs the benchmarks' results",
    "python -m venv /tmp/makers": "it needs the makers' package",
    "QWEN_TTS_PYTHON=/tmp/makers/bin/python pytest": "it needs the makers' package",
    "/tmp/makers/bin/python tests/support/record_speech.py": "it needs the makers' package",
}
# Flags that keep a command short. They go first, so that the page's own win.
QUICK = {
    "run": "--device cpu --max-new-tokens 4 --temperature 1 --seed 1",
    "transcribe": "--device cpu --temperature 0",
    "speak": "--device cpu --max-frames 2 --temperature 0",
    "serve": "--device cpu --port 0",
    "verify": "--device cpu",
    "bench": "--context 8 --new-tokens 2 --repeats 1",
}


def shell_lines(page):
    return [line.strip() for block in blocks(page, "sh") for line in re.split(r"(?<!\\)\n", block) if line.strip()]


def commands(page):
    """Those in the page's blocks, and then those in its text. A bare name, such as `edgellm verify`, is none."""
    spans = re.findall(r"`(edgellm [^`]+)`", page.read_text())
    names = [f"edgellm {name}" for name, command in COMMANDS.items() if any(p.required for p in command.params)]
    return [line for line in shell_lines(page) if line.startswith("edgellm ")] + [s for s in spans if s not in names]


def test_every_other_line_is_accounted_for():
    others = [line for page in PAGES for line in shell_lines(page) if line not in commands(page)]
    assert [line for line in others if not line.startswith(tuple(NOT_RUN))] == []


def save_text(folder):
    sizes = {"vocab_size": 256, "num_hidden_layers": 1, "max_position_embeddings": 32768, "mtp_num_hidden_layers": 1}
    model = tiny.model("qwen3", **sizes)
    model.save_pretrained(folder)
    mtp.add_to(folder, mtp.make_head(model))
    tiny.tokenizer().save_pretrained(folder)
    return model


def save_adapter(folder):
    base = folder.with_name("base").resolve()
    adapters.save(folder, base, adapters.adapt(save_text(base), adapters.QUERY))


def save_whisper(folder):
    encoder_decoder.original("whisper").save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)


def save_voice(folder):
    folder.mkdir(parents=True)
    tiny_speech.save("custom", folder)


def save_clip(path):
    speech.write_wav(path, encoder_decoder.noise(0.5))


def save_image(path):
    tiny_vision.image(16, 16).save(path)


STAND_INS = {
    "MODEL": save_text,
    "HuggingFaceTB/SmolLM2-135M-Instruct": save_text,
    "Qwen/Qwen3-8B": save_text,
    "benchmarks/shapes/qwen3.5-27b": save_text,
    "my-adapter": save_adapter,
    "adapters/sql": save_lora,
    "openai/whisper-small": save_whisper,
    "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice": save_voice,
    "Qwen/Qwen2.5-VL-7B-Instruct": save_vl,
    "talk.mp3": save_clip,
    "AUDIO...": save_clip,
    "*.m4a": lambda _: [save_clip(name) for name in ("one.m4a", "two.m4a")],
    "before.jpg": save_image,
    "after.jpg": save_image,
    **{
        f"bundles/{name}": lambda folder: shutil.copytree(served.bundle_of(folder.name), folder)
        for name in served.RECIPES
    },
}


def typed(line, bundle):
    """The words that a shell would pass, with what they name put in place and a synopsis's blanks filled."""
    _, name, *words = shlex.split(line, comments=True)
    for word in words:
        if word in STAND_INS and not glob.glob(word):
            STAND_INS[word](Path(word))
    words = ["DIR" if word == "DIR|MODEL..." else word for word in words]
    if "DIR" in words and name != "export" and not Path("DIR").exists():
        shutil.copytree(bundle, "DIR")
    blanks = {"T": "thor", "[PROMPT]": "Hello"}
    if "DIR|MODEL" in words:
        kind = {"transcribe": "whisper", "speak": "speech"}.get(name)
        blanks["DIR|MODEL"] = str(kinds.bundle_of(kind)) if kind else "DIR"
    words = [each for word in words for each in (sorted(glob.glob(word)) if "*" in word else [blanks.get(word, word)])]
    return name, QUICK.get(name, "").split() + words


def target_of(given):
    return GPU.target.name if given["target"] == "auto" else parse_target(given["target"]).name


def exported(given, printed):
    folder = Path(given["output"])
    assert f"Wrote {folder}." in printed.out
    if given["standalone"]:
        assert json.loads((folder / "model.json").read_text())["target"] == target_of(given)
        assert (folder / "model.engine").stat().st_size
        return
    manifest = edgellm.load(folder, "cpu").manifest
    made = manifest.target, manifest.max_batch, manifest.speculate, manifest.dtype, manifest.context
    drafts = given["speculate"] or MAX_DRAFTS * (given["draft"] == "ngram")
    asked = given["max_batch"], drafts, given["dtype"] or "float32", given["max_context"] or made[-1]
    assert made == (target_of(given), *asked)


def checked(given, printed):
    assert f" for {target_of(given)}: " in printed.out
    assert f"It compiles, and fits in {given['memory'] or 128:.2f} GiB." in printed.out


def answered(given, printed):
    assert printed.out.removesuffix("\n")
    assert printed.err == ""


def transcribed(given, printed):
    if given["output"] is None:
        assert printed.out == "\n"  # the shared bundle has no tokenizer, and so no words
    elif (output := Path(given["output"])).is_dir():
        results = [json.loads((output / f"{Path(clip).stem}.json").read_text()) for clip in given["audio"]]
        assert [(result["file"], result["seconds"]) for result in results] == [(str(c), 0.5) for c in given["audio"]]
    else:
        assert re.match(r"1\n00:00:00,\d+ --> 00:00:00,\d+\n.", output.read_text())


def spoken(given, printed):
    with wave.open(str(given["output"])) as sound:
        assert (sound.getframerate(), sound.getnchannels()) == (24000, 1)
        assert sound.getnframes()


def listened(given, printed):
    names = given["name"] or [Path(model).name for model in given["models"]]
    assert re.findall(r"^(\S+): \w+, [\d,]+ tokens", printed.err, re.MULTILINE) == list(names)
    assert given["max_batch"] == 1 or f"{given['max_batch']} slots" in printed.err
    assert "Serving at http://127.0.0.1:" in printed.err


def verified(given, printed):
    assert re.search(r"^decode logits +error", printed.out, re.MULTILINE)
    assert "differs" not in printed.out
    assert "looks corrupt or untrained" in printed.out  # as the stand-in is


def inspected(given, printed):
    assert (" = attention(" if given["ir"] else f"for {Bundle(Path(given['folder'])).manifest.target}: ") in printed.out


def timed(given, printed):
    assert f"after {given['context']} tokens of prompt" in printed.out
    assert ("Speculation: " in printed.out) == bool(given["speculate"])
    assert ("timed alone" in printed.out) == given["profile"]


def examined(given, printed):
    assert re.search(rf"^gpu +ok +{GPU.name}", printed.out, re.MULTILINE)
    assert (f"Self-test: {len(selftest.CHECKS)} ok." in printed.out) == (given["self_test"] or given["report"])
    assert Path("edgellm-report.json").exists() == given["report"]


# Each command's exit status, and what checks its results against its parsed arguments.
OUTCOMES = {
    "export": (0, exported),
    "check": (0, checked),
    "run": (0, answered),
    "transcribe": (0, transcribed),
    "speak": (0, spoken),
    "serve": (0, listened),
    "verify": (1, verified),
    "inspect": (0, inspected),
    "bench": (0, timed),
    "doctor": (0, examined),
}


@pytest.fixture
def workstation(tmp_path, monkeypatch, no_builds):
    """An empty folder and the emulated GPU, with no way to the hub. A page's commands run there in order."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path / "cache"))  # the emulator's engines are not real
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    Driver().install(monkeypatch)
    for module in ("driver", "base.driver", "lowering.destination"):
        monkeypatch.setattr(f"edgellm.{module}.find_gpu", lambda: GPU)
    monkeypatch.setattr("edgellm.api.standalone.build_apart", lambda *a: build_apart(*a[:3], False, *a[4:]))
    monkeypatch.setattr("edgellm.tools.bench.measure.read_ceiling", lambda device, _: read_ceiling(device, READ_BLOCK))
    monkeypatch.setattr("edgellm.tools.bench.timing.REPLAYS", 1)
    # test_selftest.py runs them all.
    monkeypatch.setattr("edgellm.tools.selftest.speed.TIMINGS", {})
    monkeypatch.setattr(selftest, "CHECKS", {name: selftest.CHECKS[name] for name in ("accept", "read")})


def page_case(page):
    shared = [pytest.mark.xdist_group("server")] if page.name == "serving.md" else []  # whose bundles it uses
    return pytest.param(page, id=page.name, marks=shared)


@pytest.mark.parametrize("page", [page_case(page) for page in PAGES if commands(page)])
def test_commands_run(page, bundle, workstation, cli, monkeypatch):
    monkeypatch.setattr("uvicorn.Server.main_loop", mock.AsyncMock())  # a server stops as soon as it has started
    for line in commands(page):
        name, words = typed(line, bundle)
        status, check = OUTCOMES[name]
        with keeping_process_settings():
            printed = cli(name, *words, status=status)
        check(COMMANDS[name].make_context(name, words).params, printed)


def test_the_demo(tmp_path, monkeypatch, no_builds, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["demo.py", "Hello"])
    save_text(Path("HuggingFaceTB/SmolLM2-135M-Instruct"))
    names = runpy.run_path(str(ROOT / "examples/demo.py"))
    answer = edgellm.load("build/smollm2", names["device"]).generate("Hello", 64, temperature=0).text
    assert capsys.readouterr().out.endswith(f"\n> Hello\n{answer}\n")
