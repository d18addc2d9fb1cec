"""A run ends with the same bits on any device, and whatever befalls its replies or its server."""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

import lossd
import lossd.torch as lt
from harness import GPUS, SIMULATOR, Server, environment, eventually

pytestmark = pytest.mark.once


def build():
    """All of it is on the server, so that PyTorch's own arithmetic plays no part."""
    bags = lt.nn.EmbeddingBagCollection(
        {"a": (50, 8), "b": (9, 8)}, name="bags", seed=0, dtype=torch.bfloat16
    )
    words = lt.nn.Embedding(13, 8, name="words", seed=2)
    layer = lt.nn.Linear(24, 8, name="layer", seed=3, device=words.device)
    head = lt.nn.LinearCrossEntropyLoss.from_pretrained(words.weight, reduction="none")
    return torch.nn.ModuleDict({"bags": bags, "words": words, "layer": layer, "head": head})


def train(steps, optimizer_name="AdamW", after_step=lambda step: None):
    """Goes on from wherever the server is, and returns the bits of the weights and their state."""
    model = build()
    options = {"momentum": 0.9} if optimizer_name == "SGD" else {}
    optimizer = getattr(lt.optim, optimizer_name)(model.parameters(), weight_decay=0.1, **options)
    for step in range(optimizer.steps, steps):
        generator = torch.Generator().manual_seed(step)
        optimizer.zero_grad()
        model["words"](torch.tensor([step % 13])).sum().backward()  # To be thrown away.
        optimizer.zero_grad()
        for _ in range(2):
            indices = torch.randint(9, (4, 6, 3), generator=generator)
            pooled = model["bags"]({"a": 5 * indices[0], "b": indices[1]})
            features = torch.cat([*pooled.values(), model["words"](indices[2, :, 0])], dim=1)
            model["head"](model["layer"](features), indices[3, :, 0]).backward(torch.arange(6.0))
        largest = max(parameter.grad.norm().item() for parameter in model.parameters())
        for parameter in model.parameters():
            parameter.grad.mul_(1 / largest)
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
        optimizer.step()
        after_step(step + 1)
    state = [t for each in optimizer.state_dict()["state"].values() for t in each.values()]
    return [t.float().numpy().tobytes() for t in [*model.state_dict().values(), *state]]


@contextlib.contextmanager
def using(address):
    with lossd.connect(address, timeout=120) as client:
        lt.set_client(client)
        yield client
    lt.set_client(None)


def undisturbed(*words, flags=("--cpu_isa=scalar", "--cpu_threads=1"), gpus=""):
    with Server(*flags, env=environment(gpus)) as server, using(server.address) as client:
        bits = train(*words)
        assert {resident.device.startswith("cuda") for resident in client.list()} == {bool(gpus)}
        return bits


@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "RowwiseAdagrad", "AdamW"])
@pytest.mark.parametrize("gpus", ["", GPUS or "simulated"])
def test_every_device_trains_to_the_references_bits(optimizer, gpus):
    if gpus == "simulated" and not SIMULATOR.exists():
        pytest.skip("there is no simulator without nvcc")
    flags = [] if gpus else ["--devices=cpu:0,cpu:1", "--cpu_threads=3"]
    assert undisturbed(4, optimizer, flags=flags, gpus=gpus) == undisturbed(4, optimizer)


class LossyProxy(grpc.GenericRpcHandler):
    """Passes requests on, and then drops every other reply of those that train."""

    def __init__(self, channel):
        self.channel = channel
        self.dropped = set()
        self.drops_next = True

    def service(self, details):
        method = details.method.rpartition("/")[2]

        def forward(requests, context):
            try:
                replies = list(self.channel.stream_stream(details.method)(requests))
            except grpc.RpcError as failure:
                context.set_trailing_metadata(failure.trailing_metadata())
                context.abort(failure.code(), failure.details())
            if method in ("JoinGroup", "Compute", "ZeroGrad", "Barrier", "Step"):
                self.drops_next = not self.drops_next
                if not self.drops_next:
                    self.dropped.add(method)
                    context.abort(grpc.StatusCode.UNAVAILABLE, "the reply was lost")
            yield from replies

        return grpc.stream_stream_rpc_method_handler(forward)


def test_dropped_replies_are_retried_and_change_nothing():
    with Server() as server, grpc.insecure_channel(server.address) as channel:
        lossy = LossyProxy(channel)
        proxy = grpc.server(ThreadPoolExecutor(4), handlers=[lossy])
        port = proxy.add_insecure_port("127.0.0.1:0")
        proxy.start()
        try:
            with using(f"127.0.0.1:{port}"):
                bits = train(4)
        finally:
            proxy.stop(None).wait()
    assert lossy.dropped == {"JoinGroup", "Compute", "ZeroGrad", "Barrier", "Step"}
    assert bits == undisturbed(4)


def test_fifty_kills_saves_included_each_with_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr("lossd._retries._PAUSES", ())
    chance = random.Random(0)
    reached, resumed_from, cut_saves = [0], set(), 0

    def has_unfinished():
        return any(tmp_path.glob(".lossd-unfinished-*"))

    def kill_soon(process, delay, in_a_save, after_steps):
        eventually(lambda: len(reached) >= after_steps)
        time.sleep(delay)
        if in_a_save:
            eventually(has_unfinished, pause=0)
        process.kill()

    for kill in range(50):
        flags = [f"--data_dir={tmp_path}", "--checkpoint_interval=15ms"]
        flags.append(chance.choice(["--devices=cpu:0", "--devices=cpu:0,cpu:1,cpu:2"]))
        with Server(*flags, status=-9) as server, using(server.address) as client:
            resumed_from.add(max([resident.version - 1 for resident in client.list()], default=0))
            # Some runs get past a save, however slow the server is.
            after_steps = len(reached) + (4 if kill % 5 == 0 else 0)
            words = (server.process, chance.uniform(0, 0.15), kill % 3 == 0, after_steps)
            killer = threading.Thread(target=kill_soon, args=words)
            killer.start()

            def after_step(step, client=client):
                reached.append(step)
                if step % 3 == 0:
                    client.checkpoints.save("named")

            with pytest.raises(lossd.Error) as caught:
                train(10_000, after_step=after_step)
            killer.join()
        assert caught.value.reason == "UNAVAILABLE"
        cut_saves += has_unfinished()

    assert cut_saves > 0
    assert len(resumed_from) > 5
    steps = max(reached) + 3
    with Server(f"--data_dir={tmp_path}") as server, using(server.address):
        bits = train(steps)
    assert bits == undisturbed(steps)
