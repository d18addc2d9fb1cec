"""Remote weights under torch.distributed, and in DistributedDataParallel."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import JoinHook
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from lossd.torch import _passes
from lossd.torch._anchored import Anchored
from lossd.torch._ledger import Account, Ledger
from lossd.torch._private import expect_dense_gradients, ignored_by_ddp
from lossd.torch._ranks import Ranks
from lossd.torch._tensors import Deferred, map_tensors
from lossd.v1 import training_pb2

_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def watch_ddp() -> None:
    """Notices each wrapper from now on, as it takes its module."""

    def notice(parent: torch.nn.Module, name: str, child: torch.nn.Module) -> None:
        if isinstance(parent, DistributedDataParallel) and name == "module":
            _wrappers.add(parent)
            ignored = ignored_by_ddp(child)
            if accounts := _accounts(
                p for key, p in child.named_parameters() if key not in ignored
            ):
                share(accounts, parent.process_group)
                _adapt(parent)

    register_module_module_registration_hook(notice)


def has_ddp() -> bool:
    return len(_wrappers) > 0


def ddp_syncs() -> bool:
    """False under no_sync(), even for a forward pass outside the wrapped module."""
    return all(getattr(wrapper, "require_backward_grad_sync", True) for wrapper in _wrappers)


def share(accounts: Sequence[Account], group: dist.ProcessGroup | None = None) -> None:
    """Makes each unnamed weight stand for the first rank's. Every rank must call it."""
    ranks = Ranks(dist.get_rank(group), dist.get_world_size(group), True)
    everyones: list[Any] = [None] * ranks.count
    dist.all_gather_object(everyones, [account.name for account in accounts], group)
    for account, name in zip(accounts, everyones[0], strict=True):
        values = account.values
        own = values.resident
        values.sharers = ranks if own.leased or name == own.name else Ranks(0, 1, False)
        if not (values.is_remade or (own.leased and name != own.name)):
            continue
        first = values.client.get(name if own.leased else own.name)
        if (first.shape, first.dtype) != (own.shape, own.dtype):
            raise ValueError(f"This rank has {own} where the first has {first}.")
        values.is_remade = False
        if first.incarnation != own.incarnation:
            account.close()
            with values.changing():
                values.move_to(first)


def _accounts(parameters: Iterable[torch.Tensor]) -> list[Account]:
    return [p._account for p in parameters if isinstance(p, Anchored)]


def _adapt(wrapper: DistributedDataParallel) -> None:
    expect_dense_gradients(wrapper, lambda parameter: isinstance(parameter, Anchored))
    wrapper.register_forward_hook(_meet_after_any_pass)
    weak: Any = weakref.ref(wrapper)
    vars(wrapper)["join_hook"] = lambda **keywords: _RestingHook(weak(), keywords)


def _meet_after_any_pass(wrapper: Any, _: object, output: object) -> None:
    """A rank whose pass uses no remote weight must meet the others all the same."""
    trained = _accounts(p for p in wrapper.parameters() if p.requires_grad)
    syncing = [a for a in trained if a.ledger is None or a.ledger.syncs] if ddp_syncs() else []

    def meet(_: torch.Tensor) -> None:
        for ledger in {_passes.ledger_of(account) for account in syncing}:
            if ledger is not None:
                _passes.meet_after_backward(ledger)

    def watch(tensor: torch.Tensor) -> None:
        if tensor.grad_fn is not None and not isinstance(tensor, Deferred):
            tensor.register_hook(meet)  # type: ignore[no-untyped-call]

    if syncing:
        map_tensors(watch, output)


class _RestingHook(JoinHook):
    """Under join(), lets the others step without a rank that has run out of batches."""

    def __init__(self, wrapper: DistributedDataParallel, keywords: dict[str, Any]) -> None:
        self._stock: JoinHook = type(wrapper).join_hook(wrapper, **keywords)  # type: ignore[no-untyped-call]
        self._counts = keywords.get("divide_by_initial_world_size", True)
        self._resting: set[Ledger] | None = None

    def main_hook(self) -> None:
        if self._resting is None:
            for each in _passes.enrollers():
                each.enrol()
            ledgers = {each.ledger for each in _passes.enrollers()}
            self._resting = {each for each in ledgers if each is not None and each.ranks.count > 1}
            for ledger in self._resting:
                ledger.rest(
                    training_pb2.REST_AS_ZEROS if self._counts else training_pb2.REST_UNCOUNTED
                )
        self._stock.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        # Before DDP's own, which no rank passes until all are back.
        for ledger in self._resting or ():
            ledger.rest(training_pb2.REST_UNSPECIFIED)
        for each in _passes.enrollers():
            if each.ledger in (self._resting or ()):
                each.catch_up()
        self._resting = None
        self._stock.post_hook(is_last_joiner)
