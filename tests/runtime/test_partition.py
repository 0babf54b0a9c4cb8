"""`max_sms`."""

from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver as cuda
from emulator.driver import GPU, Driver
from kinds import KINDS, bundle_of

import edgellm
from edgellm import EdgeLLMError
from edgellm.base.driver import call
from edgellm.runtime.gpu.partition import partition

from .test_faults import marks

SM = cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM


class SplittingDriver(Driver):
    """It splits in steps of two, and a context is the count of its SMs, or 0 for all."""

    def __init__(self):
        super().__init__()
        self.pushed = set()

    def cuCtxPushCurrent(self, context):
        self.pushed.add(context)
        super().cuCtxPushCurrent(context)

    def _call(self, name, *arguments):
        answers = {
            "cuDeviceGetDevResource": lambda *_: [None],
            "cuDevSmResourceSplitByCount": lambda *a: [[SimpleNamespace(sm=SimpleNamespace(smCount=a[3] + a[3] % 2))]],
            "cuDevResourceGenerateDesc": lambda parts, _: [parts[0].sm.smCount],
            **dict.fromkeys(("cuGreenCtxCreate", "cuCtxFromGreenCtx"), lambda count, *_: [count]),
        }
        if name in answers:
            return cuda.CUresult.CUDA_SUCCESS, *answers[name](*arguments)
        return super()._call(name, *arguments)

    cuDeviceGetDevResource = cuDevSmResourceSplitByCount = cuDevResourceGenerateDesc = None
    cuGreenCtxCreate = cuCtxFromGreenCtx = None


@pytest.mark.xdist_group("tiny-text")
def test_a_limit_is_rounded_down_and_sizes_the_grids(monkeypatch, tmp_path):
    path, ask = bundle_of("text"), KINDS["text"].ask
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path))
    monkeypatch.setattr("edgellm.api.model.partition", partition.__wrapped__)
    (fake := SplittingDriver()).install(monkeypatch)
    with closing(edgellm.load(path, max_sms=3)) as model:
        assert ask(model, 0) == ask(edgellm.load(path, "cpu"), 0)
        assert (model.start().machine.plan.target.multiprocessors, fake.pushed) == (2, {2})
    with pytest.raises(EdgeLLMError, match="max_sms is 1, but Emulated GPU has no part smaller than 2 SMs"):
        edgellm.load(path, max_sms=1)
    assert partition.__wrapped__(GPU, GPU.multiprocessors) == (GPU, None)


def test_refusals():
    module, x = torch.nn.Linear(4, 4), torch.ones(4)
    for cause, options in {
        "must be a whole number": {"max_sms": 0},
        'limits a GPU, and does not go with device="cpu"': {"max_sms": 8, "device": "cpu"},
        "does not go with a plain module": {"max_sms": 8, "example_inputs": x},
    }.items():
        with pytest.raises(EdgeLLMError, match=f"max_sms {cause}"):
            edgellm.compile(module, "sm120", **options)


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name, gpu=True)) for name in KINDS])
def test_on_part_of_the_gpu_a_model_answers_as_on_all_of_it(name):
    path, ask = bundle_of(name), KINDS[name].ask
    with closing(edgellm.load(path)) as whole, closing(edgellm.load(path, max_sms=20)) as part:
        assert [ask(part, n) for n in (0, 1)] == [ask(whole, n) for n in (0, 1)]
        with (device := part.start().machine.device).current():
            granted = call("cuCtxGetDevResource", call("cuCtxGetCurrent"), SM).sm.smCount
        assert 16 <= granted == device.target.multiprocessors <= 20
