"""A small model of the licence's bytes, whose table and head are one weight on the server.

Usage: language_model.py ADDRESS
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

import lossd
import lossd.torch as lt

STEPS = 150
BATCH, LENGTH, WIDTH = 16, 32, 64


class LanguageModel(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = lt.nn.Embedding(256, WIDTH, std=0.3)
        self.body = torch.nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.head = lt.nn.LinearCrossEntropyLoss.from_pretrained(
            self.table.weight, reduction="none"
        )

    def forward(self, tokens: Tensor, following: Tensor, weights: Tensor) -> Tensor:
        losses: Tensor = self.head(self.body(self.table(tokens))[0], following)
        return (losses * weights).sum() / weights.sum()


def batches(count: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Tokens, those that follow them, and each one's weight in the loss."""
    licence = (Path(__file__).parent.parent / "LICENSE").read_bytes()
    text = torch.tensor(list(b" ".join(licence.split())))
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        starts = torch.randint(len(text) - LENGTH, (BATCH, 1), generator=generator)
        window = text[starts + torch.arange(LENGTH + 1)]
        following = window[:, 1:]
        yield window[:, :-1], following, torch.where(following == ord(" "), 0.2, 1.0)


def main(address: str) -> None:
    with lossd.connect(address) as client:
        lt.set_client(client)
        torch.manual_seed(0)
        model = LanguageModel()
        optimizer = lt.optim.AdamW(model.parameters(), lr=0.02)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        for step, batch in enumerate(batches(STEPS), 1):
            optimizer.zero_grad()
            loss = model(*batch)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            if step == 1 or step % 25 == 0:
                print(f"step {step:3}  loss {loss.item():.4f}  gradient norm {norm:.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
