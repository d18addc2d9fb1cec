"""What a server says of itself."""

from __future__ import annotations

from dataclasses import dataclass

from lossd._wire import decode_value
from lossd.v1 import describe_pb2


@dataclass(frozen=True)
class DeviceInfo:
    """Memory is in bytes. `memory_used` counts residents and running calls together."""

    description: str
    healthy: bool
    memory_limit: int
    memory_used: int
    memory_resident: int
    active_calls: int


@dataclass(frozen=True)
class OpInfo:
    """`arguments` gives the kinds that each may be, "float" or "index"; `options`, the defaults."""

    summary: str
    arguments: dict[str, set[str]]
    options: dict[str, object]
    returns: str


@dataclass(frozen=True)
class ServerInfo:
    """Devices, pools and ops are by name."""

    version: str
    numerics_version: int
    devices: dict[str, DeviceInfo]
    pools: dict[str, list[str]]
    ops: dict[str, OpInfo]
    missing_devices: list[str]


def decode_info(proto: describe_pb2.DescribeResponse) -> ServerInfo:
    return ServerInfo(
        version=proto.version,
        numerics_version=proto.numerics_version,
        devices={device.name: _device(device) for device in proto.devices},
        pools={pool.name: list(pool.devices) for pool in proto.pools},
        ops={op.name: _op(op) for op in proto.ops},
        missing_devices=list(proto.missing_devices),
    )


def _device(proto: describe_pb2.DeviceInfo) -> DeviceInfo:
    return DeviceInfo(
        description=proto.description,
        healthy=proto.healthy,
        memory_limit=proto.memory_limit_bytes,
        memory_used=proto.memory_used_bytes,
        memory_resident=proto.memory_resident_bytes,
        active_calls=proto.active_calls,
    )


def _op(proto: describe_pb2.OpInfo) -> OpInfo:
    arguments: dict[str, set[str]] = {}
    for form in proto.forms:
        for argument in form.arguments:
            arguments.setdefault(argument.name, set()).add(argument.kind)
    options = {option.name: decode_value(option.default_value) for option in proto.options}
    return OpInfo(proto.summary, arguments, options, proto.returns)
