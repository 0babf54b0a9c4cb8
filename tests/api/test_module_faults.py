"""Faults around a compiled plain module."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from damage import flip_a_bit, lines
from ledger import Ledger, host_memory

import edgellm
from edgellm import EdgeLLMError
from edgellm.base.artifacts import cache_folder
from edgellm.base.driver import find_gpu


@pytest.fixture
def module():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).requires_grad_(False)


@pytest.fixture
def compile(options, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path / "cache"))
    rows = torch.export.Dim("rows", min=1, max=2**21)
    return lambda module: edgellm.compile(
        module, example_inputs=torch.ones(4, 8), dynamic_shapes=({0: rows},), **options
    )


def test_a_damaged_cache_entry_is_built_again_with_one_line_and_threads_take_turns(module, compile, caplog):
    compile(module)
    assert lines(caplog) == []
    flip_a_bit(next(cache_folder().glob("engines/*")))
    compiled, inputs = compile(module), [torch.randn(n, 8) for n in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        assert all(tiny.error(y, module(x)) <= 1e-4 for x, y in zip(inputs, pool.map(compiled, inputs), strict=True))
    (line,) = lines(caplog)
    assert "1 was damaged" in line


def test_running_out_of_memory_says_what_was_needed(module, compile, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    compiled, x = compile(module), torch.ones(1, 8)
    with contextlib.ExitStack() as stack:
        if compiled.device == "cuda":  # this limits only torch, and only in this process
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(2**25 / find_gpu().memory)
            stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
        else:
            stack.enter_context(monkeypatch.context()).setattr(compiled.program, "_on_reference", exhausted)
        with pytest.raises(EdgeLLMError, match=r"out of memory.* \(128\.00 MiB for weights, inputs") as refusal:
            compiled(x.expand(2**21, 8))
    assert isinstance(refusal.value, torch.OutOfMemoryError)
    assert tiny.error(compiled(x), module(x)) <= 1e-4


@pytest.mark.gpu
def test_calls_and_loads_leak_nothing_and_a_damaged_bundle_is_mended(module, tmp_path, monkeypatch, caplog):
    x = torch.randn(4, 8)
    edgellm.compile(module, example_inputs=x).save(tmp_path / "bundle")
    flip_a_bit(next(tmp_path.glob("bundle/engines/*")))
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path / "cache"))
    ledger = Ledger(monkeypatch)
    before = ledger.held(), torch.cuda.memory_allocated()
    caplog.clear()
    for n in range(20):
        with contextlib.closing(edgellm.load(tmp_path / "bundle")) as loaded:
            assert all(tiny.error(loaded(x), module(x)) <= 1e-4 for _ in range(50))
        assert (ledger.held(), torch.cuda.memory_allocated()) == before
        if n == 1:
            _, allocated = host_memory()
    assert host_memory()[1] - allocated < 20 * 2**20
    (line,) = lines(caplog)
    assert "1 was damaged" in line
