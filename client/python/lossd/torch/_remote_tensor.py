"""A resident that acts as a tensor."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from lossd import _wire
from lossd._calls import Call
from lossd.torch import _rebinding, functional
from lossd.torch._anchored import Anchored
from lossd.torch._autograd import call_all
from lossd.torch._fills import FILLS, Fill
from lossd.torch._gradient import RemoteGradient
from lossd.torch._ledger import Gradient, Stage, identity
from lossd.torch._mirror import Download, Mirror, run_locally
from lossd.torch._private import unguarded
from lossd.torch._rows import runs_of, split_index
from lossd.torch._state import check_pull, may_pull
from lossd.torch._tensors import (
    CONVERSIONS,
    anchor,
    is_harmless,
    name_of,
    needs_only_layout,
    on_layout,
)

_TRAINABLE = (torch.float32, torch.bfloat16, torch.float16)
# Given a remote weight, as a plain module that is tied to one does, these run on the server.
_ON_THE_SERVER = {
    getattr(F, name): getattr(functional, name)
    for name in ("linear", "embedding", "embedding_bag", "linear_cross_entropy")
    if hasattr(F, name)
}
# What the server's random numbers and constants may reach.
_LARGEST_FILL = 1e37
# These change a tensor's shape or strides, and write to none of its elements.
_RESHAPES = {"t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"}
_RESHAPES |= {"resize_", "resize_as_", "as_strided_"}


class RemoteTensor(Anchored):
    """A weight, as from `weight.detach()`, or a tensor of its optimizer state.

    Indexing rows, filling and copying run on the server. Any other operation downloads the values,
    and uploads them again if it writes.
    """

    _stand_in: RemoteGradient | None = None

    def pull(self) -> torch.Tensor:
        """Downloads the values, whatever their size."""
        return self._contents.read()

    def push(self, values: torch.Tensor) -> None:
        """Overwrites the values, whatever their size. One rank may do so without the others."""
        self._contents.push(torch.as_tensor(values))

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self._contents.shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._contents.dtype

    @property
    def data(self) -> torch.Tensor:
        return RemoteTensor._over(self._contents, self.device)

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if not (isinstance(other, Anchored) and other._contents is self._contents):
            self._check_is_no_view()
            with torch.no_grad():
                _rebinding.assign(self._account, other)
        self._move_anchor(other.device)

    @property
    def grad(self) -> torch.Tensor | None:
        gradient = self._account.gradient
        if gradient is None or gradient.is_own:
            return None if gradient is None else gradient.local
        if self._stand_in is None or self._stand_in._gradient is not gradient:
            self._stand_in = RemoteGradient(self._account, gradient, self.device)
        return self._stand_in

    @grad.setter
    def grad(self, new: torch.Tensor | None) -> None:
        if isinstance(new, RemoteGradient) and new._account is self._account:
            self._account.set_gradient(new._gradient)
            return
        if new is None:
            self._account.set_gradient(None)
            self._clear_anchor_grad()
            return
        if new.shape != self.shape:
            raise RuntimeError(
                f"A gradient of shape {list(new.shape)} cannot be assigned to {self._contents}, "
                f"whose shape is {list(self.shape)}."
            )
        local = new._as_local() if isinstance(new, RemoteGradient) else new
        self._account.set_gradient(
            Gradient(Stage.LOCAL, not new.is_sparse, local=local, is_own=True)
        )

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def set_(self, *args: Any, **keywords: Any) -> torch.Tensor:
        """PyTorch's own passes no guard."""
        self._check_untracked()
        is_whole = len(args) == 1 and isinstance(args[0], torch.Tensor)
        self.data = args[0] if is_whole else self.new_empty(0).set_(*args, **keywords)
        return self

    def register_hook(self, hook: object) -> Any:
        raise RuntimeError(
            f"The gradient of {self._contents} stays on the server, where no hook can see it. "
            "Change its .grad between backward() and step(), or hook the output of its module."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        values = self._contents
        what = values.resident if not values.state and not values.gone else values
        return f"{type(self).__name__}({what}, requires_grad={self.requires_grad})"

    def __format__(self, format_spec: str) -> str:
        return format(repr(self), format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.pull().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, object]) -> RemoteTensor:
        """An unnamed copy on the server, in the same layout."""
        return self._over(self._contents.copy(), self.device).requires_grad_(self.requires_grad)  # type: ignore[return-value]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        self = args[0] if args else kwargs.get("tensor")
        is_autograd = func in (torch.autograd.grad, torch.autograd.backward)
        if is_harmless(name) or (is_autograd and not any(isinstance(t, cls) for t in args[0])):
            with unguarded():
                return func(*args, **kwargs)
        if func in _ON_THE_SERVER and len(args) > 1 and isinstance(args[1], RemoteTensor):
            return _ON_THE_SERVER[func](*args, **kwargs)
        if isinstance(self, RemoteTensor):
            result = self._without_download(func, name, args, kwargs)
            if result is not NotImplemented:
                return result
        return run_locally(func, args, kwargs)

    def _without_download(self, func: Any, name: str, args: tuple[Any, ...], kwargs: Any) -> Any:
        if needs_only_layout(name):
            return on_layout(func, self, args[1:], kwargs)
        if name == "detach":
            return self.data
        if name in CONVERSIONS and not kwargs.get("copy"):
            example = torch.empty(0, dtype=self.dtype, device=self.device)
            return self._converted(func(example, *args[1:], **kwargs))
        is_write = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if is_write and getattr(func, "__module__", "") != "torch.nn.init":
            self._check_untracked()
        if name in _RESHAPES:
            self.data = func(self.data.clone(), *args[1:], **kwargs)
            return self
        if not self.shape:
            return NotImplemented
        if name in FILLS:
            return self._filled(FILLS[name](*args, **kwargs))
        if name == "copy_" and len(args) > 1:
            return self._copied(args[1])
        if name == "__getitem__":
            return self._indexed(args[1])
        if name == "__setitem__":
            return self._assigned(args[1], args[2])
        return NotImplemented

    def _is_tracked(self) -> bool:
        return self.requires_grad and torch.is_grad_enabled()

    def _check_untracked(self) -> None:
        if self._is_tracked():
            raise RuntimeError(
                "a leaf Variable that requires grad is being used in an in-place operation. Write "
                "to it under torch.no_grad()."
            )

    def _check_is_no_view(self) -> None:
        values = self._contents
        if not (isinstance(self, torch.nn.Parameter) or values.state or values.is_spare):
            raise RuntimeError(
                f"A view of {values} cannot get other storage or strides. Do that to the "
                "parameter itself, or to a clone() of the view."
            )

    def _converted(self, example: torch.Tensor) -> Any:
        if (example.dtype, example.device) == (self.dtype, self.device):
            return self
        if example.is_meta:
            return example.new_empty(self.shape)
        if self._is_tracked():
            return NotImplemented
        if example.dtype == self.dtype:  # Only the anchor moves.
            return RemoteTensor._over(self._contents, example.device)
        if may_pull(self._contents.nbytes) or example.dtype not in _TRAINABLE:
            return NotImplemented
        return RemoteTensor._over(self._contents.copy(example.dtype), example.device)

    def _filled(self, fill: Fill | None) -> Any:
        if fill is None or self.dtype not in _TRAINABLE:
            return NotImplemented
        if not all(abs(number) <= _LARGEST_FILL for number in fill.options.values()):
            return NotImplemented
        self._contents.check_not_resumed()
        self._contents.fill(fill.init, fill.draw_seed(), **fill.options)
        return self

    def _copied(self, source: Any) -> Any:
        if not isinstance(source, torch.Tensor):
            return NotImplemented
        self._contents.check_not_resumed()
        _rebinding.copy_into(self._contents, source)
        return self

    def _indexed(self, index: Any) -> Any:
        split = self._split(index)
        return NotImplemented if split is None else self._fetch(split[0])[split[1]]

    def _assigned(self, index: Any, new: Any) -> Any:
        split = self._split(index)
        if split is None:
            is_all = index is ... or (isinstance(index, slice) and index == slice(None))
            if is_all and self._copied(new) is self:
                return None
            return NotImplemented
        if len(split[0]) == self.shape[0]:
            self._contents.check_not_resumed()
        rows = self._fetch(split[0]).clone()
        rows[split[1]] = new
        self._contents.write(rows, runs_of(split[0]))
        return None

    def _split(self, index: Any) -> tuple[range | _wire.Array, tuple[Any, ...]] | None:
        split = split_index(index, self.shape[0])
        is_table = len(self.shape) == 2 and not self._contents.state and self.dtype in _TRAINABLE
        if split is None or is_table or (isinstance(split[0], range) and not self._is_tracked()):
            return split
        return None

    def _as_local(self) -> torch.Tensor:
        return self._fetch(None)

    def _fetch(self, rows: range | _wire.Array | None) -> torch.Tensor:
        """All rows, or some. Writes to the result count, unless they are listed one by one."""
        values = self._contents
        size = (
            values.nbytes
            if rows is None
            else len(rows) * math.prod(values.shape[1:]) * self.dtype.itemsize
        )
        instead = "index the rows that are needed, or use pull() and push(), which have no limit"
        check_pull(size, str(values), instead)
        if isinstance(rows, np.ndarray):
            return call_all([Call("embedding", {"input": rows, "weight": self})])[0].to(self.device)
        if self._is_tracked() and not values.state:
            call, _ = identity(self, values, None if rows is None else np.array(rows, np.int64))
            tracked = call_all([call])[0]
            return Mirror.of(Download(values, rows, tracked.detach()), tracked)
        with torch.inference_mode(False):
            return Mirror.of(Download(values, rows, values.read(rows).to(self.device)))

    def _convert_in_place(self, example: torch.Tensor) -> None:
        """To the type and device of `example`, as a module's `to` does."""
        if example.dtype != self.dtype:
            _rebinding.cast(self._account, example.dtype)
        self._move_anchor(example.device)
        gradient = self._account.gradient
        if gradient is not None and gradient.local is not None:
            dtype = self.dtype if gradient.is_own else torch.float32
            gradient.local = gradient.local.to(self.device, dtype)

    def _move_anchor(self, device: torch.device) -> None:
        if device != self.device:
            self._clear_anchor_grad()
            self._stand_in = None
            with unguarded():
                torch.Tensor.data.__set__(self, anchor(device))  # type: ignore[attr-defined]

    def _clear_anchor_grad(self) -> None:
        """Autograd and DDP keep a zero there."""
        with unguarded():
            torch.Tensor.grad.__set__(self, None)  # type: ignore[union-attr]
