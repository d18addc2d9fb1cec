"""Calls on their way to the server."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from lossd import _wire
from lossd._calls import Call, Result
from lossd._errors import Error, local_error
from lossd._placed import Placed, device_name
from lossd._regions import Loan
from lossd._resident import Resident, reference
from lossd._results import Decoder, MakeHandle, size_of
from lossd._transport import MAX_UNARY_BYTES, Transport
from lossd.v1 import compute_pb2, residents_pb2, tensor_pb2, training_pb2

_ON_MISMATCH = {"error": compute_pb2.ON_MISMATCH_ERROR, "copy": compute_pb2.ON_MISMATCH_COPY}

# Larger results are faster in chunks.
_MAX_UNARY_RESULT_BYTES = 4 << 20


class Request:
    """Calls that are ready to send.

    `kinds_of(op, argument)` says what an argument may be, and `lease` gives the client's lease.
    `result_sizes` remembers how large the results of each kind of request have lately been: only
    the server knows, but a client must choose their way before it asks.
    With `snapshot`, later changes to the caller's arrays do not reach the request.
    """

    def __init__(
        self,
        calls: Sequence[Call],
        placement: residents_pb2.Placement,
        kinds_of: Callable[[str, str], set[str]],
        lease: Callable[[], str],
        result_sizes: dict[object, int],
        *,
        snapshot: bool,
        ticket: training_pb2.Ticket | None = None,
    ) -> None:
        self._kinds_of = kinds_of
        self._snapshot = snapshot
        self._result_sizes = result_sizes
        self._keeps = any(call.keep is True or isinstance(call.keep, str) for call in calls)
        self._kind = (len(calls), self._keeps, *[(call.op, len(call.wrt)) for call in calls[:1]])
        self._message = compute_pb2.ComputeStreamRequest()
        self._inline: list[tuple[_wire.Array, tensor_pb2.Tensor]] = []
        request = self._message.header
        request.pool = placement.pool
        request.default_device = placement.default_device
        if ticket is not None:
            request.ticket.CopyFrom(ticket)
        for call in calls:
            self._add(call, request.calls.add(), lease)

    def send(self, transport: Transport, handle: MakeHandle) -> list[Result]:
        input_bytes = sum(array.nbytes for array, _ in self._inline)
        streamed, kind = input_bytes > MAX_UNARY_BYTES, (self._kind, input_bytes.bit_length())
        for array, proto in self._inline:
            _wire.encode_tensor(array, proto, streamed=streamed)
        expected = self._result_sizes.get(kind, 0)
        results = None
        if not streamed and expected <= MAX_UNARY_BYTES:
            results = self._send_whole(transport, handle)
        if results is None:
            stream = functools.partial(self._stream, transport, handle, expected)
            results = transport.attempt("ComputeStream", stream, once=self._keeps)
        self._result_sizes[kind] = max(sum(map(size_of, results)), expected // 2)
        return results

    def _send_whole(self, transport: Transport, handle: MakeHandle) -> list[Result] | None:
        """None if the results need a stream."""
        request = self._message.header
        request.max_result_bytes = _MAX_UNARY_RESULT_BYTES
        try:
            response = transport.unary(
                "Compute", request, compute_pb2.ComputeResponse, once=self._keeps
            )
        except Error as error:
            if error.arguments != ["max_result_bytes"]:
                raise
            request.max_result_bytes = 0
            return None
        return Decoder(handle, transport.buffers).results(response)

    def _stream(
        self, transport: Transport, handle: MakeHandle, result_bytes: int, seconds: float | None
    ) -> list[Result]:
        apart = [(array, proto) for array, proto in self._inline if _is_apart(proto)]
        regions = transport.regions
        with (
            regions.borrow(sum(_wire.padded(array.nbytes) for array, _ in apart)) as inputs,
            regions.borrow(result_bytes if result_bytes > MAX_UNARY_BYTES else 0) as outputs,
        ):
            _share(apart, inputs)
            self._message.header.result_region = outputs.key if outputs else ""

            def decode(raw: bytes, pending: list[_wire.Array]) -> list[Result]:
                response = compute_pb2.ComputeStreamResponse.FromString(raw).header
                region = outputs.array if outputs else None
                return Decoder(handle, transport.buffers, region, pending).results(response)

            arrays = [] if inputs else [array for array, _ in apart]
            return transport.stream("ComputeStream", self._message, arrays, decode, seconds)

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
            if len(names):
                field.extend([names] if isinstance(names, str) else names)
        proto.device = device_name(call.device)
        proto.on_mismatch = _ON_MISMATCH[call.on_mismatch]
        proto.gradients_only = call.gradients_only
        if call.keep is True:
            proto.keep.lease = lease()
        elif isinstance(call.keep, str):
            proto.keep.CopyFrom(residents_pb2.Naming(name=call.keep, replace=call.replace))

    def _add_argument(self, op: str, name: str, value: object, proto: compute_pb2.Argument) -> None:
        proto.name = name
        if isinstance(value, Placed):
            proto.device, proto.origin, value = value.device, value.origin, value.value
        if isinstance(value, Resident):
            proto.resident.CopyFrom(reference(value))
            return
        array = _wire.to_array(name, value)
        if _wire.is_untyped(value) and (array.size == 0 or array.dtype.kind != "f"):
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


def _is_apart(proto: tensor_pb2.Tensor) -> bool:
    return proto.streamed or proto.HasField("shared")


def _share(tensors: list[tuple[_wire.Array, tensor_pb2.Tensor]], loan: Loan | None) -> None:
    """Copies the tensors into the region; or, if there is none, marks them as streamed."""
    offset = 0
    for array, proto in tensors:
        proto.streamed = loan is None
        proto.ClearField("shared")
        if loan is not None:
            proto.shared.region, proto.shared.offset = loan.key, offset
            loan.array[offset : offset + array.nbytes] = _wire.bytes_of(array)
            offset += _wire.padded(array.nbytes)
