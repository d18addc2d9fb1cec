"""What keeps one client from holding the server."""

import contextlib
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness import Server, eventually, memory_used, refused
from lossd.v1 import compute_pb2, residents_pb2
from test_monitoring import Monitored
from test_wire import LENGTHS, SERVICE, chunk, header, put_header

pytestmark = pytest.mark.once


@contextlib.contextmanager
def upload(server, method, first):
    """An open stream, and the queue of its later messages, which None ends."""
    messages = queue.Queue()
    messages.put(first)
    with grpc.insecure_channel(server.address) as channel:
        yield channel.stream_stream(SERVICE + method)(iter(messages.get, None), 60), messages
    messages.put(None)


@pytest.mark.parametrize("trickle", [b"", b"x"])
def test_a_stalled_upload_loses_its_reservation(trickle):
    with (
        Monitored("--stall_timeout=2s") as server,
        server.connect() as client,
        upload(server, "PutTensorStream", put_header("t", 1 << 20)) as (call, messages),
    ):
        eventually(lambda: memory_used(client) == 1 << 20)
        eventually(lambda: (trickle and messages.put(chunk(trickle))) or call.done())
        assert call.code() == grpc.StatusCode.CANCELLED
        eventually(lambda: memory_used(client) == 0)
        assert client.list() == []
        eventually(lambda: server.total("lossd_requests_total", reason="CANCELLED") == 1)


def test_an_upload_that_is_slow_but_moves_may_outlast_the_timeout():
    with (
        Server("--stall_timeout=2s") as server,
        upload(server, "PutTensorStream", put_header("t", 30 << 16)) as (call, messages),
    ):
        for _ in range(30):
            time.sleep(0.1)
            messages.put(chunk(bytes(1 << 16)))
        messages.put(None)
        assert len(list(call)) == 1


def test_a_stalled_download_holds_up_a_step_only_until_the_timeout():
    with Server("--stall_timeout=300ms") as server, server.connect() as client:
        table = client.create("t", (50_000, 1000))
        group = client.join_group([table], "sgd")
        with grpc.insecure_channel(server.address) as channel:
            request = residents_pb2.ReadTensorRequest(resident={"name": "t"})
            download = channel.unary_stream(SERVICE + "ReadTensor")(request.SerializeToString())
            next(download)
            group.step()
            with pytest.raises(grpc.RpcError) as caught:
                list(download)
        assert (caught.value.code(), group.steps) == (grpc.StatusCode.CANCELLED, 1)


def test_a_full_queue_refuses_at_once_and_spares_other_devices(monkeypatch):
    monkeypatch.setattr("lossd._retries._PAUSES", ())
    arguments = {"lengths": np.array([1])}
    with (
        Monitored("--max_queued_calls=1", "--devices=cpu:0,cpu:1") as server,
        server.connect() as client,
        ThreadPoolExecutor() as threads,
        upload(server, "ComputeStream", header()) as (call, messages),
    ):
        eventually(lambda: client.describe().devices["cpu:0"].active_calls == 1)
        x = client.put("x", [1], device="cpu:0")
        with refused("OVERLOADED", says="--max_queued_calls") as caught:
            client.compute("lengths_to_offsets", arguments, device="cpu:0")
        assert caught.value.retry_after > 0
        for other_work in (lambda: client.create("y", 1, device="cpu:0"), lambda: x.write([2])):
            with refused("OVERLOADED"):
                other_work()
        assert client.compute("lengths_to_offsets", arguments).device == "cpu:1"

        monkeypatch.setattr("lossd._retries._PAUSES", [0] * 200)
        retried = threads.submit(client.compute, "lengths_to_offsets", arguments, device="cpu:0")
        eventually(lambda: server.total("lossd_requests_total", reason="OVERLOADED") > 4)
        messages.put(chunk(LENGTHS))
        messages.put(None)
        assert (len(list(call)), retried.result().device) == (2, "cpu:0")


def test_after_sigterm_it_is_not_ready_but_serves_for_the_delay_and_saves_that_too(tmp_path):
    with (
        Server("--shutdown_delay=1m", f"--data_dir={tmp_path}") as server,
        server.connect() as client,
        grpc.insecure_channel(server.address) as channel,
    ):
        check = health_pb2_grpc.HealthStub(channel).Check
        server.process.terminate()
        not_serving = health_pb2.HealthCheckResponse.NOT_SERVING
        eventually(lambda: check(health_pb2.HealthCheckRequest()).status == not_serving)
        client.put("late", [1])
    with Server(f"--data_dir={tmp_path}") as server, server.connect() as client:
        assert client.get("late").shape == (1,)


def test_a_stop_waits_for_an_open_request_but_not_for_a_health_watch():
    with (
        Server() as server,
        server.connect() as client,
        grpc.insecure_channel(server.address) as channel,
        upload(server, "ComputeStream", header()) as (call, messages),
    ):
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        next(watch)
        eventually(lambda: client.describe().devices["cpu:0"].active_calls == 1)
        server.process.terminate()
        time.sleep(1)
        messages.put(chunk(LENGTHS))
        messages.put(None)
        assert len(list(call)) == 2
        server.process.wait(timeout=7)  # Before the 10 seconds of the drain have passed.


@contextlib.contextmanager
def minutes_of_work(server, client, device):
    """One product, with no loop that could look up between kernels."""
    square = client.create("square", (40_000, 4096), dtype="bfloat16", device=device)
    arguments = [{"name": name, "resident": {"name": square.name}} for name in ("input", "weight")]
    call = {"op": "linear", "arguments": arguments, "keep": {"name": "never"}}
    with grpc.insecure_channel(server.address) as channel:
        request = compute_pb2.ComputeRequest(calls=[call]).SerializeToString()
        running = channel.unary_unary(SERVICE + "Compute").future(request, 120)
        eventually(lambda: client.describe().devices[device].active_calls == 1)
        yield running


def test_a_long_call_blocks_no_other_pool_and_holds_no_work_past_its_deadline():
    flags = ["--devices=cpu:0,cpu:1", "--pools=a=cpu:0;b=cpu:1", "--cpu_threads=1"]
    with (
        Server(*flags, "--memory_limit=4GiB") as server,
        server.connect() as client,
        server.connect(timeout=0.3, pool="a") as hasty,
    ):
        with minutes_of_work(server, client, "cpu:0") as running:
            held = memory_used(client)
            for count in (1, 1 << 20):  # Unary, and streamed.
                arguments = {"lengths": np.ones(count, np.int64)}
                assert client.compute("lengths_to_offsets", arguments, pool="b").output[-1] == count
                with refused("DEADLINE_EXCEEDED"):
                    hasty.compute("lengths_to_offsets", arguments)
            with refused("DEADLINE_EXCEEDED"):
                hasty.create("queued", 1000)
            client.create("elsewhere", 1000, device="cpu:1")
            with refused("DEADLINE_EXCEEDED"):
                hasty.move("elsewhere", "cpu:0")
            client.delete("elsewhere")
            eventually(lambda: memory_used(client) == held)
            eventually(lambda: client.describe().devices["cpu:0"].active_calls == 1)
            assert running.cancel()
        eventually(lambda: memory_used(client) == 40_000 * 4096 * 2, seconds=60)
        assert [resident.name for resident in client.list()] == ["square"]
