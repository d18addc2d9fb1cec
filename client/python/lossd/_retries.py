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
# --max_connections, and for some seconds after its buffers were full. Nothing was sent on them.
_TURNED_AWAY_PATIENCE = 6
_TURNED_AWAY = re.compile("failed to connect.*(Socket closed|reset by peer|Broken pipe)")
# gRPC's own failures. A server that stops, or whose buffers are full, resets its streams.
_LOST_ON_THE_WAY = {"UNAVAILABLE", "CANCELLED", "RESOURCE_EXHAUSTED"}
_OF_ONE_SERVER = {"UNAVAILABLE", "DEVICE_FAILED", "SHUTTING_DOWN"}

_chance = random.Random()  # Its own, so that a retry does not change a seeded program's draws.


def _most_retries(error: Error, *, once: bool, balances: bool) -> float:
    if balances and error.reason in _OF_ONE_SERVER:
        return _BALANCING_RETRIES
    if error.reason == "UNAVAILABLE" and _TURNED_AWAY.search(str(error)):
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
