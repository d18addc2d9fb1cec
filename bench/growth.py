"""How time and memory follow the size of the work."""

import argparse
import dataclasses
import functools
import statistics
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import lossd
import lossd.torch as lt
import shards
import tables
import wire
from engine import timed_engine
from processes import TimerProcess, connected, listening, peak_bytes, server_command
from report import Report
from timing import HOST, Timer, speed_up, time_in_turns, timer_of
from workloads import Step, Workload, bags, distributions, head, labelled

TITLE = "Ten times the work"

# Starts the work at `n` times its size. Gives its timer, and the id of the process that computes.
Start = Callable[[argparse.Namespace, ExitStack, int], tuple[Timer, int]]


def on_engine(sized: Callable[[int], Workload]) -> Start:
    def start(args: argparse.Namespace, stack: ExitStack, n: int) -> tuple[Timer, int]:
        workload = sized(n)
        timer, _ = stack.enter_context(timed_engine(workload, workload.make(), args))
        return timer, timer.pid

    return start


def from_python(shape: tuple[int, int], *, sharing: bool) -> Start:
    def start(args: argparse.Namespace, stack: ExitStack, n: int) -> tuple[Timer, int]:
        client, pid = connected(args, stack, sharing=sharing)
        step = wire.remote_step(client, labelled(shape[0] * n, shape[1])())
        return timer_of(step, HOST), pid

    return start


def timer_on(client: lossd.Client, step: Step) -> Timer:
    def on_its_server() -> None:
        lt.set_client(client)
        step()

    return timer_of(on_its_server, HOST)


def head_step(args: argparse.Namespace, stack: ExitStack, n: int) -> tuple[Timer, int]:
    client, pid = connected(args, stack, sharing=True)
    lt.set_client(client)
    return timer_on(client, shards.head_step((512, 768, 50_257 * n))), pid


def tables_step(size: str) -> Start:
    """Of tables that are a tenth as long as the target's, so that ten times as many fit."""

    def start(args: argparse.Namespace, stack: ExitStack, n: int) -> tuple[Timer, int]:
        grown: Any = {size: n * getattr(tables.MANY, size)}
        work = dataclasses.replace(tables.MANY, rows=20_000, **grown)
        client, pid = connected(args, stack, sharing=True)
        lt.set_client(client)
        sizes = {str(number): (work.rows, work.width) for number in range(work.count)}
        step = tables.remote_step(work, lt.nn.EmbeddingBagCollection(sizes, sparse=True))
        return timer_on(client, step), pid

    return start


def put(args: argparse.Namespace, stack: ExitStack, n: int) -> tuple[Timer, int]:
    server = stack.enter_context(listening(server_command(args)))
    command = [args.programs / "put_timer", str(wire.PUT_BYTES * n), server.address]
    return stack.enter_context(closing(TimerProcess(command))), server.pid


loss = functools.partial(Workload, "", wrt=("input",))

# Each name says which size grows.
GROWING: dict[str, Start] = {
    "cross_entropy, 512 rows, of 32,000": on_engine(
        lambda n: loss("cross_entropy", labelled(512 * n, 32_000))
    ),
    "cross_entropy, 32,000 classes": on_engine(
        lambda n: loss("cross_entropy", labelled(512, 32_000 * n))
    ),
    "cross_entropy, 65,536 rows, of 10": on_engine(
        lambda n: loss("cross_entropy", labelled(65_536 * n, 10))
    ),
    "cross_entropy, 8 images": on_engine(
        lambda n: loss("cross_entropy", labelled(8 * n, 21, 256, 256))
    ),
    "kl_div, 512 rows, of 32,000": on_engine(
        lambda n: loss("kl_div", distributions(512 * n, 32_000))
    ),
    "embedding_bag, 4,096 bags": on_engine(lambda n: Workload("", "embedding_bag", bags(4096 * n))),
    "linear_cross_entropy, 50,257 classes": on_engine(
        lambda n: loss(
            "linear_cross_entropy", head(512, 768, 50_257 * n), wrt=("input", "linear_weight")
        )
    ),
    "A head's step, 50,257 classes": head_step,
    "26 tables' step, 26 tables": tables_step("count"),
    "26 tables' step, 2,048 bags": tables_step("bags"),
    "26 tables' step, 4 ids in a bag": tables_step("length"),
    "From Python by shared memory, 512 rows, of 32,000": from_python(wire.LARGE, sharing=True),
    "From Python by TCP, 512 rows, of 32,000": from_python(wire.LARGE, sharing=False),
    "From Python by TCP, 32 rows, of 10": from_python(wire.SMALL, sharing=False),
    "From C++ by TCP, a put of 256 MB": put,
}


def peak_memory(timer: Timer, pid: int) -> int:
    """During one more call, without what starting took."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    timer(1)
    return peak_bytes(pid)


def run(args: argparse.Namespace, report: Report) -> None:
    report.start_table_of(TITLE, "Before, ms", "After, ms", "Time", "Memory")
    for name, start in GROWING.items():
        if not report.wants(f"{TITLE}: {name}"):
            continue
        with ExitStack() as stack:
            small, large = (start(args, stack, n) for n in (1, 10))
            times = time_in_turns([small[0], large[0]], 1 if min(small[0](2)) > 0.5 else 5)
            memory = peak_memory(*large) / peak_memory(*small)
        report.add_growth(
            name, [statistics.median(each) for each in times], speed_up(*times), memory
        )
