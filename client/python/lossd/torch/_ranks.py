"""Several processes that hold one resident."""

from __future__ import annotations

import collections
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch.distributed as dist

from lossd.torch._private import default_store

_PATIENCE_SECONDS = 300

# This process's writes so far, by their key in torch.distributed's store.
_writes: collections.Counter[str] = collections.Counter()


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    distributed: bool  # Whether they are those of torch.distributed.

    @staticmethod
    def of(rank: int | None, count: int | None) -> Ranks:
        if rank is not None and count is not None:
            return Ranks(rank, count, False)
        if rank is not None or count is not None:
            raise ValueError("Pass both rank and ranks, or neither.")
        if dist.is_available() and dist.is_initialized():
            return Ranks(dist.get_rank(), dist.get_world_size(), True)
        return Ranks(0, 1, False)

    @contextmanager
    def writing(self, name: str, *, are_in_step: bool) -> Iterator[bool]:
        """For a write that every rank makes to its own weight in PyTorch, and that must count once.

        It gives True on the rank that is to make it, and the others go on when that has. If they
        `are_in_step`, it first waits until all have read the old values. Before that, as under DDP,
        only the first rank's values matter.
        """
        if self.count == 1:
            yield True
            return
        if not self.distributed:
            raise RuntimeError(
                f"Several ranks train {name}, so each one's write would count. Start "
                "torch.distributed and leave out rank and ranks, or call push() on one rank."
            )
        key = f"lossd/{'in step' if are_in_step else 'apart'}/{name}"
        _writes[key] += 1
        if self.rank > 0:
            default_store().add(f"{key}/ready", 1)
            _wait_for(f"{key}/written", _writes[key], name)
            yield False
            return
        if are_in_step:
            _wait_for(f"{key}/ready", _writes[key] * (self.count - 1), name)
        yield True
        default_store().add(f"{key}/written", 1)

    @contextmanager
    def loading(self, name: str) -> Iterator[bool]:
        """For a load, which not all ranks need make. It gives False to those behind the first."""
        if self.count == 1 or not self.distributed:
            yield True
            return
        store, key = default_store(), f"lossd/load/{name}"
        _writes[key] += 1
        who = "first" if self.rank == 0 else "others"
        store.add(f"{key}/{who} begun", 1)
        try:
            if self.rank == 0:
                _wait_for(f"{key}/others ended", store.add(f"{key}/others begun", 0), name)
            is_late = self.rank > 0 and store.add(f"{key}/first begun", 0) >= _writes[key]
            if not is_late:
                yield True
        finally:
            store.add(f"{key}/{who} ended", 1)
        if is_late:
            _wait_for(f"{key}/first ended", _writes[key], name)
            yield False


def _wait_for(key: str, count: int, name: str) -> None:
    start = time.monotonic()
    while default_store().add(key, 0) < count:
        waited = time.monotonic() - start
        if waited > _PATIENCE_SECONDS:
            raise RuntimeError(
                f"The ranks share {name}, so all must write to it together, but not all did within "
                f"{_PATIENCE_SECONDS} s. To write from one rank, use push() or load_state_dict()."
            )
        time.sleep(min(0.0005 + waited / 10, 0.1))
