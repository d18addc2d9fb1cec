"""Where a module is on the server."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any, TypeVar

import torch

from lossd._calls import OnMismatch
from lossd._placed import device_name, on
from lossd._resident import Resident
from lossd.torch._autograd import Argument
from lossd.torch._holder import HoldsRemoteParameters
from lossd.torch._parameter import RemoteParameter
from lossd.torch._state import get_client

M = TypeVar("M", bound="PlacedModule")


def built_at(module: torch.nn.Module) -> str:
    """The line that is building it: the first that is in neither lossd nor one of its methods."""
    frame = inspect.currentframe()
    while frame is not None and (
        frame.f_locals.get("self") is module or frame.f_globals.get("__package__") == __package__
    ):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "?"


class PlacedModule(HoldsRemoteParameters):
    """A module on one of the server's devices. `.to()` does not move it; `place` does.

    A module with tensors is always placed. One without follows its arguments, unless it names a
    device.
    """

    device: str | None = None
    on_mismatch: OnMismatch = "error"
    _strays: dict[str, str]

    def place(self: M, device: object) -> M:
        """Moves the module, and any resident that it holds, to `device`."""
        name = get_client().choose_device(device)
        for value in [
            *vars(self).values(),
            *(p.resident for p in self._remote_parameters().values()),
        ]:
            if isinstance(value, Resident):
                value.move(name)
        self.device = name
        self._names_device = True
        self._strays = {}
        return self

    def extra_repr(self) -> str:
        return f"device={self.device!r}" if self.device else ""

    def _settle(self, device: object, on_mismatch: OnMismatch, **tensors: Argument | None) -> None:
        """Ends a constructor: makes each of `tensors` an attribute, and places the module."""
        self.on_mismatch = on_mismatch
        placed = {name: on(None, value) for name, value in tensors.items()}
        origin = f"attribute of {type(self).__name__}, created at {built_at(self)}"
        self._origins = {name: argument.origin or origin for name, argument in placed.items()}
        for name, argument in placed.items():
            self._hold(name, argument.value)
        values = [argument.value for argument in placed.values() if argument.value is not None]
        named = device_name(device) or next((p.device for p in placed.values() if p.device), "")
        self._names_device = bool(named)
        # Beside a resident, local tensors follow it.
        if named or (values and not any(isinstance(v, Resident | RemoteParameter) for v in values)):
            self.device = get_client().choose_device(named)
        # Tensors that were put elsewhere stay so, for the server's rules to judge.
        own = {name: get_client().choose_device(p.device) for name, p in placed.items() if p.device}
        self._strays = {name: d for name, d in own.items() if d != self.device}

    def _hold(self, name: str, value: object) -> None:
        if isinstance(value, torch.nn.Module):
            raise TypeError(f"'{name}' is a module, but must be a tensor. Pass its weight.")
        if hasattr(self, name):
            delattr(self, name)
        if isinstance(value, Resident | torch.nn.Parameter):
            setattr(self, name, value)
        else:
            self.register_buffer(name, None if value is None else torch.as_tensor(value))

    def _keywords(self) -> dict[str, Any]:
        """The module's tensors and placement, as a function of `functional` takes them."""
        held = {
            name: on(self._strays.get(name, self.device), getattr(self, name), origin=origin)
            for name, origin in self._origins.items()
            if getattr(self, name) is not None
        }
        # Where a mismatch is an error, placing the tensors is enough, and lets the error name them.
        pinned = self._names_device and (not held or self._strays or self.on_mismatch == "copy")
        return {**held, "device": self.device if pinned else None, "on_mismatch": self.on_mismatch}
