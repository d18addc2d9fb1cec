"""How remote parameters go into a state_dict, and come back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from lossd._errors import local_error
from lossd.torch._parameter import RemoteParameter
from lossd.torch._tensors import to_torch

_by_reference = ContextVar("by_reference", default=False)

_REVISION = "lossd_revision"


@contextmanager
def state_by_reference() -> Iterator[None]:
    """Inside, a state_dict names the values of remote parameters, and does not download them.

    Loading it raises STATE_LOST unless the server has those very values, as it does after it has
    restored a checkpoint of the same step.
    """
    token = _by_reference.set(True)
    try:
        yield
    finally:
        _by_reference.reset(token)


def _reference(parameter: RemoteParameter) -> dict[str, Any]:
    if parameter.resident.leased:
        raise RuntimeError(
            f"{parameter} has no name, so no checkpoint holds it. Give its module a name=, or "
            "take the state_dict outside state_by_reference()."
        )
    return {_REVISION: parameter.resident.refresh().revision}


def _holds_reference(parameter: RemoteParameter, saved: object) -> bool:
    """Raises for a reference to other values."""
    if not isinstance(saved, Mapping) or _REVISION not in saved:
        return False
    resident = parameter.resident.refresh()
    if resident.revision != saved[_REVISION]:
        raise local_error(
            "STATE_LOST",
            [resident.name],
            f"the server's {resident.name!r} is not the one that this state_dict was saved with.",
            "restore the checkpoint of the same step with client.checkpoints.restore(name), and "
            "then build the model.",
        )
    return True


def optimizer_state(parameter: RemoteParameter) -> dict[str, Any]:
    """In PyTorch's own form."""
    if _by_reference.get():
        return _reference(parameter)
    steps, tensors = parameter.resident.optimizer_state()
    state = {name: to_torch(array) for name, array in tensors.items()}
    return {"step": torch.tensor(float(steps)), **state} if state else {}


def load_optimizer_state(parameter: RemoteParameter, saved: Mapping[str, Any]) -> None:
    if _holds_reference(parameter, saved):
        return
    tensors = {name: t.float() for name, t in saved.items() if name != "step" and t is not None}
    parameter.resident.load_optimizer_state(int(saved.get("step", 0)), tensors)


class SavesRemoteParameters(torch.nn.Module):
    """A module whose state_dict has the values of its remote parameters, as a local one's would."""

    def _remote_parameters(self) -> dict[str, RemoteParameter]:
        return {name: p for name, p in self._parameters.items() if isinstance(p, RemoteParameter)}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, p in {} if keep_vars else self._remote_parameters().items():
            destination[prefix + name] = _reference(p) if _by_reference.get() else p.pull()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        missing_keys, _, errors = rest[2:]
        remote = self._remote_parameters()
        local = {key: v for key, v in state_dict.items() if key.removeprefix(prefix) not in remote}
        everything = self._parameters
        self._parameters = {name: p for name, p in everything.items() if name not in remote}
        try:
            super()._load_from_state_dict(local, prefix, *rest)
        finally:
            self._parameters = everything
        for name, parameter in remote.items():
            saved = state_dict.get(prefix + name)
            if saved is None:
                missing_keys.append(prefix + name)
            elif _holds_reference(parameter, saved):
                continue
            elif (shape := tuple(saved.shape)) != parameter.resident.shape:
                errors.append(f"size mismatch for {prefix + name}: {shape} for {parameter}.")
            else:
                _push(parameter, saved)


def _push(parameter: RemoteParameter, values: torch.Tensor) -> None:
    """One that cannot be written may well have these values already."""
    resident = parameter.resident
    is_fixed = resident.read_only or (len(resident.devices) > 1 and not resident.shards)
    if not (is_fixed and torch.equal(parameter.pull(), values.to("cpu", parameter.dtype))):
        parameter.push(values)
