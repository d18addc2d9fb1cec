"""Whether a forward pass is under DDP's no_sync(), even one outside the wrapped module."""

from __future__ import annotations

import weakref

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def watch_ddp() -> None:
    """Notices each wrapper from now on, as it takes its module."""

    def notice(parent: torch.nn.Module, *_: object) -> None:
        if isinstance(parent, DistributedDataParallel):
            _wrappers.add(parent)

    register_module_module_registration_hook(notice)


def ddp_syncs() -> bool:
    return all(getattr(wrapper, "require_backward_grad_sync", True) for wrapper in _wrappers)
