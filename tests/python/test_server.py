"""The server as a program."""

import re
import signal
import subprocess

import pytest

from harness import BUILD, LOSSCTL, LOSSD, Server, refusal_to_start, run

pytestmark = pytest.mark.once


@pytest.mark.parametrize(
    ("flag", "says"),
    [
        ("--devices=cuda:0", "cuda:0"),
        ("--failure_grace=-1s", "--failure_grace"),
        ("--devices=gpu0", "cpu:N or cuda:N"),
        ("--pools=a=cpu:7", "add cpu:7 to --devices"),
        ("--cpu_isa=mmx", "'scalar'"),
        ("--cpu_threads=-1", "--cpu_threads"),
        ("--memory_limit=lots", "256MiB"),
        ("--lease_grace=0", "--lease_grace"),
        ("--stall_timeout=0", "--stall_timeout"),
        ("--log_format=jsn", "did you mean 'json'"),
        ("--log_level=loud", "--log_level"),
        ("--http_listen=127.0.0.1:none", "--http_listen"),
        ("--max_queued_calls=0", "--max_queued_calls"),
        ("--max_connections=0", "--max_connections"),
        ("--max_connections=2147483647", "ulimit -Hn"),
        ("--max_streams=1", "--max_streams"),
        ("--http_listen=localhost:0", "in numbers"),
        ("--http_listen=9090", "--http_listen"),
        ("--listen=127.0.0.1", "HOST:PORT"),
        ("--listen=127.0.0.1:99999", "HOST:PORT"),
        ("--devcies=cpu:0", "devices"),
        ("cpu:0", "not a flag"),
    ],
)
def test_a_bad_flag_stops_it_with_the_fix(flag, says):
    assert says in refusal_to_start(flag)


def test_with_no_gpu_it_says_so_once_and_serves_on_the_cpu():
    with Server(stderr=subprocess.PIPE) as server, server.connect() as client:
        assert client.describe().pools["default"] == ["cpu:0"]
        assert client.compute("lengths_to_offsets", {"lengths": [1]}).device == "cpu:0"
    assert server.log.count("serving on the CPU alone") == 1


def test_two_servers_cannot_share_a_port(server):
    done = subprocess.run([LOSSD, f"--listen={server.address}"], capture_output=True, timeout=60)
    assert done.returncode == 1
    assert b"cannot listen" in done.stderr


def test_help_and_version(client):
    assert "--cpu_isa=auto" in run(LOSSD, "--help")
    assert run(LOSSD, "--version").strip() == f"lossd {client.describe().version}"


def test_flags_reach_the_devices():
    flags = "--cpu_isa=scalar", "--cpu_threads=3", "--memory_limit=256MiB"
    with Server(*flags) as server, server.connect() as client:
        device = client.describe().devices["cpu:0"]
    assert (device.description, device.memory_limit) == ("scalar, 3 threads", 256 << 20)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_while_a_lease_is_held(stop):
    with Server() as server, server.connect() as client:
        client.put(None, [1])
        server.process.send_signal(stop)
        assert server.process.wait(timeout=30) == 0


def test_vector_kernels_define_nothing_that_other_code_could_link_to():
    """An inline function compiled for AVX-512 could be the copy that every processor runs."""
    objects = list(BUILD.glob("kernels/CMakeFiles/lossd_kernels_*.dir/cpu/*.o"))
    assert objects
    for path in objects:
        isa = path.parents[1].stem.removeprefix("lossd_kernels_")
        for line in run("nm", "--defined-only", "--extern-only", path).splitlines():
            assert f"{len(isa)}{isa}" in line  # Its namespace, mangled: nm cannot undo them all.


@pytest.mark.parametrize("program", [LOSSD, LOSSCTL])
def test_no_library_is_sought_in_the_current_folder(program):
    (folders,) = re.findall(r"R(?:UN)?PATH.*\[(.*)\]", run("readelf", "--dynamic", program))
    assert all(folder.startswith("/") for folder in folders.split(":")), folders
