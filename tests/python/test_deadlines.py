"""Every op whose work can far outgrow its memory stops soon after its deadline."""

import numpy as np
import pytest

from harness import Server, eventually, refused

pytestmark = pytest.mark.once

ROWS = 40_000


@pytest.fixture(scope="module")
def slow():
    """With the reference kernels, each call below would take many minutes."""
    with Server("--devices=cpu:0,cpu:1", "--cpu_isa=scalar", "--memory_limit=3GiB") as server:
        yield server


def long_calls(client, sharded):
    weight = client.create(None, (ROWS, 1024), dtype="float16", sharded=sharded)
    rows = client.create(None, (8000, 1024), dtype="float16", device=weight.device)
    labels = np.arange(8000)
    wide = client.create(None, (8192, 16_384), dtype="float16", sharded=sharded)
    ids = np.arange(10_000_000, dtype=np.int16) % 8192
    head = {"input": rows, "linear_weight": weight}
    return {
        "linear": {"input": rows, "weight": weight},
        "linear_cross_entropy": head | {"target": labels},
        "linear_kl_div": head | {"teacher_input": rows, "teacher_weight": weight},
        "embedding_bag": {"input": ids.reshape(1000, -1), "weight": wide},
        "batch_hard_triplet_loss": {"input": wide, "target": np.arange(8192) % 2},
    }


SHARDABLE = ["linear", "linear_cross_entropy", "linear_kl_div", "embedding_bag"]


@pytest.mark.parametrize(
    ("op", "sharded"),
    [("batch_hard_triplet_loss", False), *((op, s) for op in SHARDABLE for s in (False, True))],
)
def test_a_long_op_stops_soon_after_its_deadline(slow, op, sharded):
    with slow.connect() as client, slow.connect(timeout=1.5) as hasty:
        arguments = long_calls(client, sharded)[op]
        with refused("DEADLINE_EXCEEDED"):
            hasty.compute(op, arguments)

        def is_idle():
            devices = client.describe().devices.values()
            return all(d.active_calls == 0 and d.memory_used == d.memory_resident for d in devices)

        eventually(is_idle, seconds=20)
