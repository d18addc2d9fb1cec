"""One autograd function for every op."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import torch

from lossd import _wire
from lossd._calls import OnMismatch, Result
from lossd._client import Client
from lossd._placed import Placed, on
from lossd._resident import Resident
from lossd.torch._state import get_client

F = TypeVar("F", bound=Callable[..., Any])

Argument: TypeAlias = torch.Tensor | Resident | Placed[torch.Tensor | Resident]


def to_torch(array: _wire.Array, device: torch.device) -> torch.Tensor:
    if array.dtype == _wire.BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


@dataclass(frozen=True)
class _Plan:
    """A call apart from its local tensors, which autograd must see and save by itself."""

    client: Client
    op: str
    arguments: dict[str, Placed[object]]
    tensor_names: list[str]
    options: Mapping[str, object]
    device: object
    on_mismatch: OnMismatch

    def run(self, tensors: tuple[torch.Tensor, ...], **keywords: Any) -> Result:
        arguments = dict(self.arguments)
        for name, tensor in zip(self.tensor_names, tensors, strict=True):
            arguments[name] = replace(arguments[name], value=tensor)
        return self.client.compute(
            self.op,
            arguments,
            self.options,
            device=self.device,
            on_mismatch=self.on_mismatch,
            **keywords,
        )


class _RemoteOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, wrt: list[str], *tensors: torch.Tensor) -> torch.Tensor:
        # A reduced loss usually gets a gradient of 1, so its gradients come in the same round trip.
        is_reduced_loss = plan.options.get("reduction", "none") != "none"
        result = plan.run(tensors, wrt=wrt if is_reduced_loss else [])
        ctx.plan, ctx.wrt, ctx.unit_grads = plan, wrt, result.grads
        ctx.save_for_backward(*tensors)
        return to_torch(result.output, tensors[0].device if tensors else torch.device("cpu"))

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tensors = ctx.saved_tensors
        # Used once, because autograd may add to them in place.
        grads, ctx.unit_grads = ctx.unit_grads, None
        if not grads or grad_output.item() != 1:
            # Scaling them here would round twice, and lose what a loss scale is meant to save.
            grads = ctx.plan.run(
                tensors, wrt=ctx.wrt, grad_output=grad_output, gradients_only=True
            ).grads
        named = dict(zip(ctx.plan.tensor_names, tensors, strict=True))
        results = {name: to_torch(grad, named[name].device) for name, grad in grads.items()}
        if ctx.plan.options.get("sparse") and "weight" in results:
            results["weight"] = _sparse(results["weight"], ctx.plan, named)
        if torch.is_grad_enabled():
            guard: Any = _NoSecondDerivative
            results = {name: guard.apply(g, grad_output, *tensors) for name, g in results.items()}
        return None, None, *(results.get(name) for name in named)


class _NoSecondDerivative(torch.autograd.Function):
    """Under create_graph, a gradient would otherwise pass for a constant."""

    @staticmethod
    def forward(ctx: Any, grad: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return grad.detach()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> None:
        raise RuntimeError("lossd has no second derivatives. Use PyTorch's own op for this term.")


def _sparse(grad: torch.Tensor, plan: _Plan, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    """The rows that were looked up, as PyTorch's sparse optimizers want them."""
    indices = tensors.get("input")
    if indices is None:
        indices = torch.from_numpy(np.asarray(plan.arguments["input"].value))
    rows = torch.unique(indices.to(grad.device, torch.int64))
    padding: Any = plan.options["padding_idx"]
    if padding is not None:
        rows = rows[rows != padding % len(grad)]
    return torch.sparse_coo_tensor(rows[None], grad[rows], grad.shape, is_coalesced=True)


def _eagerly(function: F) -> F:
    """torch.compile cannot trace an RPC, so it must run this as it is."""
    disable: Any = torch.compiler.disable
    return cast(F, disable(function))


@_eagerly
def call(
    op: str,
    arguments: Mapping[str, Argument | None],
    options: Mapping[str, object],
    device: object,
    on_mismatch: OnMismatch,
) -> torch.Tensor:
    placed: dict[str, Placed[object]] = {
        name: on(None, value) for name, value in arguments.items() if value is not None
    }
    tensors = {name: p.value for name, p in placed.items() if isinstance(p.value, torch.Tensor)}
    wrt = [name for name, t in tensors.items() if t.requires_grad and torch.is_grad_enabled()]
    for name, argument in placed.items():
        if name in tensors:
            placed[name] = replace(argument, value=None)
        elif wrt:
            # Autograd notices a tensor that changes before backward, but not an array or a list.
            placed[name] = replace(argument, value=copy.deepcopy(argument.value))
    plan = _Plan(get_client(), op, placed, list(tensors), options, device, on_mismatch)
    output: torch.Tensor = _RemoteOp.apply(plan, wrt, *tensors.values())  # type: ignore[no-untyped-call]
    return output
