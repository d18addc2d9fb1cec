"""Loss modules.

A module's tensors may be lossd.Residents. Local ones are buffers, or parameters if they were given
as such, and travel with each call.
"""

from __future__ import annotations

import torch

from lossd._calls import OnMismatch
from lossd.torch import functional
from lossd.torch._autograd import Argument
from lossd.torch._module import PlacedModule


class CrossEntropyLoss(PlacedModule, torch.nn.CrossEntropyLoss):
    """torch.nn.CrossEntropyLoss."""

    def __init__(
        self,
        weight: Argument | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        device: object = None,
        on_mismatch: OnMismatch = "error",
    ) -> None:
        super().__init__(None, size_average, ignore_index, reduce, reduction, label_smoothing)
        self._settle(device, on_mismatch, weight=weight)

    def forward(self, input: Argument, target: Argument) -> torch.Tensor:
        return functional.cross_entropy(
            input=input,
            target=target,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            **self._keywords(),
        )


class NLLLoss(PlacedModule, torch.nn.NLLLoss):
    """torch.nn.NLLLoss."""

    def __init__(
        self,
        weight: Argument | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        device: object = None,
        on_mismatch: OnMismatch = "error",
    ) -> None:
        super().__init__(None, size_average, ignore_index, reduce, reduction)
        self._settle(device, on_mismatch, weight=weight)

    def forward(self, input: Argument, target: Argument) -> torch.Tensor:
        return functional.nll_loss(
            input=input,
            target=target,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            **self._keywords(),
        )


class KLDivLoss(PlacedModule, torch.nn.KLDivLoss):
    """torch.nn.KLDivLoss."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        log_target: bool = False,
        *,
        device: object = None,
        on_mismatch: OnMismatch = "error",
    ) -> None:
        super().__init__(size_average, reduce, reduction, log_target)
        self._settle(device, on_mismatch)

    def forward(self, input: Argument, target: Argument) -> torch.Tensor:
        return functional.kl_div(
            input=input,
            target=target,
            reduction=self.reduction,
            log_target=self.log_target,
            **self._keywords(),
        )


class BCEWithLogitsLoss(PlacedModule, torch.nn.BCEWithLogitsLoss):
    """torch.nn.BCEWithLogitsLoss."""

    def __init__(
        self,
        weight: Argument | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Argument | None = None,
        *,
        device: object = None,
        on_mismatch: OnMismatch = "error",
    ) -> None:
        super().__init__(None, size_average, reduce, reduction)
        self._settle(device, on_mismatch, weight=weight, pos_weight=pos_weight)

    def forward(self, input: Argument, target: Argument) -> torch.Tensor:
        return functional.binary_cross_entropy_with_logits(
            input=input, target=target, reduction=self.reduction, **self._keywords()
        )


class MSELoss(PlacedModule, torch.nn.MSELoss):
    """torch.nn.MSELoss."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        device: object = None,
        on_mismatch: OnMismatch = "error",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self._settle(device, on_mismatch)

    def forward(self, input: Argument, target: Argument) -> torch.Tensor:
        return functional.mse_loss(
            input=input, target=target, reduction=self.reduction, **self._keywords()
        )


class L1Loss(PlacedModule, torch.nn.L1Loss):
    """torch.nn.L1Loss."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        device: object = None,
        on_mismatch: OnMismatch = "error",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self._settle(device, on_mismatch)

    def forward(self, input: Argument, target: Argument) -> torch.Tensor:
        return functional.l1_loss(
            input=input, target=target, reduction=self.reduction, **self._keywords()
        )


class HuberLoss(PlacedModule, torch.nn.HuberLoss):
    """torch.nn.HuberLoss."""

    def __init__(
        self,
        reduction: str = "mean",
        delta: float = 1.0,
        *,
        device: object = None,
        on_mismatch: OnMismatch = "error",
    ) -> None:
        super().__init__(reduction, delta)
        self._settle(device, on_mismatch)

    def forward(self, input: Argument, target: Argument) -> torch.Tensor:
        return functional.huber_loss(
            input=input,
            target=target,
            reduction=self.reduction,
            delta=self.delta,
            **self._keywords(),
        )


class TripletMarginLoss(PlacedModule, torch.nn.TripletMarginLoss):
    """torch.nn.TripletMarginLoss."""

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        device: object = None,
        on_mismatch: OnMismatch = "error",
    ) -> None:
        super().__init__(margin, p, eps, swap, size_average, reduce, reduction)
        self._settle(device, on_mismatch)

    def forward(self, anchor: Argument, positive: Argument, negative: Argument) -> torch.Tensor:
        return functional.triplet_margin_loss(
            anchor=anchor,
            positive=positive,
            negative=negative,
            margin=self.margin,
            p=self.p,
            eps=self.eps,
            swap=self.swap,
            reduction=self.reduction,
            **self._keywords(),
        )


class BatchHardTripletLoss(PlacedModule):
    """`functional.batch_hard_triplet_loss`, as a module."""

    def __init__(
        self,
        margin: float = 0.3,
        reduction: str = "mean",
        *,
        device: object = None,
        on_mismatch: OnMismatch = "error",
    ) -> None:
        super().__init__()
        self.margin = margin
        self.reduction = reduction
        self._settle(device, on_mismatch)

    def forward(self, input: Argument, target: Argument) -> torch.Tensor:
        return functional.batch_hard_triplet_loss(
            input=input,
            target=target,
            margin=self.margin,
            reduction=self.reduction,
            **self._keywords(),
        )
