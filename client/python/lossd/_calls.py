"""Calls and their results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

OnMismatch = Literal["error", "copy"]


@dataclass(frozen=True, eq=False)
class Call:
    """One op, for Client.compute_all. Client.compute describes the fields.

    For Group.backward, `accumulate` names the arguments whose gradients stay on the server.
    """

    op: str
    arguments: Mapping[str, object]
    options: Mapping[str, object] | None = None
    _: KW_ONLY
    wrt: Sequence[str] = ()
    grad_output: object = None
    device: object = None
    on_mismatch: OnMismatch = "error"
    keep: str | bool | None = None
    replace: bool = False
    gradients_only: bool = False
    accumulate: Sequence[str] = ()
    results_on: int | None = None


@dataclass(frozen=True, eq=False)
class Result:
    """`output` is an array; a Resident if it was kept; or None with `gradients_only`. With
    `results_on`, each array is a CudaArray.

    `versions` has those of the resident arguments, for a backward pass to pin with Resident.at.
    """

    output: Any
    grads: dict[str, Any]
    extras: dict[str, Any]
    device: str
    copied: list[str]
    numerics_version: int
    versions: dict[str, int]
