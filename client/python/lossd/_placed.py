"""Arguments that carry a device or an origin."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, eq=False)
class Placed(Generic[T_co]):
    """What `on` returns."""

    device: str
    value: T_co
    origin: str = ""


T = TypeVar("T")


def on(device: object, value: T | Placed[T], *, origin: str = "") -> Placed[T]:
    """Says that an argument is on a device of the server, such as "cpu:1".

    Nothing is copied, and a PyTorch tensor keeps its autograd history. With `device=None` the
    argument stays unplaced, and only carries `origin`, the text that errors quote for it.
    """
    if isinstance(value, Placed):
        return Placed(device_name(device) or value.device, value.value, origin or value.origin)
    return Placed(device_name(device), value, origin)


def device_name(device: object) -> str:
    """Empty for None. A torch.device reads as its name."""
    return "" if device is None else str(device)
