"""A server of the caller's own, as a child process."""

from __future__ import annotations

import atexit
import collections
import contextlib
import datetime
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path

from lossd._address import Address
from lossd._client import Client
from lossd._errors import Error, local_error
from lossd._futures import finish_at_exit
from lossd._transport import Transport

_OWN_FLAGS = {"listen", "parent_pid", "tls_cert", "tls_key", "tls_client_ca"}
_LONGEST_SOCKET_PATH = 103
_LINES_KEPT = 20


def serve(*, job: str | None = None, **flags: object) -> Client:
    """Starts a server, and returns a client that owns it. It needs `lossd[server]`.

    `job` is the client's, as for `connect`. The other keywords are the server's flags, as in
    `devices="cpu:0,cpu:1", data_dir="runs"`. It listens on a unix socket that only this user can
    reach, with shared memory. When the client closes, as at the end of a `with` block, or this
    process ends, the server stops as at SIGTERM, and so saves its checkpoint. If it fails to start
    or to stop, a lossd.Error has its message.
    """
    if own := sorted(_OWN_FLAGS & flags.keys()):
        message = f"serve() listens on a private socket, so it takes no '{own[0]}'."
        fix = "leave it out; or run the command lossd, and use lossd.connect."
        raise local_error("INVALID_OPTION", own, message, fix)
    given = {name: _as_text(value) for name, value in flags.items() if value is not None}
    with contextlib.ExitStack() as cleanup:
        folder = _private_folder()
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        address = Address(f"unix:{folder}/socket", balances=False)
        defaults = {"shared_memory": "true", "log_level": "warning"}
        server = _Server({**defaults, **given, "listen": address.target, "parent_pid": os.getpid()})
        cleanup.callback(server.stop)
        server.wait_until_ready()
        token_file = given.get("token_file")
        token = Path(token_file).read_text("utf-8") if token_file else os.environ.get("LOSSD_TOKEN")
        transport = Transport(address, token, tls=None, timeout=None, job=job)
        return _Owner(transport, cleanup.pop_all())


class _Owner(Client):
    def __init__(self, transport: Transport, cleanup: contextlib.ExitStack) -> None:
        super().__init__(transport, pool=None, default_device=None)
        self._cleanup = cleanup
        atexit.register(self._close_at_exit)

    def close(self) -> None:
        """Also stops the server, unless this process is a fork."""
        atexit.unregister(self._close_at_exit)
        with self._cleanup if self._transport.is_own_process() else contextlib.nullcontext():
            super().close()

    def _close_at_exit(self) -> None:
        finish_at_exit()
        self.close()


def _private_folder() -> str:
    # A batch system's TMPDIR may be too long, and gRPC reads the path as part of a URI.
    parent = tempfile.gettempdir()
    fits = len(os.fsencode(f"{parent}/lossd-12345678/socket")) <= _LONGEST_SOCKET_PATH
    is_plain = not set(parent) & set("%?#")
    return tempfile.mkdtemp(prefix="lossd-", dir=parent if fits and is_plain else "/tmp")


def _program() -> str | Path:
    with contextlib.suppress(ImportError):
        import lossd_server

        return lossd_server.PROGRAMS / "lossd"
    if built := shutil.which("lossd"):
        return built
    fix = "pip install 'lossd[server]', or put the program lossd on PATH."
    raise local_error("UNAVAILABLE", [], "the server is not installed.", fix)


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping):
        return ";".join(f"{name}={_as_text(each)}" for name, each in value.items())
    if isinstance(value, list | tuple):
        return ",".join(map(_as_text, value))
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():f}s"
    text = os.fsdecode(value) if isinstance(value, os.PathLike | bytes) else str(value)
    return os.path.expanduser(text)  # noqa: PTH111, since most flags are no paths.


class _Server:
    def __init__(self, flags: Mapping[str, object]) -> None:
        self._is_ready = False
        # In its own session, so that after Ctrl-C the caller can still use it, and then stops it.
        self._process = subprocess.Popen(
            [_program(), *(f"--{name}={value}" for name, value in flags.items())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,
        )
        self._last_lines: collections.deque[str] = collections.deque(maxlen=_LINES_KEPT)
        self._relay = threading.Thread(
            target=self._pass_on, args=[self._process.stderr], name="lossd-log", daemon=True
        )
        self._relay.start()

    def wait_until_ready(self) -> None:
        assert self._process.stdout is not None
        self._is_ready = self._process.stdout.readline().startswith("listening on ")
        if not self._is_ready:
            raise self._failure("did not start")

    def stop(self) -> None:
        self._process.terminate()
        status = self._process.wait()
        self._relay.join()
        with self._process:  # Closes the pipes.
            if self._is_ready and status != 0:
                raise self._failure("failed")

    def _pass_on(self, log: Iterable[str]) -> None:
        for line in log:
            self._last_lines.append(line)
            # The server would wait for a pipe that nobody empties.
            with contextlib.suppress(OSError, ValueError):
                print(line, end="", file=sys.stderr)

    def _failure(self, what: str) -> Error:
        status = self._process.wait()
        self._relay.join()
        how = f"signal {-status}" if status < 0 else f"status {status}"
        said = "".join(self._last_lines).rstrip()
        return local_error("UNAVAILABLE", [], f"lossd {what}, and ended with {how}.\n{said}", "")
