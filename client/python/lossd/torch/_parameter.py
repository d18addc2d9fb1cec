"""The parameter that stands for a resident."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lossd._resident import Resident
from lossd.torch._anchored import Anchored
from lossd.torch._ddp import watch_ddp
from lossd.torch._gradient import RemoteGradient
from lossd.torch._mirror import Mirror
from lossd.torch._private import keep_from_compiler
from lossd.torch._remote_tensor import RemoteTensor
from lossd.torch._trainee import refuse_stock_optimizer
from lossd.torch._values import Values


class RemoteParameter(RemoteTensor, torch.nn.Parameter):
    """A parameter whose values and gradient are on the server, in `resident`."""

    def __new__(
        cls, resident: Resident | torch.Tensor, requires_grad: bool = True, **_: object
    ) -> Any:
        # Libraries make a parameter anew as type(old)(tensor, **vars(old)).
        if isinstance(resident, torch.Tensor) and not isinstance(resident, Anchored):
            return torch.nn.Parameter(resident, requires_grad)
        if not isinstance(resident, Resident | Anchored):
            raise TypeError(f"Pass a Resident, as from client.put(), not {type(resident)}.")
        _watch_pytorch()
        if isinstance(resident, Anchored):
            return cls._over(resident._contents, resident.device).requires_grad_(requires_grad)
        return cls._over(Values.of(resident)).requires_grad_(requires_grad)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            f"{self} cannot be pickled. Save the state_dict() of the module that holds it, or "
            "what its pull() returns; copy.deepcopy makes a copy on the server."
        )


@functools.cache
def _watch_pytorch() -> None:
    """Global hooks, which a program without remote parameters is spared."""
    register_optimizer_step_pre_hook(refuse_stock_optimizer)
    watch_ddp()
    keep_from_compiler(RemoteTensor, RemoteParameter, RemoteGradient, Mirror)
