"""`pytest -m gpu --board NAME` compiles for another GPU's limits, and runs on that few of this one's SMs."""

from dataclasses import dataclass, replace

from edgellm.base.driver import Gpu, find_gpu
from edgellm.base.targets import TARGETS, Target, parse_target
from edgellm.runtime.gpu.partition import partition

BOARDS = {name: parse_target(name) for name in ("orin-nano", "orin", "thor")} | {"rtx": TARGETS["sm86"]}


@dataclass(frozen=True)
class Rehearsed(Target):
    """This GPU's architecture, so its own code, with a board's ways."""

    board: Target | None = None
    dependent_launch = property(lambda self: self.board.dependent_launch and self.sm >= 90)
    shares_memory = property(lambda self: self.board.shares_memory)


def rehearse(patch, name):
    """Returns the context of those SMs. The driver may give fewer than the grids are sized for: an H100, 16 for 20."""
    board, gpu = BOARDS[name], find_gpu()
    shared, context = min(board.shared_memory, gpu.target.shared_memory), partition(gpu, board.multiprocessors)[1]
    target = Rehearsed(
        **vars(replace(gpu.target, shared_memory=shared, multiprocessors=board.multiprocessors)), board=board
    )
    patch.setattr(Gpu, "target", target)
    patch.setattr("edgellm.api.model.partition", lambda gpu, _: (gpu, context))
    return context
