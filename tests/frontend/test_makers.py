"""Holds formats.py to a recording of the code of each format's makers. To record again, see makers.txt."""

from functools import cache

import formats
import maker_cases as cases
import pytest
import tiny
import torch
from safetensors.torch import save_file

from edgellm.frontend.quantized.original import dequantized_model

RECORDED, SIMULATED = cases.read_recording()
WRITTEN = [case for case in cases.CASES if cases.writes(*case)]
pytestmark = pytest.mark.xdist_group("makers")  # so that each checkpoint is written once
original = cache(cases.model)


@cache
def original_logits(kind):
    return tiny.logits(original(kind), cases.IDS)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives the folder of a case's checkpoint by formats.py, and the digest and logits of the model that it means."""

    @cache
    def write(name, kind):
        folder = tmp_path_factory.mktemp(f"{name}-{kind}")
        meant = cases.write_ours(name, kind, original(kind), folder)
        return folder, cases.weights_digest(meant), tiny.logits(meant, cases.IDS)

    return write


def differences(ours, theirs, path=""):
    """Settings of ours that the makers do not write alike. They may add others, and leave out empty ones."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        # These name layers or releases, in one of several ways.
        free = {"ignore", "exclude_modules", "targets", "dynamic" if "bits" in ours else "", "meta", "version"}
        return [d for k, v in ours.items() if k not in free for d in differences(v, theirs.get(k), f"{path}/{k}")]
    return [] if ours == theirs or (not ours and theirs is None) else [(path, ours, theirs)]


@pytest.mark.parametrize(("name", "kind"), cases.CASES)
def test_the_makers_decode_the_weights_that_we_mean(written, name, kind):
    (folder, weights, logits), recorded = written(name, kind), RECORDED[name, kind]
    assert cases.checkpoint_digest(folder) == recorded["given"], "the makers decoded another checkpoint: record again"
    assert weights == recorded["decoded"]
    assert tiny.error(logits, original_logits(kind)) > 1e-3


@pytest.mark.parametrize(("name", "kind"), WRITTEN)
def test_the_makers_write_the_same_names_types_and_shapes(written, name, kind):
    assert cases.layout(written(name, kind)[0]) == RECORDED[name, kind]["layout"]


@pytest.mark.parametrize(("name", "kind"), WRITTEN)
def test_the_makers_write_the_same_settings(written, name, kind):
    ours, theirs = cases.settings(written(name, kind)[0]), RECORDED[name, kind]["settings"]
    config = ours["config.json"] | {"quantization_config": None} | theirs["config.json"]
    assert not differences(ours, theirs | {"config.json": config})


@pytest.mark.parametrize("name", cases.STATIC_INPUTS)
def test_input_scales_mean_the_same(written, name):
    """Both calibrate on the same tokens, and formats.py allows for inputs half as large again."""
    ours, theirs = cases.input_scales(written(name, "qwen3")[0]), RECORDED[name, "qwen3"]["input_scales"]
    assert len(ours) == 14
    assert ours == pytest.approx({k: x / 1.5 if "global" in k else x * 1.5 for k, x in theirs.items()}, rel=1e-5, abs=0)


@pytest.mark.parametrize("kind", cases.SIMULATED)
def test_modelopt_simulates_the_awq_model_that_we_decode(tmp_path, kind):
    """ModelOpt has no decoder for INT4, so its own checkpoint is read by the one in makers.py, and by edgellm."""
    arrays, made = dict(SIMULATED[kind]), cases.model(kind, cases.SIMULATED[kind])
    simulated, decoded, settings = (arrays.pop(key) for key in ("simulated", "decoded", "settings"))
    assert tiny.error(decoded, simulated) < 1e-4
    assert tiny.error(tiny.logits(made, cases.IDS), simulated) > 1e-3

    made.config.save_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_bytes(settings.tobytes())
    tensors = formats.stored(made) | {key: torch.from_numpy(array) for key, array in arrays.items()}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert tiny.error(tiny.logits(dequantized_model(str(tmp_path), "float32", False), cases.IDS), simulated) < 1e-4
