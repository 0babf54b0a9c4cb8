"""Has llm-compressor and ModelOpt quantize a real model, and holds edgellm to their own logits.

    python tests/support/real_makers.py PACKAGES LLM_COMPRESSOR [CASE ...]

The two folders are those that makers.txt installs. Each maker runs in a process of its own. edgellm keeps the inputs of
the CPU reference's GEMMs in floats, so the makers' simulation does too.
"""

import argparse
import copy
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import makers
import numpy as np
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = ("llmcompressor:W4A16", "llmcompressor:W8A8", "modelopt:INT4_AWQ_CFG", "modelopt:FP8_DEFAULT_CFG")
LIMIT, GROUP = 1e-4, 64  # the makers' 128 does not divide this model's rows


def by_llmcompressor(scheme, model, texts, folder):
    """GPTQ. The logits are those of the saved checkpoint, as transformers and compressed-tensors load it."""
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    recipe = GPTQModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    for group in recipe.resolved_config.config_groups.values():
        if group.weights.group_size:
            group.weights.group_size = GROUP
    data = torch.utils.data.DataLoader([{"input_ids": torch.tensor(text)} for text in texts])
    oneshot(model=model, dataset=data, recipe=recipe, num_calibration_samples=len(texts), pipeline="basic")
    model.save_pretrained(folder, save_compressed=True)
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for module in loaded.modules():
        if hasattr(module, "quantization_scheme"):
            module.quantization_scheme.input_activations = None
    return tiny.logits(loaded, texts[0])


def by_modelopt(preset, model, texts, folder):
    """The logits are those of its decoder. For INT4 it has none, so there they are those of its simulation.

    That would not do for FP8, where it rounds some ties otherwise than the export does. NVFP4 needs a GPU.
    """
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export.unified_export_hf import export_hf_checkpoint, requantize_resmooth_fused_llm_layers

    recipe = copy.deepcopy(getattr(mtq, preset))
    for rule in recipe["quant_cfg"]:
        if "block_sizes" in rule.get("cfg", ()):
            rule["cfg"]["block_sizes"][-1] = GROUP
    mtq.quantize(model, recipe, lambda model: model(torch.tensor(texts[:2]), use_cache=False))
    simulated = copy.deepcopy(model)
    requantize_resmooth_fused_llm_layers(simulated)
    mtq.disable_quantizer(simulated, "*input_quantizer")
    export_hf_checkpoint(model, export_dir=folder)
    if "INT4" in preset:
        return tiny.logits(simulated, texts[0])
    decoded = makers.load(makers.decode("modelopt", folder, folder / "decoded"))
    return tiny.logits(decoded, texts[0])


@torch.no_grad()
def make(case, folder):
    from pydoc_data.topics import topics

    maker, scheme = case.split(":")
    texts = torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(topics["types"])[:2048]).view(8, -1).tolist()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    floats = tiny.logits(model, texts[0])
    logits = {"llmcompressor": by_llmcompressor, "modelopt": by_modelopt}[maker](scheme, model, texts, folder)
    np.savez(folder / "results.npz", ids=texts[0], logits=logits, floats=floats)


def compare(case, packages):
    import edgellm

    with tempfile.TemporaryDirectory() as folder:
        path = {"PYTHONPATH": os.pathsep.join(map(str, packages))}
        subprocess.run([sys.executable, __file__, "--make", case, folder], env=os.environ | path, check=True)
        theirs = np.load(Path(folder) / "results.npz")
        model = edgellm.compile(folder, "thor", device="cpu", dtype="float32", max_context=256)
        error = tiny.error(model.logits(theirs["ids"].tolist()), theirs["logits"])
    formats, moved = sorted(set(model.manifest.packed.values())), tiny.error(theirs["floats"], theirs["logits"])
    print(f"{case}: {len(model.manifest.packed)} matrices in {formats}, error {error:.1e} (float model: {moved:.1e})")
    return bool(formats) and error < LIMIT


def main():
    if sys.argv[1:2] == ["--make"]:
        return make(sys.argv[2], Path(sys.argv[3]))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("packages", type=Path)
    parser.add_argument("llm_compressor", type=Path)
    parser.add_argument("cases", nargs="*", default=CASES)
    given = parser.parse_args()
    results = [compare(c, [given.llm_compressor] * c.startswith("llm") + [given.packages]) for c in given.cases]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
