"""The remote part of an optimizer's state_dict."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from lossd._errors import local_error
from lossd.torch._anchored import Anchored
from lossd.torch._mirror import Download, Mirror
from lossd.torch._references import check_reference, is_reference, reference_to, saves_references
from lossd.torch._trainee import Trainee

StateDict = dict[str, Any]

_WAITS = "lossd_waits"


def save(trainee: Trainee, saved: StateDict) -> StateDict:
    """Finishes what PyTorch has made of `optimizer.state`."""
    for index, p in _numbered(trainee, saved):
        # Any other state is in no checkpoint, so goes by value.
        if saves_references() and trainee.is_installed(p):
            saved["state"][index] = reference_to(p)
            p._account.is_state_replaced = False
        elif saves_references() and _may_wait(trainee, p):
            saved["state"][index] = reference_to(p) | {_WAITS: True}
        elif index in saved["state"]:
            saved["state"][index] = _mirrored(saved["state"][index])
    # Where a module's has its versions, so that the keys stay PyTorch's.
    result: Any = collections.OrderedDict(saved)
    result._metadata = {"steps": trainee.steps}
    return result  # type: ignore[no-any-return]


def load(trainee: Trainee, saved: StateDict, load_stock: Callable[[StateDict], None]) -> None:
    """All of it, or none."""
    optimizer = trainee.optimizer
    before = optimizer.state, optimizer.param_groups, trainee.steps, trainee.has_history
    remote: dict[Anchored, Any] = {}
    counts: list[Any] = [getattr(saved, "_metadata", {}).get("steps")]

    # PyTorch would cast the state to its weight's type. The user's own hooks see all of it.
    def take_out(_: object, whole: StateDict) -> StateDict:
        numbered = dict(_numbered(trainee, whole))
        remote.update({p: whole["state"].get(index, {}) for index, p in numbered.items()})
        steps = [
            int(s["step"])
            for s in whole["state"].values()
            if isinstance(s, Mapping) and "step" in s
        ]
        counts.append(max(steps, default=0))
        return whole | {"state": {i: s for i, s in whole["state"].items() if i not in numbered}}

    def put_back(_: object) -> None:
        references = {p: remote.pop(p) for p in list(remote) if is_reference(remote[p])}
        for p, reference in references.items():
            check_reference(p, reference)
            _check_not_replaced(p)
        for p in references:
            p._account.has_own_state = False
            trainee.greeted.discard(p._account)
        for p, state in remote.items():
            trainee.greeted.add(p._account)
            if state:
                own = before[0].get(p, {})
                optimizer.state[p] = {k: _adopted(v, own.get(k)) for k, v in state.items()}
        trainee.has_history = counts[0] is not None or not references
        if trainee.has_history:
            trainee.steps = counts[1] if counts[0] is None else counts[0]
        joined = {p for p, reference in references.items() if _WAITS not in reference}
        every = [*references, *remote]
        trainee.take([p for p in every if p.requires_grad or p._account.ledger or p in joined])
        trainee.install(remote)
        for p in joined:  # So that a later optimizer starts afresh.
            p._account.has_own_state = True

    with (
        optimizer.register_load_state_dict_pre_hook(take_out),
        optimizer.register_load_state_dict_post_hook(put_back, prepend=True),
    ):
        try:
            load_stock(saved)
        except BaseException:
            optimizer.state, optimizer.param_groups, trainee.steps, trainee.has_history = before
            raise


def _numbered(trainee: Trainee, saved: StateDict) -> Iterator[tuple[Any, Anchored]]:
    for own, other in zip(trainee.optimizer.param_groups, saved["param_groups"], strict=False):
        for parameter, index in zip(own["params"], other["params"], strict=False):
            if isinstance(parameter, Anchored):
                yield index, parameter


def _may_wait(trainee: Trainee, p: Anchored) -> bool:
    """A frozen weight may have an earlier run's state, which no optimizer has asked for yet."""
    return p._account.ledger is None and not p.resident.leased and p._account not in trainee.greeted


def _check_not_replaced(p: Anchored) -> None:
    if p._account.is_state_replaced:
        raise local_error(
            "STATE_LOST",
            [p.resident.name],
            f"other optimizer state has been loaded for {p._contents} since this one was saved.",
            "restore the checkpoint, build the model, and load this optimizer before the others.",
        )


class _StateMirror(Mirror):
    """A stock optimizer that loads one gets a copy. Else each of its steps would be uploaded."""

    _step: object

    def to(self, *args: Any, **keywords: Any) -> torch.Tensor:
        if args or keywords.keys() != {"dtype", "device"}:  # As its load_state_dict asks.
            return super().to(*args, **keywords)
        if isinstance(self._step, torch.Tensor):
            self._step.data = self._step.clone()
        return super().to(**keywords, copy=True)


def _mirrored(state: dict[str, Any]) -> dict[str, Any]:
    saved = dict(state)
    if isinstance(state.get("step"), torch.Tensor):
        saved["step"] = state["step"].detach()
    for name, value in state.items():
        if isinstance(value, Anchored):
            saved[name] = _StateMirror.of(Download.for_state_dict(value._contents))
            saved[name]._step = saved.get("step")
    return saved


def _adopted(saved: object, own: object) -> object:
    """A copy, unless it is the very tensor that the optimizer has."""
    if isinstance(saved, Mirror) and isinstance(own, Anchored):
        download = saved._download
        is_whole = download.rows is None and saved.is_set_to(download.tensor)
        if is_whole and download.values is own._contents:
            return own
    if saved is own or not isinstance(saved, torch.Tensor):
        return saved
    is_plain = not isinstance(saved, Mirror | Anchored) and saved.dim() > 0
    return saved if is_plain else copy.deepcopy(saved)
