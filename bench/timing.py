"""How the benchmark compares two sides."""

import statistics
import time
from collections.abc import Callable

import torch

from workloads import Tensors

# Runs that many times, and returns the seconds of each.
Timer = Callable[[int], list[float]]

HOST = torch.device("cpu")

TURN_SECONDS = 0.1
LONG_CALL_SECONDS = 0.3  # One of these is a turn by itself.
# Long enough for PyTorch's idle threads to stop spinning.
PAUSE_SECONDS = 0.05


def timer_of(step: Callable[[], object], device: torch.device) -> Timer:
    def once() -> float:
        start = time.perf_counter()
        step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # A call of lossd's also ends with its kernels.
        return time.perf_counter() - start

    return lambda count: [once() for _ in range(count)]


def check_agreement(ours: Tensors, theirs: Tensors, *, is_rounded: bool = False) -> None:
    """A fast wrong answer must not count. `is_rounded` gives ours the tolerance of bfloat16."""
    for name, expected in theirs.items():
        tolerance = 2e-2 if is_rounded or expected.dtype == torch.bfloat16 else 1e-4
        error = (ours[name].float() - expected.float().cpu()).abs().max()
        if not error <= tolerance * expected.abs().max().item():
            raise SystemExit(f"lossd and its peer disagree on '{name}' by {error}")


def _calls_in_a_turn(timer: Timer) -> int:
    return 1 if min(timer(1)) > LONG_CALL_SECONDS else max(3, round(TURN_SECONDS / min(timer(3))))


def time_in_turns(timers: list[Timer], turns: int) -> list[list[float]]:
    """Each timer's median in each turn."""
    counts = [_calls_in_a_turn(timer) for timer in timers]
    medians: list[list[float]] = [[] for _ in timers]
    for _ in range(turns):
        for timer, count, seconds in zip(timers, counts, medians, strict=True):
            time.sleep(PAUSE_SECONDS)
            seconds.append(statistics.median(timer(count)))
    return medians


def speed_up(ours: list[float], theirs: list[float]) -> float:
    """Compared turn by turn, so that a slow spell of the machine falls on both sides."""
    return statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
