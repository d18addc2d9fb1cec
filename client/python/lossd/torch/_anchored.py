"""What a remote tensor is made of."""

from __future__ import annotations

from typing import TypeVar

import torch

from lossd._resident import Resident
from lossd.torch._ledger import Account
from lossd.torch._mirror import StandIn
from lossd.torch._private import make_subclass
from lossd.torch._tensors import anchor
from lossd.torch._values import Values

A = TypeVar("A", bound="Anchored")


class Anchored(StandIn):
    """One element, which stands for some Values in autograd and DDP. Its device is the one that
    results return to.
    """

    _account: Account

    @classmethod
    def _over(cls: type[A], values: Values, device: torch.device | None = None) -> A:
        with torch.inference_mode(False):
            self = make_subclass(cls, anchor(device))
        self._account = Account(values)
        return self

    @property
    def _contents(self) -> Values:
        return self._account.values

    @property
    def resident(self) -> Resident:
        """The tensor on the server."""
        if self._contents.state:
            raise AttributeError(
                f"{self._contents} is optimizer state, and no resident of its own."
            )
        return self._contents.resident
