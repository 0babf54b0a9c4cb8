"""Records what the makers' EAGLE-3 classes give for the heads of eagle.py, which they load from its files.

    pip install --no-deps --target PACKAGES speculators==0.9.0 hs-connectors==0.9.0 specforge==0.2.0 yunchang triton
    pip install --no-deps --target PACKAGES loguru psutil pydantic-settings python-dotenv datasets==5.1.0 pyarrow
    pip install --no-deps --target PACKAGES pandas python-dateutil six dill multiprocess xxhash
    PYTHONPATH=PACKAGES python tests/support/record_eagle.py

Both packages only train. Their forward pass unrolls a chain from each position of a text, and takes the text's next
tokens for its drafts. So the drafts are put after the text, and the chain that starts at its end is kept.
"""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from eagle import CASES, DRAFTS, RECORDING, TEXT, seeded_head
from specforge.algorithms.eagle3.model import OnlineEagle3Model
from specforge.algorithms.model_providers import resolve_eagle_capture_layers
from specforge.modeling.auto import AutoDraftModel, AutoDraftModelConfig
from specforge.training.model_loading import warm_start_draft_model
from speculators import SpeculatorModel, SpeculatorModelConfig, SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3.data import shift_batch
from speculators.proposals.greedy import GreedyTokenProposalConfig

IDS = torch.tensor(TEXT + DRAFTS[:-1])


def states_of(target, taps):
    """The inputs of those layers, joined."""
    inputs = target(IDS[None], use_cache=False, output_hidden_states=True).hidden_states
    return torch.cat([inputs[layer][0] for layer in taps], -1)


def chain(model, vocabulary, run):
    """The logits of each draft while `run` runs, put where the model's own d2t says."""
    steps = []
    with model.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits[0, len(TEXT) - 2])):
        run()
    tokens = torch.arange(model.draft_vocab_size) + (0 if model.d2t is None else model.d2t)
    return torch.full([len(DRAFTS), vocabulary], -torch.inf).index_copy(1, tokens, torch.stack(steps)).numpy()


def run_specforge(head, changes, folder, target_folder):
    head.save(folder, "original", architectures=["LlamaForCausalLMEagle3"], **changes)
    config = AutoDraftModelConfig.from_file(folder / "config.json")
    # As its trainer loads a head, which refuses stray or missing tensors. from_pretrained leaves the RoPE tables unset.
    model = AutoDraftModel.from_config(config).eval()
    loaded = warm_start_draft_model(
        model, str(folder), draft_config=config, strategy="eagle3", allow_missing_embedding=True
    )
    if not loaded.loaded_embedding:
        model.load_embedding(str(target_folder))
    no_override = SimpleNamespace(model=SimpleNamespace(aux_hidden_state_layer_ids=None))
    # It numbers the layers whose outputs it reads. SGLang, which captures them for it and is not run here, adds the 1.
    taps = [layer + 1 for layer in resolve_eagle_capture_layers(no_override, model.config, head.target.config)]
    trainer, ones = OnlineEagle3Model(model, len(DRAFTS)), torch.ones(1, len(IDS) - 1)
    teacher, states = torch.zeros(*ones.shape, head.vocabulary), states_of(head.target, taps)[None, :-1]
    with mock.patch.object(trainer, "_acc_and_loss", return_value=[None] * 7):  # its loss needs a GPU
        return taps, chain(
            model, head.vocabulary, lambda: trainer(IDS[None, 1:], ones, teacher, ones[..., None], states)
        )


def run_speculators(head, changes, folder, target_folder):
    use = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=VerifierConfig.from_pretrained(str(target_folder)),
    )
    head.save(folder, "speculators", speculators_config=use.model_dump(), **changes)
    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"  # its default needs a compiler
    model = SpeculatorModel.from_pretrained(folder, config=config)
    places = {name.removesuffix(".weight") for name, _ in model.named_parameters() if not name.startswith("verifier_")}
    assert places == {*head.weights, "embed_tokens"}, places
    if "embed_tokens" not in head.weights:  # it borrows the target's if its own has a NaN, but loading leaves it unset
        model.embed_tokens.weight.fill_(torch.nan)
        model.load_verifier_weights()
    states, positions = states_of(head.target, model.target_layer_ids), torch.arange(len(IDS))
    unused = dict.fromkeys(("verifier_last_hidden_states", "loss_mask", "lengths"), positions)
    batch = shift_batch({"input_ids": IDS, "hidden_states": states, "position_ids": positions, **unused})
    given = {name: each[None] for name, each in batch.items() if name not in unused}
    given |= {"document_ids": torch.zeros_like(given["input_ids"]), "ttt_steps": len(DRAFTS)}
    return model.target_layer_ids, chain(model, head.vocabulary, lambda: model(**given))


@torch.no_grad()
def results(name, folder):
    head, (layout, _, changes) = seeded_head(name), CASES[name]
    head.target.save_pretrained(folder / "target")
    run = run_specforge if layout == "original" else run_speculators
    return run(head, changes, folder / "head", folder / "target")


if __name__ == "__main__":
    torch.compiler.set_stance("force_eager")
    taps, logits = {}, {}
    for name in CASES:
        with tempfile.TemporaryDirectory() as folder:
            taps[name], logits[name] = results(name, Path(folder))
    np.savez_compressed(RECORDING, taps=json.dumps(taps).encode(), **logits)
