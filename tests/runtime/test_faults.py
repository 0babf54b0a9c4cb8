"""What goes wrong around a loaded model leaves it usable, and leaks nothing: on the emulated driver, and on the GPU."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from damage import flip_a_bit, lines
from emulator.driver import Driver
from kinds import KINDS, bundle_of
from ledger import Ledger, host_memory

import edgellm
from edgellm import EdgeLLMError
from edgellm.base.artifacts import Artifacts, cache_folder

SLOW = bool(os.environ.get("EDGELLM_TEST_SLOW"))
GPU = pytest.mark.gpu


def marks(name, gpu=False):
    """Tests of a kind share a process, and so its trace and its engines."""
    slow = pytest.mark.skipif(not SLOW and name not in ("text", "whisper"), reason="set EDGELLM_TEST_SLOW=1")
    return [pytest.mark.xdist_group(f"tiny-{name}"), GPU if gpu else slow]


def cases(*names):
    return [
        pytest.param((where, name), id=f"{where}-{name}", marks=marks(name, where == "gpu"))
        for where in ("emulated", "gpu")
        for name in names
    ]


EVERY_KIND = pytest.mark.parametrize("case", cases(*KINDS), indirect=True)
TEXT = pytest.mark.parametrize("case", cases("text"), indirect=True)


@pytest.fixture
def case(request, tmp_path_factory, monkeypatch):
    """Every model that `load` gave is closed before the emulated driver goes."""
    (where, name), models = request.param, contextlib.ExitStack()
    path = bundle_of(name)
    if where == "emulated":
        monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path_factory.mktemp("emulated")))  # its engines are not real
        Driver().install(monkeypatch)

    def load(path=path):
        return models.enter_context(contextlib.closing(edgellm.load(path)))

    with models:
        yield SimpleNamespace(
            **vars(KINDS[name]), path=path, load=load, ledger=Ledger(monkeypatch), real=where == "gpu"
        )


@EVERY_KIND
def test_interrupts_threads_and_an_abandoned_stream_leave_the_model_usable(case):
    reference = edgellm.load(case.path, "cpu")
    alone = [case.ask(reference, n) for n in (0, 1)]
    assert alone[0] != alone[1]
    (model := case.load()).close()
    model.start()  # with its graphs still to capture
    for calls in (
        ["context"],
        ["cuStreamBeginCapture"],
        ["cuStreamBeginCapture", "cuLaunchKernelEx"],
        ["cuStreamEndCapture"],
        ["cuGraphInstantiate"],
        ["cuMemcpyHtoDAsync"],
        ["cuGraphLaunch"],
        ["cuEventSynchronize"],
    ):
        with case.ledger.interrupting(*calls), pytest.raises(KeyboardInterrupt):
            case.ask(model, 0)
    assert case.ask(model, 1) == alone[1]
    stream = case.stream(model, 0) if case.stream else iter([alone[0]])
    first = next(stream)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda n: case.ask(model, n), (1, 0, 1))) == [alone[1], alone[0], alone[1]]
        assert first + [x for piece in pool.submit(list, stream).result() for x in piece] == alone[0]


@TEXT
def test_a_load_that_is_interrupted_as_it_warms_up_gives_back_what_it_took(case):
    before, calls = case.ledger.held(), ("cuGraphInstantiate", "cuEventSynchronize")
    with case.ledger.interrupting(*calls), pytest.raises(KeyboardInterrupt) as interrupt:
        case.load()
    assert case.ledger.held() == before, interrupt


@EVERY_KIND
def test_logits_that_are_not_finite_are_an_error_and_spoil_no_later_call(case):
    model = case.load()
    expected, machine = case.ask(model, 1), model.start().machine
    weights = model.bundle.weights(v for v in machine.plan.weights.values() if v.dtype.is_float)

    def write(arrays):
        with machine.device.current():
            for name, array in arrays.items():
                machine.device.upload(machine.inputs[name], array)

    write({name: np.full_like(array, np.nan) for name, array in weights.items()})
    with pytest.raises(EdgeLLMError, match=r'not finite.*dtype="bfloat16"'):
        case.ask(model, 0)
    write(weights)
    assert case.ask(model, 1) == expected
    # As a step leaves them that overflowed after its caller had gone.
    write({name: np.full(machine.plan.buffers[name], 0xFF, np.uint8) for name in machine.plan.states})
    assert case.ask(model, 1) == expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
def test_a_model_that_overflows_float16_is_told_of_a_wider_type(device, no_builds):
    original = tiny.model("qwen3")
    for projection in (original.model.layers[0].mlp.up_proj, original.model.layers[0].mlp.down_proj):
        projection.weight.data *= 1e3
    assert np.isfinite(tiny.logits(original, [1, 2, 3])).all()
    model = edgellm.compile(original, "sm110", dtype="float16", max_context=16, device=device)
    for call in (model.generate, model.logits, lambda prompt: next(model.stream(prompt, temperature=1))):
        with pytest.raises(EdgeLLMError, match=r'not finite.*dtype="bfloat16"'):
            call([1, 2, 3])


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in ("whisper", "speech")])
def test_closing_waits_for_a_call_in_another_thread(name):
    model, answers = edgellm.load(bundle_of(name), "cpu"), []
    shared, asked, expected = model.start(), threading.Event(), KINDS[name].ask(model, 0)
    shared.close = lambda close=shared.close: (asked.set(), close())
    closer = threading.Thread(target=model.close, daemon=True)

    def call():
        with model.turn():
            closer.start()
            asked.wait()
            answers.append(KINDS[name].ask(model, 0))
        closer.join()

    (caller := threading.Thread(target=call, daemon=True)).start()
    caller.join(120)  # only a deadlock lasts
    assert (answers, shared.closed) == ([expected], True)
    assert KINDS[name].ask(model, 0) == expected


@pytest.mark.parametrize("case", cases("text", "speech"), indirect=True)
def test_running_out_of_memory_says_what_was_needed_and_gives_back_what_it_took(case):
    before, asked = case.ledger.held(), case.ledger.calls["cuMemAlloc"]
    case.load().close()
    for granted in (3, case.ledger.calls["cuMemAlloc"] - asked - 1):  # the weights, and the very last
        needs = r"out of memory: .*iB was asked for, with .*iB free\. The model needs [\d.]+ MiB in all .*max_context"
        with case.ledger.starving(granted), pytest.raises(EdgeLLMError, match=needs) as refusal:
            case.load()
        assert case.ledger.held() == before, refusal  # though the error, and so its frames, are still alive
    assert case.ask(case.load(), 0)


@TEXT
def test_a_model_larger_than_the_card_is_refused_before_anything_is_allocated(case, no_builds):
    original = tiny.model("qwen3", num_hidden_layers=1, max_position_embeddings=2**22)
    compiled = edgellm.compile(original, "sm110", max_context=2**22, max_batch=256, memory=1e6, prefill_chunk=2)
    with pytest.raises(EdgeLLMError, match=r"The model needs [\d.]+ GiB .* has [\d.]+\. "):
        compiled.generate([1])
    assert not case.ledger.calls


@TEXT
def test_many_generations_leak_nothing(case):
    model, count = case.load(), 1000 if case.real or SLOW else 21

    def generate(count):
        for n in range(count):
            prompt = tiny.prompt(1 + n % 7, n)
            if n % 3:
                assert len(model.generate(prompt, 2, temperature=n % 2, seed=n).tokens) == 2
            else:
                next(model.stream(prompt, 8))

    generate(max(count // 10, 3))
    held, (objects, allocated) = case.ledger.held(), host_memory()
    generate(count)
    assert case.ledger.held() == held
    more_objects, more_bytes = np.subtract(host_memory(), (objects, allocated))
    assert more_objects < count, "an object is kept for each generation"
    assert more_bytes < count * 4096


@TEXT
def test_many_loads_leak_nothing(case):
    """Half are closed, and the other half just dropped."""
    held, count = case.ledger.held(), 20 if case.real or SLOW else 4
    for n in range(count):
        model = edgellm.load(case.path)
        assert len(model.generate([1, 2, 3], 2).tokens) == 2
        if n % 2:
            model.close()
        else:
            del model
        assert case.ledger.held() == held
        if n == 1:
            objects, allocated = host_memory()
    more_objects, more_bytes = np.subtract(host_memory(), (objects, allocated))
    assert more_objects < 1000  # a plan alone has over ten times as many
    assert more_bytes < count * 2**20


@TEXT
def test_code_that_is_missing_damaged_or_foreign_is_built_again_with_one_line(case, tmp_path, monkeypatch, caplog):
    path = shutil.copytree(case.path, tmp_path / "bundle")
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path / "cache"))

    def said():
        caplog.clear()
        with contextlib.closing(case.load(path)) as model:
            answers.append(case.ask(model, 0))
        assert answers[-1] == answers[0]
        return lines(caplog)

    def files(folder, suffix):
        return sorted(folder.glob(f"{suffix}s/*.{suffix}"))

    answers = []
    (line,) = said()
    assert re.search(r"from the IR, since \d+ were missing, or made for another GPU", line)
    for suffix in ("engine", "cubin"):
        shutil.move(cache_folder() / f"{suffix}s", path)
        flip_a_bit(files(path, suffix)[0])
        # Whole, but not for this driver or TensorRT.
        Artifacts([path]).store(files(path, suffix)[1].name.partition(".")[0], suffix, b"foreign " * 512)
    (line,) = said()
    assert "since 4 were damaged or would not load. " in line
    for file in [*files(cache_folder(), "cubin"), *files(cache_folder(), "runtime")[:1]]:
        file.write_bytes(b"")
    (line,) = said()
    assert "were damaged or would not load. " in line
    assert said() == []


@pytest.mark.parametrize("case", cases("text")[:1], indirect=True)  # standard TensorRT would write nothing
def test_a_whole_bundle_runs_though_the_cache_cannot_be_written(case, tmp_path, monkeypatch, caplog):
    model, path = case.load(), shutil.copytree(case.path, tmp_path / "bundle")
    expected = case.ask(model, 0)
    model.start().machine.device.artifacts.copy_used(path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path / "file" / "cache"))
    caplog.clear()
    assert case.ask(case.load(path), 0) == expected
    (line,) = lines(caplog)
    assert "set EDGELLM_CACHE" in line


@TEXT
def test_two_processes_share_a_bundle_and_an_empty_cache(case, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    emulate = "import pytest, emulator.driver as e; e.Driver().install(pytest.MonkeyPatch()); "
    script = "import sys, edgellm; print(edgellm.load(sys.argv[1]).generate([1, 2], 2, temperature=0).tokens)"
    command = [sys.executable, "-c", script if case.real else emulate + script, case.path]
    with ThreadPoolExecutor(2) as pool:
        printed = list(pool.map(subprocess.check_output, [command] * 2))
    caplog.clear()
    assert list(map(json.loads, printed)) == [case.load().generate([1, 2], 2, temperature=0).tokens] * 2
    assert lines(caplog) == []
