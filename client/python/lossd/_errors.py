"""The one exception that requests raise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from lossd.v1 import errors_pb2, tensor_pb2

_TRANSPORT_FIXES = {
    grpc.StatusCode.UNAVAILABLE: (
        "check that lossd is listening there, below its --max_connections, and that both "
        "sides use TLS, with trusted certificates, or neither does."
    ),
    grpc.StatusCode.DEADLINE_EXCEEDED: "raise the client's timeout, or send less at once.",
    grpc.StatusCode.RESOURCE_EXHAUSTED: (
        "send it again, or raise the server's --buffer_limit or --message_limit."
    ),
    grpc.StatusCode.CANCELLED: (
        "send it again: the server has stopped, or waited past its --stall_timeout."
    ),
}


@dataclass(frozen=True)
class Violation:
    """One fault. `position` is that of the first bad element, in the first argument at fault."""

    reason: str
    arguments: list[str]
    message: str
    fix: str = ""
    expected: str = ""
    actual: str = ""
    position: tuple[int, ...] | None = None
    call_index: int | None = None


@dataclass(frozen=True)
class ArgumentSummary:
    """An argument of a call at fault. `device` is empty if it was unplaced."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    device: str
    origin: str
    call_index: int


class Error(Exception):
    """A failed request. `reason`, `arguments` and `position` are those of the first violation.

    A failure of the connection has gRPC's code as its reason, such as "UNAVAILABLE".
    """

    def __init__(self, message: str, violations: Sequence[Violation]) -> None:
        super().__init__(message)
        self.violations = list(violations)
        self.dropped_violations = 0
        self.argument_summaries: list[ArgumentSummary] = []
        self.code = grpc.StatusCode.INVALID_ARGUMENT
        self.retry_after: float | None = None
        self.request_id = ""  # As in the server's log.

    @property
    def reason(self) -> str:
        return self.violations[0].reason

    @property
    def arguments(self) -> list[str]:
        return self.violations[0].arguments

    @property
    def position(self) -> tuple[int, ...] | None:
        return self.violations[0].position

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.violations), self.__dict__


def local_error(reason: str, arguments: list[str], message: str, fix: str) -> Error:
    """An error that the client finds by itself, in the server's form."""
    text = f"{message}\nFix: {fix}" if fix else message
    return Error(text, [Violation(reason, arguments, message, fix)])


def from_rpc_error(failure: grpc.RpcError, address: str) -> Error:
    detail = errors_pb2.ErrorDetail()
    retry = error_details_pb2.RetryInfo()
    for packed in _details_of(failure):
        for message in (detail, retry):
            if packed.Is(message.DESCRIPTOR):
                packed.Unpack(message)

    if detail.violations:
        error = Error(failure.details() or "", [_violation(v) for v in detail.violations])
    else:
        text = f"the request to {address} failed: {failure.details()}"
        error = local_error(failure.code().name, [], text, _TRANSPORT_FIXES.get(failure.code(), ""))
    error.code = failure.code()
    error.request_id = _trailers_of(failure).get("x-request-id", "")
    error.dropped_violations = detail.dropped_violations
    error.argument_summaries = [_summary(argument) for argument in detail.arguments]
    if retry.HasField("retry_delay"):
        error.retry_after = retry.retry_delay.ToTimedelta().total_seconds()
    return error


def _trailers_of(failure: grpc.RpcError) -> dict[str, Any]:
    trailers: Any = failure.trailing_metadata() or ()
    return dict(trailers)


def _details_of(failure: grpc.RpcError) -> Sequence[Any]:
    status = _trailers_of(failure).get("grpc-status-details-bin", b"")
    return list(status_pb2.Status.FromString(status).details)


def _violation(proto: errors_pb2.Violation) -> Violation:
    return Violation(
        reason=proto.reason,
        arguments=list(proto.arguments),
        message=proto.message,
        fix=proto.fix,
        expected=proto.expected,
        actual=proto.actual,
        position=tuple(proto.position.indices) if proto.HasField("position") else None,
        call_index=proto.call_index if proto.HasField("call_index") else None,
    )


def _summary(proto: errors_pb2.ArgumentSummary) -> ArgumentSummary:
    known = tensor_pb2.DType.DESCRIPTOR.values_by_number.get(proto.dtype)
    dtype = known.name.removeprefix("D_TYPE_").lower() if known else "unspecified"
    shape = tuple(proto.shape)
    return ArgumentSummary(proto.name, dtype, shape, proto.device, proto.origin, proto.call_index)
