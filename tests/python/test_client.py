"""The NumPy client."""

import gc
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import lossd
from harness import (
    FIRST,
    SECOND,
    Server,
    eventually,
    memory_used,
    python_environment,
    refused,
    run_python,
)

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
INTEGER_TYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize("rows", [4, 200_000], ids=["unary", "streamed"])
@pytest.mark.parametrize(
    "layout",
    [
        np.asfortranarray,
        read_only,
        misaligned,
        pytest.param(lambda a: a.astype(">f4"), id="big-endian"),
        pytest.param(lambda a: a[::-1].copy()[::-1], id="reversed"),
        pytest.param(lambda a: np.repeat(a, 2, axis=1)[:, ::2], id="strided"),
        pytest.param(lambda a: a.tolist(), id="list"),
        pytest.param(list, id="list of arrays"),
    ],
)
def test_every_layout_means_the_same_values(client, layout, rows):
    table = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)
    result = client.compute("embedding", {"input": [rows - 1, 1], "weight": layout(table)})
    np.testing.assert_array_equal(result.output, table[[-1, 1]], strict=True)
    np.testing.assert_array_equal(client.put(None, layout(table)).numpy(), table, strict=True)
    assert result.output.flags.writeable


@pytest.mark.parametrize("dtype", [*INTEGER_TYPES, "bool", ">i4"])
def test_indices_may_have_any_integer_type(client, dtype):
    result = client.compute("embedding", {"input": np.array([1, 0], dtype), "weight": TABLE})
    np.testing.assert_array_equal(result.output, TABLE[[1, 0]])


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3), (1_100_003,)])
@pytest.mark.parametrize(
    "dtype", ["float32", "float16", "float64", ml_dtypes.bfloat16, "int8", "uint64"]
)
def test_put_and_get_keep_the_bytes(client, dtype, shape):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    values = np.frombuffer(np.random.default_rng(0).bytes(size), dtype).reshape(shape)
    client.put("t", values)
    read = client.get("t").numpy()
    assert (read.dtype, read.shape, read.tobytes()) == (values.dtype, shape, values.tobytes())


def test_float64_is_rounded_on_entry_with_one_warning(server):
    script = """if True:
        import sys, warnings, numpy as np, lossd
        client = lossd.connect(sys.argv[1])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            client.compute("linear", {"input": [0.5], "weight": [0.5]})
            print(len(caught))
            for _ in range(2):
                arguments = {"input": np.ones(1), "weight": [0.1]}
                result = client.compute("linear", arguments, wrt="input")
        print(len(caught), caught[0].filename, result.output.dtype, result.grads["input"].dtype)
        print("torch" in sys.modules)
    """
    printed = run_python("-c", script, server.address).split()
    assert printed == ["0", "1", "<string>", "float32", "float32", "False"]


def test_a_small_request_may_have_a_large_result(client):
    table = client.create(None, (1, 1000), init="constant", value=2.5)
    output = client.compute("embedding", {"input": [0] * 10_000, "weight": table}).output
    assert output.shape == (10_000, 1000)
    assert (output == 2.5).all()


def test_several_calls_share_one_stream(client):
    tables = [np.full((rows, 1), rows, np.float32) for rows in (300_001, 1, 262_144)]
    calls = [
        lossd.Call("embedding", {"input": [0], "weight": t}, wrt=["weight"], grad_output=t[:1] * 2)
        for t in tables
    ]
    results = client.compute_all(calls)
    assert [result.device for result in results] == [FIRST, SECOND, FIRST]
    for table, result in zip(tables, results, strict=True):
        assert result.output.item() == len(table) == result.grads["weight"].sum() / 2
        assert result.numerics_version == 2


def test_futures_take_a_snapshot_and_carry_errors(client):
    buffer, futures = np.zeros(1, np.int64), []
    for row in range(40):
        buffer[0] = row % 5
        futures.append(
            client.compute_async("embedding", {"input": buffer, "weight": TABLE}, pool="b")
        )
    for row, future in enumerate(futures):
        if row % 5 == 4:
            assert future.exception().reason == "INDEX_OUT_OF_RANGE"
        else:
            assert (future.result().output[0, 0], future.result().device) == (row % 5 * 3, SECOND)
    together = client.compute_all_async([lossd.Call("lengths_to_offsets", {"lengths": [2]})])
    assert together.result()[0].output.tolist() == [0, 2]


def test_gradients_only_gives_the_same_gradients(client):
    call = "linear", {"input": TABLE, "weight": TABLE}
    whole = client.compute(*call, wrt=["weight", "input"])
    backward = client.compute(*call, wrt=["weight", "input"], gradients_only=True)
    assert backward.output is None
    assert list(backward.grads) == ["weight", "input"]
    np.testing.assert_equal(backward.grads, whole.grads)


def test_a_resident_through_its_life(client):
    table = client.put("table", TABLE, device=SECOND, origin="a test")
    assert (table.name, table.devices, table.shape, table.version) == (
        "table",
        [SECOND],
        (4, 3),
        1,
    )
    assert client.describe().devices[SECOND].memory_resident == TABLE.nbytes
    with refused("TENSOR_EXISTS", "name", says="float32[4,3]"):
        client.put("table", [1])
    assert client.move("table", FIRST.removesuffix(":0")).devices == [FIRST]

    arguments = {"input": lossd.on(SECOND, [2]), "weight": table}
    with refused("DEVICE_MISMATCH", "input", says="a test"):
        client.compute("embedding", arguments)
    assert client.compute("embedding", arguments, on_mismatch="copy").copied == ["input"]
    assert table.replicate().devices == [FIRST, SECOND]
    assert client.compute("embedding", arguments).device == SECOND

    client.compute("embedding", arguments, keep="table", replace=True)
    with refused("STATE_LOST", "weight"):
        client.compute("embedding", arguments)
    np.testing.assert_array_equal(client.get("table"), TABLE[[2]])
    client.delete("table")
    assert client.list() == []


def test_a_long_list_comes_in_pages(client):
    for start in range(0, 1100, 550):
        names = [f"n{i:04}" for i in range(start, start + 550)]
        client.compute_all(
            [lossd.Call("lengths_to_offsets", {"lengths": [1]}, keep=n) for n in names]
        )
    assert [resident.name for resident in client.list()] == [f"n{i:04}" for i in range(1100)]
    assert len(client.list("n10")) == 100


def test_unnamed_residents_are_freed_when_their_client_closes(server, client):
    with server.connect() as owner:
        assert owner.put(None, TABLE).leased
        owner.put("named", TABLE)
    assert [resident.name for resident in client.list()] == ["named"]
    with pytest.raises(RuntimeError, match="closed"):
        owner.describe()


def test_a_lease_lasts_while_a_handle_does(server, client):
    handle = server.connect().put(None, TABLE)
    witness = server.connect().put(None, TABLE).name
    gc.collect()
    eventually(lambda: witness not in [resident.name for resident in client.list()])
    np.testing.assert_array_equal(handle.numpy(), TABLE)
    handle.delete()


def test_unnamed_residents_are_freed_when_their_client_dies(server, client):
    script = "import sys, lossd; t = lossd.connect(sys.argv[1]).put(None, [1]); print(); input()"
    with subprocess.Popen(
        [sys.executable, "-uc", script, server.address],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=python_environment(),
    ) as owner:
        owner.stdout.readline()
        assert memory_used(client) == 8
        owner.kill()
    eventually(lambda: memory_used(client) == 0)


def test_after_a_restart_old_handles_fail_and_new_leases_are_held(tmp_path):
    address = f"unix:{tmp_path}/socket"
    with lossd.connect(address) as client:
        with Server(listen=address):
            old = client.put(None, TABLE)
        with refused("UNAVAILABLE", says=address):
            client.describe()

        def reconnected():
            with pytest.raises(lossd.Error) as caught:
                old.numpy()
            return caught.value.reason == "STATE_LOST"

        with Server("--lease_grace=1s", listen=address) as server:
            eventually(reconnected)
            new = client.put(None, TABLE)
            server.connect().put(None, [1])
            gc.collect()
            eventually(lambda: len(client.list()) == 1)
            np.testing.assert_array_equal(new.numpy(), TABLE)


def test_a_new_client_does_not_inherit_anothers_failure_to_connect(tmp_path):
    address = f"unix:{tmp_path}/socket"
    with lossd.connect(address) as early:
        with refused("UNAVAILABLE"):
            early.describe()
        with Server(listen=address) as server, server.connect() as client:
            assert client.create("made", 1).shape == (1,)
            assert early.get("made").shape == (1,)


def test_a_forked_process_is_told_rather_than_left_to_hang(server):
    script = """if True:
        import os, sys, lossd
        client = lossd.connect(sys.argv[1])
        client.describe()
        if os.fork() == 0:
            for attempt in (client.describe, lambda: lossd.connect(sys.argv[1])):
                try:
                    attempt()
                except RuntimeError as error:
                    print("spawn" in str(error), flush=True)
            os._exit(0)
        os.wait()
        print(client.describe().numerics_version)
    """
    assert run_python("-c", script, server.address).split() == ["True", "True", "2"]


def test_describe(client):
    info = client.describe()
    both = [FIRST, SECOND]
    assert info.pools == {"default": both, "a": [FIRST], "b": [SECOND], "all": list(info.devices)}
    assert list(info.devices)[:2] == both
    assert info.devices[SECOND].memory_limit == 2 << 30
    assert info.ops["cross_entropy"].arguments["target"] == {"float", "index"}
    assert info.ops["embedding_bag"].options["mode"] == "mean"


def test_a_move_stays_in_the_clients_pool(client):
    client.pool = "a"
    with refused("DEVICE_MISMATCH", "device", says="pool 'a'"):
        client.put("t", TABLE).move(SECOND)


def test_a_request_that_timed_out_keeps_nothing():
    with Server("--cpu_isa=scalar", "--cpu_threads=1") as server, server.connect() as client:
        square = client.create("square", (500, 500))
        # About a second each, on the reference.
        slow = lossd.Call("linear", {"input": square, "weight": square})
        keeper = lossd.Call("lengths_to_offsets", {"lengths": np.ones(1, int)}, keep="late")
        with server.connect(timeout=0.3) as hasty, refused("DEADLINE_EXCEEDED"):
            hasty.compute_all([slow] * 500 + [keeper])
        eventually(lambda: memory_used(client) == 500 * 500 * 4)
        assert [resident.name for resident in client.list()] == ["square"]
