"""One rank's part in training residents."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from lossd import _wire
from lossd._calls import Call, Result
from lossd._resident import Resident, reference
from lossd._transport import Transport
from lossd.v1 import training_pb2

SendCalls = Callable[[Sequence[Call], str | None, training_pb2.Ticket], list[Result]]


class Update(NamedTuple):
    """One parameter's part in a step. training.proto describes the flags, under Hyperparameters."""

    options: Mapping[str, object]
    dense: bool = False
    zeros_if_none: bool = False
    with_norm: bool = False


class Group:
    """Made by `Client.join_group`. Thread-safe, with one request at a time.

    A request that returns has counted once, even if it had to be sent again. `steps` is the number
    that the group has taken, which is where a trainer resumes.
    """

    def __init__(
        self,
        transport: Transport,
        send_calls: SendCalls,
        request: training_pb2.JoinGroupRequest,
        timeout: float,
    ) -> None:
        joined = transport.unary("JoinGroup", request, training_pb2.JoinGroupResponse)
        self.rank: int = request.rank
        self.ranks: int = request.ranks
        self.steps: int = joined.steps
        self.timeout = timeout
        self._transport = transport
        self._send_calls = send_calls
        self._joined = joined
        self._sequence = itertools.count()
        self._lock = threading.Lock()

    def backward(self, calls: Sequence[Call], *, pool: str | None = None) -> list[Result]:
        """`Client.compute_all`, that also adds each call's `accumulate` to this rank's gradient."""
        with self._turn() as ticket:
            return self._send_calls(calls, pool, ticket)

    def zero_grad(self, parameters: Sequence[Resident] | None = None) -> None:
        """Drops this rank's gradients: of those parameters, or else of all. A step does too."""
        if parameters is not None and not parameters:
            return
        with self._turn() as ticket:
            names = [parameter.name for parameter in parameters or ()]
            request = training_pb2.ZeroGradRequest(ticket=ticket, parameters=names)
            self._transport.unary("ZeroGrad", request, training_pb2.ZeroGradResponse)

    def scale_grad(self, factors: Mapping[str, float]) -> None:
        """Multiplies this rank's gradients, by resident's name."""
        with self._turn() as ticket:
            request = training_pb2.ScaleGradRequest(ticket=ticket, factors=factors)
            self._transport.unary("ScaleGrad", request, training_pb2.ScaleGradResponse)

    def gradient(self, parameter: Resident) -> _wire.Array:
        """Downloads this rank's gradient so far, in float32 and with every row."""
        with self._turn() as ticket:
            request = training_pb2.CopyGradRequest(
                ticket=ticket,
                parameter=reference(parameter),
                naming=parameter._client._naming(None, "", False),
            )
            response = self._transport.unary("CopyGrad", request, training_pb2.CopyGradResponse)
        return parameter._temporary(response.resident).numpy()

    def barrier(self) -> dict[str, float]:
        """Waits for every rank, and gives the 2-norm of each mean gradient, by resident's name."""
        with self._turn() as ticket:
            request = training_pb2.BarrierRequest(ticket=ticket, timeout_seconds=self.timeout)
            response = self._transport.unary(
                "Barrier", request, training_pb2.BarrierResponse, patience=self.timeout
            )
        return dict(response.norms)

    def step(
        self, overrides: Mapping[str, Mapping[str, object]] | None = None, **options: object
    ) -> None:
        """Waits for every rank, and applies their mean gradient.

        `options` are the optimizer's, such as lr=0.1. `overrides` has those of single parameters,
        by name. After a failure it may be called again: no step is taken twice.
        """
        self._step(options, {name: Update(own) for name, own in (overrides or {}).items()})

    def _step(
        self, options: Mapping[str, object], updates: Mapping[str, Update], *, only: bool = False
    ) -> training_pb2.StepResponse:
        with self._turn() as ticket:
            request = training_pb2.StepRequest(
                ticket=ticket,
                timeout_seconds=self.timeout,
                options=_wire.encode_options(options),
                overrides={
                    name: training_pb2.Hyperparameters(
                        options=_wire.encode_options(own.options),
                        dense=own.dense,
                        zeros_if_none=own.zeros_if_none,
                        with_norm=own.with_norm,
                    )
                    for name, own in updates.items()
                },
                only_overrides=only,
            )
            response = self._transport.unary(
                "Step", request, training_pb2.StepResponse, patience=self.timeout
            )
            self.steps = response.steps
        return response

    @contextmanager
    def _turn(self) -> Iterator[training_pb2.Ticket]:
        self._transport.check_process()
        with self._lock:
            yield training_pb2.Ticket(
                group=self._joined.group,
                step=self.steps,
                rank=self.rank,
                epoch=self._joined.epoch,
                sequence=next(self._sequence),
            )
