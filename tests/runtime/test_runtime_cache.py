"""When TensorRT-RTX's finished kernels are written, and when they are not."""

from unittest import mock

import pytest

from edgellm.base.artifacts import Artifacts
from edgellm.runtime.gpu import runtime_cache

KERNELS = b"finished\nkernels"


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Runs an engine at some sizes, and gives TensorRT's cache."""
    config = mock.Mock()

    def run(*sizes, folder=tmp_path, new_process=True, readable=True):
        if new_process:
            monkeypatch.setattr(runtime_cache, "_LOADED", {})
        theirs = config.create_runtime_cache.return_value
        theirs.reset_mock()
        theirs.serialize.return_value, theirs.deserialize.return_value = KERNELS, readable
        cache = runtime_cache.RuntimeCache("engine", Artifacts([folder]))
        cache.attach(config)
        for each in sizes:
            cache.save(each)
        return theirs

    return run


def test_a_cached_load_writes_only_for_new_sizes(load):
    assert load((), (16,), (16,)).serialize.call_count == 2
    again = load((16,), ())
    again.deserialize.assert_called_once_with(KERNELS)
    assert not again.serialize.called
    assert load((16,), (32,)).serialize.call_count == 1
    assert not load((), (16,), (32,)).serialize.called


def test_kernels_that_tensorrt_rejects_are_replaced(load):
    load((16,), (32,))
    rejected = load((16,), readable=False)
    assert rejected.reset.call_count == rejected.serialize.call_count == 1
    assert load((16,), (32,)).serialize.call_count == 1


def test_another_cache_folder_gets_the_kernels_that_the_process_holds(load, tmp_path):
    load((16,), (32,))
    assert load((16,), (32,), folder=tmp_path / "other", new_process=False).serialize.call_count == 1
    assert not load((16,), (32,), folder=tmp_path / "other").serialize.called
