"""The client that lossd.torch uses, in every thread."""

from __future__ import annotations

from lossd._client import Client

_client: Client | None = None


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
