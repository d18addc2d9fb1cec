"""What the server has lately answered to previews, each of which costs a round trip."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterable

from lossd.v1 import compute_pb2

_MOST_KEPT = 256
# A resident that is cut anew changes the answer.
_SECONDS_KEPT = 10


class Previews:
    """The bytes of a region for the results, by any key. Thread-safe."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, tuple[float, int]] = {}

    def recall(self, key: Hashable) -> int | None:
        until, size = self._answers.get(key, (0.0, None))
        return size if time.monotonic() < until else None

    def keep(self, keys: Iterable[Hashable], size: int) -> None:
        if len(self._answers) >= _MOST_KEPT:
            self._answers.clear()
        self._answers.update(dict.fromkeys(keys, (time.monotonic() + _SECONDS_KEPT, size)))


def key_of(preview: compute_pb2.ComputeRequest) -> bytes:
    """All of it but what changes at each step of training, and changes no size."""
    steady = compute_pb2.ComputeRequest(calls=preview.calls)
    for call in steady.calls:
        for argument in call.arguments:
            if argument.HasField("resident"):
                argument.resident.version = 0
    return steady.SerializeToString(deterministic=True)
