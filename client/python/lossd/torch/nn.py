"""Loss modules with the signatures of torch.nn's, of which they are subclasses."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import TypeVar

import torch

from lossd._calls import OnMismatch
from lossd._placed import device_name, on
from lossd._resident import Resident
from lossd.torch import functional
from lossd.torch._autograd import Argument
from lossd.torch._state import get_client

__all__ = ["CrossEntropyLoss", "KLDivLoss"]

M = TypeVar("M", bound="_PlacedModule")


class _PlacedModule(torch.nn.Module):
    """A module on one of the server's devices. `.to()` does not move it; `place` does.

    A module with tensors is always placed. One without follows its arguments, unless it names a
    device.
    """

    device: str | None = None
    on_mismatch: OnMismatch = "error"
    _names_device = False

    def place(self: M, device: object) -> M:
        """Moves the module, and any resident that it holds, to `device`."""
        name = get_client().choose_device(device)
        for value in vars(self).values():
            if isinstance(value, Resident):
                value.move(name)
        self.device = name
        self._names_device = True
        return self

    def extra_repr(self) -> str:
        return f"device={self.device!r}" if self.device else ""

    def _describe_origin(self) -> str:
        """Where the module is being built: the first frame that is not one of its constructors."""
        frame = inspect.currentframe()
        while frame is not None and frame.f_locals.get("self") is self:
            frame = frame.f_back
        where = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "?"
        return f"attribute of {type(self).__name__}, created at {where}"


class CrossEntropyLoss(_PlacedModule, torch.nn.CrossEntropyLoss):
    """torch.nn.CrossEntropyLoss. `weight` may also be a lossd.Resident.

    A tensor of class weights stays a buffer, as in PyTorch, and travels with each call.
    """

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
        placed = on(device, weight)
        resident = placed.value if isinstance(placed.value, Resident) else None
        local = placed.value if resident is None else None
        buffer = None if local is None else torch.as_tensor(local)
        super().__init__(buffer, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.on_mismatch = on_mismatch
        if resident is not None:
            del self.weight  # A buffer must be a tensor.
            vars(self)["weight"] = resident
        self._names_device = bool(placed.device)
        self._origin = placed.origin or self._describe_origin()
        if buffer is not None or placed.device:
            self.device = get_client().choose_device(placed.device)

    def forward(self, input: Argument, target: Argument) -> torch.Tensor:
        weight = self.weight
        # Where a mismatch is an error, placing the weights is enough, and lets the error name them.
        pinned = self._names_device and (weight is None or self.on_mismatch == "copy")
        return functional.cross_entropy(
            input,
            target,
            None if weight is None else on(self.device, weight, origin=self._origin),
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            device=self.device if pinned else None,
            on_mismatch=self.on_mismatch,
        )


class KLDivLoss(_PlacedModule, torch.nn.KLDivLoss):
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
        self.on_mismatch = on_mismatch
        if device_name(device):
            self.place(device)

    def forward(self, input: Argument, target: Argument) -> torch.Tensor:
        return functional.kl_div(
            input,
            target,
            reduction=self.reduction,
            log_target=self.log_target,
            device=self.device,
            on_mismatch=self.on_mismatch,
        )
