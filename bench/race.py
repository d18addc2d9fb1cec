"""lossd against the best of a peer's forms."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

from peers import Peer
from report import Race
from timing import HOST, Timer, check_agreement, speed_up, time_in_turns
from workloads import Step, Tensors

# A form that is this much slower than another in the best of two turns is not timed further.
HOPELESS = 1.5


@dataclass(frozen=True)
class Form:
    name: str
    peer: Peer
    make: Callable[[], Step]  # It is pickled.
    device: torch.device = HOST
    is_default: bool = False  # What a user gets without tuning.


def race(timer: Timer, results: Tensors, forms: list[Form], turns: int) -> Race:
    """`results` are lossd's, which each form's must agree with."""
    timers = {}
    for form in forms:
        timers[form.name], theirs = form.peer.start(form.make, form.device)
        check_agreement(results, theirs)
    default = next((form.name for form in forms if form.is_default), None)
    first = dict(zip(timers, map(min, time_in_turns(list(timers.values()), 2)), strict=True))
    left = [
        name for name in timers if first[name] < HOPELESS * min(first.values()) or name == default
    ]
    ours, *others = time_in_turns([timer, *(timers[name] for name in left)], turns)
    for peer in {form.peer for form in forms}:
        peer.forget()

    times = dict(zip(left, others, strict=True))
    ratios = {name: speed_up(ours, each) for name, each in times.items()}
    best = min(ratios, key=ratios.__getitem__)
    return Race(
        statistics.median(ours),
        best,
        statistics.median(times[best]),
        ratios[best],
        None if default is None else ratios[default],
    )
