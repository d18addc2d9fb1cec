"""Times lossd beside its peers, on equal threads, and prints tables."""

import argparse
import os
from pathlib import Path

import torch

import engine
import growth
import scaling
import training
import wire
from report import Report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--device", default="cpu", help="of both sides, such as cuda:0")
    parser.add_argument("--torch-device", help="PyTorch's device, if it is to differ")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--isa", default="auto", help="lossd's instruction set")
    parser.add_argument("--turns", type=int, default=21, help="how often each side is timed")
    parser.add_argument("--only", default="", help="run the work whose name holds this")
    parser.add_argument("--chart", type=Path, help="an .svg or .png to draw the ratios in")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    print(
        f"PyTorch {torch.__version__} on {args.torch_device or args.device}, lossd on {args.device}"
    )
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"CPU: {args.threads} threads, {capability} for PyTorch, {args.isa} for lossd")
    on_cpu = args.device == "cpu"
    report = Report(args.only, has_targets=on_cpu)
    for part in (engine, wire, training, scaling, growth) if on_cpu else (engine, training):
        part.run(args, report)
    if args.chart:
        report.draw(args.chart)


if __name__ == "__main__":
    main()
