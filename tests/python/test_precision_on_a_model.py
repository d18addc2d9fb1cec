"""`high` and `medium` on distilgpt2's hidden states, against float64 and PyTorch's bfloat16."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness import ROOT

pytestmark = pytest.mark.once

MODEL = "distilbert/distilgpt2"
TOKENS = 256


@pytest.fixture(scope="module")
def model():
    """Its head's weight, and the hidden states and next tokens of each page of a text."""
    text = " ".join((ROOT / "LICENSE").read_text().split())
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    pages = ids.unfold(0, TOKENS + 1, TOKENS)
    network = AutoModelForCausalLM.from_pretrained(MODEL).eval().requires_grad_(False)
    hidden = network.transformer(pages[:, :-1]).last_hidden_state
    return network.lm_head.weight.detach(), hidden, pages[:, 1:]


def results_of(losses_of, hidden, weight, dtype):
    hidden, weight = (t.to(dtype).clone().requires_grad_() for t in (hidden, weight))
    losses = losses_of(hidden, weight)
    return [t.double() for t in (losses, *torch.autograd.grad(losses.sum(), (hidden, weight)))]


def in_bfloat16(hidden, weight, target):
    """As transformers has it, with a float32 softmax. Autograd would do the same products on
    transposed views, which takes minutes on a CPU that has no bfloat16."""
    logits = F.linear(hidden, weight).requires_grad_()
    losses = F.cross_entropy(logits.float(), target, reduction="none")
    (grad,) = torch.autograd.grad(losses.sum(), logits)
    products = (grad, weight.T), (grad.T, hidden.T)
    return [losses, *(F.linear(a.contiguous(), b.contiguous()) for a, b in products)]


def test_medium_is_about_as_good_as_bfloat16_and_high_far_better(lt, model):
    weight, hidden, target = model[0], model[1][0], model[2][0]

    def in_float64(x, w):
        return F.cross_entropy(x @ w.T, target, reduction="none")

    truth = results_of(in_float64, hidden, weight, torch.float64)

    def errors(results):
        return [(a - b).square().mean().sqrt().item() for a, b in zip(results, truth, strict=True)]

    def ours(precision):
        def losses_of(x, w):
            return lt.functional.linear_cross_entropy(
                x, w, target, reduction="none", precision=precision
            )

        return results_of(losses_of, hidden, weight, torch.float32)

    theirs = errors(in_bfloat16(hidden.bfloat16(), weight.bfloat16(), target))
    high, medium = ours("high"), errors(ours("medium"))
    figures = {"bfloat16": theirs, "medium": medium, "high": errors(high)}
    for name, each in (figures | {"highest": errors(ours("highest"))}).items():
        print(name, "losses {:.1e}, input's gradient {:.1e}, weight's {:.1e}".format(*each))
    assert medium[0] <= theirs[0]
    assert medium[1] <= theirs[1]
    assert medium[2] <= 2 * theirs[2]
    assert (high[0] - truth[0]).abs().max() < 1e-3


@pytest.mark.slow
def test_200_steps_at_medium_end_within_a_hundredth_of_the_loss_at_highest(lt, model):
    weight, hidden, target = model[0], model[1].flatten(0, 1), model[2].flatten()

    def train(precision):
        head = lt.nn.LinearCrossEntropyLoss.from_pretrained(weight, freeze=False)
        optimizer = lt.optim.AdamW(head.parameters(), lr=1e-4)
        batches = torch.randint(len(target), (200, 128), generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            before = head(hidden, target).item()
        head.precision = precision
        for batch in batches:
            optimizer.zero_grad()
            head(hidden[batch], target[batch]).backward()
            optimizer.step()
        head.precision = "highest"
        with torch.no_grad():
            after = head(hidden, target).item()
        print(f"{precision}: from {before:.4f} to {after:.4f}")
        assert after < 0.75 * before
        return after

    assert train("medium") == pytest.approx(train("highest"), rel=0.01)
