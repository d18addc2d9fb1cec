"""Handles on tensors that stay on the server."""

from __future__ import annotations

import _thread
import contextlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
from numpy.typing import DTypeLike

from lossd import _wire
from lossd._errors import Error, local_error
from lossd._info import ServerInfo
from lossd._placed import device_name
from lossd._transport import MAX_UNARY_BYTES, Transport
from lossd.v1 import residents_pb2, training_pb2


class Owner(Protocol):
    """What a handle needs of its client."""

    pool: str | None

    def describe(self) -> ServerInfo: ...

    def put(self, name: str | None, values: object) -> Resident: ...

    def _naming(self, name: str | None, origin: str, replace: bool) -> residents_pb2.Naming: ...


class Shard(NamedTuple):
    """The rows [start, stop) of a sharded resident."""

    device: str
    start: int
    stop: int


class Resident:
    """A tensor on the server. Pass it as an argument in place of an array.

    It means this very tensor: if another takes its name, or the server restarts, using it gives
    STATE_LOST. `version`, `revision`, `devices`, `shards` (none unless it is sharded), `group` and
    `state_bytes` (of its optimizer) are as this handle last saw them.
    """

    def __init__(self, client: Owner, transport: Transport, proto: residents_pb2.Resident) -> None:
        self._client = client  # Also keeps the lease.
        self._transport = transport
        self.name: str = proto.name
        self.incarnation: str = proto.incarnation
        self.shape: tuple[int, ...] = tuple(proto.shape)
        self.origin: str = proto.origin
        self.leased: bool = proto.leased
        self.read_only: bool = proto.read_only
        self._pinned_version = 0
        self._deleter: weakref.finalize[..., Resident] | None = None
        self._see(proto)

    @property
    def device(self) -> str:
        """The first of `devices`."""
        return self.devices[0]

    def numpy(self, rows: slice | None = None) -> _wire.Array:
        """Downloads the values, or those of a range of rows."""
        return self._read("", None if rows is None else _range_of(rows, self.shape))

    def write(self, values: object) -> Resident:
        """Overwrites the values with others of the same type and shape."""
        self._write("", values)
        return self

    def refresh(self) -> Resident:
        """Asks the server what it is now."""
        self._get()
        return self

    def at(self, version: int) -> Resident:
        """A handle that gives STALE_VERSION at any other version."""
        pinned = self._twin()
        pinned._pinned_version = version
        return pinned

    def optimizer_state(self) -> tuple[int, dict[str, _wire.Array]]:
        """The updates that it has had, and its optimizer's tensors, all of one moment."""
        now = self._get()
        pinned = self.at(now.resident.version)
        return now.optimizer_steps, {name: pinned._read(name) for name in now.optimizer_state}

    def load_optimizer_state(self, steps: int, tensors: Mapping[str, object]) -> None:
        """Replaces what `optimizer_state` gives: all of it, or none. It must be in a group."""
        self.refresh()
        uploads = {name: self._put_beside(values) for name, values in tensors.items()}
        state = training_pb2.NewState(
            parameter=reference(self),
            steps=steps,
            tensors={name: reference(upload) for name, upload in uploads.items()},
        )
        request = training_pb2.LoadOptimizerStateRequest(group=self.group, states=[state])
        self._transport.unary(
            "LoadOptimizerState", request, training_pb2.LoadOptimizerStateResponse
        )

    def leave_group(self) -> None:
        """Freezes it, and frees its gradients and optimizer state."""
        request = training_pb2.LeaveGroupRequest(resident=reference(self))
        self._transport.unary("LeaveGroup", request, training_pb2.LeaveGroupResponse)
        self.group = ""

    def move(self, device: object) -> Resident:
        """Leaves it on `device` alone, which must be in the client's pool if that has one."""
        return self._move(device_name(device), None)

    def shard(self, pool: str | None = None) -> Resident:
        """Cuts its rows over the devices of `pool`: by default the client's, else "default"."""
        return self._move("", pool, sharded=True)

    def replicate(self, pool: str | None = None) -> Resident:
        """Copies it to each device of `pool`: by default the client's, else "default"."""
        request = residents_pb2.ReplicateTensorRequest(
            resident=reference(self), pool=pool or self._client.pool or ""
        )
        response = self._transport.unary(
            "ReplicateTensor", request, residents_pb2.ReplicateTensorResponse
        )
        self._see(response.resident)
        return self

    def delete(self) -> None:
        """Calls that are running keep it until they end."""
        request = residents_pb2.DeleteTensorRequest(resident=reference(self))
        self._transport.unary("DeleteTensor", request, residents_pb2.DeleteTensorResponse)

    def _move(self, device: str, pool: str | None, *, sharded: bool = False) -> Resident:
        request = residents_pb2.MoveTensorRequest(
            resident=reference(self),
            device=device,
            pool=pool or self._client.pool or "",
            sharded=sharded,
        )
        response = self._transport.unary("MoveTensor", request, residents_pb2.MoveTensorResponse)
        self._see(response.resident)
        return self

    def _beside(self) -> dict[str, Any]:
        """The keywords with which `put` or `create` places a tensor as this one is."""
        for pool, devices in self._client.describe().pools.items() if self.shards else ():
            if list(devices) == self.devices:
                return {"pool": pool, "sharded": True}
        return {"device": self.device}

    def _put_beside(self, values: object) -> Resident:
        return self._client.put(None, values, **self._beside())._deleted_with_handle()

    def _copy(self, state: str = "", dtype: object = None) -> Resident:
        request = residents_pb2.CopyTensorRequest(
            source=reference(self),
            state=state,
            naming=self._client._naming(None, self.origin, False),
        )
        if dtype is not None:
            request.dtype = _wire.wire_type("dtype", dtype)
        response = self._transport.unary("CopyTensor", request, residents_pb2.CopyTensorResponse)
        return self._temporary(response.resident)

    def _temporary(self, proto: residents_pb2.Resident) -> Resident:
        return Resident(self._client, self._transport, proto)._deleted_with_handle()

    def _cast(self, dtype: object) -> None:
        request = residents_pb2.CastTensorRequest(
            resident=reference(self), dtype=_wire.wire_type("dtype", dtype)
        )
        response = self._transport.unary("CastTensor", request, residents_pb2.CastTensorResponse)
        self._see(response.resident)

    def _write_rows(self, state: str, rows: Sequence[range], source: Resident) -> None:
        request = residents_pb2.WriteRowsRequest(
            target=residents_pb2.Overwrite(resident=reference(self), state=state),
            rows=[residents_pb2.Rows(start=each.start, stop=each.stop) for each in rows],
            source=reference(source),
        )
        response = self._transport.unary("WriteRows", request, residents_pb2.WriteRowsResponse)
        self._see(response.resident)

    def _see(self, proto: residents_pb2.Resident) -> None:
        self.dtype: np.dtype[Any] = _wire.numpy_type(proto.dtype)
        self.version: int = proto.version
        self.revision: str = proto.revision
        self.devices: list[str] = list(proto.devices)
        self.shards = [Shard(each.device, each.start, each.stop) for each in proto.shards]
        self.group = proto.group
        self.state_bytes: int = proto.state_bytes

    def _get(self) -> residents_pb2.GetTensorResponse:
        request = residents_pb2.GetTensorRequest(resident=reference(self))
        response = self._transport.unary("GetTensor", request, residents_pb2.GetTensorResponse)
        self._see(response.resident)
        return response

    def _read(self, state: str, rows: range | None = None) -> _wire.Array:
        request = residents_pb2.ReadTensorRequest(resident=reference(self), state=state)
        if rows is not None:
            request.rows.start, request.rows.stop = rows.start, rows.start + len(rows)
        return self._transport.exchange("ReadTensor", request, [], _decode_read)

    def _write(self, state: str, values: object) -> None:
        overwrite = residents_pb2.Overwrite(resident=reference(self), state=state)
        request = residents_pb2.PutTensorRequest(overwrite=overwrite)
        self._see(upload(self._transport, request, _wire.to_array("values", values)))

    def _twin(self) -> Resident:
        twin = object.__new__(Resident)
        vars(twin).update(vars(self))
        return twin

    def _deleted_with_handle(self) -> Resident:
        """For an unnamed one that nobody else knows of."""
        # The garbage collector may strike while any lock is held, even one of `threading`'s.
        self._deleter = weakref.finalize(
            self, _thread.start_new_thread, _try_to_delete, (self._twin(),)
        )
        self._deleter.atexit = False
        return self

    def _note_used_up(self) -> None:
        if self._deleter is not None:
            self._deleter.detach()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> _wire.Array:
        return np.asarray(self.numpy(), dtype)

    def __deepcopy__(self, memo: dict[int, object]) -> Resident:
        return self  # A copy of a model means the same tensor on the server.

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Resident cannot be pickled. Save its name, and use client.get(name).")

    def __repr__(self) -> str:
        where = f"{'sharded over' if self.shards else 'on'} {self.devices}"
        return f"Resident({self.name!r}, {self.dtype}{list(self.shape)}, {where})"


def reference(resident: Resident) -> residents_pb2.ResidentRef:
    return residents_pb2.ResidentRef(
        name=resident.name, incarnation=resident.incarnation, version=resident._pinned_version
    )


def upload(
    transport: Transport, request: residents_pb2.PutTensorRequest, array: _wire.Array
) -> residents_pb2.Resident:
    streamed = array.nbytes > MAX_UNARY_BYTES
    once = not request.HasField("overwrite")
    _wire.encode_tensor(array, request.tensor, streamed=streamed)
    if not streamed:
        return transport.unary(
            "PutTensor", request, residents_pb2.PutTensorResponse, once=once
        ).resident
    return transport.exchange(
        "PutTensorStream",
        residents_pb2.PutTensorStreamRequest(header=request),
        [array],
        lambda raw, _: residents_pb2.PutTensorStreamResponse.FromString(raw).header.resident,
        once=once,
    )


def _range_of(rows: slice, shape: tuple[int, ...]) -> range:
    if isinstance(rows, slice) and rows.step in (None, 1):
        return range(shape[0] if shape else 0)[rows]
    message = f"'rows' is {rows!r}, but must be a slice with no step."
    raise local_error("INVALID_VALUE", ["rows"], message, "write it like slice(0, 100).")


def _try_to_delete(resident: Resident) -> None:
    with contextlib.suppress(Error, RuntimeError, ValueError):  # Its client may have closed.
        resident.delete()


def _decode_read(header: bytes, pending: list[_wire.Array]) -> _wire.Array:
    resident = residents_pb2.ReadTensorResponse.FromString(header).header
    pending.append(np.empty(tuple(resident.shape), _wire.numpy_type(resident.dtype)))
    return pending[0]
