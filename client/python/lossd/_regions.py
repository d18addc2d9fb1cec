"""Memory that is shared with a server on the same host. docs/shared-memory.md has the protocol."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import logging
import mmap
import os
import secrets
import select
import socket
import struct
import sys
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lossd._cuda import Block, Gpu
from lossd._errors import Error
from lossd._wire import Array

_MOST_BORROWED = 64
_MOST_IDLE = 8
_MOST_ALLOCATED = 64
_KEY_BYTES = 32
_LEAST_GPU_BYTES = 2 << 20  # CUDA maps no less.
_SECONDS_FOR_A_GPUS_PROOF = 10  # The server's driver may first wait for a long kernel.
_SECONDS_AFTER_A_GPUS_FAILURE = 30
_GOES_THROUGH_THE_HOST = (
    "cuda:%d shares no memory with lossd for now, and goes through the host: %s"
)

_log = logging.getLogger("lossd")


@dataclass(frozen=True, eq=False)
class Loan:
    """The region goes back to its pool when the last view of a host's `memory` has gone, or for a
    GPU's when this has.
    """

    key: str
    memory: Array | Block


class _Region:
    def __init__(self, path: str, authorization: str, size: int, gpu: Gpu | None) -> None:
        self.gpu = gpu
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        weakref.finalize(self, self._socket.close).atexit = False
        self._socket.settimeout(_SECONDS_FOR_A_GPUS_PROOF if gpu else 1)
        self._socket.connect(path)
        # Where the server shares no memory, another user could take the name, and so the token.
        peer = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", peer)[1] != Path(path).with_suffix("").stat().st_uid:
            raise PermissionError
        self.memory = (
            self._share_gpus(authorization, size, gpu)
            if gpu
            else self._share_hosts(authorization, size)
        )
        self.size = self.memory.size if isinstance(self.memory, Block) else size

    def _share_hosts(self, authorization: str, size: int) -> mmap.mmap:
        import fcntl  # Windows has none.

        flags = os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
        with os.fdopen(os.memfd_create("lossd", flags), "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, size)
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
            memory = mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            self._offer(authorization, file.fileno())
        return memory

    def _share_gpus(self, authorization: str, size: int, gpu: Gpu) -> Block:
        """The server must find a pattern at each end, and leave the key there."""
        block, file = gpu.export(size)
        ends = block.address, block.address + block.size - _KEY_BYTES
        pattern = secrets.token_hex(_KEY_BYTES // 2)
        text = ctypes.create_string_buffer(pattern.encode(), _KEY_BYTES)
        try:
            for end in ends:
                gpu.upload(end, ctypes.addressof(text), _KEY_BYTES)
            self._offer(f"{authorization}\ncuda {gpu.uuid()} {block.size} {pattern}", file)
        finally:
            os.close(file)
        for end in ends:
            gpu.download(ctypes.addressof(text), end, _KEY_BYTES)
            if text.raw != self.key.encode():
                raise ConnectionRefusedError
        return block

    def _offer(self, text: str, file: int) -> None:
        socket.send_fds(self._socket, [text.encode()], [file])
        self.key = self._socket.recv(256).decode()
        if not self.key:
            raise ConnectionRefusedError

    def lend(self) -> Loan:
        if not isinstance(self.memory, Block):
            return Loan(self.key, np.frombuffer(self.memory, np.uint8))
        if self.memory.is_exposed:  # Kernels may still be reading results that were dropped.
            self.memory.gpu.wait_for_every_stream()
            self.memory.is_exposed = False
        return Loan(self.key, self.memory)

    def has_ended(self) -> bool:
        watch = select.poll()
        watch.register(self._socket, select.POLLIN)
        return bool(watch.poll(0))


class Regions:
    """Keeps regions for later requests, since a new one costs more than a stream.

    It is thread-safe without a lock, which the garbage collector could run into.
    """

    def __init__(self, target: str, authorization: str) -> None:
        is_local = target.startswith("unix:") and sys.platform == "linux"
        self._path = target.removeprefix("unix:").removeprefix("//") + ".shm" if is_local else None
        self._authorization = authorization
        self._idle: collections.deque[_Region] = collections.deque(maxlen=_MOST_IDLE)
        self._open: weakref.WeakSet[_Region] = weakref.WeakSet()
        self._allocated: dict[int, _Region] = {}  # By address.
        self._retry_at: dict[Gpu | None, float] = {}

    def close(self) -> None:
        """Results stay valid."""
        self._path = None
        self._idle.clear()
        self._allocated.clear()

    def are_offered(self, gpu: Gpu | None = None) -> bool:
        """Whether it is worth asking for one, on that GPU or else on the host."""
        path = self._path
        return (
            path is not None
            and time.monotonic() >= self._retry_at.get(gpu, 0)
            and Path(path).exists()
        )

    def allocate(self, size: int) -> Array | None:
        """Bytes that `locate` finds until their last view has gone. None as from `borrow`."""
        region = self._make(size, None) if len(self._allocated) < _MOST_ALLOCATED else None
        if region is None:
            return None
        memory = np.asarray(region.lend().memory)
        self._allocated[memory.ctypes.data] = region
        weakref.finalize(memory, self._allocated.pop, memory.ctypes.data, None).atexit = False
        return memory

    def locate(self, array: Array) -> tuple[str, int] | None:
        """The key of the region that has a C-contiguous array, and its offset there."""
        for start, region in self._allocated.copy().items():
            offset = array.ctypes.data - start
            if 0 <= offset <= region.size - array.nbytes and not region.has_ended():
                return region.key, offset
        return None

    @contextlib.contextmanager
    def borrow(self, size: int, gpu: Gpu | None = None) -> Iterator[Loan | None]:
        """None if the server shares no such memory, or no more.

        After an exception the region is not used again, since the server may still be at it.
        """
        region = self._take(max(size, _LEAST_GPU_BYTES) if gpu else size, gpu) if size else None
        if region is None:
            yield None
            return
        loan = region.lend()
        yield loan
        weakref.finalize(loan if gpu else loan.memory, self._give_back, region).atexit = False

    def _take(self, size: int, gpu: Gpu | None) -> _Region | None:
        with contextlib.suppress(IndexError):  # Another thread has taken the rest.
            for _ in range(len(self._idle)):
                region = self._idle.popleft()
                if region.has_ended():
                    continue
                if region.gpu is gpu and size <= region.size <= 2 * size:
                    return region
                self._idle.append(region)
        if len(self._open) - len(self._idle) >= _MOST_BORROWED:
            return None
        made = self._make(size + size // 8, gpu)  # The next batch may be a little larger.
        if made is not None:
            self._open.add(made)
        return made

    def _make(self, size: int, gpu: Gpu | None) -> _Region | None:
        path = self._path
        if path is None or not self.are_offered(gpu):
            return None
        try:
            return _Region(path, self._authorization, size, gpu)
        except (
            OSError,
            AttributeError,
            Error,
        ) as cause:  # Some builds of Python lack memfd_create.
            if gpu:
                if gpu not in self._retry_at:
                    _log.warning(_GOES_THROUGH_THE_HOST, gpu.ordinal, repr(cause))
                self._give_up_on(gpu)
            return None

    def _give_up_on(self, gpu: Gpu) -> None:
        self._retry_at[gpu] = time.monotonic() + _SECONDS_AFTER_A_GPUS_FAILURE
        for region in self._idle.copy():
            if region.gpu is gpu:  # It may hold the memory that a new one lacks.
                with contextlib.suppress(ValueError):
                    self._idle.remove(region)

    def _give_back(self, region: _Region) -> None:
        if self._path is not None:
            self._idle.append(region)
