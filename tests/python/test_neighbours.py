"""No job stops another, by its checkpoints, its downloads or its memory."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import lossd
from harness import SANITIZED, Server, eventually, killed_after, memory_used, refused
from lossd.v1 import residents_pb2
from test_limits import minutes_of_work, upload
from test_monitoring import Monitored
from test_wire import SERVICE, put_header
from trainers import Trainer, steps_in

pytestmark = pytest.mark.once

TWO_POOLS = ["--devices=cpu:0,cpu:1", "--pools=a=cpu:0;b=cpu:1", "--cpu_threads=1"]
MIB = 1 << 20


def test_a_save_that_waits_delays_no_step_and_what_timed_out_behind_it_never_runs(tmp_path):
    with (
        Server(*TWO_POOLS, "--memory_limit=4GiB", f"--data_dir={tmp_path}") as server,
        server.connect() as client,
        server.connect(timeout=0.3) as hasty,
        server.connect(job="other", pool="b") as other,
        ThreadPoolExecutor() as threads,
    ):
        stuck, free = (Trainer(client, f"on-{n}", device=f"cpu:{n}").step() for n in range(2))
        client.checkpoints.save("best")
        stuck.backward()
        with minutes_of_work(server, client, "cpu:0") as running:
            step = threads.submit(stuck.group.step, lr=1)
            time.sleep(0.2)
            save = threads.submit(client.checkpoints.save, "waiting")
            time.sleep(0.2)
            free.step(3)
            Trainer(other).step()
            other.checkpoints.save()
            for request in (
                lambda: hasty.checkpoints.restore("best", force=True),
                lambda: hasty.checkpoints.delete("best"),
                lambda: hasty.checkpoints.save("best"),
                lambda: hasty.delete_job(force=True),
            ):
                with refused("DEADLINE_EXCEEDED"):
                    request()
            assert (step.done(), save.done()) == (False, False)
            client.delete("square")
            running.cancel()
        save.result()
        client.checkpoints.save("last")
        folders = [saved.folder for saved in client.checkpoints.list()]
        assert folders == ["0000000001-best", "0000000002-waiting", "0000000003-last"]
        assert [steps_in(client, f"on-{n}") for n in range(2)] == [2, 4]


@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_a_paused_download_holds_up_nothing_and_never_mixes_versions(tmp_path, transport):
    listen = {"tcp": "127.0.0.1:0", "unix": f"unix:{tmp_path}/socket"}[transport]
    request = residents_pb2.ReadTensorRequest(resident={"name": "table"}).SerializeToString()
    with (
        Server("--stall_timeout=10m", f"--data_dir={tmp_path}/data", listen=listen) as server,
        server.connect(timeout=30) as client,
        grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel,
    ):
        trainer = Trainer(client, shape=(16_000, 1000))
        download = channel.unary_stream(SERVICE + "ReadTensor")(request)
        next(download)
        trainer.step()
        client.checkpoints.save()
        with pytest.raises(grpc.RpcError, match="changed"):
            list(download)


def test_a_request_waits_for_memory_that_will_come_free():
    with (
        Monitored("--memory_limit=64MiB") as server,
        server.connect(job="patient") as patient,
        server.connect(job="hasty", timeout=0.5) as hasty,
        ThreadPoolExecutor() as threads,
        upload(server, "PutTensorStream", put_header("t", 40 * MIB)) as (call, _),
    ):
        eventually(lambda: memory_used(patient) == 40 * MIB)
        with pytest.raises(lossd.Error, match="no room"):
            hasty.create("t", 40 * MIB, dtype="uint8")
        waiting = threads.submit(patient.create, "t", 40 * MIB, dtype="uint8")
        eventually(lambda: server.total("lossd_requests_total", reason="OVERLOADED") > 10)
        call.cancel()
        assert waiting.result().shape == (40 * MIB,)
        with refused("OUT_OF_MEMORY", "shape"):
            patient.create("never", 40 * MIB, dtype="uint8")


DENSE_GRADIENT = """
head = Trainer(client, shape=(20_480, 256))
arguments = {"input": np.ones((1, 256), np.float32), "weight": head.table}
head.group.backward([lossd.Call("linear", arguments, accumulate=["weight"])])
"""


@pytest.mark.parametrize(
    ("holding", "left"),
    [
        (DENSE_GRADIENT, 20 * MIB),
        ("unnamed = client.create(None, (40_960, 256))", 0),
        ("unnamed = Trainer(client, None, (40_960, 256)).step()", 0),
    ],
    ids=["gradient", "unnamed", "trained"],
)
def test_a_dead_clients_memory_goes_to_whoever_waits_for_it(holding, left):
    with (
        Server("--memory_limit=80MiB", "--lease_grace=1s", "--data_dir=none") as server,
        server.connect(job="next") as client,
    ):
        with killed_after(server, holding):
            assert memory_used(client) >= 40 * MIB
        eventually(lambda: not client.jobs()["default"].clients)
        client.create("t", 50 * MIB, dtype="uint8")
        assert memory_used(client) == 50 * MIB + left


def test_another_jobs_resident_does_not_take_the_room_of_a_trainers_gradient():
    with Server("--memory_limit=64MiB", "--data_dir=none") as server, server.connect(job="b") as b:
        with server.connect(job="a") as a:
            head = Trainer(a, shape=(20_480, 256))
            arguments = {"input": np.ones((1, 256), np.float32), "weight": head.table}
            for _ in range(2):
                head.group.backward([lossd.Call("linear", arguments, accumulate=["weight"])])
                head.group.step()
                with refused("OUT_OF_MEMORY", "shape", says="20.0 MiB more for their gradients"):
                    b.create("t", 30 * MIB, dtype="uint8")
        assert b.create("t", 30 * MIB, dtype="uint8").shape == (30 * MIB,)


@pytest.mark.parametrize("change", ["a device is gone", "a folder is copied"])
def test_when_a_start_is_short_of_memory_the_job_that_was_in_place_gets_it(tmp_path, change):
    flags = ["--memory_limit=16MiB", f"--data_dir={tmp_path}", "--devices=cpu:0,cpu:1"]
    with Server(*flags) as server:
        for job, device in [("z", "cpu:0"), ("m", "cpu:1")]:
            with server.connect(job=job) as client:
                client.create("t", 10 * MIB, dtype="uint8", device=device)
                client.checkpoints.save()
    if change == "a device is gone":
        flags.pop()
    else:
        shutil.copytree(tmp_path / "job-z", tmp_path / "job-a.bak", copy_function=shutil.copy)
    with Server(*flags) as server, server.connect() as client:
        suspended = [name for name, job in client.jobs().items() if job.problem]
    assert suspended == ["m" if change == "a device is gone" else "a.bak"]


def test_trained_unnamed_weights_wait_for_their_client_while_there_is_room():
    with Server("--lease_grace=100ms") as server, server.connect() as client:
        trainer, scratch = Trainer(client, None).step(), client.put(None, [1])
        trainer.backward()
        client._lease.drop()  # As a lost connection would.
        eventually(lambda: client.jobs()["default"].residents == 1)
        with refused("TENSOR_NOT_FOUND", "name"):
            scratch.numpy()
        with refused("STATE_LOST", "ticket", says="zero_grad"):
            trainer.group.step(lr=1)
        trainer.group.zero_grad()
        assert trainer.step().table.numpy()[1, 0] == -2


def test_small_residents_count_against_a_budget():
    with Server("--max_residents=3") as server, server.connect(job="a") as a, server.connect() as b:
        kept = [a.put(f"t{n}", [1]) for n in range(3)]
        with pytest.raises(lossd.Error, match="--max_residents"):
            b.put("t", [1])
        kept[0].delete()
        assert b.put("t", [1]).shape == (1,)


@pytest.mark.parametrize("holding", ["client.put(None, [1])", "Trainer(client, None).step()"])
def test_a_dead_clients_place_in_that_budget_is_waited_for(holding):
    with Server("--max_residents=1", "--lease_grace=500ms") as server, server.connect(job="a") as a:
        with killed_after(server, f"held = {holding}"):
            pass
        eventually(lambda: not a.jobs()["default"].clients)
        assert a.put("t", [1]).shape == (1,)


def test_a_request_of_too_many_parts_is_refused_before_it_is_decoded():
    with Server() as server, grpc.insecure_channel(server.address) as channel:
        before = server.peak_memory()
        with pytest.raises(grpc.RpcError, match="1024"):
            channel.unary_unary(SERVICE + "Compute")(b"\x0a\x00" * 1_000_000, 60)
        assert SANITIZED or server.peak_memory() - before < 40 * MIB
