"""How a module converts, saves and loads its remote parameters."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from lossd.torch._anchored import Anchored
from lossd.torch._mirror import Download, Mirror
from lossd.torch._private import ExtensibleModule, own_parameters
from lossd.torch._rebinding import copy_into
from lossd.torch._references import check_reference, is_reference, reference_to, saves_references
from lossd.torch._remote_tensor import RemoteTensor
from lossd.torch._values import Values

# By a storage and an offset in it, the weight that was assigned what lies there.
_takers: weakref.WeakKeyDictionary[object, weakref.WeakValueDictionary[int, Values]] = (
    weakref.WeakKeyDictionary()
)


class HoldsRemoteParameters(ExtensibleModule):
    """Its state_dict has the values of its remote parameters, as a local module's would."""

    def _remote_parameters(self) -> dict[str, RemoteTensor]:
        return {name: p for name, p in own_parameters(self).items() if isinstance(p, RemoteTensor)}

    def _convert_own(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> set[str]:
        remote = self._remote_parameters()
        for name, p in remote.items():
            example = convert(torch.empty(0, dtype=p.dtype, device=p.device))
            if example.is_meta:
                setattr(self, name, torch.nn.Parameter(example.new_empty(p.shape), p.requires_grad))
            else:
                p._convert_in_place(example)
        return set(remote)

    def _save_own(self, saved: dict[str, Any], prefix: str) -> None:
        for name, p in self._remote_parameters().items():
            is_named = saves_references()
            saved[prefix + name] = (
                reference_to(p) if is_named else Mirror.of(Download.for_state_dict(p._contents))
            )

    def _load_own(
        self, saved: dict[str, Any], prefix: str, *, assign: bool, errors: list[str]
    ) -> set[str]:
        remote = self._remote_parameters()
        for name, p in remote.items():
            key = prefix + name
            if key not in saved:
                continue
            if is_reference(saved[key]):
                check_reference(p, saved[key])
            elif not isinstance(saved[key], torch.Tensor):
                errors.append(f"{key} is a {type(saved[key]).__name__}, but must be a tensor.")
            elif saved[key].shape != p.shape:
                errors.append(f"size mismatch for {key}: {tuple(saved[key].shape)} for {p}.")
            else:
                if assign:
                    p._convert_in_place(saved[key])
                _load(p, saved[key])
                if assign:
                    _note_source(p._contents, saved[key])
        return set(remote)


def _load(p: RemoteTensor, saved: torch.Tensor) -> None:
    if isinstance(saved, Anchored):
        copy_into(p._contents, saved)
        return
    # One that cannot be written may well have these values already.
    resident = p.resident
    is_fixed = resident.read_only or (len(resident.devices) > 1 and not resident.shards)
    if not (is_fixed and torch.equal(p.pull(), saved.to("cpu", p.dtype))):
        p._contents.load(saved)


def _note_source(values: Values, saved: torch.Tensor) -> None:
    """In PyTorch, parameters that were assigned one tensor go on sharing it."""
    if isinstance(saved, Anchored) or saved.numel() == 0:
        return
    takers = _takers.setdefault(saved.untyped_storage(), weakref.WeakValueDictionary())
    values.note_alias(takers.setdefault(int(saved.storage_offset()), values))
