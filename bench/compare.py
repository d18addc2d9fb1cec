"""Times lossd beside its peers, on equal threads, and prints tables."""

import argparse
import os
import re
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import torch

import engine
import gpu_targets
import growth
import head_forms
import heads
import neighbours
import precisions
import scaling
import shards
import tables
import trainer
import wire
from peers import REUSING_MEMORY, Peer, Peers
from report import Report


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--fbgemm", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--device", default="cpu", help="of both sides, such as cuda:0")
    parser.add_argument("--torch-device", help="PyTorch's device, if it is to differ")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--isa", default="auto", help="lossd's instruction set")
    parser.add_argument("--turns", type=int, default=21, help="how often each side is timed")
    parser.add_argument("--only", default="", help="run the work whose name holds this")
    parser.add_argument(
        "--shrink", type=int, default=1, help="divides the GPU targets' head, to try"
    )
    parser.add_argument("--chart", type=Path, help="an .svg or .png to draw the ratios in")
    args = parser.parse_args()
    args.torch_device = torch.device(args.torch_device or args.device)
    return args


def start_peers(args: argparse.Namespace, stack: ExitStack) -> Peers:
    def start(python: str | Path, variables: dict[str, str]) -> Peer:
        return stack.enter_context(closing(Peer(python, variables, args.threads)))

    has_fbgemm = args.fbgemm is not None and args.torch_device.type == "cpu"
    return Peers(
        default=start(sys.executable, {}),
        tuned=start(sys.executable, REUSING_MEMORY),
        fbgemm=start(args.fbgemm, REUSING_MEMORY) if has_fbgemm else None,
    )


def main() -> None:
    args = parse_arguments()
    torch.set_num_threads(args.threads)
    print(f"PyTorch {torch.__version__} on {args.torch_device}, lossd on {args.device}")
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name, capability = next(iter(names), "CPU"), torch.backends.cpu.get_cpu_capability()
    print(f"{name}: {args.threads} threads, {capability} for PyTorch, {args.isa} for lossd")

    on_cpu = args.device == "cpu"
    report = Report(args.only, has_targets=on_cpu)
    with ExitStack() as stack:
        peers = start_peers(args, stack)
        for part in (
            (engine, wire, heads, head_forms, tables)
            if on_cpu
            else (engine, heads, head_forms, tables)
        ):
            part.run(args, peers, report)
        if not on_cpu:
            gpu_targets.run(args, peers)
    precisions.run(args, report)
    if on_cpu:
        trainer.run(args, report)
        scaling.run(args, report)
        shards.run(args, report)
        growth.run(args, report)
        neighbours.run(args, report)
    if args.chart:
        report.draw(args.chart)


if __name__ == "__main__":
    main()
