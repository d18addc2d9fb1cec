"""What is said to be saved is saved, whatever befalls the server or its folder."""

import contextlib
import fcntl
import os
import re
import resource
import shutil
import signal
import stat
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.numpy import load

from harness import LOSSCTL, LOSSD, SANITIZED, Server, environment, eventually, refused, run
from trainers import Trainer, steps_in

pytestmark = pytest.mark.once

STOP_SIGNALS = [
    "SIGTERM",
    "SIGINT",
    "SIGHUP",
    "SIGQUIT",
    "SIGUSR1",
    "SIGUSR2",
    "SIGXCPU",
    "SIGALRM",
]


def serve(folder, *flags, **keywords):
    """With no signal ignored, as some are in a shell's background."""
    return Server(f"--data_dir={folder}", *flags, under=["env", "--default-signal"], **keywords)


def steps_after_a_start(folder):
    with serve(folder) as server, server.connect() as client:
        return steps_in(client)


@pytest.mark.parametrize("name", STOP_SIGNALS)
def test_each_signal_saves_though_the_logs_reader_has_gone(tmp_path, name):
    reader, writer = os.pipe()
    with serve(tmp_path, stderr=writer) as server, server.connect() as client:
        os.close(reader)
        os.close(writer)
        Trainer(client).step(3)
        with refused("TENSOR_NOT_FOUND", "name"):
            client.get("logged")
        server.process.send_signal(signal.Signals[name])
        server.process.wait(30)
    assert steps_after_a_start(tmp_path) == 3


def test_a_log_that_nobody_reads_stops_neither_training_nor_the_last_save(tmp_path):
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    with serve(tmp_path, "--log_level=debug", stderr=writer) as server, server.connect() as client:
        Trainer(client).step(200)
    os.close(reader)
    os.close(writer)
    assert steps_after_a_start(tmp_path) == 200


@pytest.mark.parametrize(
    "meddle",
    [
        lambda saved: saved.rename(saved.parents[1] / "archived"),
        lambda saved: (saved / "residents.safetensors").unlink(),
        lambda saved: shutil.rmtree(saved.parent),
        lambda saved: saved.parent.rename(saved.parents[1] / "moved"),
        lambda saved: (saved.parent / "0000000003-auto").write_text("a file"),
        lambda saved: (saved.parent / "0000000009-empty").mkdir(),
        lambda saved: (saved.parent / "0000000009-final.tar").write_text("an archive"),
        lambda saved: (saved.parent / "0000000009-link").symlink_to("nowhere"),
        lambda saved: (saved.parent / "job-notes").write_text("a file"),
        lambda saved: (saved.parent / ".lossd-unfinished").write_text("a file"),
        lambda saved: (saved.parent / "lost+found").mkdir(0),
        lambda saved: shutil.copytree(saved, f"{saved}.bak"),
        lambda saved: shutil.copytree(
            saved.with_name("0000000001-early"), saved.with_name("1798579294-early")
        ),
        lambda saved: shutil.copytree(
            saved, saved.with_name("20261229120000-export"), ignore=shutil.ignore_patterns("*.s*")
        ),
    ],
)
@pytest.mark.parametrize("later_steps", [0, 1])
def test_nothing_moved_or_left_in_the_folder_skips_a_save_or_stops_a_start(
    tmp_path, meddle, later_steps
):
    data = tmp_path / "data"
    with serve(data) as server, server.connect() as client:
        trainer = Trainer(client).step()
        client.checkpoints.save("early")
        trainer.step()
        meddle(data / client.checkpoints.save("final").folder)
        trainer.step(later_steps)
    assert steps_after_a_start(data) == 2 + later_steps


def test_a_file_that_has_the_name_of_a_jobs_folder_is_moved_aside(tmp_path):
    (tmp_path / "job-a").write_text("notes")
    for steps in (1, 2):
        with serve(tmp_path) as server, server.connect(job="a") as client:
            assert Trainer(client).step().group.steps == steps
    assert next(tmp_path.glob("job-a~*")).read_text() == "notes"


def test_a_step_with_no_gradient_is_saved_too(tmp_path):
    with serve(tmp_path) as server, server.connect() as client:
        trainer = Trainer(client).step()
        client.checkpoints.save()
        trainer.group.step()
    with serve(tmp_path) as server, server.connect() as client:
        assert Trainer(client).group.steps == 2


@pytest.mark.skipif(SANITIZED, reason="UBSan calls a pointer bad if it can open no pipe to try it")
def test_a_stop_saves_more_jobs_than_it_may_open_files_for(tmp_path):
    with serve(tmp_path) as server:
        for number in range(40):
            with server.connect(job=f"job-{number}") as client:
                client.create("t", 100_000)
        in_use = len(list(Path(f"/proc/{server.process.pid}/fd").iterdir()))
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (in_use + 8, in_use + 8))
    assert len(list(tmp_path.glob("job-*/*-auto"))) == 40


def test_a_server_whose_outputs_are_closed_prints_into_none_of_its_files(tmp_path):
    command = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", LOSSD, f"--data_dir={tmp_path}"]
    with subprocess.Popen(
        [*command, f"--listen=unix:{tmp_path}/socket"], env=environment()
    ) as process:
        try:
            eventually((tmp_path / "socket").exists)
        finally:
            process.terminate()
    assert (process.returncode, (tmp_path / ".lossd-lock").read_text()) == (0, "")


def test_clients_that_keep_changing_residents_starve_no_save(tmp_path):
    done = threading.Event()

    def churn(client, name):
        while not done.is_set():
            client.put(name, [1]).delete()

    with (
        serve(tmp_path, "--checkpoint_interval=20ms") as server,
        server.connect() as client,
        ThreadPoolExecutor() as threads,
    ):
        Trainer(client).step()
        churning = [threads.submit(churn, client, name) for name in "ab"]
        try:
            for _ in range(10):
                client.checkpoints.save("mine")
            eventually(lambda: [c.name for c in client.checkpoints.list()].count("auto") == 2)
        finally:
            done.set()
        assert [future.result() for future in churning] == [None, None]


def test_a_save_after_a_crash_does_not_put_older_weights_under_the_name(tmp_path):
    listen = f"unix:{tmp_path}/socket"
    with serve(tmp_path, listen=listen, status=-9) as server:
        client = server.connect()
        trainer = Trainer(client).step()
        best = client.checkpoints.save("best")
        trainer.step()
        client.checkpoints.save()
        trainer.step()
        server.process.kill()
    with serve(tmp_path, listen=listen), client:
        assert steps_in(client) == 2
        with refused("STATE_LOST", "name", says="restarted"):
            client.checkpoints.save("best")
        assert best in client.checkpoints.list()


def newest_steps(folder):
    """Yields the steps of each table in the newest checkpoint, unless that goes meanwhile."""
    for file in sorted(folder.glob("0*/residents.safetensors"))[-1:]:
        with contextlib.suppress(FileNotFoundError):
            yield tuple(-values[1, 0] for values in load(file.read_bytes()).values())


@pytest.mark.parametrize("together", [True, False], ids=["one backward pass", "in turns"])
def test_the_timer_never_saves_between_the_steps_of_two_optimizers(tmp_path, together):
    seen = set()
    with serve(tmp_path, "--checkpoint_interval=1ms") as server, server.connect() as client:
        first, second = Trainer(client, "first"), Trainer(client, "second")

        def take_a_turn_and_look():
            if together:
                second.backward()
            first.step()
            time.sleep(0.02)
            seen.update(newest_steps(tmp_path))
            if not together:
                second.backward()
            second.group.step(lr=1)
            return len(seen) > 5

        eventually(take_a_turn_and_look, seconds=60)
    assert all(len(set(steps)) <= 1 for steps in seen), seen


@pytest.mark.parametrize("trunk_first", [True, False])
def test_the_timer_finds_a_gap_though_no_turn_steps_every_optimizer(tmp_path, trunk_first):
    seen = set()
    with serve(tmp_path, "--checkpoint_interval=1ms") as server, server.connect() as client:
        trunk, *heads = (Trainer(client, name) for name in ("trunk", "a", "b", "idle"))

        def take_a_turn_and_look():
            both = [trunk, heads[trunk.group.steps % 2]]
            for trainer in both:
                trainer.backward()
            for trainer in both if trunk_first else reversed(both):
                trainer.group.step(lr=1)
            seen.update(newest_steps(tmp_path))
            return len(seen) > 5

        eventually(take_a_turn_and_look, seconds=20)
    assert all(sum(steps) == 2 * max(steps) for steps in seen), seen


@pytest.mark.parametrize("take", ["restore", "drop"])
def test_a_trainer_whose_work_was_taken_does_not_save_over_its_best(tmp_path, take):
    with serve(tmp_path) as server, server.connect() as client:
        trainer = Trainer(client).step()
        client.checkpoints.save("early")
        trainer.step()
        client.checkpoints.save("best")
        words = {"restore": ["restore", "early"], "drop": ["drop", "default"]}[take]
        run(LOSSCTL, f"--server={server.address}", *words, "--force")
        with refused("STATE_LOST", "name", says="restored or deleted"):
            client.checkpoints.save("best")
        client.checkpoints.restore("best")
        client.checkpoints.save("best")
        assert steps_in(client) == 2


def test_a_restore_needs_no_second_copy(tmp_path):
    with serve(tmp_path, "--memory_limit=100MiB") as server, server.connect() as client:
        trainer = Trainer(client, shape=(180_000, 64), optimizer="adagrad").step()
        saved = trainer.table.numpy()
        client.checkpoints.save("one")
        trainer.step()
        before = server.peak_memory()
        client.checkpoints.restore("one")
        assert SANITIZED or server.peak_memory() - before < saved.nbytes
        assert client.get("table").numpy().tobytes() == saved.tobytes()


def test_a_weight_stays_in_its_pool_when_the_devices_change(tmp_path):
    with (
        serve(tmp_path, "--devices=cpu:0,cpu:1,cpu:2", "--pools=a=cpu:1;b=cpu:2") as server,
        server.connect() as client,
    ):
        for pool in "ab":
            client.create(pool, 1, pool=pool)
    with (
        serve(tmp_path, "--devices=cpu:0,cpu:1,cpu:3", "--pools=a=cpu:3;b=cpu:1") as server,
        server.connect() as client,
    ):
        assert [client.get(name).device for name in "ab"] == ["cpu:3", "cpu:1"]


def test_only_its_owner_can_read_a_checkpoint(tmp_path):
    permissive = ["sh", "-c", 'umask 0; exec "$@"', "sh"]
    with Server(f"--data_dir={tmp_path}/data", under=permissive) as server:
        for job in ("default", "a"):
            with server.connect(job=job) as client:
                Trainer(client).step()
    modes = [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")]
    assert (len(modes), set(modes)) == (13, {0o600, 0o700})


def test_with_no_folder_a_stop_rescues_what_was_trained_and_keeps_the_last_two(tmp_path):
    def stop_after(steps, *flags):
        env = environment(XDG_STATE_HOME=str(tmp_path))
        with Server(*flags, env=env, stderr=subprocess.PIPE) as server, server.connect() as client:
            Trainer(client).step(steps)
        return re.findall(r"pass --data_dir=(/[^\s\"]+)", server.log)

    assert (stop_after(0), stop_after(1, "--data_dir=none"), list(tmp_path.iterdir())) == (
        [],
        [],
        [],
    )
    (used,) = stop_after(1)
    assert steps_after_a_start(used) == 1
    _, older, newer = (Path(*stop_after(steps)) for steps in (2, 3, 4))
    assert sorted((tmp_path / "lossd").iterdir()) == [Path(used), older, newer]
    assert steps_after_a_start(newer) == 4


def test_a_rescue_has_a_place_though_no_variable_names_a_home():
    with Server(
        under=["env", "-u", "HOME", "-u", "XDG_STATE_HOME"], stderr=subprocess.PIPE
    ) as server:
        pass
    assert "nowhere" not in server.log
