"""What a small call costs a simulated GPU, besides its kernels' own time."""

import numpy as np
import pytest
import torch

import lossd
import lossd.torch as lt
from harness import SIMULATOR, GpuCosts, Server, environment, gpu_costs

pytestmark = [
    pytest.mark.once,
    pytest.mark.skipif(not SIMULATOR.exists(), reason="lossd was built without nvcc"),
]

IDS = {"input": np.arange(64) % 50, "offsets": np.arange(0, 64, 4)}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("gpusim") / "log"


@pytest.fixture(scope="module")
def gpus(log):
    env = environment("simulated", GPUSIM_LOG=str(log))
    with Server(env=env) as server, server.connect(default_device="cuda:0") as client:
        yield client


def assert_at_most(costs, most):
    assert all(vars(costs)[name] <= vars(most)[name] for name in vars(most)), costs
    assert costs.waits > 0


def test_bags_wait_once_and_read_their_checks_in_one_copy(gpus, log):
    table = gpus.create(None, (50, 8), init="normal")
    with gpu_costs(log) as costs:
        gpus.compute("embedding_bag", {**IDS, "weight": table}, {"mode": "sum"})
    assert_at_most(costs, GpuCosts(launches=5, waits=1, copies=4, allocations=4, host_bytes=1168))


def test_a_cross_entropy_waits_once_for_its_check_and_all_its_results(gpus, log):
    arguments = {"input": np.eye(8, dtype=np.float32), "target": np.arange(8)}
    with gpu_costs(log) as costs:
        gpus.compute("cross_entropy", arguments, wrt=["input"])
    assert_at_most(costs, GpuCosts(launches=12, waits=1, copies=8, allocations=8, host_bytes=604))


def test_a_tables_backward_pass_and_step(gpus, log):
    table = gpus.create(None, (50, 8), init="normal")
    group = gpus.join_group([table], "rowwise_adagrad")
    backward = lossd.Call(
        "embedding_bag",
        {**IDS, "weight": table},
        {"mode": "sum", "sparse": True},
        grad_output=np.ones((16, 8), np.float32),
        accumulate=["weight"],
        gradients_only=True,
    )
    for _ in range(2):  # The first step makes the state.
        with gpu_costs(log) as costs:
            group.backward([backward])
            group.step(lr=0.1)
    assert_at_most(costs, GpuCosts(launches=12, waits=2, copies=5, allocations=7, host_bytes=1176))


def test_a_copy_between_peers_is_checked_in_two_waits(gpus, log):
    tensor = gpus.create(None, (50, 8), init="normal")
    with gpu_costs(log) as costs:
        tensor.move("cuda:1")
    assert_at_most(costs, GpuCosts(launches=0, waits=2, copies=7, allocations=1, host_bytes=1536))


@pytest.mark.parametrize("clips", [False, True])
def test_a_steps_launches_and_waits_do_not_grow_with_its_tables(gpus, log, clips):
    def costs_with(count):
        tables = {str(number): (100, 8) for number in range(count)}
        collection = lt.nn.EmbeddingBagCollection(tables, sparse=True)
        optimizer = lt.optim.RowwiseAdagrad(collection.parameters())
        ids = dict.fromkeys(tables, torch.arange(24).view(8, 3))
        for _ in range(2):  # The first step makes the state.
            with gpu_costs(log) as costs:
                optimizer.zero_grad()
                collection(ids, joined=True).sum().backward()
                if clips:
                    torch.nn.utils.clip_grad_norm_(collection.parameters(), 1)
                optimizer.step()
        return costs.launches, costs.waits

    lt.set_client(gpus)
    try:
        assert costs_with(3) == costs_with(30) > (0, 0)
    finally:
        lt.set_client(None)
