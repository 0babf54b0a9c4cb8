"""The other ways to run the same shapes, each in the fastest setting that we know."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, CompileConfig, StaticCache

SHAPES, DEVICE = Path(__file__).parent / "shapes", "cuda"
# With this, Inductor writes its own matrix-vector kernels and fuses what lies around them.
TUNED = {"coordinate_descent_tuning": True}

Generate = Callable[[int], object]  # makes that many tokens, and returns when they are on the host


def stock(shape: str, kind: Any = AutoModelForCausalLM, **how: Any) -> Any:
    with torch.device(DEVICE):
        model = kind.from_config(AutoConfig.from_pretrained(SHAPES / shape), dtype=torch.bfloat16, **how)
    model.generation_config.eos_token_id = None
    return model.eval().requires_grad_(False)


def static_cache() -> dict[str, Any]:
    """The settings with which transformers' `generate` compiles its step and replays it as a CUDA graph."""
    how = CompileConfig(mode=None, options=TUNED | {"triton.cudagraphs": True})
    return {"cache_implementation": "static", "compile_config": how, "do_sample": False}


def transformers_generate(model: Any, prompt: torch.Tensor, most: int) -> Generate:
    # A sliding cache counts in a Python int, on which the step would otherwise be specialised and compiled again.
    torch.compiler.config.dynamic_sources = ".*cumulative_length_int"
    settings = static_cache() | {"max_cache_len": prompt.shape[1] + most}
    return lambda count: model.generate(prompt, max_new_tokens=count, **settings).tolist()


def captured(work: Callable[[], None]) -> torch.cuda.CUDAGraph:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph


def bare_graph(model: Any, prompt: torch.Tensor, most: int) -> Generate:
    """The compiled step and its argmax as one CUDA graph, with no host work between tokens."""
    cache, token = StaticCache(model.config, prompt.shape[1] + most), prompt[:, -1:].clone()

    def step(tokens: torch.Tensor) -> None:
        token.copy_(model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1).logits.argmax(-1))

    def prefill() -> None:
        cache.reset()
        step(prompt)

    fast = torch.compile(step, options=TUNED)
    prefill()
    fast(token)
    prefill()  # a sliding cache's count must be the one that was compiled for
    graph = captured(lambda: fast(token))

    def generate(count: int) -> object:
        prefill()
        for _ in range(count - 1):
            graph.replay()
        return token.tolist()

    return generate


class _LastLogits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, use_cache=False, logits_to_keep=1).logits


def torch_tensorrt_in_graphs(module: torch.nn.Module, x: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    # It probes for this optional module, which in TensorRT-RTX 1.4 exists but cannot be imported.
    sys.modules["tensorrt.plugin"] = None
    import torch_tensorrt

    program = torch.export.export(module, (x,))
    compiled = torch_tensorrt.dynamo.compile(program, [x], use_explicit_typing=True, min_block_size=1)
    torch_tensorrt.runtime.set_cudagraphs_mode(True)
    return compiled


def torch_tensorrt_prefill(shape: str, prompt: torch.Tensor) -> Callable[[], object]:
    """It keeps no cache, so it can give the first token alone. It takes float16 and eager attention."""
    module = torch_tensorrt_in_graphs(_LastLogits(stock(shape, attn_implementation="eager").half()), prompt)
    return lambda: module(prompt).argmax(-1).tolist()
