"""The real server on four simulated GPUs, with injected faults."""

import subprocess
import sys

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness import (
    BUILD,
    LOSSCTL,
    LOSSD,
    ROOT,
    SIMULATOR,
    Server,
    bits,
    environment,
    eventually,
    refused,
    run,
)
from test_monitoring import Monitored

pytestmark = [
    pytest.mark.once,
    pytest.mark.skipif(not SIMULATOR.exists(), reason="lossd was built without nvcc"),
]

EVERY_GPU = [f"cuda:{n}" for n in range(4)]
LOSS = "cross_entropy", {"input": np.eye(3, dtype=np.float32), "target": [0, 2, 1]}


@pytest.fixture
def start(tmp_path):
    """Starts a server whose faults are the files in `tmp_path`."""
    env = environment("simulated", GPUSIM_FAULTS=str(tmp_path))
    return lambda *flags, **keywords: Server(*flags, env=env, **keywords)


def active_calls(client):
    devices = client.describe().devices
    return {name: device.active_calls for name, device in devices.items() if device.active_calls}


def health(server):
    with grpc.insecure_channel(server.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        answers = [
            check(health_pb2.HealthCheckRequest(service=s)) for s in ("", "lossd.v1.LossdService")
        ]
    return {health_pb2.HealthCheckResponse.ServingStatus.Name(answer.status) for answer in answers}


def test_by_default_it_serves_every_gpu_and_each_gives_the_cpus_bits(start):
    with start() as server, server.connect() as client:
        info = client.describe()
        assert info.pools == {"default": EVERY_GPU, "all": [*EVERY_GPU, "cpu:0"]}
        expected = bits(client.compute(*LOSS, wrt=["input"], device="cpu:0"))
        for name in EVERY_GPU:
            assert "Simulated" in info.devices[name].description
            assert info.devices[name].memory_limit == (16 << 30) // 10 * 9
            assert bits(client.compute(*LOSS, wrt=["input"], device=name)) == expected


def test_only_the_named_gpus_are_served_and_they_take_no_share_of_the_cpu(start):
    with start("--devices=cuda:2") as server, server.connect() as client:
        info = client.describe()
    assert info.pools == {"default": ["cuda:2"], "all": ["cuda:2", "cpu:0"]}
    with Server() as server, server.connect() as client:
        assert client.describe().devices["cpu:0"] == info.devices["cpu:0"]


@pytest.mark.parametrize(
    ("gpus", "says"), [("4", "sees only cuda:0 to cuda:3"), ("0", "no NVIDIA driver")]
)
def test_a_named_gpu_that_is_absent_stops_it(gpus, says):
    command = [LOSSD, "--listen=127.0.0.1:0", "--devices=cuda:4"]
    env = environment("simulated", GPUSIM_DEVICES=gpus)
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (1, "")
    assert all(words in done.stderr for words in ("cuda:4", says, "Fix: "))


def test_concurrent_requests_spread_over_their_pool_and_never_leave_it(start, tmp_path):
    pool = ["cuda:0", "cuda:2", "cuda:3"]
    with start(f"--pools=three={','.join(pool)}") as server, server.connect() as client:
        holds = [tmp_path / f"hold.{n}" for n in range(4)]
        for hold in holds:
            hold.touch()
        clients = [server.connect(pool="three") for _ in range(6)]
        futures = []
        for other in clients:
            futures.append(other.compute_async(*LOSS))
            eventually(lambda: sum(active_calls(client).values()) == len(futures))
        # cuda:1 and the CPU are idle, and still get none.
        assert active_calls(client) == dict.fromkeys(pool, 2)
        for hold in holds:
            hold.unlink()
        assert sorted(future.result().device for future in futures) == sorted(2 * pool)

        burst = [other.compute_async(*LOSS) for _ in range(20) for other in clients]
        assert {future.result().device for future in burst} <= set(pool)
        for other in clients:
            other.close()


def test_a_gpu_that_runs_out_of_memory_fails_that_request_alone(start, tmp_path):
    with start() as server, server.connect() as client:
        kept = client.put("kept", [1, 2], device="cuda:1")
        (tmp_path / "oom.1").touch()
        with refused("OUT_OF_MEMORY", "input", says="cuda:1"):
            client.compute(*LOSS, device="cuda:1")
        (tmp_path / "oom.1").unlink()
        assert client.compute(*LOSS, device="cuda:1").device == "cuda:1"
        assert kept.numpy().tolist() == [1, 2]
        assert health(server) == {"SERVING"}


def test_a_gpu_that_fails_leaves_its_pools_and_health_says_so(start, tmp_path):
    with start("--failure_grace=1h", status=1) as server, server.connect() as client:
        lost = client.put("lost", [1], device="cuda:0")
        replicated = client.put("replicated", [2], device="cuda:0").replicate()
        (tmp_path / "sticky.0").touch()
        with refused("DEVICE_FAILED", says="cuda:0 has failed: CUDA error"):
            client.compute(*LOSS, device="cuda:0")
        (tmp_path / "sticky.0").unlink()
        eventually(lambda: health(server) == {"NOT_SERVING"})

        info = client.describe()
        assert not info.devices["cuda:0"].healthy
        assert info.pools["default"] == EVERY_GPU[1:]
        client.default_device = "cuda:0"
        assert client.compute(*LOSS).device == "cuda:1"
        assert client.compute("lengths_to_offsets", {"lengths": replicated}).device == "cuda:1"
        assert replicated.numpy().tolist() == [2]
        assert client.put("new", [3]).replicate().devices == EVERY_GPU[1:]
        for attempt in (lost.numpy, lambda: lost.move("cuda:1"), lambda: lost.move("cpu:0")):
            with refused("DEVICE_FAILED", says="cuda:0"):
                attempt()


def test_after_a_gpu_fails_it_finishes_what_it_can_and_exits_with_a_failure(start, tmp_path):
    with start("--failure_grace=0", stderr=subprocess.PIPE, status=1) as server:
        with server.connect() as client:
            (tmp_path / "hold.1").touch()
            running = client.compute_async(*LOSS, device="cuda:1")
            eventually(lambda: active_calls(client) == {"cuda:1": 1})
            (tmp_path / "sticky.0").touch()
            with refused("DEVICE_FAILED"):
                client.compute(*LOSS, device="cuda:0")
            assert any("NOT_SERVING" in line for line in server.process.stderr)
            (tmp_path / "hold.1").unlink()
            assert running.result().device == "cuda:1"
        assert server.process.wait(timeout=30) == 1


def test_a_move_to_a_gpu_that_fails_keeps_its_source(start, tmp_path):
    with start("--failure_grace=1h", status=1) as server, server.connect() as client:
        tensor = client.put("t", [1, 2], device="cuda:0")
        for n in (1, 2):  # A peer, and one that is not.
            (tmp_path / f"sticky.{n}").touch()
            with refused("DEVICE_FAILED", says=f"cuda:{n}"):
                tensor.move(f"cuda:{n}")
        assert (client.get("t").devices, tensor.numpy().tolist()) == (["cuda:0"], [1, 2])


def test_the_cpu_goes_on_when_every_gpu_has_failed(start, tmp_path):
    with start("--failure_grace=1h", status=1) as server, server.connect() as client:
        for n in range(4):
            (tmp_path / f"sticky.{n}").touch()
            with refused("DEVICE_FAILED"):
                client.compute(*LOSS)
        assert client.compute(*LOSS, pool="all").device == "cpu:0"


def test_a_gpu_that_hangs_does_not_keep_a_failed_server_from_exiting(start, tmp_path):
    with start("--failure_grace=0", status=1) as server, server.connect() as client:
        (tmp_path / "hold.1").touch()
        client.compute_async(*LOSS, device="cuda:1")
        eventually(lambda: active_calls(client) == {"cuda:1": 1})
        (tmp_path / "sticky.0").touch()
        with refused("DEVICE_FAILED"):
            client.compute(*LOSS, device="cuda:0")
        assert server.process.wait(timeout=40) == 1


@pytest.mark.parametrize("fault", ["oom.2", "launch_oom.2", "sticky.2"])
def test_a_gpu_that_cannot_start_is_left_out_unless_it_was_named(start, tmp_path, fault):
    (tmp_path / fault).touch()
    with start(stderr=subprocess.PIPE) as server, server.connect() as client:
        assert client.describe().pools["default"] == ["cuda:0", "cuda:1", "cuda:3"]
    assert "going on without cuda:2" in server.log
    command = [LOSSD, "--listen=127.0.0.1:0", "--devices=cuda:2"]
    env = environment("simulated", GPUSIM_FAULTS=str(tmp_path))
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "leave it out of --devices" in done.stderr


def first_cells(table):
    return {line.split("|")[1] for line in table.splitlines() if line.startswith("|")}


def test_kernels_spill_nothing_move_few_bytes_and_are_all_in_the_manual():
    registers = run(sys.executable, ROOT / "bench/kernel_registers.py", BUILD)
    traffic = run(BUILD / "bin/kernel_meter", env=environment("simulated"))
    manual = (ROOT / "docs/gpu-kernels.md").read_text()
    assert traffic in manual
    assert first_cells(registers) <= first_cells(manual)  # The counts vary with ptxas.


def test_a_gpu_that_is_gone_after_a_restart_is_shown_until_that_is_accepted(tmp_path):
    def missing(gpus, *flags):
        env = environment("simulated", GPUSIM_DEVICES=str(gpus))
        with (
            Monitored(f"--data_dir={tmp_path}", *flags, env=env) as server,
            server.connect() as client,
        ):
            names = client.describe().missing_devices
            assert server.total("lossd_device_missing") == len(names)
            assert run(LOSSCTL, f"--server={server.address}", "status").count("missing") == len(
                names
            )
        return names

    assert [missing(2), missing(1), missing(1)] == [[], ["cuda:1"], ["cuda:1"]]
    assert [missing(1, "--devices=cuda:0"), missing(1)] == [[], []]
