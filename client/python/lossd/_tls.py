"""How a client checks its server, and proves who it is."""

from __future__ import annotations

import codecs
import os
from dataclasses import dataclass
from pathlib import Path

import grpc

from lossd._errors import local_error


@dataclass(frozen=True, kw_only=True)
class Tls:
    """Paths of PEM files. Without `ca`, the public authorities are trusted.

    `cert` and `key` are for a server that asks for a client's certificate. `server_name` is the
    name that the server's must have, if that is not the address's.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None


def _read_pem(path: str | os.PathLike[str]) -> bytes:
    # Files that were joined, as a chain of certificates is, may each have brought a mark.
    pem = Path(path).expanduser().read_bytes().replace(codecs.BOM_UTF8, b"")
    if b"-----BEGIN" in pem:
        return pem
    message = f"'tls' names {os.fspath(path)}, which is not in PEM, or is in UTF-16."
    raise local_error("INVALID_VALUE", ["tls"], message, "save it as PEM text, in UTF-8.")


def open_channel(address: str, tls: Tls | None, options: list[tuple[str, object]]) -> grpc.Channel:
    if tls is None:
        return grpc.insecure_channel(address, options)
    if (tls.cert is None) != (tls.key is None):
        message = "'tls' has only one of 'cert' and 'key'."
        raise local_error("MISSING_ARGUMENT", ["tls"], message, "give both, or neither.")
    files = [None if path is None else _read_pem(path) for path in (tls.ca, tls.key, tls.cert)]
    if tls.server_name:
        options = [*options, ("grpc.ssl_target_name_override", tls.server_name)]
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(*files), options)
