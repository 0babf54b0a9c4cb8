"""Builds engines in a child process, so that a crash in TensorRT's builder does not take the caller with it."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import threading
from typing import Any

from edgellm.base.targets import Target
from edgellm.errors import CompilerError, EdgeLLMError
from edgellm.ir import Graph
from edgellm.lowering.build import Standalone, build_engine, ending
from edgellm.lowering.library import TensorRT, find_tensorrt

IDLE_SECONDS = 5  # after which the child gives back its memory, on the GPU too
# Ctrl-C is the parent's to handle, even during the imports. If the parent is killed, the child ends with no traceback.
# It imports from the parent's path alone: `-c` would put the working directory first.
_START = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import signal as s; s.signal(s.SIGINT, s.SIG_IGN); s.signal(s.SIGPIPE, s.SIG_DFL); "
    f"from {__name__} import serve; serve()"
)


class _Worker:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.process: subprocess.Popen[bytes] | None = None
        self.timer: threading.Timer | None = None

    def ask(self, request: tuple[Any, ...]) -> bytes | Exception | int:
        """The child's answer, or its exit status if it died."""
        with self.lock:
            if self.timer:
                self.timer.cancel()
            if self.process is None or self.process.poll() is not None:
                command = [sys.executable, "-c", _START]
                environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
                self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
            process = self.process
            assert process.stdin is not None
            assert process.stdout is not None
            try:
                pickle.dump(request, process.stdin)
                process.stdin.flush()
                answer: bytes | Exception = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                status = process.wait()
                self.stop()
                return status
            except BaseException:
                self.stop()
                raise
            self.timer = threading.Timer(IDLE_SECONDS, self.stop)
            self.timer.daemon = True
            self.timer.start()
            return answer

    def stop(self) -> None:
        with self.lock:
            if self.process:
                self.process.kill()
                self.process.communicate()
                self.process = None


_workers: dict[int, _Worker] = {}  # by process, since a fork must not share its parent's


def build_apart(
    graph: Graph, tensorrt: TensorRT, target: Target, on_gpu: bool, standalone: Standalone | None = None
) -> bytes:
    """As `build_engine`."""
    answer = _workers.setdefault(os.getpid(), _Worker()).ask((graph, tensorrt.level, target, on_gpu, standalone))
    if isinstance(answer, int):
        how = signal.Signals(-answer).name if answer < 0 else f"status {answer}"
        hint = "The machine may be out of memory." if answer == -signal.SIGKILL else "Try another TensorRT or dtype."
        raise CompilerError(
            f"{tensorrt.name} crashed ({how}) while building the network {graph.name}, which ends in "
            f"{ending(graph)}. {hint}"
        )
    if isinstance(answer, Exception):
        raise answer
    return answer


def dismiss_builder() -> None:
    """It gives back its memory now. A build in another thread ends first."""
    if worker := _workers.get(os.getpid()):
        worker.stop()


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        graph, level, target, on_gpu, standalone = pickle.load(sys.stdin.buffer)
        answer: bytes | Exception
        try:
            answer = build_engine(graph, find_tensorrt(gpu_present=on_gpu, level=level), target, on_gpu, standalone)
        except EdgeLLMError as error:
            answer = error
        pickle.dump(answer, answers)
        answers.flush()
