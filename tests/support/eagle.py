"""Writes a tiny EAGLE-3 head in either layout, and runs it in plain PyTorch, with none of transformers' layers.

recorded_eagle.npz has the makers' logits for each of CASES, which record_eagle.py records.
"""

import json
import math
from pathlib import Path

import formats
import tiny
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

HEADS, KV_HEADS, HEAD_SIZE, INNER, THETA, EPS = 4, 2, 16, 96, 500.0, 1e-5
TAPS, RECORDING = "eagle_aux_hidden_state_layer_ids", Path(__file__).with_name("recorded_eagle.npz")
TEXT, DRAFTS = [7, 31, 4, 18, 39, 0, 22, 4, 13], [26, 9, 35, 17]
EVERY = {"kind": "qwen3", "layers": 2, "drafted": 24, "embeddings": True, TAPS: [0, 3, 4, 10]}
# The layout, the arguments of the head, and what else its config says.
CASES = {
    "original": ("original", {"drafted": 24}, {}),
    "original-embeddings": ("original", {"embeddings": True}, {}),
    "original-fc_norm": ("original", {"drafted": 24, "fc_norm": True}, {"fc_norm": True}),
    "speculators": ("speculators", {}, {}),
    **{
        f"speculators-{name}": ("speculators", {"drafted": 24, name: True}, {})
        for name in ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "embeddings")
    },
    "speculators-qwen3": ("speculators", {"drafted": 24, "kind": "qwen3"}, {}),
    "speculators-taps": ("speculators", {"drafted": 24, TAPS: [1, 3, 8]}, {}),
    "speculators-together": (
        "speculators",
        EVERY | dict.fromkeys(("norm_before_residual", "fc_norm", "norm_output"), True),
        {},
    ),
    "original-taps": ("original", {"drafted": 24, TAPS: [2, 4, 9]}, {"eagle_config": {TAPS: [1, 3, 8]}}),
}


class Head:
    """The original layout has one layer, and no settings. `settings` are those of the `speculators` layout."""

    def __init__(self, target, drafted=None, layers=1, kind="llama", embeddings=False, **settings):
        torch.manual_seed(2)
        text = target.config.get_text_config()
        self.target, self.settings, self.layers, self.kind = target, settings, layers, kind
        width, self.vocabulary, count = text.hidden_size, text.vocab_size, text.num_hidden_layers
        self.width, self.taps = width, settings.get(TAPS, [2, count // 2, count - 3])
        self.tokens = torch.randperm(self.vocabulary)[:drafted].sort().values
        shapes = {"fc": (width, len(self.taps) * width), "norm": (width,), "lm_head": (len(self.tokens), width)}
        shapes |= {"embed_tokens": (self.vocabulary, width)} if embeddings else {}
        shapes |= {"input_norm": (len(self.taps) * width,)} if settings.get("norm_before_fc") else {}
        shapes |= {f"fc_norm.{n}": (width,) for n in range(len(self.taps)) if settings.get("fc_norm")}
        for layer in range(layers):
            inner = width if layer else 2 * width
            own = {f"self_attn.{part}_proj": (KV_HEADS * HEAD_SIZE, inner) for part in "kv"}
            own |= {"self_attn.q_proj": (HEADS * HEAD_SIZE, inner), "self_attn.o_proj": (width, HEADS * HEAD_SIZE)}
            own |= {f"self_attn.{part}_norm": (HEAD_SIZE,) for part in "qk" if kind == "qwen3"}
            own |= {"mlp.gate_proj": (INNER, width), "mlp.up_proj": (INNER, width), "mlp.down_proj": (width, INNER)}
            norms = ["input_layernorm", "post_attention_layernorm", *["hidden_norm"] * (layer == 0)]
            shapes |= {f"layers.{layer}.{name}": s for name, s in (own | dict.fromkeys(norms, (width,))).items()}
        self.weights = {
            name: torch.randn(shape) * shape[-1] ** -0.5 if len(shape) > 1 else 1 + 0.3 * torch.randn(shape)
            for name, shape in shapes.items()
        }

    def save(self, folder, layout, **changes):
        layer = {"model_type": self.kind, "hidden_size": self.width, "intermediate_size": INNER, "head_dim": HEAD_SIZE}
        layer |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "num_hidden_layers": self.layers}
        layer |= {"vocab_size": self.vocabulary, "rope_theta": THETA, "rms_norm_eps": EPS}
        tensors = {f"{name}.weight": weight for name, weight in self.weights.items()}
        tensors["d2t"] = self.tokens - torch.arange(len(self.tokens))
        tensors["t2d"] = torch.isin(torch.arange(self.vocabulary), self.tokens)
        folder.mkdir(exist_ok=True)
        if layout == "original":
            config = layer | {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 32}
            tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
            torch.save(tensors, folder / "pytorch_model.bin")
        else:
            config = {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3", **self.settings}
            config["transformer_layer_config"] = layer
            save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": len(self.tokens)} | changes))
        return folder

    @torch.no_grad()
    def logits(self, text, drafts):
        """Those that each of `drafts` should have been picked from, over the target model's vocabulary."""
        inputs = self.target(torch.tensor([text[:-1]]), use_cache=False, output_hidden_states=True).hidden_states
        tapped = [inputs[layer][0] for layer in self.taps]
        if self.settings.get("fc_norm"):
            tapped = [self._norm(f"fc_norm.{n}", each) for n, each in enumerate(tapped)]
        joined = torch.cat(tapped, -1)
        states = F.linear(self._norm("input_norm", joined), self.weights["fc"])
        table, rows = self.weights.get("embed_tokens", self.target.get_input_embeddings().weight), []
        for n in range(len(drafts)):
            last = self._layers(table[[*text[1:], *drafts[:n]]], states)[-1:]
            normed = self._norm("norm", last)
            states = torch.cat([states, normed if self.settings.get("norm_output") else last])
            rows.append(torch.full([self.vocabulary], -torch.inf))
            rows[-1][self.tokens] = F.linear(normed[0], self.weights["lm_head"])
        return torch.stack(rows).numpy()

    def _norm(self, name, x):
        """Nothing, if the head has no such norm."""
        return F.rms_norm(x, x.shape[-1:], self.weights[name], EPS) if name in self.weights else x

    def _layers(self, embedded, state):
        for layer in range(self.layers):
            at = f"layers.{layer}."
            x = self._norm(at + "input_layernorm", state if layer else embedded)
            if layer == 0:
                normed = self._norm(at + "hidden_norm", state)
                x, state = torch.cat([x, normed], -1), normed if self.settings.get("norm_before_residual") else state
            state = state + self._attention(at + "self_attn.", x)
            x = self._norm(at + "post_attention_layernorm", state)
            gate, up = (F.linear(x, self.weights[f"{at}mlp.{part}_proj"]) for part in ("gate", "up"))
            state = state + F.linear(F.silu(gate) * up, self.weights[at + "mlp.down_proj"])
        return state

    def _attention(self, at, x):
        def heads(part):
            split = F.linear(x, self.weights[f"{at}{part}_proj"]).unflatten(-1, (-1, HEAD_SIZE)).transpose(0, 1)
            return self._norm(f"{at}{part}_norm", split)

        def rotated(x):
            turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
            return torch.cat([turned.real, turned.imag], -1)

        angles = torch.arange(len(x))[:, None] * THETA ** (-torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        q, k, v = rotated(heads("q")), rotated(heads("k")), heads("v")
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return F.linear(mixed.transpose(0, 1).flatten(1), self.weights[at + "o_proj"])


@torch.no_grad()
def seeded_head(case):
    """Its weights and its target's are the same everywhere. Those that torch draws depend on its release."""
    head = Head(tiny.model("qwen3", vocab_size=40, num_hidden_layers=11), **CASES[case][1])
    for name, weight in [*head.target.named_parameters(), *head.weights.items()]:
        even = formats.seeded(name).uniform(-1, 1, weight.shape)
        weight.copy_(torch.from_numpy(even * math.sqrt(3 / weight.shape[-1]) if weight.ndim > 1 else 1 + even / 2))
    head.tokens = torch.tensor(sorted(formats.seeded("tokens").permutation(head.vocabulary)[: len(head.tokens)]))
    return head
