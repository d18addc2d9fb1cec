"""The `.grad` of a remote weight."""

from __future__ import annotations

from typing import Any

import torch

from lossd.torch._ledger import Account, Gradient, Stage
from lossd.torch._mirror import StandIn, run_locally
from lossd.torch._private import make_subclass, unguarded
from lossd.torch._state import may_pull
from lossd.torch._tensors import (
    CONVERSIONS,
    anchor,
    is_harmless,
    name_of,
    needs_only_layout,
    on_layout,
)

_NORMS = {"norm", "linalg_norm", "linalg_vector_norm", "_foreach_norm"}
_CHECKS = {"isfinite", "isinf", "isnan"}
_SCALINGS = {"mul_", "div_", "__imul__", "__idiv__", "__itruediv__"}
_SCALINGS |= {"_foreach_mul_", "_foreach_div_"}
_OVERWRITES = {"fill_", "copy_", ".data="}
_UNSCALING = "_amp_foreach_non_finite_check_and_unscale_"


class RemoteGradient(StandIn):
    """A gradient that stays on the server while it is only measured, scaled or zeroed.

    To those operations it is one element, its 2-norm. Any other downloads it.
    """

    _account: Account
    _gradient: Gradient

    def __new__(cls, account: Account, gradient: Gradient, device: torch.device) -> RemoteGradient:
        self = make_subclass(cls, anchor(device))
        self._account, self._gradient = account, gradient
        return self

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self._account.values.shape)

    def _as_local(self) -> torch.Tensor:
        return self._account.download(self._gradient, self.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RemoteGradient(of {self._account.values})"

    def __format__(self, format_spec: str) -> str:
        return format(repr(self), format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_local().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._as_local().clone()

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if is_harmless(name):
            with unguarded():
                return func(*args, **kwargs)
        first, rest = (args[0], args[1:]) if args else (None, ())
        if isinstance(first, cls):
            if name in (".data", "detach"):
                return first
            if (
                name in _OVERWRITES
                and first._gradient.stage is Stage.GONE
                and not any(each is first for each in rest)
            ):
                first._account.zero(first._gradient)
            if name in _CHECKS and (checked := first._checked(func)) is not None:
                return checked
            if name == ".data=":
                if rest[0] is not first:
                    first._gradient.local = first._as_local().new_empty(first.shape).copy_(rest[0])
                return None
            if needs_only_layout(name):
                return on_layout(func, first, rest, kwargs)
            example = torch.empty(0, dtype=torch.float32, device=first.device)
            if name in CONVERSIONS and func(example, *rest, **kwargs) is example:
                return first
        is_list = isinstance(first, list | tuple)
        tensors: list[Any] = list(first or ()) if is_list else [first]
        if name in ("zero_", "_foreach_zero_"):
            for tensor in tensors:
                if isinstance(tensor, cls):
                    tensor._account.zero(tensor._gradient)
                else:
                    tensor.zero_()
            return None if is_list else first
        is_reading = name in _CHECKS or (name in _NORMS and _is_two_norm(name, first, rest, kwargs))
        is_scaling = name == _UNSCALING or (
            name in _SCALINGS and _are_numbers(*rest, *kwargs.values())
        )
        if not (is_reading or is_scaling):
            return run_locally(func, args, kwargs)
        needs_norm = is_reading or name == _UNSCALING
        plain = [t._in_brief(needs_norm, is_scaling) if isinstance(t, cls) else t for t in tensors]
        result = func(plain if is_list else plain[0], *rest, **kwargs)
        for tensor, scaled in zip(tensors, plain, strict=True):
            if is_scaling and isinstance(tensor, cls):
                tensor._take_scale(scaled)
        return result if is_reading or is_list else first

    def _checked(self, check: Any) -> Any:
        """Such as isnan, for each element. None if only the norm can be checked."""
        if not may_pull(4 * self.numel()):
            return None
        brief = self._in_brief(with_norm=True, with_scale=False)
        if self._gradient.local is not None or brief.isfinite().all():
            return check(brief).expand(self.shape)
        return check(self._as_local()) if self._account.values.writers.count == 1 else None

    def _in_brief(self, with_norm: bool, with_scale: bool) -> torch.Tensor:
        gradient = self._gradient
        if gradient.local is not None:
            return gradient.local
        numbers = [self._account.norm(gradient) * gradient.scale] if with_norm else []
        numbers += [gradient.scale] if with_scale else []
        return torch.tensor(numbers, dtype=torch.float32, device=self.device)

    def _take_scale(self, brief: torch.Tensor) -> None:
        if self._gradient.stage in (Stage.HELD, Stage.GONE):
            self._gradient.scale = brief[-1].item()


def _is_two_norm(name: str, tensor: Any, rest: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    order = rest[0] if rest else keywords.get("ord", keywords.get("p"))
    is_of_all = len(rest) <= 1 and keywords.get("dim") is None and not keywords.get("keepdim")
    is_spectral = name == "linalg_norm" and order == 2 and tensor is not None and tensor.dim() == 2
    return order in (None, 2, "fro") and is_of_all and not is_spectral


def _are_numbers(*values: Any) -> bool:
    return all(
        isinstance(value, int | float) or (type(value) is torch.Tensor and value.numel() == 1)
        for value in values
    )
