"""The client."""

from __future__ import annotations

import builtins
import functools
import operator
import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lossd import _wire
from lossd._address import Address
from lossd._calls import Call, OnMismatch, Result
from lossd._checkpoints import Checkpoints
from lossd._errors import local_error
from lossd._futures import Workers
from lossd._group import Group
from lossd._info import OpInfo, ServerInfo, decode_info
from lossd._jobs import JobInfo, decode_job
from lossd._lease import Lease
from lossd._placed import device_name, on
from lossd._request import Request
from lossd._resident import Resident, reference, upload
from lossd._tls import Tls
from lossd._transport import Transport
from lossd.v1 import describe_pb2, jobs_pb2, residents_pb2, training_pb2


def connect(
    address: str | Sequence[str] = "127.0.0.1:50051",
    *,
    job: str | None = None,
    balance: bool = False,
    token: str | None = None,
    tls: Tls | None = None,
    pool: str | None = None,
    default_device: object = None,
    timeout: float | None = None,
) -> Client:
    """Returns a client of the server at HOST:PORT or unix:PATH. It connects at its first request.

    A `job` has its own names, groups and checkpoints: by default that of LOSSD_JOB, else "default".

    `pool` pins every request. `default_device` places new tensors and modules, and calls that
    nothing else places. `timeout` is in seconds, for each request with its retries; by default
    there is none. `token` is the server's, by default from LOSSD_TOKEN.

    With `balance`, requests take turns among the servers that the address resolves to, and those
    that would change one server's state are refused. A list of several IP:PORT implies it.
    """
    token = os.environ.get("LOSSD_TOKEN") if token is None else token
    transport = Transport(Address.parse(address, balance=balance), token, tls, timeout, job)
    return Client(transport, pool, default_device)


class Client:
    """Made by `connect`. Thread-safe. `pool` and `default_device` may be changed."""

    def __init__(self, transport: Transport, pool: str | None, default_device: object) -> None:
        self.pool = pool
        self.default_device = default_device
        self._transport = transport
        self._lease = Lease(transport)
        self.checkpoints = Checkpoints(transport, self._lease)
        self._streaming_kinds: dict[object, int] = {}
        self._workers = Workers()
        weakref.finalize(self, self._lease.release_soon).atexit = False

    @property
    def address(self) -> str:
        """For `connect` in another process, or for `lossctl --server`."""
        return self._transport.address.target

    @property
    def job(self) -> str:
        """Whose residents and checkpoints it uses."""
        return self._transport.job

    def close(self) -> None:
        """Waits for the futures, frees the unnamed tensors, and disconnects."""
        try:
            if self._transport.is_own_process():
                self._workers.wait()
        finally:
            self._workers.abandon()
            self._lease.release()
            self._transport.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self._workers.abandon()
        self.close()

    def describe(self) -> ServerInfo:
        """The server's devices, pools and ops."""
        request = describe_pb2.DescribeRequest()
        return decode_info(
            self._transport.unary("Describe", request, describe_pb2.DescribeResponse)
        )

    def jobs(self) -> dict[str, JobInfo]:
        """All of the server's, by name. The residents from --load are under the empty name."""
        request = jobs_pb2.ListJobsRequest()
        listed = self._transport.unary("ListJobs", request, jobs_pb2.ListJobsResponse)
        return {job.name: decode_job(job) for job in listed.jobs}

    def delete_job(self, name: str | None = None, *, force: bool = False) -> None:
        """Frees the residents and state of a job, by default this client's. Its checkpoints stay.

        If another client is training in it, this gives IN_USE, unless it is forced.
        """
        request = jobs_pb2.DeleteJobRequest(
            job=self.job if name is None else name, force=force, lease=self._lease.id_if_held()
        )
        self._transport.unary("DeleteJob", request, jobs_pb2.DeleteJobResponse)
        if request.job == self.job:
            self.checkpoints._last_group = ""

    def compute(
        self,
        op: str,
        arguments: Mapping[str, object],
        options: Mapping[str, object] | None = None,
        *,
        wrt: Sequence[str] = (),
        grad_output: object = None,
        device: object = None,
        pool: str | None = None,
        on_mismatch: OnMismatch = "error",
        keep: str | bool | None = None,
        replace: bool = False,
        gradients_only: bool = False,
        results_on: int | None = None,
    ) -> Result:
        """Runs one op.

        An argument is an array of any layout or byte order, a list, a Resident, or one of those in
        `lossd.on`; None leaves it out. `wrt` names the arguments whose gradients are wanted, for a
        `grad_output` that is ones by default. `keep` leaves the output on the server, under that
        name or, for True, unnamed; `replace` lets it take a name that is in use.

        An array may be on a GPU of this process. `results_on` is the number of one, on which the
        results are then wanted, as CudaArrays.
        """
        call = Call(
            op,
            arguments,
            options,
            wrt=wrt,
            grad_output=grad_output,
            device=device,
            on_mismatch=on_mismatch,
            keep=keep,
            replace=replace,
            gradients_only=gradients_only,
            results_on=results_on,
        )
        return self._request([call], pool, snapshot=False).send(self._transport, self._resident)[0]

    def compute_all(
        self, calls: Sequence[Call], *, pool: str | None = None
    ) -> builtins.list[Result]:
        """Runs independent calls in one request, which succeeds or fails whole."""
        return self._request(calls, pool, snapshot=False).send(self._transport, self._resident)

    def compute_async(
        self,
        op: str,
        arguments: Mapping[str, object],
        options: Mapping[str, object] | None = None,
        *,
        pool: str | None = None,
        **keywords: Any,
    ) -> Future[Result]:
        """`compute`, as a future. The arrays are copied, so they may be changed at once."""
        request = self._request([Call(op, arguments, options, **keywords)], pool, snapshot=True)
        return self._workers.submit(lambda: request.send(self._transport, self._resident)[0])

    def compute_all_async(
        self, calls: Sequence[Call], *, pool: str | None = None
    ) -> Future[builtins.list[Result]]:
        """`compute_all`, as a future."""
        request = self._request(calls, pool, snapshot=True)
        return self._workers.submit(lambda: request.send(self._transport, self._resident))

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Any:
        """An array to fill, which calls then read where it lies. For a torch.dtype, a tensor.

        That needs a server which shares memory. With any other, it is an ordinary array.
        """
        self._transport.check_process()
        kind = _wire.numpy_type(_wire.wire_type("dtype", dtype))
        size = np.broadcast_to(np.empty((), kind), shape).nbytes
        memory = self._transport.regions.allocate(size) if size else None
        array = np.empty(shape, kind) if memory is None else np.ndarray(shape, kind, memory)
        if type(dtype).__module__ != "torch":
            return array
        return sys.modules["torch"].from_numpy(array.view(f"i{kind.itemsize}")).view(dtype)

    def put(
        self,
        name: str | None,
        values: object,
        *,
        device: object = None,
        pool: str | None = None,
        sharded: bool = False,
        origin: str = "",
        replace: bool = False,
    ) -> Resident:
        """Uploads a tensor. With no name, it is freed when this client closes or dies.

        If it is `sharded`, or names no device and fits on none, its rows are cut over the pool.
        """
        placed = on(device, values, origin=origin)
        array = _wire.to_array("values", placed.value)
        request = residents_pb2.PutTensorRequest(
            naming=self._naming(name, placed.origin, replace),
            placement=self._placement(placed.device, pool, sharded=sharded),
        )
        return self._resident(upload(self._transport, request, array))

    def create(
        self,
        name: str | None,
        shape: int | Sequence[int],
        *,
        dtype: DTypeLike = "float32",
        init: str = "zeros",
        seed: int = 0,
        device: object = None,
        pool: str | None = None,
        sharded: bool = False,
        origin: str = "",
        replace: bool = False,
        **options: float | None,
    ) -> Resident:
        """Makes a tensor on the server, placed as by `put`. A seed gives the same bits anywhere.

        `init` is "zeros", "ones", "constant" (value=), "uniform" (low=, high=) or "normal" (mean=,
        std=). The row `padding_idx=` is zeros.
        """
        request = residents_pb2.CreateTensorRequest(
            naming=self._naming(name, origin, replace),
            placement=self._placement(device, pool, sharded=sharded),
            dtype=_wire.wire_type("dtype", dtype),
            shape=_sizes(shape),
            init=init,
            options=_wire.encode_options(options),
            seed=operator.index(seed) % 2**64,
        )
        response = self._transport.unary(
            "CreateTensor", request, residents_pb2.CreateTensorResponse, once=True
        )
        return self._resident(response.resident)

    def get(self, name: str) -> Resident:
        """A handle on the tensor that has this name now. `.numpy()` downloads it."""
        request = residents_pb2.GetTensorRequest(resident=residents_pb2.ResidentRef(name=name))
        response = self._transport.unary("GetTensor", request, residents_pb2.GetTensorResponse)
        return self._resident(response.resident)

    def list(self, prefix: str = "") -> builtins.list[Resident]:
        """The residents whose names start with `prefix`, in order."""
        request = residents_pb2.ListTensorsRequest(prefix=prefix)
        residents: builtins.list[Resident] = []
        while True:
            page = self._transport.unary("ListTensors", request, residents_pb2.ListTensorsResponse)
            residents += map(self._resident, page.residents)
            if not page.next_page_token:
                return residents
            request.page_token = page.next_page_token

    def move(self, tensor: str | Resident, device: object) -> Resident:
        """Resident.move, also by name."""
        return self._handle(tensor).move(device)

    def replicate(self, tensor: str | Resident, pool: str | None = None) -> Resident:
        """Resident.replicate, also by name."""
        return self._handle(tensor).replicate(pool)

    def shard(self, tensor: str | Resident, pool: str | None = None) -> Resident:
        """Resident.shard, also by name."""
        return self._handle(tensor).shard(pool)

    def delete(self, tensor: str | Resident) -> None:
        """Resident.delete, also by name."""
        if isinstance(tensor, Resident):
            tensor.delete()
            return
        # Not through `get`, which fails for a tensor that has lost a shard.
        request = residents_pb2.DeleteTensorRequest(resident=residents_pb2.ResidentRef(name=tensor))
        self._transport.unary(
            "DeleteTensor", request, residents_pb2.DeleteTensorResponse, once=True
        )

    def choose_device(self, device: object = None, *, pool: str | None = None) -> str:
        """The full name of the device that a new tensor would go to."""
        request = residents_pb2.ChooseDeviceRequest(placement=self._placement(device, pool))
        response = self._transport.unary(
            "ChooseDevice", request, residents_pb2.ChooseDeviceResponse
        )
        return response.device

    def join_group(
        self,
        parameters: Sequence[Resident],
        optimizer: str,
        *,
        rank: int = 0,
        ranks: int = 1,
        timeout: float = 300,
    ) -> Group:
        """Joins the group that trains these residents, or starts one.

        `optimizer` is "sgd", "adagrad", "rowwise_adagrad", "adam", "adamw" or "sparse_adam".
        `timeout` is how many seconds this rank waits for the others. Joining again drops the rank's
        gradient.
        """
        request = training_pb2.JoinGroupRequest(
            parameters=map(reference, parameters),
            optimizer=optimizer,
            rank=rank,
            ranks=ranks,
        )
        return self._join(request, timeout)

    def _join(self, request: training_pb2.JoinGroupRequest, timeout: float) -> Group:
        request.lease = self._lease.id()

        def send(
            calls: Sequence[Call], pool: str | None, ticket: training_pb2.Ticket
        ) -> builtins.list[Result]:
            backward = self._request(calls, pool, snapshot=False, ticket=ticket)
            return backward.send(self._transport, self._resident)

        group = Group(self._transport, send, request, timeout)
        self.checkpoints._last_group = group._joined.group
        return group

    def _request(self, calls: Sequence[Call], pool: str | None, **keywords: Any) -> Request:
        self._transport.check_process()
        placement = self._placement(None, pool)
        return Request(
            calls, placement, self._kinds_of, self._lease.id, self._streaming_kinds, **keywords
        )

    @functools.cached_property
    def _ops(self) -> dict[str, OpInfo]:
        return self.describe().ops

    def _kinds_of(self, op: str, argument: str) -> set[str]:
        return self._ops[op].arguments.get(argument, set()) if op in self._ops else set()

    def _placement(
        self, device: object, pool: str | None, *, sharded: bool = False
    ) -> residents_pb2.Placement:
        return residents_pb2.Placement(
            device=device_name(device),
            default_device=device_name(self.default_device),
            pool=pool or self.pool or "",
            sharded=sharded,
        )

    def _naming(self, name: str | None, origin: str, replace: bool) -> residents_pb2.Naming:
        if name is None:
            return residents_pb2.Naming(lease=self._lease.id(), origin=origin)
        return residents_pb2.Naming(name=name, origin=origin, replace=replace)

    def _resident(self, proto: residents_pb2.Resident) -> Resident:
        return Resident(self, self._transport, proto)

    def _handle(self, tensor: str | Resident) -> Resident:
        return tensor if isinstance(tensor, Resident) else self.get(tensor)


def _sizes(shape: Any) -> list[int]:
    try:
        sizes = [operator.index(size) for size in (shape if hasattr(shape, "__len__") else [shape])]
        if all(abs(size) < 2**63 for size in sizes):
            return sizes
    except TypeError:
        pass
    message = f"'shape' is {shape!r}, but must hold int64 sizes."
    raise local_error("MALFORMED_TENSOR", ["shape"], message, "write it like (1000, 64).")
