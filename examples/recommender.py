"""Two trainer processes, under DDP, teach a DLRM of 26 tables to predict made-up clicks.

Both train the same tables on the server, while DDP keeps their local layers alike. The largest
table is sharded over the server's devices.
"""

import argparse
import math
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import lossd
import lossd.torch as lt

TRAINERS = 2
BATCH, WIDTH = 128, 16
DENSE = 13
ROWS = {"users": 10_000, "items": 200, "tags": 40} | {f"context{n}": 20 for n in range(23)}


class Recommender(torch.nn.Module):
    """Its top layers see the dense features' vector, and each pair of vectors' dot product."""

    def __init__(self) -> None:
        super().__init__()
        self.bags = lt.nn.EmbeddingBagCollection(
            {table: (rows, WIDTH) for table, rows in ROWS.items()}, std=0.1, sparse=True
        )
        self.bags["users"].shard()
        self.bottom = torch.nn.Sequential(torch.nn.Linear(DENSE, WIDTH), torch.nn.Tanh())
        pairs = math.comb(len(ROWS) + 1, 2)
        self.top = torch.nn.Sequential(
            torch.nn.Linear(WIDTH + pairs, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
        )

    def forward(self, dense: Tensor, values: Tensor, lengths: Tensor) -> Tensor:
        own = self.bottom(dense)
        bags = self.bags(values, keys=list(ROWS), lengths=lengths, joined=True)
        vectors = torch.cat([own, bags], dim=1).view(len(own), -1, WIDTH)
        left, right = torch.triu_indices(len(ROWS) + 1, len(ROWS) + 1, offset=1)
        dots = (vectors @ vectors.mT)[:, left, right]
        logits: Tensor = self.top(torch.cat([own, dots], dim=1))
        return logits.squeeze(1)


def batch(step: int, rank: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Dense features, values, lengths and clicks. Even items and tags make a click more likely."""
    generator = torch.Generator().manual_seed(step * TRAINERS + rank)
    dense = torch.rand(BATCH, DENSE, generator=generator)
    values, lengths, votes = {}, {}, dense[:, 0] - 0.5
    for table, rows in ROWS.items():
        lengths[table] = torch.randint(4, (BATCH,), generator=generator)
        values[table] = torch.randint(rows, (int(lengths[table].sum()),), generator=generator)
    for table in ("items", "tags"):
        votes.index_add_(0, torch.repeat_interleave(lengths[table]), 1.0 - 2 * (values[table] % 2))
    return dense, torch.cat([*values.values()]), torch.cat([*lengths.values()]), (votes > 0).float()


def make_optimizer(name: str, model: torch.nn.Module) -> torch.optim.Optimizer:
    if name == "sgd":
        return lt.optim.SGD(model.parameters(), lr=0.5)
    return lt.optim.Adagrad(model.parameters(), lr=0.5, initial_accumulator_value=0.1)


def train(rank: int, args: argparse.Namespace, meeting_file: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", meeting_file.as_uri(), rank=rank, world_size=TRAINERS)
    with lossd.connect(args.address) as client:
        lt.set_client(client)
        torch.manual_seed(rank)  # Every rank starts from rank 0's weights anyway.
        model = DistributedDataParallel(Recommender())
        optimizer = make_optimizer(args.optimizer, model)
        for step in range(args.steps):
            *features, clicks = batch(step, rank)
            optimizer.zero_grad()
            loss = lt.functional.binary_cross_entropy_with_logits(model(*features), clicks)
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            if rank == 0 and (step < 5 or step % 25 == 24):
                print(f"step {step:3}  loss {loss.item():.8f}", flush=True)
        if rank == 0 and args.save:
            torch.save(model.module.state_dict(), args.save)
        dist.barrier()  # The tables end with rank 0's client.
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--optimizer", choices=["adagrad", "sgd"], default="adagrad")
    parser.add_argument("--save", help="a file for the trained state_dict")
    args = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (args, Path(folder, "meeting")), TRAINERS)  # type: ignore[attr-defined, no-untyped-call]


if __name__ == "__main__":
    main()
