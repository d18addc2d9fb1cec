"""What happens once in each backward(): optimizers take up new weights, and ranks meet."""

from __future__ import annotations

import threading
import weakref
from typing import Protocol

from lossd.torch._ledger import Account, Ledger
from lossd.torch._private import after_backward, backward_id


class Enroller(Protocol):
    """An optimizer's remote side."""

    ledger: Ledger | None

    def enrol(self) -> None: ...

    def catch_up(self) -> None: ...


_enrollers: list[weakref.ref[Enroller]] = []
# The callbacks of one backward() run in turn, on one thread.
_this_thread = threading.local()


def register(enroller: Enroller) -> None:
    _enrollers.append(weakref.ref(enroller, _enrollers.remove))


def enrollers() -> list[Enroller]:
    """The newest first."""
    return [each for ref in _enrollers[::-1] if (each := ref()) is not None]


def ledger_of(account: Account) -> Ledger | None:
    """In a backward(). A weight may have been unfrozen, or put into `param_groups`, at any time."""
    if account.current_ledger() is None and getattr(_this_thread, "asked", None) != backward_id():
        _this_thread.asked = backward_id()
        for each in enrollers():
            each.enrol()
    if account.ledger is not None:
        account.ledger.settle()
    return account.ledger


def meet_after_backward(ledger: Ledger) -> None:
    """Runs its barrier when this backward() ends: after DDP's, and in one order on every rank."""

    def meet_all() -> None:
        for each in sorted(vars(_this_thread).pop("due", ()), key=lambda each: each.id):
            each.meet()

    def queue_last() -> None:
        vars(_this_thread).setdefault("due", set()).add(ledger)
        after_backward(meet_all)

    if ledger.ranks.count > 1:
        after_backward(queue_last)
