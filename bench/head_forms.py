"""Each form of a head, beside PyTorch's best of the same formula and beside the plain head."""

import argparse
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import torch

import engine
from peers import Peers
from report import Report, Row
from timing import speed_up, time_in_turns
from workloads import Tensors, Workload, head, two_heads

SIZE = ROWS, _, CLASSES = 512, 768, 50_257
_BOTH = "input", "linear_weight"
PLAIN = Workload("", "linear_cross_entropy", head(*SIZE), wrt=_BOTH, target=1)
DIVERGENCE = Workload("", "linear_kl_div", two_heads(*SIZE), wrt=_BOTH, target=1)
ARC_FACE: dict[str, object] = {"normalize": True, "arc_margin": 0.5, "logit_scale": 64}


def half_ignored() -> Tensors:
    tensors = PLAIN.make()
    tensors["target"][torch.randperm(ROWS)[: ROWS // 2]] = -100
    return tensors


def with_upstream() -> Tensors:
    return PLAIN.make() | {"grad_output": torch.randn(ROWS, 2)}


def with_biases() -> Tensors:
    return DIVERGENCE.make() | {
        "linear_bias": torch.randn(CLASSES),
        "teacher_bias": torch.randn(CLASSES),
    }


def without_targets() -> Tensors:
    return {name: tensor for name, tensor in PLAIN.make().items() if name in _BOTH}


def _form(
    base: Workload,
    name: str,
    most: float | None,
    make: Callable[[], Tensors] | None = None,
    **options: object,
) -> tuple[Workload, Workload, float | None]:
    op = name.partition(",")[0] if name.startswith("linear_") else base.op
    wrt = () if op == "linear_topk" else base.wrt
    own = replace(
        base, name=f"Form: {name}", op=op, make=make or base.make, options=options, wrt=wrt
    )
    return own, replace(base, wrt=wrt), most


_CAPS = {"logit_scale": 0.5, "softcap": 30, "teacher_logit_scale": 0.5, "teacher_softcap": 30}
# Each with the form that it adds to, and the most of that one's time that it may take.
FORMS = [
    _form(PLAIN, "logit_scale", 1.15, logit_scale=0.0625),
    _form(PLAIN, "softcap", 1.15, softcap=30),
    _form(PLAIN, "z_loss", 1.15, z_loss=1e-4),
    _form(PLAIN, "normalize", 1.15, normalize=True),
    _form(PLAIN, "ArcFace", 1.15, None, **ARC_FACE),
    _form(PLAIN, "CosFace", 1.15, normalize=True, cos_margin=0.35, logit_scale=64),
    _form(PLAIN, "half the labels ignored", 0.6, half_ignored),
    _form(PLAIN, "linear_log_probs", 1.3, with_upstream, temperature=0.7),
    _form(PLAIN, "linear_topk, k=100, no gradients", 1.15, without_targets, k=100),
    _form(DIVERGENCE, "linear_kl_div, beta=1", 1.3, beta=1),
    _form(DIVERGENCE, "linear_kl_div, beta=0.5", 1.3, beta=0.5),
    _form(DIVERGENCE, "linear_kl_div, biases, scales and caps", 1.3, with_biases, **_CAPS),
]


def beside(workload: Workload, base: Workload, most: float | None, args: argparse.Namespace) -> Row:
    with ExitStack() as stack:
        timers = [
            stack.enter_context(engine.timed_engine(w, w.make(), args))[0] for w in (workload, base)
        ]
        ours, plain = time_in_turns(list(timers), args.turns)
    medians = [statistics.median(ours), statistics.median(plain)]
    return Row(workload.name, medians, speed_up(plain, ours), most, target_is_most=True)


def run(args: argparse.Namespace, peers: Peers, report: Report) -> None:
    report.start_table("That form", "The plain one")
    for workload, base, most in FORMS:
        if report.wants(f"{workload.name}, beside the plain one"):
            report.add(beside(workload, base, most, args))
    report.start_races()
    for workload, _, _ in FORMS:
        if report.wants(f"{workload.name}, beside PyTorch"):
            report.add_race(workload.name, engine.measure(workload, args, peers), workload.target)
