"""Optimizers for remote and local parameters together. PyTorch's own code updates the local ones.

Each takes the arguments of its namesake in torch.optim, and three keywords. `rank` and `ranks` are
by default those of torch.distributed. `timeout` is how many seconds a rank waits for the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar

import torch

from lossd.torch import _optimizer_dict
from lossd.torch._anchored import Anchored
from lossd.torch._private import leave_unscaling_to_grad_scaler, without_step_hooks
from lossd.torch._ranks import Ranks
from lossd.torch._tensors import eagerly
from lossd.torch._trainee import ParamGroup, Rule, Trainee

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "RowwiseAdagrad", "SparseAdam"]

_MOMENTS = ("exp_avg", "exp_avg_sq")


def _local_part(group: ParamGroup) -> ParamGroup:
    return group | {"params": [p for p in group["params"] if not isinstance(p, Anchored)]}


class _Optimizer(torch.optim.Optimizer):
    _rule: ClassVar[Rule]
    _trainee: Trainee

    def __init__(
        self,
        params: Any,
        *args: Any,
        rank: int | None = None,
        ranks: int | None = None,
        timeout: float = 300,
        **keywords: Any,
    ) -> None:
        self._trainee = Trainee(self, self._rule, Ranks.of(rank, ranks), timeout)
        groups = torch.optim.Optimizer(params, {}).param_groups
        # The stock constructor may make state for each parameter.
        self._is_built = False
        super().__init__([_local_part(group) for group in groups], *args, **keywords)
        self._is_built = True
        for own, whole in zip(self.param_groups, groups, strict=True):
            own["params"] = whole["params"]
        leave_unscaling_to_grad_scaler(self)
        self._trainee.welcome(self.param_groups)

    @property
    def steps(self) -> int:
        """How many it has taken, counting on from a checkpoint or a state_dict."""
        self._trainee.settle()
        return self._trainee.steps

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """As DDP's, which counts too: backward() of these passes waits for no other rank."""
        self._trainee.enrol()
        ledgers = {p._account.ledger for p in self._trainee.parameters()}
        syncing = [ledger for ledger in ledgers if ledger is not None and ledger.syncs]
        try:
            for ledger in syncing:
                ledger.syncs = False
            yield
        finally:
            for ledger in syncing:
                ledger.syncs = True

    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        if self._is_built:
            self._trainee.welcome(self.param_groups[-1:])

    @eagerly
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._trainee.step()  # First, so that nothing has changed if it fails.
        local = object.__new__(type(self))
        vars(local).update(vars(self), param_groups=[*map(_local_part, self.param_groups)])
        # The hooks run around this method.
        without_step_hooks(super(_Optimizer, type(self)).step)(local)
        self._trainee.ahead_with = None
        return loss

    def state_dict(self) -> dict[str, Any]:
        """In PyTorch's own form, with the server's part downloaded."""
        self._trainee.settle()
        return _optimizer_dict.save(self._trainee, super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._trainee.settle()
        stock: Any = super(_Optimizer, type(self)).load_state_dict
        _optimizer_dict.load(self._trainee, state_dict, lambda d: stock(self._trainee.optimizer, d))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_copied": (self._trainee.terms, self.steps)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "_copied"})
        if "_copied" in state:
            terms, steps = state["_copied"]
            self._trainee = Trainee(self, self._rule, terms.ranks, terms.timeout)
            self._trainee.steps, self._trainee.has_history, self._is_built = steps, steps > 0, True


class SGD(_Optimizer, torch.optim.SGD):
    """torch.optim.SGD."""

    _rule = Rule(
        "sgd",
        ("weight_decay", "momentum", "dampening", "nesterov"),
        ("momentum_buffer",),
        step_type=None,
    )


class Adagrad(_Optimizer, torch.optim.Adagrad):
    """torch.optim.Adagrad."""

    _rule = Rule(
        "adagrad",
        ("weight_decay", "lr_decay", "initial_accumulator_value", "eps"),
        ("sum",),
        initial="initial_accumulator_value",
    )


class RowwiseAdagrad(Adagrad):
    """Adagrad with one sum for each row of a remote matrix, of the mean of the row's squares.

    Vectors and local parameters get plain Adagrad.
    """

    _rule = replace(Adagrad._rule, name="rowwise_adagrad", is_rowwise=True)


class Adam(_Optimizer, torch.optim.Adam):
    """torch.optim.Adam."""

    _rule = Rule("adam", ("weight_decay", "betas", "eps", "decoupled_weight_decay"), _MOMENTS)


class AdamW(_Optimizer, torch.optim.AdamW):
    """torch.optim.AdamW."""

    _rule = Rule("adamw", ("weight_decay", "betas", "eps"), _MOMENTS)


class SparseAdam(_Optimizer, torch.optim.SparseAdam):
    """torch.optim.SparseAdam, for tables with sparse=True."""

    _rule = Rule("sparse_adam", ("betas", "eps"), _MOMENTS, step_type=int, needs_sparse=True)
