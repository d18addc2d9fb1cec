"""What autograd must know of a call that looks up several tables' features."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lossd._calls import Call, Result
from lossd._placed import on
from lossd._resident import Resident
from lossd.torch._features import Batch

OP = "embedding_bag_collection"
_SAMPLE_WEIGHTS = "per_sample_weights"


def _count_of(call: Call) -> int:
    """How many tensors its output is cut into, so that autograd tells which were used. Or 0."""
    if call.op != OP or (call.options or {}).get("batch_first"):
        return 0
    return sum(name.startswith("weight.") for name in call.arguments)


def cut(call: Call, output: torch.Tensor) -> Sequence[torch.Tensor]:
    if not _count_of(call):
        return [output]
    # These do not count as views, which could not be changed in place.
    return output.flatten(0, 1).unsafe_split_with_sizes([output.shape[1]] * len(output))


def upstream_of(
    calls: Sequence[Call], grad_outputs: Iterable[torch.Tensor | None]
) -> tuple[dict[int, torch.Tensor], set[tuple[int, str]]]:
    """Of each call that has any; and the weights of the features that have none."""
    upstream, unused, grads = {}, set(), iter(grad_outputs)
    for index, each in enumerate(calls):
        count = _count_of(each)
        parts = list(itertools.islice(grads, count or 1))
        used = next((part for part in parts if part is not None), None)
        if used is None:
            continue
        unused |= {(index, f"weight.{i}") for i, part in enumerate(parts) if part is None}
        filled = [torch.zeros_like(used) if part is None else part for part in parts]
        upstream[index] = torch.stack(filled) if count else used
    return upstream, unused


def features_of(call: Call) -> dict[str, Any]:
    """Each feature's own arguments, by the name of its weight."""

    def local(name: str) -> object:
        value = on(None, call.arguments.get(name)).value
        return torch.from_numpy(np.asarray(value)) if isinstance(value, Resident) else value

    weights = [name for name in call.arguments if name.startswith("weight.")]
    return dict(Batch.of_jagged(weights, *map(local, ("input", "lengths", _SAMPLE_WEIGHTS))).apart)


def _is_parted(call: Call) -> bool:
    """Whether its tables or its prefetched ids are no longer on one device."""
    values = (on(None, value).value for value in call.arguments.values()) if call.op == OP else ()
    places = {(*each.devices, len(each.shards)) for each in values if isinstance(each, Resident)}
    return len(places) > 1 or any(place[-1] for place in places)


def _apart(call: Call) -> dict[str, Call]:
    options = dict(call.options or {})
    upstream: Any = call.grad_output
    grads = upstream.unbind(1 if options.pop("batch_first") else 0)
    calls = {}
    for (name, own), grad in zip(features_of(call).items(), grads, strict=True):
        wrt = [
            "weight" if each == name else each
            for each in call.wrt
            if each in (name, _SAMPLE_WEIGHTS)
        ]
        kept = ["weight"] if name in call.accumulate else []
        if wrt or kept:
            arguments = {**own, "weight": call.arguments[name]}
            calls[name] = replace(
                call,
                op="embedding_bag",
                arguments=arguments,
                options=options,
                grad_output=grad,
                wrt=wrt,
                accumulate=kept,
                results_on=None,
            )
    return calls


def gradients(
    calls: Sequence[Call], send: Callable[[Sequence[Call]], list[Result]]
) -> list[dict[str, Any]]:
    """Sends backward calls. Tables that have moved since their forward pass get one each."""
    parts = [_apart(call) if _is_parted(call) else {"": call} for call in calls]
    results = iter(send([each for own in parts for each in own.values()]))
    found = []
    for call, own in zip(calls, parts, strict=True):
        grads = {name: next(results).grads for name in own}
        joined = grads.get(
            "", {name: each["weight"] for name, each in grads.items() if "weight" in each}
        )
        if "" not in grads and _SAMPLE_WEIGHTS in call.wrt:
            join: Any = np.concatenate if "lengths" in call.arguments else np.stack
            joined[_SAMPLE_WEIGHTS] = join([each[_SAMPLE_WEIGHTS] for each in grads.values()])
        found.append(joined)
    return found
