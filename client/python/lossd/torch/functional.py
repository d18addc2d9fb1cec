"""Functions with the signatures of torch.nn.functional.

An argument is a tensor, a lossd.Resident, or either in `lossd.on`. A tensor's own device only says
where the result returns. Each function also takes `device`, which names the server's device that
must run it, and `on_mismatch`.
"""

from __future__ import annotations

from torch import Tensor
from torch.nn import _reduction

from lossd._calls import OnMismatch
from lossd.torch._autograd import Argument, call

__all__ = ["cross_entropy", "embedding", "embedding_bag", "kl_div", "lengths_to_offsets", "linear"]


def _reduction_of(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is None and reduce is None:
        return reduction
    return _reduction.legacy_get_string(size_average, reduce)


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
    device: object = None,
    on_mismatch: OnMismatch = "error",
) -> Tensor:
    """`input` times the transpose of `weight`, plus `bias`."""
    return call("linear", {"input": input, "weight": weight, "bias": bias}, {}, device, on_mismatch)
