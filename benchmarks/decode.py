"""Times `generate` on the GPU: `python benchmarks/decode.py BUNDLE [--context 512] [--kernels]`."""

import argparse
import statistics
from collections import defaultdict

import numpy as np

import edgellm
from edgellm.driver import require_gpu
from edgellm.model import Model

NEW_TOKENS = 128


def time_generate(model: Model, prompts: list[list[int]], repeats: int, **settings: float) -> str:
    """The first call captures the graphs, and is not counted."""
    runs = [model.generate_batch(prompts, NEW_TOKENS, stop_tokens=[], **settings)[0].stats for _ in range(repeats + 1)]
    steps = sorted(1e3 / stats.tokens_per_second for stats in runs[1:])
    first = statistics.median(1e3 * stats.first_token_seconds for stats in runs[1:])
    return f"{statistics.median(steps):.3f} ms a step ({steps[0]:.3f} to {steps[-1]:.3f}), first token {first:.1f} ms"


def show_kernels(model: Model, prompts: list[list[int]]) -> None:
    """Kernels overlap, so each is charged the time from the end of the one before to its own end."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        model.generate_batch(prompts, 12, stop_tokens=[], temperature=0)
    events = sorted((e.time_range.end, e.name) for e in recording.events() if e.device_type.name == "CUDA")
    picks = [n for n, (_, name) in enumerate(events) if name == "edgellm_pick"]
    for title, first, last in (("prefill", 1, picks[0]), ("decode", picks[-2] + 1, picks[-1])):
        spent = defaultdict(list)
        for n in range(first, last + 1):
            names = (name.removeprefix("edgellm_")[:32] for _, name in events[max(n - 2, 0) : n + 1])
            spent[" > ".join(names)].append(events[n][0] - events[n - 1][0])
        print(f"{title}: {last - first + 1} kernels, {sum(map(sum, spent.values())):.0f} us")
        for name, times in sorted(spent.items(), key=lambda item: -sum(item[1]))[:14]:
            print(f"  {sum(times):8.0f} us = {len(times):3} x {statistics.mean(times):7.1f}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--context", type=int, default=512, help="tokens in each prompt")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--kernels", action="store_true", help="show where the time goes")
    arguments = parser.parse_args()
    model = edgellm.load(arguments.bundle)
    prompts = np.random.default_rng(0).choice(model.vocabulary, (arguments.batch, arguments.context)).tolist()
    print(f"{arguments.bundle} on {require_gpu('').name}, {model.manifest.dtype}, {arguments.context} tokens of prompt")
    print("greedy: ", time_generate(model, prompts, arguments.repeats, temperature=0))
    print("sampled:", time_generate(model, prompts, arguments.repeats, temperature=0.7, top_k=20, top_p=0.9))
    if arguments.kernels:
        show_kernels(model, prompts)


if __name__ == "__main__":
    main()
