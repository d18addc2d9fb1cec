"""Jobs keep their work apart, and an operator sees who holds what."""

import json
import subprocess

import grpc
import numpy as np
import pytest
from safetensors.numpy import save_file

import lossd
from harness import LOSSCTL, Server, environment, eventually, killed_after, refused, run
from test_checkpoints import flip_a_bit
from test_monitoring import Monitored
from test_wire import SERVICE
from trainers import Trainer, steps_in

pytestmark = pytest.mark.once


@pytest.fixture
def saving(tmp_path):
    with Server(f"--data_dir={tmp_path}") as server:
        yield server


def test_a_restore_or_a_delete_changes_no_other_job(saving):
    with saving.connect(job="a") as a, saving.connect(job="b") as b, saving.connect() as plain:
        first, second = Trainer(a).step(), Trainer(b).step()
        a.checkpoints.save("early")
        first.step(2)
        second.step(5)
        a.checkpoints.restore("early")
        second.step()
        assert (steps_in(a), steps_in(b), plain.list(), b.checkpoints.list()) == (1, 7, [], [])
        with refused("CHECKPOINT_NOT_FOUND", "name"):
            b.checkpoints.restore("early")
        a.delete_job()
        plain.delete_job()
        with refused("UNKNOWN_JOB", "job"):
            plain.delete_job("bb")
        second.step()
        assert (a.list(), steps_in(b), plain.jobs()["a"].devices) == ([], 8, {})


def test_a_start_restores_each_job_but_a_deleted_one(tmp_path):
    with Server(f"--data_dir={tmp_path}") as server:
        for steps, job in enumerate(["default", "..", "gone"], 1):
            with server.connect(job=job) as client:
                Trainer(client).step(steps)
        with server.connect(job="gone") as client:
            client.checkpoints.save("last")
            client.delete_job()
    with Server(f"--data_dir={tmp_path}") as server, server.connect(job="gone") as gone:
        assert set(gone.jobs()) == {"default", ".."}
        gone.checkpoints.restore("last")
        with server.connect() as plain, server.connect(job="..") as dots:
            assert [steps_in(client) for client in (plain, dots, gone)] == [1, 2, 3]


def test_the_job_comes_from_the_keyword_or_the_environment(saving, monkeypatch):
    monkeypatch.setenv("LOSSD_JOB", "a")
    with saving.connect() as implied, saving.connect(job="b") as named:
        implied.put("of-a", [1])
        named.put("of-b", [1])
    lossctl = LOSSCTL, f"--server={saving.address}", "list"
    assert "of-a" in run(*lossctl, env=environment())
    assert "of-b" in run(*lossctl, "--job=b", env=environment())


@pytest.mark.parametrize("name", ["../b", "a b", "x" * 101])
def test_a_bad_name_is_refused_by_the_client_and_by_the_server(saving, name):
    with refused("INVALID_VALUE", "job"):
        saving.connect(job=name)
    with grpc.insecure_channel(saving.address) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(SERVICE + "ListTensors")(b"", 10, [("lossd-job", name)])
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_what_a_live_client_trains_is_taken_only_by_force(saving):
    with saving.connect() as other:
        with killed_after(
            saving, "t = Trainer(client).step(); client.checkpoints.save(); t.step()"
        ) as child:
            for action in (other.checkpoints.restore, other.delete_job):
                with refused("IN_USE", "force", says=["'table'", f"pid {child.pid}"]):
                    action()
            assert steps_in(other) == 2
            other.checkpoints.restore(force=True)
            assert steps_in(other) == 1
        with killed_after(saving, "t = Trainer(client).step()"):
            pass
        eventually(lambda: not other.jobs()["default"].clients)
        other.checkpoints.restore()
        assert steps_in(other) == 1


def test_a_damaged_checkpoint_suspends_its_job_alone(tmp_path):
    with Server(f"--data_dir={tmp_path}") as server:
        for job in "ab":
            with server.connect(job=job) as client:
                trainer = Trainer(client).step()
                client.checkpoints.save("good")
                trainer.step()
    flip_a_bit(next(tmp_path.glob("job-a/*-auto/residents.safetensors")))
    with (
        Monitored(f"--data_dir={tmp_path}") as server,
        server.connect(job="a") as a,
        server.connect(job="b") as b,
    ):
        assert (steps_in(b), server.total("lossd_jobs_suspended")) == (2, 1)
        with refused("CHECKPOINT_DAMAGED", "job", says="residents.safetensors"):
            a.create("table", 1)
        a.checkpoints.restore("good")
        assert (steps_in(a), server.total("lossd_jobs_suspended")) == (1, 0)


def test_each_jobs_bytes_are_shown_and_add_up_to_the_devices(tmp_path):
    save_file({"frozen": np.ones(256, np.float32)}, tmp_path / "model.safetensors")
    with (
        Monitored(f"--load={tmp_path}", "--data_dir=none") as server,
        server.connect(job="a") as a,
        server.connect(job="b") as b,
    ):
        trainer = Trainer(a, shape=(1024, 256), optimizer="adamw").step()
        trainer.backward()
        b.put("copy", b.get("frozen").numpy())
        rows = {name: job.devices["cpu:0"] for name, job in b.jobs().items()}
        parts = {n: (r.weight_bytes, r.state_bytes, r.gradient_bytes) for n, r in rows.items()}
        assert parts == {
            "": (1024, 0, 0),
            "a": (1 << 20, 2 << 20, parts["a"][2]),
            "b": (1024, 0, 0),
        }
        assert parts["a"][2] >= 2 * 1024
        assert sum(map(sum, parts.values())) == b.describe().devices["cpu:0"].memory_resident
        assert rows["a"].compute_seconds > 0
        assert server.total("lossd_job_memory_bytes", lossd_job="a") == sum(parts["a"])
        lossctl = LOSSCTL, f"--server={server.address}"
        assert "a cpu:0 1.0 MiB 2.0 MiB" in " ".join(run(*lossctl, "top").split())
        assert "2.0 MiB" in run(*lossctl, "list", "--job=a")
        run(*lossctl, "drop", "a", "--force")
        assert [resident.name for resident in a.list()] == ["frozen"]


def test_logs_name_the_job_and_metrics_name_only_so_many():
    with Monitored("--log_format=json", stderr=subprocess.PIPE) as server:
        for number in range(40):
            with server.connect(job=f"job-{number}") as client:
                client.put("t", np.zeros(256, np.uint8))
        with server.connect(job="typist") as client, refused("TENSOR_NOT_FOUND", "name"):
            client.get("tpyo")
        assert server.total("lossd_job_memory_bytes") == 40 * 256
        assert server.total("lossd_job_memory_bytes", lossd_job="(other)") == 8 * 256
    assert "typist" in [json.loads(line).get("job") for line in server.log.splitlines()]


def test_an_error_about_memory_names_the_module_and_the_part():
    module = {"origin": "model.items"}
    with Server("--memory_limit=64MiB", "--data_dir=none") as server, server.connect() as client:
        with pytest.raises(lossd.Error, match=r"the weights of 'table' \(model\.items") as caught:
            client.create("table", (1 << 20, 64), **module)
        assert caught.value.reason == "OUT_OF_MEMORY"
        trainer = Trainer(client, shape=(160_000, 64), optimizer="adamw", **module)
        with pytest.raises(lossd.Error, match=r"state of 'table' \(model\.items") as caught:
            trainer.step()
        assert (caught.value.reason, "less state" in str(caught.value)) == ("OUT_OF_MEMORY", True)
        arguments = {"input": np.ones((1, 64), np.float32), "weight": trainer.table}
        with pytest.raises(lossd.Error, match=r"the gradient of 'table' \(model\.items") as caught:
            trainer.group.backward([lossd.Call("linear", arguments, accumulate=["weight"])])
        assert caught.value.reason == "OUT_OF_MEMORY"
