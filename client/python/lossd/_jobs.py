"""What a server says of its jobs."""

from __future__ import annotations

from dataclasses import dataclass

from lossd.v1 import jobs_pb2


@dataclass(frozen=True)
class JobUsage:
    """A job's memory on one device, and the time of its calls and steps there."""

    weight_bytes: int
    state_bytes: int
    gradient_bytes: int
    compute_seconds: float
    queue_seconds: float


@dataclass(frozen=True)
class JobInfo:
    """`clients` are those that train or hold unnamed tensors. `problem` is why it is suspended."""

    residents: int
    clients: list[str]
    devices: dict[str, JobUsage]
    problem: str


def decode_job(proto: jobs_pb2.Job) -> JobInfo:
    devices = {
        row.device: JobUsage(
            row.weight_bytes,
            row.state_bytes,
            row.gradient_bytes,
            row.compute_seconds,
            row.queue_seconds,
        )
        for row in proto.devices
    }
    return JobInfo(proto.residents, list(proto.clients), devices, proto.problem)
