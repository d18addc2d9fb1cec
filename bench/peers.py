"""lossd's peers, each in a process of its own, which runs this file."""

import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from timing import Timer, timer_of
from workloads import Step, Tensors

# glibc then keeps what is freed, on huge pages, as lossd does. By default PyTorch faults in each
# large tensor anew, which takes longer than most losses.
REUSING_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class Peer:
    def __init__(self, python: str | Path, variables: dict[str, str], threads: int) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            [python, __file__, str(threads)], stdin=pipe, stdout=pipe, env=os.environ | variables
        )

    def start(self, make: Callable[[], Step], device: torch.device) -> tuple[Timer, Tensors]:
        """Calls `make` there. Gives the timer of that step, and the results of its first run."""
        number, results = self._ask("start", make, device)
        return lambda count: list(self._ask("time", number, count)), results

    def forget(self) -> None:
        self._ask("forget")

    def close(self) -> None:
        self._process.communicate()

    def _ask(self, *request: object) -> Any:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


@dataclass(frozen=True)
class Peers:
    default: Peer  # PyTorch as it comes.
    tuned: Peer  # PyTorch that reuses its memory.
    fbgemm: Peer | None  # Likewise, on the CPU alone.

    def all(self) -> list[Peer]:
        return [peer for peer in (self.default, self.tuned, self.fbgemm) if peer is not None]


class _Worker:
    def __init__(self) -> None:
        self._timers: list[Timer] = []

    def start(self, make: Callable[[], Step], device: torch.device) -> tuple[int, Tensors]:
        step = make()
        self._timers.append(timer_of(step, device))
        return len(self._timers) - 1, {name: t.detach().cpu() for name, t in step().items()}

    def time(self, number: int, count: int) -> list[float]:
        return self._timers[number](count)

    def forget(self) -> None:
        self._timers.clear()
        torch.compiler.reset()
        gc.collect()


def _serve() -> None:
    torch.set_num_threads(int(sys.argv[1]))
    worker = _Worker()
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # Whatever a library prints.
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            method, *arguments = pickle.load(sys.stdin.buffer)
            pickle.dump(getattr(worker, method)(*arguments), answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
