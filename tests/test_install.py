"""The built wheel, away from the checkout: with the lean set of packages alone, and installed from a git URL."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from contextlib import closing
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import lora
import pytest
import seeing
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image
from sessions import emulated
from tiny_vision import image, messages

import edgellm
from edgellm.frontend.checkpoint.vision_settings import describe_processor
from tests.server.servers import Process

pytestmark = pytest.mark.xdist_group("install")
slow = pytest.mark.skipif(not os.environ.get("EDGELLM_TEST_SLOW"), reason="set EDGELLM_TEST_SLOW=1")
ROOT = Path(__file__).parents[1]
LEAN = [Requirement(line) for line in (ROOT / "requirements-lean.txt").read_text().splitlines() if line[0] != "#"]
PROMPT = "Où?"


def run(*command, cwd, status=0, input="", **variables):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, input=input.encode(), capture_output=True)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status, done.stdout + done.stderr
    return done


def copy_of_the_source(folder):
    shutil.copytree(ROOT / "edgellm", folder / "edgellm", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def closure(requirements, extras=("",), found=None):
    """The installed distributions that pip would choose for `requirements`."""
    found = {} if found is None else found
    for each in requirements:
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras):
            own = found[canonicalize_name(each.name)] = metadata.distribution(each.name)
            closure(map(Requirement, own.requires or ()), ("", *each.extras), found)
    return found


@pytest.fixture(scope="module")
def lean(tmp_path_factory):
    """A new environment with the wheel, and with links to the lean set's packages in place of a download."""
    folder = tmp_path_factory.mktemp("lean")
    source, pip = copy_of_the_source(folder / "source"), (sys.executable, "-m", "pip")
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--no-index", source, cwd=folder)
    shutil.rmtree(source)
    venv.create(folder / "venv", symlinks=True)
    run(*pip, "--python", folder / "venv/bin/python", "install", "--no-deps", *folder.glob("*.whl"), cwd=folder)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder / "venv"}))
    for own in closure(LEAN).values():
        for top in {file.parts[0] for file in own.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(own.locate_file(top))
    return folder / "venv"


def assert_a_bare_board_answers(environment, bundle, folder):
    """The bundle comes without engines and lacks a kernel, and no program is on the PATH."""
    expected = edgellm.load(bundle, "cpu").generate(PROMPT, 6).text
    shutil.copytree(bundle, folder / "bundle", ignore=shutil.ignore_patterns("engines", "pick-*"))
    shutil.copytree(ROOT / "tests/support/emulator", folder / "emulator")
    command = (
        environment / "bin/python",
        shutil.copy(ROOT / "tests/support/lean_board.py", folder),
        "run",
        "bundle",
        PROMPT,
    )
    # The emulator, unlike a GPU, needs g++ for each new kernel. A run with the PATH compiles them first.
    for cache, path in (("first", os.environ["PATH"]), ("cache", "")):
        done = run(*command, "--max-new-tokens", 6, cwd=folder, PATH=path, EDGELLM_CACHE=str(folder / cache))
        assert done.stdout == expected + "\n"
    assert len(list(folder.glob("cache/**/*.engine"))) == len(list(bundle.glob("engines/*.engine"))) > 0
    assert list(folder.glob("cache/**/pick-*.cubin"))


def test_a_lean_install_builds_engines_and_answers_a_text(lean, bundle, tmp_path):
    assert_a_bare_board_answers(lean, bundle, tmp_path)


def test_a_lean_install_serves(lean, bundle, tmp_path):
    model = edgellm.load(bundle, "cpu")
    expected = emulated(model).generate(PROMPT, 2).text
    shutil.copytree(ROOT / "tests/support/emulator", tmp_path / "emulator")
    board = lean / "bin/python", shutil.copy(ROOT / "tests/support/lean_board.py", tmp_path)
    with closing(Process(bundle, python=board, cwd=tmp_path, PYTHONPATH="")) as server:
        reply = server.chat(messages=[{"role": "user", "content": PROMPT}], model=bundle.name).json()
        assert reply["choices"][0]["message"]["content"] == expected
        assert server.http.get("/health").status_code == 200
        server.process.terminate()
        assert server.process.wait() == 0


def test_a_lean_install_loads_an_adapter_but_no_pickle(lean, tmp_path):
    (shutil.copytree(lora.files() / "all", tmp_path / "old") / "adapter_model.safetensors").rename(
        tmp_path / "old/adapter_model.bin"
    )
    script = """if True:
        import pathlib, sys, edgellm.api.model as api
        model = api.Model(api.Bundle(pathlib.Path(sys.argv[1], "bundle")), "cuda")
        model.load_adapter("all", sys.argv[1] + "/all")
        print(model.adapters)
        model.load_adapter("old", "old")"""
    done = run(lean / "bin/python", "-c", script, lora.files(), cwd=tmp_path, status=1)
    assert done.stdout == "['all']\n"
    assert "adapter_model.bin is a pickle, which only torch reads" in done.stderr


def test_the_wheel_holds_every_kernel_source(lean):
    installed = {path.name for path in lean.glob("lib/*/site-packages/edgellm/kernels/cuda/*.cu*")}
    assert installed == {path.name for path in ROOT.glob("edgellm/kernels/cuda/*.cu*")}


def test_the_lean_list_keeps_to_the_wheels_own(lean):
    (own,) = metadata.distributions(name="edgellm", path=list(map(str, lean.glob("lib/*/site-packages"))))
    full = {Requirement(line) for line in own.requires if "extra ==" not in line}
    assert set(LEAN) <= full
    assert {each.name for each in full - set(LEAN)} == {"torch", "huggingface-hub"}


def test_every_kind_of_bundle_and_the_self_test_import_without_torch(lean, tmp_path):
    modules = "edgellm.tools.selftest, edgellm.api.loading, edgellm.tasks.audio, edgellm.tools.bench.measure"
    script = f"import importlib.util, {modules}; print(importlib.util.find_spec('torch'))"
    assert run(lean / "bin/python", "-c", script, cwd=tmp_path).stdout == "None\n"


def test_a_lean_install_runs_the_processors_of_images(lean, tmp_path):
    counts = []
    for name in (
        "idefics3",
        "llava_next",
        "internvl",
        "mistral3",
        "qwen3_vl",
        "glm4v",
        "gemma3",
        "gemma4",
        "paligemma",
        "lfm2_vl",
    ):
        stock = seeing.processor(name)
        seeing.save_processor(name, stock, tmp_path / name)
        described = describe_processor(SimpleNamespace(model_type=name), tmp_path / name)
        (tmp_path / name / "described.json").write_text(json.dumps(described))
        counts.append(f"{name} {seeing.inputs(stock, messages(Image.new('RGB', (90, 60)), 'a'))['input_ids'].shape[1]}")
    script = """if True:
        import json, sys, PIL.Image, transformers, edgellm.generation.image_processor as images
        for name in sys.argv[1:]:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            processor = images.Processor(json.load(open(f"{name}/described.json")), tokenizer)
            print(name, len(processor.alone([PIL.Image.new("RGB", (90, 60))]).tokens))"""
    names = [line.split()[0] for line in counts]
    assert run(lean / "bin/python", "-c", script, *names, cwd=tmp_path).stdout.splitlines() == counts


@pytest.mark.parametrize("name", ["qwen2_5_vl", pytest.param("lfm2_vl", marks=slow)])
def test_a_lean_install_answers_about_an_image_and_a_video(name, lean, tmp_path, no_builds):
    """As the CPU reference does. The tower runs once for the image, though both chats have it."""
    seeing.save(name, tmp_path / "checkpoint")
    options = {"max_context": 96, "prefill_chunk": 32} | ({"max_image_tokens": 4} if name != "lfm2_vl" else {})
    model = edgellm.compile(tmp_path / "checkpoint", "sm110", device="cpu", kernels="none", **options)
    model.save(tmp_path / "bundle")
    image(56, 56).save(first := str(tmp_path / "a.png"))
    image(56, 56, 1).save(second := str(tmp_path / "b.jpg"))
    shown = [{"type": "image", "image": first}, {"type": "video", "video": [first, second]}]
    chats = [messages(shown[0], "?"), messages("And ", *shown[: 1 if name == "lfm2_vl" else 2])]
    expected = [[model.generate(chat, 3, stop_tokens=[]).tokens, len(chat[0]["content"]) - 1] for chat in chats]
    shutil.copytree(ROOT / "tests/support/emulator", tmp_path / "emulator")
    script = """if True:
        import importlib.util, json, sys, edgellm, edgellm.base.driver as driver, edgellm.runtime.gpu.device as gpu
        from emulator.device import TARGET, EmulatedDevice
        assert importlib.util.find_spec("torch") is None
        driver.find_gpu = lambda: driver.Gpu("Emulator", TARGET.sm, TARGET.multiprocessors, 2**33, "13.0")
        gpu.Device, replay, ran = lambda found, *_, **__: EmulatedDevice(found.target), EmulatedDevice.replay, []
        EmulatedDevice.replay = lambda self, key, work: ran.append(key[0]) or replay(self, key, work)
        model = edgellm.load("bundle")
        ran.clear()
        chats = json.loads(sys.argv[1])
        print([[model.generate(chat, 3, stop_tokens=[]).tokens, ran.count("tower")] for chat in chats])"""
    assert run(lean / "bin/python", "-c", script, json.dumps(chats), cwd=tmp_path).stdout == f"{expected}\n"


def test_a_lean_install_makes_a_standalone_engine_of_a_bundle(lean, bundle, tmp_path):
    run(lean / "bin/edgellm", "export", bundle, "--standalone", "--target", "sm120", "-o", "out", cwd=tmp_path)
    assert (tmp_path / "out/model.engine").stat().st_size > (bundle / "weights.safetensors").stat().st_size


def test_what_needs_torch_says_so(lean, bundle, checkpoint, tmp_path):
    for command in (["export", checkpoint, "--target", "thor", "-o", "out"], ["run", bundle, "hi", "--device", "cpu"]):
        (line,) = run(lean / "bin/edgellm", *command, cwd=tmp_path, status=2).stderr.splitlines()
        assert line.startswith("edgellm: torch is not installed")
    script = "import edgellm; edgellm.compile('model', 'thor')"
    assert "EdgeLLMError: torch is not" in run(lean / "bin/python", "-c", script, cwd=tmp_path, status=1).stderr


@pytest.fixture
def url(tmp_path):
    """Of a git repository that holds the source."""
    if not shutil.which("git"):
        pytest.skip("no git")
    source = copy_of_the_source(tmp_path / "source")
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        run("git", *command.split(), cwd=source)
    return f"git+{source.as_uri()}"


def test_an_install_from_a_git_url_compiles_and_answers(url, checkpoint, bundle, tmp_path):
    """It borrows this environment's other packages."""
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    run(sys.executable, "-m", "pip", "install", *offline, "--target", "site", url, cwd=tmp_path)
    there = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path / "site")}
    found = run(sys.executable, "-c", "import edgellm; print(edgellm.__file__)", **there).stdout
    assert found == f"{tmp_path}/site/edgellm/__init__.py\n"
    flags = "--target", "sm120", "--device", "cpu", "--max-context", 32, "--max-new-tokens", 6
    done = run(tmp_path / "site/bin/edgellm", "run", checkpoint, PROMPT, *flags, **there)
    assert done.stdout == edgellm.load(bundle, "cpu").generate(PROMPT, 6).text + "\n"


@slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_real_installs_export_run_and_serve(kind, url, checkpoint, bundle, tmp_path):
    """A full install and a lean one, in new environments. The lean one runs what the full one exported."""
    if kind == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", url, cwd=tmp_path)
        (url,) = tmp_path.glob("*.whl")
    for name in ("lean", "full"):
        venv.create(tmp_path / name, with_pip=True)
    versions = [f"{n}=={metadata.version(n)}" for n in ("torch", "tensorrt-rtx")]
    run("lean/bin/pip", "install", "-r", ROOT / "requirements-lean.txt", versions[1], cwd=tmp_path)
    run("lean/bin/pip", "install", "--no-deps", url, cwd=tmp_path)
    run("full/bin/pip", "install", url, *(version.partition("+")[0] for version in versions), cwd=tmp_path)
    shutil.rmtree(tmp_path / "source")

    command, expected = tmp_path / "full/bin/edgellm", edgellm.load(bundle, "cpu").generate(PROMPT, 2).text
    run(command, "export", checkpoint, "--target", "sm120", "--max-context", 64, "-o", "out", cwd=tmp_path)
    assert (
        run(command, "run", "out", PROMPT, "--device", "cpu", "--max-new-tokens", 2, cwd=tmp_path).stdout
        == expected + "\n"
    )
    with closing(Process("out", "--device", "cpu", python=[command], cwd=tmp_path, PYTHONPATH="")) as server:
        reply = server.chat(messages=[{"role": "user", "content": PROMPT}]).json()
        assert reply["choices"][0]["message"]["content"] == expected
    assert_a_bare_board_answers(tmp_path / "lean", tmp_path / "out", tmp_path)
