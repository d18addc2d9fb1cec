"""Between Python's values and the wire's tensors and options."""

from __future__ import annotations

import contextlib
import numbers
import sys
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from lossd._cuda_array import CudaArray, view_of_interface, view_of_tensor
from lossd._errors import Error, local_error
from lossd.v1 import tensor_pb2

Array = NDArray[Any]

BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)

_WIRE_TYPES: dict[np.dtype[Any], tensor_pb2.DType.ValueType] = {
    np.dtype(name.removeprefix("D_TYPE_").lower()): number
    for name, number in tensor_pb2.DType.items()
    if number != tensor_pb2.D_TYPE_UNSPECIFIED
}
_NUMPY_TYPES = {number: dtype for dtype, number in _WIRE_TYPES.items()}
_INT64 = np.iinfo(np.int64)


def wire_type(name: str, dtype: Any) -> tensor_pb2.DType.ValueType:
    try:
        is_pytorchs = type(dtype).__module__ == "torch"
        return _WIRE_TYPES[np.dtype(str(dtype).removeprefix("torch.") if is_pytorchs else dtype)]
    except (KeyError, TypeError):
        raise local_error(
            "DTYPE_MISMATCH",
            [name],
            f"'{name}' is {dtype}, which lossd lacks.",
            "use float32, bfloat16, float16, float64, an integer type or bool.",
        ) from None


def numpy_type(dtype: tensor_pb2.DType.ValueType) -> np.dtype[Any]:
    return _NUMPY_TYPES[dtype]


def is_untyped(value: object) -> bool:
    """Whether `value` is Python numbers, which have no dtype of their own."""
    while isinstance(value, (list, tuple, range)):
        if len(value) == 0:
            return True
        value = value[0]
    return type(value) in (bool, int, float)


def to_array(name: str, value: object) -> Array:
    """A C-contiguous array in native byte order. Python's floats become float32."""
    tensor = _host_array(name, value) if _is_tensor(value) else to_tensor(name, value)
    return tensor.numpy() if isinstance(tensor, CudaArray) else tensor


def to_tensor(name: str, value: Any) -> Array | CudaArray:
    """As `to_array`, but what is on a GPU stays there."""
    if isinstance(value, CudaArray):
        return value
    if _is_tensor(value):
        torch = sys.modules["torch"]
        # A subclass may have no memory of its own, and ROCm's GPUs are called "cuda" too.
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_nested
        if is_plain and value.is_cuda and torch.version.cuda and value.layout == torch.strided:
            with contextlib.suppress(RuntimeError):  # So may what a transform has wrapped.
                return view_of_tensor(torch, value, numpy_type(wire_type(name, value.dtype)))
        return _host_array(name, value)
    try:
        view = view_of_interface(value)
    except AttributeError:
        return _host_array(name, value)
    except (TypeError, ValueError, RuntimeError, KeyError) as cause:
        message = f"'{name}' cannot be read from its GPU: {cause}."
        fix = "pass a C-contiguous array of numbers."
        with contextlib.suppress(Error):  # Its library may bring it to the host.
            return _host_array(name, value)
        raise local_error("MALFORMED_TENSOR", [name], message, fix) from None
    wire_type(name, view.dtype)
    return view


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # Never imported for a program that does not use it.
    return torch is not None and isinstance(value, torch.Tensor)


def _host_array(name: str, value: object) -> Array:
    if isinstance(value, str):
        fix = f"for a resident, pass client.get({value[:60]!r})."
        raise local_error("DTYPE_MISMATCH", [name], f"'{name}' is a string, not a tensor.", fix)
    if np.ma.isMaskedArray(value):
        message = f"'{name}' is a masked array, whose mask would be lost."
        raise local_error("MALFORMED_TENSOR", [name], message, "call .filled() on it.")
    try:
        array = _as_array(value)
    except (TypeError, ValueError, RuntimeError) as cause:
        raise local_error(
            "MALFORMED_TENSOR",
            [name],
            f"'{name}' cannot be made an array: {cause}",
            "pass a dense array or tensor that holds its values, or lists of equal lengths.",
        ) from None
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if dtype == np.float64 and is_untyped(value):
        dtype = np.dtype(np.float32)
    wire_type(name, dtype)
    return np.asarray(array, dtype=dtype, order="C")


def _as_array(value: Any) -> Array:
    if not _is_tensor(value):
        return np.asarray(value)
    torch = sys.modules["torch"]
    if value.dtype == torch.bfloat16:
        return np.asarray(value.detach().view(torch.int16).numpy(force=True)).view(BFLOAT16)
    return np.asarray(value.numpy(force=True))


def bytes_of(array: Array) -> memoryview:
    """A view of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def padded(size: int) -> int:
    """What a tensor takes of a shared region."""
    return -(-size // 256) * 256


def encode_tensor(array: Array | CudaArray, proto: tensor_pb2.Tensor, *, streamed: bool) -> None:
    proto.Clear()
    proto.dtype = _WIRE_TYPES[array.dtype]
    proto.shape.extend(array.shape)
    if streamed:
        proto.streamed = True
    else:
        proto.data = np.asarray(array).tobytes()


def encode_options(options: Mapping[str, object]) -> dict[str, tensor_pb2.Value]:
    return {name: _encode_value(name, value) for name, value in options.items()}


def _encode_value(name: str, value: Any) -> tensor_pb2.Value:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if value is None:
        return tensor_pb2.Value()
    if isinstance(value, bool):
        return tensor_pb2.Value(bool_value=value)
    if isinstance(value, str):
        return tensor_pb2.Value(string_value=value)
    if isinstance(value, numbers.Integral):
        if _INT64.min <= int(value) <= _INT64.max:
            return tensor_pb2.Value(int_value=int(value))
    elif isinstance(value, numbers.Real):
        return tensor_pb2.Value(float_value=float(value))
    raise local_error(
        "INVALID_OPTION",
        [name],
        f"'{name}' is this {type(value).__name__}, which no option takes: {repr(value)[:60]}",
        "pass a bool, an int64, a float, a string or None; tensors go among the arguments.",
    )


def decode_value(proto: tensor_pb2.Value) -> object:
    kind = proto.WhichOneof("kind")
    return getattr(proto, kind) if kind else None
