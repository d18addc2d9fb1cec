"""Whole training steps of tables through a server, beside FBGEMM and PyTorch's sparse path."""

import argparse
import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack

import torch

import fbgemm_forms
import lossd.torch as lt
from peers import Peers
from processes import connected
from race import Form, race
from report import Report, Row
from timing import HOST, Timer, speed_up, time_in_turns, timer_of
from workloads import Step, Tables, Tensors

ONE = Tables(count=1, rows=1_000_000, width=128, bags=4096, length=20)
MANY = Tables(count=26, rows=200_000, width=64, bags=2048, length=4)
SKEWED = dataclasses.replace(MANY, is_skewed=True)
ELEMENTWISE = dataclasses.replace(ONE, optimizer="adagrad")

# Each has its work, whether it shares memory, and its target.
STEPS = {
    "A table's step by shared memory: 1M x 128, 4,096 bags of 20": (ONE, True, 1),
    "26 tables' step by shared memory: 200,000 x 64, 2,048 bags of 4": (MANY, True, 1),
    "26 tables' step by shared memory, with Zipf ids": (SKEWED, True, 1),
    "A table's step by TCP": (ONE, False, 0.6),
    "A table's step by TCP, with plain Adagrad": (ELEMENTWISE, False, 0.6),
}
GROWTH, MOST_GROWTH = "A table's step by TCP, as the table grows", 1.5
MODULES, MOST_FOR_MODULES = "The client's time for a step, as separate modules are added", 12


def step_of(
    work: Tables,
    look_up: Callable[[torch.Tensor], Iterable[torch.Tensor]],
    optimizer: torch.optim.Optimizer,
    device: torch.device,
    results: Tensors,
) -> Step:
    upcoming = itertools.cycle(work.batches().to(device))
    upstream = list(work.upstream().to(device))

    def step() -> Tensors:
        optimizer.zero_grad()
        torch.autograd.backward(list(look_up(next(upcoming))), upstream)
        optimizer.step()
        return results

    return step


def remote_step(work: Tables, tables: lt.nn.EmbeddingBagCollection) -> Step:
    kind = lt.optim.Adagrad if work.optimizer == "adagrad" else lt.optim.RowwiseAdagrad
    optimizer = kind(
        tables.parameters(), work.lr, initial_accumulator_value=work.first_sum, eps=work.eps
    )

    def look_up(batch: torch.Tensor) -> Iterable[torch.Tensor]:
        bags: Tensors = tables(dict(zip(tables.features, batch, strict=True)))
        return bags.values()

    return step_of(work, look_up, optimizer, HOST, {})


def sparse_step(work: Tables, device: torch.device) -> Step:
    (weight,) = work.weights()
    table = torch.nn.EmbeddingBag.from_pretrained(weight.to(device), False, mode="sum", sparse=True)
    optimizer = torch.optim.Adagrad(
        table.parameters(), work.lr, initial_accumulator_value=work.first_sum, eps=work.eps
    )
    return step_of(work, lambda ids: [table(ids[0])], optimizer, device, {"weight": table.weight})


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
        if not forms or not report.wants(name):
            continue
        with ExitStack() as stack:
            lt.set_client(connected(args, stack, sharing=sharing)[0])
            weights = {str(number): weight for number, weight in enumerate(work.weights())}
            tables = lt.nn.EmbeddingBagCollection.from_pretrained(weights, False, sparse=True)
            step = remote_step(work, tables)
            step()
            results = {"weight": tables[str(work.count - 1)].weight.pull()}
            report.add_race(name, race(timer_of(step, HOST), results, forms, args.turns), target)
    report.start_table("1M rows", "10M rows")
    if report.wants(GROWTH):
        report.add(time_growth(args))
    report.start_table("100 modules", "1,000 modules")
    if report.wants(MODULES):
        report.add(time_modules(args))
