"""Gives a tiny checkpoint an MTP head, and runs that head in PyTorch as its description says."""

import copy

import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM


def make_head(model):
    config = copy.deepcopy(model.config)
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    torch.manual_seed(1)
    head = AutoModelForCausalLM.from_config(config, attn_implementation="eager").model
    del head.embed_tokens
    head.pre_fc_norm_embedding, head.pre_fc_norm_hidden = copy.deepcopy(head.norm), copy.deepcopy(head.norm)
    head.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
    return tiny.roughen(head)


@torch.no_grad()
def pair(name, mixing, **changes):
    """A model and a head that agree more often the smaller `mixing` is, and always at 0.

    At 0 each layer adds nothing, so both just map a token to the next.
    """
    model = tiny.model(name, **changes)
    head, size = make_head(model), model.config.hidden_size
    for path, parameter in [*model.named_parameters(), *head.named_parameters()]:
        if any(part in path for part in ("o_proj", "out_proj", "down_proj", "fc.weight")):
            parameter *= mixing
    head.fc.weight[:, :size] += torch.eye(size) * size**-0.5
    head.pre_fc_norm_embedding.weight *= mixing
    head.norm.weight.copy_(model.model.norm.weight + mixing * head.norm.weight)
    return model, head


@torch.no_grad()
def add_to(folder, head, dtype=torch.bfloat16):
    """Rounds `head` to the type that it is stored in."""
    for parameter in head.parameters():
        parameter.copy_(parameter.to(dtype))
    own = {f"mtp.{name}": tensor.to(dtype) for name, tensor in head.state_dict().items()}
    save_file(load_file(folder / "model.safetensors") | own, folder / "both", {"format": "pt"})
    (folder / "both").replace(folder / "model.safetensors")


@torch.no_grad()
def logits(model, head, text, drafts):
    """Those that each of `drafts`, which follow `text`, should have been picked from."""
    states, rows = model.model(torch.tensor([text[:-1]]), use_cache=False)[0], []
    for n in range(len(drafts)):
        embedded = head.pre_fc_norm_embedding(model.model.embed_tokens(torch.tensor([text[1:] + drafts[:n]])))
        joined = head.fc(torch.cat([embedded, head.pre_fc_norm_hidden(states)], -1))
        last = head(inputs_embeds=joined, use_cache=False)[0][:, -1:]
        states = torch.cat([states, last], 1)
        rows.append(model.lm_head(last)[0, 0])
    return torch.stack(rows).numpy()


def round_lengths(model, head, prompt, answer, count):
    """The tokens that each round should give, for the rounds that `answer` holds whole."""
    lengths, done = [], 1
    while done + count < len(answer):
        right = answer[done : done + count]  # the drafts after a wrong one do not count
        pairs = zip(logits(model, head, prompt + answer[:done], right).argmax(-1), right, strict=True)
        lengths.append(1 + next((n for n, (draft, token) in enumerate(pairs) if draft != token), count))
        done += lengths[-1]
    return lengths
