"""The engine, without the wire, beside PyTorch and FBGEMM."""

import argparse
import functools
import json
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import fbgemm_forms
from peers import Peers
from processes import TimerProcess
from pytorch_forms import forms_of, op_step
from race import Form, race
from report import Race, Report
from timing import HOST, check_agreement
from workloads import WORKLOADS, Tensors, Workload


@contextmanager
def timed_engine(
    workload: Workload, tensors: Tensors, args: argparse.Namespace
) -> Iterator[tuple[TimerProcess, Tensors]]:
    """The engine's timer, in a process of its own, and its results."""
    spec: dict[str, object] = {"op": workload.op, "options": workload.options, "wrt": workload.wrt}
    held = sum(tensors[name].nbytes for name in [*tensors, *workload.wrt])
    spec["memory_limit"] = held + (workload.spare_memory or 16 << 30)
    spec_text = json.dumps(
        {**spec, "threads": args.threads, "isa": args.isa, "device": args.device}
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments, results = Path(folder, "arguments"), Path(folder, "results")
        save_file(tensors, arguments)
        command = [args.programs / "engine_timer", spec_text, arguments, results]
        with closing(TimerProcess(command)) as timer:
            timer(0)  # Waits until the results are written.
            yield timer, load_file(results)


def measure_alone(workload: Workload, args: argparse.Namespace) -> Race:
    """For a head whose logits PyTorch would hold several times. It checks a few rows at a time."""
    tensors = workload.make()
    rows = len(tensors["target"])
    expected: Tensors = {}
    parts = []
    for chunk in torch.arange(rows).chunk(16):
        batch = {**tensors, **{name: tensors[name][chunk] for name in ("input", "target")}}
        share = {"grad_output": torch.tensor(len(chunk) / rows)}
        part = op_step(workload.op, {}, workload.wrt, {**batch, **share}, HOST, "eager")()
        parts.append(part.pop("input"))
        part["output"] = part["output"].detach() * share["grad_output"]
        expected = {name: value + expected.get(name, 0) for name, value in part.items()}
    with timed_engine(workload, tensors, args) as (timer, results):
        check_agreement(results, {**expected, "input": torch.cat(parts)})
        return Race(statistics.median(timer(3)))


def measure(workload: Workload, args: argparse.Namespace, peers: Peers) -> Race:
    torch.manual_seed(0)
    if workload.spare_memory is not None:
        return measure_alone(workload, args)
    tensors = theirs = workload.make()
    if workload.against_bfloat16:
        theirs = {name: t.bfloat16() if t.is_floating_point() else t for name, t in tensors.items()}
    op, device = workload.op, args.torch_device
    make = functools.partial(op_step, op, workload.options, workload.wrt, theirs, device)
    forms = forms_of(
        op,
        make,
        peers,
        device,
        in_bfloat16=workload.against_bfloat16,
        rows=len(tensors["input"]),
        has_options=bool(workload.options),
    )
    if op == "embedding_bag" and peers.fbgemm is not None:
        forms.append(
            Form("FBGEMM", peers.fbgemm, functools.partial(fbgemm_forms.bags_step, tensors))
        )
    with timed_engine(workload, tensors, args) as (timer, results):
        return race(timer, results, forms, args.turns)


def run(args: argparse.Namespace, peers: Peers, report: Report) -> None:
    report.start_races()
    for workload in WORKLOADS:
        if report.wants(workload.name):
            report.add_race(workload.name, measure(workload, args, peers), workload.target)
