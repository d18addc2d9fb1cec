"""A batch's ids, as one jagged tensor or feature by feature, and the way from each to the other."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import torch

from lossd._errors import local_error

# Those of an op, but for its weights.
Arguments: TypeAlias = Mapping[str, Any]

_INTEGERS = (torch.int32, torch.int64)


class Lookup(NamedTuple):
    """One call. Unless it is jagged, it has one feature."""

    keys: Sequence[str]
    arguments: Arguments
    is_jagged: bool = False


@dataclass(eq=False)
class Batch:
    """It has `jagged` or `by_key`."""

    keys: Sequence[str]
    jagged: Arguments | None = None
    by_key: Mapping[str, Arguments] | None = None
    # By the collection that has prefetched it.
    uploads: dict[object, Future[list[Lookup]]] = field(default_factory=dict)

    @staticmethod
    def of_jagged(keys: Sequence[str], values: Any, lengths: Any, weights: Any) -> Batch:
        values = _tensor("values", values)
        if lengths is None:
            _require(
                values.dim() == 3 and len(values) == len(keys),
                "values",
                f"has shape {list(values.shape)}, but there are {len(keys)} keys and no lengths",
                "pass 'lengths', or give 'values' the shape [keys, bags, ids in a bag].",
            )
        else:
            lengths = _tensor("lengths", lengths)
            is_flat = lengths.dim() == 1 and len(lengths) % len(keys) == 0
            _require(
                is_flat or (lengths.dim() == 2 and len(lengths) == len(keys)),
                "lengths",
                f"has shape {list(lengths.shape)}, which {len(keys)} keys cannot share equally",
                "pass the first key's lengths, then the second's, and so on.",
            )
            lengths = lengths.reshape(len(keys), lengths.numel() // len(keys))
        weights = None if weights is None else _tensor("per_sample_weights", weights, torch.float32)
        return Batch(keys, {"input": values, "lengths": lengths, "per_sample_weights": weights})

    @functools.cached_property
    def apart(self) -> Mapping[str, Arguments]:
        if self.jagged is None:
            return self.by_key or {}
        values, lengths, weights = self.jagged.values()
        _require(
            weights is None or weights.shape == values.shape,
            "per_sample_weights",
            f"must have the shape of 'values', which is {list(values.shape)}",
            "give each id a weight.",
        )
        counts = None if lengths is None else _counts(values, lengths)
        parts = {
            name: tensor.unbind() if counts is None or name == "lengths" else tensor.split(counts)
            for name, tensor in self.jagged.items()
            if tensor is not None
        }
        return {key: {name: parts[name][i] for name in parts} for i, key in enumerate(self.keys)}


def _tensor(name: str, value: Any, if_empty: torch.dtype = torch.int64) -> torch.Tensor:
    try:
        return torch.as_tensor(
            value, dtype=if_empty if isinstance(value, list) and not value else None
        )
    except (TypeError, ValueError, RuntimeError):
        message = f"'{name}' is a {type(value).__name__}, which cannot be made one local tensor."
        fix = (
            "join the features with torch.cat, or pass dicts by feature, which may hold residents."
        )
        raise local_error("MALFORMED_TENSOR", [name], message, fix) from None


def _require(holds: bool, argument: str, problem: str, fix: str) -> None:
    if not holds:
        raise local_error("SHAPE_MISMATCH", [argument], f"'{argument}' {problem}.", fix)


def _counts(values: torch.Tensor, lengths: torch.Tensor) -> list[int]:
    """Of each feature's ids."""
    _require(
        values.dim() == 1,
        "values",
        f"has shape {list(values.shape)}, but must have one axis when there are 'lengths'",
        "flatten it, or leave 'lengths' out.",
    )
    if lengths.is_floating_point():
        message = f"'lengths' is {lengths.dtype}, but needs an integer type."
        raise local_error("DTYPE_MISMATCH", ["lengths"], message, "convert it to int64.")
    counts: list[int] = lengths.sum(1).tolist()
    if sum(counts) != len(values) or bool((lengths < 0).any()):
        message = f"'lengths' must be at least 0, and add up to {len(values)}, the count of ids."
        fix = "make the lengths from the same batch as 'values'."
        raise local_error("INVALID_OFFSETS", ["lengths"], message, fix)
    return counts


def _is_plain(value: object) -> TypeGuard[torch.Tensor]:
    return type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested


def lengths_of(arguments: Arguments, has_last_offset: bool) -> torch.Tensor | None:
    """Of one feature's bags. None if they cannot join others', or the server will refuse them."""
    ids, lengths, offsets = (arguments.get(name) for name in ("input", "lengths", "offsets"))
    weights = arguments.get("per_sample_weights")
    if not _is_plain(ids) or ids.dtype not in _INTEGERS:
        return None
    if weights is not None and not (_is_plain(weights) and weights.shape == ids.shape):
        return None
    given = [each for each in (lengths, offsets) if each is not None]
    if ids.dim() == 2 and not given:
        return ids.new_full(ids.shape[:1], ids.shape[1], dtype=torch.int64)
    if ids.dim() != 1 or len(given) != 1 or not _is_plain(bounds := given[0]):
        return None
    if bounds.dim() != 1 or bounds.dtype not in _INTEGERS or bounds.device != ids.device:
        return None
    if offsets is None:
        return bounds
    if len(bounds) == 0 or bounds[0] != 0:
        return None
    end = None if has_last_offset else bounds.new_full((1,), len(ids), dtype=torch.int64)
    return bounds.long().diff(append=end)


def kind_of_bags(arguments: Arguments, lengths: torch.Tensor) -> Hashable:
    """Equal for features whose ids can be put end to end."""
    weights = arguments.get("per_sample_weights")
    return (
        len(lengths),
        lengths.device,
        None if weights is None else (weights.dtype, weights.device),
    )


def join(features: Sequence[Arguments], lengths: Sequence[torch.Tensor]) -> Arguments | None:
    """None if a feature's lengths do not fit its ids, which another's could hide."""
    stacked = torch.stack(list(lengths))
    if stacked.sum(1).tolist() != [each["input"].numel() for each in features]:
        return None
    names = [name for name in ("input", "per_sample_weights") if features[0].get(name) is not None]
    joined = {name: torch.cat([each[name].flatten() for each in features]) for name in names}
    return joined | {"lengths": stacked}
