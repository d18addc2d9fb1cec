"""A table's gradient costs what its calls do, and has the bits of their sum in order."""

import subprocess

import numpy as np
import pytest

import lossd
from harness import FIRST, Server, memory_used
from shards import Draw, backward, in_parallel, state_of

WIDTH = 8


def look_up(table, rows, upstream):
    arguments = {"input": rows, "weight": table}
    return lossd.Call("embedding", arguments, grad_output=upstream, accumulate=["weight"])


@pytest.mark.parametrize("dense_at", [None, 0, 7])
def test_many_calls_of_any_size_are_added_in_order(client, dense_at):
    chance = np.random.default_rng(0)
    table = client.create("table", (500, WIDTH))
    group = client.join_group([table], "sgd")
    expected = np.zeros(table.shape, np.float32)
    for index, size in enumerate([300, *chance.integers(0, 90, 20)]):
        rows = chance.permutation(500)[:size]
        upstream = chance.normal(size=(size, WIDTH)).astype(np.float32)
        group.backward([look_up(table, rows, upstream)])
        expected[rows] += upstream
        if index == dense_at:
            arguments = {"input": np.ones((1, WIDTH), np.float32), "weight": table}
            group.backward([lossd.Call("linear", arguments, accumulate=["weight"])])
            expected += 1
        if index % 6 == 5:
            assert group.barrier()["table"] == pytest.approx(np.linalg.norm(expected))
    group.step(lr=1)
    assert np.array_equal(table.numpy(), -expected)


@pytest.mark.once
def test_a_small_call_does_not_copy_the_gradient_so_far(client):
    table = client.create("table", (1 << 20, 64), device=FIRST)
    group = client.join_group([table], "sgd")
    group.backward([look_up(table, np.arange(1 << 17), None)])
    room = client.describe().devices[FIRST].memory_limit - memory_used(client)
    client.create("filler", room - (1 << 20), dtype="uint8", device=FIRST)
    for row in range(20):
        group.backward([look_up(table, [row], None)])
    client.delete("filler")
    assert group.barrier()["table"] ** 2 == pytest.approx(((1 << 17) + 3 * 20) * 64)


@pytest.mark.parametrize("distinct", [1, 1000])
def test_its_memory_follows_the_distinct_rows_and_not_the_ids(client, distinct):
    table = client.create("table", (4200, 4096), dtype="bfloat16")
    group = client.join_group([table], "sgd")
    before = memory_used(client)
    arguments = {"input": np.arange(4200).reshape(1, -1) % distinct, "weight": table}
    call = lossd.Call(
        "embedding_bag", arguments, {"mode": "sum"}, accumulate=["weight"], gradients_only=True
    )
    group.backward([call])
    assert memory_used(client) - before < 1.2 * distinct * 4096 * 4 + 40_000
    counts = np.bincount(arguments["input"][0])
    assert group.barrier()["table"] == pytest.approx(64 * np.linalg.norm(counts))


def train_eight_ranks(server):
    """Their gradients come in a seeded order, and one rank's twice."""
    draw = Draw(0)
    with server.connect() as client:
        head = client.create("head", (7 * 4096, 64), init="normal", std=0.1, device="cpu:0")
        groups = [client.join_group([head], "sgd", rank=r, ranks=8) for r in range(8)]

        def step(rank):
            norm = groups[rank].barrier()["head"]
            groups[rank].step(lr=0.1, momentum=0.9)
            return norm

        norms = []
        for turn in range(3):
            for rank in [*draw.random.permutation(8), 3]:
                rows = {"input": draw.floats(4, 64), "target": draw.ids(7 * 4096, 4)}
                loss = backward(
                    "linear_cross_entropy", rows | {"linear_weight": head}, ["linear_weight"]
                )
                lookup = backward(
                    "embedding", {"input": rows["target"], "weight": head}, ["weight"]
                )
                groups[rank].backward([loss, lookup] if turn == 1 else [loss])
            norms += in_parallel(step, 8)
        return norms, state_of(head)


@pytest.mark.once
def test_ranks_whose_gradients_do_not_all_fit_train_with_the_same_bits():
    with Server() as roomy, Server("--memory_limit=40MiB", stderr=subprocess.PIPE) as small:
        assert train_eight_ranks(small) == train_eight_ranks(roomy)
    assert "no room for every rank's gradient of 'head'" in small.log
