"""Tells the server that a client is there, which keeps its unnamed tensors and its gradients."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import os
import socket
import sys
import threading
import uuid
from pathlib import Path
from typing import Any

import grpc

from lossd._errors import Error
from lossd._futures import finish_at_exit
from lossd._transport import Transport
from lossd.v1 import residents_pb2

_RECONNECT_SECONDS = 0.2
_RELEASE_SECONDS = 2.0


class Lease:
    """Holds a call open. gRPC's threads keep it alive, so a busy interpreter cannot end it."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._id = uuid.uuid4().hex
        self._lock = threading.Lock()
        self._dropped = threading.Event()
        self._holder: threading.Thread | None = None
        self._call: Any = None

    def id(self) -> str:
        """The first call starts to hold, so a client that needs none has no thread."""
        self._transport.check_process()
        self._transport.address.check_one_server()
        with self._lock:
            if self._holder is None:
                self._holder = threading.Thread(target=self._hold, name="lossd-lease", daemon=True)
                self._holder.start()
                atexit.register(self._release_at_exit)
        return self._id

    def id_if_held(self) -> str:
        return "" if self._holder is None else self._id

    def release_soon(self) -> None:
        """For the garbage collector, which may strike while any lock is held."""
        if self._holder is not None:
            _thread.start_new_thread(self.release, ())

    def drop(self) -> None:
        """Stops holding, so that the lease runs out. Never waits for the server."""
        if not self._transport.is_own_process():
            return
        with self._lock:
            self._dropped.set()
            if self._call is not None:
                self._call.cancel()

    def release(self) -> None:
        """Frees the tensors now, if the server can be reached."""
        atexit.unregister(self._release_at_exit)
        held = self._holder is not None and not self._dropped.is_set()
        self.drop()
        if held and self._transport.is_own_process():
            request = residents_pb2.ReleaseLeaseRequest(lease=self._id)
            with contextlib.suppress(Error, RuntimeError, ValueError):  # It may have closed.
                self._transport.unary(
                    "ReleaseLease", request, residents_pb2.ReleaseLeaseResponse, _RELEASE_SECONDS
                )

    def _release_at_exit(self) -> None:
        finish_at_exit()  # They may need its tensors.
        self.release()

    def _hold(self) -> None:
        request = residents_pb2.HoldLeaseRequest(lease=self._id, client=_this_process())
        while True:
            with self._lock:
                if self._dropped.is_set():
                    return
                self._call = self._transport.hold("HoldLease", request)
            with contextlib.suppress(grpc.RpcError):
                for _ in self._call:
                    pass
            self._dropped.wait(_RECONNECT_SECONDS)


def _this_process() -> str:
    program = Path(sys.argv[0]).name if sys.argv and sys.argv[0] not in {"", "-c"} else "python"
    described = f"{program} (pid {os.getpid()} on {socket.gethostname()})"
    return described.encode(errors="replace").decode()
