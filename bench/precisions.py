"""The engine's time at each lower precision, beside that at `highest`."""

import argparse
import statistics
from contextlib import ExitStack

import torch

from engine import timed_engine
from report import Report, Row
from timing import check_agreement, speed_up, time_in_turns
from workloads import Workload, head, layer

_BOTH = "input", "linear_weight"
_HEAD = "linear_cross_entropy", head(2048, 768, 50_257)
_MEDIUM: dict[str, object] = {"precision": "medium"}

WORKLOADS = [
    Workload(
        "medium: a head with both gradients, 2,048 x 768 x 50,257", *_HEAD, _MEDIUM, _BOTH, 1.3
    ),
    Workload("high: the same head", *_HEAD, {"precision": "high"}, _BOTH),
    Workload("medium: linear, 512 x 768 x 3,072", "linear", layer(512, 768, 3072), _MEDIUM),
    Workload("medium: linear, 8 x 768 x 50,257", "linear", layer(8, 768, 50_257), _MEDIUM),
]


def measure(workload: Workload, args: argparse.Namespace) -> Row:
    torch.manual_seed(0)
    tensors = workload.make()
    at_highest = Workload("", workload.op, workload.make, wrt=workload.wrt)
    with ExitStack() as stack:
        (timer, ours), (baseline, theirs) = (
            stack.enter_context(timed_engine(each, tensors, args))
            for each in (workload, at_highest)
        )
        check_agreement(ours, theirs, is_rounded=workload.options["precision"] == "medium")
        times = time_in_turns([timer, baseline], args.turns)
    medians = [statistics.median(each) for each in times]
    return Row(workload.name, medians, speed_up(*times), workload.target)


def run(args: argparse.Namespace, report: Report) -> None:
    report.start_table("That precision", "highest")
    for workload in WORKLOADS:
        if report.wants(workload.name):
            report.add(measure(workload, args))
