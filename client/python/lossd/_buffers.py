"""Memory for streamed results, which is used again: faulting it in costs more than filling it."""

from __future__ import annotations

import collections
import contextlib
import weakref

import numpy as np

from lossd._wire import Array

_LEAST_KEPT_BYTES = 1 << 20
_MOST_IDLE = 8
_MOST_IDLE_BYTES = 1 << 30


class Buffers:
    """Thread-safe without a lock, which the garbage collector could run into."""

    def __init__(self) -> None:
        self._idle: collections.deque[Array] = collections.deque(maxlen=_MOST_IDLE)

    def close(self) -> None:
        """Results stay valid."""
        self._idle = collections.deque(maxlen=0)

    def borrow(self, size: int) -> Array:
        """`size` bytes, which come back when the last view of them has gone."""
        if not _LEAST_KEPT_BYTES <= size <= _MOST_IDLE_BYTES:
            return np.empty(size, np.uint8)
        block = self._take(size)
        # Through a memoryview, so that later views keep this array and not the block.
        loan = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(loan, self._give_back, block).atexit = False
        return loan

    def _take(self, size: int) -> Array:
        with contextlib.suppress(IndexError):  # Another thread has taken the rest.
            for _ in range(len(self._idle)):
                block = self._idle.popleft()
                if size <= len(block) <= 2 * size:
                    return block
                self._idle.append(block)
        # The next batch may be a little larger.
        return np.empty(min(size + size // 8, _MOST_IDLE_BYTES), np.uint8)

    def _give_back(self, block: Array) -> None:
        self._idle.append(block)
        with contextlib.suppress(IndexError):
            while sum(map(len, self._idle.copy())) > _MOST_IDLE_BYTES:
                self._idle.popleft()
