"""Three jobs go through random events, and always have the bits that a simple model predicts."""

import contextlib
import random
import signal

import numpy as np
import pytest

from harness import Server, eventually, killed_after
from test_keeping import STOP_SIGNALS, serve
from trainers import backward

pytestmark = pytest.mark.once

OPTIMIZERS = {"default": "adamw", "a": "adagrad", "b": "rowwise_adagrad"}
EVENTS = {"step": 8, "save": 4, "restore": 4, "discard": 1, "delete": 1, "kill_client": 1}


def step(client, optimizer, row):
    (table,) = client.list() or [client.create("table", (6, 3), init="normal", seed=1)]
    group = client.join_group([table], optimizer)
    backward(group, table, [row, 0])
    group.step(lr=0.1)


def state(client):
    def of(table):
        steps, tensors = table.optimizer_state()
        return (
            table.numpy().tobytes(),
            steps,
            {k: np.asarray(v).tobytes() for k, v in tensors.items()},
        )

    return [of(table) for table in client.list()]


class ModelJob:
    """A job's state is the rows that its steps took. Each event acts on the server and on this."""

    def __init__(self, name, chance):
        self.name, self.chance = name, chance
        self.rows = ()
        self.checkpoints = []  # Names and rows, oldest first.

    def add(self, name):
        others = [saved for saved in self.checkpoints if saved[0] == name]
        for saved in others[:-1] if name == "auto" else others:
            self.checkpoints.remove(saved)
        self.checkpoints.append((name, self.rows))

    def step(self, server, client):
        self.rows += (self.chance.randrange(6),)
        step(client, OPTIMIZERS[self.name], self.rows[-1])

    def save(self, server, client):
        if self.rows:
            self.add(client.checkpoints.save(self.chance.choice(["x", "y", None])).name)

    def restore(self, server, client):
        if whole := [index for index, (_, rows) in enumerate(self.checkpoints) if rows]:
            index = self.chance.choice(whole)
            client.checkpoints.restore(client.checkpoints.list()[index].folder)
            self.rows = self.checkpoints[index][1]
            if index != len(self.checkpoints) - 1:
                self.add("restored")

    def discard(self, server, client):
        if len(self.checkpoints) > 1:
            index = self.chance.randrange(len(self.checkpoints) - 1)
            client.checkpoints.delete(client.checkpoints.list()[index].folder)
            del self.checkpoints[index]

    def delete(self, server, client):
        if self.rows:
            client.delete_job()
            self.rows = ()
            if self.checkpoints:
                self.add("deleted")

    def kill_client(self, server, client):
        if self.rows:
            code = f"t = Trainer(client, optimizer={OPTIMIZERS[self.name]!r}); t.backward()"
            with killed_after(server, code, self.name) as child:
                pass
            eventually(lambda: f"pid {child.pid} " not in str(client.jobs()[self.name].clients))

    def restart(self, client, crashed):
        newest = self.checkpoints[-1][1] if self.checkpoints else ()
        if crashed:
            self.rows = newest
        elif self.rows != newest or (self.rows and self.has_one_more(client)):
            self.add("auto")

    def has_one_more(self, client):
        """A stop may also save what has been restored or joined, and not changed."""
        return client.checkpoints.list()[-1].folder != self.newest_folder

    def check(self, client, predict):
        listed = client.checkpoints.list()
        assert [saved.name for saved in listed] == [name for name, _ in self.checkpoints]
        assert state(client) == predict(OPTIMIZERS[self.name], self.rows)
        self.newest_folder = listed[-1].folder if listed else None


@pytest.fixture(scope="module")
def predict():
    """Replays the steps on a server where nothing else happens."""
    known = {}

    def replay(optimizer, rows):
        if (optimizer, rows) not in known:
            for row in rows:
                step(client, optimizer, row)
            known[optimizer, rows] = state(client)
            for table in client.list():
                table.delete()
        return known[optimizer, rows]

    with Server() as server, server.connect() as client:
        yield replay


@pytest.mark.parametrize("seed", range(2))
def test_three_jobs_have_the_predicted_bits_after_each_event(tmp_path, predict, seed):
    chance = random.Random(seed)
    jobs = [ModelJob(name, chance) for name in OPTIMIZERS]
    stops = [signal.Signals[name] for name in [*STOP_SIGNALS, "SIGKILL", "SIGKILL", "SIGKILL"]]
    chance.shuffle(stops)
    crashed = False
    for stop in [*stops, signal.SIGTERM]:
        status = -9 if stop == signal.SIGKILL else 0
        with (
            serve(tmp_path, "--lease_grace=50ms", status=status) as server,
            contextlib.ExitStack() as stack,
        ):
            clients = {job: stack.enter_context(server.connect(job=job.name)) for job in jobs}
            for job, client in clients.items():
                job.restart(client, crashed)
                job.check(client, predict)
            for event in chance.choices(list(EVENTS), list(EVENTS.values()), k=15):
                actor = chance.choice(jobs)
                getattr(actor, event)(server, clients[actor])
                for job, client in clients.items():
                    job.check(client, predict)
            if status == 0 and chance.random() < 0.5:
                server.process.send_signal(stop)  # With its clients still there.
            else:
                stack.close()
                server.process.send_signal(stop)
            server.process.wait(30)
        crashed = status != 0
