"""Results on their way back from the server."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from lossd import _wire
from lossd._buffers import Buffers
from lossd._calls import Result
from lossd._resident import Resident
from lossd.v1 import compute_pb2, residents_pb2, tensor_pb2

MakeHandle = Callable[[residents_pb2.Resident], Resident]


@dataclass
class Decoder:
    """Of one response."""

    handle: MakeHandle
    buffers: Buffers
    region: _wire.Array | None = None
    pending: list[_wire.Array] = field(default_factory=list)  # Their bytes have yet to arrive.

    def results(self, response: compute_pb2.ComputeResponse) -> list[Result]:
        return [
            Result(
                self._output(proto),
                self._by_name(proto.gradients),
                self._by_name(proto.extras),
                proto.device,
                list(proto.copied),
                response.numerics_version,
                dict(proto.versions),
            )
            for proto in response.results
        ]

    def _output(self, proto: compute_pb2.CallResult) -> object:
        if proto.HasField("output"):
            return self._array(proto.output)
        return self.handle(proto.kept) if proto.HasField("kept") else None

    def _by_name(self, tensors: Sequence[compute_pb2.NamedTensor]) -> dict[str, _wire.Array]:
        return {each.name: self._array(each.tensor) for each in tensors}

    def _array(self, proto: tensor_pb2.Tensor) -> _wire.Array:
        shape, dtype = tuple(proto.shape), _wire.numpy_type(proto.dtype)
        if proto.streamed:
            memory = self.buffers.borrow(math.prod(shape) * dtype.itemsize)
            self.pending.append(np.ndarray(shape, dtype, memory))
            return self.pending[-1]
        if self.region is not None and proto.HasField("shared"):
            return np.ndarray(shape, dtype, self.region, proto.shared.offset)
        return np.ndarray(shape, dtype, bytearray(proto.data))


def size_of(result: Result) -> int:
    """What its tensors would take of a region."""
    arrays = [result.output, *result.grads.values(), *result.extras.values()]
    return sum(_wire.padded(array.nbytes) for array in arrays if isinstance(array, np.ndarray))
