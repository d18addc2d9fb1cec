"""A linear layer and its loss in one module, whose logits never exist whole.

`weight` and `bias` are the layer's, and are made as those of lossd.torch.nn.Linear are.
"""

from __future__ import annotations

from typing import Any

import torch

from lossd._calls import OnMismatch
from lossd._placed import on
from lossd.torch import functional
from lossd.torch._autograd import Argument
from lossd.torch._module import built_at
from lossd.torch._parameter import RemoteParameter
from lossd.torch._resident_module import Maker, Pretrained, ResidentModule, Weights, sizes_of
from lossd.torch._state import get_client
from lossd.torch._tensors import eagerly, to_torch


class LinearCrossEntropyLoss(ResidentModule):
    """`functional.linear_cross_entropy`. The buffer `class_weight` scales each class's loss."""

    bias: RemoteParameter | None
    class_weight: torch.Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool = True,
        device: object = None,
        dtype: torch.dtype | None = None,
        *,
        class_weight: torch.Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        precision: str = "highest",
        max_workspace_bytes: int | None = None,
        name: str | None = None,
        seed: int | None = None,
        pool: str | None = None,
        sharded: bool = False,
        on_mismatch: OnMismatch = "error",
        _given: Pretrained | None = None,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.num_classes = num_classes
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.precision = precision
        self.max_workspace_bytes = max_workspace_bytes
        self.on_mismatch = on_mismatch
        self._origin = f"class_weight of {type(self).__name__}, created at {built_at(self)}"
        self.register_parameter("weight", None)
        self.register_parameter("bias", None)
        self.register_buffer(
            "class_weight", None if class_weight is None else torch.as_tensor(class_weight)
        )
        Maker(self, name, device, pool, sharded, dtype, seed).head(
            in_features, num_classes, bias, _given
        )

    @classmethod
    def from_pretrained(
        cls, weight: Weights, bias: Weights | None = None, freeze: bool = True, **keywords: Any
    ) -> LinearCrossEntropyLoss:
        """As Embedding's, from a weight of [num_classes, in_features]."""
        classes, inputs = sizes_of("weight", weight)
        return cls(inputs, classes, _given=Pretrained(weight, bias, freeze), **keywords)

    @eagerly
    def forward(self, input: Argument, target: Argument) -> torch.Tensor:
        weight = self.class_weight
        return functional.linear_cross_entropy(
            input,
            self.weight,
            target,
            self.bias,
            None if weight is None else on(None, weight, origin=self._origin),
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            precision=self.precision,
            max_workspace_bytes=self.max_workspace_bytes,
            on_mismatch=self.on_mismatch,
        )

    @eagerly
    def predict(self, input: torch.Tensor) -> torch.Tensor:
        """The class of each row's first largest logit."""
        arguments = {
            "input": input,
            "linear_weight": self.weight.resident,
            "target": torch.zeros(input.shape[:-1], dtype=torch.uint8, device="cpu"),
            "linear_bias": None if self.bias is None else self.bias.resident,
        }
        options = {"precision": self.precision, "max_workspace_bytes": self.max_workspace_bytes}
        result = get_client().compute("linear_cross_entropy", arguments, options)
        return to_torch(result.extras["prediction"], input.device)


class LinearKLDivLoss(ResidentModule):
    """`functional.linear_kl_div`. `teacher_weight` is frozen, and is uploaded if it is local."""

    teacher_weight: RemoteParameter

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        teacher_weight: Weights,
        device: object = None,
        dtype: torch.dtype | None = None,
        *,
        temperature: float = 1.0,
        reduction: str = "mean",
        precision: str = "highest",
        max_workspace_bytes: int | None = None,
        name: str | None = None,
        seed: int | None = None,
        pool: str | None = None,
        sharded: bool = False,
        on_mismatch: OnMismatch = "error",
        _given: Pretrained | None = None,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.num_classes = num_classes
        self.temperature = temperature
        self.reduction = reduction
        self.precision = precision
        self.max_workspace_bytes = max_workspace_bytes
        self.on_mismatch = on_mismatch
        sizes_of("teacher_weight", teacher_weight)
        maker = Maker(self, name, device, pool, sharded, dtype, seed, beside=teacher_weight)
        maker.head(in_features, num_classes, False, _given)
        maker.given("teacher_weight", teacher_weight, freeze=True)

    @classmethod
    def from_pretrained(
        cls, weight: Weights, teacher_weight: Weights, freeze: bool = True, **keywords: Any
    ) -> LinearKLDivLoss:
        """As Embedding's, from a weight of [num_classes, in_features]."""
        classes, inputs = sizes_of("weight", weight)
        given = Pretrained(weight, None, freeze)
        return cls(inputs, classes, teacher_weight, _given=given, **keywords)

    @eagerly
    def forward(
        self, input: Argument, teacher_input: Argument, mask: Argument | None = None
    ) -> torch.Tensor:
        return functional.linear_kl_div(
            input,
            self.weight,
            teacher_input,
            self.teacher_weight.detach(),
            mask,
            temperature=self.temperature,
            reduction=self.reduction,
            precision=self.precision,
            max_workspace_bytes=self.max_workspace_bytes,
            on_mismatch=self.on_mismatch,
        )
