"""One of test_ddp.py's two processes. It trains a model beside its plain PyTorch twin."""

import contextlib
import copy
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import lossd
import lossd.torch as lt
from twins import assert_near, twin


class Model(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.table = lt.nn.Embedding(11, 4, sparse=True, name=name and f"{name}.table")
        self.local = torch.nn.Linear(4, 4)
        self.frozen = lt.nn.Linear(4, 4).requires_grad_(False)
        self.head = lt.nn.LinearCrossEntropyLoss.from_pretrained(self.table.weight)

    def forward(self, tokens):
        return self.frozen(self.local(self.table(tokens)))


def train(model, optim, rank, **ddp_options):
    wrapped = DistributedDataParallel(model, **ddp_options)
    optimizer = optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.3, momentum=0.5)
    generator = torch.Generator().manual_seed(rank)
    norms = []
    for _ in range(3):
        optimizer.zero_grad()
        # Ranks differ in their passes, so a barrier under no_sync() would pair the wrong ones.
        for is_last in [False] * (1 + 2 * rank) + [True]:
            tokens, labels = torch.randint(11, (2, 5), generator=generator)
            with contextlib.nullcontext() if is_last else wrapped.no_sync():
                model.head(wrapped(tokens), labels).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(wrapped.parameters(), 0.5))
        optimizer.step()
    return norms


class Branching(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.table = lt.nn.Embedding(11, 4, name=name)
        self.average = lt.nn.Embedding(11, 4)
        self.local = torch.nn.Linear(4, 1)

    def forward(self, tokens, uses_table=True):
        return self.local(self.table(tokens) if uses_table else torch.ones(4)).square().sum()


def one_rank_without_the_table(model, optim, rank):
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    optimizers = [optim.Adam(model.table.parameters()), torch.optim.SGD(model.local.parameters())]
    for step in range(4):
        model.zero_grad()
        loss = wrapped(torch.tensor([step, 5]), uses_table=step % 2 == rank)
        loss.backward()
        dist.all_reduce(loss.detach())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for optimizer in optimizers:
            optimizer.step()


def uneven_batches(model, optim, rank):
    wrapped = DistributedDataParallel(model)
    optimizer = optim.SGD(model.parameters(), lr=0.05)
    for longer, divides in [(0, True), (1, False)]:
        with wrapped.join(divide_by_initial_world_size=divides):
            for step in range(1 + 2 * (rank == longer)):
                optimizer.zero_grad()
                wrapped(torch.tensor([step, 6 + rank])).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
                optimizer.step()
    assert getattr(optimizer, "steps", 6) == 6


def writes_on_every_rank(model, optim, rank):
    model.table.weight.data.mul_(0.5)
    wrapped = DistributedDataParallel(model)
    for name in ("AdamW", "SGD"):
        optimizer = getattr(optim, name)(model.parameters(), lr=0.05)
        for step in range(3):
            optimizer.zero_grad()
            wrapped(torch.tensor([step, 6 + rank])).backward()
            optimizer.step()
            model.average.weight.data.lerp_(model.table.weight.data, 0.3)
            model.table.weight.data[6].mul_(0.5)
            if step == 0:
                saved = copy.deepcopy(optimizer.state_dict())
            if step == 1:
                optimizer.load_state_dict(saved)


def a_late_load(model, optim, rank):
    time.sleep(0.3 * rank)
    model.table.load_state_dict({"weight": torch.ones(11, 4)})
    model.table.weight.data[0].zero_()
    DistributedDataParallel(model)


def compare_habits(rank):
    for habit in (one_rank_without_the_table, uneven_batches, writes_on_every_rank, a_late_load):
        for name in (None, habit.__name__):
            torch.manual_seed(0)
            ours, theirs = twin(lambda name=name: Branching(name))
            dist.barrier()
            for model, optim in [(theirs, torch.optim), (ours, lt.optim)]:
                model.average.requires_grad_(False)
                habit(model, optim, rank)
            assert_near(ours.state_dict(), theirs.state_dict())
            dist.barrier()


def main(address, meeting, rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting}", timedelta(seconds=120), 2, rank)
    with lossd.connect(address) as client:
        lt.set_client(client)
        for name, options in [
            (None, {}),
            ("named", {"gradient_as_bucket_view": True}),
            (None, {"find_unused_parameters": True}),
        ]:
            torch.manual_seed(rank)
            ours, theirs = twin(lambda name=name: Model(name))
            theirs.frozen.requires_grad_(False)
            expected = train(theirs, torch.optim, rank, **options)
            assert_near(train(ours, lt.optim, rank, **options), expected)
            assert_near(ours.state_dict(), theirs.state_dict())
            dist.barrier()
        compare_habits(rank)
    print("the same")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
