"""Times a whole training step of a table through a server, beside PyTorch's sparse path."""

import argparse
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch

import lossd
import lossd.torch as lt
from processes import listening, server_command
from report import Report, Row
from timing import check_agreement, speed_up, time_in_turns, timer_of

NAME = "A training step of 4,096 bags of 20"
ROWS, WIDTH, BAGS, LENGTH = 1_000_000, 128, 4096, 20
LEAST_SPEED_UP, MOST_GROWTH = 4, 1.5
OPTIONS: dict[str, Any] = {"lr": 0.01, "initial_accumulator_value": 0.1}


def step_of(
    table: torch.nn.EmbeddingBag, optimizer: torch.optim.Optimizer, device: torch.device
) -> Callable[[], None]:
    """Each step has other rows than the last, so that none is found in a cache."""
    generator = torch.Generator().manual_seed(0)
    batches = torch.randint(table.num_embeddings, (32, BAGS, LENGTH), generator=generator)
    upstream = torch.randn(BAGS, WIDTH, generator=generator).to(device)
    upcoming = itertools.cycle(batches.to(device))

    def step() -> None:
        optimizer.zero_grad()
        table(next(upcoming)).backward(upstream)
        optimizer.step()

    return step


def run(args: argparse.Namespace, report: Report) -> None:
    if not report.wants(NAME):
        return
    device, host = torch.device(args.torch_device or args.device), torch.device("cpu")
    with listening(server_command(args)) as server, lossd.connect(server.address) as client:
        lt.set_client(client)
        ours, large = (lt.nn.EmbeddingBag(rows, WIDTH, mode="sum") for rows in (ROWS, 10 * ROWS))
        theirs = torch.nn.EmbeddingBag(
            ROWS, WIDTH, mode="sum", sparse=True, _weight=ours.weight.pull().to(device)
        )
        steps = [
            *(step_of(t, lt.optim.Adagrad(t.parameters(), **OPTIONS), host) for t in (ours, large)),
            step_of(theirs, torch.optim.Adagrad(theirs.parameters(), **OPTIONS), device),
        ]
        for step in steps:
            step()
        check_agreement({"weight": ours.weight.pull()}, {"weight": theirs.weight.detach()})
        times = time_in_turns([timer_of(step, device) for step in steps], args.turns)

    small, larger, peer = (statistics.median(each) for each in times)
    report.start_table("lossd", "PyTorch")
    report.add(
        Row(f"{NAME}, 1M x 128", [small, peer], speed_up(times[0], times[2]), LEAST_SPEED_UP)
    )
    report.start_table("1M rows", "10M rows")
    growth = speed_up(times[0], times[1])
    report.add(
        Row(
            f"{NAME}, as its table grows", [small, larger], growth, MOST_GROWTH, target_is_most=True
        )
    )
