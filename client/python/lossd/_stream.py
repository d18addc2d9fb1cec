"""One call of an RPC that carries tensors."""

from __future__ import annotations

import functools
import itertools
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from google.protobuf.message import Message

from lossd._errors import local_error
from lossd._wire import Array, bytes_of

_CHUNK_BYTES = 1 << 20
_CHUNK_TAG = 2 << 3 | 2  # Every stream message has `bytes chunk = 2`.

R = TypeVar("R")


class Stream:
    """`start(messages)` makes the call. It must be closed."""

    def __init__(self, start: Callable[[Iterator[bytes]], Any], target: str) -> None:
        _let_malloc_keep_chunks()
        self._target = target
        self._outgoing: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self._responses = start(itertools.chain.from_iterable(iter(self._outgoing.get, None)))

    def close(self) -> None:
        self._responses.cancel()  # Only matters if it was interrupted.
        self._outgoing.put(None)

    def write(self, message: Message) -> None:
        self._outgoing.put([message.SerializeToString()])

    def read(self) -> bytes:
        return bytes(next(self._responses, b""))

    def finish(
        self, header: Message, arrays: Sequence[Array], decode: Callable[[bytes, list[Array]], R]
    ) -> R:
        """Sends a header and the bytes of `arrays`.

        `decode` gets the response's header, and lists the arrays that its chunks are to fill.
        """
        self._outgoing.put(_messages(header, arrays))
        self._outgoing.put(None)
        pending: list[Array] = []
        result = decode(self.read(), pending)
        self._fill(pending)
        return result

    def _fill(self, arrays: list[Array]) -> None:
        targets = [bytes_of(array) for array in reversed(arrays) if array.size]
        surplus = False
        for message in self._responses:
            chunk = _chunk_of(message)
            while chunk and targets:
                target = targets.pop()
                count = min(len(chunk), len(target))
                target[:count] = chunk[:count]
                chunk = chunk[count:]
                if count < len(target):
                    targets.append(target[count:])
            surplus |= len(chunk) > 0
        if targets or surplus:
            problem = f"the response from {self._target} is malformed."
            raise local_error("INTERNAL", [], problem, "")


@functools.cache
def _let_malloc_keep_chunks() -> None:
    """gRPC's copies of chunks come from malloc, which would hand them back to the system at once,
    to be faulted in again. But glibc keeps twice the largest block that it has seen freed.
    """
    bytes(16 * _CHUNK_BYTES)


# Chunks are framed by hand, because a Protobuf message would copy each of them twice more.


def _messages(header: Message, arrays: Sequence[Array]) -> Iterator[bytes]:
    yield header.SerializeToString()
    for array in arrays:
        data = bytes_of(array)
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = data[start : start + _CHUNK_BYTES]
            yield b"".join((_chunk_prefix(len(chunk)), chunk))


def _chunk_prefix(length: int) -> bytes:
    prefix = [_CHUNK_TAG]
    while length >= 0x80:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*prefix, length])


def _chunk_of(message: bytes) -> memoryview:
    last_of_length = 1
    while message[last_of_length] >= 0x80:
        last_of_length += 1
    return memoryview(message)[last_of_length + 1 :]
