"""Captures the CUDA graph of each length of prefill ahead of the first prompt, which would otherwise wait for it."""

from __future__ import annotations

from edgellm.generation.request import Request
from edgellm.generation.session import Session
from edgellm.generation.steps import padded_length
from edgellm.runtime.gpu.machine import GpuMachine


def capture_graphs(session: Session) -> None:
    """Before any request. One row's decode step is captured too."""
    machine, traits = session.machine, session.runner.traits
    if not isinstance(machine, GpuMachine):
        return
    longest = min(traits.chunk, traits.context - 1)
    lengths = sorted({1, *(min(padded_length(n), longest) for n in range(1, longest + 1))})  # one token is a step
    try:
        with machine.rehearsal():
            for length in lengths:
                limit = min(3, traits.context - length) if length == 1 else 1
                for _ in session.generate([Request([0] * length, limit=limit, reuse=False, speculate=0)]):
                    pass
        with session.exclusive():
            session.discard_state()
    except BaseException:
        session.close()
        raise
