"""Logits that are made only when something needs their values.

A model's own forward pass scales, caps and reshapes them, which is only noted, and then takes their
cross entropy, which is fused. Any other operation makes them, and replays what was noted.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from lossd.torch._anchored import Anchored
from lossd.torch._private import is_from_ddp, make_hollow, unguarded, writes_to
from lossd.torch._tensors import Deferred, eagerly, map_tensors, name_of
from lossd.transformers._form import Form

_LAYOUT = {".shape", ".dtype", ".device", ".ndim", ".layout", ".requires_grad", ".grad_fn"}
_LAYOUT |= {".is_cuda", ".is_cpu", ".is_meta", ".is_sparse", ".is_nested", "is_floating_point"}
_LAYOUT |= {"size", "dim", "numel", "__len__", "__hash__", "stride", "is_contiguous"}
_BYPASSED = (
    "A custom autograd Function or a backward hook was given logits that had not been made, since "
    "the loss was fused. Give it `logits + 0`, which makes them."
)


class _Step:
    """The head's product, or an operation on another step's result."""

    def __init__(self, parent: _Step | None, operate: Callable[..., torch.Tensor]) -> None:
        self._recipe = parent, operate
        self._result: torch.Tensor | None = None
        self.has_grad_mode = torch.is_grad_enabled()
        self.family: list[weakref.ref[_Step]] = parent.family if parent else []
        self.family.append(weakref.ref(self))

    @property
    def is_made(self) -> bool:
        return self._result is not None

    def result(self) -> torch.Tensor:
        # All at once and in order, as they would have been: a write to one may follow.
        for step in [each() for each in self.family]:
            if step is not None and not step.is_made:
                step._make()
        assert self._result is not None
        return self._result

    def _make(self) -> None:
        parent, operate = self._recipe
        with torch.inference_mode(False), torch.set_grad_enabled(self.has_grad_mode):
            self._result = operate(parent._result) if parent else operate()
        del self._recipe


class _Hollow(torch.autograd.Function):
    """Gives lazy logits a place in autograd, so that no gradient can end there in silence."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, like: torch.Tensor, device: torch.device) -> Any:
        ctx.set_materialize_grads(False)  # DDP passes None for an output that was not used.
        return make_hollow(LazyLogits, like, device)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[None, None, None]:
        if grads[0] is not None:
            raise RuntimeError(_BYPASSED)
        return None, None, None


class LazyLogits(Deferred):
    """Acts as the logits of a remote head."""

    _step: _Step
    _form: Form
    _like: torch.Tensor
    _was_tracked: bool
    _check_is_current: Callable[[], None]

    @staticmethod
    def of(form: Form) -> LazyLogits:
        sources = [t for t in (form.hidden, form.weight, form.bias) if t is not None]
        before = _changes_of(sources)

        def check_is_current() -> None:
            if _changes_of(sources) != before:
                raise RuntimeError(
                    "These logits were never made, since the loss was fused, and the head or its "
                    "input has changed since. Use them before optimizer.step(), or keep "
                    "`logits + 0`."
                )

        def product() -> torch.Tensor:
            check_is_current()
            return form.product()

        shape = (*form.hidden.shape[:-1], len(form.weight))
        like = torch.empty(shape, dtype=form.hidden.dtype, device="meta")
        is_tracked = any(source.requires_grad for source in sources)
        return _lazy(_Step(None, product), form, like, is_tracked, check_is_current)

    def made(self) -> torch.Tensor:
        """A plain tensor."""
        if self.requires_grad and not self._was_tracked:
            if not is_from_ddp(self):
                raise RuntimeError(_BYPASSED)
            self._step.has_grad_mode = True
        return self._step.result()

    def _noted(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The operation's result, if that needs no values. Else None."""
        if self._step.is_made or self.requires_grad != self._was_tracked:
            return None
        if func is F.cross_entropy:
            self._check_is_current()
            with torch.set_grad_enabled(torch.is_grad_enabled() and self._was_tracked):
                loss = self._form.cross_entropy(*args, **kwargs)
            return loss if loss is None or _is_autocast(self) else loss.to(self.dtype)
        rest = [*args, *kwargs.values()]
        if any(isinstance(each, torch.Tensor) for each in rest):
            return None

        def operate(tensor: torch.Tensor) -> Any:
            return func(tensor, *args, **kwargs)

        found = self._form.after(name_of(func), operate, rest, self._like)
        if found is None:
            return None
        return _lazy(_Step(self._step, operate), *found, self._was_tracked, self._check_is_current)

    def __repr__(self) -> str:  # type: ignore[override]
        if self._step.is_made:
            return repr(self.made())
        return f"LazyLogits(size={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.made().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self.made(), memo)

    @classmethod
    @eagerly
    def __torch_function__(
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if name_of(func) in _LAYOUT:
            with unguarded():
                return func(*args, **(kwargs or {}))
        if args and isinstance(args[0], cls):
            result = args[0]._noted(func, args[1:], kwargs or {})
            if result is not None:
                return result
        args, kwargs = map_tensors(made, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """For callers in C++. Autograd is above this, and ends in _Hollow."""
        args, kwargs = map_tensors(
            lambda t: t.made().detach() if isinstance(t, cls) else t, (args, kwargs or {})
        )
        return func(*args, **kwargs)


def made(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.made() if isinstance(tensor, LazyLogits) else tensor


def _lazy(
    step: _Step, form: Form, like: torch.Tensor, is_tracked: bool, check: Callable[[], None]
) -> LazyLogits:
    hollow: Any = _Hollow
    source = torch.empty(0, requires_grad=is_tracked and torch.is_grad_enabled())
    lazy: LazyLogits = hollow.apply(source, like, form.hidden.device)
    lazy._step, lazy._form, lazy._like, lazy._check_is_current = step, form, like, check
    lazy._was_tracked = source.requires_grad
    return lazy


def _is_autocast(tensor: torch.Tensor) -> bool:
    return torch.is_autocast_enabled(tensor.device.type)


def _changes_of(tensors: list[torch.Tensor]) -> list[int]:
    return [
        t._contents.changes if isinstance(t, Anchored) else writes_to(t)
        for t in tensors
        if not t.is_inference()
    ]
