"""Streams use their memory again, in the client and in the server."""

import concurrent.futures
import subprocess
import sys
import weakref
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch

from harness import SANITIZED, Server
from lossd._buffers import Buffers
from lossd.v1 import residents_pb2, tensor_pb2
from test_wire import SERVICE

pytestmark = pytest.mark.once

MIB = 1 << 20
LOSS = {"input": np.random.default_rng(0).random((300, 1001), np.float32), "target": np.arange(300)}

# In a process of its own, since what malloc keeps depends on all that came before.
COUNT_FAULTS = """
import sys, pathlib, numpy as np, lossd
def faults():
    stats = (pathlib.Path(f"/proc/{pid}/stat").read_text() for pid in ("self", sys.argv[2]))
    return np.array([int(stat.rpartition(")")[2].split()[7]) for stat in stats])
with lossd.connect(sys.argv[1]) as client:
    arguments = {"input": np.ones((512, 32_000), np.float32), "target": np.arange(512)}
    counts = []
    for _ in range(15):
        before = faults()
        client.compute("cross_entropy", arguments, wrt=["input"])
        counts.append(faults() - before)
# A client that is short of a core falls behind gRPC's reads, whose backlog needs new pages.
print(*np.min(counts, axis=0))
"""


def gradient(client, scale=1.0):
    return client.compute("cross_entropy", LOSS, wrt=["input"], grad_output=scale).grads["input"]


@pytest.mark.skipif(SANITIZED, reason="ASan has a malloc of its own")
def test_a_repeated_call_faults_in_few_of_the_pages_that_it_moves():
    with Server() as server:
        command = [sys.executable, "-c", COUNT_FAULTS, server.address, str(server.process.pid)]
        counts = subprocess.run(command, capture_output=True, timeout=300, check=True).stdout
    pages = 512 * 32_000 * 4 // 4096
    assert [float(count) < pages / 64 for count in counts.split()] == [True, True], counts


@pytest.mark.skipif(SANITIZED, reason="ASan has a malloc of its own")
def test_a_repeated_unary_request_faults_in_few_pages_too():
    size = 8 * MIB
    tensor = {"dtype": tensor_pb2.D_TYPE_INT8, "shape": [size], "data": bytes(size)}
    request = residents_pb2.PutTensorRequest(naming={"name": "t", "replace": True}, tensor=tensor)
    with Server() as server, grpc.insecure_channel(server.address) as channel:
        totals = []
        for _ in range(31):
            channel.unary_unary(SERVICE + "PutTensor")(request.SerializeToString(), 60)
            stat = Path(f"/proc/{server.process.pid}/stat").read_text()
            totals.append(int(stat.rpartition(")")[2].split()[7]))
    assert np.median(np.diff(totals)) < size // 4096 / 8


def test_a_dropped_results_memory_takes_the_next(client):
    first = gradient(client)
    address = first.ctypes.data
    del first
    squatter = np.empty(LOSS["input"].nbytes * 9 // 8, np.uint8)
    assert gradient(client).ctypes.data == address != squatter.ctypes.data


@pytest.mark.parametrize(
    "view", [lambda a: a[1:][:, ::2], lambda a: torch.from_numpy(a)[1:], memoryview]
)
def test_any_view_keeps_its_result_through_later_calls_on_any_thread(server, view):
    with server.connect() as client, concurrent.futures.ThreadPoolExecutor(4) as threads:
        one = gradient(client).copy()

        def keep_one_and_drop_one(i):
            gradient(client, -1.0)
            return view(gradient(client, 2.0**i))

        kept = list(threads.map(keep_one_and_drop_one, range(20)))
    assert all(np.array_equal(each, view(one * 2.0**i)) for i, each in enumerate(kept))


def test_idle_buffers_are_bounded_and_go_when_the_client_closes():
    buffers = Buffers()
    loans = [buffers.borrow(400 * MIB) for _ in range(4)]
    blocks = [weakref.ref(loan.base.obj) for loan in loans]
    late = loans.pop()
    loans.clear()
    assert sum(block() is not None for block in blocks[:3]) == 2
    buffers.close()
    del late
    assert [block() for block in blocks] == [None] * 4
