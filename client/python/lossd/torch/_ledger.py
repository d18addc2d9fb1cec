"""The one record of remote weights' gradients: where each is, and what the server has yet to hear.

In PyTorch a gradient belongs to its weight, and any code may clear or scale it. On the server it
belongs to a rank of a group. So each weight has an Account, and each group a Ledger, which tells
the server of such changes when they next matter.
"""

from __future__ import annotations

import enum
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
import torch

from lossd._calls import Call, Result
from lossd._errors import Error
from lossd._group import Group, Update
from lossd._resident import Resident, reference
from lossd.torch._private import writes_to
from lossd.torch._ranks import Ranks
from lossd.torch._state import check_pull
from lossd.torch._tensors import to_torch
from lossd.torch._values import Values
from lossd.v1 import training_pb2

# Each updated parameter's count of updates, and the names of its state's tensors.
Updated: TypeAlias = Mapping[str, training_pb2.StateSummary]

_MOST_AT_ONCE = 4095  # Parameters in one request, beside the one that says which group is meant.
# After these, the server may or may not have done what was asked.
_DOUBTFUL = {"UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "RESOURCE_EXHAUSTED"}

_USED_UP = "step() has used it up. Call zero_grad() between a step() and the next backward()"
_REPLACED = "it was cleared or replaced. To keep a gradient, take its clone()"
_MOVED = "another trainer has taken the weight over. Call zero_grad(), and run backward() again"

_ledgers: weakref.WeakValueDictionary[tuple[int, str], Ledger] = weakref.WeakValueDictionary()


class Stage(enum.Enum):
    ZERO = enum.auto()
    HELD = enum.auto()  # By the server.
    LOCAL = enum.auto()  # A step uploads it.
    GONE = enum.auto()  # That is an error only once it is needed.


@dataclass(eq=False)
class Gradient:
    """What one `.grad` stands for, from the backward() that makes it until it is set to None."""

    stage: Stage = Stage.ZERO
    is_dense: bool = False  # Else a step leaves the rows that it lacks alone.
    scale: float = 1  # What the server's must still be multiplied by.
    norm: float | None = 0  # Of the server's, if that is known.
    local: torch.Tensor | None = None
    is_own: bool = False  # `local` is itself the `.grad`.
    loss: str = ""  # Why it is gone.
    making: object = field(default_factory=object)  # Another, once it is zeroed or added to here.

    def mark(self) -> object:
        """Stays equal while only a step touches it."""
        return self.making, None if self.local is None else writes_to(self.local)

    def lose(self, why: str) -> None:
        self.stage, self.loss = Stage.GONE, why


@dataclass(eq=False)
class Account:
    """One weight's part in training."""

    values: Values
    gradient: Gradient | None = None
    ledger: Ledger | None = None
    # The optimizer state on the server: its count, and its tensors with any handle on them.
    updates: int = 0
    slots: dict[str, Callable[[], Values | None]] = field(default_factory=dict)
    has_own_state: bool = False  # That state is of this process's making.
    is_state_replaced: bool = False  # Since the last step, or state_dict by reference.

    @property
    def name(self) -> str:
        return self.values.resident.name

    def current_ledger(self) -> Ledger | None:
        """None also after its resident has left the group."""
        if self.ledger is not None and self.values.resident.group != self.ledger.id:
            self.close()
        return self.ledger

    def close(self) -> None:
        """For a weight that is no longer in its group."""
        if self.ledger is not None:
            self.ledger.forget(self)
        self.lose_state("its weight left its group")

    def lose_state(self, because: str) -> None:
        for held in self.slots.values():
            if (values := held()) is not None:
                values.gone = f"{values} is gone, since {because}. Make a new optimizer."
        self.updates, self.slots = 0, {}

    def set_gradient(self, gradient: Gradient | None) -> None:
        if self.ledger is not None:
            self.ledger.want(self.name, gradient)
        self.gradient = gradient

    def zero(self, gradient: Gradient) -> None:
        vars(gradient).update(vars(Gradient(is_dense=gradient.is_dense)))
        if gradient is self.gradient:
            self.set_gradient(gradient)

    def check_kept(self, gradient: Gradient) -> None:
        if gradient.stage is Stage.GONE:
            raise RuntimeError(f"The gradient of {self.values} is gone: {gradient.loss}.")

    def norm(self, gradient: Gradient) -> float:
        """Before its scale."""
        if gradient.norm is None and gradient.stage is Stage.HELD and self.ledger is not None:
            if self.ledger.ranks.count > 1:
                raise RuntimeError(
                    f"The norm of the gradient of {self.values} is not known, because the last "
                    "backward() failed or was under no_sync(). Use it after one that is not."
                )
            self.ledger.meet()
        if gradient.norm is None:
            self.check_kept(gradient)
        return gradient.norm or 0

    def download(self, gradient: Gradient, device: torch.device) -> torch.Tensor:
        """Brings it to this process, where it stays until it is zeroed."""
        if gradient.local is not None:
            return gradient.local
        instead = "use only its 2-norm, scale it or zero it, as clip_grad_norm_ does"
        if self.values.writers.count > 1:
            raise RuntimeError(
                f"The gradient of {self.values} is the mean of several ranks', and stays on the "
                f"server. There, {instead} with norm_type=2."
            )
        check_pull(4 * math.prod(self.values.shape), f"the gradient of {self.values}", instead)
        if gradient.stage is Stage.HELD and self.ledger is not None:
            self.ledger.settle()
        self.check_kept(gradient)
        if gradient.stage is Stage.ZERO or self.ledger is None:
            local = torch.zeros(self.values.shape, dtype=torch.float32, device=device)
        else:
            local = (
                to_torch(self.ledger.group.gradient(self.values.resident), device) * gradient.scale
            )
        gradient.stage, gradient.local, gradient.scale = Stage.LOCAL, local, 1
        if gradient is self.gradient:
            self.set_gradient(gradient)
        return local

    def add_locally(self, term: torch.Tensor) -> None:
        gradient = self.gradient
        if gradient is None or gradient.local is None:
            is_dense = not term.is_sparse or (gradient is not None and gradient.is_dense)
            self.set_gradient(Gradient(Stage.LOCAL, is_dense, local=term.clone(), is_own=True))
            return
        gradient.is_dense |= not term.is_sparse
        gradient.making = object()
        if gradient.local.is_sparse:
            gradient.local = term + gradient.local
        else:
            gradient.local += term

    def lose_gradient(self, why: str) -> None:
        """For a term that is not kept."""
        self.gradient = self.gradient or Gradient()
        if self.gradient.stage is not Stage.GONE:
            self.gradient.lose(why)
        self.gradient.norm = None


@dataclass(frozen=True)
class Terms:
    """On what an optimizer trains."""

    optimizer: str
    ranks: Ranks
    timeout: float


class Ledger:
    """This rank's side of one group. Optimizers of one kind that overlap may share it."""

    def __init__(self, group: Group, terms: Terms) -> None:
        self.group = group
        self.id: str = group._joined.group
        self.terms = terms
        self.ranks = terms.ranks
        self.syncs = True
        self.accounts: weakref.WeakValueDictionary[str, Account] = weakref.WeakValueDictionary()
        self.record_offset: int = group._joined.recorded_steps - group.steps
        self._held: dict[str, Gradient] = {}  # What the server holds, or may.
        self._unwanted: set[str] = set()  # Those of them that it is to drop.
        self._is_in_doubt = False
        self._open_step: tuple[int, list[Account], Callable[[Updated], None]] | None = None
        self._lock = threading.RLock()  # Autograd has a thread for each device.

    @staticmethod
    def join(accounts: Sequence[Account], terms: Terms, beside: Account | None) -> Ledger:
        """Puts them into one group: that of `beside`, or one that they are in, or a new one."""
        for account in [*accounts, *filter(None, [beside])]:
            if account.ledger is not None:
                account.ledger.settle()
        # A named weight may have an earlier run's state, which another optimizer must not drop.
        are_ours = [a.ledger is not None or a.values.resident.leased for a in accounts]
        for take in (False, True):
            chosen = [a for a, is_ours in zip(accounts, are_ours, strict=True) if is_ours == take]
            for first in range(0, len(chosen), _MOST_AT_ONCE):
                some = chosen[first : first + _MOST_AT_ONCE]
                group = _join([*filter(None, [beside]), *some], terms, take=take)
                key = (id(some[0].values.client), group._joined.group)
                ledger = _ledgers.setdefault(key, Ledger(group, terms))
                ledger._admit(some, group, terms)
                beside = some[0]
        return ledger

    def forget(self, account: Account) -> None:
        for name in [name for name, each in self.accounts.items() if each is account]:
            self._drop(name, _MOVED)
            del self.accounts[name]
        account.ledger = None

    def want(self, name: str, gradient: Gradient | None) -> None:
        """Says what that weight's `.grad` now is."""
        if (
            gradient is not None
            and gradient.stage is Stage.HELD
            and self._held.get(name) is gradient
        ):
            self._unwanted.discard(name)
        elif name in self._held:
            self._unwanted.add(name)

    def backward(
        self, calls: Sequence[Call], are_dense: Mapping[Account, bool], pool: str | None
    ) -> list[Result]:
        """Sends `calls`, which add to those accounts' gradients."""
        with self._request():
            self._drop_unwanted()
            for account in are_dense:
                if account.gradient is not None and account.gradient.local is not None:
                    self._upload(account, account.gradient)
                    account.gradient = Gradient(Stage.HELD, account.gradient.is_dense)
            if any(a.gradient is not None and a.gradient.scale != 1 for a in are_dense):
                self._apply_scales()
            # Before the call, which may count even if it raises.
            for account, is_dense in are_dense.items():
                gradient = self._hold(account)
                gradient.norm = None
                gradient.is_dense |= is_dense
            return self.group.backward(calls, pool=pool)

    def meet(self) -> None:
        """Waits for every rank, and learns the norms."""
        with self._request():
            self._drop_unwanted()
            if self.ranks.count > 1:  # The others may have added to theirs.
                self._apply_scales()
            norms = self.group.barrier()
            for name, gradient in self._held.items():
                gradient.norm = norms.get(name, 0)
            for name in norms.keys() - self._held.keys():
                account = self.accounts.get(name)
                if account and (not account.gradient or account.gradient.stage is Stage.ZERO):
                    self._hold(account).norm = norms[name]

    def step(
        self, options: Mapping[Account, Mapping[str, object]], finish: Callable[[Updated], None]
    ) -> None:
        """`finish` runs once the step is known to have been taken, which may be after an error."""
        with self._request():
            gradients = {a: a.gradient for a in options if a.gradient is not None}
            if self.ranks.count == 1 and any(
                g.norm is None and g.scale == 0 for g in gradients.values()
            ):
                self.meet()  # To tell whether that gives NaN.
            self._drop_unwanted()
            for account, gradient in gradients.items():
                account.check_kept(gradient)
                _check_scale(gradient)
            for account, gradient in gradients.items():
                if gradient.local is not None:
                    self._upload(account, gradient)
                    self._unwanted.add(account.name)  # If the step fails.
            shared: Mapping[str, object] = next(iter(options.values()), {})
            updates = {a.name: _update_of(a.gradient, own, shared) for a, own in options.items()}
            self._open_step = (self.group.steps, list(options), finish)
            for account in options:
                account.values.changes += 1
            response = self.group._step(shared, updates, only=True)
            for account, gradient in gradients.items():
                if gradient.norm is None and account.name in response.norms:
                    gradient.norm = response.norms[account.name]
            self._close_step(response.updated)

    def rest(self, how: training_pb2.Rest.ValueType) -> None:
        """Lets the other ranks go on without this one, or with REST_UNSPECIFIED comes back."""
        with self._request():
            self._rejoin([], keep_gradients=False, rest=how)
            for name in list(self._held):
                self._drop(name, _USED_UP)

    def load_state(self, request: training_pb2.LoadOptimizerStateRequest) -> list[Resident]:
        """Returns what was set aside."""
        values = next(iter(self.accounts.values())).values
        request.group, request.lease = self.id, values.client._lease.id()
        response = self.group._transport.unary(
            "LoadOptimizerState", request, training_pb2.LoadOptimizerStateResponse
        )
        return [values.resident._temporary(proto) for proto in response.set_aside]

    def settle(self) -> None:
        """Finds out what became of a request that was interrupted, or that got no answer."""
        with self._lock:
            if not self._is_in_doubt:
                return
            before, accounts, _ = self._open_step or (0, [], None)
            # It waits for any step of these, and ends every request of ours that has not begun.
            self._rejoin(accounts, keep_gradients=True)
            if self._open_step is not None and self.group.steps > before:
                self._close_step({a.name: summary_of(a.values.resident) for a in accounts})
            self._open_step, self._is_in_doubt = None, False

    @contextmanager
    def _request(self) -> Iterator[None]:
        with self._lock:
            self.settle()
            try:
                yield
            except BaseException as error:
                self._is_in_doubt = not is_refusal(error)
                if not self._is_in_doubt:
                    self._open_step = None
                raise

    def _rejoin(self, accounts: Sequence[Account], **fields: object) -> None:
        members = accounts or [a for a in self.accounts.values() if a.values.resident.group][:1]
        if members:
            self.group = _join(members, self.terms, **fields)

    def _admit(self, accounts: Sequence[Account], group: Group, terms: Terms) -> None:
        if terms.ranks.count != self.ranks.count:
            for name in list(self._held):
                self._drop(name, _MOVED)
        self.group, self.terms, self.ranks = group, terms, terms.ranks
        for account in accounts:
            name, before = account.name, account.ledger
            if (other := self.accounts.get(name)) not in (None, account):
                self.forget(other)
            if before is not self:
                self._take_gradient(name, before)
            if before is not None and before.terms.optimizer != terms.optimizer:
                account.lose_state("several ranks have trained the weight with another optimizer")
            account.values.resident.group = self.id
            self.accounts[name], account.ledger = account, self

    def _take_gradient(self, name: str, before: Ledger | None) -> None:
        self._held[name] = Gradient()  # An earlier module of that name may have left one.
        self._unwanted.add(name)
        if before is None:
            return
        is_wanted = name in before._held and name not in before._unwanted
        if is_wanted and before.ranks.count == self.ranks.count:
            self._held[name] = before._held.pop(name)
            self._unwanted.discard(name)
        before._drop(name, _MOVED)
        before.accounts.pop(name, None)

    def _hold(self, account: Account) -> Gradient:
        gradient = self._held[account.name] = account.gradient = account.gradient or Gradient()
        gradient.stage = Stage.HELD
        return gradient

    def _drop(self, name: str, why: str) -> None:
        gradient = self._held.get(name)
        if gradient is not None and gradient.stage is Stage.HELD:
            gradient.lose(why)
        self._held.pop(name, None)
        self._unwanted.discard(name)

    def _drop_unwanted(self) -> None:
        names = list(self._unwanted)
        if names:
            with self.group._turn() as ticket:
                is_all = len(names) == len(self._held)
                request = training_pb2.ZeroGradRequest(
                    ticket=ticket, parameters=[] if is_all else names
                )
                self.group._transport.unary("ZeroGrad", request, training_pb2.ZeroGradResponse)
        for name in names:
            self._drop(name, _REPLACED)

    def _apply_scales(self) -> None:
        scaled = {name: gradient for name, gradient in self._held.items() if gradient.scale != 1}
        if not scaled:
            return
        try:
            self.group.scale_grad({name: gradient.scale for name, gradient in scaled.items()})
        except BaseException:
            for name, gradient in scaled.items():
                gradient.lose(
                    "scaling it was cut short. Call zero_grad(), and run backward() again"
                )
                self._unwanted.add(name)
            raise
        for gradient in scaled.values():
            gradient.scale, gradient.norm = 1, None

    def _upload(self, account: Account, gradient: Gradient) -> None:
        assert gradient.local is not None
        local = gradient.local.detach().to_dense().cpu()
        rows = None
        if local.dim() == 2:  # Rows of zeros need not travel, and a lazy step must not see them.
            rows = local.ne(0).any(1).nonzero()[:, 0].numpy()
            local = local[rows]
        call, argument = identity(account.values.resident, account.values, rows)
        self._held[account.name] = Gradient()
        self.group.backward(
            [replace(call, grad_output=local, accumulate=[argument], gradients_only=True)]
        )

    def _close_step(self, updated: Updated) -> None:
        assert self._open_step is not None
        _, accounts, finish = self._open_step
        for account in accounts:
            self._drop(account.name, _USED_UP)
            if account.name in updated:
                with account.values.changing():
                    account.has_own_state, account.is_state_replaced = True, False
        finish(updated)
        self._open_step = None


def identity(weight: object, values: Values, rows: object = None) -> tuple[Call, str]:
    """A call whose output is a matrix or a vector itself, and the argument that `weight` is."""
    if len(values.shape) == 2:
        indices = np.arange(values.shape[0]) if rows is None else rows
        return Call("embedding", {"input": indices, "weight": weight}), "weight"
    if len(values.shape) != 1:
        raise RuntimeError(
            f"{values} is neither a matrix nor a vector, so only the functions of "
            "lossd.torch.functional can give it a gradient."
        )
    zeros = values._create((values.shape[0], 1), "zeros")
    return Call(
        "linear", {"input": np.zeros(1, zeros.dtype), "weight": zeros, "bias": weight}
    ), "bias"


def is_refusal(error: BaseException) -> bool:
    """Whether the server is known to have done nothing."""
    return isinstance(error, Error) and error.reason not in _DOUBTFUL


def summary_of(resident: Resident) -> training_pb2.StateSummary:
    now = resident._get()
    return training_pb2.StateSummary(steps=now.optimizer_steps, tensors=now.optimizer_state)


def _join(accounts: Sequence[Account], terms: Terms, **fields: object) -> Group:
    request = training_pb2.JoinGroupRequest(
        parameters=[reference(account.values.resident) for account in accounts],
        optimizer=terms.optimizer,
        rank=terms.ranks.rank,
        ranks=terms.ranks.count,
        **{"keep_gradients": True, **fields},  # type: ignore[arg-type]
    )
    return accounts[0].values.client._join(request, terms.timeout)


def _check_scale(gradient: Gradient) -> None:
    is_finite = math.isfinite(gradient.norm or 0)
    if not math.isfinite(gradient.scale) or (gradient.scale == 0 and not is_finite):
        raise RuntimeError(
            "The gradients were scaled to NaN, as clipping does when one is not finite. No weight "
            "has changed: call zero_grad(), and skip this step."
        )


def _update_of(
    gradient: Gradient | None, own: Mapping[str, object], shared: Mapping[str, object]
) -> Update:
    differences = {} if own is shared else {k: v for k, v in own.items() if v != shared[k]}
    if gradient is None:
        return Update(differences)
    if gradient.scale != 1:
        differences["scale"] = gradient.scale
    # A norm can still be read after the step.
    return Update(
        differences, gradient.is_dense, zeros_if_none=True, with_norm=gradient.norm is None
    )
