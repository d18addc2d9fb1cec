"""A re-identification head on scikit-learn's digits, each digit standing for one identity.

The backbone is local. The ArcFace classifier is sharded over the server's devices, and is trained
there. Then each held-out image searches a gallery of the others, which is on the server too.

Usage: reid.py ADDRESS
"""

import sys
from collections.abc import Iterator

import torch
from sklearn.datasets import load_digits
from torch import Tensor

import lossd
import lossd.torch as lt

STEPS = 300
BATCH = 64
IDENTITIES = 10_000  # Only ten have images. A shard holds whole blocks of 4,096.


class ReID(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = torch.nn.Sequential(
            torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 32)
        )
        self.head = lt.nn.LinearCrossEntropyLoss(
            32, IDENTITIES, normalize=True, arc_margin=0.3, logit_scale=16, sharded=True
        )
        self.triplet = lt.nn.BatchHardTripletLoss(margin=0.3)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        features = self.backbone(images)
        loss: Tensor = self.head(features, labels) + self.triplet(features, labels)
        return loss


def split_digits() -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Images and labels to train on, and a shuffled fifth that is held out."""
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.data / 16, dtype=torch.float32)[order]
    labels = torch.tensor(digits.target)[order]
    held_out = len(labels) // 5
    return (images[held_out:], labels[held_out:]), (images[:held_out], labels[:held_out])


def batches(images: Tensor, labels: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(1)
    for _ in range(count):
        chosen = torch.randperm(len(labels), generator=generator)[:BATCH]
        yield images[chosen], labels[chosen]


def main(address: str) -> None:
    (images, labels), (test_images, test_labels) = split_digits()
    with lossd.connect(address) as client:
        lt.set_client(client)
        torch.manual_seed(0)
        model = ReID()
        optimizer = lt.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        for step, batch in enumerate(batches(images, labels, STEPS)):
            optimizer.zero_grad()
            loss = model(*batch)
            loss.backward()
            optimizer.step()
            if step % 50 == 0:
                print(f"step {step:3}  loss {loss.item():.4f}")
        with torch.no_grad():
            queries = model.backbone(test_images)
            gallery = client.put(None, model.backbone(images), sharded=True)
        predicted = model.head.predict(queries)
        nearest = lt.functional.linear_topk(queries, gallery, k=5, normalize=True).indices
    hits = labels[nearest] == test_labels[:, None]
    print(f"held-out accuracy {(predicted == test_labels).float().mean():.1%}")
    print(f"rank-1 {hits[:, 0].float().mean():.1%}  rank-5 {hits.any(1).float().mean():.1%}")


if __name__ == "__main__":
    main(sys.argv[1])
