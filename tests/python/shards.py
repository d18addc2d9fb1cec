"""What the tests of shards share: a server with many layouts, and seeded work for it."""

import concurrent.futures
import contextlib

import ml_dtypes
import numpy as np

import lossd
from harness import SIMULATOR, Server, environment

BLOCK = 4096
CPUS = [f"cpu:{n}" for n in range(7)]
CPU_POOLS = {f"cpus{count}": CPUS[:count] for count in (1, 2, 3, 4, 7)}
GPU_POOLS = {"gpus": [f"cuda:{n}" for n in range(4)], "mix": ["cpu:5", "cuda:3", "cpu:6", "cuda:0"]}
POOLS = CPU_POOLS | (GPU_POOLS if SIMULATOR.exists() else {})


@contextlib.contextmanager
def many_layouts():
    devices = ",".join(dict.fromkeys(name for pool in POOLS.values() for name in pool))
    pools = ";".join(f"{name}={','.join(pool)}" for name, pool in POOLS.items())
    env = environment("simulated" if SIMULATOR.exists() else "")
    flags = f"--devices={devices}", f"--pools={pools}", "--cpu_threads=2", "--memory_limit=1GiB"
    with Server(*flags, env=env) as server:
        yield server


class Draw:
    """One seed's random choices."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def rows(self):
        """Of a weight: from less than a block, which leaves empty shards, to an uneven 11."""
        blocks = self.pick(0, 1, 2, 3, 4, 6, 7, 10)
        return blocks * BLOCK + self.pick(1, 77, 1500, BLOCK)

    def floats(self, *shape, dtype=np.float32):
        return self.random.standard_normal(shape).astype(dtype)

    def dtype(self):
        return self.pick(np.float32, np.float32, ml_dtypes.bfloat16, np.float16)

    def ids(self, rows, *shape):
        """Even, skewed, all in one shard, or on both sides of the cuts."""
        ids = self.pick(
            self.random.integers(0, rows, shape),
            self.random.zipf(1.2, shape) - 1,
            rows - 1 - self.random.integers(0, 5, shape),
            self.random.integers(0, 11, shape) * BLOCK - self.random.integers(0, 2, shape),
        )
        return ids % rows

    def masking_bias(self, classes):
        """Some whole blocks are -inf, but never the last class."""
        bias = self.floats(classes)
        for first in range(0, classes - 1, BLOCK):
            if self.pick(False, False, True):
                bias[first : min(first + BLOCK, classes - 1)] = -np.inf
        return bias


def in_parallel(work, count):
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def backward(op, arguments, trained, options=None, **keywords):
    return lossd.Call(op, arguments, options, accumulate=trained, gradients_only=True, **keywords)


def state_of(resident):
    steps, tensors = resident.optimizer_state()
    return resident.numpy().tobytes(), steps, {name: t.tobytes() for name, t in tensors.items()}
