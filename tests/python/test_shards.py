"""Sharded residents as users meet them: placing, errors, files, PyTorch and failures."""

import copy
import json
import os
import signal

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import lossd
import lossd.torch as lt
from harness import LOSSCTL, SIMULATOR, Server, environment, refused, run
from shards import BLOCK, Draw, backward, state_of

pytestmark = pytest.mark.once

FOUR = ["cpu:0", "cpu:1", "cpu:2", "cpu:3"]
ROWS = 6 * BLOCK + 100


def cpus(count, *flags, **keywords):
    devices = ",".join(f"cpu:{n}" for n in range(count))
    return Server(f"--devices={devices}", "--cpu_threads=1", *flags, **keywords)


@pytest.fixture(scope="module")
def four():
    with cpus(4, "--pools=a=cpu:0,cpu:1;b=cpu:2,cpu:3", "--memory_limit=16MiB") as server:
        yield server


@pytest.fixture
def client(four):
    with four.connect() as connected:
        lt.set_client(connected)
        yield connected
        lt.set_client(None)
        for resident in connected.list():
            if not resident.leased:
                resident.delete()


def test_rows_are_cut_at_blocks_and_the_layout_can_change(client):
    values = Draw(0).floats(ROWS, 64)  # Large enough to be streamed.
    tensor = client.put("t", values, sharded=True)
    assert tensor.devices == FOUR
    assert [stop - start for _, start, stop in tensor.shards] == [4096, 8192, 8192, 4196]
    assert client.get("t").shards[1] == lossd.Shard("cpu:1", 4096, 12288)
    assert [usage.weight_bytes for usage in client.jobs()["default"].devices.values()] == [
        256 * (stop - start) for _, start, stop in tensor.shards
    ]
    for change, devices, shards in [
        (lambda: tensor.shard("b"), FOUR[2:], 2),
        (lambda: tensor.move("cpu:1"), ["cpu:1"], 0),
        (lambda: client.shard("t"), FOUR, 4),
        (lambda: tensor.replicate("a"), FOUR[:2], 0),
        (lambda: tensor.shard("a"), FOUR[:2], 2),
    ]:
        assert (change().devices, len(tensor.refresh().shards)) == (devices, shards)
        assert np.array_equal(tensor.numpy(), values)
    assert tensor.write(values).version == 1
    assert np.array_equal(tensor.write(-values).numpy(), -values)


def test_only_what_names_no_device_and_fits_on_none_is_sharded_by_itself(client):
    assert not client.create(None, (ROWS, 8)).shards
    large = (8 * BLOCK, 160)
    with refused("OUT_OF_MEMORY", "shape", says="shard it"):
        client.create(None, large, device="cpu:0")
    assert client.create(None, large, pool="b").devices == FOUR[2:]
    with refused("OUT_OF_MEMORY", "shape", says="sharded over cpu:0, cpu:1, cpu:2 and cpu:3"):
        client.create(None, (8 * BLOCK, 1000))
    with refused("INVALID_OPTION", "sharded", "device"):
        client.create(None, large, device="cpu:0", sharded=True)


def test_a_misplaced_argument_is_named_with_both_layouts(client):
    student, teacher = (client.create(None, (ROWS, 2), pool=p, sharded=True) for p in "ab")
    rows = np.ones((1, 2), np.float32)
    heads = {"input": rows, "linear_weight": student, "teacher_input": rows}
    heads["teacher_weight"] = teacher
    layouts = ["sharded over cpu:0 and cpu:1", "sharded over cpu:2 and cpu:3"]
    with refused("DEVICE_MISMATCH", "teacher_weight", "linear_weight", says=layouts):
        client.compute("linear_kl_div", heads, on_mismatch="copy")
    teacher.move("cpu:1")
    with refused("DEVICE_MISMATCH", "teacher_weight", "linear_weight", says="whole on cpu:1"):
        client.compute("linear_kl_div", heads)
    assert client.compute("linear_kl_div", heads, on_mismatch="copy").output == 0

    layer = {"input": rows, "weight": student}
    with refused("DEVICE_MISMATCH", "weight", says=[layouts[0], "pool 'b'"]):
        client.compute("linear", layer, pool="b")
    with refused("DEVICE_MISMATCH", "weight", says="never copied"):
        client.compute("linear", layer, device="cpu:3", on_mismatch="copy")
    with refused("DEVICE_MISMATCH", "input"):
        client.compute("linear", layer | {"input": lossd.on("cpu:2", rows)})
    assert client.compute("linear", layer | {"input": lossd.on("cpu:1", rows)}).device == "cpu:1"


def test_an_op_that_cannot_take_shards_says_so(client):
    tensor = client.create(None, (ROWS, 2), sharded=True)
    with refused("DEVICE_MISMATCH", "input", says="cannot take shards"):
        client.compute("mse_loss", {"input": tensor, "target": tensor})
    with refused("DEVICE_MISMATCH", "input", says="except of 'weight' and 'bias'"):
        client.compute("linear", {"input": tensor, "weight": tensor})


def test_bad_indices_are_named_and_add_no_gradient(client):
    table = client.create("t", (ROWS, 2), sharded=True)
    group = client.join_group([table], "sgd")
    for arguments, reason, blamed in [
        ({"input": [1, ROWS, 5], "offsets": [0, 1]}, "INDEX_OUT_OF_RANGE", "input"),
        ({"input": [1, 2, 5], "offsets": [0, 9, 1]}, "INVALID_OFFSETS", "offsets"),
    ]:
        with refused(reason, blamed):
            group.backward([backward("embedding_bag", arguments | {"weight": table}, ["weight"])])
    group.step(lr=1)
    assert not table.numpy().any()


def test_very_many_rows_of_nothing_cost_nothing(client):
    rows = 200_000
    head = {"input": np.zeros((rows, 1), np.float32), "target": np.full(rows, -100)}
    head["linear_weight"] = client.create(None, (0, 1), sharded=True)
    head["normalizers"] = np.zeros((rows, 3), np.float32)
    asked = {"wrt": ["linear_weight"], "gradients_only": True}
    result = client.compute("linear_cross_entropy", head, {"max_workspace_bytes": 1000}, **asked)
    assert result.grads["linear_weight"].shape == (0, 1)

    weight = client.create(None, (1 << 40, 0), device="cpu:0")
    group = client.join_group([weight], "sgd")
    layer = {"input": np.zeros((0, 0), np.float32), "weight": weight}
    for change in (weight.refresh, weight.shard):
        group.backward(2 * [backward("linear", layer, ["weight"])])
        change()
        group.step(lr=1)
    assert weight.refresh().version == 3


def test_lossctl_makes_shows_and_changes_shards(four, client, tmp_path):
    def lossctl(*words):
        return run(LOSSCTL, f"--server={four.address}", *words)

    assert "cpu:2[0:4096],cpu:3[4096:5000]" in lossctl(
        "create", "t", "5000,2", "--sharded", "--pool=b"
    )
    assert "cpu:0[0:4096],cpu:1[4096:5000]" in lossctl("shard", "t", "a")
    np.save(tmp_path / "v.npy", Draw(0).floats(ROWS))
    lossctl("put", "v", tmp_path / "v.npy", "--sharded")
    lossctl("get", "v", tmp_path / "back.npy")
    assert client.get("v").devices == FOUR
    assert np.array_equal(np.load(tmp_path / "back.npy"), np.load(tmp_path / "v.npy"))


@pytest.mark.parametrize("flags", [[], ["--load_pool=default"]])
def test_a_loaded_tensor_that_fits_on_no_device_is_sharded(tmp_path, flags):
    tensors = {"large": Draw(0).floats(ROWS, 64), "small": Draw(1).floats(ROWS)}
    save_file(tensors, tmp_path / "model.safetensors")
    load = f"--load={tmp_path}/model.safetensors"
    with cpus(4, "--memory_limit=4MiB", load, *flags) as server, server.connect() as client:
        large = client.get("large")
        assert (len(large.shards), len(client.get("small").shards)) == (4, 0)
        result = client.compute("embedding", {"input": [0, ROWS - 1], "weight": large})
        assert np.array_equal(result.output, tensors["large"][[0, -1]])


def test_a_modules_bias_teacher_and_copy_follow_its_weight(client):
    head = lt.nn.LinearCrossEntropyLoss(4, ROWS, bias=True, sharded=True, pool="b")
    table = lt.nn.Embedding.from_pretrained(head.linear.weight)
    student = lt.nn.LinearKLDivLoss(2, ROWS, head.linear.weight)
    tables = lt.nn.EmbeddingBagCollection({"t": (ROWS, 2)}, sharded=True, pool="b")
    for parameter in [head.linear.bias, table.weight, student.weight, tables["t"].weight]:
        assert parameter.resident.shards == head.linear.weight.resident.shards
    assert copy.deepcopy(head).linear.bias.resident.shards == head.linear.weight.resident.shards
    assert (
        lt.nn.LinearKLDivLoss(2, ROWS, head.linear.weight, sharded=True).weight.resident.devices
        == FOUR[2:]
    )
    assert lt.nn.LinearKLDivLoss(2, ROWS, head.linear.weight, pool="a").device in FOUR[:2]
    assert "sharded=True" in repr(head)
    assert head.shard("a").linear.bias.resident.devices == FOUR[:2]
    assert head.place("cpu:3").linear.bias.resident.devices == ["cpu:3"]


def test_a_student_follows_a_teacher_that_fits_on_no_device(client):
    loss = lt.nn.LinearKLDivLoss(2, ROWS, torch.zeros(ROWS, 200))
    assert loss.weight.resident.devices == loss.teacher_weight.resident.devices == FOUR
    assert loss(torch.zeros(1, 2), torch.zeros(1, 200)).item() == 0


LIMIT = 8 << 20
WIDTH = 32
LARGE = 3 * LIMIT // (4 * WIDTH)


def train_large(server, first, last):
    """A table and a head of three times LIMIT each, with no option for that."""
    with server.connect() as client:
        lt.set_client(client)
        table = lt.nn.EmbeddingBag(LARGE, WIDTH, sparse=True, name="table", seed=1)
        head = lt.nn.LinearCrossEntropyLoss(WIDTH, LARGE, bias=True, name="head", seed=2)
        parameters = [*table.parameters(), *head.parameters()]
        optimizer = lt.optim.RowwiseAdagrad(parameters, lr=0.1)
        losses = []
        for step in range(first, last):
            ids = torch.from_numpy(Draw(step).random.integers(0, LARGE, (8, 4)))
            optimizer.zero_grad()
            loss = head(table(ids), ids[:, 0])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 0.1)
            optimizer.step()
            losses.append(loss.item())
        client.checkpoints.save()
        lt.set_client(None)
        return (
            losses,
            [state_of(p.resident) for p in parameters],
            head.linear.weight.resident.devices,
        )


def test_weights_larger_than_a_device_train_and_resume_on_any_number(tmp_path):
    with cpus(1, f"--data_dir={tmp_path}/whole") as server:
        losses, end, _ = train_large(server, 0, 5)
    assert len(set(losses)) == 5

    # The head's gradient is as large as the head, so these need room for nine times LIMIT.
    killed = {"status": -signal.SIGKILL}
    for step, (count, mebibytes, keywords) in enumerate(
        [(12, 8, {}), (4, 24, killed), (3, 32, {}), (1, 1024, killed), (12, 8, {})]
    ):
        flags = f"--memory_limit={mebibytes}MiB", f"--data_dir={tmp_path}/cut"
        with cpus(count, *flags, **keywords) as server:
            own, state, devices = train_large(server, step, step + 1)
            assert (own, len(devices)) == ([losses[step]], count)
            if keywords:
                os.kill(server.process.pid, signal.SIGKILL)
                server.process.wait()
    assert state == end
    newest = [max((tmp_path / name).glob("*-auto")) for name in ("whole", "cut")]
    for file in ("residents.safetensors", "optimizer.safetensors"):
        assert (newest[0] / file).read_bytes() == (newest[1] / file).read_bytes()


def test_a_whole_weight_that_no_longer_fits_is_restored_as_shards(tmp_path):
    with cpus(1, f"--data_dir={tmp_path}") as server:
        _, saved, _ = train_large(server, 0, 1)
    with cpus(12, "--memory_limit=10MiB", f"--data_dir={tmp_path}") as server:
        _, restored, devices = train_large(server, 1, 1)
        assert (restored, len(devices)) == (saved, 12)
        assert len(train_large(server, 1, 2)[0]) == 1


def test_small_tensors_leave_room_for_the_shards_of_large_ones(tmp_path):
    with cpus(1, f"--data_dir={tmp_path}/data") as server, server.connect() as client:
        client.create("a", (4 * BLOCK, 48))
        client.create("b", (4 * BLOCK, 128))
        client.checkpoints.save()
    (file,) = tmp_path.glob("data/*-auto/residents.safetensors")
    for flag in (f"--data_dir={tmp_path}/data", f"--load={file}"):
        with cpus(4, "--memory_limit=4MiB", flag) as server, server.connect() as client:
            assert [resident.devices for resident in client.list()] == [FOUR, FOUR]


def test_shards_are_restored_in_their_pool_and_the_manifest_lists_them_apart(tmp_path):
    flags = "--pools=a=cpu:2,cpu:3", f"--data_dir={tmp_path}"
    with cpus(4, *flags) as server, server.connect() as client:
        values = client.create("t", (ROWS, 2), init="normal", pool="a", sharded=True).numpy()
        client.checkpoints.save()
    folder = max(tmp_path.glob("*-auto"))
    (entry,) = json.loads((folder / "manifest.json").read_text())["residents"]
    assert (entry["devices"], entry["shards"]) == (["cpu:2"], FOUR[2:])
    assert np.array_equal(load_file(folder / "residents.safetensors")["t"], values)
    for flags, devices in [
        (["--pools=a=cpu:0,cpu:1,cpu:3"], ["cpu:0", "cpu:1", "cpu:3"]),
        ([], FOUR),
    ]:
        with cpus(4, *flags, f"--data_dir={tmp_path}") as server, server.connect() as client:
            assert client.get("t").devices == devices
            assert np.array_equal(client.get("t").numpy(), values)


@pytest.mark.skipif(not SIMULATOR.exists(), reason="lossd was built without nvcc")
def test_a_failed_device_is_named_with_its_rows_and_a_restore_goes_on_without_it(tmp_path):
    env = environment("simulated", GPUSIM_FAULTS=str(tmp_path))
    # The old shards and the new ones would not fit together.
    flags = "--failure_grace=1h", f"--data_dir={tmp_path}/data", "--memory_limit=1MiB"
    with Server(*flags, env=env, status=1) as server, server.connect() as client:
        table = client.create("t", (4 * BLOCK, 26), init="normal", sharded=True)
        client.create("other", (4 * BLOCK, 2), sharded=True)
        values = table.numpy()
        client.checkpoints.save("good")
        (tmp_path / "sticky.2").touch()
        says = ["cuda:2 has failed", "Rows 8192 to 12287 of 't'", "restore a checkpoint"]
        for ids in ([0, 2 * BLOCK], [0]):  # It fails during the first call.
            with refused("DEVICE_FAILED", "weight", says=says):
                client.compute("embedding", {"input": ids, "weight": table})
        for attempt in (table.numpy, table.shard, lambda: table.move("cpu:0")):
            with refused("DEVICE_FAILED", "name", says=says):
                attempt()
        client.delete("other")
        with refused("DEVICE_FAILED", "name", says=says):
            client.checkpoints.save()
        client.checkpoints.restore("good")
        assert client.get("t").devices == ["cuda:0", "cuda:1", "cuda:3"]
        assert np.array_equal(client.get("t").numpy(), values)
