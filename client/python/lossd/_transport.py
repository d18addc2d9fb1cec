"""A channel, and the mechanics of each kind of RPC on it."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import os
import re
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from lossd._address import Address
from lossd._buffers import Buffers
from lossd._errors import from_rpc_error, local_error
from lossd._previews import Previews
from lossd._regions import Regions
from lossd._retries import pause_after
from lossd._stream import Stream
from lossd._tls import Tls, open_channel
from lossd._wire import Array

# Tensors of more bytes than this, in all, are streamed.
MAX_UNARY_BYTES = 1 << 20

# In seconds. Any longer one is none, since gRPC takes a deadline that overflows for a past one.
_LONGEST_TIMEOUT = 365 * 24 * 3600

_SERVICES = {
    **dict.fromkeys(("JoinGroup", "LeaveGroup", "Barrier", "Step"), "Training"),
    **dict.fromkeys(("ZeroGrad", "ScaleGrad", "CopyGrad", "LoadOptimizerState"), "Training"),
    **{f"{verb}Checkpoint": "Checkpoint" for verb in ("Save", "Restore", "Delete")},
    "ListCheckpoints": "Checkpoint",
    "ListJobs": "Job",
    "DeleteJob": "Job",
}
# A second one of these would fail, undo what came between, or act on a server that has restarted.
_SENT_ONCE = {
    *("DeleteTensor", "DeleteJob", "ReleaseLease", "CopyTensor", "CopyGrad", "LoadOptimizerState"),
    *("SaveCheckpoint", "RestoreCheckpoint", "DeleteCheckpoint"),
}
# Any of a balancing client's servers can answer these, unless they are to go only once.
_STATELESS = {
    *("Describe", "Compute", "ComputeStream", "ChooseDevice"),
    *("GetTensor", "ReadTensor", "ListTensors"),
}
_CHANNEL_OPTIONS: list[tuple[str, object]] = [
    ("grpc.max_receive_message_length", -1),
    # Notices a server whose machine has gone.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Finds one that is back before a request's retries are spent.
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.initial_reconnect_backoff_ms", 100),
    # Or a new client would fail while another of the process waits to connect again.
    ("grpc.use_local_subchannel_pool", 1),
    # grpcio 1.86 can hang past its deadline, or abort, when it repeats a stream that was not taken.
    ("grpc.enable_retries", 0),
]

# Else gRPC writes a line at every fork, as of a DataLoader's workers. Turning its support for forks
# off would stop that too, but then a child that connects hangs.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

M = TypeVar("M", bound=Message)
R = TypeVar("R")

_open_transports: weakref.WeakSet[Transport] = weakref.WeakSet()


class Transport:
    """Thread-safe. Every failure is a lossd.Error. A request that is lost goes again, unless it is
    to go only `once`.
    """

    def __init__(
        self,
        address: Address,
        token: str | None,
        tls: Tls | None,
        timeout: float | None,
        job: str | None,
    ) -> None:
        for other in list(_open_transports):
            other.check_process()
        self.address = address
        self._timeout = _checked_timeout(timeout)
        authorization = f"Bearer {_checked_token(token or '')}"
        self.job = _checked_job(job)
        self._metadata: tuple[tuple[str, str], ...] = (("lossd-job", self.job),)
        if token:
            self._metadata += (("authorization", authorization),)
        self.regions = Regions(address.target, authorization)
        self.previews = Previews()
        self.buffers = Buffers()
        self._unary_calls: dict[str, Any] = {}
        self._process = os.getpid()
        self._channel = open_channel(
            address.target, tls, _CHANNEL_OPTIONS + address.channel_options()
        )
        _open_transports.add(self)

    def close(self) -> None:
        if self.is_own_process():
            _open_transports.discard(self)
            self._channel.close()
            self.regions.close()
            self.buffers.close()

    def is_own_process(self) -> bool:
        return os.getpid() == self._process

    def check_process(self) -> None:
        if not self.is_own_process():
            raise RuntimeError(
                "This process was forked while a lossd client was open, and gRPC can hang after a "
                'fork. Start it with the "spawn" method, or connect only after the fork.'
            )

    def unary(
        self,
        method: str,
        request: Message,
        response_type: type[M],
        timeout: float | None = None,
        *,
        patience: float = 0,
        once: bool = False,
    ) -> M:
        """`patience` is how long the server may rightly wait, which the timeout does not count."""
        timeout = timeout or self._timeout + max(0, patience)
        send = functools.partial(self.send_once, method, request)
        return response_type.FromString(self.attempt(method, send, once=once, timeout=timeout))

    def send_once(self, method: str, request: Message, seconds: float | None) -> bytes:
        """One try of a unary call, for `attempt`."""
        if method not in self._unary_calls:
            self._unary_calls[method] = self._channel.unary_unary(_path(method))
        call = self._unary_calls[method]
        return bytes(call(request.SerializeToString(), seconds, self._metadata))

    def exchange(
        self,
        method: str,
        header: Message,
        arrays: Sequence[Array],
        decode: Callable[[bytes, list[Array]], R],
        *,
        once: bool = False,
    ) -> R:
        """Sends a stream, as often as is safe. Stream.finish describes the arguments."""

        def send(seconds: float | None) -> R:
            with self.stream(method, seconds) as stream:
                return stream.finish(header, arrays, decode)

        return self.attempt(method, send, once=once)

    def stream(self, method: str, seconds: float | None) -> contextlib.closing[Stream]:
        """One try, for `attempt`."""
        call: Any = self._channel.stream_stream(_path(method))
        start = functools.partial(call, timeout=seconds, metadata=self._metadata)
        return contextlib.closing(Stream(start, self.address.target))

    def hold(self, method: str, request: Message) -> Any:
        """Starts a call that stays open, and waits for the server if it is away."""
        call: Any = self._channel.unary_stream(_path(method))
        return call(request.SerializeToString(), metadata=self._metadata, wait_for_ready=True)

    def attempt(
        self,
        method: str,
        send: Callable[[float | None], R],
        *,
        once: bool,
        timeout: float | None = None,
    ) -> R:
        """Calls send(the seconds that are left) until it succeeds, or may not be tried again."""
        self.check_process()
        once |= method in _SENT_ONCE
        if once or method not in _STATELESS:
            self.address.check_one_server()
        if self not in _open_transports:
            raise RuntimeError("This lossd client is closed. Call lossd.connect for a new one.")
        timeout = timeout or self._timeout
        deadline, retries = time.monotonic() + timeout, 0
        while True:
            try:
                return send(None if timeout > _LONGEST_TIMEOUT else deadline - time.monotonic())
            except grpc.RpcError as failure:
                error = from_rpc_error(failure, self.address.target)
            pause = pause_after(error, retries, once=once, balances=self.address.balances)
            if pause is None or time.monotonic() + pause >= deadline:
                raise error
            time.sleep(pause)
            if self not in _open_transports:
                raise error
            retries += 1


def _checked_timeout(seconds: float | None) -> float:
    if seconds is None or (isinstance(seconds, numbers.Real) and seconds >= 0):
        return seconds or math.inf
    message = f"'timeout' is {seconds!r}, but must be a number of seconds, and not negative."
    raise local_error("INVALID_VALUE", ["timeout"], message, "pass None to wait without end.")


def _checked_job(job: object) -> str:
    source = "'job'" if job is not None else "LOSSD_JOB"
    name = job if job is not None else os.environ.get("LOSSD_JOB", "default").strip()
    if isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9._-]{1,100}", name):
        return name
    message = f"{source} is {name!r}, which cannot be the name of a job."
    fix = "use 1 to 100 letters, digits, '.', '_' and '-'."
    raise local_error("INVALID_VALUE", ["job"], message, fix)


def _checked_token(token: str) -> str:
    """gRPC would quote a bad one in its error."""
    token = token.removeprefix("\N{BYTE ORDER MARK}").strip()
    if token.isascii() and token.isprintable():
        return token
    message = "'token' has a character that a token cannot have."
    raise local_error("INVALID_VALUE", ["token"], message, "pass the server's, as it is.")


def _path(method: str) -> str:
    return f"/lossd.v1.{_SERVICES.get(method, 'Lossd')}Service/{method}"
