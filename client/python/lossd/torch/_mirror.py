"""Local copies of remote values, through which any of PyTorch's operations can use them."""

from __future__ import annotations

import copy
import sys
import weakref
from typing import Any, TypeVar

import torch

from lossd.torch._private import unguarded, writes_to
from lossd.torch._tensors import is_harmless, map_tensors, name_of
from lossd.torch._values import Values

M = TypeVar("M", bound="Mirror")

_wholes: weakref.WeakKeyDictionary[Values, weakref.ref[Download]] = weakref.WeakKeyDictionary()


class Download:
    """Some values, or a range of their rows, as this process last saw them."""

    def __init__(self, values: Values, rows: range | None, tensor: torch.Tensor) -> None:
        self.values = values
        self.rows = rows
        self.tensor = tensor
        self.is_of_state_dict = False
        self._changes = values.changes
        self._seen_version = 0

    @staticmethod
    def for_state_dict(values: Values) -> Download:
        """Tied weights get the same one, so that they are saved once."""
        # Another process may have changed them.
        version = 0 if values.unmade is not None else values.resident.refresh().version
        whole = _wholes[values]() if values in _wholes else None
        if whole is None:
            whole = Download(values, None, values.read())
            whole.is_of_state_dict = True
            _wholes[values] = weakref.ref(whole)
        elif version != whole._seen_version:
            whole._changes = -1
            whole.refresh()
        whole._seen_version = version
        return whole

    def holds(self, tensor: torch.Tensor) -> bool:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            return False
        address = self.tensor.untyped_storage().data_ptr()
        return address != 0 and tensor.untyped_storage().data_ptr() == address

    def refresh(self) -> None:
        changes = self.values.changes
        if changes != self._changes:
            self.tensor.copy_(self.values.read(self.rows))
            self._changes = changes

    def write_back(self) -> None:
        if self.rows is None and not self.is_of_state_dict:
            self.values.check_not_resumed()
        self.values.write(self.tensor, None if self.rows is None else [self.rows])
        if self.values.writers.rank == 0:
            self._changes = self.values.changes


class StandIn(torch.Tensor):
    """A tensor that lacks its values, and can fetch them."""

    def _as_local(self) -> torch.Tensor:
        raise NotImplementedError


class Mirror(torch.Tensor):
    """A view of a Download. It is read anew if the values have changed, and writes go to them.

    What is computed from it is a plain tensor, and so is what is saved or copied.
    """

    _download: Download

    @classmethod
    def of(cls: type[M], download: Download, view: torch.Tensor | None = None) -> M:
        mirror = (download.tensor if view is None else view).as_subclass(cls)
        mirror._download = download
        return mirror

    def _plain(self) -> torch.Tensor:
        self._download.refresh()
        with unguarded():
            return self.detach().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __format__(self, format_spec: str) -> str:
        return format(self._plain(), format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self._plain(), memo)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if is_harmless(name_of(func)):
            with unguarded():
                return func(*args, **(kwargs or {}))
        if any(issubclass(kind, StandIn) for kind in types):  # type: ignore[attr-defined]
            return NotImplemented  # That one may know a shorter way.
        return run_locally(func, args, kwargs or {})


def run_locally(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an operation on local copies, and writes back those that it changes."""
    originals: dict[int, torch.Tensor] = {}
    locals_: dict[int, torch.Tensor] = {}

    def fetch(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in locals_:
            local = locals_[id(tensor)] = (
                tensor._as_local() if isinstance(tensor, StandIn) else tensor
            )
            originals[id(local)] = tensor
        return locals_[id(tensor)]

    args, kwargs = map_tensors(fetch, (args, kwargs))
    with unguarded():
        mirrors = [t for t in locals_.values() if isinstance(t, Mirror) and t._download.holds(t)]
        downloads = {id(mirror._download): mirror._download for mirror in mirrors}
        for download in downloads.values():
            download.refresh()
        before = [writes_to(mirror) for mirror in mirrors]
        result = func(*args, **kwargs)
        is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
        if is_collective and result is not None and hasattr(result, "wait"):
            result.wait()
        written = {
            id(mirror._download)
            for mirror, count in zip(mirrors, before, strict=True)
            if writes_to(mirror) != count or name_of(func) in _UNCOUNTED_WRITES
        }
        _write_back([download for key, download in downloads.items() if key in written])

        def restore(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in originals:
                return originals[id(tensor)]
            if type(tensor) is not torch.Tensor:
                return tensor
            homes = (download for download in downloads.values() if download.holds(tensor))
            return next((Mirror.of(download, tensor) for download in homes), tensor)

        if mirrors and name_of(func) in ("numpy", "__array__"):
            result.flags.writeable = False  # A write to it could not be noticed.
        return map_tensors(restore, result)


def _write_back(downloads: list[Download]) -> None:
    spans: dict[Values, list[range]] = {}
    for download in downloads:
        download._changes = -1  # If it fails, the copy is not the values.
        rows = range(sys.maxsize) if download.rows is None else download.rows
        earlier = spans.setdefault(download.values, [])
        if any(rows.start < other.stop and other.start < rows.stop for other in earlier):
            raise RuntimeError(
                f"One operation cannot write to two views of the same rows of {download.values}. "
                "Write to one view at a time."
            )
        earlier.append(rows)
    for download in downloads:
        download.write_back()


# Collectives fill their tensor without telling autograd.
_UNCOUNTED_WRITES = {"broadcast", "all_reduce", "reduce"}
