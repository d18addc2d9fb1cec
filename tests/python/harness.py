"""Real server processes on loopback, and helpers that the tests share."""

import atexit
import contextlib
import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import lossd

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("LOSSD_BUILD_DIR", ROOT / "build"))
LOSSD = BUILD / "bin/lossd"
LOSSCTL = BUILD / "bin/lossctl"
SIMULATOR = BUILD / "gpusim"
SANITIZED = "LOSSD_SANITIZED" in os.environ  # ASan's own memory then hides the server's.

# Every server and client would take these.
os.environ.pop("LOSSD_TOKEN", None)
os.environ.pop("LOSSD_JOB", None)
_STATE_HOME = tempfile.TemporaryDirectory()
atexit.register(_STATE_HOME.cleanup)
os.environ["XDG_STATE_HOME"] = _STATE_HOME.name

# With LOSSD_TEST_GPUS set to "simulated" or "real", the shared server's two devices are GPUs.
# Beside a lone real one, the second is the CPU.
GPUS = os.environ.get("LOSSD_TEST_GPUS", "")
ENVIRONMENTS = {
    "": {"CUDA_VISIBLE_DEVICES": ""},
    "real": {},
    "simulated": {"LD_LIBRARY_PATH": str(SIMULATOR), "GPUSIM_DEVICES": "4"},
}


def environment(gpus="", **more):
    return {**os.environ, **ENVIRONMENTS[gpus], **more}


def two_devices():
    if not GPUS:
        return "cpu:0", "cpu:1"
    with Server(env=environment(GPUS)) as server, server.connect() as client:
        devices = list(client.describe().devices)
    assert devices[0] == "cuda:0", "the server finds no GPU"
    return devices[:2]


class Server:
    def __init__(self, *flags, listen="127.0.0.1:0", env=None, stderr=None, status=0, under=()):
        command = [*under, LOSSD, f"--listen={listen}", *flags]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=stderr, env=env or environment(), text=True
        )
        line = self.process.stdout.readline()
        assert line.startswith("listening on "), line
        self.address = line.removeprefix("listening on ").strip()
        self.status = status

    def connect(self, **keywords):
        return lossd.connect(self.address, **{"timeout": 120, **keywords})

    def peak_memory(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) << 10

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Fails if the server crashed at any time."""
        self.process.terminate()
        try:
            _, self.log = self.process.communicate(timeout=30)
        finally:
            self.process.kill()
        assert self.process.returncode == self.status


FIRST, SECOND = two_devices()


@dataclasses.dataclass
class GpuCosts:
    launches: int = 0
    waits: int = 0
    copies: int = 0
    allocations: int = 0
    host_bytes: int = 0


@contextlib.contextmanager
def gpu_costs(log):
    """Counts, by the end of the block, what the processes with this GPUSIM_LOG did in it."""
    costs, start = GpuCosts(), log.stat().st_size
    yield costs
    rows = np.array(log.read_text()[start:].split(), np.int64).reshape(-1, 5)
    costs.__init__(*rows.sum(0).tolist())


def refusal_to_start(*flags, **variables):
    command, env = [LOSSD, "--listen=127.0.0.1:0", *flags], environment(**variables)
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=env)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    return done.stderr


def bits(result):
    arrays = [result.output, *result.grads.values(), *result.extras.values()]
    return [np.asarray(array).tobytes() for array in arrays if array is not None]


def hold_to_the_cpus_bits(client):
    """Makes the client repeat each call whose residents may be copied to the CPU, and compare."""
    compute, compute_all = client.compute, client.compute_all
    on_cpu = {"device": "cpu:0", "on_mismatch": "copy"}

    def is_repeatable(arguments, keep):
        values = [lossd.on(None, value).value for value in arguments.values()]
        return not keep and not any(
            isinstance(value, lossd.Resident) and (value.refresh().group or value.shards)
            for value in values
        )

    def compute_twice(op, arguments, *words, **keywords):
        result = compute(op, arguments, *words, **keywords)
        if is_repeatable(arguments, keywords.get("keep")):
            again = compute(op, arguments, *words, **{**keywords, **on_cpu, "pool": "all"})
            assert bits(again) == bits(result)
        return result

    def compute_all_twice(calls, **keywords):
        results = compute_all(calls, **keywords)
        for call, result in zip(calls, results, strict=True):
            if is_repeatable(call.arguments, call.keep):
                (again,) = compute_all([dataclasses.replace(call, **on_cpu)], pool="all")
                assert bits(again) == bits(result)
        return results

    client.compute, client.compute_all = compute_twice, compute_all_twice


@contextlib.contextmanager
def refused(reason, *arguments, says=()):
    """Expects an error that blames exactly `arguments`, gives a fix, and has the words `says`."""
    with pytest.raises(lossd.Error) as caught:
        yield caught
    error = caught.value
    assert (error.reason, error.arguments) == (reason, list(arguments)), str(error)
    for words in ["Fix: ", *([says] if isinstance(says, str) else says)]:
        assert words in str(error)


def eventually(condition, seconds=20, pause=0.01):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)


def memory_used(client):
    return sum(device.memory_used for device in client.describe().devices.values())


def run(*command, **keywords):
    """Returns the standard output of a command that must succeed."""
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=1200, **keywords
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python_environment():
    paths = f"{Path(lossd.__file__).parents[1]}:{ROOT}/bench:{os.environ.get('PYTHONPATH', '')}"
    return {**os.environ, "PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}


def run_python(*words):
    return run(sys.executable, *words, env=python_environment())


@contextlib.contextmanager
def killed_after(server, code, job=None):
    """Runs `code` in a process, which lives for the block. It has `client` and `Trainer`."""
    script = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
        "from trainers import *\n"
        f"client = lossd.connect({server.address!r}, job={job!r}, timeout=60)\n"
        f"{code}\nprint('done', flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", script], env=python_environment(), **pipes
    ) as child:
        try:
            assert child.stdout.readline() == "done\n"
            yield child
        finally:
            child.kill()
