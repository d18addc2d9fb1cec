"""The rules of training, through the NumPy client. Each prevents a silent failure."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lossd
from harness import FIRST, SECOND, Server, eventually, memory_used, refused


def adding(table, rows, values=1.0):
    """A call whose gradient is `values` in each element of each of `rows`."""
    upstream = np.full((len(rows), table.shape[1]), values, np.float32)
    arguments = {"input": np.array(rows, np.int64), "weight": table}
    return lossd.Call("embedding", arguments, grad_output=upstream, accumulate=["weight"])


def column(table):
    return table.numpy()[:, 0].tolist()


def together(*functions):
    with ThreadPoolExecutor(len(functions)) as threads:
        return [future.result() for future in [threads.submit(f) for f in functions]]


@pytest.fixture
def table(client):
    return client.create("table", (4, 4), device=FIRST)


def join(client, table, ranks, **keywords):
    return [
        client.join_group([table], "sgd", rank=r, ranks=ranks, **keywords) for r in range(ranks)
    ]


def test_backward_calls_accumulate_and_only_a_step_changes_weights(client, table):
    group = client.join_group([table], "sgd")
    group.backward([adding(table, [0, 2, 2])])
    group.backward([adding(table, [3, 2]), adding(table, [0], 0.5)])
    assert group.barrier() == {"table": np.float32(np.sqrt(4 * (1.5**2 + 3**2 + 1)))}
    assert (column(table), table.refresh().version) == ([0, 0, 0, 0], 1)
    group.step(lr=2)
    assert (column(table), table.refresh().version, group.steps) == ([-3, 0, -6, -2], 2, 1)
    group.step(lr=2)
    assert column(table) == [-3, 0, -6, -2], "a step uses its gradient up"


def test_zero_grad_drops_only_the_gradients_that_it_names(client, table):
    other = client.create("other", (4, 4), device=SECOND)
    group = client.join_group([table, other], "sgd")
    group.backward([adding(table, [0]), adding(other, [1])])
    group.zero_grad([table])
    assert list(group.barrier()) == ["other"]
    group.zero_grad()
    assert group.barrier() == {}


def test_backward_is_pinned_to_the_version_that_forward_saw(client, table):
    group = client.join_group([table], "sgd")
    seen = client.compute_all([lossd.Call("embedding", {"input": [0], "weight": table})])[
        0
    ].versions
    group.backward([adding(table.at(seen["weight"]), [0])])
    group.step(lr=1)
    with refused("STALE_VERSION", "weight", says="forward pass again"):
        group.backward([adding(table.at(seen["weight"]), [0])])


def test_a_request_that_fails_adds_nothing(client, table):
    group = client.join_group([table], "sgd")
    group.backward([adding(table, [1])])
    with refused("INDEX_OUT_OF_RANGE", "input"):
        group.backward([adding(table, [0, 1]), adding(table, [4])])
    group.step(lr=1)
    assert column(table) == [0, -1, 0, 0]


def test_a_repeated_request_counts_once_and_an_old_one_not_at_all(client, table):
    group = client.join_group([table], "sgd")
    group._sequence = iter([0, 0, 1, 0, 2, 2, 3])
    for _ in range(3):
        group.backward([adding(table, [0])])
    with refused("STALE_VERSION", "ticket", says="out of turn"):
        group.backward([adding(table, [0])])
    for _ in range(3):  # As if each reply were lost.
        group.steps = 0
        group.step(lr=1)
    assert (column(table), group.steps) == ([-2, 0, 0, 0], 1)
    assert client.join_group([table], "sgd").steps == 1


def test_a_rank_that_rejoins_drops_its_partial_gradient_and_shuts_out_its_old_self(client, table):
    first, died = join(client, table, 2)
    first.backward([adding(table, [0], 2)])
    died.backward([adding(table, [1], 2)])
    reborn = client.join_group([table], "sgd", rank=1, ranks=2)
    reborn.backward([adding(table, [2], 2)])
    with refused("STALE_VERSION", "ticket", says="as rank 1"):
        died.backward([adding(table, [3], 2)])
    together(lambda: first.step(lr=1), lambda: reborn.step(lr=1))
    assert column(table) == [-1, 0, -1, 0]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_ranks_are_averaged_in_rank_order_whenever_they_arrive(client, table, order):
    groups = join(client, table, 3)
    for rank in order:
        groups[rank].backward([adding(table, [0], [2.0**30, -(2.0**30), 3][rank])])
    assert together(*(groups[rank].barrier for rank in order)) == [{"table": 2}] * 3
    together(*(lambda group=group: group.step(lr=1) for group in groups))
    assert column(table)[0] == -1  # In four of the orders of arrival, the 3 would be lost.


def test_a_dead_rank_is_named_within_the_timeout_and_the_others_can_go_on(client, table):
    groups = join(client, table, 3, timeout=0.3)
    groups[0].backward([adding(table, [0], 3)])

    def wait(action):
        with refused("RANK_MISSING", "rank", says=["rank 1 of 3", "300ms"]):
            action()

    start = time.monotonic()
    together(lambda: wait(groups[0].barrier), lambda: wait(groups[2].step))
    assert 0.3 <= time.monotonic() - start < 10
    for group in groups:
        group.timeout = 60
    together(*(lambda group=group: group.step(lr=1) for group in groups))
    assert column(table) == [-1, 0, 0, 0]


def test_a_rank_at_its_step_lets_another_pass_its_barrier(client, table):
    busy, idle = join(client, table, 2)
    busy.backward([adding(table, [0], 4)])
    norms, _ = together(lambda: (busy.barrier(), busy.step(lr=1))[0], lambda: idle.step(lr=1))
    assert (norms, column(table)) == ({"table": 4}, [-2, 0, 0, 0])


def test_ranks_must_agree(client, table):
    groups = join(client, table, 2)
    groups[0].backward([adding(table, [0])])

    def step(rank):
        with refused("RANKS_DISAGREE", "lr", says="0.1 on rank 0, but 0.2 on rank 1"):
            groups[rank].step(lr=[0.1, 0.2][rank])

    together(lambda: step(0), lambda: step(1))
    assert column(table) == [0, 0, 0, 0]
    with refused("RANKS_DISAGREE", "parameters", says=["with sgd, not adamw", "leave_group"]):
        client.join_group([table], "adamw")
    client.join_group([table], "sgd", rank=2, ranks=3)
    with refused("RANKS_DISAGREE", "ranks", says="3 ranks"):
        groups[0].barrier()


def test_a_waiting_rank_holds_up_neither_calls_nor_a_shutdown():
    with ThreadPoolExecutor() as threads, Server() as server, server.connect() as client:
        table = client.create("table", (4, 4))
        waiting = [threads.submit(group.barrier) for group in join(client, table, 5)[:4]]
        for _ in range(50):
            assert client.compute("embedding", {"input": [0], "weight": table}).output.size == 4
        server.process.terminate()
        assert {each.exception(5).reason for each in waiting} <= {"SHUTTING_DOWN", "UNAVAILABLE"}


def test_a_trainer_whose_server_lost_its_state_gets_state_lost(tmp_path):
    address = f"unix:{tmp_path}/socket"
    with lossd.connect(address) as client:
        with Server(listen=address):
            table = client.create("table", (4, 4))
            group = client.join_group([table], "sgd")
        with Server(listen=address) as server, server.connect() as other:
            other.join_group([other.create("table", (4, 4), init="ones")], "sgd")
            with refused("STATE_LOST", "weight"):
                client.compute("embedding", {"input": [0], "weight": table})
            for action in [lambda: group.backward([adding(table, [0])]), group.barrier, group.step]:
                with refused("STATE_LOST", "ticket"):
                    action()
            with refused("STATE_LOST", "parameters"):
                client.join_group([table], "sgd")


def test_no_call_or_download_sees_half_a_step(client):
    tables = [client.create(None, (64, 512), device=device) for device in (FIRST, SECOND)]
    group = client.join_group(tables, "sgd")
    everything = range(64)

    def train():
        for _ in range(15):
            group.backward([adding(table, everything) for table in tables])
            group.step(lr=1)

    def distinct_values(read):
        seen = set()
        while group.steps < 15:
            seen.add(len(np.unique(read())))
        return seen

    lookups = [lossd.Call("embedding", {"input": everything, "weight": t}) for t in tables]
    _, called, downloaded = together(
        train,
        lambda: distinct_values(lambda: [r.output for r in client.compute_all(lookups)]),
        lambda: distinct_values(tables[0].numpy),
    )
    assert called == downloaded == {1}


def test_a_tables_gradient_takes_memory_for_its_rows_alone(client):
    table = client.create(None, (100_000, 16))
    group = client.join_group([table], "sgd")
    before = memory_used(client)
    for _ in range(20):
        group.backward([adding(table, [5, 99_999, 70])])
    eventually(lambda: memory_used(client) - before < 1000)
    group.step()
    eventually(lambda: memory_used(client) == before)


def test_a_step_without_the_memory_for_its_state_changes_nothing():
    flags = ["--devices=cpu:0,cpu:1", "--memory_limit=1MiB"]
    with Server(*flags) as server, server.connect() as client:
        small = client.create("small", (4, 4), device="cpu:0")
        large = client.create("large", (100_000, 1), device="cpu:1")
        group = client.join_group([small, large], "adamw")
        group.backward([adding(small, [0]), adding(large, [0])])
        with pytest.raises(lossd.Error, match="the optimizer state of 'large'"):
            group.step()
        assert (column(small), small.optimizer_state(), group.steps) == ([0] * 4, (0, {}), 0)
        large.delete()
        group.step(lr=1, eps=0)
        assert column(small) == pytest.approx([-1, 0, 0, 0])


def test_a_parameter_moves_with_its_state_and_gradient_but_is_never_copied(client, table):
    group = client.join_group([table], "sgd")
    for device in (SECOND, FIRST):
        group.backward([adding(table, [0])])
        table.move(device)
        group.backward([adding(table, [0, 1])])
        group.step(lr=1, momentum=0.5)
    assert column(table) == [-5, -2.5, 0, 0]

    big = lossd.on(SECOND, np.zeros(1000, np.int64))
    lookup = lossd.Call("embedding", {"input": big, "weight": table}, on_mismatch="copy")
    assert client.compute_all([lookup])[0].copied == ["input"]
    with refused("DEVICE_MISMATCH", "weight", says="never copied"):
        client.compute("embedding", lookup.arguments, on_mismatch="copy", device=SECOND)
    with refused("DEVICE_MISMATCH", "name", says="in training"):
        table.replicate()
    table.leave_group()
    assert (table.replicate().devices, table.optimizer_state()) == ([FIRST, SECOND], (0, {}))
    with refused("STATE_LOST", "ticket"):
        group.step()


def test_bad_groups_and_calls_are_refused(client, table):
    with refused("INVALID_OPTION", "optimizer", says="did you mean 'adamw'"):
        client.join_group([table], "adamww")
    with refused("INVALID_OPTION", "rank"):
        client.join_group([table], "sgd", rank=2, ranks=2)
    with refused("INVALID_OPTION", "parameters"):
        client.join_group([], "sgd")
    with refused("DTYPE_MISMATCH", "parameters"):
        client.join_group([table, client.put(None, [1, 2])], "sgd")
    with refused("DEVICE_MISMATCH", "parameters", says="replicated"):
        client.join_group([client.create(None, 3).replicate()], "sgd")
    assert table.refresh().group == ""

    group = client.join_group([table], "sgd")
    with refused("MISSING_ARGUMENT", "ticket", "accumulate"):
        client.compute_all([adding(table, [0])])
    with refused("INVALID_OPTION", "weight", "accumulate", says="does not train"):
        group.backward([adding(client.create(None, (4, 4)), [0])])
    with refused("INVALID_OPTION", "weight", "accumulate", says="no resident"):
        group.backward([adding(np.ones((4, 4), np.float32), [0])])
    with refused("TENSOR_NOT_FOUND", "overrides"):
        group.step({"tabel": {"lr": 1}})


def test_a_write_keeps_the_incarnation_and_counts_a_version_only_for_other_values(client, table):
    group = client.join_group([table], "adagrad")
    assert table.write(np.zeros((4, 4), np.float32)).version == 1
    assert table.write(np.ones((4, 4), np.float32)).version == 2
    assert (client.get("table").incarnation, column(table)) == (table.incarnation, [1] * 4)
    with refused("SHAPE_MISMATCH", "tensor", says="float32[4,4]"):
        table.write(np.ones(4, np.float32))
    table.load_optimizer_state(1, {"sum": np.full((4, 4), 3, np.float32)})
    with refused("INVALID_OPTION", "state", says="'sum' for adagrad"):
        table.load_optimizer_state(1, {"exp_avg": np.ones((4, 4), np.float32)})
    with refused("INVALID_OPTION", "state", says="'master'"):
        table.load_optimizer_state(1, {"sum": np.ones((4, 4), np.float32), "master": [1.0]})
    group.backward([adding(table, [0])])
    group.step(lr=1)
    assert column(table) == [0.5, 1, 1, 1]
    table.load_optimizer_state(0, {})
    assert table.optimizer_state() == (0, {})
