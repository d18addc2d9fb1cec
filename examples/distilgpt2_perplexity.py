"""distilgpt2's perplexity on a page of text, with its head resident on the server.

Only hidden states travel: 3 KB for each token, where its logits would be 200 KB.

Usage: distilgpt2_perplexity.py ADDRESS. It downloads the model from huggingface.co.
"""

import math
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lossd
import lossd.torch as lt

MODEL = "distilbert/distilgpt2"
TOKENS = 256


@torch.no_grad()
def main(address: str) -> int:
    text = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL)
    ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=TOKENS).input_ids
    theirs = math.exp(model.eval()(ids, labels=ids).loss.item())

    # Each position predicts the next token.
    hidden, labels = model.transformer(ids).last_hidden_state[0, :-1], ids[0, 1:]
    with lossd.connect(address) as client:
        lt.set_client(client)
        head = lt.nn.LinearCrossEntropyLoss.from_pretrained(model.lm_head.weight, reduction="none")
        losses = head(hidden, labels)
        alone = torch.stack(
            [head(state, label) for state, label in zip(hidden, labels, strict=True)]
        )

    ours = math.exp(losses.double().mean().item())
    same = int((alone.view(torch.int32) == losses.view(torch.int32)).sum())
    print(f"perplexity: transformers {theirs:.5f}, lossd {ours:.5f}")
    print(f"{same} of {len(labels)} tokens have the same bits alone as in the batch")
    return 0 if math.isclose(ours, theirs, rel_tol=1e-4) and same == len(labels) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
