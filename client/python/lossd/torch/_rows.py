"""Indexing a remote tensor, so that only the rows that are named travel."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch

from lossd import _wire


def split_index(index: Any, count: int) -> tuple[range | _wire.Array, tuple[Any, ...]] | None:
    """The rows that an index needs, and the index that gives the same from just those.

    They are a range, or distinct and ascending numbers. None means all of them.
    """
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    if isinstance(first, slice):
        rows = range(count)[first]
        # With those between, so that the result is a view.
        span = range(rows[0], rows[-1] + 1) if rows else range(0)
        if rows.step < 0 or len(span) == count:
            return None
        return span, (slice(None, None, rows.step), *rest)
    if isinstance(first, int | np.integer) and not isinstance(first, bool):
        row = int(_checked(np.array(operator.index(first)), count))
        return range(row, row + 1), (0, *rest)
    if not isinstance(first, list | np.ndarray | torch.Tensor):
        return None
    numbers = first.cpu().numpy() if isinstance(first, torch.Tensor) else np.asarray(first)
    if numbers.dtype == bool and numbers.shape == (count,):
        numbers = np.flatnonzero(numbers)
    if numbers.dtype.kind != "i":
        return None
    if numbers.ndim == 0:  # PyTorch then gives a view.
        return split_index((int(numbers), *rest), count)
    distinct, places = np.unique(_checked(numbers, count), return_inverse=True)
    return distinct, (torch.from_numpy(places.reshape(numbers.shape)), *rest)


def runs_of(rows: range | _wire.Array) -> list[range]:
    if isinstance(rows, range):
        return [rows]
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return [range(run[0], run[-1] + 1) for run in runs if len(run)]


def _checked(rows: _wire.Array, count: int) -> _wire.Array:
    if len(bad := rows[(rows < -count) | (rows >= count)]):
        raise IndexError(f"index {bad[0]} is out of bounds for dimension 0 with size {count}")
    return np.where(rows < 0, rows + count, rows).astype(np.int64)
