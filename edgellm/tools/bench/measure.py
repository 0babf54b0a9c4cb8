"""Times a model through `generate`, and sets that against the memory's ceiling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

import numpy as np

from edgellm.api.loading import model_of
from edgellm.api.model import Model
from edgellm.base.artifacts import Artifacts, cache_folder
from edgellm.base.driver import require_gpu
from edgellm.base.options import check_integer
from edgellm.base.targets import GIB
from edgellm.bundle import Bundle
from edgellm.errors import EdgeLLMError
from edgellm.generation.request import Request
from edgellm.generation.steps import Prefill, fit_chunk
from edgellm.passes.specialise import batch_bucket
from edgellm.runtime.gpu.device import Device
from edgellm.runtime.gpu.machine import GpuMachine
from edgellm.runtime.gpu.partition import partition
from edgellm.tasks.generate import Stats
from edgellm.tools.bench.profile import Kind, profile
from edgellm.tools.bench.timing import read_ceiling
from edgellm.tools.bench.traffic import Traffic


@dataclass(frozen=True)
class Case:
    context: int = 512
    new_tokens: int = 128
    batch: int = 1
    repeats: int = 3
    temperature: float = 0.0
    profile: bool = False

    def check(self, model: Model) -> None:
        if type(model) is not Model or model.manifest.signature:
            raise EdgeLLMError(f"bench times text decoders, and {model.manifest.architecture} is not one.")
        check_integer("context", self.context, 1, 2**24)
        check_integer("new_tokens", self.new_tokens, 2, 2**24)
        check_integer("batch", self.batch, 1, model.manifest.max_batch)
        check_integer("repeats", self.repeats, 1, 1000)
        if self.context + self.new_tokens > model.manifest.context:
            raise EdgeLLMError(
                f"The bundle holds {model.manifest.context:,} tokens, fewer than {self.context:,} of prompt and "
                f"{self.new_tokens:,} new ones. Lower --context or --new-tokens, or export with a larger --max-context."
            )


def bench(bundle: Bundle, case: Case, max_sms: int | None = None) -> dict[str, Any]:
    with closing(model_of(bundle, "cuda")) as model:
        model.max_sms = max_sms
        case.check(model)
        gpu = require_gpu("bench measures one.")
        with closing(Device(gpu, Artifacts([cache_folder()]))) as idle, idle.current():  # keeps the context alive
            with closing(Device(gpu, idle.artifacts)) as reader, reader.current():
                ceiling = read_ceiling(reader, min(4 * GIB, idle.free_memory() // 4))
            free = idle.free_memory()
            report = measure(model, case, ceiling)
            left = idle.free_memory()
            steps = {"profile": [asdict(kind) for kind in profiles(model, case)]} if case.profile else {}
    where = {"gpu": gpu.name, "sms": partition(gpu, max_sms)[0].multiprocessors}
    return {**where, **report, "peak_memory": free - left, "memory_in_use": gpu.memory - left, **steps}


def measure(model: Model, case: Case, ceiling: float) -> dict[str, Any]:
    generate = generator(model, case)
    generate()  # captures the graphs
    return summary(model, case, ceiling, [generate() for _ in range(case.repeats)])


def generator(model: Model, case: Case, **more: Any) -> Callable[[], Stats]:
    prompts = np.random.default_rng(0).choice(model.vocabulary, (case.batch, case.context)).tolist()
    settings = {"temperature": case.temperature, "seed": 0, "stop_tokens": [], "stop": [], "prefix_cache": False}
    settings |= more
    return lambda: model.generate_batch(prompts, case.new_tokens, speculate=_drafts(model, case), **settings)[-1].stats


def summary(model: Model, case: Case, ceiling: float, runs: Sequence[Stats]) -> dict[str, Any]:
    """A step gives one token to each sequence or, with speculation, is one round."""
    steps = sorted(stats.decode_seconds / (stats.rounds or stats.new_tokens - 1) for stats in runs)
    plan, traffic = _machine(model).plan, Traffic({"batch": case.batch}, case.context + case.new_tokens // 2)
    step_bytes = sum(
        traffic.of(node, plan.layouts[name].homes)
        for name in _step_programs(model, case)
        for node in plan.programs[name].nodes
    )
    rate, rounds = case.batch * median(s.tokens_per_second for s in runs), sum(s.rounds for s in runs)
    speculation = rounds and {
        "acceptance_length": median(s.acceptance_length for s in runs),
        "draft_seconds": sum(s.draft_seconds for s in runs) / rounds,
        "verify_seconds": sum(s.verify_seconds for s in runs) / rounds,
    }
    return {
        "source": model.manifest.source,
        "dtype": model.manifest.dtype,
        "case": asdict(case),
        "first_token_seconds": median(s.first_token_seconds for s in runs),
        "tokens_per_second": rate,
        "step_seconds": median(steps),
        "step_seconds_range": [steps[0], steps[-1]],
        "bytes_per_step": step_bytes,
        "bytes_per_token": round(step_bytes / median(steps) / rate),
        "bytes_per_second": step_bytes / median(steps),
        "ceiling_bytes_per_second": ceiling,
        "share_of_ceiling": step_bytes / median(steps) / ceiling,
        "speculation": speculation or None,
        "memory": asdict(plan.memory),
    }


def profiles(model: Model, case: Case) -> list[Kind]:
    """Of a step, and of the prompt's last chunk. It follows `measure`, whose state it reads and spoils."""
    session, machine, context = model.start(), _machine(model), case.context + case.new_tokens // 2
    runner, traits = session.runner, session.runner.traits
    request = Request([n % model.vocabulary for n in range(context + 1)])
    start = (case.context - 1) // traits.chunk * traits.chunk
    count, padded = fit_chunk(start, case.context - start, traits.chunk, traits.context)
    with session.exclusive():
        session.discard_state()
        runner.feed([request] * case.batch, range(case.batch), [context] * case.batch)
        traffic = Traffic({"batch": batch_bucket(case.batch, traits.slots)[0]}, context)
        kinds = [
            kind for name in dict.fromkeys(_step_programs(model, case)) for kind in profile(machine, name, traffic)
        ]
        runner.run_chunk(Prefill(request, 0, start, start + count, padded), case.context)
        return kinds + profile(machine, runner.chunk_program(padded), Traffic({"tokens": padded}, start + padded))


def _step_programs(model: Model, case: Case) -> list[str]:
    traits = model.start().scheduler.traits
    if not (drafts := _drafts(model, case)):
        _, suffix = batch_bucket(case.batch, traits.slots)
        return [f"decode{suffix}", f"head{suffix}"]
    drafting = (
        [] if traits.drafting.kind == "ngram" else ["draft_first", *["draft"] * (drafts - 1), *["draft_head"] * drafts]
    )
    return ["verify", "head_verify", *drafting]


def _drafts(model: Model, case: Case) -> int:
    """All of them in every round, since random prompts say nothing of acceptance. A batch is timed with none."""
    return model.start().scheduler.traits.drafts if case.batch == 1 else 0


def _machine(model: Model) -> GpuMachine:
    machine = model.start().machine
    assert isinstance(machine, GpuMachine)
    return machine
