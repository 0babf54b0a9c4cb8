import functools
import gc
import importlib
import json
import logging
import os
from importlib.metadata import entry_points

import boards
import pytest
import tiers
import tiny
import torch
from emulator.device import EmulatedDevice
from emulator.modules import emulating_modules

import edgellm
from edgellm.base.artifacts import Artifacts, cache_folder
from edgellm.base.driver import find_gpu
from edgellm.cli import main
from edgellm.kernels.nvrtc import compile_kernel
from edgellm.runtime.gpu.device import Device

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

if not entry_points(group="torch_dynamo_backends", name="edgellm"):  # a GPU host may run the tests with no install
    torch._dynamo.register_backend(importlib.import_module("edgellm.backend").backend, "edgellm")

# pytest gives a handler to each logger that does not propagate, and with one here torch describes every traced tensor.
logging.getLogger("torch.__trace").propagate = True


def pytest_addoption(parser):
    parser.addoption("--board", choices=boards.BOARDS, help="run the GPU tests within the limits of this GPU")


def pytest_ignore_collect(collection_path, config):
    return (config.option.markexpr == "gpu" and collection_path.name in tiers.NOT_ON_A_GPU) or None


def pytest_collection_finish():
    """Tracing makes millions of objects, and each full collection would walk all of torch and transformers again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in (item for item in items if not item.get_closest_marker("gpu")):
        if any(part in item.nodeid for part in tiers.LONG):
            item.add_marker(pytest.mark.long)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not find_gpu():
        pytest.skip("no GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGELLM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr("edgellm.api.pipeline.compile_kernel", functools.cache(compile_kernel))  # tiny models share many
        yield


@pytest.fixture(autouse=True)
def board_context(request):
    name = request.node.get_closest_marker("gpu") and request.config.option.board
    return boards.rehearse(request.getfixturevalue("monkeypatch"), name) if name else None


@pytest.fixture
def gpu(board_context):
    made = Device(find_gpu(), Artifacts([cache_folder()]), board_context)
    with made.current():
        yield made
    made.close()


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """The same case runs on both, which keeps the emulator honest."""
    return request.getfixturevalue("gpu") if request.param == "gpu" else EmulatedDevice()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny Qwen3 with a tokenizer. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("checkpoint")
    tiny.model("qwen3", vocab_size=256).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def bundle(checkpoint, tmp_path_factory):
    """`checkpoint` compiled. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("bundle")
    edgellm.compile(checkpoint, "sm120", max_context=96, max_batch=2, prefill_chunk=32).save(folder)
    return folder


@pytest.fixture
def no_builds(monkeypatch):
    """For tests of what comes before the engines and kernels."""
    monkeypatch.setattr("edgellm.api.pipeline._build", lambda *_: None)


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def options(request):
    """`compile`'s options for a plain module. Either way a real engine is built, and its network is what runs."""
    torch.compiler.reset()
    if request.param == "gpu":
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield {"device": "cuda"}
        return
    with emulating_modules():
        yield {"device": "cpu", "target": "sm120"}


@pytest.fixture
def cli(capsys):
    def call(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert stop.value.code == status, printed
        return printed

    return call


@pytest.fixture
def cli_json(cli):
    return lambda *arguments: json.loads(cli(*arguments, "--json").out)
