"""The programs that the benchmark starts."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import lossd


@dataclass(frozen=True)
class Listener:
    address: str
    pid: int


@contextmanager
def listening(command: Sequence[str | Path]) -> Iterator[Listener]:
    """A server, whose address is the last word of its first line."""
    pipe, null = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(command, stdout=pipe, stderr=null, text=True) as process:
        assert process.stdout is not None
        try:
            yield Listener(process.stdout.readline().split()[-1], process.pid)
        finally:
            process.terminate()


def server_command(args: argparse.Namespace, listen: str = "127.0.0.1:0") -> list[str | Path]:
    flags = [f"--devices={args.device}", f"--cpu_threads={args.threads}", f"--cpu_isa={args.isa}"]
    return [
        args.programs / "lossd",
        f"--listen={listen}",
        "--memory_limit=14GiB",
        "--data_dir=none",
        *flags,
    ]


def connected(
    args: argparse.Namespace, stack: ExitStack, *, sharing: bool, memory_limit: int | None = None
) -> tuple[lossd.Client, int]:
    """A client of a new server, and that server's process id."""
    command = server_command(args)
    if sharing:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        command = [*server_command(args, f"unix:{folder}/socket"), "--shared_memory"]
    if memory_limit is not None:
        command.append(f"--memory_limit={memory_limit}")
    server = stack.enter_context(listening(command))
    return stack.enter_context(lossd.connect(server.address)), server.pid


def peak_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10


class TimerProcess:
    """A Timer: a program that answers each count with a line of that many times."""

    def __init__(self, command: Sequence[str | Path]) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        self.pid = self._process.pid

    def __call__(self, count: int) -> list[float]:
        assert self._process.stdout is not None
        print(count, file=self._process.stdin, flush=True)
        return list(json.loads(self._process.stdout.readline()))

    def close(self) -> None:
        self._process.communicate()
