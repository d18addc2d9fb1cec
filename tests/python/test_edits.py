"""The requests that copy, cast and partly write residents, gradients and optimizer state."""

import threading

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import lossd
from harness import SECOND, Server, refused
from lossd._resident import reference
from lossd.v1 import training_pb2

ROWS = 5000
START = np.arange(2 * ROWS, dtype=np.float32).reshape(ROWS, 2)


@pytest.fixture(params=[False, True], ids=["whole", "sharded"])
def table(client, request):
    return client.put("table", START, sharded=request.param)


def add(group, table, rows):
    arguments = {"input": rows, "weight": table}
    group.backward([lossd.Call("embedding", arguments, accumulate=["weight"], gradients_only=True)])


def test_rows_are_read_and_written_across_shards(client, table):
    source = client.put(None, -START[:5], device=SECOND)
    table._write_rows("", [range(4094, 4098), range(1)], source)
    expected = START.copy()
    expected[[4094, 4095, 4096, 4097, 0]] = -START[:5]
    assert np.array_equal(table.numpy(), expected)
    assert np.array_equal(table.numpy(slice(4090, -900)), expected[4090:-900])
    assert (table.version, table.numpy(slice(7, 3)).shape) == (2, (0, 2))


@pytest.mark.parametrize(
    ("rows", "source", "reason", "blamed"),
    [
        ([range(ROWS - 1, ROWS + 1)], START[:2], "INDEX_OUT_OF_RANGE", "rows"),
        ([range(-1, 1)], START[:2], "INDEX_OUT_OF_RANGE", "rows"),
        ([range(2**63 - 1, 0)], START[:2], "INDEX_OUT_OF_RANGE", "rows"),
        ([], START[:0], "INVALID_OPTION", "rows"),
        ([range(3)], START[:2], "SHAPE_MISMATCH", "source"),
        ([range(2)], START[:2].astype(np.float16), "DTYPE_MISMATCH", "source"),
    ],
)
def test_a_bad_write_changes_nothing(client, table, rows, source, reason, blamed):
    with refused(reason, blamed):
        table._write_rows("", rows, client.put(None, source))
    assert table.refresh().version == 1


def test_a_copy_and_a_cast_round_to_nearest_and_keep_the_layout(client, table):
    copy = table._copy(dtype="bfloat16")
    table._cast("bfloat16")
    for each in (copy, client.get("table")):
        assert np.array_equal(each.numpy(), START.astype(ml_dtypes.bfloat16))
        assert each.shards == table.shards
    with refused("DTYPE_MISMATCH", "dtype"):
        table._cast("int32")


def test_a_gradient_is_scaled_and_read_between_calls(client, table):
    group = client.join_group([table], "sgd")
    assert not group.gradient(table).any()
    add(group, table, [0, 4999, 0])
    group.scale_grad({"table": 0.25})
    add(group, table, [4999])
    assert group.gradient(table)[[0, 1, 4999], 0].tolist() == [0.5, 0, 1.25]
    with refused("INVALID_OPTION", "parameter"):
        group.scale_grad({client.put("other", START).name: 2})


def test_optimizer_state_is_loaded_whole_or_not_at_all(client, table):
    other = client.put("other", START[:3])
    client.join_group([table, other], "adagrad")
    table.load_optimizer_state(4, {"sum": START})

    def load(*states):
        request = training_pb2.LoadOptimizerStateRequest(group=table.group, states=states)
        client._transport.unary(
            "LoadOptimizerState", request, training_pb2.LoadOptimizerStateResponse
        )

    def state(parameter, source, **fields):
        tensors = {"sum": reference(source)}
        return training_pb2.NewState(parameter=reference(parameter), tensors=tensors, **fields)

    good = client.put(None, -START, device=SECOND)
    for bad, reason, blamed in [
        (state(other, client.put(None, START[:2])), "INVALID_VALUE", "sum"),
        (state(other, good), "INVALID_VALUE", "states"),
        (state(other, client.put("named", START[:3])), "INVALID_VALUE", "states"),
        (state(other, client.put(None, START[:3]), keep=["sum"]), "TENSOR_NOT_FOUND", "state"),
        (state(other, client.put(None, START[:3]), keep=[""]), "INVALID_VALUE", "states"),
    ]:
        with refused(reason, blamed):
            load(state(table, good), bad)
        steps, tensors = table.optimizer_state()
        assert (steps, np.array_equal(tensors["sum"], START)) == (4, True)
    load(state(table, good))
    assert np.array_equal(table.optimizer_state()[1]["sum"], -START)
    assert good.name not in [resident.name for resident in client.list()]


@pytest.mark.once
def test_no_checkpoint_sees_half_a_write(tmp_path):
    shape, stop = (1 << 14, 64), threading.Event()
    with Server(f"--data_dir={tmp_path}") as server, server.connect() as client:
        table = client.create("table", shape)
        sources = [client.create(None, shape, init="constant", value=value) for value in (1, 2)]

        def write():
            while not stop.is_set():
                sources.reverse()
                table._write_rows("", [range(shape[0])], sources[0])

        writer = threading.Thread(target=write)
        writer.start()
        try:
            for _ in range(5):
                folder = tmp_path / client.checkpoints.save("now").folder
                assert np.ptp(load_file(folder / "residents.safetensors")["table"]) == 0
        finally:
            stop.set()
            writer.join()
        assert table.version > 1
