"""A step of transformers' Trainer, and the trainer's peak memory, with and without `offload`.

Each side runs this file in a process of its own, in turn.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from typing import Any

import torch

import lossd
from peers import REUSING_MEMORY
from processes import listening, peak_bytes, server_command
from report import Report, Row

NAME = "A Trainer's step: a Llama of 2 layers x 512, 128,256 classes, 4 x 256 tokens"
STEPS, WARM_STEPS = 6, 2


def train(threads: int, address: str) -> dict[str, Any]:
    import transformers

    from lossd.transformers import Trainer, offload

    torch.set_num_threads(threads)
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=128_256, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    data: Any = [
        {"input_ids": ids, "labels": ids} for ids in torch.randint(128_256, (4 * STEPS, 256))
    ]
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    if address:
        offload(model, lossd.connect(address))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=STEPS, per_device_train_batch_size=4, save_strategy="no", use_cpu=True
        )
        loss = (
            Trainer(model, arguments, train_dataset=data, callbacks=[Clock()]).train().training_loss
        )
    seconds = [b - a for a, b in itertools.pairwise(ends[WARM_STEPS - 1 :])]
    return {"seconds": statistics.median(seconds), "peak": peak_bytes(os.getpid()), "loss": loss}


def measure(threads: int, address: str, variables: dict[str, str]) -> Any:
    command = [sys.executable, __file__, str(threads), address]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def run(args: argparse.Namespace, report: Report) -> None:
    if not report.wants(NAME):
        return
    columns = "offload, ms", "Plain, ms", "Ratio", "Target"
    report.start_table_of(NAME, *columns, "offload's trainer, MiB", "Its server, MiB", "Plain, MiB")
    for name, variables in [("PyTorch as it comes", {}), ("Reusing its memory", REUSING_MEMORY)]:
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            command = [*server_command(args, f"unix:{folder}/socket"), "--shared_memory"]
            server = stack.enter_context(listening(command))
            ours, of_server = (
                measure(args.threads, server.address, variables),
                peak_bytes(server.pid),
            )
        plain = measure(args.threads, "", variables)
        if abs(ours["loss"] - plain["loss"]) > 1e-4:
            raise SystemExit(f"The two trainers' losses are {ours['loss']} and {plain['loss']}")
        row = Row(name, [ours["seconds"], plain["seconds"]], plain["seconds"] / ours["seconds"])
        report.add(row, *(f"{size >> 20:,}" for size in (ours["peak"], of_server, plain["peak"])))


if __name__ == "__main__":
    print(json.dumps(train(int(sys.argv[1]), sys.argv[2])))
