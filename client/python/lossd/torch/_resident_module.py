"""Modules whose weights are on the server."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from lossd import _wire
from lossd._calls import OnMismatch
from lossd._resident import Resident
from lossd.torch._holder import HoldsRemoteParameters
from lossd.torch._maker import Maker, Start, Weights
from lossd.torch._module import built_at
from lossd.torch._parameter import RemoteParameter
from lossd.torch._private import own_parameters
from lossd.torch._references import is_reference
from lossd.torch._remote_tensor import RemoteTensor
from lossd.torch._state import get_client

M = TypeVar("M", bound="ResidentModule")


@dataclass(frozen=True)
class Pretrained:
    weight: Weights
    bias: Weights | None
    freeze: bool | None  # None ties another module's weight as it is, and freezes any other.


class ResidentModule(HoldsRemoteParameters):
    """A module whose parameters are residents. `.to()` does not move them; `place` does.

    On the meta device they are plain meta parameters, until `to_empty` or a state_dict makes them.
    """

    weight: RemoteParameter
    on_mismatch: OnMismatch = "error"
    _maker: Maker
    _starts: dict[str, Start]

    @property
    def device(self) -> str:
        """The server's device that holds the weight, or its first shard."""
        weight: torch.Tensor = self.weight
        return weight.resident.device if isinstance(weight, RemoteTensor) else str(weight.device)

    @property
    def resumed(self) -> bool:
        """Whether it has weights that an earlier run trained, and nothing has changed since."""
        return any(p._contents.is_resumed for p in self._remote_parameters().values())

    @resumed.setter
    def resumed(self, is_resumed: bool) -> None:
        for p in self._remote_parameters().values():
            p._contents.is_resumed = is_resumed

    def place(self: M, device: object) -> M:
        """Moves the residents, with their optimizer state, to `device`."""
        name = get_client().choose_device(device)
        for parameter in self._remote_parameters().values():
            parameter.resident.move(name)
        self._maker.device, self._maker.sharded = name, False
        return self

    def shard(self: M, pool: str | None = None) -> M:
        """Cuts the residents' rows, with their optimizer state, over the devices of `pool`."""
        for parameter in self._remote_parameters().values():
            parameter.resident.shard(pool)
        self._maker.device, self._maker.pool, self._maker.sharded = None, pool, True
        return self

    def extra_repr(self) -> str:
        is_sharded = isinstance(self.weight, RemoteTensor) and self.weight.resident.shards
        where = "sharded=True" if is_sharded else f"device={self.device!r}"
        return ", ".join(filter(None, [super().extra_repr(), where]))

    def _begin(self, maker: Maker, on_mismatch: OnMismatch) -> None:
        maker.origin = maker.origin or f"{type(self).__name__}, created at {built_at(self)}"
        self._maker, self._starts, self.on_mismatch = maker, {}, on_mismatch

    def _seed(
        self, attribute: str, shape: tuple[int, ...], start: Start, *, freeze: bool = False
    ) -> None:
        self._starts[attribute] = start
        dtype = _wire.numpy_type(
            _wire.wire_type("dtype", self._maker.dtype or torch.get_default_dtype())
        )
        like = torch.empty(shape, dtype=getattr(torch, dtype.name), device="meta")
        made = (
            torch.nn.Parameter(like, False)
            if self._maker.is_meta
            else self._maker.seeded(self, attribute, like, start)
        )
        setattr(self, attribute, made.requires_grad_(not freeze))

    def _give(self, attribute: str, weights: Weights, freeze: bool | None) -> None:
        """Another module's weight is tied if it is to be as trainable as it is, and else viewed."""
        self._starts[attribute] = Start("zeros", {})
        made: torch.nn.Parameter
        if isinstance(weights, torch.Tensor) and weights.is_meta:
            made = (
                weights
                if isinstance(weights, torch.nn.Parameter)
                else torch.nn.Parameter(weights, False)
            )
        else:
            made = self._maker.given(self, attribute, weights)
        if made is not weights:
            made.requires_grad_(freeze is not None and not freeze)
        elif freeze or (freeze is not None and not made.requires_grad):
            made = type(made)(made.detach(), not freeze)
        setattr(self, attribute, made)

    def _make_layer(self, inputs: int, outputs: int, bias: bool, given: Pretrained | None) -> None:
        """A weight and a bias, which unless they are given start as torch.nn.Linear's do."""
        has_bias = bias if given is None else given.bias is not None
        is_found_by_name = given is None or not isinstance(given.weight, Resident | RemoteTensor)
        if not has_bias and is_found_by_name and not self._maker.is_meta:
            self._maker.check_has_no("bias")
        if given is not None:
            self._give("weight", given.weight, given.freeze)
            if given.bias is not None:
                self._give("bias", given.bias, given.freeze)
            return
        bound = 1 / math.sqrt(inputs) if inputs > 0 else 0
        start = Start("uniform", {"low": -bound, "high": bound})
        self._seed("weight", (outputs, inputs), start)
        if bias:
            self._seed("bias", (outputs,), start)

    def _unmade(self) -> dict[str, torch.nn.Parameter]:
        own = {name: own_parameters(self).get(name) for name in self._starts}
        return {name: p for name, p in own.items() if p is not None and p.is_meta}

    def _materialise(self, name: str, like: torch.Tensor, device: torch.device) -> None:
        if name == "weight" and "bias" not in self._starts and isinstance(self, torch.nn.Linear):
            self._maker.check_has_no("bias")
        made = self._maker.seeded(self, name, like, self._starts[name])
        made._move_anchor(device)
        setattr(self, name, made.requires_grad_(getattr(self, name).requires_grad))

    def _convert_own(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> set[str]:
        unmade, done = self._unmade(), super()._convert_own(convert)
        for name, p in unmade.items():
            example = convert(torch.empty(0, dtype=p.dtype, device="meta"))
            if not example.is_meta:
                self._materialise(name, p.detach().to(example.dtype), example.device)
                done.add(name)
        return done

    def _load_own(
        self, saved: dict[str, Any], prefix: str, *, assign: bool, errors: list[str]
    ) -> set[str]:
        for name, p in self._unmade().items() if assign else ():
            value = saved.get(prefix + name)
            if is_reference(value):
                self._materialise(name, p, torch.device("cpu"))
            elif isinstance(value, torch.Tensor) and value.shape == p.shape and not value.is_meta:
                self._materialise(name, value, value.device)
        return super()._load_own(saved, prefix, assign=assign, errors=errors)
