"""The host's memory for messages on their way in and out."""

import contextlib
import select
import socket
import threading
import time

import grpc
import numpy as np
import pytest

from harness import SANITIZED, Server, eventually, refusal_to_start, refused
from lossd.v1 import compute_pb2, residents_pb2, tensor_pb2
from test_limits import upload
from test_monitoring import Monitored
from test_wire import SERVICE, offsets_request

pytestmark = pytest.mark.once

MIB = 1 << 20
SMALL = ["--message_limit=2MiB", "--buffer_limit=8MiB", "--devices=cpu:0,cpu:1"]


def offsets_of(count, **tensor):
    """Its result has 8 bytes for each."""
    return offsets_request(dtype=tensor_pb2.D_TYPE_INT8, shape=[count], **tensor)


def test_a_unary_reply_that_can_never_fit_is_refused_before_it_is_computed():
    with Monitored(*SMALL) as server, grpc.insecure_channel(server.address) as channel:
        request = offsets_of(MIB // 4, data=bytes(MIB // 4)).SerializeToString()
        with pytest.raises(grpc.RpcError, match="--buffer_limit") as caught:
            channel.unary_unary(SERVICE + "Compute")(request, 60)
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert server.total("lossd_calls_total") == 0
        with server.connect() as client:  # Ours turns to a stream.
            result = client.compute("lengths_to_offsets", {"lengths": np.ones(MIB // 4, np.int8)})
        assert result.output[-1] == MIB // 4
        eventually(lambda: server.total("lossd_buffer_used_bytes") == 0)


def test_one_devices_replies_leave_anothers_room(monkeypatch):
    monkeypatch.setattr("lossd._retries._PAUSES", ())
    request = offsets_of(MIB, streamed=True)
    request.calls[0].device = "cpu:0"
    header = compute_pb2.ComputeStreamRequest(header=request).SerializeToString()
    arguments = {"lengths": np.array([1])}
    with Monitored(*SMALL) as server, server.connect() as client:
        with (
            upload(server, "ComputeStream", header) as _first,
            upload(server, "ComputeStream", header) as _second,
        ):
            eventually(lambda: server.total("lossd_buffer_used_bytes", device="cpu:0") == 2 * MIB)
            with refused("OVERLOADED", says="buffers"):
                client.compute("lengths_to_offsets", arguments, device="cpu:0")
            assert client.compute("lengths_to_offsets", arguments, device="cpu:1").output[1] == 1
        eventually(lambda: server.total("lossd_buffer_used_bytes") == 0)


@contextlib.contextmanager
def stalling_proxy(server, after_bytes):
    """Yields an address, and a list of the connections that have stalled or been reset."""
    host, port = server.address.split(":")
    ended, done = [], threading.Event()

    def relay(near):
        with near, socket.create_connection((host, int(port))) as far, contextlib.suppress(OSError):
            sent = 0
            while sent < after_bytes and not done.is_set():
                for source in select.select([near, far], [], [], 0.1)[0]:
                    data = source.recv(1 << 16)
                    (far if source is near else near).sendall(data)
                    sent += len(data) if data else after_bytes
            ended.append(near)
            # It drops what either sends, so that the stream stalls and not the sockets.
            sources = [near, far]
            while not done.is_set():
                for source in select.select(sources, [], [], 0.1)[0]:
                    if not source.recv(1 << 16):
                        sources.remove(source)

    def accept(listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=relay, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=[listener], daemon=True).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}", ended
        finally:
            done.set()
            listener.shutdown(socket.SHUT_RDWR)


def test_a_unary_reply_that_is_not_taken_loses_its_buffer():
    request = offsets_of(8 * MIB, data=bytes(8 * MIB)).SerializeToString()
    options = [("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]
    with (
        Monitored("--stall_timeout=2s", "--buffer_limit=512MiB") as server,
        stalling_proxy(server, 9 * MIB) as (address, stalled),
        grpc.insecure_channel(address, options) as channel,
    ):
        call = channel.unary_unary(SERVICE + "Compute").future(request, 100)
        eventually(lambda: stalled and server.total("lossd_buffer_used_bytes") > 0)
        eventually(lambda: server.total("lossd_buffer_used_bytes") == 0)
        assert not call.done()


@contextlib.contextmanager
def half_sent_messages(server, how_many):
    """12 MiB of each arrives, and no handler sees any of them."""
    tensor = {"dtype": tensor_pb2.D_TYPE_INT8, "shape": [15 * MIB], "data": bytes(15 * MIB)}
    message = residents_pb2.PutTensorRequest(tensor=tensor).SerializeToString()
    with stalling_proxy(server, 12 * MIB) as (address, stalled), contextlib.ExitStack() as channels:
        calls = []
        for _ in range(how_many):
            options = [("grpc.use_local_subchannel_pool", 1)]
            channel = channels.enter_context(grpc.insecure_channel(address, options))
            count = len(stalled)
            calls.append(channel.unary_unary(SERVICE + "PutTensor").future(message, 100))
            eventually(lambda count=count: len(stalled) > count or calls[-1].done())
        yield


def test_a_busy_server_whose_buffers_were_full_takes_the_next_connection():
    with Server("--buffer_limit=64MiB", "--log_level=error") as server:
        with server.connect() as client:
            end = time.monotonic() + 2.5  # gRPC times its looks at memory by this pace of requests.
            while time.monotonic() < end:
                client.describe()
        with half_sent_messages(server, 4):
            pass
        with server.connect(timeout=5) as client:
            assert client.create("t", 1).shape == (1,)


def test_half_sent_messages_cannot_fill_the_hosts_memory():
    with Server("--buffer_limit=64MiB", "--log_level=error") as server, server.connect() as client:
        before = server.peak_memory()
        with half_sent_messages(server, 40):
            assert client.compute("lengths_to_offsets", {"lengths": np.array([2])}).output[1] == 2
        assert SANITIZED or server.peak_memory() - before < 96 * MIB


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--buffer_limit=63MiB"], "at least 64"),
        (["--buffer_limit=lots"], "--buffer_limit"),
        (["--message_limit=1GiB", "--buffer_limit=1GiB"], "four times --message_limit"),
        (["--message_limit=2GiB"], "from 2MiB to 1GiB"),
        (["--max_connection_age=-1s"], "--max_connection_age"),
    ],
)
def test_bad_limits_stop_the_start(flags, says):
    assert says in refusal_to_start(*flags)
