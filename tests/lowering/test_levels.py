"""Lowering keeps to what each JetPack's TensorRT has, and a crash in the builder stays in its own process."""

import ast
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from emulator.device import TARGET
from emulator.network import interpret
from harness import BF16, F32, I64, TOKENS, Case, evaluate

import edgellm
from edgellm import EdgeLLMError
from edgellm.base.targets import JETPACKS
from edgellm.lowering.build import Standalone, build_engine, lower
from edgellm.lowering.destination import find_destination
from edgellm.lowering.library import find_tensorrt
from edgellm.lowering.network import Network
from edgellm.lowering.timings import keeping_timings
from edgellm.lowering.worker import build_apart
from tests.lowering.test_converters import FAMILIES

WHEELS = {
    (10, 3): "tensorrt-cu12-bindings==10.3.0",
    (10, 13): "tensorrt-cu13-bindings==10.13.2.6",
    (10, 16): "tensorrt-cu13-bindings==10.16.0.72",
    (11, 0): "tensorrt-cu13-bindings==11.0.0.114",
}
LEVELS = pytest.mark.parametrize("level", sorted(set(JETPACKS.values())), ids=str)
# Used only where `is_rtx` holds.
RTX_ONLY = {
    "tensorrt_rtx",
    *("ComputeCapability", "CURRENT", "num_compute_capabilities", "set_compute_capability", "create_runtime_config"),
    *("DynamicShapesKernelSpecializationStrategy", "dynamic_shapes_kernel_specialization_strategy", "EAGER", "LAZY"),
    *("set_execution_context_allocation_strategy", "create_runtime_cache", "set_runtime_cache"),
}
LATER = {"add_cumulative", "cumulative", "CumulativeOperation", "FP4"}  # no Orin has FP4


def words_in(binary):
    return set(map(bytes.decode, re.findall(rb"[A-Za-z_]\w+", binary)))


def names_we_use(level, monkeypatch):
    """Every word in our TensorRT code that is a name in its API, and every layer that the converters add."""
    tensorrt, package = find_tensorrt(gpu_present=False, level=level), Path(edgellm.__file__).parent
    classes = [each for each in vars(tensorrt.api).values() if isinstance(each, type)]
    api = {*vars(tensorrt.api), *(name for each in classes for name in vars(each))}
    words, add = set(), Network.layer
    for path in [*package.glob("lowering/*.py"), package / "plugins/binding.py", package / "runtime/gpu/engine.py"]:
        for node in ast.walk(ast.parse(path.read_text())):
            words |= {
                text for field in ("attr", "arg", "name", "value") if isinstance(text := getattr(node, field, 0), str)
            }

    def layer(network, kind, *arguments, **settings):
        assert kind != "cumulative" or level >= (10, 8)
        words.update([f"add_{kind}", *settings])
        return add(network, kind, *arguments, **settings)

    monkeypatch.setattr(Network, "layer", layer)
    for family, dtype in FAMILIES:
        case, *outputs = family(dtype)
        lower(case.module_of(*outputs).graphs["main"], tensorrt, TARGET)
    words |= {word.upper() for word in words if word.isalnum()} & {
        *vars(tensorrt.api.UnaryOperation),
        *vars(tensorrt.api.DataType),
    }
    return {word for word in words & api if not word.startswith("_")} | {"add_plugin_v3"}


def bindings(level, folder, *flags):
    only = ["--no-deps", "--only-binary=:all:", *flags]
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", *only, "-d", folder, WHEELS[level]], check=True)
    return zipfile.ZipFile(next(folder.glob("*.whl")))


@LEVELS
def test_every_name_we_use_is_in_that_releases_own_bindings(level, tmp_path, monkeypatch):
    """The bindings cannot be imported without the libraries, so the names are read from the binary."""
    with bindings(level, tmp_path, "--python-version", "3.10") as wheel:
        binary = b"\0".join(wheel.read(name) for name in wheel.namelist() if name.endswith((".so", "__init__.py")))
    used = names_we_use(level, monkeypatch) - RTX_ONLY
    assert len(used) > 100
    # A linker may store a short name as the tail of a longer one.
    missing = {name for name in used - words_in(binary) if name.encode() + b"\0" not in binary}
    assert missing <= (LATER if level < (10, 8) else set())


def empty_libraries(folder):
    """Enough of TensorRT 10's for its bindings to be imported."""
    names = ("getNvOnnxParserVersion", "getPluginRegistry", "getBuilderPluginRegistry", "initLibNvInferPlugins")
    source = "".join(f"void* {name}() {{ return 0; }}" for name in names)
    for library in ("nvinfer", "nvonnxparser", "nvinfer_plugin"):
        command = ["g++", "-shared", "-x", "c", "-", "-o", folder / f"lib{library}.so.10"]
        subprocess.run(command, input=source, text=True, check=True)


@pytest.mark.skipif(np.__version__ < "2" or sys.version_info >= (3, 13), reason="needs NumPy 2, and 10.3's Pythons")
def test_plugins_are_refused_where_the_bindings_garble_their_data(tmp_path):
    """10.3's own bindings. A field needs nothing of TensorRT's libraries, so empty ones stand in for them."""
    with bindings((10, 3), tmp_path) as wheel:
        wheel.extractall(tmp_path)
    empty_libraries(tmp_path)
    script = (
        "import os, sys, edgellm.plugins.binding as ours; sys.setdlopenflags(os.RTLD_LAZY); "
        "sys.path.insert(0, sys.argv[1]); import tensorrt; ours.register(tensorrt)"
    )
    there = {"env": os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "tensorrt_bindings"], **there)
    assert "garble a plugin's data under NumPy 2" in done.stderr


def test_standard_tensorrts_timings_are_kept_unless_they_are_another_gpus(tmp_path, monkeypatch):
    class Config:
        def __init__(self, gpu):
            self.gpu = gpu

        def create_timing_cache(self, data):
            return data

        def set_timing_cache(self, data, ignore_mismatch):
            self.found = data
            return ignore_mismatch or data[:1] in (b"", self.gpu)

        def get_timing_cache(self):
            return SimpleNamespace(serialize=lambda: self.found + self.gpu)

    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path))
    found = []
    for config in map(Config, (b"a", b"a", b"a", b"b", b"b")):
        with keeping_timings(config, find_tensorrt(gpu_present=False), TARGET):
            found.append(config.found)
    assert found == [b"", b"a", b"aa", b"", b"b"]


@LEVELS
@pytest.mark.parametrize("dtype", [BF16, I64], ids=repr)
def test_a_running_sum_builds_and_is_right_at_each_level(level, dtype):
    c, tensorrt = Case(tokens=33), find_tensorrt(gpu_present=False, level=level)
    x = c.input(dtype, 2, TOKENS, values=lambda rng, shape: rng.integers(-3, 4, shape))
    graph = c.module_of(c.op("cumsum", x, axis=1)).graphs["main"]
    assert build_engine(graph, tensorrt, TARGET, on_gpu=False)
    for sizes in ({"tokens": 1}, {"tokens": 33}):
        (out,) = interpret(lower(graph, tensorrt, TARGET), list(c.arrays(sizes).values()))
        np.testing.assert_array_equal(out, evaluate(graph, c.arrays(sizes), sizes)[0])


@pytest.mark.parametrize(
    ("target", "jetpack", "level"),
    [
        ("orin", None, (10, 3)),
        ("thor", None, (10, 13)),
        ("orin", "6.2.1", (10, 3)),
        ("thor", "7", (10, 13)),
        ("orin", 7.2, (10, 16)),
    ],
)
def test_jetpack_picks_the_level(target, jetpack, level):
    assert find_destination(target, jetpack).tensorrt.level == level


def test_a_jetpack_that_the_board_does_not_run_is_refused():
    with pytest.raises(EdgeLLMError, match=r"For sm110, jetpack must be one of 7\.0"):
        edgellm.compile(tiny.model("gpt2"), "thor", jetpack="6.2")


def test_a_crash_in_the_builder_names_the_network_and_the_next_build_works():
    c, tensorrt = Case(), find_tensorrt(gpu_present=False)
    c.module = "layers.7.mlp"
    graph = c.module_of(c.op("exp", c.input(F32, 4))).graphs["main"]
    with pytest.raises(EdgeLLMError, match=r"crashed \(SIGABRT\) while building the network main.*layers\.7\.mlp"):
        build_apart(graph, tensorrt, TARGET, False, Standalone(os.abort, ["out"]))
    assert build_apart(graph, tensorrt, TARGET, False)


def test_the_builder_imports_nothing_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [entry for entry in sys.path if entry])
    monkeypatch.setattr("edgellm.lowering.worker._workers", {})
    c = Case()
    graph = c.module_of(c.op("exp", c.input(F32, 4))).graphs["main"]
    assert build_apart(graph, find_tensorrt(gpu_present=False), TARGET, False)
