"""What an offloaded model's own modules gain. Each keeps its class as a base."""

from __future__ import annotations

import functools
from typing import Any

import torch

from lossd.torch._holder import HoldsRemoteParameters
from lossd.torch._private import own_parameters
from lossd.torch._tensors import eagerly
from lossd.transformers._form import Form
from lossd.transformers._logits import LazyLogits


class Head(HoldsRemoteParameters):
    """Without a `precision`, it follows the weight's type."""

    weight: torch.nn.Parameter
    bias: torch.nn.Parameter | None
    precision: str | None = None

    @eagerly
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        is_wide = self.weight.dtype == torch.float32
        precision = self.precision or ("highest" if is_wide else "medium")
        return LazyLogits.of(Form(input, self.weight, self.bias, precision))


@functools.cache
def _mixed(mixin: type, own: type) -> type:
    return type(own.__name__, (mixin, own), {"_stock_class": own, "__module__": own.__module__})


def mix_in(module: torch.nn.Module, mixin: type) -> None:
    if not isinstance(module, mixin):
        module.__class__ = _mixed(mixin, stock_class(module))


def stock_class(module: torch.nn.Module) -> Any:
    return vars(type(module)).get("_stock_class", type(module))


def holders(
    model: torch.nn.Module, parameter: torch.Tensor
) -> list[tuple[str, torch.nn.Module, str]]:
    """The path of each module that has it, that module, and the name that it has there."""
    return [
        (path, module, name)
        for path, module in model.named_modules()
        for name, own in own_parameters(module).items()
        if own is parameter
    ]
