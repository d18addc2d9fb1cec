"""The speeds that lossd aims at on a GPU, beside PyTorch on the same one."""

import argparse
import dataclasses
import functools
import statistics
from contextlib import ExitStack

import torch

import lossd.torch as lt
import tables
from engine import timed_engine
from peers import Peers
from processes import connected
from pytorch_forms import forms_of, op_step
from race import Form, race
from report import Race, Report, Row
from timing import check_agreement, speed_up, time_in_turns, timer_of
from workloads import Tensors, Workload, bags, head

TITLE = "GPU target"
HEAD = 8192, 4096, 131_072
MEMORY = 40 << 30  # With less, a head's default workspace cannot keep its logits.
BOTH = "input", "linear_weight"


def workloads(shrink: int) -> list[Workload]:
    size = rows, width, classes = [max(1, each // shrink) for each in HEAD]
    name = "head with both gradients, {:,} x {:,} x {:,}".format(*size)
    op, make = "linear_cross_entropy", head(rows, width, classes)

    def in_bfloat16() -> Tensors:
        return {n: t.bfloat16() if t.is_floating_point() else t for n, t in make().items()}

    medium: dict[str, object] = {"precision": "medium"}
    return [
        Workload(f"a bfloat16 {name}, medium", op, in_bfloat16, medium, BOTH, 0.7, MEMORY, True),
        Workload(f"a float32 {name}, highest", op, make, {}, BOTH, 0.8, MEMORY),
        Workload(
            "4,096 bags of 20, 1M x 128", "embedding_bag", bags(4096), {"mode": "sum"}, (), 0.9
        ),
    ]


def against_pytorch(
    workload: Workload, args: argparse.Namespace, peers: Peers, report: Report
) -> None:
    torch.manual_seed(0)
    tensors, op, device = workload.make(), workload.op, args.torch_device
    options = {name: value for name, value in workload.options.items() if name != "precision"}
    make = functools.partial(op_step, op, options, workload.wrt, tensors, device)
    rows = len(tensors["input"])
    forms = forms_of(op, make, peers, device, in_bfloat16=workload.against_bfloat16, rows=rows)
    with timed_engine(workload, tensors, args) as (timer, results):
        timed = race(timer, results, [form for form in forms if not form.is_default], args.turns)
    report.add_race(f"{TITLE}: {workload.name}", timed, workload.target)


def whole_call(workload: Workload, args: argparse.Namespace, name: str) -> Row:
    """All its arguments and gradients are tensors on PyTorch's device, the weight too."""
    torch.manual_seed(0)
    tensors, device = workload.make(), args.torch_device
    with ExitStack() as stack:
        engine, expected = stack.enter_context(timed_engine(workload, tensors, args))
        client, _ = connected(args, stack, sharing=True, memory_limit=MEMORY)
        lt.set_client(client)
        weight = tensors["linear_weight"].to(device).requires_grad_()
        hidden = tensors["input"].to(device).requires_grad_()
        target = tensors["target"].to(device)

        def call() -> Tensors:
            loss = lt.functional.linear_cross_entropy(hidden, weight, target, precision="medium")
            grads = torch.autograd.grad(loss, (hidden, weight))
            return {"output": loss.detach(), **dict(zip(BOTH, grads, strict=True))}

        check_agreement(expected, call())
        times = time_in_turns([timer_of(call, device), engine], args.turns)
    medians = [statistics.median(each) for each in times]
    return Row(name, medians, 1 / speed_up(*times), 1.1, target_is_most=True)


def tables_step(args: argparse.Namespace, peers: Peers) -> Race:
    """With plain Adagrad, since PyTorch has no row-wise one. The ids and bags are on its device."""
    rows, device = max(1, tables.MANY.rows // args.shrink), args.torch_device
    work = dataclasses.replace(tables.MANY, rows=rows, optimizer="adagrad")
    form = Form("sparse", peers.tuned, functools.partial(tables.sparse_step, work, device), device)
    return tables.race_steps(work, [form], args, sharing=True, device=device)


def run(args: argparse.Namespace, peers: Peers) -> None:
    report = Report(args.only, has_targets=True)
    report.start_races()
    for workload in (all_work := workloads(args.shrink)):
        if report.wants(f"{TITLE}: {workload.name}"):
            against_pytorch(workload, args, peers, report)
    if report.wants(name := f"{TITLE}: 26 tables' step"):
        report.add_race(name, tables_step(args, peers), 1)
    report.start_table("From Python", "The engine")
    if report.wants(name := f"{TITLE}: the whole call of the bfloat16 head"):
        report.add(whole_call(all_work[0], args, name))
