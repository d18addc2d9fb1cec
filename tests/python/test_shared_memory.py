"""Shared memory, from our client and from one that abuses it."""

import contextlib
import fcntl
import gc
import mmap
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch

import lossd
from harness import (
    FIRST,
    GPUS,
    LOSSCTL,
    Server,
    bits,
    environment,
    eventually,
    memory_used,
    refusal_to_start,
    refused,
)
from lossd._stream import Stream
from lossd.v1 import compute_pb2, tensor_pb2
from test_limits import upload
from test_wire import SERVICE, header

RANDOM = np.random.default_rng(0)
LOSS = {"input": RANDOM.standard_normal((300, 1001), np.float32), "target": np.arange(300)}
FLOAT32, INT64 = tensor_pb2.D_TYPE_FLOAT32, tensor_pb2.D_TYPE_INT64


@pytest.fixture
def local(tmp_path_factory):
    listen = f"unix:{tmp_path_factory.mktemp('s')}/s"
    flags = ["--shared_memory", f"--devices={FIRST}"]
    with Server(*flags, listen=listen, env=environment(GPUS)) as server:
        yield server
        if server.process.poll() is None:
            with server.connect() as client:
                eventually(lambda: memory_used(client) == 0)


def regions_of(server):
    return Path(f"/proc/{server.process.pid}/maps").read_text().count("/memfd:")


def is_shared(array):
    address = array.ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(word, 16) for word in line.split()[0].split("-"))
        if start <= address < end:
            return "/memfd:lossd" in line
    return False


def gradient(client, scale=1.0):
    return client.compute("cross_entropy", LOSS, wrt=["input"], grad_output=scale).grads["input"]


@pytest.mark.parametrize(
    ("op", "arguments", "wrt"),
    [
        ("cross_entropy", LOSS, ["input"]),
        ("embedding", {"input": np.arange(2000) % 300, "weight": LOSS["input"][:, :200]}, []),
        ("lengths_to_offsets", {"lengths": np.arange(200_000)}, []),
        ("linear", {"input": LOSS["input"], "weight": LOSS["input"][:3], "bias": 1.0}, ["input"]),
    ],
)
def test_the_bits_are_those_of_a_stream(local, client, op, arguments, wrt):
    expected = bits(client.compute(op, arguments, wrt=wrt))
    with local.connect() as sharing:
        if op == "embedding":  # A small request is first tried whole.
            sharing.compute(op, arguments)
        results = [sharing.compute(op, arguments, wrt=wrt) for _ in range(3)]
    assert [bits(result) for result in results] == [expected] * 3
    assert all(is_shared(result.grads["input"] if wrt else result.output) for result in results)


def test_results_outlive_later_calls_their_client_and_their_server(local):
    with local.connect() as client:
        one = gradient(client)
        # More than a client may borrow, and kept only through views.
        kept = [torch.from_numpy(gradient(client, 2.0**i)[1:]) for i in range(70)]
    local.process.terminate()
    local.process.wait()
    assert all(np.array_equal(each, one[1:] * 2.0**i) for i, each in enumerate(kept))
    assert [is_shared(each.numpy()) for each in (kept[0], kept[-1])] == [True, False]


def test_regions_are_used_again_and_end_with_their_client(local):
    gc.disable()  # A cycle would keep each region until a collection.
    try:
        with local.connect() as client:
            losses = [
                client.compute("cross_entropy", LOSS, wrt=["input"]).output for _ in range(20)
            ]
            assert (regions_of(local), len(losses)) == (2, 20)
    finally:
        gc.enable()
    eventually(lambda: regions_of(local) == 0)


def test_a_call_at_exit_works_and_leaves_earlier_results_alone(local):
    program = """
import atexit, sys
atexit.register(lambda: print(gradient(2.0)[0], kept[0]))
import numpy as np, lossd
client, ones = lossd.connect(sys.argv[1]), np.ones(1 << 20, np.float32)
def gradient(scale):
    arguments = {"input": ones * scale, "target": ones * 0}
    return client.compute("mse_loss", arguments, {"reduction": "sum"}, wrt=["input"]).grads["input"]
gradient(1.0)
kept = gradient(1.0)
"""
    command = [sys.executable, "-c", program, local.address]
    assert subprocess.run(command, capture_output=True, timeout=120).stdout == b"4.0 2.0\n"


def test_an_error_names_the_argument_and_the_client_goes_on(local):
    with local.connect() as client:
        expected = gradient(client)
        with refused("INDEX_OUT_OF_RANGE", "target", says="'target'[299] is 1001"):
            client.compute("cross_entropy", {**LOSS, "target": np.arange(702, 1002)}, wrt=["input"])
        assert np.array_equal(gradient(client), expected)


@pytest.mark.once
def test_a_client_follows_its_server_through_restarts_with_and_without_the_flag(tmp_path_factory):
    listen = f"unix:{tmp_path_factory.mktemp('s')}/s"
    with lossd.connect(listen, token="secret") as client:
        for flags in (["--shared_memory"], ["--shared_memory"], []):
            with Server(*flags, listen=listen, env=environment(LOSSD_TOKEN="secret")):
                gradient(client)
                assert is_shared(gradient(client)) == bool(flags)


def test_results_that_grow_and_shrink_are_shared_every_time(local):
    with local.connect() as client:
        for width in (200, 900, 150):
            table = client.put(None, LOSS["input"][:, :width])
            arguments = {"input": np.arange(2000) % 300, "weight": table}
            client.compute("embedding", arguments)  # A small request is first tried whole.
            assert is_shared(client.compute("embedding", arguments).output)
        table.delete()


def test_a_request_is_previewed_only_if_its_results_outgrow_those_before(local, monkeypatch):
    previews, write = [], Stream.write
    monkeypatch.setattr(Stream, "write", lambda *words: previews.append(write(*words)))
    monkeypatch.setattr(lossd._previews, "_SECONDS_KEPT", 3600)
    with local.connect() as client:
        for rows in (270, 270, 280, 500, 490, 270):
            arguments = {name: array[np.arange(rows) % 300] for name, array in LOSS.items()}
            assert is_shared(
                client.compute("cross_entropy", arguments, wrt=["input"]).grads["input"]
            )
    assert len(previews) == 2


def test_small_results_keep_no_region_that_was_meant_for_large_ones(local):
    with local.connect() as client:
        table = client.create(None, (100, 128), init="normal")

        def bags(count, length):
            ids = np.zeros((count, length), np.int64)
            return client.compute("embedding_bag", {"input": ids, "weight": table}).output

        assert is_shared(bags(20_000, 8))
        small = [bags(200, 800 + extra) for extra in range(2)]
        assert not any(map(is_shared, small))
        assert small[0].shape == (200, 128)
        assert small[0].tobytes() == small[0][:1].tobytes() * 200


def test_a_preview_is_answered_with_sizes_and_may_come_only_once(local):
    tensor = {"dtype": FLOAT32, "shape": [20_000], "streamed": True}
    arguments = [{"name": name, "tensor": tensor} for name in ("input", "target")]
    call = {"op": "mse_loss", "arguments": arguments, "wrt": ["input"]}
    preview = compute_pb2.ComputeStreamRequest(preview={"calls": [call]}).SerializeToString()
    with grpc.insecure_channel(local.address) as channel:
        for previews, says in ((1, "has no header"), (2, "a second preview")):
            answers = channel.stream_stream(SERVICE + "ComputeStream")(
                iter([preview] * previews), 60
            )
            sizes = compute_pb2.ComputeStreamResponse.FromString(next(answers)).result_sizes
            assert sizes.region_bytes == 80_128  # The gradient, but not the loss.
            with pytest.raises(grpc.RpcError, match=says):
                next(answers)


def test_a_small_call_between_large_ones_does_not_stop_their_sharing(local):
    with local.connect() as client:
        for _ in range(2):
            small = {name: array[:2] for name, array in LOSS.items()}
            client.compute("cross_entropy", small, wrt=["input"])
            large = gradient(client)
        assert is_shared(large)


@pytest.mark.once
def test_a_successor_that_starts_during_the_drain_takes_over(tmp_path_factory):
    listen = f"unix:{tmp_path_factory.mktemp('s')}/s"
    with (
        Server("--shared_memory", listen=listen) as old,
        old.connect() as client,
        upload(old, "ComputeStream", header()) as (open_call, _),
    ):
        eventually(lambda: is_shared(gradient(client)) and memory_used(client) > 0)
        old.process.terminate()
        eventually(lambda: not Path(listen.removeprefix("unix:")).exists())
        with Server("--shared_memory", listen=listen):
            assert is_shared(gradient(client))
            open_call.cancel()
            old.process.wait(30)
            assert Path(listen.removeprefix("unix:") + ".shm").exists()


@pytest.mark.once
def test_a_side_socket_of_another_user_than_the_servers_is_told_nothing(tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    for name, array in LOSS.items():
        np.save(path.with_name(name), array)
    files = [f"{name}={path.with_name(name)}.npy" for name in LOSS]
    with (
        Server(listen=f"unix:{path}") as server,
        server.connect() as client,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stranger,
    ):
        # The path now leads to a file of another user, while the client's connection lasts.
        client.describe()
        if os.geteuid() == 0:
            os.chown(path, 1, 1)
        else:
            path.unlink()
            path.symlink_to("/")
        stranger.bind(f"{path}.shm")
        stranger.listen()
        gradient(client)
        command = [LOSSCTL, f"--server={server.address}", "compute", "cross_entropy", *files]
        subprocess.run(command, capture_output=True, timeout=60)
        stranger.settimeout(10)
        for _ in range(2):
            with stranger.accept()[0] as visitor:
                assert visitor.recv(100) == b""


@pytest.mark.once
def test_it_needs_a_unix_socket():
    assert "--listen=unix:PATH" in refusal_to_start("--shared_memory")


@contextlib.contextmanager
def sharing(server, size=1 << 20, *, seal=True, holes=0, files=1, text=b"Bearer"):
    """Yields the key, which is empty if the server refuses; the memory; and the connection."""
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as side,
        os.fdopen(os.memfd_create("test", os.MFD_ALLOW_SEALING), "r+b") as file,
    ):
        side.settimeout(20)
        side.connect(server.address.removeprefix("unix:") + ".shm")
        file.write(bytes(size))
        file.truncate(size + holes)
        memory = mmap.mmap(file.fileno(), size) if size else None
        if seal:
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        socket.send_fds(side, [text], [file.fileno()] * files)
        yield side.recv(256).decode(), memory, side


def shared(key, dtype, shape, offset=0, **more):
    return {"dtype": dtype, "shape": shape, "shared": {"region": key, "offset": offset}, **more}


def send(channel, op, tensors, wrt=(), **fields):
    arguments = [{"name": name, "tensor": tensor} for name, tensor in tensors.items()]
    call = {"op": op, "arguments": arguments, "wrt": wrt}
    request = compute_pb2.ComputeRequest(calls=[call], **fields).SerializeToString()
    raw = channel.unary_unary(SERVICE + "Compute")(request, 60)
    return compute_pb2.ComputeResponse.FromString(raw).results[0]


@pytest.mark.parametrize(
    "fault",
    [
        {"seal": False},
        {"size": 0},
        {"holes": 4096},
        {"holes": 1 << 50},
        {"files": 0},
        {"files": 2},
        {"files": 9},
    ],
)
def test_a_file_that_could_hurt_the_server_is_refused_and_closed(local, fault):
    with sharing(local, **fault) as (key, _, _):
        assert key == ""
    files = Path(f"/proc/{local.process.pid}/fd")
    eventually(lambda: not any("memfd" in os.path.realpath(each) for each in files.iterdir()))


@pytest.mark.once
def test_the_side_socket_needs_the_token(tmp_path_factory):
    listen = f"unix:{tmp_path_factory.mktemp('s')}/s"
    with Server("--shared_memory", listen=listen, env=environment(LOSSD_TOKEN="secret")) as server:
        for text, length in ((b"Bearer", 0), (b"Bearer secreT", 0), (b"Bearer secret", 32)):
            with sharing(server, text=text) as (key, _, _):
                assert len(key) == length


def test_a_request_reaches_only_inside_a_region_whose_key_it_has(local):
    with sharing(local) as (key, memory, side), grpc.insecure_channel(local.address) as channel:

        def refuses(says, tensor, **fields):
            with pytest.raises(grpc.RpcError, match=says):
                send(channel, "lengths_to_offsets", {"lengths": tensor}, **fields)

        for damage in (lambda: memory.resize(4096), lambda: memory.madvise(mmap.MADV_REMOVE)):
            with pytest.raises(PermissionError):
                damage()
        memory.resize(2 << 20)  # The server keeps to the size that it saw.
        for offset in (-8, (1 << 20) - 7, 2**63 - 1):
            refuses("its region has 1048576", shared(key, INT64, [1], offset))
        refuses("its region has", shared(key, INT64, [1 << 39]))
        refuses("bytes of its own", shared(key, INT64, [1], data=bytes(8)))
        refuses("'lengths' names a shared region", shared(key[::-1], INT64, [1]))
        refuses("'result_region' names", shared(key, INT64, [1]), result_region="other")
        odd = send(
            channel, "mse_loss", dict.fromkeys(("input", "target"), shared(key, FLOAT32, [9], 3))
        )
        assert odd.output.data == bytes(4)
        side.close()
        eventually(lambda: regions_of(local) == 0)
        refuses("'lengths' names a shared region", shared(key, INT64, [1]))


def test_indices_that_change_during_a_call_never_get_past_their_check(local):
    count, seen, done = 20_000, set(), threading.Event()
    with sharing(local) as (key, memory, _), grpc.insecure_channel(local.address) as channel:
        indices = np.frombuffer(memory, np.int64, count)[-2000:]

        def rewrite():
            while not done.is_set():
                for value in (1 << 40, 0):
                    indices.fill(value)

        tensors = {
            "input": shared(key, INT64, [count]),
            "weight": shared(key, FLOAT32, [1, 4], 256),
        }
        writer = threading.Thread(target=rewrite)
        writer.start()

        def call():
            try:
                send(channel, "embedding", tensors, ["weight"], result_region=key)
                seen.add("OK")
            except grpc.RpcError as error:
                seen.add(error.code().name)
            return len(seen) == 2

        try:
            for _ in range(100):
                call()
            eventually(call, seconds=60, pause=0)
        finally:
            done.set()
            writer.join()
    assert seen == {"OK", "INVALID_ARGUMENT"}


def test_a_region_that_is_abandoned_after_admission_lasts_for_its_call(local):
    with (
        local.connect() as client,
        sharing(local) as (key, _, side),
        grpc.insecure_channel(local.address) as channel,
    ):
        tensors = {
            "input": shared(key, FLOAT32, [1 << 16]),
            "target": shared(key, FLOAT32, [1 << 16]),
        }
        arguments = [{"name": name, "tensor": tensor} for name, tensor in tensors.items()]
        call = {"op": "mse_loss", "arguments": arguments, "wrt": ["input"]}
        first = compute_pb2.ComputeStreamRequest(header={"calls": [call], "result_region": key})

        def is_forgotten():
            try:
                send(channel, "mse_loss", tensors)
            except grpc.RpcError as error:
                return "does not have" in error.details()

        def messages():
            yield first.SerializeToString()
            eventually(lambda: memory_used(client) > 0)
            side.close()
            eventually(is_forgotten)

        assert len(list(channel.stream_stream(SERVICE + "ComputeStream")(messages(), 60))) > 1
        eventually(lambda: regions_of(local) == 0)
