"""Whole calls, from a client's tensors to its results."""

import argparse
import functools
import statistics
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing

import torch

import lossd
import lossd.torch as lt
import plain_server
from engine import pytorch_step
from processes import TimerProcess, listening, server_command
from report import Report, Row
from timing import check_agreement, speed_up, time_in_turns, timer_of
from workloads import Tensors, Workload, labelled

Step = Callable[[], Tensors]

LARGE, SMALL = (512, 32_000), (32, 10)
PUT_BYTES = 256_000_000


def remote_step(client: lossd.Client, tensors: Tensors) -> Step:
    def step() -> Tensors:
        result = client.compute("cross_entropy", tensors, wrt=["input"])
        arrays = {"output": result.output, **result.grads}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    return step


def autograd_step(client: lossd.Client, tensors: Tensors) -> Step:
    lt.set_client(client)
    logits = tensors["input"].detach().requires_grad_()

    def step() -> Tensors:
        loss = lt.functional.cross_entropy(logits, tensors["target"])
        return {"output": loss, "input": torch.autograd.grad(loss, logits)[0]}

    return step


def connected(
    args: argparse.Namespace, stack: ExitStack, *, sharing: bool
) -> tuple[lossd.Client, int]:
    """A client of a new server, and that server's process id."""
    command = server_command(args)
    if sharing:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        command = [*server_command(args, f"unix:{folder}/socket"), "--shared_memory"]
    server = stack.enter_context(listening(command))
    return stack.enter_context(lossd.connect(server.address)), server.pid


def in_process(tensors: Tensors, *, compiled: bool) -> Step:
    workload = Workload("", "cross_entropy", lambda: tensors, wrt=("input",))
    return pytorch_step(workload, tensors, compiled=compiled)


def plain_step(args: argparse.Namespace, stack: ExitStack, tensors: Tensors, mode: str) -> Step:
    command = [sys.executable, plain_server.__file__, str(args.threads), mode]
    client = plain_server.PlainClient(stack.enter_context(listening(command)).address)
    return functools.partial(client.cross_entropy, tensors)


def time_call(
    args: argparse.Namespace, name: str, shape: tuple[int, int], target: float, *, sharing: bool
) -> Row:
    torch.manual_seed(0)
    torch.compiler.reset()
    tensors = labelled(*shape)()
    with ExitStack() as stack:
        client, _ = connected(args, stack, sharing=sharing)
        steps = [(autograd_step if sharing else remote_step)(client, tensors)]
        if sharing:
            steps += [in_process(tensors, compiled=compiled) for compiled in (False, True)]
        else:
            steps += [plain_step(args, stack, tensors, mode) for mode in ("eager", "compiled")]
        for theirs in steps[1:]:
            check_agreement(steps[0](), theirs())
        times = time_in_turns([timer_of(step, torch.device("cpu")) for step in steps], args.turns)
    ratio = min(speed_up(times[0], theirs) for theirs in times[1:])
    return Row(name, [statistics.median(each) for each in times], ratio, target)


def time_put(args: argparse.Namespace, name: str) -> Row:
    program = [args.programs / "put_timer", str(PUT_BYTES)]
    with (
        listening(server_command(args)) as server,
        closing(TimerProcess([*program, server.address])) as ours,
        closing(TimerProcess(program)) as bare,
    ):
        times = time_in_turns([ours, bare], args.turns)
    return Row(name, [statistics.median(each) for each in times], speed_up(*times), 0.6)


def run(args: argparse.Namespace, report: Report) -> None:
    report.start_table("lossd", "Eager", "Compiled")
    for way, shape, target in [
        ("shared memory", LARGE, 1.5),
        ("TCP", LARGE, 3),
        ("TCP", SMALL, 2.5),
    ]:
        name = f"From Python by {way}: cross_entropy with gradient, {shape[0]} x {shape[1]:,}"
        if report.wants(name):
            report.add(time_call(args, name, shape, target, sharing=way != "TCP"))
    report.start_table("lossd", "A bare socket")
    if report.wants(name := "From C++ by TCP: put of 256 MB"):
        report.add(time_put(args, name))
