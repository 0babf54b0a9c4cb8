"""benchmarks/serving.py, on a tiny model and the CPU reference."""

import json
import os
import subprocess
import sys

import pytest
import tiny

from tests.server.servers import ROOT

slow = pytest.mark.skipif(not os.environ.get("EDGELLM_TEST_SLOW"), reason="set EDGELLM_TEST_SLOW=1")
pytestmark = [pytest.mark.long, pytest.mark.xdist_group("server"), slow]


def benchmark_script(*arguments):
    command = [sys.executable, "benchmarks/serving.py", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    print(printed := subprocess.check_output(command, cwd=ROOT, env=environment, text=True))
    return printed


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    shape, folder = tmp_path_factory.mktemp("shape"), tmp_path_factory.mktemp("served")
    sizes = {"vocab_size": 1024, "num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128}
    tiny.config("qwen3", **sizes, dtype="float16").save_pretrained(shape)
    benchmark_script("export", folder, "--shape", shape, "--target", "sm120", "--max-batch", 8)
    return folder


def test_speed_reports_each_case(exported):
    report = json.loads(benchmark_script("speed", exported, "--device", "cpu", "--tokens", 16, "--repeats", 1))
    assert all(
        report[case][rate] > 0 for case in ("clients_1", "clients_8") for rate in ("served", "served_with_schema")
    )


def test_mixed_and_dropped_requests_leave_no_error_no_held_slot_and_no_growth(exported):
    report = json.loads(benchmark_script("soak", exported, "--device", "cpu", "--clients", 12, "--tokens", 12))
    assert report["outcomes"] == {"answered": 1600, "dropped": 400}
    assert [report[name] for name in ("server_errors", "held_slots", "waiting", "health")] == [0, 0, 0, 200]
    assert report["resident_mib"][-1] < 1.05 * report["resident_mib"][0]
