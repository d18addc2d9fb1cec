"""One autograd function for every op."""

from __future__ import annotations

import collections
import copy
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import torch

from lossd._calls import Call, OnMismatch
from lossd._client import Client
from lossd._errors import Error, local_error
from lossd._placed import Placed, on
from lossd._resident import Resident
from lossd.torch import _joint
from lossd.torch._anchored import Anchored
from lossd.torch._ddp import ddp_syncs
from lossd.torch._ledger import Account, Ledger, Stage
from lossd.torch._mirror import StandIn
from lossd.torch._passes import ledger_of, meet_after_backward
from lossd.torch._private import unguarded, will_accumulate
from lossd.torch._state import get_client
from lossd.torch._tensors import anchor, eagerly, results_on, to_torch

Argument: TypeAlias = torch.Tensor | Resident | Placed[torch.Tensor | Resident]

# A call's index, and the name of one of its arguments.
_Slot: TypeAlias = tuple[int, str]
_Tensors: TypeAlias = dict[_Slot, torch.Tensor]

# Their backward pass needs one product less, given the forward pass's normalizers.
_HEADS = {"linear_cross_entropy", "linear_kl_div", "linear_log_probs"}
_LOOKUPS = {"embedding", "embedding_bag", _joint.OP}
_MOST_CALLS = 1024  # Of one request.
# The gradient of a weight that has no optimizer is downloaded up to this size, and else not made.
_MOST_UNASKED_BYTES = 16 << 20


@dataclass(frozen=True)
class _Plan:
    """Calls apart from their local tensors, which autograd must see and save by itself."""

    client: Client
    pool: str | None
    calls: list[Call]
    local: list[_Slot]
    wrt: list[_Slot]
    trained: dict[_Slot, Anchored]
    syncing: set[Account]

    def filled(self, index: int, tensors: _Tensors, versions: Mapping[str, int]) -> Call:
        arguments: dict[str, Any] = dict(self.calls[index].arguments)
        reads_weights = self.reads_weights(index)
        for name, placed in arguments.items():
            if (index, name) in tensors:
                arguments[name] = Placed(placed.device, tensors[index, name], placed.origin)
            elif reads_weights and name in versions:
                arguments[name] = replace(placed, value=placed.value.at(versions[name]))
        gpu = results_on(self.home(index, tensors))
        return replace(self.calls[index], arguments=arguments, results_on=gpu)

    def home(self, index: int, tensors: _Tensors) -> torch.device:
        """Where a call's output returns to."""
        names = self.calls[index].arguments
        found = (each.get((index, name)) for each in (tensors, self.trained) for name in names)
        return next((t.device for t in found if t is not None), torch.device("cpu"))

    def reads_weights(self, index: int) -> bool:
        """Whether a call's backward pass does. If not, they may change before it, as in PyTorch."""
        call = self.calls[index]
        is_linear = call.op in _LOOKUPS and (call.options or {}).get("mode") != "max"
        return not is_linear or (index, "per_sample_weights") in self.wrt


def _names(slots: Iterable[_Slot]) -> dict[int, list[str]]:
    names = collections.defaultdict(list)
    for index, name in slots:
        names[index].append(name)
    return names


class _RemoteCalls(torch.autograd.Function):
    """Its tensors are the plan's local ones, and then the trained parameters."""

    @staticmethod
    def forward(ctx: Any, plan: _Plan, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tensors = dict(zip(plan.local, inputs, strict=False))
        calls = [plan.filled(index, tensors, {}) for index in range(len(plan.calls))]
        # A reduced loss usually gets a gradient of 1, so its gradients come in the same round trip.
        is_reduced_loss = (calls[0].options or {}).get("reduction", "none") != "none"
        if is_reduced_loss and len(calls) == 1 and not plan.trained:
            calls[0] = replace(calls[0], wrt=_names(plan.wrt)[0])
        for index, each in enumerate(calls):
            if each.op in _HEADS and (plan.wrt or plan.trained):
                options = {**(each.options or {}), "return_normalizers": True}
                calls[index] = replace(each, options=options)
        results = plan.client.compute_all(calls, pool=plan.pool)
        # Copied, so that they do not keep a shared region.
        ctx.normalizers = [
            to_torch(r.extras["normalizers"], plan.home(i, tensors)).clone()
            if "normalizers" in r.extras
            else None
            for i, r in enumerate(results)
        ]
        ctx.plan, ctx.versions = plan, [result.versions for result in results]
        ctx.unit_grads = {(0, name): grad for name, grad in results[0].grads.items()}
        ctx.save_for_backward(*tensors.values())
        ctx.set_materialize_grads(False)
        outputs = (to_torch(r.output, plan.home(i, tensors)) for i, r in enumerate(results))
        return tuple(itertools.chain.from_iterable(map(_joint.cut, calls, outputs)))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        plan: _Plan = ctx.plan
        tensors = dict(zip(plan.local, ctx.saved_tensors, strict=True))
        upstream, unused = _joint.upstream_of(plan.calls, grad_outputs)
        nodes = [node for node, _ in ctx.next_functions[len(plan.local) :]]
        with unguarded():
            trained = {
                slot: parameter
                for (slot, parameter), node in zip(plan.trained.items(), nodes, strict=True)
                if slot[0] in upstream and slot not in unused and _is_accumulated(node, parameter)
            }
            # DDP waits for a gradient of every parameter.
            zeros = {slot: anchor(parameter.device, 0) for slot, parameter in trained.items()}
        # Used once, because autograd may add to them in place.
        grads, ctx.unit_grads = ctx.unit_grads, None
        if not grads or 0 not in upstream or upstream[0].item() != 1:
            # Scaling them here would round twice, and lose what a loss scale is meant to save.
            calls = {
                i: replace(plan.filled(i, tensors, ctx.versions[i]), grad_output=grad)
                for i, grad in upstream.items()
            }
            for i, each in calls.items():
                if ctx.normalizers[i] is not None:
                    arguments = {**each.arguments, "normalizers": ctx.normalizers[i]}
                    calls[i] = replace(each, arguments=arguments)
            grads = _run_backward(plan, calls, trained)
        results = {
            slot: to_torch(g, (trained[slot] if slot in trained else tensors[slot]).device)
            for slot, g in grads.items()
        }
        for (index, name), grad in results.items():
            if _is_sparse(plan.calls[index], name):
                results[index, name] = _sparse(grad, plan.filled(index, tensors, {}), name)
        for slot in [slot for slot in trained if slot in results]:
            trained[slot]._account.add_locally(results.pop(slot))
        if torch.is_grad_enabled():
            guard: Any = _NoSecondDerivative
            sources = [*upstream.values(), *tensors.values(), *plan.trained.values()]
            results = {slot: guard.apply(grad, *sources) for slot, grad in results.items()}
        results |= zeros
        return None, *(results.get(slot) for slot in [*plan.local, *plan.trained])


def _is_accumulated(node: Any, parameter: Anchored) -> bool:
    """False under autograd.grad(), and for a backward(inputs=...) that leaves it out."""
    try:
        return will_accumulate(node) and parameter.requires_grad
    except RuntimeError:
        raise RuntimeError(
            f"autograd.grad() cannot return the gradient of {parameter._contents}, which stays on "
            "the server. Use backward() and its .grad, or compute with a copy from its pull()."
        ) from None


def _is_sparse(call: Call, argument: str) -> bool:
    return argument.startswith("weight") and bool((call.options or {}).get("sparse"))


def _run_backward(
    plan: _Plan, calls: Mapping[int, Call], trained: Mapping[_Slot, Anchored]
) -> dict[_Slot, Any]:
    """A request for each group's parameters. The first also gets the gradients that return."""
    shares: dict[Ledger | None, list[_Slot]] = {}
    wrt = list(plan.wrt)
    for slot, parameter in trained.items():
        account = parameter._account
        ledger = ledger_of(account)
        stage = account.gradient.stage if account.gradient is not None else None
        is_unasked = ledger is None and account.values.nbytes <= _MOST_UNASKED_BYTES
        returns = stage is Stage.LOCAL or (is_unasked and stage is not Stage.GONE)
        if ledger is not None and account in plan.syncing:
            meet_after_backward(ledger)
        if returns and account.values.writers.count == 1:
            wrt.append(slot)
        elif ledger is not None and stage is not Stage.GONE:
            shares.setdefault(ledger, []).append(slot)
        else:
            account.lose_gradient(
                "it came before any optimizer of lossd.torch.optim had the weight. Make that "
                "before backward(), call zero_grad(), or freeze it with requires_grad_(False)"
            )
    grads: dict[_Slot, Any] = {}
    for ledger, slots in (shares or {None: []}).items():
        returned, kept = _names(wrt), _names(slots)
        needed = {
            i: replace(call, wrt=returned[i], accumulate=kept[i], gradients_only=True)
            for i, call in calls.items()
            if returned[i] or kept[i]
        }
        send: Any = functools.partial(plan.client.compute_all, pool=plan.pool)
        if ledger is not None:
            are_dense = {trained[slot]._account: False for slot in slots}
            for index, name in slots:
                are_dense[trained[index, name]._account] |= not _is_sparse(calls[index], name)
            send = functools.partial(ledger.backward, are_dense=are_dense, pool=plan.pool)
        results = _joint.gradients([*needed.values()], send) if needed else []
        for index, own in zip(needed, results, strict=True):
            grads |= {(index, name): grad for name, grad in own.items()}
        wrt = []
    return grads


class _NoSecondDerivative(torch.autograd.Function):
    """Under create_graph, a gradient would otherwise pass for a constant."""

    @staticmethod
    def forward(ctx: Any, grad: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return grad.detach()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> None:
        raise RuntimeError("lossd has no second derivatives. Use PyTorch's own op for this term.")


def _sparse(grad: torch.Tensor, lookup: Call, weight: str) -> torch.Tensor:
    """The rows that were looked up, as PyTorch's sparse optimizers want them."""
    arguments = _joint.features_of(lookup)[weight] if lookup.op == _joint.OP else lookup.arguments
    indices: Any = on(None, arguments["input"]).value
    if not isinstance(indices, torch.Tensor):
        indices = torch.from_numpy(np.asarray(indices))
    rows = torch.unique(indices.to(grad.device, torch.int64))
    padding: Any = (lookup.options or {})["padding_idx"]
    if padding is not None:
        rows = rows[rows != padding % len(grad)]
    return torch.sparse_coo_tensor(
        rows[None], grad[rows], grad.shape, is_coalesced=True, check_invariants=False
    )


@eagerly
def call_all(calls: Sequence[Call], pool: str | None = None) -> tuple[torch.Tensor, ...]:
    """The outputs of independent calls, in one round trip each way for each 1,024.

    A collection's call gives one for each feature, unless it is `batch_first`.
    """
    outputs: list[torch.Tensor] = []
    for first in range(0, len(calls), _MOST_CALLS):
        try:
            outputs += _call_together(calls[first : first + _MOST_CALLS], pool)
        except Error as error:
            error.violations = [
                v if v.call_index is None else replace(v, call_index=v.call_index + first)
                for v in error.violations
            ]
            raise
    return tuple(outputs)


def _is_weight(value: object) -> TypeGuard[Anchored]:
    return isinstance(value, Anchored) and not value._contents.state


def _check_no_option_is_learned(calls: Sequence[Call]) -> None:
    for name, value in (option for each in calls for option in (each.options or {}).items()):
        if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
            message = f"'{name}' requires a gradient, but an option gets none."
            fix = "pass its detach(); or, to learn it, compute this loss with PyTorch's own ops."
            raise local_error("INVALID_OPTION", [name], message, fix)


def _call_together(calls: Sequence[Call], pool: str | None) -> tuple[torch.Tensor, ...]:
    _check_no_option_is_learned(calls)
    placed: dict[_Slot, Placed[object]] = {
        (index, name): on(None, value)
        for index, each in enumerate(calls)
        for name, value in each.arguments.items()
        if value is not None
    }
    tensors = {slot: p.value for slot, p in placed.items() if isinstance(p.value, torch.Tensor)}
    with unguarded():
        needs_grad = [s for s, t in tensors.items() if t.requires_grad and torch.is_grad_enabled()]
    local = {
        slot: t._as_local() if isinstance(t, StandIn) else t
        for slot, t in tensors.items()
        if not _is_weight(t)
    }
    trained = {s: t for s in needs_grad if _is_weight(t := tensors[s])}
    accounts = {parameter._account for parameter in trained.values()} if ddp_syncs() else set()

    def kept(value: object) -> object:
        if isinstance(value, torch.Tensor):
            return value.resident if _is_weight(value) else None
        # Autograd notices a tensor that changes before backward, but not an array or a list.
        return copy.deepcopy(value) if needs_grad else value

    arguments: list[dict[str, object]] = [{} for _ in calls]
    for (index, name), argument in placed.items():
        arguments[index][name] = Placed(argument.device, kept(argument.value), argument.origin)
    plan = _Plan(
        client=get_client(),
        pool=pool,
        calls=[replace(each, arguments=own) for each, own in zip(calls, arguments, strict=True)],
        local=list(local),
        wrt=[slot for slot in needs_grad if slot in local],
        trained=trained,
        syncing={a for a in accounts if a.ledger is None or a.ledger.syncs},
    )
    function: Any = _RemoteCalls
    return tuple(function.apply(plan, *local.values(), *trained.values()))


@eagerly
def call(
    op: str,
    arguments: Mapping[str, Argument | None],
    options: Mapping[str, object],
    device: object,
    on_mismatch: OnMismatch,
) -> torch.Tensor:
    return call_all([Call(op, arguments, options, device=device, on_mismatch=on_mismatch)])[0]


@eagerly
def call_without_gradient(one: Call) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Its output and its extras."""

    def sent(value: object) -> object:
        if _is_weight(value):
            return value.resident
        return value._as_local() if isinstance(value, StandIn) else value

    placed = {name: on(None, value) for name, value in one.arguments.items() if value is not None}
    devices = (p.value.device for p in placed.values() if isinstance(p.value, torch.Tensor))
    home = next(devices, torch.device("cpu"))
    arguments = {name: replace(p, value=sent(p.value)) for name, p in placed.items()}
    (result,) = get_client().compute_all(
        [replace(one, arguments=arguments, results_on=results_on(home))]
    )
    extras = {name: to_torch(extra, home) for name, extra in result.extras.items()}
    return to_torch(result.output, home), extras
