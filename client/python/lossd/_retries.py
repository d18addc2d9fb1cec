"""Which failures are worth another try, and when."""

from __future__ import annotations

import math
import random
import re

from lossd._errors import Error

_PAUSES = (0.1, 0.1, 0.2, 0.4)
# About 30 seconds, for which DNS may go on naming servers that have gone.
_BALANCING_RETRIES = 64
# Times as many tries, or about 12 seconds. A server closes new connections while it has
# --max_connections. Nothing was sent on them.
_TURNED_AWAY_PATIENCE = 6
_TURNED_AWAY = re.compile(
    "failed to connect.*(Socket closed|reset by peer|Broken pipe)"
    # Nor has the server seen a stream that came after its goodbye, or after the connection's end.
    r"|failed: Stream removed \((GOAWAY received|Transport closed)"
)
# HTTP/2's "enhance your calm", with which a server whose buffers are full resets any stream.
_BUFFERS_FULL = "RST_STREAM with error code 11"
# gRPC's own failures. A server that stops resets its streams.
_LOST_ON_THE_WAY = {"UNAVAILABLE", "CANCELLED", "RESOURCE_EXHAUSTED"}
_OF_ONE_SERVER = {"UNAVAILABLE", "DEVICE_FAILED", "SHUTTING_DOWN"}

_chance = random.Random()  # Its own, so that a retry does not change a seeded program's draws.


def _most_retries(error: Error, *, once: bool, balances: bool) -> float:
    if balances and error.reason in _OF_ONE_SERVER:
        return _BALANCING_RETRIES
    was_turned_away = error.reason == "UNAVAILABLE" and _TURNED_AWAY.search(str(error))
    was_reset = error.reason == "RESOURCE_EXHAUSTED" and _BUFFERS_FULL in str(error)
    if was_turned_away or (was_reset and not once):
        return _TURNED_AWAY_PATIENCE * len(_PAUSES)
    if error.reason == "OVERLOADED":
        return math.inf  # Nothing was done, and what it needs will come free.
    return len(_PAUSES) if error.reason in _LOST_ON_THE_WAY and not once else 0


def pause_after(error: Error, retries: int, *, once: bool, balances: bool) -> float | None:
    """In seconds; or None if the request is not to be sent again."""
    if not _PAUSES or retries >= _most_retries(error, once=once, balances=balances):
        return None
    pause = max(_PAUSES[min(retries, len(_PAUSES) - 1)], error.retry_after or 0)
    # At random, so that clients which were refused together do not return together.
    return pause * _chance.uniform(1, 1.5)
