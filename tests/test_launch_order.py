"""Which kernels may start before the one ahead has finished."""

from itertools import pairwise

import pytest
from emulator import driver
from kinds import KINDS, bundle_of

import edgellm
from edgellm.runtime import device

pytestmark = pytest.mark.xdist_group("tiny-text")


def test_only_our_own_kernels_may_overlap_ours(monkeypatch, tmp_path):
    path, order = bundle_of("text"), []
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path))
    driver.Driver().install(monkeypatch)

    def note(owner, name, entry):
        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: (order.append(entry(*given)), call(*given))[1])

    note(device, "launch_function", lambda _, kernel, *rest: (kernel.name, rest[-1]))
    note(driver.Context, "execute_async_v3", lambda *_: ("engine", False))
    note(device.cuda, "cuStreamBeginCapture", lambda *_: ("graph", False))
    model = edgellm.load(path)
    KINDS["text"].ask(model, 0)
    model.close()
    ahead_of_engines = {before for (before, _), (after, _) in pairwise(order) if after == "engine"}
    assert {"fence"} <= ahead_of_engines <= {"fence", "engine", "graph"}
    assert {before for (before, _), (_, early) in pairwise(order) if early}.isdisjoint({"engine", "graph"})
    assert ("product", True) in order
    assert ("fence", True) not in order
