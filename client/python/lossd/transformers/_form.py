"""Logits as a formula that a fused head can take, and the operations that keep them so."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from lossd.torch import functional

FLOATS = (torch.float32, torch.bfloat16, torch.float16)

_PRODUCTS = {"mul", "multiply", "__mul__", "__rmul__"}
_QUOTIENTS = {"div", "divide", "true_divide", "__truediv__"}
_RESHAPES = {"view", "reshape", "flatten"}
_COPIES = {"contiguous", "clone", "float", "half", "bfloat16", "to"}
_LEAST_FACTOR, _MOST_FACTOR = 1e-10, 1e10


@dataclass(frozen=True)
class Form:
    """With z the head's product of `hidden`: inner * z, or outer * tanh(inner * z)."""

    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    precision: str
    inner: float = 1.0
    outer: float | None = None

    def product(self) -> torch.Tensor:
        return functional.linear(self.hidden, self.weight, self.bias, precision=self.precision)

    def after(
        self, name: str, operate: Callable[[torch.Tensor], Any], rest: list[Any], like: torch.Tensor
    ) -> tuple[Form, torch.Tensor] | None:
        """The form and the layout of an operation's result, if it has a form.

        `like` is the logits' layout, and `rest` the other arguments.
        """
        if name in _PRODUCTS | _QUOTIENTS and len(rest) == 1 and _is_factor(rest[0]):
            factor = rest[0] if name in _PRODUCTS else 1 / rest[0]
            if self.outer is None:
                return replace(self, inner=self.inner * factor), operate(like)
            return replace(self, outer=self.outer * factor), operate(like)
        if name == "tanh" and not rest and self.outer is None:
            return replace(self, outer=1.0), operate(like)
        if name in _COPIES:
            example = operate(torch.empty(0, dtype=like.dtype, device=self.hidden.device))
            if example.device != self.hidden.device or example.dtype not in FLOATS:
                return None
            return self, like.to(example.dtype) if name == "to" else operate(like)
        if name in _RESHAPES or (name == "__getitem__" and _is_basic(rest[0])):
            return self._with_other_rows(name, operate, like)
        return None

    def _with_other_rows(
        self, name: str, operate: Callable[[torch.Tensor], Any], like: torch.Tensor
    ) -> tuple[Form, torch.Tensor] | None:
        result, width = operate(like), self.hidden.shape[-1]
        keeps_classes = result.shape[-1:] == like.shape[-1:] and result.stride(-1) == 1
        if not keeps_classes or result.dtype != like.dtype:
            return None
        shape = (*result.shape[:-1], width)
        hidden = self.hidden.reshape(shape) if name in _RESHAPES else operate(self.hidden)
        return (replace(self, hidden=hidden), result) if hidden.shape == shape else None

    def cross_entropy(
        self,
        target: torch.Tensor,
        weight: torch.Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> torch.Tensor | None:
        """Takes what F.cross_entropy does after its input. None if it cannot be fused."""
        is_legacy = size_average is not None or reduce is not None
        if is_legacy or self.hidden.dim() != 2 or target.is_floating_point():
            return None
        return functional.linear_cross_entropy(
            self.hidden,
            self.weight,
            target,
            linear_bias=self.bias,
            weight=weight,
            reduction=reduction,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            logit_scale=self.inner * (self.outer or 1),
            softcap=self.outer,
            precision=self.precision,
        )


def _is_factor(value: object) -> bool:
    return isinstance(value, int | float) and _LEAST_FACTOR <= value <= _MOST_FACTOR


def _is_basic(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is ... or type(part) in (slice, int) for part in parts)
