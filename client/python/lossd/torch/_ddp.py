"""What remote parameters take from DistributedDataParallel."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from lossd._resident import Resident

_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def watch_ddp() -> None:
    """Notices each wrapper from now on, as it takes its module."""

    def notice(parent: torch.nn.Module, name: str, child: torch.nn.Module) -> None:
        if isinstance(parent, DistributedDataParallel) and name == "module":
            _wrappers.add(parent)
            ignored = getattr(child, "_ddp_params_and_buffers_to_ignore", ())
            synced = [p for key, p in child.named_parameters() if key not in ignored]
            take_first_ranks(synced, parent.process_group)

    register_module_module_registration_hook(notice)


def ddp_syncs() -> bool:
    """False under no_sync(), even for a forward pass outside the wrapped module."""
    return all(getattr(wrapper, "require_backward_grad_sync", True) for wrapper in _wrappers)


def take_first_ranks(parameters: Iterable[Any], group: dist.ProcessGroup | None = None) -> None:
    """Makes each unnamed remote parameter stand for the first rank's. Every rank must call it."""
    remote = [p for p in parameters if isinstance(getattr(p, "resident", None), Resident)]
    unnamed = [parameter for parameter in remote if parameter.resident.leased]
    if not unnamed:
        return
    shared = [[parameter.resident.name for parameter in unnamed]]
    source = 0 if group is None else dist.get_global_rank(group, 0)
    dist.broadcast_object_list(shared, source, group)
    for parameter, name in zip(unnamed, shared[0], strict=True):
        own = parameter.resident
        if name == own.name:
            continue
        first = own._client.get(name)
        if (first.shape, first.dtype) != (own.shape, own.dtype):
            raise ValueError(f"This rank has {own} where the first has {first}.")
        parameter.resident = first
