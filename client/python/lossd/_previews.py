"""What the server has lately answered to previews, each of which costs a round trip."""

from __future__ import annotations

import time

from lossd.v1 import compute_pb2

_MOST_KEPT = 256
# A resident that is cut anew changes the answer. Until then, what does not fit is streamed.
_SECONDS_KEPT = 10


class Previews:
    """Thread-safe."""

    def __init__(self) -> None:
        self._answers: dict[bytes, tuple[float, compute_pb2.ResultSizes]] = {}

    def recall(self, key: bytes) -> compute_pb2.ResultSizes | None:
        until, sizes = self._answers.get(key, (0.0, None))
        return sizes if time.monotonic() < until else None

    def keep(self, key: bytes, sizes: compute_pb2.ResultSizes) -> None:
        if len(self._answers) >= _MOST_KEPT:
            self._answers.clear()
        self._answers[key] = time.monotonic() + _SECONDS_KEPT, sizes


def key_of(preview: compute_pb2.ComputeRequest) -> bytes:
    """All of it but what changes at each step of training, and changes no size."""
    steady = compute_pb2.ComputeRequest(calls=preview.calls)
    for call in steady.calls:
        for argument in call.arguments:
            if argument.HasField("resident"):
                argument.resident.version = 0
    return steady.SerializeToString(deterministic=True)
