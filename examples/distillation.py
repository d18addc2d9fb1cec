"""Distils gpt2 into distilgpt2 by reverse KL, on a few pages of the Apache licence.

Both heads are on the server, and neither model's logits ever exist whole.

Usage: distillation.py ADDRESS
"""

import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lossd
import lossd.torch as lt
from lossd.transformers import offload

STUDENT, TEACHER = "distilbert/distilgpt2", "openai-community/gpt2"
STEPS = 6


def load(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name).eval()  # type: ignore[no-untyped-call]


def pages() -> torch.Tensor:
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    tokenizer: Any = AutoTokenizer.from_pretrained(STUDENT)
    ids: torch.Tensor = tokenizer(
        text, return_tensors="pt", truncation=True, max_length=128
    ).input_ids
    return ids.view(2, -1)


def reverse_kl(student: Any, teacher: Any, ids: torch.Tensor) -> torch.Tensor:
    hidden, teacher_hidden = (
        model.base_model(ids).last_hidden_state for model in (student, teacher)
    )
    return lt.functional.linear_kl_div(
        hidden, student.lm_head.weight, teacher_hidden, teacher.lm_head.weight, beta=1
    )


def main(address: str) -> None:
    with lossd.connect(address) as client:
        student = offload(load(STUDENT), client)
        # A call's weights must be on one device.
        teacher = offload(load(TEACHER), device=student.lm_head.weight.resident.device)
        teacher.requires_grad_(False)
        optimizer = lt.optim.AdamW(student.parameters(), lr=5e-5)
        ids = pages()
        for step in range(STEPS):
            optimizer.zero_grad()
            loss = reverse_kl(student, teacher, ids)
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            print(f"step {step}  loss {loss.item():.4f}")


if __name__ == "__main__":
    main(sys.argv[1])
