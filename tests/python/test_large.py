"""Sizes at which the server changes course: past the caches, and past every 32-bit limit."""

import re
from pathlib import Path

import numpy as np
import pytest

from harness import Server


@pytest.mark.slow
def test_a_3_gib_table_goes_up_is_looked_up_and_comes_back():
    size, width = 3 << 30, 256
    # Every element has bits of its own, and none is a NaN.
    bits = np.arange(size // 4, dtype=np.uint32).reshape(-1, width)
    table = bits.view(np.float32)
    rows = [0, 2**31 // (4 * width) - 1, 2**31 // (4 * width) + 1, len(table) - 1]

    with Server("--memory_limit=4GiB") as server, server.connect(timeout=600) as client:
        resident = client.put("table", table)
        found = client.compute("embedding", {"input": rows, "weight": resident}).output
        assert found.tobytes() == table[rows].tobytes()
        bag = client.compute(
            "embedding_bag", {"input": [rows[2:]], "weight": resident}, {"mode": "sum"}
        )
        assert bag.output.tobytes() == (table[rows[2]] + table[rows[3]]).tobytes()
        assert np.array_equal(resident.numpy().view(np.uint32), bits)

        status = Path(f"/proc/{server.process.pid}/status").read_text()
        peak = int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) << 10
        print(f"the server's peak memory is {peak / size:.3f} times the table")
        assert peak < 1.25 * size


@pytest.mark.parametrize("op", ["kl_div", "binary_cross_entropy_with_logits", "mse_loss"])
def test_a_gradient_too_large_for_the_caches_has_the_bits_of_its_parts(client, op):
    random = np.random.default_rng(0)
    count = (4 << 20) + 1500
    pairs = np.stack([random.standard_normal(count, np.float32), random.random(count, np.float32)])
    pairs[0, ::100_001] = -np.nan

    def gradient(part):
        arguments = {"input": part[0], "target": part[1]}
        return client.compute(op, arguments, {"reduction": "sum"}, wrt=["input"]).grads["input"]

    parts = [gradient(part).tobytes() for part in np.array_split(pairs, 2, axis=1)]
    assert gradient(pairs).tobytes() == b"".join(parts)
