"""Functions of a linear layer's logits, which never exist whole."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lossd._calls import Call, OnMismatch
from lossd._errors import local_error
from lossd._placed import on
from lossd.torch._autograd import Argument, call, call_without_gradient


class LogProbs(NamedTuple):
    log_probs: Tensor
    entropy: Tensor


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@dataclass(frozen=True)
class Formula:
    """What linear_cross_entropy adds to PyTorch's."""

    normalize: bool = False
    arc_margin: float = 0.0
    cos_margin: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0

    def check_is_plain(self, case: str) -> None:
        plain = vars(Formula())
        for name in (name for name, value in vars(self).items() if value != plain[name]):
            message = f"'{name}' is set, but {case}."
            fix = "pass a class index for each row, and no out_features; or leave it out."
            raise local_error("INVALID_OPTION", [name], message, fix)


def linear_cross_entropy(
    input: Argument,
    linear_weight: Argument,
    target: Argument,
    *,
    linear_bias: Argument | None = None,
    weight: Argument | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    normalize: bool = False,
    arc_margin: float = 0.0,
    cos_margin: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    precision: str = "highest",
    max_workspace_bytes: int | None = None,
    device: object = None,
    on_mismatch: OnMismatch = "error",
) -> Tensor:
    """The cross entropy of a linear layer's logits. Against class indices they never exist whole.

    The server chooses its own chunks, so `options` has no effect.
    """
    layer = on(None, linear_weight).value
    out_features = tuple(layer.shape[1:-1]) if isinstance(layer, Tensor) else ()
    if out_features:
        linear_weight = _flattened(linear_weight, -2)
        linear_bias = None if linear_bias is None else _flattened(linear_bias, -1)
    return flat_cross_entropy(
        input,
        linear_weight,
        target,
        linear_bias,
        weight,
        out_features=out_features,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        formula=Formula(normalize, arc_margin, cos_margin, logit_scale, softcap, z_loss),
        precision=precision,
        max_workspace_bytes=max_workspace_bytes,
        device=device,
        on_mismatch=on_mismatch,
    )


def _flattened(argument: Argument, last_axis: int) -> Argument:
    placed: Any = on(None, argument)
    return on(placed.device, placed.value.flatten(0, last_axis), origin=placed.origin)


def flat_cross_entropy(
    input: Argument,
    linear_weight: Argument,
    target: Argument,
    linear_bias: Argument | None,
    weight: Argument | None,
    *,
    out_features: tuple[int, ...],
    reduction: str,
    ignore_index: int | None,
    label_smoothing: float,
    formula: Formula,
    precision: str,
    max_workspace_bytes: int | None,
    device: object,
    on_mismatch: OnMismatch,
) -> Tensor:
    """`linear_weight` is a matrix, with a row for each class and place in `out_features`."""
    options = {
        "ignore_index": -100 if ignore_index is None else ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
    }
    has_probabilities = _is_like_logits(target, input, linear_weight, out_features)
    if has_probabilities and ignore_index is not None:
        message = "'ignore_index' is set, but 'target' holds probabilities."
        raise local_error("INVALID_OPTION", ["ignore_index"], message, "leave it out.")
    if has_probabilities or out_features:
        formula.check_is_plain(
            "there are out_features" if out_features else "'target' holds probabilities"
        )
        layer = {"input": input, "weight": linear_weight, "bias": linear_bias}
        logits = call("linear", layer, {"precision": precision}, device, on_mismatch)
        rows = logits.shape[:-1]
        # The classes must be on the axis after the rows.
        is_flattened = len(rows) > 1 and not out_features
        if is_flattened:
            logits, target = logits.flatten(0, -2), _flattened(target, -2)
        logits = torch.unflatten(logits, -1, (-1, *out_features)) if out_features else logits
        arguments = {"input": logits, "target": target, "weight": weight}
        losses = call("cross_entropy", arguments, options, device, on_mismatch)
        return losses.view(rows) if is_flattened and losses.dim() else losses
    fused = {
        "input": input,
        "linear_weight": linear_weight,
        "target": target,
        "linear_bias": linear_bias,
        "weight": weight,
    }
    options |= {"precision": precision, "max_workspace_bytes": max_workspace_bytes}
    return call("linear_cross_entropy", fused, options | vars(formula), device, on_mismatch)


def _is_like_logits(
    target: Argument, input: Argument, linear_weight: Argument, out_features: tuple[int, ...]
) -> bool:
    targets, inputs, weights = (
        tuple(getattr(on(None, each).value, "shape", ())) for each in (target, input, linear_weight)
    )
    if not weights:
        return False
    return targets == (*inputs[:-1], weights[0] // max(1, math.prod(out_features)), *out_features)


def linear_kl_div(
    input: Argument,
    linear_weight: Argument,
    teacher_input: Argument,
    teacher_weight: Argument,
    mask: Argument | None = None,
    *,
    linear_bias: Argument | None = None,
    teacher_bias: Argument | None = None,
    temperature: float = 1.0,
    beta: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    reduction: str = "mean",
    precision: str = "highest",
    max_workspace_bytes: int | None = None,
    device: object = None,
    on_mismatch: OnMismatch = "error",
) -> Tensor:
    """A divergence for each row, of two linear layers' logits over `temperature`.

    With beta=0 it is KL(teacher || student), with 1 the reverse, and between them Jensen-Shannon's.
    """
    arguments = {
        "input": input,
        "linear_weight": linear_weight,
        "teacher_input": teacher_input,
        "teacher_weight": teacher_weight,
        "mask": mask,
        "linear_bias": linear_bias,
        "teacher_bias": teacher_bias,
    }
    options = {
        "temperature": temperature,
        "beta": beta,
        "logit_scale": logit_scale,
        "softcap": softcap,
        "teacher_logit_scale": teacher_logit_scale,
        "teacher_softcap": teacher_softcap,
        "reduction": reduction,
        "precision": precision,
        "max_workspace_bytes": max_workspace_bytes,
    }
    return call("linear_kl_div", arguments, options, device, on_mismatch)


def linear_log_probs(
    input: Argument,
    linear_weight: Argument,
    target: Argument,
    *,
    linear_bias: Argument | None = None,
    ignore_index: int = -100,
    temperature: float = 1.0,
    normalize: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    precision: str = "highest",
    max_workspace_bytes: int | None = None,
    device: object = None,
    on_mismatch: OnMismatch = "error",
) -> LogProbs:
    """For each row, the log-probability of its target, and the entropy. Both have gradients."""
    arguments = {
        "input": input,
        "linear_weight": linear_weight,
        "target": target,
        "linear_bias": linear_bias,
    }
    options = {
        "ignore_index": ignore_index,
        "temperature": temperature,
        "normalize": normalize,
        "logit_scale": logit_scale,
        "softcap": softcap,
        "precision": precision,
        "max_workspace_bytes": max_workspace_bytes,
    }
    both = call("linear_log_probs", arguments, options, device, on_mismatch)
    return LogProbs(
        *(each.clone(memory_format=torch.contiguous_format) for each in both.unbind(-1))
    )


def linear_topk(
    input: Argument,
    linear_weight: Argument,
    linear_bias: Argument | None = None,
    *,
    k: int = 1,
    normalize: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    precision: str = "highest",
    max_workspace_bytes: int | None = None,
    device: object = None,
    on_mismatch: OnMismatch = "error",
) -> TopK:
    """Each row's k largest logits, and their classes. The lower wins a tie. It has no gradient."""
    arguments = {"input": input, "linear_weight": linear_weight, "linear_bias": linear_bias}
    options = {
        "k": k,
        "normalize": normalize,
        "logit_scale": logit_scale,
        "softcap": softcap,
        "precision": precision,
        "max_workspace_bytes": max_workspace_bytes,
    }
    values, extras = call_without_gradient(
        Call("linear_topk", arguments, options, device=device, on_mismatch=on_mismatch)
    )
    return TopK(values, extras["classes"])
