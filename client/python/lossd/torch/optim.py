"""Optimizers for remote and local parameters together. PyTorch's own code updates the local ones.

Each takes the arguments of its namesake in torch.optim, and three keywords. `rank` and `ranks` are
by default those of torch.distributed. `timeout` is how many seconds a rank waits for the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch

from lossd.torch._parameter import RemoteParameter
from lossd.torch._tensors import eagerly
from lossd.torch._trainee import Ranks, Trainee

__all__ = ["SGD", "Adagrad", "AdamW", "RowwiseAdagrad"]


def _remote(group: dict[str, Any]) -> list[RemoteParameter]:
    return [p for p in group["params"] if isinstance(p, RemoteParameter)]


def _local_part(group: dict[str, Any]) -> dict[str, Any]:
    return group | {"params": [p for p in group["params"] if not isinstance(p, RemoteParameter)]}


class _Optimizer(torch.optim.Optimizer):
    _kind: ClassVar[str]
    _option_names: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        params: Any,
        *args: Any,
        rank: int | None = None,
        ranks: int | None = None,
        timeout: float = 300,
        **keywords: Any,
    ) -> None:
        self._trainee = Trainee(self._kind, Ranks.of(rank, ranks), timeout)
        groups = torch.optim.Optimizer(params, {}).param_groups
        # The stock constructor may make state for each parameter.
        super().__init__([_local_part(group) for group in groups], *args, **keywords)
        for own, whole in zip(self.param_groups, groups, strict=True):
            own["params"] = whole["params"]
        # Else, with fused=True, GradScaler would leave the unscaling to PyTorch's kernel.
        self._step_supports_amp_scaling = False
        self._take(self.param_groups)

    @property
    def steps(self) -> int:
        """Those of its group on the server, which checkpoints keep and a state_dict does not."""
        return 0 if self._trainee.group is None else self._trainee.group.steps

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """As DDP's, which counts too: backward() of these passes waits for no other rank."""
        before, self._trainee.syncs = self._trainee.syncs, False
        try:
            yield
        finally:
            self._trainee.syncs = before

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._take(self.param_groups[-1:])

    @eagerly
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # The server's first: if that fails, nothing has changed.
        groups = self.param_groups
        self._trainee.step({p: self._options(group) for group in groups for p in _remote(group)})
        stock: Any = super(_Optimizer, type(self)).step
        self.param_groups = [_local_part(group) for group in groups]
        try:
            # Without the step hooks, which run around this method.
            (stock.__wrapped__ if getattr(stock, "hooked", False) else stock)(self)
        finally:
            self.param_groups = groups
        return loss

    def state_dict(self) -> dict[str, Any]:
        """In PyTorch's own form, with the server's part downloaded."""
        saved = super().state_dict()
        for index, parameter in self._numbered(saved):
            if state := self._trainee.state_of(parameter):
                saved["state"][index] = state
                if self._kind == "sgd":
                    state.pop("step", None)  # PyTorch's has none.
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        remote = dict(self._numbered(state_dict))
        local = {i: state for i, state in state_dict["state"].items() if i not in remote}
        super().load_state_dict(state_dict | {"state": local})
        self._trainee.enrol()
        for index, parameter in remote.items():
            self._trainee.load_state(parameter, state_dict["state"].get(index, {}))

    def _numbered(self, saved: dict[str, Any]) -> Iterator[tuple[int, RemoteParameter]]:
        for own, other in zip(self.param_groups, saved["param_groups"], strict=False):
            for parameter, index in zip(own["params"], other["params"], strict=False):
                if isinstance(parameter, RemoteParameter):
                    yield index, parameter

    def _take(self, groups: list[dict[str, Any]]) -> None:
        for group in filter(_remote, groups):
            self._options(group)
        self._trainee.add([parameter for group in groups for parameter in _remote(group)])

    def _options(self, group: dict[str, Any]) -> dict[str, object]:
        for name in ("amsgrad", "differentiable"):
            if group.get(name):
                raise ValueError(f"Remote parameters do not support {name}=True. Leave it out.")
        options = {name: group[name] for name in ("lr", "weight_decay", *self._option_names)}
        if "betas" in options:
            options["beta1"], options["beta2"] = options.pop("betas")
        return options | {"maximize": bool(group.get("maximize"))}


class SGD(_Optimizer, torch.optim.SGD):
    """torch.optim.SGD. A table's momentum and decay act only on the rows that were looked up."""

    _kind = "sgd"
    _option_names = ("momentum", "dampening", "nesterov")


class Adagrad(_Optimizer, torch.optim.Adagrad):
    """torch.optim.Adagrad. A table's decay acts only on the rows that were looked up."""

    _kind = "adagrad"
    _option_names = ("lr_decay", "initial_accumulator_value", "eps")


class AdamW(_Optimizer, torch.optim.AdamW):
    """torch.optim.AdamW. A table's moments and decay act only on the rows that were looked up."""

    _kind = "adamw"
    _option_names = ("betas", "eps")


class RowwiseAdagrad(Adagrad):
    """Adagrad with one sum for each row of a remote matrix, of the mean of the row's squares.

    Vectors and local parameters get plain Adagrad.
    """

    _kind = "rowwise_adagrad"
