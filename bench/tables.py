"""Whole training steps of tables through a server, beside FBGEMM and PyTorch's sparse path."""

import argparse
import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack

import torch

import fbgemm_forms
import lossd.torch as lt
from peers import Peers
from processes import connected
from race import Form, race
from report import Race, Report, Row
from timing import HOST, Timer, speed_up, time_in_turns, timer_of
from workloads import Step, Tables, Tensors

ONE = Tables(count=1, rows=1_000_000, width=128, bags=4096, length=20)
MANY = Tables(count=26, rows=200_000, width=64, bags=2048, length=4)
SKEWED = dataclasses.replace(MANY, is_skewed=True)
ELEMENTWISE = dataclasses.replace(ONE, optimizer="adagrad")

ONE_CLIPPED = dataclasses.replace(ONE, clips=True)
MANY_CLIPPED = dataclasses.replace(MANY, clips=True)

# Each has its work, whether it shares memory, and its target.
STEPS = {
    "A table's step by shared memory: 1M x 128, 4,096 bags of 20": (ONE, True, 1),
    "26 tables' step by shared memory: 200,000 x 64, 2,048 bags of 4": (MANY, True, 1),
    "26 tables' step by shared memory, with Zipf ids": (SKEWED, True, 1),
    "A table's step by shared memory, with clipping": (ONE_CLIPPED, True, 0.6),
    "26 tables' step by shared memory, with clipping": (MANY_CLIPPED, True, 0.6),
    "A table's step by TCP": (ONE, False, 0.6),
    "26 tables' step by TCP": (MANY, False, 0.6),
    "A table's step by TCP, with plain Adagrad": (ELEMENTWISE, False, 0.6),
}
GROWTH, MOST_GROWTH = "A table's step by TCP, as the table grows", 1.5
MODULES, MOST_FOR_MODULES = "The client's time for a step, as separate modules are added", 12


def step_of(
    work: Tables,
    look_up: Callable[[torch.Tensor], torch.Tensor],
    optimizer: torch.optim.Optimizer,
    device: torch.device,
    results: Tensors,
) -> Step:
    """`look_up` takes every table's ids, end to end, and gives their bags side by side."""
    upcoming = itertools.cycle(work.batches().flatten(1).to(device))
    upstream = work.upstream().to(device)

    def step() -> Tensors:
        optimizer.zero_grad()
        look_up(next(upcoming)).backward(upstream)  # type: ignore[no-untyped-call]
        if work.clips:  # By a bound that is never reached, so that FBGEMM's results still agree.
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1e9)
        optimizer.step()
        return results

    return step


def remote_step(
    work: Tables, tables: lt.nn.EmbeddingBagCollection, device: torch.device = HOST
) -> Step:
    kind = lt.optim.Adagrad if work.optimizer == "adagrad" else lt.optim.RowwiseAdagrad
    optimizer = kind(
        tables.parameters(), work.lr, initial_accumulator_value=work.first_sum, eps=work.eps
    )
    lengths = torch.full((work.count * work.bags,), work.length, device=device)
    look_up = functools.partial(tables, keys=list(tables.features), lengths=lengths, joined=True)
    return step_of(work, look_up, optimizer, device, {})


def sparse_step(work: Tables, device: torch.device) -> Step:
    tables = [
        torch.nn.EmbeddingBag.from_pretrained(weight.to(device), False, mode="sum", sparse=True)
        for weight in work.weights()
    ]
    weights = [table.weight for table in tables]
    optimizer = torch.optim.Adagrad(
        weights, work.lr, initial_accumulator_value=work.first_sum, eps=work.eps
    )

    def look_up(ids: torch.Tensor) -> torch.Tensor:
        each = ids.view(work.count, work.bags, work.length)
        bags: list[torch.Tensor] = [table(own) for table, own in zip(tables, each, strict=True)]
        return torch.cat(bags, 1) if work.count > 1 else bags[0]

    return step_of(work, look_up, optimizer, device, {"weight": weights[-1]})


def forms_for(work: Tables, peers: Peers, device: torch.device) -> list[Form]:
    forms = []
    if peers.fbgemm is not None:
        forms.append(
            Form("FBGEMM", peers.fbgemm, functools.partial(fbgemm_forms.tables_step, work))
        )
    if work == ELEMENTWISE:  # PyTorch has no row-wise Adagrad.
        make = functools.partial(sparse_step, work, device)
        forms.append(Form("sparse", peers.tuned, make, device))
        forms.append(Form("default", peers.default, make, device, is_default=True))
    return forms


def race_steps(
    work: Tables,
    forms: list[Form],
    args: argparse.Namespace,
    *,
    sharing: bool,
    device: torch.device = HOST,
) -> Race:
    with ExitStack() as stack:
        lt.set_client(connected(args, stack, sharing=sharing)[0])
        weights = {str(number): weight for number, weight in enumerate(work.weights())}
        tables = lt.nn.EmbeddingBagCollection.from_pretrained(weights, False, sparse=True)
        step = remote_step(work, tables, device)
        step()
        results = {"weight": tables[str(work.count - 1)].weight.pull()}
        return race(timer_of(step, device), results, forms, args.turns)


def time_growth(args: argparse.Namespace) -> Row:
    with ExitStack() as stack:
        lt.set_client(connected(args, stack, sharing=False)[0])
        timers = []
        for rows in (ONE.rows, 10 * ONE.rows):
            tables = lt.nn.EmbeddingBagCollection({"table": (rows, ONE.width)}, sparse=True)
            work = dataclasses.replace(ELEMENTWISE, rows=rows)
            timers.append(timer_of(remote_step(work, tables), HOST))
        times = time_in_turns(timers, args.turns)
    medians = [statistics.median(each) for each in times]
    return Row(GROWTH, medians, speed_up(*times), MOST_GROWTH, target_is_most=True)


def modules_timer(count: int) -> Timer:
    """The client's own processor time, in all its threads, without its waits for the server."""
    tables = torch.nn.ModuleList(lt.nn.Embedding(10, 4) for _ in range(count))
    optimizer, ids = lt.optim.AdamW(tables.parameters()), torch.tensor([1, 2])

    def step() -> float:
        start = time.process_time()
        optimizer.zero_grad()
        torch.stack([table(ids) for table in tables]).sum().backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(tables.parameters(), 1)
        optimizer.step()
        return time.process_time() - start

    return lambda calls: [step() for _ in range(calls)]


def time_modules(args: argparse.Namespace) -> Row:
    with ExitStack() as stack:
        lt.set_client(connected(args, stack, sharing=False)[0])
        times = time_in_turns([modules_timer(100), modules_timer(1000)], args.turns)
    medians = [statistics.median(each) for each in times]
    return Row(MODULES, medians, speed_up(*times), MOST_FOR_MODULES, target_is_most=True)


def run(args: argparse.Namespace, peers: Peers, report: Report) -> None:
    report.start_races()
    for name, (work, sharing, target) in STEPS.items():
        forms = forms_for(work, peers, args.torch_device)
        if forms and report.wants(name):
            report.add_race(name, race_steps(work, forms, args, sharing=sharing), target)
    report.start_table("1M rows", "10M rows")
    if report.wants(GROWTH):
        report.add(time_growth(args))
    report.start_table("100 modules", "1,000 modules")
    if report.wants(MODULES):
        report.add(time_modules(args))
