"""The remote side of an optimizer.

It keeps no list of its own. Whenever it matters, it reads the optimizer's `param_groups` and
`state`, and makes the server agree with them.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from lossd.torch import _passes, _slots
from lossd.torch._anchored import Anchored
from lossd.torch._ddp import has_ddp, share
from lossd.torch._ledger import Account, Ledger, Stage, Terms, Updated, summary_of
from lossd.torch._ranks import Ranks
from lossd.torch._remote_tensor import RemoteTensor
from lossd.torch._slots import State
from lossd.torch._values import Values

ParamGroup: TypeAlias = dict[str, Any]

_MASTER = "master"


@dataclass(frozen=True)
class Rule:
    """One of the server's optimizers, in PyTorch's terms."""

    name: str
    options: tuple[str, ...]
    tensors: tuple[str, ...]
    step_type: Callable[[int], Any] | None = lambda n: torch.tensor(float(n), device="cpu")
    is_rowwise: bool = False
    initial: str = ""  # If its state exists from the start: the option that it starts at.
    needs_sparse: bool = False


def remote_in(group: ParamGroup) -> list[Anchored]:
    return [p for p in group["params"] if isinstance(p, Anchored)]


class Trainee:
    def __init__(
        self, optimizer: torch.optim.Optimizer, rule: Rule, ranks: Ranks, timeout: float
    ) -> None:
        self.rule = rule
        self.terms = Terms(rule.name, ranks, timeout)
        self.ledger: Ledger | None = None
        self.steps = 0
        # It has stepped or been loaded, so takes no count from the server.
        self.has_history = False
        # Marks the gradients of a step that the server has taken, and the local part has not.
        self.ahead_with: list[object] | None = None
        # These have been offered the state that an earlier run left.
        self.greeted: weakref.WeakSet[Account] = weakref.WeakSet()
        self._optimizer = weakref.ref(optimizer)
        _passes.register(self)

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    def parameters(self) -> list[Anchored]:
        groups = getattr(self._optimizer(), "param_groups", ())
        return [p for group in groups for p in remote_in(group)]

    def welcome(self, groups: Sequence[ParamGroup]) -> None:
        """For new groups. Every rank must call it, with the same parameters."""
        parameters = [p for group in groups for p in remote_in(group)]
        for group in filter(remote_in, groups):
            self.options_of(group)
        ranks = self.terms.ranks
        if parameters and ranks.distributed and ranks.count > 1:
            share([p._account for p in parameters])
        for p in parameters:
            if p._account.ledger is not None:
                p.resident.refresh()  # It may have left its group by another handle.
            if self.rule.initial and not self.optimizer.state.get(p):
                self.optimizer.state[p] = self._initial_state(p)
        for p in (p for group in groups for p in group["params"] if ranks.count > 1):
            if p.requires_grad and not isinstance(p, Anchored):
                p.register_post_accumulate_grad_hook(_MeetingHook(self))
        self._take([p for p in parameters if p.requires_grad], self._is_free)

    def enrol(self) -> None:
        """Joins with the weights that need a gradient, and have nowhere to keep it."""
        homeless = [p for p in self.parameters() if p._account.current_ledger() is None]
        self._take([p for p in homeless if p.requires_grad], self._is_free)

    def take(self, parameters: Sequence[Anchored]) -> None:
        """Brings them into its own group, from any other."""
        self._take(parameters, lambda _: True)

    def settle(self) -> None:
        if self.ledger is not None:
            self.ledger.settle()
        for state in self.optimizer.state.values():
            master = state.get(_MASTER) if isinstance(state, dict) else None
            if isinstance(master, Anchored) and master._contents.gone:  # As after a cast.
                del state[_MASTER]

    def step(self) -> None:
        self.settle()
        chosen = self._choose()
        gradients = [p._account.gradient for p in chosen if p._account.gradient is not None]
        marks = [gradient.mark() for gradient in gradients]
        if marks == self.ahead_with and all(g.stage is not Stage.HELD for g in gradients):
            return
        self.enrol()
        self.take(list(chosen))
        self._check_sparse(chosen)
        # It holds the optimizer, since it may run after the caller has let go of that.
        finish = functools.partial(self._finish, self.optimizer, chosen, marks, self.steps + 1)
        if self.ledger is None or not self._members():
            finish({})
            return
        self.install(chosen)
        self.ledger.step({p._account: options for p, options in chosen.items()}, finish)

    def is_installed(self, p: Anchored) -> bool:
        """Whether the server has just what `optimizer.state` has for it."""
        is_ours = self.ledger is not None and p._account.ledger is self.ledger
        return is_ours and _slots.has_state(p._account, self._wanted(p))

    def install(self, parameters: Iterable[Anchored]) -> None:
        """Gives the server what `optimizer.state` has for those of them that are in its group."""
        if self.ledger is None or not self._members():
            return
        ours = [p for p in parameters if p._account.ledger is self.ledger]
        states = {p: self._wanted(p) for p in ours}
        changed = {p: s for p, s in states.items() if not _slots.has_state(p._account, s)}
        is_counted = self.ledger.group.steps + self.ledger.record_offset == self.steps
        if changed or not is_counted:
            _slots.load(self.ledger, {p._account: s for p, s in changed.items()}, self.steps)
        for p in changed if self.terms.ranks.rank == 0 else ():
            self.show(p)

    def show(self, p: Anchored) -> None:
        """Writes the server's state into `optimizer.state`, as PyTorch's own step would."""
        account = p._account
        if not account.slots and (self.rule.step_type is None or account.updates == 0):
            return
        state = self.optimizer.state.setdefault(p, {})
        if isinstance(state.get("step"), torch.Tensor):
            state["step"].fill_(account.updates)
        elif self.rule.step_type is not None:
            state["step"] = self.rule.step_type(account.updates)
        for name in account.slots:
            _slots.take_up(account, name, state.get(name))
            if not _slots.is_in_place(account, name, state.get(name)):
                values = _slots.slot(account, name, self._shape_of(p, name))
                state[name] = RemoteTensor._over(values, p.device)
        if _MASTER not in account.slots:
            state.pop(_MASTER, None)

    def catch_up(self) -> None:
        """After the other ranks have stepped without this one."""
        assert self.ledger is not None
        self.steps = self.ledger.group.steps + self.ledger.record_offset
        for p in self.parameters():
            if p._account.ledger is self.ledger:
                with p._contents.changing():
                    _slots.note_state(p._account, summary_of(p.resident))
                self.show(p)

    def options_of(self, group: ParamGroup) -> dict[str, object]:
        for name in ("amsgrad", "differentiable"):
            if group.get(name):
                raise ValueError(f"Remote parameters do not support {name}=True. Leave it out.")
        if self.rule.name == "adamw" and not group.get("decoupled_weight_decay", True):
            raise ValueError("AdamW's weight decay is always decoupled. Use Adam for this group.")
        # As in PyTorch, a group cannot have a start of its own.
        given = group | {k: v for k, v in self.optimizer.defaults.items() if k == self.rule.initial}
        options = {name: given[name] for name in ("lr", *self.rule.options)}
        if "betas" in options:
            options["beta1"], options["beta2"] = options.pop("betas")
        numbers = {k: v.item() if isinstance(v, torch.Tensor) else v for k, v in options.items()}
        return numbers | {"maximize": bool(group.get("maximize"))}

    def _choose(self) -> dict[Anchored, Mapping[str, object]]:
        """The parameters that a step may update, with their options."""
        chosen: dict[Anchored, Mapping[str, object]] = {}
        is_alone = self.terms.ranks.count == 1
        for group in filter(remote_in, self.optimizer.param_groups):
            options = self.options_of(group)
            for p in remote_in(group):
                # Another rank may have a gradient for it.
                if p._account.gradient is None and (is_alone or not p.requires_grad):
                    continue
                if p in chosen:
                    raise ValueError(
                        f"The optimizer lists {p._contents} twice, which PyTorch would step twice. "
                        "List each parameter once, as list(dict.fromkeys(parameters)) does."
                    )
                p._contents.check_has_no_alias()
                chosen[p] = options
        return chosen

    def _is_free(self, account: Account) -> bool:
        """Else it stays with its present optimizer, until this one steps."""
        return account.ledger is None or account.ledger.ranks != self.terms.ranks

    def _members(self) -> list[Account]:
        """One of those that keep its group alive, if any does."""
        accounts = self.ledger.accounts.values() if self.ledger is not None else ()
        return next(([a] for a in accounts if a.values.resident.group == a.ledger.id), [])  # type: ignore[union-attr]

    def _take(self, parameters: Sequence[Anchored], may_take: Callable[[Account], bool]) -> None:
        accounts = {p._account: p for p in parameters}
        absent = [
            a for a in accounts if self.ledger is None or a.current_ledger() is not self.ledger
        ]
        if new := [a for a in absent if a.current_ledger() is None or may_take(a)]:
            self._check_distinct()
            for account in new:
                self._check_shared(account.values)
                if account.ledger is not None and account.ledger.terms.optimizer != self.rule.name:
                    _slots.set_state_aside(account)
            unknown = [a for a in new if a.ledger is None and _may_have_state(a.values)]
            self.ledger = Ledger.join(new, self.terms, next(iter(self._members()), None))
            for account in unknown:
                _slots.note_state(account, summary_of(account.values.resident))
        for account, p in accounts.items():
            if account not in self.greeted and account.ledger is not None:
                self._greet(p, account.ledger)

    def _greet(self, p: Anchored, ledger: Ledger) -> None:
        """A named weight goes on from where an earlier run left it."""
        self.greeted.add(p._account)
        if (
            p._account.has_own_state
            or p.resident.leased
            or ledger.terms.optimizer != self.rule.name
        ):
            return
        if not self.has_history:
            self.steps = ledger.group.steps + ledger.record_offset
        if not self._wanted(p).tensors:
            self.show(p)

    def _wanted(self, p: Anchored) -> State:
        state = self.optimizer.state.get(p) or {}
        names = (*self.rule.tensors, *([_MASTER] if p.dtype != torch.float32 else []))
        tensors = {name: state[name] for name in names if state.get(name) is not None}
        if self.rule.step_type is None:
            updates = max(p._account.updates, 0)
        else:
            required = ("step", *self.rule.tensors)
            lacking = [name for name in required if state.get(name) is None]
            if 0 < len(lacking) < len(required):
                raise RuntimeError(
                    f"The optimizer state of {p._contents} lacks {lacking[0]!r}. Load the state of "
                    "the same kind of optimizer, or clear that weight's to start afresh."
                )
            updates = int(state.get("step", 0))
        initial = self.optimizer.defaults.get(self.rule.initial)
        for name, tensor in list(tensors.items()):
            if isinstance(tensor, Anchored) and tensor._contents.gone:
                raise RuntimeError(tensor._contents.gone)
            if (
                isinstance(tensor, Anchored)
                and initial is not None
                and tensor._contents.unmade == initial
            ):
                del tensors[name]  # The step makes it.
        return State(updates, tensors)

    def _initial_state(self, p: Anchored) -> dict[str, Any]:
        assert self.rule.step_type is not None
        state = {"step": self.rule.step_type(0)}
        for name in self.rule.tensors:
            values = Values(p.resident, name, self._shape_of(p, name))
            values.unmade = self.optimizer.defaults[self.rule.initial]
            state[name] = RemoteTensor._over(values, p.device)
        return state

    def _shape_of(self, p: Anchored, name: str) -> tuple[int, ...]:
        shape = p._contents.shape
        return shape[:1] if self.rule.is_rowwise and name != _MASTER else shape

    def _finish(
        self,
        _: object,
        stepped: Iterable[Anchored],
        marks: list[object],
        steps: int,
        updated: Updated,
    ) -> None:
        for p in stepped:
            if p._account.name in updated:
                _slots.note_state(p._account, updated[p._account.name])
                self.show(p)
        self.steps, self.ahead_with, self.has_history = steps, marks, True

    def _check_distinct(self) -> None:
        names = Counter(a.name for a in {p._account for p in self.parameters() if p.requires_grad})
        if twice := [name for name, count in names.items() if count > 1]:
            raise ValueError(
                f"Two parameters stand for the resident {min(twice)!r}. Give their modules "
                "different names, or tie them as in head.weight = table.weight."
            )

    def _check_shared(self, values: Values) -> None:
        ranks = self.terms.ranks
        if ranks.count > 1 and values.resident.leased and values.writers.count == 1:
            raise ValueError(
                f"The other ranks cannot find {values}. Give its module a name=; or, under "
                "torch.distributed, leave out rank and ranks, and pass it to the optimizer's "
                "constructor or to add_param_group."
            )
        if not ranks.distributed or values.sharers is None:
            values.sharers = ranks

    def _check_sparse(self, parameters: Iterable[Anchored]) -> None:
        for p in parameters if self.rule.needs_sparse else ():
            if p._account.gradient is not None and p._account.gradient.is_dense:
                raise RuntimeError(
                    f"SparseAdam does not support dense gradients, and {p._contents} has one. "
                    "Build its table with sparse=True, or use Adam."
                )


class _MeetingHook:
    """Without DDP, a local gradient is what tells of a backward() that used no remote weight."""

    def __init__(self, trainee: Trainee) -> None:
        self._trainee = weakref.ref(trainee)

    def __call__(self, _: torch.Tensor) -> None:
        trainee = self._trainee()
        if trainee and trainee.ledger and trainee.ledger.syncs and not has_ddp():
            _passes.meet_after_backward(trainee.ledger)


def _may_have_state(values: Values) -> bool:
    return not values.resident.leased or bool(values.resident.group)


_NAMESAKES = ("SGD", "Adagrad", "Adam", "AdamW", "SparseAdam")


def refuse_stock_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """A hook for every step. One that wraps an optimizer of ours may go on."""
    if hasattr(optimizer, "_trainee"):
        return
    remote = [p for group in optimizer.param_groups for p in remote_in(group) if p.requires_grad]
    kind = type(optimizer)
    if remote and not kind.__module__.startswith("torch.optim"):
        trainees = [each for each in _passes.enrollers() if isinstance(each, Trainee)]
        ours = {p._account for trainee in trainees for p in trainee.parameters()}
        remote = [p for p in remote if p._account not in ours]
    if not remote:
        return
    advice = (
        f"Use lossd.torch.optim.{kind.__name__}, which takes the same arguments and local ones too."
    )
    if kind.__name__ not in _NAMESAKES:
        advice = (
            f"Keep it for the local ones, and give the remote ones to {', '.join(_NAMESAKES)} or "
            "RowwiseAdagrad of lossd.torch.optim."
        )
    raise RuntimeError(
        f"{kind.__name__} cannot update {remote[0]._contents}, a remote parameter. {advice}"
    )
