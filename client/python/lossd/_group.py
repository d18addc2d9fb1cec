"""One rank's part in training residents."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from lossd import _wire
from lossd._calls import Call, Result
from lossd._resident import Resident
from lossd._transport import Transport
from lossd.v1 import training_pb2

SendCalls = Callable[[Sequence[Call], str | None, training_pb2.Ticket], list[Result]]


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
        with self._turn() as ticket:
            request = training_pb2.StepRequest(
                ticket=ticket,
                timeout_seconds=self.timeout,
                options=_wire.encode_options(options),
                overrides={
                    name: training_pb2.Hyperparameters(options=_wire.encode_options(own))
                    for name, own in (overrides or {}).items()
                },
            )
            self.steps = self._transport.unary(
                "Step", request, training_pb2.StepResponse, patience=self.timeout
            ).steps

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
