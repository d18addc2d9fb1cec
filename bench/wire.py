"""Whole calls, from a client's tensors to its results."""

import argparse
import functools
import statistics
import sys
import weakref
from contextlib import ExitStack, closing

import torch

import lossd
import lossd.torch as lt
import plain_server
from peers import Peers
from processes import TimerProcess, connected, listening, server_command
from pytorch_forms import forms_of, op_step
from race import race
from report import Race, Report, Row
from timing import HOST, speed_up, time_in_turns, timer_of
from workloads import Step, Tensors, labelled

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


def plain_step(threads: int, tensors: Tensors, form: str) -> Step:
    """Its server inherits this peer's use of memory, and ends with the step."""
    stack = ExitStack()
    server = stack.enter_context(
        listening([sys.executable, plain_server.__file__, str(threads), form])
    )
    step = functools.partial(plain_server.PlainClient(server.address).cross_entropy, tensors)
    weakref.finalize(step, stack.close)
    return step


def time_call(
    args: argparse.Namespace,
    peers: Peers,
    shape: tuple[int, int],
    *,
    sharing: bool,
    in_place: bool = False,
) -> Race:
    torch.manual_seed(0)
    tensors = labelled(*shape)()
    make = (
        functools.partial(op_step, "cross_entropy", {}, ("input",), tensors, HOST)
        if sharing
        else functools.partial(plain_step, args.threads, tensors)
    )
    with ExitStack() as stack:
        client, _ = connected(args, stack, sharing=sharing)
        own = (
            {n: client.empty(t.shape, t.dtype).copy_(t) for n, t in tensors.items()}
            if in_place
            else tensors
        )
        step = (autograd_step if sharing else remote_step)(client, own)
        forms = forms_of("cross_entropy", make, peers, HOST)
        return race(timer_of(step, HOST), step(), forms, args.turns)


def time_put(args: argparse.Namespace, name: str) -> Row:
    program = [args.programs / "put_timer", str(PUT_BYTES)]
    with (
        listening(server_command(args)) as server,
        closing(TimerProcess([*program, server.address])) as ours,
        closing(TimerProcess(program)) as bare,
    ):
        times = time_in_turns([ours, bare], args.turns)
    return Row(name, [statistics.median(each) for each in times], speed_up(*times), 0.6)


def run(args: argparse.Namespace, peers: Peers, report: Report) -> None:
    report.start_races()
    for way, shape, target in [
        ("shared memory", LARGE, 2),
        ("client.empty()", LARGE, 2),
        ("TCP", LARGE, 3),
        ("TCP", SMALL, None),
    ]:
        name = f"From Python by {way}: cross_entropy with gradient, {shape[0]} x {shape[1]:,}"
        if report.wants(name):
            raced = time_call(args, peers, shape, sharing=way != "TCP", in_place="empty" in way)
            report.add_race(name, raced, target)
    report.start_table("lossd", "A bare socket")
    if report.wants(name := "From C++ by TCP: put of 256 MB"):
        report.add(time_put(args, name))
