"""Arrays in a GPU's memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lossd._cuda import Block, Gpu, gpu_holding, open_gpu


class CudaArray:
    """A C-contiguous result on the GPU that `results_on` named. Other libraries view it through
    __cuda_array_interface__, as in `cupy.asarray(array)`. It stays valid while it has a view.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        gpu: Gpu,
        values: Block | NDArray[Any],
        offset: int = 0,
        keeper: object = None,
    ) -> None:
        """Values that came through the host go to the GPU only when they are needed there."""
        self.shape, self.dtype = shape, dtype
        self._gpu, self._values, self._offset, self._keeper = gpu, values, offset, keeper

    @property
    def gpu(self) -> int:
        """The GPU's number in this process."""
        return self._gpu.ordinal

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def numpy(self) -> NDArray[Any]:
        """A copy in the host's memory."""
        if isinstance(self._values, np.ndarray):
            return self._values.copy()
        array = np.empty(self.shape, self.dtype)
        source = self._values.address + self._offset
        self._gpu.download(array.ctypes.data, source, self.nbytes, self._values.stream)
        return array

    def copy_to(self, address: int, stream: int = 0) -> None:
        """Copies it to `nbytes` of the same GPU, after the work on that stream, and waits."""
        self._queue_copy(address, stream)
        self._gpu.wait(stream)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        if isinstance(self._values, np.ndarray):
            self._values = self._copied()
        self._values.is_exposed = True
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self._values.address + self._offset if self.nbytes else 0, False),
            "strides": None,
            "stream": None,
        }

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype)

    def __float__(self) -> float:
        return float(self.numpy().item())

    def __deepcopy__(self, memo: object) -> CudaArray:
        return snapshot_of(self)

    def __repr__(self) -> str:
        return f"CudaArray({self.dtype}{list(self.shape)}, gpu={self.gpu})"

    @property
    def _stream(self) -> int:
        return 0 if isinstance(self._values, np.ndarray) else self._values.stream

    def _queue_copy(self, address: int, stream: int) -> None:
        if isinstance(self._values, np.ndarray):
            self._gpu.upload(address, self._values.ctypes.data, self.nbytes, stream)
        else:
            self._gpu.copy(address, self._values.address + self._offset, self.nbytes, stream)

    def _copied(self) -> Block:
        block = self._gpu.allocate(self.nbytes)
        self.copy_to(block.address, self._stream)
        return block


def snapshot_of(array: CudaArray) -> CudaArray:
    return CudaArray(array.shape, array.dtype, array._gpu, array._copied())


def view_of_tensor(torch: Any, tensor: Any, dtype: np.dtype[Any]) -> CudaArray:
    """PyTorch's own interface has no bfloat16, and names no stream."""
    dense = tensor.detach().resolve_neg().contiguous()
    gpu, stream = open_gpu(dense.device.index), torch.cuda.current_stream(dense.device).cuda_stream
    block = Block(gpu, dense.data_ptr(), dense.numel() * dtype.itemsize, stream)
    return CudaArray(tuple(dense.shape), dtype, gpu, block, keeper=dense)


def view_of_interface(owner: Any) -> CudaArray | NDArray[Any]:
    """Raises ValueError if it cannot be copied as it lies."""
    interface = owner.__cuda_array_interface__
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return np.empty(shape, dtype)
    if interface.get("mask") is not None or not dtype.isnative or dtype.kind == "V":
        raise ValueError("it has a mask, or its type is not a native number")
    for axis, stride in enumerate(interface.get("strides") or ()):
        if shape[axis] > 1 and stride != math.prod(shape[axis + 1 :]) * dtype.itemsize:
            raise ValueError("it is not C-contiguous")
    address = interface["data"][0]
    gpu = gpu_holding(address)
    if gpu is None:
        raise ValueError("CUDA's driver does not know its address")
    block = Block(gpu, address, size, interface.get("stream") or 0)
    return CudaArray(shape, dtype, gpu, block, keeper=owner)
