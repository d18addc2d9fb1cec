"""Parameters that a model no longer has. An optimizer that still does would train nothing."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

_by_id: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def note_replaced(parameters: Iterable[torch.Tensor]) -> None:
    _watch_optimizers()
    for parameter in parameters:
        parameter.grad = None
        _by_id[id(parameter)] = parameter


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_stale_optimizer)


def _refuse_stale_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
    # One that has a gradient is in use elsewhere.
    idle = {key for key, p in _by_id.items() if p.requires_grad and p.grad is None}
    if idle and any(id(p) in idle for group in optimizer.param_groups for p in group["params"]):
        raise RuntimeError(
            "This optimizer was made before offload() or to_local() replaced the model's embedding "
            "and head, so it would not train them. Make the optimizer, or the Trainer, after that."
        )
