"""Calls on their way to the server."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from lossd import _wire
from lossd._calls import Call, Result
from lossd._cuda import Block, Gpu, has_gpu, open_gpu
from lossd._cuda_array import CudaArray, snapshot_of
from lossd._errors import Error, local_error
from lossd._placed import Placed, device_name
from lossd._previews import key_of
from lossd._regions import Loan, Regions
from lossd._resident import Resident, reference
from lossd._results import Decoder, MakeHandle, shared_bytes, size_of
from lossd._stream import Stream
from lossd._transport import MAX_UNARY_BYTES, Transport
from lossd.v1 import compute_pb2, residents_pb2, tensor_pb2, training_pb2

_ON_MISMATCH = {"error": compute_pb2.ON_MISMATCH_ERROR, "copy": compute_pb2.ON_MISMATCH_COPY}

# Larger results are faster in chunks.
_MAX_UNARY_RESULT_BYTES = 4 << 20
# Of CUDA tensors. More are better shared than copied through the host, though that takes a stream.
_MAX_UNARY_GPU_BYTES = 64 << 10
# In a request that is large anyway, more than this is copied faster through a region.
_MAX_UNSHARED_BYTES = 128 << 10
_STREAMS_AFTER_A_LARGE_RESULT = 4

_Inline = tuple[_wire.Array | CudaArray, tensor_pb2.Tensor]


class Request:
    """Calls that are ready to send.

    `kinds_of(op, argument)` says what an argument may be, and `lease` gives the client's lease.
    `streaming_kinds` remembers the small requests that have lately had large results, which spares
    them a unary call that would be refused.
    With `snapshot`, later changes to the caller's arrays do not reach the request.
    """

    def __init__(
        self,
        calls: Sequence[Call],
        placement: residents_pb2.Placement,
        kinds_of: Callable[[str, str], set[str]],
        lease: Callable[[], str],
        streaming_kinds: dict[object, int],
        *,
        snapshot: bool,
        ticket: training_pb2.Ticket | None = None,
    ) -> None:
        self._kinds_of = kinds_of
        self._snapshot = snapshot
        self._streaming_kinds = streaming_kinds
        self._result_gpus = [_result_gpu(call.results_on) for call in calls]
        self._returns_tensors = any(len(c.wrt) or not (c.keep or c.gradients_only) for c in calls)
        self._keeps = any(call.keep is True or isinstance(call.keep, str) for call in calls)
        self._kind = (len(calls), self._keeps, *[(call.op, len(call.wrt)) for call in calls[:1]])
        self._message = compute_pb2.ComputeStreamRequest()
        self._inline: list[_Inline] = []
        request = self._message.header
        request.pool = placement.pool
        request.default_device = placement.default_device
        if ticket is not None:
            request.ticket.CopyFrom(ticket)
        for call in calls:
            self._add(call, request.calls.add(), lease)

    def send(self, transport: Transport, handle: MakeHandle) -> list[Result]:
        regions = transport.regions
        input_bytes = sum(array.nbytes for array, _ in self._inline)
        gpu_bytes = sum(
            a.nbytes for a, _ in self._inline if (g := _gpu_of(a)) and regions.are_offered(g)
        )
        # A request has one region for its results.
        gpu = next((each for each in self._result_gpus if each and regions.are_offered(each)), None)
        kind = (self._kind, input_bytes.bit_length(), gpu)
        streams_left = self._streaming_kinds.get(kind, 0)
        results = None
        if (
            input_bytes <= MAX_UNARY_BYTES
            and gpu_bytes <= _MAX_UNARY_GPU_BYTES
            and not streams_left
        ):
            limit = _MAX_UNARY_GPU_BYTES if gpu else _MAX_UNARY_RESULT_BYTES
            results = self._send_whole(transport, handle, limit)
        if results is None:
            results = self._send_large(transport, handle, gpu, kind)
        is_large = sum(map(size_of, results)) > (_MAX_UNARY_GPU_BYTES if gpu else MAX_UNARY_BYTES)
        self._streaming_kinds[kind] = (
            _STREAMS_AFTER_A_LARGE_RESULT if is_large else max(streams_left - 1, 0)
        )
        return results

    def _send_whole(
        self, transport: Transport, handle: MakeHandle, limit: int
    ) -> list[Result] | None:
        """None if the results need a stream."""
        for array, proto in self._inline:
            _wire.encode_tensor(array, proto, streamed=False)
        request = self._message.header
        request.max_result_bytes = limit
        try:
            response = transport.unary(
                "Compute", request, compute_pb2.ComputeResponse, once=self._keeps
            )
        except Error as error:
            if error.arguments != ["max_result_bytes"]:
                raise
            error.__traceback__ = None  # A cycle, which would keep the caller's results.
            request.max_result_bytes = 0
            return None
        return Decoder(handle, transport.buffers, self._result_gpus).results(response)

    def _send_large(
        self, transport: Transport, handle: MakeHandle, gpu: Gpu | None, kind: Hashable
    ) -> list[Result]:
        send = functools.partial(self._try_large, transport, handle, gpu, kind)
        try:
            return transport.attempt(
                "ComputeStream", functools.partial(send, True), once=self._keeps
            )
        except Error as error:
            if error.arguments != ["max_result_bytes"]:
                raise
            error.__traceback__ = None
        return transport.attempt("ComputeStream", functools.partial(send, False), once=self._keeps)

    def _try_large(
        self,
        transport: Transport,
        handle: MakeHandle,
        gpu: Gpu | None,
        kind: Hashable,
        may_be_unary: bool,
        seconds: float | None,
    ) -> list[Result]:
        """If regions have all its large tensors, it is one message, which costs far less."""
        regions, request = transport.regions, self._message.header
        for array, proto in self._inline:
            _wire.encode_tensor(array, proto, streamed=True)
        request.result_region, request.max_result_bytes = "", 0
        self._wait_for_gpus(gpu)
        key = key_of(request) if self._returns_tensors and regions.are_offered() else None
        known = transport.previews.recall(key) if key and may_be_unary else None
        # Jagged batches never repeat their shapes, but their results do.
        guess = transport.previews.recall(kind) if key and may_be_unary and not gpu else None
        size = guess if known is None else known
        with contextlib.ExitStack() as stack:

            def open_stream() -> Stream:
                return stack.enter_context(transport.stream("ComputeStream", seconds))

            loans, stream = stack.enter_context(contextlib.ExitStack()), None
            if key and size is None:
                stream = open_stream()
                stream.write(compute_pb2.ComputeStreamRequest(preview=request))
            arrays = self._place_arguments(regions, loans)  # While the server answers.
            if stream:
                answer = compute_pb2.ComputeStreamResponse.FromString(stream.read())
                size = answer.result_sizes.region_bytes
                transport.previews.keep([key, kind], size)
            outputs = loans.enter_context(regions.borrow(size, gpu)) if size and gpu else None
            if not outputs and size and size > MAX_UNARY_BYTES:
                outputs = loans.enter_context(regions.borrow(size))
            request.result_region = outputs.key if outputs else ""
            decoder = functools.partial(
                Decoder, handle, transport.buffers, self._result_gpus, outputs
            )
            has_room = (
                outputs
                or not self._returns_tensors
                or (size is not None and size <= MAX_UNARY_BYTES)
            )
            if may_be_unary and has_room and not stream and not arrays:
                request.max_result_bytes = MAX_UNARY_BYTES
                raw = transport.send_once("Compute", request, seconds)
                response = compute_pb2.ComputeResponse.FromString(raw)
                # Small results must not keep a large region, nor the next ones get it.
                is_oversized = known is None and 2 * (used := shared_bytes(response)) < (size or 0)
                if is_oversized:
                    transport.previews.keep([kind], used)
                return decoder(copies=is_oversized).results(response)

            def decode(raw: bytes, pending: list[_wire.Array]) -> list[Result]:
                return decoder(pending).results(
                    compute_pb2.ComputeStreamResponse.FromString(raw).header
                )

            return (stream or open_stream()).finish(self._message, arrays, decode)

    def _wait_for_gpus(self, result_gpu: Gpu | None) -> None:
        """Their earlier work may take so long that the server would give up on an open stream."""
        busy = {(a._gpu, a._stream) for a, _ in self._inline if isinstance(a, CudaArray)}
        # A new region is proved on the default stream.
        for gpu, stream in busy | {(gpu, 0) for gpu in {result_gpu, *dict(busy)} if gpu}:
            gpu.wait(stream)

    def _place_arguments(self, regions: Regions, loans: contextlib.ExitStack) -> list[_wire.Array]:
        """Gives each tensor the shortest way that there is. Returns those that are streamed."""

        def shares(tensors: list[_Inline], gpu: Gpu | None) -> bool:
            size = sum(_wire.padded(array.nbytes) for array, _ in tensors)
            loan = loans.enter_context(regions.borrow(size, gpu))
            if loan:
                _share(tensors, loan)
            return loan is not None

        for gpu in {_gpu_of(array) for array, _ in self._inline} - {None}:
            shares([each for each in self._inline if _gpu_of(each[0]) is gpu], gpu)
        for array, proto in self._inline:
            if isinstance(array, np.ndarray) and (place := regions.locate(array)):
                proto.streamed = False
                proto.shared.region, proto.shared.offset = place
        rest = [(np.asarray(array), proto) for array, proto in self._inline if proto.streamed]
        size = sum(array.nbytes for array, _ in rest)
        if size > _MAX_UNSHARED_BYTES and shares([*rest], None):
            return []
        if size > MAX_UNARY_BYTES:
            return [array for array, _ in rest]
        for array, proto in rest:
            _wire.encode_tensor(array, proto, streamed=False)
        return []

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
        array = _wire.to_tensor(name, value)
        if _wire.is_untyped(value) and (array.nbytes == 0 or array.dtype.kind != "f"):
            array = self._typed_for(op, name, np.asarray(array))
        if array.dtype == np.float64:
            _warn_of_float64(name)
        if self._snapshot:
            array = snapshot_of(array) if isinstance(array, CudaArray) else array.copy()
        self._inline.append((array, proto.tensor))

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


def _gpu_of(array: _wire.Array | CudaArray) -> Gpu | None:
    return array._gpu if isinstance(array, CudaArray) else None


def _result_gpu(ordinal: object) -> Gpu | None:
    if ordinal is None:
        return None
    number = int(ordinal) if type(ordinal) is int or isinstance(ordinal, np.integer) else -1
    if not (0 <= number < 2**31 and has_gpu(number)):
        message = f"'results_on' is {ordinal!r}, but must be the number of a GPU in this process."
        raise local_error("INVALID_OPTION", ["results_on"], message, "pass 0 for cuda:0.")
    return open_gpu(number)


def _share(tensors: list[_Inline], loan: Loan) -> None:
    """Copies the tensors into a region of their own kind."""
    memory, offset, streams = loan.memory, 0, set()
    for array, proto in tensors:
        proto.streamed = False
        proto.shared.region, proto.shared.offset = loan.key, offset
        if not isinstance(memory, Block):
            memory[offset : offset + array.nbytes] = _wire.bytes_of(np.asarray(array))
        elif isinstance(array, CudaArray):
            array._queue_copy(memory.address + offset, array._stream)
            streams.add((memory.gpu, array._stream))
        offset += _wire.padded(array.nbytes)
    for gpu, stream in streams:  # The server's streams know nothing of these.
        gpu.wait(stream)
