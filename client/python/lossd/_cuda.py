"""What sharing a GPU's memory needs of CUDA's driver, which is loaded when it is first used."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable

from lossd._errors import Error, local_error

_LIBRARY = "libcuda.so.1"

# As cuda.h has them.
_PINNED = _ON_A_DEVICE = _FILE_DESCRIPTOR = 1
_READ_AND_WRITE = 3
_DEVICE_ORDINAL = 9
_AllocationProperties = ctypes.c_int * 8
_Access = ctypes.c_int * 3


def _failure(problem: str) -> Error:
    fix = "check this process's GPU and its driver, or pass arrays in the host's memory."
    return local_error("DEVICE_FAILED", [], f"in the client, {problem}.", fix)


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError:
        raise _failure(f"CUDA's driver, {_LIBRARY}, cannot be loaded") from None
    if code := library.cuInit(0):
        raise _failure(f"CUDA does not start (error {code})")
    return library


def _call(name: str, *arguments: object) -> None:
    """Every integer goes in a register of its own, so 64 bits suit them all."""
    function = getattr(_driver(), name, None)
    if function is None:
        raise _failure(f"CUDA's driver is too old to have {name}")
    if code := function(*(ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)):
        raise _failure(f"{name} gave CUDA error {code}")


class Gpu:
    """A GPU's primary context, which PyTorch and CuPy use too. A stream is a cudaStream_t."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._device, self._context = ctypes.c_int(), ctypes.c_void_p()
        _call("cuDeviceGet", ctypes.byref(self._device), ordinal)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), self._device)

    def uuid(self) -> str:
        """Unlike the ordinal, it is the same in every process."""
        uuid = ctypes.create_string_buffer(16)
        _call("cuDeviceGetUuid_v2", uuid, self._device)
        return uuid.raw.hex()

    def call(self, name: str, *arguments: object) -> None:
        """Leaves the thread's own context as it was."""
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            _call(name, *arguments)
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        """Within this GPU. It is only queued."""
        if size:
            self.call("cuMemcpyDtoDAsync_v2", to, source, size, stream)

    def upload(self, to: int, source: int, size: int, stream: int = 0) -> None:
        if size:
            self.call("cuMemcpyHtoDAsync_v2", to, source, size, stream)
            self.wait(stream)

    def download(self, to: int, source: int, size: int, stream: int = 0) -> None:
        if size:
            self.call("cuMemcpyDtoHAsync_v2", to, source, size, stream)
            self.wait(stream)

    def wait(self, stream: int) -> None:
        self.call("cuStreamSynchronize", stream)

    def wait_for_every_stream(self) -> None:
        self.call("cuCtxSynchronize")

    def allocate(self, size: int) -> Block:
        address = self._fetch("cuMemAlloc_v2", max(size, 1))
        return self._owned(address, size, lambda: self.call("cuMemFree_v2", address))

    def export(self, size: int) -> tuple[Block, int]:
        """At least `size` bytes, and a file descriptor from which another process can map them."""
        properties = _AllocationProperties(_PINNED, _FILE_DESCRIPTOR, _ON_A_DEVICE, self.ordinal)
        size += -size % self._fetch("cuMemGetAllocationGranularity", properties, 0)
        with contextlib.ExitStack() as undo:
            handle = self._fetch("cuMemCreate", size, properties, 0)
            try:
                address = self._fetch("cuMemAddressReserve", size, 0, 0, 0)
                undo.callback(self.call, "cuMemAddressFree", address, size)
                self.call("cuMemMap", address, size, 0, handle, 0)
                undo.callback(self.call, "cuMemUnmap", address, size)
                access = _Access(_ON_A_DEVICE, self.ordinal, _READ_AND_WRITE)
                self.call("cuMemSetAccess", address, size, access, 1)
                file = ctypes.c_int(-1)
                self.call(
                    "cuMemExportToShareableHandle", ctypes.byref(file), handle, _FILE_DESCRIPTOR, 0
                )
            finally:
                self.call("cuMemRelease", handle)  # Only mappings then keep the memory.
            return self._owned(address, size, undo.pop_all().close), file.value

    def _fetch(self, name: str, *arguments: object) -> int:
        """For a function that writes 64 bits to its first argument."""
        value = ctypes.c_uint64()
        self.call(name, ctypes.byref(value), *arguments)
        return value.value

    def _owned(self, address: int, size: int, free: Callable[[], None]) -> Block:
        def release() -> None:
            with contextlib.suppress(Error):  # What a failed GPU holds goes with the process.
                self.wait_for_every_stream()
                free()

        block = Block(self, address, size)
        weakref.finalize(block, release).atexit = False
        return block


class Block:
    """Memory on a GPU, whose bytes are ready for what is queued on `stream`."""

    def __init__(self, gpu: Gpu, address: int, size: int, stream: int = 0) -> None:
        self.gpu, self.address, self.size, self.stream = gpu, address, size, stream
        # Whether another library has had its address, and so may be using it on any stream.
        self.is_exposed = False


@functools.cache
def open_gpu(ordinal: int) -> Gpu:
    return Gpu(ordinal)


def has_gpu(ordinal: int) -> bool:
    return bool(_driver().cuDeviceGet(ctypes.byref(ctypes.c_int()), ordinal) == 0)


def gpu_holding(address: int) -> Gpu | None:
    ordinal, pointer = ctypes.c_int(), ctypes.c_uint64(address)
    if _driver().cuPointerGetAttribute(ctypes.byref(ordinal), _DEVICE_ORDINAL, pointer):
        return None
    return open_gpu(ordinal.value)
