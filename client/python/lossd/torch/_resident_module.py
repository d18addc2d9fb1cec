"""Modules whose weights are on the server, and how those get there."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from lossd import _wire
from lossd._calls import OnMismatch
from lossd._errors import Error, local_error
from lossd._placed import device_name
from lossd._resident import Resident
from lossd.torch._module import built_at
from lossd.torch._parameter import RemoteParameter, RemoteTensor
from lossd.torch._state import get_client
from lossd.torch._state_dict import SavesRemoteParameters

M = TypeVar("M", bound="ResidentModule")

Weights: TypeAlias = torch.Tensor | _wire.Array | Resident


class ResidentModule(SavesRemoteParameters):
    """A module whose parameters are residents. `.to()` does not move them; `place` does."""

    weight: RemoteParameter
    on_mismatch: OnMismatch = "error"

    @property
    def device(self) -> str:
        """The server's device that holds the weight, or its first shard."""
        return self.weight.resident.device

    def place(self: M, device: object) -> M:
        """Moves the residents, with their optimizer state, to `device`."""
        name = get_client().choose_device(device)
        for parameter in self._remote_parameters().values():
            parameter.resident.move(name)
        return self

    def shard(self: M, pool: str | None = None) -> M:
        """Cuts the residents' rows, with their optimizer state, over the devices of `pool`."""
        for parameter in self._remote_parameters().values():
            parameter.resident.shard(pool)
        return self

    def extra_repr(self) -> str:
        where = "sharded=True" if self.weight.resident.shards else f"device={self.device!r}"
        return ", ".join(filter(None, [super().extra_repr(), where]))


@dataclass(frozen=True)
class Pretrained:
    weight: Weights
    bias: Weights | None
    freeze: bool


@dataclass
class Maker:
    """Gives a module its parameters. The later ones are placed as the first is.

    A name that the server already has is taken as it is: that is how ranks share a weight, and how
    a trainer resumes.
    """

    module: ResidentModule
    name: str | None
    device: object
    pool: str | None
    sharded: bool = False
    dtype: torch.dtype | None = None
    seed: int | None = None
    beside: object = None  # Weights to join, if they are on the server and nothing else places.

    def __post_init__(self) -> None:
        if self.sharded and device_name(self.device):
            message = "'sharded' is True, but must be False when 'device' is given."
            fix = "leave one out; 'pool' chooses the devices of shards."
            raise local_error("INVALID_OPTION", ["sharded", "device"], message, fix)

    def seeded(self, attribute: str, shape: tuple[int, ...], init: str, **options: Any) -> None:
        seed = int(torch.randint(2**62, (), device="cpu")) if self.seed is None else self.seed
        self.seed = seed + 1
        asked: Any = self.dtype or torch.get_default_dtype()
        dtype = _wire.numpy_type(_wire.wire_type("dtype", asked))

        def create(name: str | None, **where: Any) -> Resident:
            return get_client().create(
                name, shape, dtype=dtype, init=init, seed=seed, **where, **options
            )

        resident, _ = self._find_or_make(attribute, shape, dtype, create)
        self._attach(attribute, RemoteParameter(resident))

    def head(self, inputs: int, outputs: int, bias: bool, given: Pretrained | None) -> None:
        """A weight and a bias, which unless they are given start as torch.nn.Linear's do."""
        if given is not None:
            self.given("weight", given.weight, freeze=given.freeze)
            self.given("bias", given.bias, freeze=given.freeze)
            return
        bound = 1 / math.sqrt(inputs) if inputs > 0 else 0
        self.seeded("weight", (outputs, inputs), "uniform", low=-bound, high=bound)
        if bias:
            self.seeded("bias", (outputs,), "uniform", low=-bound, high=bound)

    def given(self, attribute: str, values: Weights | None, *, freeze: bool) -> None:
        """A RemoteParameter is tied, and stays as trainable as it is. A resident is not copied."""
        if values is None:
            return
        if isinstance(values, RemoteParameter):
            self._attach(attribute, values)
            return
        if isinstance(values, RemoteTensor):
            values = values.resident
        resident = values if isinstance(values, Resident) else self._put(attribute, values)
        self._attach(attribute, RemoteParameter(resident, not freeze))

    def _put(self, attribute: str, values: object) -> Resident:
        array = _wire.to_array(attribute, values)
        resident, is_new = self._find_or_make(
            attribute,
            array.shape,
            array.dtype,
            lambda name, **where: get_client().put(name, array, **where),
        )
        # One that has been trained is being resumed. Any other must be what was asked for.
        if not is_new and resident.version == 1 and resident.numpy().tobytes() != array.tobytes():
            raise _taken(resident, "has other values")
        return resident

    def _find_or_make(
        self,
        attribute: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        make: Callable[..., Resident],
    ) -> tuple[Resident, bool]:
        origin = f"{attribute} of {type(self.module).__name__}, created at {built_at(self.module)}"

        def place(name: str | None) -> Resident:
            where = self._where(attribute)
            try:
                return make(name, origin=origin, **where)
            except Error as error:
                # A teacher may be too large for its student's device, which nobody asked for.
                is_follower = attribute != "weight" and len(shape) == 2 and "device" in where
                if error.reason != "OUT_OF_MEMORY" or not is_follower or device_name(self.device):
                    raise
            teacher = make(name, origin=origin, pool=self.pool, sharded=True)
            self.module.weight.resident.shard(teacher._beside().get("pool"))
            return teacher

        if self.name is None:
            return place(None)._deleted_with_handle(), True
        name = f"{self.name}.{attribute}"
        found = _unless("TENSOR_NOT_FOUND", lambda: get_client().get(name))
        made = None if found else _unless("TENSOR_EXISTS", lambda: place(name))
        resident = found or made or get_client().get(name)
        if (resident.shape, resident.dtype) != (shape, dtype):
            raise _taken(resident, f"is not {dtype}{list(shape)}")
        return resident, made is not None

    def _where(self, attribute: str) -> dict[str, Any]:
        if attribute != "weight":
            return self.module.weight.resident._beside()
        other = getattr(self.beside, "resident", self.beside)
        if isinstance(other, Resident) and not (self.device or self.pool):
            is_overruled = self.sharded or get_client().default_device
            if other.shards or not is_overruled:
                return other._beside()
        return {"device": self.device, "pool": self.pool, "sharded": self.sharded}

    def _attach(self, attribute: str, parameter: RemoteParameter) -> None:
        resident = parameter.resident
        if attribute == "weight" and device_name(self.device):
            wanted = get_client().choose_device(self.device, pool=self.pool)
            if wanted not in resident.devices:
                raise local_error(
                    "DEVICE_MISMATCH",
                    ["device"],
                    f"'device' is {wanted}, but {resident} is already elsewhere.",
                    f"leave 'device' out, and call .place({wanted!r}) on the module.",
                )
        if self.sharded and not resident.shards:
            resident.shard(self._where(attribute).get("pool"))
        setattr(self.module, attribute, parameter)


def sizes_of(name: str, matrix: Weights) -> tuple[int, int]:
    shape = tuple(getattr(matrix, "shape", ()))
    if len(shape) != 2:
        what = f"has shape {list(shape)}" if shape else f"is a {type(matrix).__name__}"
        message = f"'{name}' {what}, but must be a matrix."
        raise local_error("SHAPE_MISMATCH", [name], message, "pass a 2-D tensor or resident.")
    return shape[0], shape[1]


def _unless(reason: str, request: Callable[[], Resident]) -> Resident | None:
    try:
        return request()
    except Error as error:
        if error.reason != reason:
            raise
    return None


def _taken(resident: Resident, problem: str) -> Error:
    return local_error(
        "TENSOR_EXISTS",
        ["name"],
        f"the server already has {resident}, which {problem}.",
        f"choose another name, or call client.delete({resident.name!r}) first.",
    )
