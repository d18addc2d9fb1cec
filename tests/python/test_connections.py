"""How many connections and streams a server takes, and how a client reaches it."""

import contextlib
import math
import random
import resource
import socket
import socketserver
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import lossd
from harness import (
    LOSSCTL,
    SANITIZED,
    Server,
    environment,
    eventually,
    python_environment,
    refused,
    run,
    run_python,
)
from lossd.v1 import residents_pb2
from test_monitoring import Monitored
from test_wire import SERVICE

pytestmark = pytest.mark.once


@contextlib.contextmanager
def silent_connections(address, count):
    host, port = address.split(":")
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(socket.create_connection((host, port), 20)) for _ in range(count)
        ]


def is_closed(connection):
    connection.setblocking(False)
    try:
        while connection.recv(4096):
            pass
    except BlockingIOError:
        return False
    except ConnectionResetError:
        pass
    return True


def takes_a_new_client(server):
    with contextlib.suppress(lossd.Error), server.connect(timeout=5) as client:
        return bool(client.describe())
    return False


def test_it_raises_its_limit_on_open_files():
    with Server(under=["prlimit", "--nofile=64:512"]) as server:
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (512, 512)


def test_connections_past_the_limit_are_closed_and_each_place_comes_free():
    with Server("--max_connections=3") as server:
        for _ in range(3):
            with silent_connections(server.address, 10) as held:
                eventually(lambda: sum(map(is_closed, held)) >= 7)
                assert sum(map(is_closed, held)) < 10
            eventually(lambda: takes_a_new_client(server))


@pytest.mark.parametrize("who", ["python", "lossctl"])
def test_a_client_that_is_turned_away_tries_again_even_with_a_create(who):
    with (
        Server("--max_connections=1", "--stall_timeout=3s") as server,
        silent_connections(server.address, 2) as held,
    ):
        eventually(lambda: any(map(is_closed, held)))
        if who == "lossctl":
            run(LOSSCTL, f"--server={server.address}", "create", "made", "1")
        with server.connect() as client:
            assert (client.get("made") if who == "lossctl" else client.create("made", 1)).shape


def test_a_create_that_crosses_the_servers_goodbye_is_made_once():
    with Server("--max_connection_age=50ms") as server, server.connect() as client:
        end = time.monotonic() + 3

        def create_and_delete(name):
            while time.monotonic() < end:
                client.create(name, 1).delete()

        with ThreadPoolExecutor() as threads:
            list(threads.map(create_and_delete, "abc"))
        assert client.list() == []


def test_streams_end_by_their_deadline_at_a_server_that_says_goodbye_or_closes():
    settings = bytes.fromhex("000000 04 00 00000000")
    goodbye = bytes.fromhex("000008 07 00 00000000 00000000 0000000b")
    script = """if True:
        import concurrent.futures, faulthandler, sys, numpy, lossd
        faulthandler.dump_traceback_later(60, exit=True)
        def put(_):
            with lossd.connect(sys.argv[1], timeout=0.09) as client:
                try:
                    client.put("t", numpy.zeros(1 << 20))
                except lossd.Error as error:
                    return error.reason
        print(*set(concurrent.futures.ThreadPoolExecutor(32).map(put, range(1500))))
    """

    class Rude(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                for frame in random.choice([(), (settings,), (settings, goodbye)]):
                    self.request.sendall(frame)
                    time.sleep(random.uniform(0, 0.02))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Rude) as rude:
        rude.socket.listen(128)
        threading.Thread(target=rude.serve_forever).start()
        try:
            reasons = run_python("-c", script, f"127.0.0.1:{rude.server_address[1]}").split()
        finally:
            rude.shutdown()
    assert set(reasons) - {"DEADLINE_EXCEEDED"} == {"UNAVAILABLE"}


def test_a_connection_that_says_nothing_loses_its_place():
    with (
        Server("--max_connections=2", "--stall_timeout=1s") as server,
        silent_connections(server.address, 2) as held,
    ):
        eventually(lambda: all(map(is_closed, held)))
        eventually(lambda: takes_a_new_client(server))


def test_a_burst_of_connections_leaves_files_for_a_checkpoint(tmp_path):
    with Monitored(f"--data_dir={tmp_path}", under=["prlimit", "--nofile=256"]) as server:
        with server.connect() as client:
            client.put("kept", [1.0])
            with (
                silent_connections(server.address, 300) as held,
                silent_connections(server.url.removeprefix("http://"), 120),
            ):
                eventually(lambda: sum(map(is_closed, held)) > 300 - 128)
                assert client.checkpoints.save("during").name == "during"
        eventually(lambda: takes_a_new_client(server))
        assert server.get("/readyz")[0] == 200


def test_a_stream_past_the_limit_waits_for_another_to_end():
    with Server("--max_streams=4") as server, grpc.insecure_channel(server.address) as channel:
        hold, describe = (
            channel.unary_stream(SERVICE + "HoldLease"),
            channel.unary_unary(SERVICE + "Describe"),
        )
        requests = [residents_pb2.HoldLeaseRequest(lease=f"{n:032x}") for n in range(4)]
        held = [hold(request.SerializeToString()) for request in requests]
        for stream in held:
            next(stream)
        with pytest.raises(grpc.RpcError) as caught:
            describe(b"", timeout=0.5)
        assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        held.pop().cancel()
        assert describe(b"", timeout=60)


@pytest.mark.parametrize("algorithm", [grpc.Compression.Gzip, grpc.Compression.Deflate])
@pytest.mark.parametrize(("count", "mib"), [(1, 256), (24, 15)])
def test_a_strangers_compressed_messages_are_not_inflated(algorithm, count, mib):
    with (
        Server(env=environment(LOSSD_TOKEN="secret")) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        check, zeros = channel.unary_unary("/grpc.health.v1.Health/Check"), bytes(mib << 20)
        check(b"", 60)
        before = server.peak_memory()
        calls = [check.future(zeros, 60, compression=algorithm) for _ in range(count)]
        assert {call.code() for call in calls} == {grpc.StatusCode.UNIMPLEMENTED}
        assert SANITIZED or server.peak_memory() - before < 12 << 20


def test_an_http_client_that_trickles_is_cut_off():
    with (
        Monitored() as server,
        silent_connections(server.url.removeprefix("http://"), 1) as (slow,),
    ):

        def trickle():
            with contextlib.suppress(ConnectionError):
                slow.send(b"G")
            return is_closed(slow)

        eventually(trickle, pause=0.1)


@pytest.mark.parametrize("timeout", [1e6, 1e10, math.inf])
def test_a_very_long_timeout_does_not_expire(server, timeout):
    with server.connect(timeout=timeout) as client:
        assert client.put(None, bytearray(2 << 20)).shape == (2 << 20,)
        assert client.join_group([client.create(None, 1)], "sgd").barrier() is not None


@pytest.mark.parametrize("timeout", ["2562047h", "10000000000s", "inf"])
def test_nor_does_lossctls(server, timeout):
    assert "cpu:0" in run(LOSSCTL, f"--server={server.address}", f"--timeout={timeout}", "status")


@pytest.mark.parametrize("timeout", [-1, math.nan, "30s"])
def test_a_timeout_that_is_no_time_is_refused(timeout):
    with refused("INVALID_VALUE", "timeout"):
        lossd.connect(timeout=timeout)


@pytest.mark.parametrize("variable", ["https_proxy", "http_proxy", "grpc_proxy"])
@pytest.mark.parametrize(
    "form",
    ["127.0.0.1:{0}", "localhost:{0}", "dns:///localhost:{0}", "127.0.0.1:{0},127.0.0.1:{0}"],
)
def test_loopback_is_not_sent_to_a_proxy(server, variable, form):
    address = form.format(server.address.split(":")[1])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        variables = {k: v for k, v in python_environment().items() if "proxy" not in k.lower()}
        variables[variable] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        program = f"import lossd; print(*lossd.connect({address!r}, timeout=20).describe().devices)"
        assert "cpu:0" in run(sys.executable, "-c", program, env=variables)
        assert "cpu:0" in run(LOSSCTL, f"--server={address}", "status", env=variables)
