"""State dicts that name remote values, and do not hold them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from lossd._errors import local_error
from lossd.torch._anchored import Anchored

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


def saves_references() -> bool:
    return _by_reference.get()


def reference_to(parameter: Anchored) -> dict[str, Any]:
    if parameter.resident.leased:
        raise RuntimeError(
            f"{parameter} has no name, so no checkpoint holds it. Give its module a name=, or "
            "take the state_dict outside state_by_reference()."
        )
    return {_REVISION: parameter.resident.refresh().revision}


def is_reference(saved: object) -> bool:
    return isinstance(saved, Mapping) and _REVISION in saved


def check_reference(parameter: Anchored, saved: Mapping[str, Any]) -> None:
    resident = parameter.resident.refresh()
    if resident.revision != saved[_REVISION]:
        raise local_error(
            "STATE_LOST",
            [resident.name],
            f"the server's {resident.name!r} is not the one that this state_dict was saved with.",
            "restore the checkpoint of the same step with client.checkpoints.restore(name), and "
            "then build the model.",
        )
