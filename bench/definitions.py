"""Every op in plain PyTorch: the benchmark's peer, and in float64 the tests' judge."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def reduce(losses: Tensor, reduction: str, count: Tensor | int) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() / (count if reduction == "mean" else 1)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    linear: Callable[..., Tensor] = F.linear,
    **rest: Any,
) -> Tensor:
    logits = linear(input, linear_weight, linear_bias)
    loss = F.cross_entropy(logits.reshape(-1, len(linear_weight)), target.flatten(), **rest)
    return loss.reshape(target.shape) if rest.get("reduction") == "none" else loss


def linear_kl_div(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    mask: Tensor | None = None,
    temperature: float = 1,
    reduction: str = "mean",
    linear: Callable[..., Tensor] = F.linear,
) -> Tensor:
    student = (linear(input, linear_weight) / temperature).log_softmax(-1)
    teacher = (linear(teacher_input, teacher_weight) / temperature).log_softmax(-1)
    losses = F.kl_div(student, teacher, reduction="none", log_target=True).sum(-1)
    if mask is None:
        return reduce(losses, reduction, losses.numel())
    return reduce(losses * mask, reduction, mask.sum())


def batch_hard_triplet_loss(
    input: Tensor, target: Tensor, margin: float = 0.3, reduction: str = "mean"
) -> Tensor:
    distances = (input[:, None] - input).square().sum(-1).clamp(min=1e-12).sqrt()
    same = target[:, None] == target
    farthest = distances.masked_fill(~same, -torch.inf).max(1).values
    nearest = distances.masked_fill(same, torch.inf).min(1).values
    return reduce((farthest - nearest + margin).clamp(min=0), reduction, len(input))


def function_of(op: str) -> Callable[..., Tensor]:
    own: list[Callable[..., Tensor]] = [
        linear_cross_entropy,
        linear_kl_div,
        batch_hard_triplet_loss,
    ]
    return {function.__name__: function for function in own}.get(op) or getattr(F, op)
