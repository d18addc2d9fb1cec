"""lossd.torch with CUDA tensors, on real GPUs alone."""

import contextlib

import pytest
import torch

import lossd
import lossd.torch as lt
from harness import Server, environment

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="this PyTorch has no CUDA")


@pytest.fixture(params=[True, False], ids=["shared", "through the host"])
def local(request, tmp_path_factory):
    flags = ["--memory_limit=2GiB", *["--shared_memory"] * request.param]
    listen = f"unix:{tmp_path_factory.mktemp('s')}/s"
    with (
        Server(*flags, listen=listen, env=environment("real")) as server,
        server.connect() as client,
    ):
        lt.set_client(client)
        yield client, request.param
        lt.set_client(None)


def loss_and_gradient(logits, labels):
    logits = logits.detach().requires_grad_()
    loss = lt.functional.cross_entropy(logits, labels)
    loss.backward()
    assert (loss.device, logits.grad.device) == (logits.device, logits.device)
    return loss.detach().cpu(), logits.grad.cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [3, 2000])
def test_the_bits_are_those_of_the_hosts_tensors(local, dtype, rows):
    logits, labels = torch.randn(1001, rows).to(dtype).T, torch.randint(1001, (rows,))
    expected = loss_and_gradient(logits, labels)
    for _ in range(3):
        assert all(map(torch.equal, loss_and_gradient(logits.cuda(), labels.cuda()), expected))


def test_results_come_through_the_gpus_memory_where_it_is_shared(local):
    client, is_shared = local
    values = torch.randn(1 << 20, device="cuda")
    arguments = {"input": values, "target": values + 1}
    losses = client.compute("l1_loss", arguments, {"reduction": "none"}, results_on=0).output
    assert isinstance(losses._values, lossd._cuda.Block) == is_shared
    assert torch.equal(torch.as_tensor(losses, device="cuda"), (values - (values + 1)).abs())


@pytest.mark.parametrize("has_own_stream", [False, True])
def test_a_call_follows_the_work_on_the_current_stream(local, has_own_stream):
    logits, labels = torch.randn(2000, 1001), torch.randint(1001, (2000,))
    expected = loss_and_gradient(logits, labels)
    ready, late = logits.cuda(), torch.zeros_like(logits, device="cuda")
    labels = labels.cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()) if has_own_stream else contextlib.nullcontext():
        torch.cuda._sleep(500_000_000)
        late.copy_(ready)
        assert all(map(torch.equal, loss_and_gradient(late, labels), expected))


def test_a_head_takes_and_returns_cuda_tensors(local):
    client, _ = local
    weight = client.create(None, (5000, 64), init="normal", std=0.1)
    hidden, labels = torch.randn(1000, 64), torch.randint(5000, (1000,))

    def gradient(device):
        leaf = hidden.to(device, copy=True).requires_grad_()
        losses = lt.functional.linear_cross_entropy(
            leaf, weight, labels.to(device), reduction="none"
        )
        losses.square().sum().backward()
        return leaf.grad.cpu()

    assert torch.equal(gradient("cuda"), gradient("cpu"))
