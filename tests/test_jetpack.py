"""A rehearsal of JetPack's software on x86-64, with the install commands of docs/jetson.md.

It needs Python 3.10: `python3.10` on the PATH, or the program that EDGELLM_TEST_PYTHON310 names.
"""

import copy
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import closing
from importlib import metadata
from pathlib import Path

import pytest
import seeing
import speech
import tiny_encoder_decoder
from tiny_vision import image, messages

import edgellm
from tests.lowering.test_levels import WHEELS, empty_libraries
from tests.server.servers import Process
from tests.server.tiny_models import save_whisper
from tests.test_docs import ROOT, blocks
from tests.test_install import PROMPT, copy_of_the_source, run, slow

pytestmark = [slow, pytest.mark.xdist_group("jetpack")]
PAGE = ROOT / "docs/jetson.md"
JETPACKS = {row[0]: row[1:] for row in re.findall(r"\| ([\d.]+) \| (3\.\d+) \| `CUDA=(\d+)` \|", PAGE.read_text())}
(STEPS,) = (block.splitlines() for block in blocks(PAGE, "sh") if "venv" in block)
GLIBC = {"6.2": 35, "7": 39}  # of Ubuntu 22.04 and 24.04
NVRTC = "nvidia-cuda-nvrtc-cu12==12.6.*"
# What apt gives JetPack 6.2. TensorRT-RTX is for the emulator, which interprets its networks.
SYSTEM = ["numpy==1.21.5", "scipy==1.8.0", "pillow==9.0.1", NVRTC, WHEELS[10, 3]]
# It does nothing, and finds no function that came after CUDA 12.6.
LIBCUDA = """
static int succeed() { return 0; }
int cuGetProcAddress_v2(const char* name, void** function, int version) {
    *function = version <= 12060 ? succeed : 0;
    return 0;
}
"""
# Only a process that binds its symbols late can import TensorRT over the empty libraries. Others take TensorRT-RTX.
WITH_TENSORRT = """
import os, sys, edgellm.base.driver as driver, edgellm.cli
driver.find_gpu = lambda: driver.Gpu("Orin", 87, 8, 2**33, "12.6")
sys.setdlopenflags(os.RTLD_LAZY)
edgellm.cli.main()
"""


def as_on_a_board(folder, python):
    """Variables under which pip reads a requirement's markers as it would on aarch64 with that Python."""
    (folder := folder / "markers").mkdir()
    (folder / "sitecustomize.py").write_text(
        f"import platform as p; p.machine, p.python_version = lambda: 'aarch64', lambda: '{python}.12'"
    )
    return {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize("jetpack", GLIBC)
def test_pip_finds_wheels_for_aarch64(jetpack, tmp_path):
    python, major = JETPACKS[jetpack]
    (step,) = (step for step in STEPS if " -r " in step)
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC[jetpack] + 1))]
    flags = [f"--python-version={python}", "--only-binary=:all:", *(f"--platform={p}_aarch64" for p in platforms)]
    flags += ["--dry-run", "--target", tmp_path / "unused", "--report", tmp_path / "report.json"]
    words = shlex.split(step.replace("$CUDA", major))
    run(sys.executable, "-m", *words, *flags, cwd=ROOT, **as_on_a_board(tmp_path, python))
    chosen = [each["metadata"] for each in json.loads((tmp_path / "report.json").read_text())["install"]]
    majors = {each["name"].lower().replace("_", "-"): each["version"].partition(".")[0] for each in chosen}
    assert (majors["cuda-bindings"], majors["numpy"], majors["transformers"]) == (major, "1", "5")
    assert not [name for name in majors if name.startswith(("torch", "nvidia", "tensorrt"))]


def test_every_kind_of_kernel_compiles_for_orin_with_nvrtc_12_6(tmp_path):
    """Runs the tests that compile them for each target again."""
    run(sys.executable, "-m", "pip", "install", "--target", tmp_path, "cuda-bindings==12.*", NVRTC, cwd=ROOT)
    there = {"cwd": ROOT, "PYTHONPATH": str(tmp_path), "LD_LIBRARY_PATH": f"{tmp_path}/nvidia/cuda_nvrtc/lib"}
    there["LD_PRELOAD"] = "libnvrtc.so.12"  # or the bindings would take this environment's 13
    assert re.search(r"nvrtc +ok +12\.6", run(sys.executable, "-m", "edgellm", "doctor", **there).stdout)
    tests = ["tests/api/test_models.py", *(f"tests/kernels/test_{name}.py" for name in ("attention", "lora", "packed"))]
    run(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *tests, "-k", "compile and sm87", **there)


class Board:
    """A clone, with the page's environment in it. A user's own packages stand in for the system's."""

    def __init__(self, folder, python):
        self.clone, system = copy_of_the_source(folder / "clone"), folder / "system"
        shutil.copy(ROOT / "requirements-lean.txt", self.clone)
        packages = system / "lib/python3.10/site-packages"
        rtx = f"tensorrt-rtx-cu12=={metadata.version('tensorrt-rtx')}"
        run(python, "-m", "venv", "tools", cwd=folder)
        run("tools/bin/pip", "install", "--target", packages, *SYSTEM, rtx, cwd=folder)
        (packages / "tensorrt_bindings").rename(packages / "tensorrt")
        empty_libraries(system)
        run("g++", "-shared", "-fPIC", "-x", "c", "-", "-o", system / "libcuda.so.1", cwd=folder, input=LIBCUDA)
        (system / "python3").symlink_to(python)
        self.variables = {
            "PYTHONUSERBASE": str(system),
            "LD_LIBRARY_PATH": f"{system}:{packages}/nvidia/cuda_nvrtc/lib",
            "EDGELLM_CACHE": str(folder / "cache"),
        }
        steps = [step for step in STEPS if not step.startswith(("sudo apt ", "edgellm "))]
        there = {"PATH": f"{system}:{os.environ['PATH']}", "CUDA": JETPACKS["6.2"][1]} | as_on_a_board(folder, "3.10")
        run("bash", "-ec", "\n".join(steps), cwd=self.clone, **self.variables | there)
        shutil.copytree(ROOT / "tests/support/emulator", folder / "emulator")
        self.python = self.clone / ".venv/bin/python"
        self.launcher = shutil.copy(ROOT / "tests/support/jetpack_board.py", folder)

    def edgellm(self, *words):
        return run(self.python, self.launcher, *words, cwd=self.clone, **self.variables).stdout


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    python = shutil.which(os.environ.get("EDGELLM_TEST_PYTHON310", "python3.10"))
    found = python and subprocess.run([python, "-c", "import sys; print(sys.executable)"], capture_output=True).stdout
    if not found:
        pytest.skip("no Python 3.10")
    return Board(tmp_path_factory.mktemp("jetpack"), found.decode().strip())


@pytest.fixture(scope="module")
def exported(checkpoint, tmp_path_factory):
    """On the workstation, whose NVRTC is 13."""
    folder = tmp_path_factory.mktemp("exported") / "bundle"
    edgellm.compile(checkpoint, "orin-nano", max_context=96, prefill_chunk=32, quantize="int4").save(folder)
    return folder


def test_the_pages_last_steps_find_jetpacks_software_and_answer(board, exported):
    shutil.copytree(exported, board.clone / "bundle")
    doctor, answer = (shlex.split(step)[1:] for step in STEPS if step.startswith("edgellm "))
    printed = run(board.python, "-c", WITH_TENSORRT, *doctor, "--json", cwd=exported, **board.variables).stdout
    found = {name: each["detail"] for name, each in json.loads(printed).items()}
    assert (found["tensorrt"], found["nvrtc"], found["numpy"][:4]) == ("TensorRT 10.3.0", "12.6", "1.26")
    assert (found["cuda-bindings"][:3], "Python 3.10." in found["edgellm"]) == ("12.", True)
    assert "docs/jetson.md" in found["torch"]  # and not PyPI's alone

    expected = edgellm.load(exported, "cpu").generate(answer[-1], 6).text
    assert board.edgellm(*answer, "--max-new-tokens", 6) == expected + "\n"
    cubins = Path(board.variables["EDGELLM_CACHE"]).glob("**/*.cubin")
    assert {path.name.partition("-")[0] for path in cubins} >= {"gemv", "attention", "pick"}  # compiled again


def test_it_serves_an_answer_that_fits_a_regex(board, exported):
    expected = edgellm.load(exported, "cpu").generate(PROMPT, 2, regex=r"\d+").text
    python = board.python, board.launcher
    with closing(Process(exported, python=python, cwd=board.clone, PYTHONPATH="", **board.variables)) as server:
        reply = server.chat(messages=[{"role": "user", "content": PROMPT}], regex=r"\d+").json()
        assert reply["choices"][0]["message"]["content"] == expected


def test_it_sees_and_hears(board, tmp_path, no_builds):
    seeing.save("qwen2_5_vl", tmp_path / "seeing")
    model = edgellm.compile(tmp_path / "seeing", "orin", device="cpu", max_context=96, max_image_tokens=4)
    model.save(tmp_path / "sees")
    image(56, 56).save(picture := str(tmp_path / "a.png"))
    expected = model.generate(messages({"type": "image", "image": picture}, "?"), 3).text
    assert board.edgellm("run", tmp_path / "sees", "?", "--image", picture, "--max-new-tokens", 3) == expected + "\n"

    save_whisper(tmp_path / "hearing")
    model = edgellm.compile(tmp_path / "hearing", "orin", device="cpu", max_context=16, prefill_chunk=8)
    model.save(tmp_path / "hears")
    speech.write_wav(clip := tmp_path / "a.wav", tiny_encoder_decoder.noise(0.5))
    heard = json.loads(board.edgellm("transcribe", tmp_path / "hears", clip, "--temperature", 0, "--format", "json"))
    assert heard["segments"][0]["tokens"] == model.transcribe(clip, timestamps=True, temperature=0).segments[0].tokens


def test_the_self_test_passes(board):
    checks = json.loads(board.edgellm("doctor", "--self-test", "--json"))["self_test"]["checks"]
    others = [each["name"] for each in checks if each["status"] != "ok"]
    assert others == ["engine, fp8", "engine, nvfp4", "link plugin"]


def test_what_pip_can_break_is_named_and_the_advice_mends_it(board, checkpoint, exported, tmp_path):
    """PyPI's torch, of several GB, brings CUDA 13's bindings and NVRTC."""
    board = copy.copy(board)
    board.python = shutil.copytree(board.clone / ".venv", tmp_path / "venv", symlinks=True) / "bin/python"

    def pip(*words):
        run(board.python, "-m", "pip", *words, cwd=tmp_path, input="y\ny\n", **board.variables)

    def follow(advice):
        for command in re.findall(r"`pip (.*?)`", advice):
            pip(*shlex.split(command))

    def nvrtc():
        return json.loads(board.edgellm("doctor", "--json"))["nvrtc"]["detail"]

    pip("install", "--no-compile", f"torch=={metadata.version('torch').partition('+')[0]}", "numpy>=2")
    workstation = {"cwd": tmp_path, "PYTHONUSERBASE": board.variables["PYTHONUSERBASE"]}  # so it finds no driver
    export = "-m", "edgellm", "export", checkpoint, "--target", "orin-nano", "--quantize", "int4", "-o", "out"
    advice = run(board.python, *export, status=2, **workstation).stderr
    assert "scipy cannot be imported" in advice
    follow(advice)
    run(board.python, *export, **workstation)

    advice = nvrtc()
    assert advice.startswith("NVRTC is 13.")
    follow(advice)
    assert nvrtc() == "12.6"
    pip("install", "numpy>=2")  # without torch, nothing imports SciPy
    expected = edgellm.load(exported, "cpu").generate(PROMPT, 6).text
    assert board.edgellm("run", tmp_path / "out", PROMPT, "--max-new-tokens", 6) == expected + "\n"
