import hashlib
import json
import resource
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import lossd
from harness import (
    LOSSCTL,
    ROOT,
    Server,
    eventually,
    refusal_to_start,
    refused,
    run,
)

pytestmark = pytest.mark.once

FIXTURE = ROOT / "tests/data/checkpoint-v1"
FILES = ["manifest.json", "manifest.json.sha256", "residents.safetensors", "optimizer.safetensors"]
TABLES = {"sgd": "float32", "adagrad": "float16", "rowwise_adagrad": "float32", "adamw": "bfloat16"}


def train(client, steps):
    for optimizer in TABLES:
        table = client.get(f"tables/{optimizer}")
        group = client.join_group([table], optimizer)
        while group.steps < steps:
            arguments = {"input": [group.steps % 3, 4], "weight": table}
            group.backward([lossd.Call("embedding", arguments, accumulate=["weight"])])
            group.step(lr=0.1, **({"momentum": 0.9} if optimizer == "sgd" else {}))


def populate(client):
    """What the fixture holds."""
    client.put("__metadata__", np.arange(3), origin="made by populate").replicate()
    client.put("../пусто", np.zeros((0, 2), np.bool_))
    for optimizer, dtype in TABLES.items():
        client.create(f"tables/{optimizer}", (5, 3), dtype=dtype, init="normal", device="cpu:1")
    train(client, 2)


def contents(client):
    def of(resident):
        steps, state = resident.optimizer_state()
        tensors = {name: array.tobytes() for name, array in state.items()}
        described = (resident.dtype, resident.shape, resident.origin, resident.version)
        return (*described, resident.numpy().tobytes(), steps, tensors)

    return {resident.name: of(resident) for resident in client.list()}


def serve(folder, *flags, **keywords):
    return Server(f"--data_dir={folder}", "--devices=cpu:0,cpu:1", *flags, **keywords)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The contents after two steps and after five, on a server that never stopped."""
    with serve(tmp_path_factory.mktemp("data")) as server, server.connect() as client:
        populate(client)
        early = contents(client)
        train(client, 5)
        return early, contents(client)


def test_sigterm_saves_and_a_start_on_other_devices_resumes_bit_for_bit(tmp_path, unbroken):
    with serve(tmp_path) as server, server.connect() as client:
        populate(client)
        before = client.get("tables/sgd")
        client.put(None, [1])
        client._lease.drop()  # Its tensor outlives the client, until the server stops.
    with serve(tmp_path) as server, server.connect() as client:
        assert client.get("__metadata__").devices == ["cpu:0", "cpu:1"]
        after = client.get("tables/sgd")
        assert (after.device, after.revision) == ("cpu:1", before.revision)
        assert after.incarnation != before.incarnation
    with Server(f"--data_dir={tmp_path}") as server, server.connect() as client:
        assert len(client.checkpoints.list()) == 1, "nothing had changed"
        assert contents(client) == unbroken[0]
        train(client, 5)
        assert contents(client) == unbroken[1]


def test_the_checkpoint_of_format_1_opens_and_trains_on(tmp_path, unbroken):
    """Never write this fixture again: a later format gets one of its own."""
    shutil.copytree(FIXTURE, tmp_path / "data")
    with serve(tmp_path / "data") as server, server.connect() as client:
        assert contents(client) == unbroken[0]
        train(client, 5)
        assert contents(client) == unbroken[1]


def test_each_checkpoint_in_a_folder_of_release_0_1_opens_as_the_job_default(tmp_path, unbroken):
    """The server and the client of 254ac35 wrote it. Never write it again."""
    data = shutil.copytree(ROOT / "tests/data/folder-0.1", tmp_path / "data")
    steps = {
        "0000000001-early": 2,
        "0000000003-auto": 3,
        "0000000004-best": 4,
        "0000000005-auto": 5,
    }
    with serve(data) as server, server.connect(job="default") as client:
        assert contents(client) == unbroken[1]
        assert [saved.folder for saved in client.checkpoints.list()] == list(steps)
        for folder, count in steps.items():
            client.checkpoints.restore(folder)
            assert client.get("tables/adamw").optimizer_state()[0] == count
            train(client, 5)
            assert contents(client) == unbroken[1]


def test_a_folder_with_jobs_opens(tmp_path, unbroken):
    """As release 0.2 lays it out. Never write it again."""
    with serve(shutil.copytree(ROOT / "tests/data/folder-0.2", tmp_path / "data")) as server:
        for job, expected in zip(["default", "alice"], unbroken, strict=True):
            with server.connect(job=job) as client:
                assert contents(client) == expected


def test_other_tools_read_and_check_a_checkpoint(tmp_path):
    with serve(tmp_path) as server, server.connect() as client:
        weight = client.create("a/weight", (3, 2), init="normal").numpy()
        folder = tmp_path / client.checkpoints.save("step-7.final").folder
    assert load_file(folder / "residents.safetensors")["a/weight"].tolist() == weight.tolist()
    assert "OK" in run("sha256sum", "--check", "manifest.json.sha256", cwd=folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["format_version"] == 1
    for name, checksum in manifest["sha256"].items():
        assert hashlib.sha256((folder / name).read_bytes()).hexdigest() == checksum


def test_restoring_by_name_rolls_back_and_old_handles_get_state_lost(tmp_path, unbroken):
    with serve(tmp_path) as server, server.connect() as client:
        populate(client)
        for name in ["early", None, "early", None, None]:
            client.checkpoints.save(name)
        train(client, 4)
        table = client.get("tables/sgd")
        group = client.join_group([table], "sgd")
        later = client.put("later", [1])
        assert client.checkpoints.restore("early").folder == "0000000003-early"
        later.delete()
        assert contents(client) == unbroken[0]
        with refused("STATE_LOST", "name"):
            table.numpy()
        with refused("STATE_LOST", "ticket"):
            group.step()
        names = [saved.name for saved in client.checkpoints.list()]
        assert names == ["early", "auto", "auto", "restored"]
        with refused("CHECKPOINT_NOT_FOUND", "name", says="did you mean 'early'"):
            client.checkpoints.restore("erly")


def test_each_listed_checkpoint_is_restored_and_discarded_by_itself(tmp_path):
    with serve(tmp_path) as server, server.connect(job="a") as client:
        for value in (1, 2):
            client.put("weight", [value], replace=True)
            client.checkpoints.save()
        older, newer = client.checkpoints.list()
        assert client.checkpoints.restore(older.folder) == older
        assert client.get("weight").numpy().tolist() == [1]
        client.checkpoints.delete(older.folder)
        assert client.checkpoints.list()[0] == newer
        client.checkpoints.save()
        client.checkpoints.delete("auto")
        assert [saved.name for saved in client.checkpoints.list()] == ["auto", "restored"]


def test_a_crash_does_not_undo_a_rollback(tmp_path):
    with serve(tmp_path, status=-9) as server, server.connect() as client:
        for name, value in [("good", 1), ("bad", 2)]:
            client.put("weight", [value], replace=True)
            client.checkpoints.save(name)
        client.checkpoints.restore("good")
        server.process.kill()
    with serve(tmp_path) as server, server.connect() as client:
        assert client.get("weight").numpy().tolist() == [1]


def test_the_timer_saves_what_has_changed(tmp_path):
    with serve(tmp_path, "--checkpoint_interval=20ms", status=-9) as server:
        with server.connect() as client:
            client.put("kept", [7])
            eventually(client.checkpoints.list)
        server.process.kill()
    with serve(tmp_path) as server, server.connect() as client:
        assert client.get("kept").numpy().tolist() == [7]


def test_no_name_reaches_outside_the_folder(tmp_path):
    (tmp_path / "neighbour").mkdir()
    with serve(tmp_path / "data") as server, server.connect() as client:
        checkpoints = client.checkpoints
        for name in ["../neighbour", str(tmp_path / "neighbour"), "a/b", "a\0", "é", "x" * 101]:
            for action in (checkpoints.save, checkpoints.restore, checkpoints.delete):
                with refused("INVALID_VALUE", "name"):
                    action(name)
        assert checkpoints.save("..").folder == "0000000001-.."
        checkpoints.delete("..")
        with refused("INVALID_VALUE", "name"):
            checkpoints.delete("")
        assert {path.name for path in tmp_path.rglob("*")} == {".lossd-lock", "data", "neighbour"}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda path: path.write_bytes(b""), lambda path: path.unlink()]
)
def test_a_damaged_file_is_named_and_the_checkpoint_before_is_whole(
    tmp_path, unbroken, file, damage
):
    data = shutil.copytree(FIXTURE, tmp_path / "data")
    with serve(data, status=-9) as server, server.connect() as client:
        train(client, 5)
        newest = data / client.checkpoints.save("newest").folder
        damage(newest / file)
        with refused(
            "CHECKPOINT_DAMAGED", "name", says=[newest.name, file.removesuffix(".sha256")]
        ):
            client.checkpoints.restore("newest")
        assert contents(client) == unbroken[1]
        server.process.kill()
    assert "move that folder" in refusal_to_start(f"--data_dir={data}")
    newest.rename(tmp_path / "aside")
    with serve(data) as server, server.connect() as client:
        assert contents(client) == unbroken[0]


@pytest.mark.parametrize(
    ("edit", "says"),
    [
        (lambda m: m.update(format_version=2), "format version 2"),
        (lambda m: m.pop("groups"), "groups"),
        (lambda m: m["residents"][-1].update(key="none"), "lacks the values"),
        (lambda m: m["residents"][-1].update(group="none"), "not valid"),
        (lambda m: m["residents"][-1].update(key="~__metadata__"), "cannot be trained"),
        (
            lambda m: m["residents"][-1].update(
                optimizer_state={"momentum_buffer": "tables/rowwise_adagrad/sum"}
            ),
            "float32[5,3]",
        ),
    ],
)
def test_a_manifest_is_not_trusted_for_its_checksum_alone(tmp_path, edit, says):
    folder = next(shutil.copytree(FIXTURE, tmp_path / "data").iterdir())
    manifest = json.loads((folder / "manifest.json").read_text())
    edit(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "manifest.json.sha256").write_text(run("sha256sum", "manifest.json", cwd=folder))
    assert says in refusal_to_start(f"--data_dir={folder.parent}")


def test_a_full_disk_leaves_the_last_checkpoint_whole_and_fails_the_exit(tmp_path):
    with serve(tmp_path, status=1, stderr=subprocess.PIPE) as server, server.connect() as client:
        client.put("small", [1])
        client.checkpoints.save("only")
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4096, 4096))
        client.create("large", 10_000)
        with refused("DISK_FULL", says="make room"):
            client.checkpoints.save("only")
    assert "make room" in server.log
    assert sorted(path.name for path in tmp_path.iterdir()) == [".lossd-lock", "0000000001-only"]
    with serve(tmp_path) as server, server.connect() as client:
        assert [resident.name for resident in client.list()] == ["small"]


def test_a_folder_has_one_server_and_a_server_without_one_says_so(tmp_path, client):
    with serve(tmp_path):
        assert "another lossd" in refusal_to_start(f"--data_dir={tmp_path}")
    assert "--data_dir" in refusal_to_start(f"--data_dir={tmp_path}/.lossd-lock/below")
    with refused("INVALID_OPTION", "data_dir", says="--data_dir"):
        client.checkpoints.save()


def test_lossctl_saves_lists_and_restores(tmp_path):
    with serve(tmp_path) as server, server.connect() as client:

        def lossctl(*words):
            return run(LOSSCTL, *words, f"--server={server.address}")

        client.put("kept", [1])
        assert "0000000001-mine" in lossctl("save", "mine")
        client.delete("kept")
        lossctl("restore", "mine")
        assert client.get("kept").numpy().tolist() == [1]
        assert "mine" in lossctl("checkpoints")
        unset = [LOSSCTL, "restore", "", f"--server={server.address}"]
        assert subprocess.run(unset, capture_output=True).returncode == 1
        lossctl("discard", "mine")
        assert client.checkpoints.list() == []


def test_loaded_weights_are_read_only_and_the_same_on_every_server(tmp_path):
    file = tmp_path / "model.safetensors"
    head = np.arange(6).reshape(3, 2).astype(ml_dtypes.bfloat16)
    save_file({"lm_head.weight": head, "other": np.ones(2, np.float32)}, file)
    address = f"unix:{tmp_path}/socket"
    with lossd.connect(address) as client:
        with serve(tmp_path / "data", f"--load={file}", listen=address):
            weight = client.get("lm_head.weight")
            assert weight.devices == client.get("other").devices
            for action in [
                weight.delete,
                lambda: weight.write(head),
                lambda: client.put(weight.name, head, replace=True),
                lambda: client.join_group([weight], "sgd"),
            ]:
                with refused("INVALID_VALUE", "name", says="--load"):
                    action()
            client.put("own", [1])
        flags = [f"--load={file}:lm_head.weight", "--load_pool=all"]
        with serve(tmp_path / "data", *flags, listen=address):
            output = client.compute("linear", {"input": [1, 1], "weight": weight}).output
            assert (output.tolist(), weight.refresh().devices) == ([1, 5, 9], ["cpu:0", "cpu:1"])
            assert [resident.name for resident in client.list()] == ["lm_head.weight", "own"]
        save_file({"lm_head.weight": head + 1}, file)
        with Server(f"--load={file}", listen=address), refused("STATE_LOST", "name"):
            weight.numpy()

    assert "did you mean 'lm_head.weight'" in refusal_to_start(f"--load={file}:lm_head.wieght")
    assert "is taken" in refusal_to_start(f"--load={file},{file}")
    assert "commas" in refusal_to_start(f"--load={file}", f"--load={file}")
    assert "bad safetensors" in refusal_to_start(f"--load={ROOT}/LICENSE")
