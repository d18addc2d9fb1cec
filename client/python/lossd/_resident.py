"""Handles on tensors that stay on the server."""

from __future__ import annotations

import _thread
import contextlib
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from lossd import _wire
from lossd._errors import Error, local_error
from lossd._placed import device_name
from lossd._transport import MAX_UNARY_BYTES, Transport
from lossd.v1 import residents_pb2, training_pb2

if TYPE_CHECKING:
    from lossd._client import Client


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

    def __init__(self, client: Client, transport: Transport, proto: residents_pb2.Resident) -> None:
        self._client = client  # Also keeps the lease.
        self._transport = transport
        self.name: str = proto.name
        self.incarnation: str = proto.incarnation
        self.dtype: np.dtype[Any] = _wire.numpy_type(proto.dtype)
        self.shape: tuple[int, ...] = tuple(proto.shape)
        self.origin: str = proto.origin
        self.leased: bool = proto.leased
        self.read_only: bool = proto.read_only
        self._pinned_version = 0
        self._see(proto)

    @property
    def device(self) -> str:
        """The first of `devices`."""
        return self.devices[0]

    def numpy(self) -> _wire.Array:
        """Downloads the values."""
        return self._read("")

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
        """Replaces what `optimizer_state` gives. It must be in a group."""
        arrays = {name: _wire.to_array(name, values) for name, values in tensors.items()}
        _check_state(self.shape, steps, arrays)
        # So the server refuses the state of another optimizer at the first write, if at all.
        for name in sorted(arrays, key=lambda name: name == "master"):
            self._write(name, arrays[name])
        request = training_pb2.ResetOptimizerStateRequest(
            resident=reference(self), steps=steps, keep=tensors
        )
        self._transport.unary(
            "ResetOptimizerState", request, training_pb2.ResetOptimizerStateResponse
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

    def _see(self, proto: residents_pb2.Resident) -> None:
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

    def _read(self, state: str) -> _wire.Array:
        request = residents_pb2.ReadTensorRequest(resident=reference(self), state=state)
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
        weakref.finalize(
            self, _thread.start_new_thread, _try_to_delete, (self._twin(),)
        ).atexit = False
        return self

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


def _check_state(shape: tuple[int, ...], steps: int, arrays: Mapping[str, _wire.Array]) -> None:
    """Refuses what would fail only after a part of it had been written."""
    names = arrays.keys() - {"master"}
    wrong = [] if steps >= 0 else ["steps"]
    if len(names) > 1:
        wrong += sorted(names - {"exp_avg", "exp_avg_sq"})
    for name, array in arrays.items():
        fits = array.shape == shape or (name == "sum" and array.shape == shape[:1])
        if not fits or array.dtype != np.float32:
            wrong.append(name)
    if wrong:
        message = (
            f"'{wrong[0]}' cannot be in the optimizer state of a weight of shape {list(shape)}."
        )
        fix = "load float32 state of the same kind of optimizer, for a weight of that shape."
        raise local_error("INVALID_VALUE", wrong[:1], message, fix)


def _try_to_delete(resident: Resident) -> None:
    with contextlib.suppress(Error, RuntimeError, ValueError):  # Its client may have closed.
        resident.delete()


def _decode_read(header: bytes, pending: list[_wire.Array]) -> _wire.Array:
    resident = residents_pb2.ReadTensorResponse.FromString(header).header
    pending.append(np.empty(tuple(resident.shape), _wire.numpy_type(resident.dtype)))
    return pending[0]
