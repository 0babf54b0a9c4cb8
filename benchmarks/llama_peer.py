"""llama.cpp as a peer: its own benchmark programs, on a GGUF of random weights with a shape's sizes.

It needs the `gguf` package. Its times leave out sampling, and ours include it.
"""

import json
import math
import subprocess
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

ARCHITECTURES = {"llama": "llama", "qwen3": "qwen3", "qwen3_moe": "qwen3moe"}  # by transformers' names
CONTEXT, NEW_TOKENS, CHUNK = 512, 128, 2048


def tensor_shapes(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {"attn_norm": (hidden,), "ffn_norm": (hidden,), "attn_output": (hidden, queries)}
    layer |= {"attn_q": (queries, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    if config["model_type"] != "llama":
        layer |= {"attn_q_norm": (head,), "attn_k_norm": (head,)}
    if experts := config.get("num_experts"):
        up = experts, config["moe_intermediate_size"], hidden
        layer |= {"ffn_gate_inp": (experts, hidden), "ffn_gate_exps": up, "ffn_up_exps": up}
        layer["ffn_down_exps"] = experts, hidden, up[1]
    else:
        up = config["intermediate_size"], hidden
        layer |= {"ffn_gate": up, "ffn_up": up, "ffn_down": up[::-1]}
    for name in ["token_embd"] if config.get("tie_word_embeddings") else ["token_embd", "output"]:
        yield name, (config["vocab_size"], hidden)
    yield "output_norm", (hidden,)
    for n in range(config["num_hidden_layers"]):
        yield from ((f"blk.{n}.{name}", shape) for name, shape in layer.items())


def write_gguf(config: dict[str, Any], kind: str, path: Path) -> None:
    """`kind` is the matrices' type, such as BF16 or Q4_0. Norms and routers are float32, as llama.cpp keeps them."""
    import gguf

    writer, random = gguf.GGUFWriter(path, ARCHITECTURES[config["model_type"]]), np.random.default_rng(0)
    sizes = {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "key_length": "head_dim",
        "value_length": "head_dim",
        "layer_norm_rms_eps": "rms_norm_eps",
        "vocab_size": "vocab_size",
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
    }
    for theirs, ours in sizes.items():
        if ours in config:
            getattr(writer, f"add_{theirs}")(config[ours])
    writer.add_tokenizer_model("none")
    packed, matrices = gguf.GGMLQuantizationType[kind], {}
    for name, shape in tensor_shapes(config):
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        elif name.endswith("ffn_gate_inp"):
            writer.add_tensor(f"{name}.weight", 0.02 * random.standard_normal(shape, np.float32))
        else:
            if shape not in matrices:  # a few rows, repeated, so that a large model takes little time and memory
                rows = gguf.quantize(0.02 * random.standard_normal((251, shape[-1]), np.float32), packed)
                matrices[shape] = rows[np.arange(math.prod(shape[:-1])) % len(rows)].reshape(*shape[:-1], -1)
            writer.add_tensor(f"{name}.weight", matrices[shape], raw_dtype=packed)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure(programs: Path, model: Path, prompts: list[int], rows: list[int]) -> dict[str, float]:
    """Milliseconds, under the names that conversations.py gives ours. `programs` holds llama-bench."""

    def run(program: str, flags: str) -> list[dict[str, Any]]:
        command = [programs / program, "-m", model, *f"-ngl 999 -b {CHUNK} -ub {CHUNK} {flags}".split()]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{program} failed: {done.stderr[-2000:]}")
        return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]

    (decode,) = run("llama-bench", f"-fa 1 -o jsonl -p 0 -n {NEW_TOKENS} -d {CONTEXT} -r 3")
    found = {"decode": median(decode["samples_ns"]) / 1e6 / NEW_TOKENS}
    for prefill in run("llama-bench", f"-fa 1 -o jsonl -p {','.join(map(str, prompts))} -n 0"):
        found[f"prefill_{prefill['n_prompt']}"] = median(prefill["samples_ns"]) / 1e6
    for count in rows:
        flags = f"-c {count * 2 * CONTEXT} -npp {CONTEXT} -ntg {NEW_TOKENS} -npl {count}"
        (batch,) = run("llama-batched-bench", f"-fa on --output-format jsonl {flags}")
        found[f"rows_{count}"] = 1e3 * batch["t_tg"] / NEW_TOKENS
    return {name: round(value, 4) for name, value in found.items()}
