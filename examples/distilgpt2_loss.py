"""Sends distilgpt2's logits for a page of text, and compares the loss and gradient with PyTorch's.

Usage: distilgpt2_loss.py ADDRESS. It downloads the model from huggingface.co.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lossd
import lossd.torch as lt

MODEL = "distilbert/distilgpt2"
TOKENS = 512


def relative_error(actual: torch.Tensor, exact: torch.Tensor) -> float:
    return float((actual - exact).abs().max().item() / exact.abs().max().item())


def main(address: str) -> int:
    text = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL)
    ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=TOKENS).input_ids
    theirs = model.eval()(ids, labels=ids)
    (their_grad,) = torch.autograd.grad(theirs.loss, theirs.logits)

    logits = theirs.logits.detach().requires_grad_()
    with lossd.connect(address) as client:
        lt.set_client(client)
        # Each position predicts the next token.
        loss = lt.functional.cross_entropy(logits[0, :-1], ids[0, 1:])
        (grad,) = torch.autograd.grad(loss, logits)

    # Both sides round, so PyTorch in float64 is the judge of how near they can be.
    wide = logits.double()
    exact_loss = torch.nn.functional.cross_entropy(wide[0, :-1], ids[0, 1:])
    (exact_grad,) = torch.autograd.grad(exact_loss, wide)

    print(f"logits {list(logits.shape)}; errors are relative to PyTorch in float64")
    errors = {}
    for name, value, gradient in [("transformers", theirs.loss, their_grad), ("lossd", loss, grad)]:
        errors[name] = relative_error(value, exact_loss), relative_error(gradient, exact_grad)
        print(f"{name:13} loss {value.item():.7f}", end="  ")
        print("error of loss {:.1e}, of gradient {:.1e}".format(*errors[name]))
    agrees = relative_error(loss, theirs.loss) <= 1e-5 and all(e <= 1e-6 for e in errors["lossd"])
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
