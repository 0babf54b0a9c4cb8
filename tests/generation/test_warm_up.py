"""After `load`, no length of prompt has a graph left to capture, and the rehearsal leaves no trace in an answer."""

import contextlib
from unittest import mock

import pytest
import tiny
from emulator.driver import Driver

import edgellm

LENGTHS = (1, 17, 33, 66)


@pytest.mark.parametrize("where", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "options"), [("qwen3.5", {"max_batch": 2}), ("gemma4", {"draft": "ngram"})], ids=["recurrent", "rings"]
)
def test_a_loaded_model_is_ready_for_any_length(no_builds, tmp_path, monkeypatch, where, name, options):
    reference = edgellm.compile(tiny.model(name), "sm120", device="cpu", max_context=192, prefill_chunk=64, **options)
    reference.save(tmp_path / "bundle")
    if where == "emulated":
        monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path / "cache"))
        Driver().install(monkeypatch)
    prompts = [[0] * 16, *(tiny.prompt(length, length) for length in LENGTHS)]  # the first is the rehearsal's own
    with (
        contextlib.closing(edgellm.load(tmp_path / "bundle")) as model,
        mock.patch.object(model.start().machine.device, "capture", side_effect=AssertionError("a new graph")),
    ):
        answers = [model.generate(prompt, 3, temperature=0, speculate=0) for prompt in prompts]
    assert [answer.tokens for answer in answers] == [reference.generate(p, 3, temperature=0).tokens for p in prompts]
    assert answers[0].stats.cached_tokens == 0
