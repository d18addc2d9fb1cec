"""Keeps an optimizer's remote parameters, and their `.grad`s, in step with its group."""

from __future__ import annotations

import copy
import math
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from lossd._calls import Call, Result
from lossd._group import Group
from lossd.torch._ddp import take_first_ranks
from lossd.torch._gradient import RemoteGradient, Stage
from lossd.torch._parameter import RemoteParameter
from lossd.torch._state_dict import load_optimizer_state, optimizer_state


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    distributed: bool  # Whether they are those of torch.distributed.

    @staticmethod
    def of(rank: int | None, count: int | None) -> Ranks:
        if rank is not None and count is not None:
            return Ranks(rank, count, False)
        if rank is not None or count is not None:
            raise ValueError("Pass both rank and ranks, or neither.")
        if dist.is_available() and dist.is_initialized():
            return Ranks(dist.get_rank(), dist.get_world_size(), True)
        return Ranks(0, 1, False)


def note_gradient(parameter: RemoteParameter, stage: Stage, norm: float = 0) -> RemoteGradient:
    if parameter._gradient is None:
        parameter._gradient = RemoteGradient(_describe(parameter), parameter.device)
    parameter._gradient.renew(stage, norm)
    return parameter._gradient


class Trainee:
    """The remote side of one optimizer."""

    def __init__(self, optimizer: str, ranks: Ranks, timeout: float) -> None:
        self.syncs = True
        self.group: Group | None = None
        self._optimizer = optimizer
        self._ranks = ranks
        self._timeout = timeout
        self._parameters: list[RemoteParameter] = []
        self._joined: dict[str, RemoteParameter] = {}
        self._waiting_state: dict[str, Mapping[str, Any]] = {}  # Loaded while it was frozen.
        self._gradients: dict[str, RemoteGradient] = {}  # What the server holds, or has applied.
        self._lock = threading.Lock()  # Autograd has a thread for each device.

    def add(self, parameters: Sequence[RemoteParameter]) -> None:
        """Every rank must call this, with the same parameters."""
        names = Counter(parameter.resident.name for parameter in {*self._parameters, *parameters})
        if twice := [name for name, count in names.items() if count > 1]:
            raise ValueError(
                f"Two parameters stand for the resident {min(twice)!r}. Give their modules "
                "different names, or tie them as in head.weight = table.weight."
            )
        self._share([parameter for parameter in parameters if parameter.resident.leased])
        for parameter in parameters:
            parameter._trainee = self
            if parameter._gradient is not None:
                parameter._gradient.stage = Stage.DROPPED
        self._parameters += parameters
        self.enrol()

    def enrol(self) -> None:
        """Joins with the parameters that need a gradient now. Frozen ones may be others' too."""
        new = {
            p.resident.name: p
            for p in self._parameters
            if p.requires_grad and p.resident.name not in self._joined
        }
        if not new:
            return
        self._drop_cleared()
        if any(gradient.stage is not Stage.APPLIED for gradient in self._gradients.values()):
            raise RuntimeError(
                "A remote parameter cannot join an optimizer between backward() and step(). Add "
                "or unfreeze it after step()."
            )
        residents = [parameter.resident for parameter in (self._joined | new).values()]
        self.group = residents[0]._client.join_group(
            residents,
            self._optimizer,
            rank=self._ranks.rank,
            ranks=self._ranks.count,
            timeout=self._timeout,
        )
        self._joined |= new
        for name in new.keys() & self._waiting_state.keys():
            load_optimizer_state(new[name], self._waiting_state.pop(name))

    def state_of(self, parameter: RemoteParameter) -> dict[str, Any]:
        if self.trains(parameter):
            return optimizer_state(parameter)
        return dict(self._waiting_state.get(parameter.resident.name, {}))

    def load_state(self, parameter: RemoteParameter, saved: Mapping[str, Any]) -> None:
        if self.trains(parameter):
            load_optimizer_state(parameter, saved)
        else:
            self._waiting_state[parameter.resident.name] = copy.deepcopy(saved)

    def trains(self, parameter: RemoteParameter) -> bool:
        return self._joined.get(parameter.resident.name) is parameter

    def backward(
        self, calls: Sequence[Call], parameters: Sequence[RemoteParameter], pool: str | None
    ) -> list[Result]:
        """Sends `calls`, which add to the gradients of `parameters`."""
        assert self.group is not None
        with self._lock:
            self._check_unapplied()
            if scaled := [g.owner for g in self._gradients.values() if g.was_scaled]:
                raise RuntimeError(
                    f"The gradient of {scaled[0]} was scaled or clipped, and cannot grow after "
                    "that. Scale or clip it once, after the last backward() before step()."
                )
            # Before the call, which may count even if it raises.
            for parameter in parameters:
                self._gradients[parameter.resident.name] = note_gradient(parameter, Stage.PARTIAL)
            return self.group.backward(calls, pool=pool)

    def meet(self) -> None:
        """The barrier, unless it has run since the last call."""
        assert self.group is not None
        if all(gradient.stage is not Stage.PARTIAL for gradient in self._gradients.values()):
            return
        for name, norm in self.group.barrier().items():
            if name in self._joined:
                self._gradients[name] = note_gradient(self._joined[name], Stage.READY, norm)

    def step(self, options: Mapping[RemoteParameter, Mapping[str, object]]) -> None:
        if self.group is None:
            return
        if taken := [p for p in self._joined.values() if p._trainee is not self]:
            raise RuntimeError(
                f"A later optimizer has taken over {_describe(taken[0])}. A remote parameter has "
                "one optimizer at a time."
            )
        self._check_unapplied()
        scales = {name: gradient.scale for name, gradient in self._gradients.items()}
        if not all(map(math.isfinite, scales.values())):
            raise RuntimeError(
                "The gradients were scaled by NaN or infinity, as clipping does when one is not "
                "finite. No weight has changed: call zero_grad(), and skip this step."
            )
        self.group.step(
            {name: {**options[p], "scale": scales.get(name, 1)} for name, p in self._joined.items()}
        )
        for gradient in self._gradients.values():
            gradient.stage = Stage.APPLIED

    def _check_unapplied(self) -> None:
        self._drop_cleared()
        for parameter in self._joined.values():
            if parameter._gradient is not None:
                parameter._gradient.check_kept()
        if applied := [g.owner for g in self._gradients.values() if g.stage is Stage.APPLIED]:
            raise RuntimeError(
                f"step() has used up the gradient of {applied[0]}. Call zero_grad() before the "
                "next backward() or step()."
            )

    def _drop_cleared(self) -> None:
        """Any zero_grad() will do, so the server learns of one only here."""
        cleared = [
            name
            for name, gradient in self._gradients.items()
            if gradient.cleared or self._joined[name]._gradient is not gradient
        ]
        held = [name for name in cleared if self._gradients[name].stage is not Stage.APPLIED]
        if self.group is not None:
            self.group.zero_grad([self._joined[name].resident for name in held])
        for name in cleared:
            del self._gradients[name]

    def _share(self, unnamed: Sequence[RemoteParameter]) -> None:
        """Unnamed parameters start afresh with a new optimizer, and as rank 0's, as under DDP."""
        if not unnamed:
            return
        if self._ranks.count > 1 and not self._ranks.distributed:
            raise ValueError(
                f"The other ranks cannot find {_describe(unnamed[0])}. Give its module a name=, or "
                "start torch.distributed and leave out rank and ranks."
            )
        if self._ranks.rank == 0:
            for parameter in unnamed:
                parameter.resident.leave_group()
        if self._ranks.count > 1:
            take_first_ranks(unnamed)


# The callbacks of one backward() run in turn, on one thread.
_due = threading.local()


def meet_after_backward(trainee: Trainee) -> None:
    """Runs its barrier when this backward() ends: after DDP's, and in one order on every rank."""
    engine: Any = torch.autograd.Variable._execution_engine

    def meet_all() -> None:
        for each in sorted(vars(_due).pop("trainees", ()), key=lambda t: min(t._joined)):
            each.meet()

    def queue_last() -> None:
        vars(_due).setdefault("trainees", set()).add(trainee)
        engine.queue_callback(meet_all)

    engine.queue_callback(queue_last)


def _describe(parameter: RemoteParameter) -> str:
    resident = parameter.resident
    return f"the {resident.origin}" if resident.leased and resident.origin else repr(resident.name)
