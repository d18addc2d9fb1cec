"""Small trainers, for the tests of jobs and of what a server keeps."""

import numpy as np

import lossd


def backward(group, table, rows=(1, 2)):
    call = lossd.Call(
        "embedding", {"input": np.array(rows), "weight": table}, accumulate=["weight"]
    )
    group.backward([call])


class Trainer:
    """Each step takes exactly 1 from rows 1 and 2 of a table of zeros."""

    def __init__(self, client, name="table", shape=(4, 2), optimizer="sgd", **keywords):
        exists = name in [resident.name for resident in client.list()]
        self.table = client.get(name) if exists else client.create(name, shape, **keywords)
        self.group = client.join_group([self.table], optimizer)

    def backward(self):
        backward(self.group, self.table)

    def step(self, times=1):
        for _ in range(times):
            self.backward()
            self.group.step(lr=1)
        return self


def steps_in(client, name="table"):
    return -client.get(name).numpy()[1, 0]
