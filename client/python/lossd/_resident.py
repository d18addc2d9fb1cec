"""Handles on tensors that stay on the server."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from lossd import _wire
from lossd._placed import device_name
from lossd._transport import Transport
from lossd.v1 import residents_pb2

if TYPE_CHECKING:
    from lossd._client import Client


class Resident:
    """A tensor on the server. Pass it as an argument in place of an array.

    It means this very tensor: if another takes its name, or the server restarts, using it gives
    STATE_LOST. `devices` is as this handle last saw it.
    """

    def __init__(self, client: Client, transport: Transport, proto: residents_pb2.Resident) -> None:
        self._client = client  # Also keeps the lease.
        self._transport = transport
        self.name: str = proto.name
        self.incarnation: str = proto.incarnation
        self.version: int = proto.version
        self.dtype: np.dtype[Any] = _wire.numpy_type(proto.dtype)
        self.shape: tuple[int, ...] = tuple(proto.shape)
        self.devices: list[str] = list(proto.devices)
        self.origin: str = proto.origin
        self.leased: bool = proto.leased

    @property
    def device(self) -> str:
        """The first of `devices`."""
        return self.devices[0]

    def numpy(self) -> _wire.Array:
        """Downloads the values."""
        request = residents_pb2.ReadTensorRequest(resident=reference(self))
        return self._transport.exchange("ReadTensor", request, [], _decode_read)

    def move(self, device: object) -> Resident:
        """Leaves it on `device` alone, which must be in the client's pool if that has one."""
        request = residents_pb2.MoveTensorRequest(
            resident=reference(self), device=device_name(device), pool=self._client.pool or ""
        )
        response = self._transport.unary("MoveTensor", request, residents_pb2.MoveTensorResponse)
        self.devices = list(response.resident.devices)
        return self

    def replicate(self, pool: str | None = None) -> Resident:
        """Copies it to each device of `pool`: by default the client's, else "default"."""
        request = residents_pb2.ReplicateTensorRequest(
            resident=reference(self), pool=pool or self._client.pool or ""
        )
        response = self._transport.unary(
            "ReplicateTensor", request, residents_pb2.ReplicateTensorResponse
        )
        self.devices = list(response.resident.devices)
        return self

    def delete(self) -> None:
        """Calls that are running keep it until they end."""
        request = residents_pb2.DeleteTensorRequest(resident=reference(self))
        self._transport.unary("DeleteTensor", request, residents_pb2.DeleteTensorResponse)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> _wire.Array:
        return np.asarray(self.numpy(), dtype)

    def __deepcopy__(self, memo: dict[int, object]) -> Resident:
        return self  # A copy of a model means the same tensor on the server.

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Resident cannot be pickled. Save its name, and use client.get(name).")

    def __repr__(self) -> str:
        return f"Resident({self.name!r}, {self.dtype}{list(self.shape)}, on {self.devices})"


def reference(resident: Resident) -> residents_pb2.ResidentRef:
    return residents_pb2.ResidentRef(name=resident.name, incarnation=resident.incarnation)


def _decode_read(header: bytes, pending: list[_wire.Array]) -> _wire.Array:
    resident = residents_pb2.ReadTensorResponse.FromString(header).header
    pending.append(_wire.empty(resident.dtype, resident.shape))
    return pending[0]
