"""Where a remote tensor's numbers are, and how they are read and written."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch

from lossd._client import Client
from lossd._resident import Resident
from lossd.torch._ranks import Ranks
from lossd.torch._tensors import to_torch, torch_type

_PIECE_BYTES = 32 << 20
_MOST_RANGES = 4096  # Of one request.

_of_residents: weakref.WeakValueDictionary[tuple[int, str], Values] = weakref.WeakValueDictionary()


class Values:
    """What a storage is to plain tensors: all that are views of the same numbers share one.

    They are a resident's own, or with `state` that tensor of its optimizer state. That can change
    while the numbers stay, as when another optimizer's state takes their place.
    """

    def __init__(
        self, resident: Resident, state: str = "", shape: tuple[int, ...] | None = None
    ) -> None:
        self._resident = resident
        self.state = state
        self.shape = resident.shape if shape is None else shape
        self.changes = 0  # Grows with each that this process makes, so that a copy knows its age.
        self.sharers: Ranks | None = None  # Once DDP or an optimizer has said.
        self.unmade: float | None = None  # The number that all are, while the server has none.
        self.is_spare = False  # The resident is a copy, which nothing else knows of.
        self.is_resumed = False  # From another run, and not changed since.
        self.is_remade = False  # Another rank may have replaced the resident once more.
        self.gone = ""  # Why they no longer exist.
        self._aliases: weakref.WeakSet[Values] = weakref.WeakSet()

    @staticmethod
    def of(resident: Resident) -> Values:
        return _of_residents.setdefault(_key(resident), Values(resident))

    @property
    def resident(self) -> Resident:
        if self.gone:
            raise RuntimeError(self.gone)
        if self.unmade is not None:
            self.set_aside(self._create(self.shape, "constant", value=self.unmade))
        return self._resident

    @property
    def client(self) -> Client:
        return cast(Client, self._resident._client)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.state else torch_type(self._resident.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def writers(self) -> Ranks:
        """The ranks that run the same code on these very numbers."""
        is_private = self._resident.leased or self.unmade is not None
        return self.sharers or (Ranks(0, 1, False) if is_private else Ranks.of(None, None))

    def __str__(self) -> str:
        resident = self._resident
        own = (
            f"the {resident.origin}" if resident.leased and resident.origin else repr(resident.name)
        )
        return f"{self.state!r} of {own}" if self.state else own

    def move_to(self, resident: Resident, state: str = "") -> None:
        """Says that the numbers are now there."""
        if _of_residents.get(_key(self._resident)) is self:
            del _of_residents[_key(self._resident)]
        self._resident, self.state, self.unmade, self.is_spare = resident, state, None, False
        if not state:
            _of_residents[_key(resident)] = self

    def set_aside(self, copy: Resident) -> None:
        self.move_to(copy)
        self.is_spare, self.is_resumed, self.sharers = True, False, None

    def successor(self) -> Values:
        """Takes over the resident. These must then be set aside, if anything still uses them."""
        for alias in self._aliases:
            alias._aliases.discard(self)
        self._aliases.clear()
        heir = Values(self._resident)
        vars(heir).update(vars(self), _aliases=weakref.WeakSet())
        heir.move_to(self._resident)
        return heir

    def copy(self, dtype: torch.dtype | None = None) -> Values:
        """On the server, in the same layout."""
        made = Values(self._resident, self.state, self.shape)
        if self.unmade is not None and dtype is None:
            made.unmade = self.unmade
        else:
            made.set_aside(self.resident._copy(self.state, dtype))
        return made

    def read(self, rows: range | None = None) -> torch.Tensor:
        with torch.inference_mode(False):  # Or writes to the result could not be counted.
            if self.unmade is None:
                return to_torch(self.resident._read(self.state, rows))
            shape = self.shape if rows is None else (len(rows), *self.shape[1:])
            return torch.full(shape, self.unmade, dtype=self.dtype, device="cpu")

    def push(self, tensor: torch.Tensor) -> None:
        """Overwrites all, whatever other ranks do."""
        with self.changing():
            self.resident._write(self.state, tensor.to(self.dtype))

    def load(self, tensor: torch.Tensor) -> None:
        """As push, but a late rank does not undo what the first has written since its own load."""
        if self.sharers:
            self.push(tensor)
            return
        with self.changing(), self.writers.loading(self._title()) as is_ours:
            if is_ours:
                self.push(tensor)

    def write(self, tensor: torch.Tensor, rows: Sequence[range] | None = None) -> None:
        """As an operation in place would. `tensor` has all the rows, or those, end to end."""
        with self._writing() as is_ours:
            if is_ours and rows is None:
                self.push(tensor)
            start = 0
            for first in range(0, len(rows or ()) if is_ours else 0, _MOST_RANGES):
                some = (rows or ())[first : first + _MOST_RANGES]
                count = sum(map(len, some))
                source = self.resident._put_beside(tensor[start : start + count])
                self.resident._write_rows(self.state, some, source)
                start += count

    def assign(self, other: Values) -> None:
        """From others of the same shape, on the same server."""
        source = other if other.dtype == self.dtype and not other.state else other.copy(self.dtype)
        with self._writing() as is_ours:
            if is_ours:
                self.resident._write_rows(self.state, [range(self.shape[0])], source.resident)

    def fill(self, init: str, seed: int, **options: float) -> None:
        """As Client.create would. A piece at a time, so that a device need not hold them twice."""
        count = self.shape[0]
        step = max(1, _PIECE_BYTES // (4 * max(1, math.prod(self.shape[1:]))))
        with self._writing() as is_ours:
            for first in range(0, count if is_ours else 0, step):
                rows = range(first, min(first + step, count))
                piece = self._create((len(rows), *self.shape[1:]), init, seed + first, **options)
                self.resident._write_rows(self.state, [rows], piece)
                piece.delete()
                piece._note_used_up()

    def note_alias(self, other: Values) -> None:
        """Says that in PyTorch the two would be one storage."""
        if other is not self:
            self._aliases.add(other)
            other._aliases.add(self)

    def check_has_no_alias(self) -> None:
        for alias in self._aliases or ():  # Starting to iterate costs far more than its length.
            raise RuntimeError(
                f"In PyTorch {self} and {alias} would share their storage, which two remote "
                "weights cannot. Tie them as in head.weight = table.weight; or, to keep them "
                "apart, assign or load a clone()."
            )

    def check_not_resumed(self) -> None:
        if self.is_resumed:
            raise RuntimeError(
                f"The server had trained {self} already, and this would overwrite it, as a new "
                'start does. To start afresh, build its module with if_exists="replace". To go on, '
                "skip this where module.resumed is True; or set that to False, to allow it."
            )

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Counts before the change too, since an interrupted one may still have been made."""
        self.changes += 1
        yield
        self.changes += 1
        self.is_resumed = False

    @contextmanager
    def _writing(self) -> Iterator[bool]:
        name = self._title()
        was_resumed = self.is_resumed
        with self.changing(), self.writers.writing(name, are_in_step=bool(self.sharers)) as is_ours:
            yield is_ours
        self.is_resumed = was_resumed

    def _title(self) -> str:
        name = f"{self.resident.name!r} of the job {self.client.job!r}"
        return f"{self.state!r} of {name}" if self.state else name

    def _create(self, shape: tuple[int, ...], init: str, seed: int = 0, **options: Any) -> Resident:
        dtype: Any = self.dtype
        made = self.client.create(
            None, shape, dtype=dtype, init=init, seed=seed, **self._resident._beside(), **options
        )
        return made._deleted_with_handle()


def _key(resident: Resident) -> tuple[int, str]:
    return id(resident._client), f"{resident.name} {resident.incarnation}"
