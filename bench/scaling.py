"""How the engine's time follows its threads."""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import torch

import wire
from engine import timed_engine
from report import Report, Row
from timing import HOST, Timer, speed_up, time_in_turns, timer_of
from workloads import Workload, labelled

SECOND_THREAD = "A second thread's gain over a copy's: cross_entropy, 512 x 32,000"


def copy_timer(stack: ExitStack, logits: torch.Tensor, threads: int) -> Timer:
    sources = np.array_split(logits.numpy().copy(), threads)
    targets = np.array_split(logits.numpy().copy(), threads)
    pool = stack.enter_context(ThreadPoolExecutor(threads))
    return timer_of(lambda: list(pool.map(np.copyto, targets, sources)), HOST)


def time_second_thread(args: argparse.Namespace) -> Row:
    workload = Workload("", "cross_entropy", labelled(*wire.LARGE), wrt=("input",))
    tensors = workload.make()
    with ExitStack() as stack:
        timers: list[Timer] = []
        for threads in (1, 2):
            own = argparse.Namespace(**{**vars(args), "threads": threads})
            timers.append(stack.enter_context(timed_engine(workload, tensors, own))[0])
        timers += [copy_timer(stack, tensors["input"], threads) for threads in (1, 2)]
        times = time_in_turns(timers, args.turns)
    ratio = speed_up(times[1], times[0]) / speed_up(times[3], times[2])
    return Row(SECOND_THREAD, [statistics.median(each) for each in times], ratio, 0.9)


def run(args: argparse.Namespace, report: Report) -> None:
    report.start_table("1 thread", "2 threads", "A copy on 1", "A copy on 2")
    if report.wants(SECOND_THREAD):
        report.add(time_second_thread(args))
