"""Arrays on a simulated GPU of this process, and a server that has the same GPUs."""

import copy
import ctypes
import gc
import time
from pathlib import Path

import numpy as np
import pytest

import lossd
from harness import (
    SIMULATOR,
    Server,
    bits,
    environment,
    eventually,
    gpu_costs,
    killed_after,
    memory_used,
    refused,
)
from lossd import _cuda
from test_shared_memory import sharing

pytestmark = [
    pytest.mark.once,
    pytest.mark.skipif(not SIMULATOR.exists(), reason="lossd was built without nvcc"),
]

LOGITS = np.random.default_rng(0).standard_normal((100, 301), np.float32)
LABELS = np.arange(100)
CHECK_BYTES = 8  # The word in which a kernel reports the first bad index.
SCALAR_BYTES = CHECK_BYTES + 20  # With the loss, its sum, its denominator, and the correct rows.


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Gives this process the simulator as its driver."""
    path = tmp_path_factory.mktemp("gpusim") / "log"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_cuda, "_LIBRARY", str(SIMULATOR / "libcuda.so.1"))
        patch.setenv("GPUSIM_DEVICES", "4")
        patch.setenv("GPUSIM_LOG", str(path))
        _cuda._driver.cache_clear()
        _cuda.open_gpu.cache_clear()
        yield path
        gc.collect()
    _cuda._driver.cache_clear()
    _cuda.open_gpu.cache_clear()


@pytest.fixture
def start(log, tmp_path, tmp_path_factory, monkeypatch):
    """Starts a server. The files in `tmp_path` are the faults of both processes."""
    monkeypatch.setenv("GPUSIM_FAULTS", str(tmp_path))
    listen = f"unix:{tmp_path_factory.mktemp('s')}/s"

    def started(flags=("--shared_memory",), status=0, **variables):
        return Server(
            *flags, listen=listen, env=environment("simulated", **variables), status=status
        )

    return started


class Foreign:
    """Another library's array, whose values are still on their way, on a stream of its own."""

    def __init__(self, values, gpu=0, **interface):
        self._values = values = np.ascontiguousarray(values)
        self._block = block = _cuda.open_gpu(gpu).allocate(values.nbytes)
        stream = new_stream(block.gpu)
        block.gpu.call(
            "cuMemcpyHtoDAsync_v2", block.address, values.ctypes.data, values.nbytes, stream
        )
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": values.shape,
            "typestr": values.dtype.str,
            "data": (block.address, False),
            "stream": stream,
            **interface,
        }

    def __del__(self):
        self._block.gpu.wait_for_every_stream()


def new_stream(gpu):
    stream = ctypes.c_void_p()
    gpu.call("cuStreamCreate", ctypes.byref(stream), 1)
    return stream.value


def on_gpu(gpu=0):
    return {"input": Foreign(LOGITS, gpu), "target": Foreign(LABELS, gpu)}


def loss(client, arguments, **keywords):
    return client.compute("cross_entropy", arguments, wrt=["input"], **keywords)


def expected_bits(client, **keywords):
    return bits(loss(client, {"input": LOGITS, "target": LABELS}, device="cpu:0", **keywords))


def gpu_regions_of(server):
    return Path(f"/proc/{server.process.pid}/maps").read_text().count("/memfd:gpusim")


@pytest.mark.parametrize(
    ("gpu", "first", "device", "ran_on", "host_bytes"),
    [
        (0, "0", None, "cuda:0", SCALAR_BYTES),
        (2, "0", None, "cuda:2", SCALAR_BYTES),
        (2, "1", None, "cuda:1", SCALAR_BYTES),  # The server numbers its GPUs otherwise.
        (0, "0", "cuda:1", "cuda:1", 5000),  # Only the ends of the copies between peers.
    ],
)
def test_no_tensor_passes_through_the_host(start, log, gpu, first, device, ran_on, host_bytes):
    with start(GPUSIM_FIRST=first) as server, server.connect() as client:
        expected = expected_bits(client)
        assert bits(loss(client, on_gpu(gpu), results_on=gpu, device=device)) == expected
        arguments = on_gpu(gpu)
        with gpu_costs(log) as costs:
            result = loss(client, arguments, results_on=gpu, device=device)
        assert 0 < costs.host_bytes <= host_bytes
        assert (result.device, result.grads["input"].gpu) == (ran_on, gpu)
        assert bits(result) == expected
        assert gpu_regions_of(server) == 2


def test_a_kept_loss_does_not_keep_its_gradients_region(start):
    with start() as server, server.connect() as client:
        losses = [loss(client, on_gpu(), results_on=np.int64(0)).output for _ in range(6)]
        assert gpu_regions_of(server) == 2
        assert {float(each) for each in losses} == {float(loss(client, on_gpu()).output)}
        assert copy.deepcopy(losses)[0].numpy() == losses[0].numpy()


def test_an_address_that_is_no_gpus_is_refused_by_name(start):
    with start() as server, server.connect() as client, refused("MALFORMED_TENSOR", "input"):
        loss(client, on_gpu() | {"input": Foreign(LOGITS, data=(LOGITS.ctypes.data, False))})


def test_only_indices_are_copied_on_the_server(start, log, request):
    gc.disable()  # A cycle would keep the first call's region until a collection.
    request.addfinalizer(gc.enable)
    with start() as server, server.connect() as client:
        table = client.put("table", LOGITS, device="cuda:0")

        def look_up(ids):
            return client.compute("embedding", {"input": ids, "weight": table}, results_on=0).output

        look_up(Foreign(LABELS))
        ids = Foreign(LABELS[::-1])
        with gpu_costs(log) as costs:
            rows = look_up(ids)
        # Into the region, out of it, and the check. The ids and the workspace are allocated.
        assert (costs.copies, costs.allocations, costs.host_bytes) == (3, 2, CHECK_BYTES)
        assert np.array_equal(rows.numpy(), LOGITS[::-1])


@pytest.mark.parametrize(
    ("fault", "flags"),
    [
        ("no_sharing.0", ["--shared_memory"]),
        ("blank_imports.0", ["--shared_memory"]),
        ("one_way_imports.0", ["--shared_memory"]),
        (None, ["--shared_memory", "--devices=cuda:1"]),
        (None, ["--shared_memory", "--devices=cpu:0"]),
        (None, []),
    ],
)
def test_where_the_gpu_cannot_be_shared_the_host_serves(start, log, tmp_path, fault, flags):
    if fault:
        (tmp_path / fault).touch()
    with start(flags) as server, server.connect() as client:
        expected = expected_bits(client)
        assert bits(loss(client, on_gpu(), results_on=0)) == expected
        arguments = on_gpu()
        with gpu_costs(log) as costs:
            result = loss(client, arguments, results_on=0, device="cpu:0")
        # It does not try again at once.
        assert (costs.allocations, costs.host_bytes) == (0, LOGITS.nbytes + LABELS.nbytes)
        gradient, copy = result.grads["input"], np.empty_like(LOGITS)
        address, _ = gradient.__cuda_array_interface__["data"]
        _cuda.open_gpu(0).download(copy.ctypes.data, address, copy.nbytes)
        assert copy.tobytes() == expected[1]
        eventually(lambda: gpu_regions_of(server) == 0)


@pytest.mark.parametrize("device", ["cuda:2", "cpu:0"])
def test_a_device_that_is_no_peer_still_gives_the_bits(start, device):
    with start() as server, server.connect() as client:
        assert bits(loss(client, on_gpu(), results_on=0, device=device)) == expected_bits(client)


def test_a_sharded_head_takes_its_input_from_a_region(start):
    with start() as server, server.connect() as client:
        weight = client.create("w", (8200, 2), init="normal")
        hidden = np.ascontiguousarray(LOGITS[:3, :2])
        padding = lossd.Call("mse_loss", dict.fromkeys(("input", "target"), Foreign(LOGITS)))

        def head(values, **keywords):
            arguments = {"input": values, "linear_weight": weight, "target": LABELS[:3]}
            call = lossd.Call(
                "linear_cross_entropy", arguments, wrt=["input", "linear_weight"], **keywords
            )
            return bits(client.compute_all([call, padding])[0])

        expected = head(hidden)
        weight.shard()
        assert head(Foreign(hidden), results_on=0) == expected


def test_one_request_may_mix_the_host_and_several_gpus(start):
    with start() as server, server.connect() as client:
        mixed = {"input": Foreign(LOGITS, 1), "target": LABELS}
        calls = [
            lossd.Call("cross_entropy", arguments, wrt=["input"], results_on=gpu)
            for arguments, gpu in ((mixed, 0), (on_gpu(0), None), (on_gpu(2), 3))
        ]
        results = client.compute_all(calls)
        assert [bits(result) for result in results] == [expected_bits(client)] * 3
        assert [getattr(result.output, "gpu", None) for result in results] == [0, None, 3]


def test_a_result_is_an_argument_and_a_future_has_its_own_copy(start, tmp_path):
    with start() as server, server.connect() as client:
        gradient = loss(client, on_gpu(), results_on=0).grads["input"]
        values = gradient.numpy()
        assert np.array_equal(client.put("put", gradient).numpy(), values)
        future = client.compute_async("mse_loss", {"input": gradient, "target": values})
        address, _ = gradient.__cuda_array_interface__["data"]
        _cuda.open_gpu(0).upload(address, LOGITS.ctypes.data, LOGITS.nbytes)
        assert future.result().output == 0


def test_a_region_is_not_used_again_while_a_stream_may_read_its_results(start):
    with start() as server, server.connect() as client:
        gpu, copy = _cuda.open_gpu(0), np.empty_like(LOGITS)
        later = [on_gpu(), on_gpu()]
        gradient = loss(client, later[0], results_on=0).grads["input"]
        expected, stream = gradient.numpy(), new_stream(gpu)
        address, _ = gradient.__cuda_array_interface__["data"]
        gpu.call("cuMemcpyDtoHAsync_v2", copy.ctypes.data, address, copy.nbytes, stream)
        del gradient
        loss(client, later[1], results_on=0, grad_output=2.0)
        gpu.wait(stream)
        assert gpu_regions_of(server) == 2
        assert np.array_equal(copy, expected)


def test_a_stream_that_is_busy_for_long_is_not_taken_for_a_stalled_client(start, monkeypatch):
    wait, seen = _cuda.Gpu.wait, set()

    def slow_at_first(gpu, stream):
        if stream not in seen:
            seen.add(stream)
            time.sleep(1.5)
        wait(gpu, stream)

    with start(["--shared_memory", "--stall_timeout=1s"]) as server, server.connect() as client:
        monkeypatch.setattr(_cuda.Gpu, "wait", slow_at_first)
        arguments = {"input": Foreign(LOGITS), "target": LABELS}
        assert bits(loss(client, arguments, results_on=0)) == expected_bits(client)


def test_results_outlive_their_server_and_the_client_goes_on_with_the_next(start):
    with start(status=-9) as server:
        client = server.connect()
        expected = expected_bits(client)
        kept = [loss(client, on_gpu(), results_on=0) for _ in range(2)]
        server.process.kill()
    with start() as server, client:
        doubled = loss(client, on_gpu(), results_on=0, grad_output=2.0)
        assert gpu_regions_of(server) == 2
        assert bits(doubled) == expected_bits(client, grad_output=2.0)
    assert [bits(result) for result in kept] == [expected] * 2


def test_a_client_that_dies_during_its_call_leaves_nothing(start, tmp_path):
    program = f"""
import lossd._cuda
lossd._cuda._LIBRARY = {_cuda._LIBRARY!r}
table = client.create("t", (100, 301), device="cuda:0")
rows = client.compute("embedding", {{"input": range(100), "weight": table}}, results_on=0).output
table.delete()
open({str(tmp_path / "hold.0")!r}, "w").close()
client.compute_async("mse_loss", {{"input": rows, "target": rows}}, wrt=["input"], results_on=0)
"""
    with start() as server, server.connect() as client:
        with killed_after(server, program):
            eventually(lambda: client.describe().devices["cuda:0"].active_calls == 1)
            assert gpu_regions_of(server) == 3
        (tmp_path / "hold.0").unlink()
        eventually(lambda: (gpu_regions_of(server), memory_used(client)) == (0, 0))
        assert bits(loss(client, on_gpu())) == expected_bits(client)


def test_bad_input_gets_a_clear_error(start):
    with start() as server, server.connect() as client:
        with refused("INDEX_OUT_OF_RANGE", "target", says="'target'[99] is 301"):
            loss(client, {**on_gpu(), "target": Foreign(LABELS + 202)}, results_on=0)
        with refused("SHAPE_MISMATCH", "input", "target"):
            loss(client, {**on_gpu(), "target": Foreign(LABELS[1:])}, results_on=0)
        with refused("MALFORMED_TENSOR", "input", says="not C-contiguous"):
            loss(client, {**on_gpu(), "input": Foreign(LOGITS, strides=(4, 400))})
        with refused("DTYPE_MISMATCH", "input"):
            loss(client, {**on_gpu(), "input": Foreign(LOGITS.astype(np.complex64))})
        with refused("INVALID_OPTION", "results_on"):
            loss(client, on_gpu(), results_on="cuda:0")
        with refused("INVALID_OPTION", "results_on", says="is 4"):
            loss(client, on_gpu(), results_on=4)
        assert bits(loss(client, on_gpu(), results_on=0)) == expected_bits(client)


@pytest.mark.parametrize(
    "offer", ["{uuid} 2097152 {text}", "{uuid} -1 {text}", "{uuid}", "0 2097152 {text}"]
)
def test_a_file_that_is_no_memory_of_a_gpu_is_refused(start, offer):
    text = "Bearer\ncuda " + offer.format(uuid=_cuda.open_gpu(0).uuid(), text="a" * 32)
    with start() as server, sharing(server, 2 << 20, text=text.encode()) as (key, _, _):
        assert key == ""
