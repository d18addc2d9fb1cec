"""Calls, their results, and the requests that carry them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from lossd import _wire
from lossd._errors import Error, local_error
from lossd._placed import device_name, on
from lossd._resident import Resident, reference
from lossd._transport import MAX_UNARY_BYTES, Transport
from lossd.v1 import compute_pb2, residents_pb2, tensor_pb2, training_pb2

OnMismatch = Literal["error", "copy"]
_MakeHandle = Callable[[residents_pb2.Resident], Resident]

_ON_MISMATCH = {"error": compute_pb2.ON_MISMATCH_ERROR, "copy": compute_pb2.ON_MISMATCH_COPY}

# Larger results are faster in chunks.
_MAX_UNARY_RESULT_BYTES = 4 << 20


@dataclass(frozen=True, eq=False)
class Call:
    """One op, for Client.compute_all. Client.compute describes the fields.

    For Group.backward, `accumulate` names the arguments whose gradients stay on the server.
    """

    op: str
    arguments: Mapping[str, object]
    options: Mapping[str, object] | None = None
    _: KW_ONLY
    wrt: Sequence[str] = ()
    grad_output: object = None
    device: object = None
    on_mismatch: OnMismatch = "error"
    keep: str | bool | None = None
    replace: bool = False
    gradients_only: bool = False
    accumulate: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class Result:
    """`output` is an array; a Resident if it was kept; or None with `gradients_only`.

    `versions` has those of the resident arguments, for a backward pass to pin with Resident.at.
    """

    output: Any
    grads: dict[str, _wire.Array]
    extras: dict[str, _wire.Array]
    device: str
    copied: list[str]
    numerics_version: int
    versions: dict[str, int]


class Request:
    """Calls that are ready to send.

    `kinds_of(op, argument)` says what an argument may be, and `lease` gives the client's lease.
    With `snapshot`, later changes to the caller's arrays do not reach the request.
    """

    def __init__(
        self,
        calls: Sequence[Call],
        placement: residents_pb2.Placement,
        kinds_of: Callable[[str, str], set[str]],
        lease: Callable[[], str],
        *,
        snapshot: bool,
        ticket: training_pb2.Ticket | None = None,
    ) -> None:
        self._kinds_of = kinds_of
        self._snapshot = snapshot
        self._message = compute_pb2.ComputeStreamRequest()
        self._inline: list[tuple[_wire.Array, tensor_pb2.Tensor]] = []
        request = self._message.header
        request.pool = placement.pool
        request.default_device = placement.default_device
        if ticket is not None:
            request.ticket.CopyFrom(ticket)
        for call in calls:
            self._add(call, request.calls.add(), lease)

    def send(self, transport: Transport, handle: _MakeHandle) -> list[Result]:
        arrays = [array for array, _ in self._inline]
        streamed = sum(array.nbytes for array in arrays) > MAX_UNARY_BYTES
        for array, proto in self._inline:
            _wire.encode_tensor(array, proto, streamed=streamed)
        request = self._message.header
        once = any(call.HasField("keep") for call in request.calls)

        def decode(
            response: compute_pb2.ComputeResponse, pending: list[_wire.Array]
        ) -> list[Result]:
            return [
                _decode_result(result, response.numerics_version, pending, handle)
                for result in response.results
            ]

        if not streamed:
            request.max_result_bytes = _MAX_UNARY_RESULT_BYTES
            try:
                return decode(
                    transport.unary("Compute", request, compute_pb2.ComputeResponse, once=once), []
                )
            except Error as error:
                if error.arguments != ["max_result_bytes"]:
                    raise
            request.max_result_bytes = 0
        return transport.exchange(
            "ComputeStream",
            self._message,
            arrays if streamed else [],
            lambda raw, pending: decode(
                compute_pb2.ComputeStreamResponse.FromString(raw).header, pending
            ),
            once=once,
        )

    def _add(self, call: Call, proto: compute_pb2.Call, lease: Callable[[], str]) -> None:
        if call.on_mismatch not in _ON_MISMATCH:
            message = f"'on_mismatch' is {call.on_mismatch!r}."
            raise local_error("INVALID_OPTION", ["on_mismatch"], message, "use 'error' or 'copy'.")
        proto.op = call.op
        for name, value in call.arguments.items():
            if value is not None:
                self._add_argument(call.op, name, value, proto.arguments.add())
        if call.grad_output is not None:
            self._add_argument(call.op, "grad_output", call.grad_output, proto.grad_output)
        for name, option in _wire.encode_options(call.options or {}).items():
            proto.options[name].CopyFrom(option)
        for names, field in ((call.wrt, proto.wrt), (call.accumulate, proto.accumulate)):
            field.extend([names] if isinstance(names, str) else names)
        proto.device = device_name(call.device)
        proto.on_mismatch = _ON_MISMATCH[call.on_mismatch]
        proto.gradients_only = call.gradients_only
        if call.keep is True:
            proto.keep.lease = lease()
        elif isinstance(call.keep, str):
            proto.keep.CopyFrom(residents_pb2.Naming(name=call.keep, replace=call.replace))

    def _add_argument(self, op: str, name: str, value: object, proto: compute_pb2.Argument) -> None:
        placed = on(None, value)
        proto.name = name
        proto.device = placed.device
        proto.origin = placed.origin
        if isinstance(placed.value, Resident):
            proto.resident.CopyFrom(reference(placed.value))
            return
        array = _wire.to_array(name, placed.value)
        if _wire.is_untyped(placed.value) and (array.size == 0 or array.dtype.kind != "f"):
            array = self._typed_for(op, name, array)
        if array.dtype == np.float64:
            _warn_of_float64(name)
        self._inline.append((array.copy() if self._snapshot else array, proto.tensor))

    def _typed_for(self, op: str, name: str, array: _wire.Array) -> _wire.Array:
        """Python's integers, and an empty list, take the kind that the op needs."""
        if name == "grad_output" or self._kinds_of(op, name) == {"float"}:
            return array.astype(np.float32)
        return array.astype(np.int64) if array.size == 0 else array


_warned_of_float64 = False


def _warn_of_float64(name: str) -> None:
    global _warned_of_float64
    if not _warned_of_float64:
        _warned_of_float64 = True
        message = (
            f"'{name}' is float64, but lossd computes in float32 and rounds it on entry. "
            "Convert it to float32 to send half the bytes."
        )
        warnings.warn(message, UserWarning, stacklevel=7)


def _decode_result(
    proto: compute_pb2.CallResult,
    numerics_version: int,
    pending: list[_wire.Array],
    handle: _MakeHandle,
) -> Result:
    output: object = None
    if proto.HasField("output"):
        output = _wire.decode_tensor(proto.output, pending)
    elif proto.HasField("kept"):
        output = handle(proto.kept)
    grads = {named.name: _wire.decode_tensor(named.tensor, pending) for named in proto.gradients}
    extras = {named.name: _wire.decode_tensor(named.tensor, pending) for named in proto.extras}
    return Result(
        output,
        grads,
        extras,
        proto.device,
        list(proto.copied),
        numerics_version,
        dict(proto.versions),
    )
