"""Small helpers for PyTorch's tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch

from lossd import _wire
from lossd._cuda_array import CudaArray

F = TypeVar("F", bound=Callable[..., Any])


class Deferred(torch.Tensor):
    """A result that is computed only if it is used, as by a hook on it."""


def results_on(device: torch.device) -> int | None:
    """For a Call whose results go to that device."""
    return device.index if device.type == "cuda" and torch.version.cuda else None


def to_torch(array: _wire.Array | CudaArray, device: torch.device | str = "cpu") -> torch.Tensor:
    if isinstance(array, CudaArray):
        if isinstance(array._values, np.ndarray):
            return to_torch(array._values, device)
        # A copy is PyTorch's own to track across streams, and keeps no region.
        gpu = torch.device("cuda", array.gpu)
        tensor = torch.empty(array.shape, dtype=torch_type(array.dtype), device=gpu)
        array.copy_to(tensor.data_ptr(), torch.cuda.current_stream(gpu).cuda_stream)
        return tensor.to(device)
    if array.dtype == _wire.BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def eagerly(function: F) -> F:
    """torch.compile cannot trace an RPC, so it must run this as it is."""
    disable: Any = torch.compiler.disable
    return cast(F, disable(function))


def anchor(device: torch.device | None, value: float = torch.nan) -> torch.Tensor:
    """What a remote tensor is made of. It is NaN, so that a copy past the guards shows.

    It has five dimensions, so that autograd refuses a weight's gradient, and does not sum it.
    """
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return anchor(device, value)
    return torch.full((1,) * 5, value, dtype=torch.float32, device=device or "cpu")


@functools.cache
def torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    return cast(torch.dtype, getattr(torch, dtype.name))


def name_of(function: Any) -> str:
    """Of what __torch_function__ gets: "norm" for a call, ".grad" or ".grad=" for an attribute."""
    name: str = function.__name__
    if name not in ("__get__", "__set__", "__delete__"):
        return name
    attribute = function.__self__
    return f".{getattr(attribute, 'fget', attribute).__name__}{'' if name == '__get__' else '='}"


def map_tensors(function: Callable[[torch.Tensor], object], value: Any) -> Any:
    """Through lists, tuples and dicts, as they are in an operation's arguments and results."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, each) for each in value)
    if isinstance(value, dict):
        return {key: map_tensors(function, each) for key, each in value.items()}
    return value


# What depends only on a tensor's shape and type.
_LAYOUT = {".ndim", ".nbytes", ".itemsize", "size", "dim", "ndimension", "numel", "nelement"}
_LAYOUT |= {"element_size", "__len__", "stride", "is_contiguous", "storage_offset"}

# What says nothing of a tensor's values or size, and changes neither.
_HARMLESS = {"__dir__", "__hash__", "_has_compatible_shallow_copy_type", "get_device", "is_shared"}
_HARMLESS |= {"is_complex", "is_floating_point", "is_inference", "is_pinned", "is_conj", "is_neg"}
_HARMLESS |= {"requires_grad_", ".requires_grad=", "detach_", "retain_grad", "share_memory_"}
_HARMLESS |= {"register_post_accumulate_grad_hook"}
_VIEWS = {".T", ".mT", ".H", ".mH", ".real", ".imag", ".data", ".__cuda_array_interface__"}

CONVERSIONS = frozenset({"to", "cpu", "cuda", "float", "double", "half", "bfloat16", "type_as"})


def is_harmless(name: str) -> bool:
    is_attribute = name.startswith(".") and not name.endswith("=")
    return name in _HARMLESS or (is_attribute and name not in _VIEWS and name not in _LAYOUT)


def needs_only_layout(name: str) -> bool:
    return name in _LAYOUT or name.endswith("_like") or name.startswith("new_")


def on_layout(
    func: Any, tensor: torch.Tensor, rest: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Runs such an operation without the tensor's values."""
    if name_of(func) not in _LAYOUT:
        kwargs = kwargs | {"device": kwargs.get("device") or tensor.device}
    return func(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), *rest, **kwargs)
