"""The server holds one optimizer state for each weight. This puts there the one that is wanted.

A tensor that has to make way, and that something still refers to, becomes an unnamed resident. So
an earlier optimizer, or a state that was stashed, can come back at no cost.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from lossd._resident import Resident, reference
from lossd.torch._anchored import Anchored
from lossd.torch._ledger import Account, Ledger, is_refusal
from lossd.torch._values import Values
from lossd.v1 import training_pb2


@dataclass
class State:
    updates: int = 0
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)


def slot(account: Account, name: str, shape: tuple[int, ...]) -> Values:
    """The values that the server now has under that name."""
    values = _live(account, name)
    if values is None:
        values = Values(account.values.resident, name, shape)
        _bind(account, name, values)
    return values


def note_state(account: Account, summary: training_pb2.StateSummary) -> None:
    account.updates = summary.steps
    for name in summary.tensors:
        account.slots.setdefault(name, lambda: None)
        if (values := _live(account, name)) is not None:
            values.changes += 1


def take_up(account: Account, name: str, tensor: object) -> None:
    """For a tensor that had no values yet, once a step has made them."""
    if (
        isinstance(tensor, Anchored)
        and tensor._contents.unmade is not None
        and _live(account, name) is None
    ):
        _bind(account, name, tensor._contents)
        tensor._contents.changes += 1


def is_in_place(account: Account, name: str, tensor: object) -> bool:
    return isinstance(tensor, Anchored) and tensor._contents is _live(account, name)


def has_state(account: Account, state: State) -> bool:
    return (
        state.updates == account.updates
        and state.tensors.keys() == account.slots.keys()
        and all(is_in_place(account, name, tensor) for name, tensor in state.tensors.items())
    )


def set_state_aside(account: Account) -> None:
    """Before the weight leaves its group."""
    ledger = account.current_ledger()
    if ledger is not None and ledger.ranks.count == 1 and account.slots:
        ledger.settle()
        load(ledger, {account: State()})


def load(ledger: Ledger, states: Mapping[Account, State], steps: int | None = None) -> None:
    """In one request. The ranks' states are equal, so only the first sends its own."""
    request = training_pb2.LoadOptimizerStateRequest()
    if steps is not None:
        request.recorded_steps = steps
    plans = [_Plan(account, state, ledger) for account, state in states.items()]
    aside: list[Resident] = []
    if ledger.ranks.rank == 0:
        taken: set[Values] = set()
        request.states.extend(plan.stage(taken) for plan in plans)
        try:
            aside = ledger.load_state(request)
        except BaseException as error:
            for plan in plans:
                plan.recover(error)
            raise
    if steps is not None:
        ledger.record_offset = steps - ledger.group.steps
    for plan in plans:
        plan.conclude(aside)


class _Plan:
    """What becomes of one weight's state."""

    def __init__(self, account: Account, state: State, ledger: Ledger) -> None:
        self._account = account
        self._updates = state.updates
        self._kept = [n for n, tensor in state.tensors.items() if is_in_place(account, n, tensor)]
        self._new = {n: tensor for n, tensor in state.tensors.items() if n not in self._kept}
        live = {name: _live(account, name) for name in account.slots if name not in self._kept}
        self._displaced = {name: values for name, values in live.items() if values is not None}
        self._sets_aside = ledger.ranks.count == 1
        self._sources: dict[str, Resident] = {}
        self._moving: dict[str, Values] = {}

    def stage(self, taken: set[Values]) -> training_pb2.NewState:
        weight = self._account.values.resident
        for name, tensor in self._new.items():
            if (
                not isinstance(tensor, Anchored)
                or tensor._contents.client is not self._account.values.client
            ):
                self._sources[name] = weight._put_beside(_pulled(tensor))
                continue
            values = tensor._contents
            if values in taken or not (values.is_spare and values.dtype == torch.float32):
                values = values.copy(torch.float32)
            taken.add(values)
            self._sources[name], self._moving[name] = values.resident, values
        return training_pb2.NewState(
            parameter=reference(weight),
            steps=self._updates,
            tensors={name: reference(source) for name, source in self._sources.items()},
            keep=self._kept,
            set_aside=self._displaced if self._sets_aside else (),
        )

    def recover(self, error: BaseException) -> None:
        """After a failure, which may have come after the server had made the change."""
        if is_refusal(error):
            return
        for values in [*self._displaced.values(), *self._moving.values()]:
            values.gone = f"{values} is gone, since a change of state was cut short. Load it again."
        self._account.updates = -1  # Equal to no state's.
        self._account.slots = {name: self._account.slots[name] for name in self._kept}

    def conclude(self, aside: list[Resident]) -> None:
        """Takes its own from the start of `aside`."""
        account = self._account
        for values in self._displaced.values():
            if self._sets_aside:
                values.set_aside(aside.pop(0))
            else:
                values.gone = (
                    f"{values} is gone, since several ranks have replaced it. Keep the optimizer's "
                    "state with copy.deepcopy(optimizer.state_dict()), and load that."
                )
        account.slots = {name: account.slots[name] for name in self._kept}
        account.slots |= {name: lambda: None for name in self._new}
        account.updates = self._updates
        account.has_own_state = account.is_state_replaced = True
        for source in self._sources.values():
            source._note_used_up()
        for name, values in self._moving.items():
            _bind(account, name, values)


def _pulled(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor._contents.read() if isinstance(tensor, Anchored) else tensor.detach()).float()


def _live(account: Account, name: str) -> Values | None:
    return account.slots[name]() if name in account.slots else None


def _bind(account: Account, name: str, values: Values) -> None:
    values.move_to(account.values.resident, name)
    values.sharers = account.values.sharers
    account.slots[name] = weakref.ref(values)
