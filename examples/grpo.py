"""One step of GRPO on distilgpt2, which is rewarded for short words.

It samples a group of answers, and moves towards those that beat the group's mean.

Usage: grpo.py ADDRESS
"""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import lossd
import lossd.torch as lt
from lossd.transformers import offload

MODEL = "distilbert/distilgpt2"
GROUP, LENGTH = 8, 12
TEMPERATURE = 0.9
CLIP = 0.2
ENTROPY_BONUS = 0.01


def score(model: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probability of each token of the answers, and the entropy where it was drawn."""
    hidden = model.base_model(ids).last_hidden_state[:, -LENGTH - 1 : -1]
    return lt.functional.linear_log_probs(
        hidden, model.lm_head.weight, ids[:, -LENGTH:], temperature=TEMPERATURE
    )


def objective(log_probs: Tensor, entropy: Tensor, old: Tensor, advantages: Tensor) -> Tensor:
    ratios = (log_probs - old).exp()
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return (gains + ENTROPY_BONUS * entropy).mean()


def main(address: str) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    with lossd.connect(address) as client:
        model: Any = offload(AutoModelForCausalLM.from_pretrained(MODEL), client)
        optimizer = lt.optim.AdamW(model.parameters(), lr=1e-5)
        torch.manual_seed(0)
        ids = model.generate(
            **tokenizer(["The best thing about winter is"] * GROUP, return_tensors="pt"),
            do_sample=True,
            temperature=TEMPERATURE,
            top_k=0,
            min_new_tokens=LENGTH,
            max_new_tokens=LENGTH,
            pad_token_id=tokenizer.eos_token_id,
        )
        rewards = torch.tensor([[-float(len(text))] for text in tokenizer.batch_decode(ids)])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)

        log_probs, entropy = score(model, ids)
        old = log_probs.detach()
        before = objective(log_probs, entropy, old, advantages)
        (-before).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        with torch.no_grad():
            after = objective(*score(model, ids), old, advantages)
    print(f"objective {before.item():.4f} before the step, and {after.item():.4f} after it")


if __name__ == "__main__":
    main(sys.argv[1])
