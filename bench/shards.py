"""What a second device gains, and how a head's speed follows its classes."""

import argparse
import statistics
from collections.abc import Callable
from contextlib import ExitStack

import torch

import heads
import lossd.torch as lt
import tables
from engine import timed_engine
from processes import connected
from report import Report, Row
from timing import HOST, Timer, check_agreement, speed_up, time_in_turns, timer_of
from workloads import Step, Workload, head


def head_step(size: tuple[int, int, int] = (1024, 768, 50_257), *, sharded: bool = False) -> Step:
    torch.manual_seed(0)
    tensors = head(*size)()
    criterion = lt.nn.LinearCrossEntropyLoss.from_pretrained(
        tensors["linear_weight"], freeze=False, sharded=sharded
    )
    return heads.remote_step(criterion, tensors)


def table_step(*, sharded: bool) -> Step:
    size = tables.ONE.rows, tables.ONE.width
    collection = lt.nn.EmbeddingBagCollection({"table": size}, sparse=True, sharded=sharded)
    return tables.remote_step(tables.ONE, collection)


# Each has its step, and its target.
SHARDED: dict[str, tuple[Callable[..., Step], float]] = {
    "Sharded: a head's step, 1,024 x 768 x 50,257": (head_step, 1.7),
    "Sharded: a table's step, 1M x 128, 4,096 bags of 20": (table_step, 1),
}
MANY_CLASSES = "FLOP/s of 2M classes over those of 50,257, at 512 x 128"


def time_second_device(args: argparse.Namespace, name: str) -> Row:
    make, target = SHARDED[name]
    two = argparse.Namespace(**{**vars(args), "device": "cpu:0,cpu:1", "threads": 1})
    with ExitStack() as stack:
        lt.set_client(connected(two, stack, sharing=True)[0])
        steps = [make(sharded=True), make(sharded=False)]
        check_agreement(steps[0](), steps[1]())
        times = time_in_turns([timer_of(step, HOST) for step in steps], args.turns)
    return Row(name, [statistics.median(each) for each in times], speed_up(*times), target)


def call_timer(args: argparse.Namespace, stack: ExitStack, classes: int) -> Timer:
    wrt = ("input", "linear_weight")
    workload = Workload("", "linear_cross_entropy", head(512, 128, classes), wrt=wrt)
    return stack.enter_context(timed_engine(workload, workload.make(), args))[0]


def step_timer(_args: argparse.Namespace, _stack: ExitStack, classes: int) -> Timer:
    return timer_of(head_step((512, 128, classes)), HOST)


def time_many_classes(args: argparse.Namespace, name: str, make: Callable[..., Timer]) -> Row:
    """Logits that are computed a second time do not count as work."""
    many, few = 2_000_000, 50_257
    with ExitStack() as stack:
        lt.set_client(connected(args, stack, sharing=True)[0])
        times = time_in_turns([make(args, stack, many), make(args, stack, few)], min(args.turns, 5))
    return Row(
        name, [statistics.median(each) for each in times], speed_up(*times) * many / few, 0.8
    )


def run(args: argparse.Namespace, report: Report) -> None:
    report.start_table("2 devices", "1 device")
    for name in filter(report.wants, SHARDED):
        report.add(time_second_device(args, name))
    report.start_table("2M classes", "50,257 classes")
    for kind, make in (("one call with both gradients", call_timer), ("a step", step_timer)):
        if report.wants(name := f"{MANY_CLASSES}: {kind}"):
            report.add(time_many_classes(args, name, make))
