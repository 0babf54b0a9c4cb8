"""Times plain modules in float16 through edgellm and its peers, and prints a JSON line for each case.

    python benchmarks/modules.py --model resnet-50 --batch 1 --contender frozen eager-graph

Each process compiles all its cases and then times them. Processes that share `--lock` compile side by side, and time
one at a time while none is compiling, since a compiler's own trial runs would disturb the GPU.
Torch-TensorRT pins its own release of TensorRT-RTX, so give it a process and an environment of its own.

| Field | Meaning |
|---|---|
| `ms` | A call in a steady loop, by the wall clock: the larger of the host's time and the GPU's |
| `latency_ms` | One call and the wait for its result |
| `host_ms` | Until a call returns, with the GPU idle before it |
| `gpu_ms` | A call's work on the GPU, queued behind a spin so that the host is never waited for |
| `error` | The relative error against eager PyTorch in float32 |
"""

import argparse
import contextlib
import copy
import fcntl
import itertools
import json
import statistics
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import peers
import torch
import transformers
from torch import Tensor, nn

import edgellm
from edgellm.api.backend import backend

MODELS = {
    "resnet-50": lambda: transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)),
    "vit-b16": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000)),
    "bert-base": lambda: transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False),
}
TOKENS = 128
SPIN_CYCLES = 100_000_000  # about 50 ms

Call = Callable[[Tensor], Tensor]


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, return_dict=False)[0]


def make_case(name: str, batch: int) -> tuple[nn.Module, Tensor, Tensor]:
    """The module in float16, its input, and its result in float32."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        module = FirstOutput(MODELS[name]()).requires_grad_(False)
        x = torch.randint(1000, (batch, TOKENS)) if name == "bert-base" else torch.randn(batch, 3, 224, 224).half()
        if name == "resnet-50":  # batch norms with no statistics would let float16 overflow
            for layer in (each for each in module.modules() if isinstance(each, nn.BatchNorm2d)):
                layer.momentum = 1.0
            module.train()(torch.randn(8, 3, 224, 224))
    module = module.half().eval()
    return module, x, copy.deepcopy(module).float()(x.float() if x.is_floating_point() else x)


def in_cuda_graph(call: Call, x: Tensor) -> Call:
    """With the copies in and out that give the caller a result of its own, as the other contenders do."""
    static, graph, side = x.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            call(static)
    torch.cuda.current_stream().wait_stream(side)
    # In a capture transformers makes a mask even with no padding, and that would cost PyTorch its flash attention.
    with (
        mock.patch("transformers.utils.import_utils.is_cuda_stream_capturing", return_value=False),
        torch.cuda.graph(graph),
    ):
        result = call(static)

    def replay(x: Tensor) -> Tensor:
        static.copy_(x)
        graph.replay()
        return result.clone()

    return replay


def torch_tensorrt(module: nn.Module, x: Tensor) -> Call:
    """With eager attention, which TensorRT fuses. Its engines for SDPA fail to load with TensorRT-RTX 1.4."""
    module = copy.deepcopy(module)
    module.model.set_attn_implementation("eager")
    return peers.torch_tensorrt_in_graphs(module, x)


CONTENDERS = {
    "live": lambda module, x: edgellm.compile(module, example_inputs=x),
    "frozen": lambda module, x: edgellm.compile(module, example_inputs=x, freeze=True),
    "backend-live": lambda module, x: torch.compile(module, backend=backend, dynamic=False),
    "backend-frozen": lambda module, x: torch.compile(module, backend=backend, dynamic=False, options={"freeze": True}),
    "eager": lambda module, x: module,
    "eager-graph": in_cuda_graph,
    "inductor": lambda module, x: torch.compile(module, mode="reduce-overhead", dynamic=False),
    "torch-tensorrt": torch_tensorrt,
}


def timings(call: Call, x: Tensor, calls: int) -> dict[str, float]:
    def median_ms(measure: Callable[[], float], count: int) -> float:
        return round(1e3 * statistics.median(measure() for _ in range(count)), 4)

    def wall(count: int, wait: bool) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call(x)
        if wait:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    def on_gpu(count: int = 4) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(SPIN_CYCLES)
        start.record()
        for _ in range(count):
            call(x)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / count

    wall(calls, True)
    return {
        "ms": median_ms(lambda: wall(calls, True), 3),
        "latency_ms": median_ms(lambda: wall(1, True), 15),
        "host_ms": median_ms(lambda: wall(1, False), 15),
        "gpu_ms": median_ms(on_gpu, 3),
    }


def slowest_kernels(call: Call, x: Tensor, count: int) -> dict[str, Any]:
    """The launches and microseconds of each in one call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recording:
        call(x)
        torch.cuda.synchronize()
    launches, times = Counter(), Counter()
    for event in recording.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            launches[event.name[:100]] += 1
            times[event.name[:100]] += event.device_time
    slowest = [[name, launches[name], round(spent)] for name, spent in times.most_common(count)]
    return {"launches": launches.total(), "kernels": slowest}


@contextlib.contextmanager
def locked(path: Path, mode: int) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, mode)
        yield


@contextlib.contextmanager
def reporting_failure(line: dict[str, Any]) -> Iterator[None]:
    """One contender's failure must not cost the others their run."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        print(json.dumps(line | {"failed": f"{type(error).__name__}: {error}"[:400]}), flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--contender", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--calls", type=int, default=30, help="in each timed loop")
    parser.add_argument("--kernels", type=int, default=12, help="how many of each case's slowest kernels to list")
    parser.add_argument("--lock", type=Path, default=Path(tempfile.gettempdir()) / "edgellm-benchmark.lock")
    given, ready = parser.parse_args(), []
    torch.backends.cudnn.allow_tf32 = False
    torch._dynamo.config.recompile_limit = 64  # every case shares FirstOutput.forward
    with locked(given.lock, fcntl.LOCK_SH):
        for model, batch in itertools.product(given.model, given.batch):
            module, x, expected = make_case(model, batch)
            for contender in given.contender:
                line, start = {"model": model, "batch": batch, "contender": contender}, time.perf_counter()
                with reporting_failure(line):
                    call = CONTENDERS[contender](module, x)
                    errors = [float((call(x).float() - expected).norm() / expected.norm()) for _ in range(4)]
                    line |= {"compile_s": round(time.perf_counter() - start, 1), "error": round(errors[-1], 5)}
                    ready.append((line, call, x, module))  # a CUDA graph does not keep the weights alive
    with locked(given.lock, fcntl.LOCK_EX):
        for line, call, x, _ in ready:
            with reporting_failure(line):
                print(
                    json.dumps(line | timings(call, x, given.calls) | {"gpu": torch.cuda.get_device_name()}), flush=True
                )
        for line, call, x, _ in ready if given.kernels else ():  # last, since the profiler slows every later launch
            with reporting_failure(line):
                print(json.dumps(line | slowest_kernels(call, x, given.kernels)), flush=True)


if __name__ == "__main__":
    main()
