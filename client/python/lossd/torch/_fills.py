"""The operations that overwrite a whole tensor, and that the server can run."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import init


class Fill(NamedTuple):
    """As Client.create takes it."""

    init: str
    options: dict[str, float]
    generator: torch.Generator | None = None

    def draw_seed(self) -> int:
        if self.init == "constant":
            return 0
        device = "cpu" if self.generator is None else self.generator.device
        return int(torch.randint(2**62, (), generator=self.generator, device=device))


def _constant(tensor: Any, val: Any = 0, value: Any = None) -> Fill:
    return Fill("constant", {"value": float(val if value is None else value)})


def _normal(tensor: Any, mean: float = 0, std: float = 1, generator: Any = None) -> Fill:
    return Fill("normal", {"mean": float(mean), "std": float(std)}, generator)


def _uniform(tensor: Any, a: float = 0, b: float = 1, generator: Any = None, **ends: float) -> Fill:
    return Fill(
        "uniform", {"low": float(ends.get("from", a)), "high": float(ends.get("to", b))}, generator
    )


def _kaiming_uniform(
    tensor: Any,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: Any = "leaky_relu",
    generator: Any = None,
) -> Fill | None:
    if tensor.dim() != 2 or tensor.numel() == 0 or mode not in ("fan_in", "fan_out"):
        return None
    bound = init.calculate_gain(nonlinearity, a) * math.sqrt(3 / tensor.shape[mode == "fan_in"])
    return _uniform(tensor, -bound, bound, generator)


# By the names of Tensor's methods and of torch.nn.init's functions, whose arguments they take.
FILLS: dict[str, Callable[..., Fill | None]] = {
    "zero_": _constant,
    "fill_": _constant,
    "constant_": _constant,
    "normal_": _normal,
    "uniform_": _uniform,
    "kaiming_uniform_": _kaiming_uniform,
}
