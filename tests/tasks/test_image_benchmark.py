"""benchmarks/test_images.py, on the CPU, with its shape made narrow and shallow. Nothing is timed."""

import functools
import json
import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import edgellm

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
TEXT = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
TOWER = {"depth": 2, "fullatt_block_indexes": [1], "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}


@pytest.mark.skipif(not os.environ.get("EDGELLM_TEST_SLOW"), reason="set EDGELLM_TEST_SLOW=1")
def test_both_sides_reach_a_first_token(tmp_path, monkeypatch, no_builds):
    monkeypatch.syspath_prepend(BENCHMARKS)
    cases, results = SimpleNamespace(**runpy.run_path(BENCHMARKS / "test_images.py")), []
    config = json.loads((BENCHMARKS / "shapes" / cases.SHAPE / "config.json").read_text())
    config["vision_config"] |= TOWER | {"out_hidden_size": TEXT["hidden_size"]}
    (folder := tmp_path / "shapes" / cases.SHAPE).mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config | TEXT | {"num_hidden_layers": 1}))
    monkeypatch.setattr(cases.peers, "SHAPES", folder.parent)
    monkeypatch.setattr(cases.peers, "DEVICE", "cpu")
    once = SimpleNamespace(pedantic=lambda work, **_: results.append(work()) or results[-1], extra_info={})
    compiled = functools.partial(edgellm.compile, target="sm110", device="cpu", random_weights=True)
    cases.test_image_to_first_token(once, compiled, tmp_path)
    for how in ("eager", "compiled"):
        torch.manual_seed(0)
        cases.test_image_to_first_token_in_transformers(once, how)
    assert len(results[0].tokens) == 1
    assert all(0 <= token < config["vocab_size"] for token in results[1:])
