"""Memory that is shared with a server on the same host. docs/shared-memory.md has the protocol."""

from __future__ import annotations

import collections
import contextlib
import mmap
import os
import select
import socket
import struct
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lossd._wire import Array

_MOST_BORROWED = 64
_MOST_IDLE = 8


@dataclass(frozen=True)
class Loan:
    """The region goes back to its pool when the last view of `array` has gone."""

    key: str
    array: Array


class _Region:
    def __init__(self, path: str, authorization: str, size: int) -> None:
        import fcntl  # Windows has none.

        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        weakref.finalize(self, self._socket.close).atexit = False
        self._socket.settimeout(1)
        self._socket.connect(path)
        # Where the server shares no memory, another user could take the name, and so the token.
        peer = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", peer)[1] != Path(path).with_suffix("").stat().st_uid:
            raise PermissionError
        flags = os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
        with os.fdopen(os.memfd_create("lossd", flags), "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, size)
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
            self.memory = mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            socket.send_fds(self._socket, [authorization.encode()], [file.fileno()])
        self.key = self._socket.recv(256).decode()
        if not self.key:
            raise ConnectionRefusedError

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

    def close(self) -> None:
        """Results stay valid."""
        self._path = None
        self._idle.clear()

    @contextlib.contextmanager
    def borrow(self, size: int) -> Iterator[Loan | None]:
        """None if the server shares no memory, or no more.

        After an exception the region is not used again, since the server may still be at it.
        """
        region = self._take(size) if size else None
        if region is None:
            yield None
            return
        loan = Loan(region.key, np.frombuffer(region.memory, np.uint8))
        yield loan
        weakref.finalize(loan.array, self._give_back, region).atexit = False

    def _take(self, size: int) -> _Region | None:
        with contextlib.suppress(IndexError):  # Another thread has taken the rest.
            for _ in range(len(self._idle)):
                region = self._idle.popleft()
                if region.has_ended():
                    continue
                if size <= len(region.memory) <= 2 * size:
                    return region
                self._idle.append(region)
        path = self._path
        if path is None or len(self._open) - len(self._idle) >= _MOST_BORROWED:
            return None
        try:
            # The next batch may be a little larger.
            region = _Region(path, self._authorization, size + size // 8)
        except (OSError, AttributeError):  # Some builds of Python lack memfd_create.
            return None
        self._open.add(region)
        return region

    def _give_back(self, region: _Region) -> None:
        if self._path is not None:
            self._idle.append(region)
