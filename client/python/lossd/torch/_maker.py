"""How a module's weights get onto the server, or are found there."""

from __future__ import annotations

import gc
import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch

from lossd import _wire
from lossd._errors import Error, local_error
from lossd._placed import device_name
from lossd._resident import Resident
from lossd.torch._anchored import Anchored
from lossd.torch._parameter import RemoteParameter
from lossd.torch._state import get_client
from lossd.torch._tensors import to_torch

IfExists: TypeAlias = Literal["resume", "replace", "error"] | None
Weights: TypeAlias = torch.Tensor | _wire.Array | Resident

_log = logging.getLogger("lossd")

# By the name of a resident, the modules of this process that have made or found it.
_holders: dict[str, weakref.WeakSet[torch.nn.Module]] = {}


@dataclass(frozen=True)
class Start:
    """How a weight's values begin, as Client.create takes it."""

    init: str
    options: dict[str, Any]


@dataclass
class Maker:
    """Gives a module its parameters. The later ones are placed as the first is."""

    name: str | None
    if_exists: IfExists
    device: object
    pool: str | None
    sharded: bool
    dtype: torch.dtype | None
    seed: int | None
    beside: Resident | None = None  # To join, if nothing else places them.
    origin: str = ""

    def __post_init__(self) -> None:
        self.has_made_a_name = False
        named = device_name(self.device)
        self.is_meta = named == "meta" or _are_new_parameters_meta()
        if named == "meta":
            self.device = None
        if self.sharded and device_name(self.device):
            message = "'sharded' is True, but must be False when 'device' is given."
            fix = "leave one out; 'pool' chooses the devices of shards."
            raise local_error("INVALID_OPTION", ["sharded", "device"], message, fix)
        if self.if_exists not in (None, "resume", "replace", "error"):
            message = (
                f"'if_exists' is {self.if_exists!r}, but must be 'resume', 'replace' or 'error'."
            )
            raise local_error(
                "INVALID_OPTION", ["if_exists"], message, "pass one, or leave it out."
            )

    def seeded(
        self, module: torch.nn.Module, attribute: str, like: torch.Tensor, start: Start
    ) -> RemoteParameter:
        """Of the shape and type of `like`."""
        seed = int(torch.randint(2**62, (), device="cpu")) if self.seed is None else self.seed
        self.seed = seed + 1
        dtype: Any = like.dtype

        def create(name: str | None, **where: Any) -> Resident:
            return get_client().create(
                name, like.shape, dtype=dtype, init=start.init, seed=seed, **where, **start.options
            )

        return self._find_or_make(module, attribute, like, create, None)

    def given(self, module: torch.nn.Module, attribute: str, weights: Weights) -> RemoteParameter:
        """What is on the server already is not copied."""
        if isinstance(weights, Resident | Anchored):
            parameter = (
                weights if isinstance(weights, RemoteParameter) else RemoteParameter(weights, False)
            )
            return self._placed(module, attribute, parameter)
        array = _wire.to_array(attribute, weights)
        tensor = to_torch(array if array.flags.writeable else array.copy())
        return self._find_or_make(
            module,
            attribute,
            tensor,
            lambda name, **where: get_client().put(name, array, **where),
            tensor,
        )

    def check_has_no(self, attribute: str) -> None:
        """For a module without that weight, which the server must not have under its name."""
        stored = self.name and _unless(
            "TENSOR_NOT_FOUND", get_client().get, f"{self.name}.{attribute}"
        )
        if stored and self.if_exists == "replace":
            _unless("TENSOR_NOT_FOUND", stored.delete)
        elif stored:
            fix = f'pass {attribute}=True to go on with it, or if_exists="replace" to start afresh.'
            raise _taken(stored, f"this module would leave out, since it has no {attribute}", fix)

    def _find_or_make(
        self,
        module: torch.nn.Module,
        attribute: str,
        like: torch.Tensor,
        make: Callable[..., Resident],
        brought: torch.Tensor | None,
    ) -> RemoteParameter:
        def place(name: str | None) -> Resident:
            where = self._where(module, attribute)
            keywords = {
                "origin": f"{attribute} of {self.origin}",
                "replace": self.if_exists == "replace",
            }
            try:
                return make(name, **keywords, **where)
            except Error as error:
                # A teacher may be too large for its student's device, which nobody asked for.
                is_follower = attribute != "weight" and like.dim() == 2 and "device" in where
                if error.reason != "OUT_OF_MEMORY" or not is_follower or device_name(self.device):
                    raise
            teacher = make(name, **keywords, pool=self.pool, sharded=True)
            _weight_of(module).shard(teacher._beside().get("pool"))
            return teacher

        if self.name is None:
            return self._placed(
                module, attribute, RemoteParameter(place(None)._deleted_with_handle(), False)
            )
        name, get = f"{self.name}.{attribute}", get_client().get
        found = None if self.if_exists == "replace" else _unless("TENSOR_NOT_FOUND", get, name)
        made = None if found else _unless("TENSOR_EXISTS", place, name)
        resident = found or made or get(name)  # Another rank may have come between.
        self.has_made_a_name |= bool(made)
        steps = 0 if made else self._resume(resident, like, brought)
        parameter = RemoteParameter(resident, False)
        parameter._contents.is_resumed = steps > 0
        parameter._contents.is_remade = self.if_exists == "replace"
        _holders.setdefault(name, weakref.WeakSet()).add(module)
        return self._placed(module, attribute, parameter)

    def _resume(self, resident: Resident, like: torch.Tensor, brought: torch.Tensor | None) -> int:
        """Checks that it may, and returns the updates that the weight has had."""
        choose = 'pass if_exists="resume" to go on with it, or "replace" to start afresh.'
        if self.if_exists == "error":
            raise _taken(resident, 'if_exists="error" rules out', choose)
        # An earlier run may have cast it, as this one will.
        dtype: torch.dtype = getattr(torch, resident.dtype.name)
        may_differ = self.dtype is None and dtype.is_floating_point
        if resident.shape != like.shape or (dtype != like.dtype and not may_differ):
            wanted = f"{str(like.dtype).removeprefix('torch.')}{list(like.shape)}"
            raise _taken(
                resident, f"is not {wanted}", 'choose another name, or pass if_exists="replace".'
            )
        if self.if_exists is None and _is_held(resident):
            fix = (
                "give this module another name, or none, as copy.deepcopy does. Or pass "
                'if_exists="resume" to share the weights, or "replace" to start afresh.'
            )
            raise _taken(resident, "another module of this process holds", fix)
        must_equal = brought if self.if_exists is None else None
        if must_equal is not None and not _has_values(resident, must_equal.to(dtype)):
            raise _taken(resident, "has other values", choose)
        steps: int = resident._get().optimizer_steps
        is_news = self.if_exists is None and (steps > 0 or dtype != like.dtype)
        _log.log(
            logging.WARNING if is_news else logging.INFO, "Resuming %r at step %d.", resident, steps
        )
        return steps if must_equal is None else 0

    def _where(self, module: torch.nn.Module, attribute: str) -> dict[str, Any]:
        if attribute != "weight":
            return _weight_of(module)._beside()
        if self.beside is not None and not (self.device or self.pool):
            is_overruled = self.sharded or get_client().default_device
            if self.beside.shards or not is_overruled:
                return self.beside._beside()
        return {"device": self.device, "pool": self.pool, "sharded": self.sharded}

    def _placed(
        self, module: torch.nn.Module, attribute: str, parameter: RemoteParameter
    ) -> RemoteParameter:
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
            resident.shard(self._where(module, attribute).get("pool"))
        return parameter


def sizes_of(name: str, matrix: Weights) -> tuple[int, int]:
    shape = tuple(getattr(matrix, "shape", ()))
    if len(shape) != 2:
        what = f"has shape {list(shape)}" if shape else f"is a {type(matrix).__name__}"
        message = f"'{name}' {what}, but must be a matrix."
        raise local_error("SHAPE_MISMATCH", [name], message, "pass a 2-D tensor or resident.")
    return shape[0], shape[1]


def _are_new_parameters_meta() -> bool:
    """As under torch.device("meta"), and under accelerate's init_empty_weights()."""
    probe = torch.nn.Module()
    probe.register_parameter("weight", torch.nn.Parameter(torch.empty(0)))
    return probe.get_parameter("weight").is_meta


def _weight_of(module: Any) -> Resident:
    resident: Resident = module.weight.resident
    return resident


def _has_values(resident: Resident, values: torch.Tensor) -> bool:
    return resident.numpy().tobytes() == _wire.to_array("values", values).tobytes()


def _is_held(resident: Resident) -> bool:
    def search() -> bool:
        held = (
            p
            for module in _holders.get(resident.name, ())
            for p in module.parameters(recurse=False)
        )
        return any(
            isinstance(p, Anchored) and p.resident.incarnation == resident.incarnation for p in held
        )

    # A model that nothing uses may be waiting for the collector.
    return search() and (gc.collect() == 0 or search())


def _unless(reason: str, request: Callable[..., Any], *arguments: object) -> Any:
    try:
        return request(*arguments)
    except Error as error:
        if error.reason != reason:
            raise
    return None


def _taken(resident: Resident, problem: str, fix: str) -> Error:
    message = f"the server already has {resident}, which {problem}."
    return local_error("TENSOR_EXISTS", ["name"], message, fix)
