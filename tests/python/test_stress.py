"""Many clients at once, far past the server's capacity, and some of them misbehaving."""

import collections
import queue
import random
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import lossd
from harness import SANITIZED, Server, bits, eventually, memory_used
from test_wire import SERVICE, chunk, put_header

pytestmark = pytest.mark.once

CLIENTS, SECONDS = 64, 4
# A large call needs 2.5 MiB, so 64 of them are ten times what the two devices hold.
FLAGS = ["--devices=cpu:0,cpu:1", "--memory_limit=8MiB", "--max_queued_calls=3"]
LOGITS = np.random.default_rng(0).standard_normal((320, 1024), np.float32)
LABELS = np.arange(320)


def loss(client, rows, labels=LABELS):
    arguments = {"input": LOGITS[:rows], "target": labels[:rows]}
    return bits(client.compute("cross_entropy", arguments, wrt=["input"]))


def half_sent(channel, chance):
    """It is cancelled, cut short, or left for the server to give up on."""
    messages = queue.Queue()
    for message in (put_header("half", 1 << 20), chunk(bytes(1000))):
        messages.put(message)
    call = channel.stream_stream(SERVICE + "PutTensorStream")(iter(messages.get, None), 60)
    chance.choice([call.cancel, lambda: messages.put(None), lambda: None])()
    code = call.code()
    messages.put(None)
    return code.name


def test_every_call_is_answered_rightly_or_refused_clearly_and_nothing_stays_reserved():
    with (
        Server(*FLAGS, "--buffer_limit=64MiB", "--stall_timeout=2s", "--log_level=error") as server,
        server.connect() as calm,
    ):
        expected = {rows: loss(calm, rows) for rows in (4, 320)}
        end, before = time.monotonic() + SECONDS, server.peak_memory()

        def attempt(kind, client, hasty, channel, chance):
            if kind == "half":
                return half_sent(channel, chance)
            rows = chance.choice(list(expected))
            try:
                result = loss(hasty if kind == "hasty" else client, rows, LABELS - (kind == "bad"))
            except lossd.Error as error:
                # gRPC's own refusal, when the buffers for arriving messages are full.
                is_reset = error.reason == "RESOURCE_EXHAUSTED" and "--buffer_limit" in str(error)
                return "OVERLOADED" if is_reset else error.reason
            return "right" if result == expected[rows] else "wrong"

        def misbehave(seed):
            chance, seen = random.Random(seed), collections.Counter()
            with (
                server.connect() as client,
                server.connect(timeout=0.005) as hasty,
                grpc.insecure_channel(server.address) as channel,
            ):
                while time.monotonic() < end:
                    (kind,) = chance.choices(["good", "bad", "hasty", "half"], [10, 3, 3, 1])
                    seen[kind, attempt(kind, client, hasty, channel, chance)] += 1
            return seen

        with ThreadPoolExecutor(CLIENTS) as threads:
            running = [threads.submit(misbehave, seed) for seed in range(CLIENTS)]
            while time.monotonic() < end:
                assert all(d.memory_used <= 8 << 20 for d in calm.describe().devices.values())
            seen = sum((each.result() for each in running), collections.Counter())

        allowed = {
            "good": {"right", "OVERLOADED"},
            "bad": {"INDEX_OUT_OF_RANGE", "OVERLOADED"},
            "hasty": {"right", "OVERLOADED", "DEADLINE_EXCEEDED"},
            "half": {"CANCELLED", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"},
        }
        assert [(kind, how) for kind, how in seen if how not in allowed[kind]] == []
        assert {kind for kind, _ in seen} == set(allowed)
        assert seen["good", "right"] > 0
        assert SANITIZED or server.peak_memory() - before < (2 * 8 + 64) << 20
        eventually(lambda: memory_used(calm) == 0)
        eventually(lambda: not any(d.active_calls for d in calm.describe().devices.values()))
        assert (calm.list(), loss(calm, 320)) == ([], expected[320])
