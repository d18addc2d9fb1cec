"""lossd.serve, with the built server on PATH."""

import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import lossd
from harness import LOSSD, python_environment, refused, run

pytestmark = pytest.mark.once

TRAIN_AND_WAIT = """if True:
    import os, signal, sys, lossd
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
    with lossd.serve(data_dir=sys.argv[1], log_level="info") as client:
        client.put("kept", [7])
        try:
            print(client.address, flush=True)
            sys.stdin.read()
        except KeyboardInterrupt:
            client.put("kept", [8], replace=True)
"""


@pytest.fixture(autouse=True)
def _on_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{LOSSD.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def socket_of(address):
    return Path(address.removeprefix("unix:"))


def test_keywords_are_flags_and_the_block_ends_with_a_checkpoint(tmp_path):
    flags = {
        "devices": ["cpu:0", "cpu:1"],
        "pools": {"b": ["cpu:1"]},
        "cpu_threads": 1,
        "load": None,
    }
    data_dir = tmp_path / "my runs; `exit` *"
    with lossd.serve(data_dir=data_dir, **flags) as client:
        assert client.describe().pools["b"] == ["cpu:1"]
        client.put("kept", [1, 2])
    with lossd.serve(data_dir=data_dir, **flags) as client:
        assert client.get("kept").numpy().tolist() == [1, 2]


def test_it_is_private_shares_memory_and_leaves_nothing():
    with lossd.serve() as client:
        folder = socket_of(client.address).parent
        assert folder.stat().st_mode & 0o077 == 0
        client.compute("mse_loss", dict.fromkeys(("input", "target"), np.ones(1 << 20, np.float32)))
        assert "/memfd:" in Path("/proc/self/maps").read_text()
    assert not folder.exists()


@pytest.mark.parametrize("name", ["long" * 30, "a%20b?c#d", "with space"])
def test_any_temporary_folder_will_do(monkeypatch, name):
    with tempfile.TemporaryDirectory(name) as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        with lossd.serve() as client:
            assert client.list() == []


def test_a_token_is_shared_with_the_client(tmp_path, monkeypatch):
    monkeypatch.setenv("LOSSD_TOKEN", "one")
    (tmp_path / "token").write_text("other\n")
    for flags in ({}, {"token_file": tmp_path / "token"}):
        with lossd.serve(**flags) as client:
            assert client.list() == []


@pytest.mark.parametrize(
    ("flags", "says"),
    [({"devices": "gpu0"}, "cpu:N or cuda:N"), ({"devcies": "cpu:0"}, "Did you mean --devices?")],
)
def test_a_server_that_does_not_start_raises_its_own_message(flags, says):
    with pytest.raises(lossd.Error, match="did not start") as caught, lossd.serve(**flags):
        pytest.fail("it started")
    assert says in str(caught.value)


def test_a_last_checkpoint_that_fails_raises(tmp_path):
    def lose_the_folder():
        with lossd.serve(data_dir=tmp_path / "runs") as client:
            client.put("kept", [1])
            (tmp_path / "runs").rename(tmp_path / "moved")
            (tmp_path / "runs").touch()

    with pytest.raises(lossd.Error, match=r"(?s)lossd failed.*runs"):
        lose_the_folder()


def test_the_flags_that_it_owns_are_refused():
    with refused("INVALID_OPTION", "listen"), lossd.serve(listen="127.0.0.1:0"):
        pytest.fail("it started")


def test_without_a_server_it_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "lossd_server", None)
    with refused("UNAVAILABLE", says="lossd[server]"), lossd.serve():
        pytest.fail("it started")


@pytest.mark.parametrize("start", ["lossd.serve({})", "lossd.serve({}).__enter__()"])
def test_without_a_block_it_serves_until_python_exits(tmp_path, start):
    program = f"""if True:
        import gc, os, sys, lossd
        client = {start.format("data_dir='~/runs'")}
        gc.collect()
        client.put("kept", [7])
        if os.fork() == 0:
            sys.exit()
        os.wait()
        print(client.address, len(client.list()))
    """
    variables = {**python_environment(), "HOME": str(tmp_path)}
    address, count = run(sys.executable, "-c", program, env=variables).split()
    assert (count, socket_of(address).parent.exists()) == ("1", False)
    with lossd.serve(data_dir=tmp_path / "runs", lease_grace=timedelta(minutes=1)) as client:
        assert client.get("kept").numpy().tolist() == [7]


def test_it_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor() as threads:
        started = threads.submit(lossd.serve)
    with started.result() as client:
        time.sleep(0.5)
        assert client.list() == []


@pytest.mark.parametrize(
    ("stop", "kept"), [(signal.SIGKILL, 7), (signal.SIGTERM, 7), (signal.SIGINT, 8)]
)
def test_when_its_parent_is_signalled_it_saves_and_stops(tmp_path, stop, kept):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", TRAIN_AND_WAIT, tmp_path]
    with subprocess.Popen(
        command, **pipes, text=True, env=python_environment(), start_new_session=True
    ) as parent:
        address = parent.stdout.readline().strip()
        (server,) = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
        ended = os.pidfd_open(int(server))
        os.killpg(parent.pid, stop)  # As a terminal does.
        parent.wait(60)
    assert select.select([ended], [], [], 60)[0]
    os.close(ended)
    assert not socket_of(address).exists()
    with lossd.serve(data_dir=tmp_path) as client:
        assert client.get("kept").numpy().tolist() == [kept]
