"""Which kernels may start before the one ahead has finished."""

import ctypes
from itertools import pairwise

import numpy as np
import pytest
from emulator import driver
from kinds import KINDS, bundle_of

import edgellm
from edgellm.runtime import device, overlap

EARLY = 0x010001  # an edge's data: from the programmatic port, and of the programmatic type


@pytest.mark.xdist_group("tiny-text")
def test_outside_a_graph_a_fence_stands_before_each_engine(monkeypatch, tmp_path):
    path, order = bundle_of("text"), []
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path))
    (fake := driver.Driver()).install(monkeypatch)

    def note(owner, name, entry):
        call = getattr(owner, name)

        def noting(*given):
            if fake.device.captured is None:
                order.append(entry(*given))
            return call(*given)

        monkeypatch.setattr(owner, name, noting)

    note(device, "launch_function", lambda _, kernel, *rest: (kernel.name, rest[-1]))
    note(driver.Context, "execute_async_v3", lambda *_: ("engine", False))
    model = edgellm.load(path)
    KINDS["text"].ask(model, 0)
    model.close()
    assert {before for before, (after, _) in pairwise(order) if after == "engine"} == {("fence", False)}
    assert "engine" not in {before for (before, _), (_, early) in pairwise(order) if early}
    assert ("product", True) in order


class Edges:
    """The driver's calls on one graph, whose node n runs the function 100 + n."""

    def __init__(self, edges):
        self.edges = edges

    def __getattr__(self, name):
        def words(pointer, count):
            return pointer and np.ctypeslib.as_array(
                ctypes.cast(pointer.data, ctypes.POINTER(ctypes.c_uint64)), (count,)
            )

        def call(handle, *given):
            if "Params" in name:
                words(given[0], 1)[0] = 100 + handle.value
            elif "GetEdges" in name:
                words(given[3], 1)[0] = count = len(self.edges)
                for pointer, column in zip(given[:3] if given[0] else (), np.array(self.edges).T, strict=False):
                    words(pointer, count)[:] = column
            else:
                count = given[3].value
                for edge in zip(*(words(p, count).tolist() if p else [0] * count for p in given[:3]), strict=True):
                    (self.edges.remove if "Remove" in name else self.edges.append)(edge)
            return 0

        return call


def test_in_a_graph_only_our_kernels_keep_their_early_start(monkeypatch):
    graph = Edges([(1, 2, EARLY), (2, 3, 0), (3, 4, EARLY), (4, 5, EARLY)])
    monkeypatch.setattr(overlap, "_driver", lambda: graph)
    overlap.keep_overlap(7, {103, 104})
    assert sorted(graph.edges) == [(1, 2, 0), (2, 3, 0), (3, 4, EARLY), (4, 5, 0)]
