"""Times lossd's engine beside eager and compiled PyTorch, on equal threads, and prints a table."""

import argparse
import functools
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import training
from definitions import function_of
from timing import Timer, check_agreement, speed_up, time_in_turns, timer_of
from workloads import WORKLOADS, Tensors, Workload


def pytorch_step(workload: Workload, tensors: Tensors, *, compiled: bool) -> Callable[[], Tensors]:
    function = functools.partial(function_of(workload.op), **workload.options)
    forward = torch.compile(lambda inputs: function(**inputs), dynamic=False, disable=not compiled)
    inputs = {
        name: tensor.detach().requires_grad_(name in workload.wrt)
        for name, tensor in tensors.items()
    }
    grad_output = inputs.pop("grad_output", None)
    leaves = [inputs[name] for name in workload.wrt]

    def step() -> Tensors:
        output = forward(inputs)
        grads = torch.autograd.grad(output, leaves, grad_output) if leaves else ()
        return {"output": output, **dict(zip(workload.wrt, grads, strict=True))}

    return step


@contextmanager
def engine(
    workload: Workload, tensors: Tensors, args: argparse.Namespace
) -> Iterator[tuple[Timer, Tensors]]:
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
        command = [args.timer, spec_text, arguments, results]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:

            def ask(count: int) -> list[float]:
                assert process.stdout is not None
                print(count, file=process.stdin, flush=True)
                return list(json.loads(process.stdout.readline()))

            ask(0)  # Waits until the results are written.
            yield ask, load_file(results)


def measure_alone(workload: Workload, args: argparse.Namespace) -> str:
    """For a head whose logits PyTorch would hold several times. It checks a few rows at a time."""
    tensors = workload.make()
    rows = len(tensors["target"])
    expected: Tensors = {}
    parts = []
    for chunk in torch.arange(rows).chunk(16):
        batch = {**tensors, **{name: tensors[name][chunk] for name in ("input", "target")}}
        share = {"grad_output": torch.tensor(len(chunk) / rows)}
        part = pytorch_step(workload, {**batch, **share}, compiled=False)()
        parts.append(part.pop("input"))
        part["output"] = part["output"].detach() * share["grad_output"]
        expected = {name: value + expected.get(name, 0) for name, value in part.items()}
    with engine(workload, tensors, args) as (timer, results):
        check_agreement(results, {**expected, "input": torch.cat(parts)})
        return f"| {workload.name} | {1000 * statistics.median(timer(3)):.2f} | | | | |"


def measure(workload: Workload, args: argparse.Namespace) -> str:
    torch.manual_seed(0)
    if workload.spare_memory is not None:
        return measure_alone(workload, args)
    torch.compiler.reset()
    tensors = workload.make()
    device = torch.device(args.torch_device or args.device)
    placed = {name: tensor.to(device) for name, tensor in tensors.items()}
    eager = pytorch_step(workload, placed, compiled=False)
    compiled = pytorch_step(workload, placed, compiled=True)
    with engine(workload, tensors, args) as (timer, results):
        check_agreement(results, eager())
        times = time_in_turns(
            [timer, timer_of(eager, device), timer_of(compiled, device)], args.turns
        )
    ratio = min(speed_up(times[0], theirs) for theirs in times[1:])
    seconds = map(statistics.median, times)
    target = ""
    if workload.target is not None and args.device == "cpu":
        target = f"{workload.target:g}x" + ("" if ratio >= workload.target else ", missed")
    cells = [workload.name, *(f"{1000 * s:.2f}" for s in seconds), f"{ratio:.2f}x", target]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timer", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--server", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--device", default="cpu", help="of both sides, such as cuda:0")
    parser.add_argument("--torch-device", help="PyTorch's device, if it is to differ")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--isa", default="auto", help="lossd's instruction set")
    parser.add_argument("--turns", type=int, default=21, help="how often each side is timed")
    parser.add_argument("--only", default="", help="run the workloads whose names hold this")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    print(
        f"PyTorch {torch.__version__} on {args.torch_device or args.device}, lossd on {args.device}"
    )
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"CPU: {args.threads} threads, {capability} for PyTorch, {args.isa} for lossd\n")
    print("| Work | lossd, ms | Eager, ms | Compiled, ms | Speed-up | Target |")
    print("| --- | ---: | ---: | ---: | ---: | --- |")
    for workload in WORKLOADS:
        if args.only in workload.name:
            print(measure(workload, args), flush=True)
    if args.only in training.NAME:
        training.print_table(args)


if __name__ == "__main__":
    main()
