import os

import pytest
import torch
from emulator.device import EmulatedDevice

from edgellm.artifacts import Artifacts, cache_folder
from edgellm.runtime.device import Device
from edgellm.runtime.driver import find_gpu

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not find_gpu():
        pytest.skip("no GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGELLM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def gpu():
    made = Device(find_gpu(), Artifacts([cache_folder()]))
    with made.current():
        yield made
    made.close()


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """The same case runs on both, which keeps the emulator honest."""
    return request.getfixturevalue("gpu") if request.param == "gpu" else EmulatedDevice()
