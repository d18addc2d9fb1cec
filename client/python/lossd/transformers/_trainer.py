"""transformers' Trainer, with the optimizers that can step remote weights."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from lossd.torch import optim
from lossd.torch._parameter import RemoteParameter

_OURS = {
    getattr(torch.optim, n): getattr(optim, n) for n in optim.__all__ if hasattr(torch.optim, n)
}


class Trainer(transformers.Trainer):
    """For a subclass of transformers' own, derive from both, with this one first."""

    def create_optimizer(self, model: Any = None) -> Any:
        parameters = (self.model if model is None else model).parameters()  # type: ignore[union-attr]
        remote = [p for p in parameters if isinstance(p, RemoteParameter)]
        if remote and (self.args.n_gpu > 1 or self.is_deepspeed_enabled or self.is_fsdp_enabled):
            raise ValueError(
                "DataParallel, DeepSpeed and FSDP cannot hold remote weights. Start one process "
                "for each GPU with torchrun, which uses DDP, or set CUDA_VISIBLE_DEVICES to one."
            )
        given = self.optimizer_cls_and_kwargs
        if self.optimizer is None and any(p.requires_grad for p in remote):
            stock, keywords = given or self.get_optimizer_cls_and_kwargs(self.args, self.model)  # type: ignore[arg-type]
            self.optimizer_cls_and_kwargs = _ours(stock), keywords
        try:
            return super().create_optimizer(*([] if model is None else [model]))
        finally:
            self.optimizer_cls_and_kwargs = given


def _ours(stock: Any) -> Any:
    if stock in _OURS:
        return _OURS[stock]
    if isinstance(stock, type) and issubclass(stock, tuple(_OURS.values())):
        return stock
    raise ValueError(
        f"{getattr(stock, '__name__', stock)} cannot step remote weights. Set optim to "
        "adamw_torch, adamw_torch_fused, sgd or adagrad; or freeze the embedding and the head."
    )
