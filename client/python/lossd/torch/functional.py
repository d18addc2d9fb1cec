"""Functions with the signatures of torch.nn.functional.

An argument is a tensor, a lossd.Resident, or either in `lossd.on`. A tensor's own device only says
where the result returns. Each function also takes `device`, which names the server's device that
must run it, and `on_mismatch`.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from lossd._calls import OnMismatch
from lossd.torch._autograd import Argument, call
from lossd.torch._head_functions import (
    linear_cross_entropy,
    linear_kl_div,
    linear_log_probs,
    linear_topk,
)
from lossd.torch._private import legacy_reduction

__all__ = [
    "batch_hard_triplet_loss",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "embedding",
    "embedding_bag",
    "embedding_bag_collection",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "lengths_to_offsets",
    "linear",
    "linear_cross_entropy",
    "linear_kl_div",
    "linear_log_probs",
    "linear_topk",
    "mse_loss",
    "nll_loss",
    "triplet_margin_loss",
]


def _reduction_of(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is None and reduce is None:
        return reduction
    return legacy_reduction(size_average, reduce)


def cross_entropy(
    input: Argument,
    target: Argument,
    weight: Argument | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    device: object = None,
    on_mismatch: OnMismatch = "error",
) -> Tensor:
    """Softmax cross entropy, against class indices or probabilities."""
    arguments = {"input": input, "target": target, "weight": weight}
    options = {
        "ignore_index": ignore_index,
        "reduction": _reduction_of(size_average, reduce, reduction),
        "label_smoothing": label_smoothing,
    }
    return call("cross_entropy", arguments, options, device, on_mismatch)


def kl_div(
    input: Argument,
    target: Argument,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
    *,
    device: object = None,
    on_mismatch: OnMismatch = "error",
) -> Tensor:
    """The Kullback-Leibler divergence, where `input` holds log-probabilities."""
    options = {
        "reduction": _reduction_of(size_average, reduce, reduction),
        "log_target": log_target,
    }
    return call("kl_div", {"input": input, "target": target}, options, device, on_mismatch)


def nll_loss(
    input: Argument,
    target: Argument,
    weight: Argument | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    device: object = None,
    on_mismatch: OnMismatch = "error",
) -> Tensor:
    """Minus the log-probability in `input` of each row's class."""
    arguments = {"input": input, "target": target, "weight": weight}
    options = {
        "ignore_index": ignore_index,
        "reduction": _reduction_of(size_average, reduce, reduction),
    }
    return call("nll_loss", arguments, options, device, on_mismatch)


def binary_cross_entropy_with_logits(
    input: Argument,
    target: Argument,
    weight: Argument | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Argument | None = None,
    *,
    device: object = None,
    on_mismatch: OnMismatch = "error",
) -> Tensor:
    """The cross entropy of sigmoid(input) against the probabilities in `target`."""
    arguments = {"input": input, "target": target, "weight": weight, "pos_weight": pos_weight}
    options = {"reduction": _reduction_of(size_average, reduce, reduction)}
    return call("binary_cross_entropy_with_logits", arguments, options, device, on_mismatch)


def mse_loss(
    input: Argument,
    target: Argument,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Argument | None = None,
    *,
    device: object = None,
    on_mismatch: OnMismatch = "error",
) -> Tensor:
    """The squared error."""
    arguments = {"input": input, "target": target, "weight": weight}
    options = {"reduction": _reduction_of(size_average, reduce, reduction)}
    return call("mse_loss", arguments, options, device, on_mismatch)


def l1_loss(
    input: Argument,
    target: Argument,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Argument | None = None,
    *,
    device: object = None,
    on_mismatch: OnMismatch = "error",
) -> Tensor:
    """The absolute error."""
    arguments = {"input": input, "target": target, "weight": weight}
    options = {"reduction": _reduction_of(size_average, reduce, reduction)}
    return call("l1_loss", arguments, options, device, on_mismatch)


def huber_loss(
    input: Argument,
    target: Argument,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Argument | None = None,
    *,
    device: object = None,
    on_mismatch: OnMismatch = "error",
) -> Tensor:
    """Half the squared error up to `delta`, and linear beyond it."""
    arguments = {"input": input, "target": target, "weight": weight}
    return call(
        "huber_loss", arguments, {"reduction": reduction, "delta": delta}, device, on_mismatch
    )


def triplet_margin_loss(
    anchor: Argument,
    positive: Argument,
    negative: Argument,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    device: object = None,
    on_mismatch: OnMismatch = "error",
) -> Tensor:
    """How far each negative is from being `margin` farther than its positive."""
    arguments = {"anchor": anchor, "positive": positive, "negative": negative}
    options = {
        "margin": margin,
        "p": p,
        "eps": eps,
        "swap": swap,
        "reduction": _reduction_of(size_average, reduce, reduction),
    }
    return call("triplet_margin_loss", arguments, options, device, on_mismatch)


def batch_hard_triplet_loss(
    input: Argument,
    target: Argument,
    margin: float = 0.3,
    reduction: str = "mean",
    *,
    device: object = None,
    on_mismatch: OnMismatch = "error",
) -> Tensor:
    """The triplet loss of each row, the farthest of its label, and the nearest of another."""
    arguments = {"input": input, "target": target}
    options = {"margin": margin, "reduction": reduction}
    return call("batch_hard_triplet_loss", arguments, options, device, on_mismatch)


def embedding(
    input: Argument,
    weight: Argument,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    device: object = None,
    on_mismatch: OnMismatch = "error",
) -> Tensor:
    """The row of `weight` for each index in `input`."""
    options = {
        "padding_idx": padding_idx,
        "max_norm": max_norm,
        "norm_type": norm_type,
        "scale_grad_by_freq": scale_grad_by_freq,
        "sparse": sparse,
    }
    return call("embedding", {"input": input, "weight": weight}, options, device, on_mismatch)


def embedding_bag(
    input: Argument,
    weight: Argument,
    offsets: Argument | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Argument | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    *,
    lengths: Argument | None = None,
    device: object = None,
    on_mismatch: OnMismatch = "error",
) -> Tensor:
    """The sum, mean or maximum of each bag's rows. `lengths` may stand in for `offsets`."""
    arguments = {
        "input": input,
        "weight": weight,
        "offsets": offsets,
        "lengths": lengths,
        "per_sample_weights": per_sample_weights,
    }
    options = {
        "mode": mode,
        "include_last_offset": include_last_offset,
        "padding_idx": padding_idx,
        "max_norm": max_norm,
        "norm_type": norm_type,
        "scale_grad_by_freq": scale_grad_by_freq,
        "sparse": sparse,
    }
    return call("embedding_bag", arguments, options, device, on_mismatch)


def embedding_bag_collection(
    input: Argument,
    weights: Sequence[Argument],
    lengths: Argument | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Argument | None = None,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    device: object = None,
    on_mismatch: OnMismatch = "error",
) -> Tensor:
    """The bags of a feature for each of `weights`, as [bags, features, width].

    `input` has their ids end to end, with `lengths` of [features, bags]; or it is 3-D.
    """
    arguments = {"input": input, "lengths": lengths, "per_sample_weights": per_sample_weights}
    arguments |= {f"weight.{i}": weight for i, weight in enumerate(weights)}
    options = {
        "mode": mode,
        "padding_idx": padding_idx,
        "scale_grad_by_freq": scale_grad_by_freq,
        "sparse": sparse,
        "batch_first": True,
    }
    return call("embedding_bag_collection", arguments, options, device, on_mismatch)


def lengths_to_offsets(
    lengths: Argument, *, device: object = None, on_mismatch: OnMismatch = "error"
) -> Tensor:
    """The B + 1 running sums of B lengths, from 0."""
    return call("lengths_to_offsets", {"lengths": lengths}, {}, device, on_mismatch)


def linear(
    input: Argument,
    weight: Argument,
    bias: Argument | None = None,
    *,
    precision: str = "highest",
    device: object = None,
    on_mismatch: OnMismatch = "error",
) -> Tensor:
    """`input` times the transpose of `weight`, plus `bias`."""
    arguments = {"input": input, "weight": weight, "bias": bias}
    return call("linear", arguments, {"precision": precision}, device, on_mismatch)
