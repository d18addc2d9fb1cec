"""The `.grad` of a remote parameter."""

from __future__ import annotations

import enum
from typing import Any, NoReturn

import torch

from lossd.torch._tensors import CONVERSIONS, anchor, is_harmless, name_of, unguarded

_NORMS = {"norm", "linalg_norm", "linalg_vector_norm", "_foreach_norm"}
_CHECKS = {"isfinite", "isinf", "isnan"}
_SCALINGS = {"mul_", "div_", "__imul__", "__idiv__", "__itruediv__"}
_SCALINGS |= {"_foreach_mul_", "_foreach_div_", "_amp_foreach_non_finite_check_and_unscale_"}


class Stage(enum.Enum):
    DROPPED = enum.auto()  # No optimizer of ours had the parameter.
    PARTIAL = enum.auto()  # The ranks have not met since it last grew.
    READY = enum.auto()
    APPLIED = enum.auto()


class RemoteGradient(torch.Tensor):
    """A gradient that stays on the server.

    It acts as a tensor of one element, the gradient's 2-norm, for just the operations to which
    that makes no difference: taking the 2-norm, scaling, zeroing, and checking that it is finite.
    """

    owner: str
    stage: Stage
    cleared: bool
    was_scaled: bool
    _norm_and_scale: torch.Tensor

    def __new__(cls, owner: str, device: torch.device) -> RemoteGradient:
        self = torch.Tensor._make_subclass(cls, anchor(device))
        self.owner = owner
        self.renew(Stage.DROPPED)
        return self

    def renew(self, stage: Stage, norm: float = 0) -> None:
        """In place, for whoever has kept it."""
        self.stage, self.cleared, self.was_scaled = stage, False, False
        self._norm_and_scale = torch.tensor([norm, 1], dtype=torch.float32, device=self.device)

    @property
    def scale(self) -> float:
        """All that it has been multiplied by."""
        return self._norm_and_scale[1].item()

    def check_kept(self) -> None:
        if self.stage is Stage.DROPPED and not self.cleared:
            raise RuntimeError(
                f"The gradient of {self.owner} was not kept, because it came before its "
                "optimizer of lossd.torch.optim. Make that before backward(), call zero_grad(), or "
                "freeze the parameter with requires_grad_(False)."
            )

    def __repr__(self) -> str:  # type: ignore[override]
        is_known = self.stage in (Stage.READY, Stage.APPLIED)
        norm = f"norm={self._norm_and_scale[0]:g}" if is_known else self.stage.name.lower()
        return f"RemoteGradient({norm})"

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if is_harmless(name) or name == "detach_":
            with unguarded():
                return func(*args, **kwargs)
        first: Any = args[0] if args else None
        rest = list(args[1:])
        if name in (".data", "detach") or (name == ".data=" and rest[0] is first):
            return first
        if name in CONVERSIONS and isinstance(first, cls):
            norm = first._norm_and_scale
            if func(norm, *rest, **kwargs) is norm:
                return first
        is_list = isinstance(first, list | tuple)
        tensors = list(first) if is_list else [first]
        ours = [tensor for tensor in tensors if isinstance(tensor, cls)]
        is_reading = name in _CHECKS or (name in _NORMS and _is_two_norm(rest, kwargs))
        is_scaling = name in _SCALINGS and _are_numbers([*rest, *kwargs.values()])
        is_zeroing = name in ("zero_", "_foreach_zero_")
        if not ours or not (is_reading or is_scaling or is_zeroing):
            _refuse(name)
        for gradient in ours:
            gradient.cleared |= is_zeroing
            gradient._check_known()
            gradient.was_scaled |= is_scaling
        count = 1 if is_reading else 2
        plain = [t._norm_and_scale[:count] if isinstance(t, cls) else t for t in tensors]
        result = func(plain if is_list else plain[0], *rest, **kwargs)
        return result if is_reading or is_list else first

    def _check_known(self) -> None:
        self.check_kept()
        if self.stage is Stage.PARTIAL and not self.cleared:
            raise RuntimeError(
                f"The norm of the gradient of {self.owner} is not known, because the last "
                "backward() failed or was under no_sync(). Use it after one that is not."
            )


def _is_two_norm(rest: list[Any], keywords: dict[str, Any]) -> bool:
    order = rest[0] if rest else keywords.get("ord", keywords.get("p"))
    return order in (None, 2, "fro") and len(rest) <= 1 and keywords.get("dim") is None


def _are_numbers(values: list[Any]) -> bool:
    return all(
        isinstance(value, int | float) or (type(value) is torch.Tensor and value.numel() == 1)
        for value in values
    )


def _refuse(name: str) -> NoReturn:
    raise RuntimeError(
        f"{name} cannot be used so on the gradient of a remote parameter, which stays on the "
        "server. It can be scaled and zeroed, and gives its 2-norm: clip it with clip_grad_norm_ "
        "and norm_type=2, and step it with an optimizer of lossd.torch.optim."
    )
