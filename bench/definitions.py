"""Every op in plain PyTorch: the benchmark's peer, and in float64 the tests' judge."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def reduce(losses: Tensor, reduction: str, count: Tensor | int) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() / (count if reduction == "mean" else 1)


def logits_of(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None = None,
    linear: Callable[..., Tensor] = F.linear,
    normalize: bool = False,
    logit_scale: float = 1,
    softcap: float | None = None,
    bend: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    if normalize:
        input, linear_weight = F.normalize(input, dim=-1), F.normalize(linear_weight, dim=-1)
    logits = linear(input, linear_weight, None if bend else linear_bias)
    if bend:
        logits = bend(logits) if linear_bias is None else bend(logits) + linear_bias
    if softcap is not None:
        return softcap * (logits * (logit_scale / softcap)).tanh()
    return logits if logit_scale == 1 else logits * logit_scale


def with_margin(cosines: Tensor, target: Tensor, arc: float, offset: float) -> Tensor:
    index = target.clamp(min=0).unsqueeze(-1)
    cosine = cosines.gather(-1, index)
    sine = (1 - cosine.square()).clamp(min=1e-30).sqrt()
    turned = cosine * math.cos(arc) - sine * math.sin(arc)
    bent = torch.where(cosine >= -math.cos(arc), turned, cosine - arc * math.sin(arc))
    return cosines.scatter(-1, index, bent - offset)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    linear: Callable[..., Tensor] = F.linear,
    normalize: bool = False,
    arc_margin: float = 0,
    cos_margin: float = 0,
    logit_scale: float = 1,
    softcap: float | None = None,
    z_loss: float = 0,
    **rest: Any,
) -> Tensor:
    def bend(cosines: Tensor) -> Tensor:
        return with_margin(cosines, target, arc_margin, cos_margin)

    shaping = normalize, logit_scale, softcap, bend if arc_margin or cos_margin else None
    logits = logits_of(input, linear_weight, linear_bias, linear, *shaping)
    logits, labels = logits.reshape(-1, len(linear_weight)), target.flatten()
    loss = F.cross_entropy(logits, labels, **rest)
    reduction = rest.get("reduction", "mean")
    if z_loss:
        kept, weight = labels != rest.get("ignore_index", -100), rest.get("weight")
        count = kept.sum() if weight is None else weight[labels[kept]].sum()
        loss = loss + reduce(z_loss * logits.logsumexp(-1).square() * kept, reduction, count)
    return loss.reshape(target.shape) if reduction == "none" else loss


def _expected(log_probs: Tensor, values: Tensor) -> Tensor:
    return (log_probs.exp() * values).sum(-1)


def linear_log_probs(
    input: Tensor, linear_weight: Tensor, target: Tensor, temperature: float = 1, **head: Any
) -> Tensor:
    logs = (logits_of(input, linear_weight, **head) / temperature).log_softmax(-1)
    picked = logs.gather(-1, target.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    both = torch.stack([picked, -_expected(logs, logs)], -1)
    return torch.where((target != -100).unsqueeze(-1), both, 0)


def linear_topk(input: Tensor, linear_weight: Tensor, k: int = 1, **head: Any) -> Tensor:
    return logits_of(input, linear_weight, **head).topk(k).values


def linear_kl_div(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    mask: Tensor | None = None,
    temperature: float = 1,
    reduction: str = "mean",
    linear: Callable[..., Tensor] = F.linear,
    beta: float = 0,
    **heads: Any,
) -> Tensor:
    own = {name: value for name, value in heads.items() if not name.startswith("teacher_")}
    other = {name.removeprefix("teacher_"): heads[name] for name in heads if name not in own}
    student = logits_of(input, linear_weight, linear=linear, **own)
    teacher = logits_of(teacher_input, teacher_weight, other.pop("bias", None), linear, **other)
    student = (student / temperature).log_softmax(-1)
    teacher = (teacher[..., : len(linear_weight)] / temperature).log_softmax(-1)
    if beta == 0:
        losses = _expected(teacher, teacher - student)
    elif beta == 1:
        losses = _expected(student, student - teacher)
    else:
        mixed = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
        losses = beta * _expected(teacher, teacher - mixed)
        losses = losses + (1 - beta) * _expected(student, student - mixed)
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
        linear_log_probs,
        linear_topk,
        batch_hard_triplet_loss,
    ]
    return {function.__name__: function for function in own}.get(op) or getattr(F, op)
