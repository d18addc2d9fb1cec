"""Results on their way back from the server."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lossd import _wire
from lossd._buffers import Buffers
from lossd._calls import Result
from lossd._cuda import Block, Gpu
from lossd._cuda_array import CudaArray
from lossd._regions import Loan
from lossd._resident import Resident
from lossd.v1 import compute_pb2, residents_pb2, tensor_pb2

MakeHandle = Callable[[residents_pb2.Resident], Resident]


@dataclass
class Decoder:
    """Of one response."""

    handle: MakeHandle
    buffers: Buffers
    gpus: Sequence[Gpu | None]  # Where each call's results are wanted.
    region: Loan | None = None
    pending: list[_wire.Array] = field(default_factory=list)  # Their bytes have yet to arrive.
    copies: bool = False  # Else results view a region of the host.

    def results(self, response: compute_pb2.ComputeResponse) -> list[Result]:
        return [
            Result(
                self._output(proto, gpu),
                self._by_name(proto.gradients, gpu),
                self._by_name(proto.extras, gpu),
                proto.device,
                list(proto.copied),
                response.numerics_version,
                dict(proto.versions),
            )
            for proto, gpu in zip(response.results, self.gpus, strict=False)
        ]

    def _output(self, proto: compute_pb2.CallResult, gpu: Gpu | None) -> object:
        if proto.HasField("output"):
            return self._tensor(proto.output, gpu)
        return self.handle(proto.kept) if proto.HasField("kept") else None

    def _by_name(
        self, tensors: Sequence[compute_pb2.NamedTensor], gpu: Gpu | None
    ) -> dict[str, Any]:
        return {each.name: self._tensor(each.tensor, gpu) for each in tensors}

    def _tensor(self, proto: tensor_pb2.Tensor, gpu: Gpu | None) -> _wire.Array | CudaArray:
        shape, dtype = tuple(proto.shape), _wire.numpy_type(proto.dtype)
        memory = self.region.memory if self.region and proto.HasField("shared") else None
        if isinstance(memory, Block):
            shared = CudaArray(shape, dtype, memory.gpu, memory, proto.shared.offset, self.region)
            if memory.gpu is gpu:
                return shared
            array = shared.numpy()
        elif memory is not None:
            array = np.ndarray(shape, dtype, memory, proto.shared.offset)
            array = array.copy() if self.copies else array
        elif proto.streamed:
            array = np.ndarray(shape, dtype, self.buffers.borrow(math.prod(shape) * dtype.itemsize))
            self.pending.append(array)
        else:
            array = np.ndarray(shape, dtype, bytearray(proto.data))
        return array if gpu is None else CudaArray(shape, dtype, gpu, array)


def size_of(result: Result) -> int:
    """Of its tensors, in bytes."""
    values = [result.output, *result.grads.values(), *result.extras.values()]
    return sum(value.nbytes for value in values if isinstance(value, (np.ndarray, CudaArray)))


def shared_bytes(response: compute_pb2.ComputeResponse) -> int:
    """What its tensors take of their region."""
    named = [each.tensor for r in response.results for each in (*r.gradients, *r.extras)]
    return sum(
        _wire.padded(math.prod(tensor.shape) * _wire.numpy_type(tensor.dtype).itemsize)
        for tensor in [*named, *(result.output for result in response.results)]
        if tensor.HasField("shared")
    )
