"""`edgellm doctor --self-test`, with the emulator for a board, and on the GPU."""

import json
from pathlib import Path

import pytest
from emulator.device import TARGET, EmulatedDevice
from emulator.plugins import plugin_layers

from edgellm.base import driver
from edgellm.base.driver import Gpu, find_gpu
from edgellm.errors import DeviceError
from edgellm.kernels.nvrtc import SOURCES
from edgellm.lowering.library import find_tensorrt
from edgellm.tools import selftest
from tests.plugins.test_plugins import emulated_launches  # noqa: F401 (a fixture)

pytestmark = pytest.mark.xdist_group("self-test")  # so that each kernel is compiled for the host once


@pytest.fixture
def board(monkeypatch):
    """`launched` has the kernels that ran. Those in `dead` do nothing, and those in `faulty` raise."""

    class Board(EmulatedDevice):
        launched, dead, faulty = set(), set(), set()

        def launch(self, kernel, *arguments):
            self.launched.add(kernel.name)
            if kernel.name in self.faulty:
                raise DeviceError("cuLaunchKernelEx failed with CUDA_ERROR_ILLEGAL_ADDRESS.")
            if kernel.name not in self.dead:
                super().launch(kernel, *arguments)

    monkeypatch.setattr("edgellm.base.driver.find_gpu", lambda: Gpu("Emulator", 120, 4, 2**33, "13.0"))
    monkeypatch.setattr(selftest, "Device", lambda *_: Board())
    return Board


def statuses(printed):
    return {check["name"]: check["status"] for check in json.loads(printed.out)["self_test"]["checks"]}


def assert_all_passed(printed):
    plugins = find_tensorrt(gpu_present=True).has("add_plugin_v3")
    expected = dict.fromkeys(selftest.CHECKS, "ok") | ({} if plugins else {"link plugin": "unavailable"})
    lacking = {"fp8", "nvfp4"} - {*driver.find_gpu().target.low_bit_formats}
    expected |= {f"engine, {format}": "unavailable" for format in lacking}
    assert statuses(printed) == expected, printed.err


def test_it_passes_and_launches_every_kernel_file(board, cli):
    assert_all_passed(cli("doctor", "--self-test", "--json"))
    assert board.launched == {path.stem for path in SOURCES.glob("*.cu")}


@pytest.mark.gpu
def test_it_passes_on_the_gpu(cli):
    assert_all_passed(cli("doctor", "--self-test", "--json"))


def test_every_check_notices_kernels_and_engines_that_do_nothing(board, cli):
    board.dead.update(path.stem for path in SOURCES.glob("*.cu"))
    board.enqueue = lambda *_: None
    assert "ok" not in statuses(cli("doctor", "--self-test", "--json", status=1)).values()


def test_the_report_names_a_fault_and_goes_on(board, cli, monkeypatch):
    monkeypatch.setattr(selftest, "CHECKS", {name: selftest.CHECKS[name] for name in ("accept", "read")})
    board.faulty.add("accept")
    lines = [" ".join(line.split()) for line in cli("doctor", "--self-test", status=1).out.splitlines()]
    assert "gpu ok Emulator, sm120, 8.00 GiB, driver for CUDA 13.0" in lines
    assert lines[-4].startswith("accept failed")
    assert lines[-4].endswith("CUDA_ERROR_ILLEGAL_ADDRESS.")
    assert lines[-1] == "Self-test: 1 failed, 1 ok."


def test_a_bug_report_has_the_power_mode_and_timings_and_no_users_name(board, cli, monkeypatch, tmp_path):
    def faulty(_):
        assert json.loads(Path("edgellm-report.json").read_text())["self_test"]["checks"][0]["status"] == "ok"
        raise DeviceError(f"Cannot write {Path.home()}/.cache.")

    monkeypatch.chdir(tmp_path)
    (tmp_path / "release").write_text("# R36 (release), REVISION: 4.3, GCID: 1")
    (tmp_path / "nvpmodel").write_text("#!/bin/sh\necho NV Power Mode: 15W; echo 0")
    (tmp_path / "nvpmodel").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("HOME", str(tmp_path / "someone"))
    monkeypatch.setattr("edgellm.tools.environment.JETSON", tmp_path / "release")
    monkeypatch.setattr(selftest, "CHECKS", {"read": selftest.CHECKS["read"], "faulty": faulty})
    for name, small in {"READ_BYTES": 2**16, "ROWS": 70, "OUTPUTS": 32, "INNER": 384}.items():
        monkeypatch.setattr(f"edgellm.tools.selftest.speed.{name}", small)
    cli("doctor", "--report", status=1)
    report = json.loads(Path("edgellm-report.json").read_text())
    assert report["power mode"]["detail"] == "NV Power Mode: 15W 0"
    assert report["system"]["detail"].endswith("Jetson Linux R36 (release), REVISION: 4.3")
    assert report["self_test"]["checks"][1]["detail"] == "Cannot write ~/.cache."
    assert (report["self_test"]["passed"], report["benchmark"]["passed"]) == (False, True)
    assert [each["detail"].split()[1] for each in report["benchmark"]["checks"]] == ["GB/s", "TFLOP/s"]


@pytest.mark.usefixtures("emulated_launches")
def test_the_plugin_check_runs_where_tensorrt_has_plugins(monkeypatch):
    monkeypatch.setattr("edgellm.lowering.library.TensorRT.has", lambda *_: True)
    with plugin_layers():
        assert selftest.CHECKS["link plugin"](EmulatedDevice(TARGET)).startswith("error")


def test_it_needs_a_gpu(cli):
    if find_gpu():
        pytest.skip("there is a GPU")
    assert "run it on the board" in cli("doctor", "--self-test", status=2).err
