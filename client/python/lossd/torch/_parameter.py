"""The parameter that stands for a resident."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NoReturn, cast

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lossd._resident import Resident
from lossd.torch._ddp import watch_ddp
from lossd.torch._gradient import RemoteGradient
from lossd.torch._tensors import CONVERSIONS, anchor, is_harmless, name_of, to_torch, unguarded

if TYPE_CHECKING:
    from lossd.torch._trainee import Trainee

_LAYOUT = {".shape", ".ndim", ".dtype", ".nbytes", ".itemsize", "size", "dim", "ndimension"}
_LAYOUT |= {"numel", "nelement", "element_size", "__len__"}


class RemoteTensor(torch.Tensor):
    """A resident where PyTorch wants a tensor, as from `weight.detach()`.

    It is one element, which anchors autograd and DDP. It gives the resident's shape and type, and
    refuses whatever would take that element for the values.
    """

    resident: Resident
    # What `.grad` gives. Autograd and DDP keep a zero of their own, and may replace it.
    _gradient: RemoteGradient | None = None

    def __new__(cls, resident: Resident, device: torch.device | None = None) -> RemoteTensor:
        self = torch.Tensor._make_subclass(cls, anchor(device))
        self.resident = resident
        return self

    def pull(self) -> torch.Tensor:
        """Downloads the values."""
        return to_torch(self.resident.numpy())

    def push(self, values: torch.Tensor) -> None:
        """Overwrites the values, as `copy_` would."""
        self.resident.write(torch.as_tensor(values).to(self.dtype))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.resident}, requires_grad={self.requires_grad})"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            f"{self} cannot be pickled. Save the state_dict() of a module of lossd.torch.nn that "
            "holds it, or what its pull() returns."
        )

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        self: Any = args[0] if args else None
        rest = args[1:]
        if func in (torch.autograd.grad, torch.autograd.backward) and not isinstance(self[0], cls):
            with unguarded():
                return func(*args, **kwargs)
        if isinstance(self, RemoteTensor):
            if name in _LAYOUT:
                return func(self._empty(self.resident.shape, "meta"), *rest, **kwargs)
            if name == ".grad" and self._gradient is not None:
                return self._gradient
            if name == ".grad=" and (not rest or rest[0] is None):  # Nothing, for `del`.
                self._gradient = None
                with unguarded():
                    return func(*args)
            if name == ".grad=" and rest[0] is self._gradient:
                return None
            if name in (".data", "detach"):
                return RemoteTensor(self.resident, self.device)
            if name in CONVERSIONS:
                return self._converted(func(self._empty((), self.device), *rest, **kwargs))
            if is_harmless(name) or (name == ".data=" and self._stands_for_the_same(*rest)):
                with unguarded():
                    return func(*args, **kwargs)
        raise RuntimeError(
            f"{name} cannot be used on a remote parameter, whose values are on the server. Read "
            "them with .pull(), and set them with .push(values). Compute with lossd.torch.nn or "
            "lossd.torch.functional, and train with an optimizer of lossd.torch.optim."
        )

    def _empty(self, shape: tuple[int, ...], device: object) -> torch.Tensor:
        dtype = getattr(torch, self.resident.dtype.name)
        return torch.empty(shape, dtype=dtype, device=str(device))

    def _converted(self, example: torch.Tensor) -> RemoteTensor:
        """Only the anchor moves, and so the device that results return to."""
        if example.dtype != self.dtype:
            raise RuntimeError(
                f"{self} cannot be cast to {example.dtype}. Make its module with that dtype."
            )
        if example.device == self.device:
            return self
        if self.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{self} stays on the server. Move its module with .place(device).")
        return RemoteTensor(self.resident, example.device)

    def _stands_for_the_same(self, other: object = None) -> bool:
        return isinstance(other, RemoteTensor) and other.resident is self.resident


class RemoteParameter(RemoteTensor, torch.nn.Parameter):
    """A parameter whose values and gradient are on the server, in `resident`."""

    _trainee: Trainee | None  # Of the last optimizer that was given it.

    def __new__(cls, resident: Resident, requires_grad: bool = True) -> RemoteParameter:
        if not isinstance(resident, Resident):
            raise TypeError(f"Pass a Resident, as from client.put(), not {type(resident)}.")
        _watch_pytorch()
        self = cast(RemoteParameter, RemoteTensor.__new__(cls, resident))
        self._trainee = None
        self.requires_grad = requires_grad
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> RemoteParameter:
        """An unnamed copy in the same layout, whose values pass through this process."""
        resident = self.resident
        copy = resident._client.put(None, self.pull(), origin=resident.origin, **resident._beside())
        return RemoteParameter(copy._deleted_with_handle(), self.requires_grad)


def _refuse_stock_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if hasattr(optimizer, "_trainee"):
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(parameter, RemoteParameter) and parameter.requires_grad:
                raise RuntimeError(
                    f"{type(optimizer).__name__} cannot update {parameter}. Use SGD, Adagrad, "
                    "RowwiseAdagrad or AdamW of lossd.torch.optim, which take local ones too."
                )


@functools.cache
def _watch_pytorch() -> None:
    """Global hooks, which a program without remote parameters is spared."""
    register_optimizer_step_pre_hook(_refuse_stock_optimizer)
    watch_ddp()
    # torch.compile then breaks its graph at one, and does not ask it for its values.
    torch._dynamo.config.nontraceable_tensor_subclasses |= {
        RemoteTensor,
        RemoteParameter,
        RemoteGradient,
    }
