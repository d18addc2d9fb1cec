"""The settings of lossd.torch, which hold in every thread."""

from __future__ import annotations

from lossd._client import Client

_client: Client | None = None
_pull_limit: float = 1 << 30


def set_client(client: Client | None) -> None:
    """Sends all later calls of lossd.torch through `client`."""
    global _client
    _client = client


def get_client() -> Client:
    """The client that was set."""
    if _client is None:
        raise RuntimeError(
            'lossd.torch has no client. Call lossd.torch.set_client(lossd.connect("HOST:PORT")).'
        )
    return _client


def set_default_device(device: object) -> None:
    """Sets the client's default device: one of the server's, such as "cpu:1", or None."""
    get_client().default_device = device


def set_pull_limit(size: float) -> float:
    """Sets the most bytes that an operation on a remote tensor may download by itself.

    It starts at 1 GiB. Returns the limit before.
    """
    global _pull_limit
    if not size >= 0:
        raise ValueError(f"The pull limit is {size}, but must be a number of bytes, or math.inf.")
    before, _pull_limit = _pull_limit, size
    return before


def may_pull(size: int) -> bool:
    return size <= _pull_limit


def check_pull(size: int, what: str, instead: str) -> None:
    if not may_pull(size):
        raise RuntimeError(
            f"This would download {size:,} bytes of {what}, and the limit is {_pull_limit:,.0f}. "
            f"To allow it, call lossd.torch.set_pull_limit({size}). Or else {instead}."
        )
