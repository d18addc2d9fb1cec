"""What one job's checkpoint costs another job's steps."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import lossd
from processes import listening, server_command
from report import Report, Row

BESIDE_A_SAVE = "A table's step, 4,096 bags of 20 in 200,000 x 128, while another job saves 2 GiB"
SAVES = 3


def stepper(client: lossd.Client) -> Callable[[], float]:
    """Gives the seconds of each whole step."""
    table = client.create("table", (200_000, 128), init="normal")
    group = client.join_group([table], "rowwise_adagrad")
    ids = np.random.default_rng(0).integers(200_000, size=(4096, 20))
    arguments = {"input": ids, "weight": table}

    def step() -> float:
        start = time.perf_counter()
        bags = client.compute("embedding_bag", arguments).output
        backward = lossd.Call(
            "embedding_bag", arguments, grad_output=bags, accumulate=["weight"], gradients_only=True
        )
        group.backward([backward])
        group.step(lr=0.01)
        return time.perf_counter() - start

    return step


def time_steps(args: argparse.Namespace) -> Row:
    # Beside the programs, since /tmp may be memory and not a disk.
    with (
        tempfile.TemporaryDirectory(dir=args.programs) as folder,
        listening([*server_command(args), f"--data_dir={folder}"]) as server,
        lossd.connect(server.address, job="saver") as saver,
        lossd.connect(server.address, job="trainer") as trainer,
        ThreadPoolExecutor(1) as background,
    ):
        saver.create("large", (2**19, 1024), init="uniform")
        step = stepper(trainer)
        alone = [step() for _ in range(110)][10:]
        beside: list[float] = []
        for _ in range(SAVES):
            saving = background.submit(saver.checkpoints.save, "large")
            while not saving.done():
                beside.append(step())
            saving.result()
    usual, slowest = statistics.median(alone), max(beside)
    seconds = [usual, max(alone), statistics.median(beside), slowest]
    return Row(BESIDE_A_SAVE, seconds, slowest / usual, 5, target_is_most=True)


def run(args: argparse.Namespace, report: Report) -> None:
    report.start_table("Usual", "Slowest alone", "Usual beside it", "Slowest beside it")
    if report.wants(BESIDE_A_SAVE):
        report.add(time_steps(args))
