"""Every module with weights, as release 0.1 and this one spell it.

With 0.1's client on PYTHONPATH, `released_models.py ADDRESS FILE` makes
tests/data/state-dicts-0.1.pt.
"""

import sys

import torch

import lossd
import lossd.torch as lt

OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9},
    "Adagrad": {"lr": 0.1},
    "RowwiseAdagrad": {"lr": 0.1},
    "AdamW": {"lr": 0.1},
}


class Model(torch.nn.Module):
    def __init__(self, *, is_released=False, bias=True):
        super().__init__()
        classes = {"class_weight" if is_released else "weight": torch.rand(7)}
        self.table = lt.nn.Embedding(7, 3, sparse=True, dtype=torch.bfloat16)
        self.bag = lt.nn.EmbeddingBag(7, 3, sparse=True)
        self.bags = lt.nn.EmbeddingBagCollection({"items": (7, 3)}, sparse=True)
        self.layer = lt.nn.Linear(3, 3)
        self.head = lt.nn.LinearCrossEntropyLoss(3, 7, bias=bias, **classes)
        self.student = lt.nn.LinearKLDivLoss(3, 7, torch.rand(7, 3))
        self.criterion = lt.nn.CrossEntropyLoss(torch.rand(3))

    def forward(self, step):
        ids = torch.tensor([[step, 1], [2, step + 1]])
        features = (
            self.table(ids[:, 0]).float() + self.bag(ids) + self.bags({"items": ids})["items"]
        )
        hidden = self.layer(features)
        losses = self.head(hidden, ids[:, 1]) + self.student(hidden, features.detach())
        return losses + self.criterion(hidden, torch.tensor([0, 2]))


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()


if __name__ == "__main__":
    lt.set_client(lossd.connect(sys.argv[1]))
    torch.manual_seed(0)
    runs = {}
    for name, options in OPTIMIZERS.items():
        model = Model(is_released=True)
        optimizer = getattr(lt.optim, name)(model.parameters(), **options)
        train(model, optimizer, range(3))
        runs[name] = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        train(model, optimizer, range(3, 5))
        runs[name]["two steps later"] = [parameter.pull() for parameter in model.parameters()]
    torch.save(runs, sys.argv[2])
