"""A head's whole training step through a server, with AdamW, beside PyTorch's."""

import argparse
import functools
from contextlib import ExitStack

import torch

import lossd.torch as lt
from peers import Peers
from processes import connected
from pytorch_forms import forms_of, head_step
from race import race
from report import Report
from timing import HOST, timer_of
from workloads import AGAINST_BFLOAT16, BFLOAT16_HEAD, HAS_BFLOAT16, Step, Tensors, head

# Each has its size, whether the peer's products are in bfloat16, and lossd's precision and target.
STEPS = {
    "A head's step by shared memory: 2,048 x 768 x 50,257": (
        (2048, 768, 50_257),
        False,
        "highest",
        None,
    ),
    f"A head's step by shared memory, {AGAINST_BFLOAT16}": (BFLOAT16_HEAD, True, "highest", None),
    f"medium: a head's step by shared memory, {AGAINST_BFLOAT16}": (
        BFLOAT16_HEAD,
        True,
        "medium",
        1,
    ),
    "medium: a head's step by shared memory, against bfloat16, 2,048 x 768 x 50,257": (
        (2048, 768, 50_257),
        True,
        "medium",
        1,
    ),
}


def remote_step(criterion: lt.nn.LinearCrossEntropyLoss, tensors: Tensors) -> Step:
    hidden = tensors["input"].detach().requires_grad_()
    optimizer = lt.optim.AdamW(criterion.parameters())

    def step() -> Tensors:
        optimizer.zero_grad()
        hidden.grad = None
        loss = criterion(hidden, tensors["target"])
        loss.backward()
        optimizer.step()
        assert hidden.grad is not None
        return {"output": loss.detach(), "input": hidden.grad}

    return step


def run(args: argparse.Namespace, peers: Peers, report: Report) -> None:
    report.start_races()
    for name, (size, in_bfloat16, precision, target) in STEPS.items():
        if not report.wants(name):
            continue
        torch.manual_seed(0)
        tensors, device = head(*size)(), args.torch_device
        make = functools.partial(head_step, tensors, device, in_bfloat16)
        forms = forms_of(
            "linear_cross_entropy", make, peers, device, in_bfloat16=in_bfloat16, rows=size[0]
        )
        if in_bfloat16 and size != BFLOAT16_HEAD and not HAS_BFLOAT16:
            forms = [form for form in forms if "chunked" in form.name]  # The others take minutes.
        with ExitStack() as stack:
            lt.set_client(connected(args, stack, sharing=True)[0])
            criterion = lt.nn.LinearCrossEntropyLoss.from_pretrained(
                tensors["linear_weight"], freeze=False, precision=precision
            )
            step = remote_step(criterion, tensors)
            results = {**step(), "weight": criterion.linear.weight.pull()}
            report.add_race(name, race(timer_of(step, HOST), results, forms, args.turns), target)
