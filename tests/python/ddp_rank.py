"""One of test_ddp.py's two processes. It trains a model beside its plain PyTorch twin."""

import contextlib
import sys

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


def main(address, meeting, rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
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
    print("the same")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
