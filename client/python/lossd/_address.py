"""Which servers a client talks to."""

from __future__ import annotations

import ipaddress
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from lossd._errors import local_error

_BALANCING = {
    "loadBalancingConfig": [{"round_robin": {}}],
    "healthCheckConfig": {"serviceName": ""},  # Skips a server as soon as it is told to stop.
}


@dataclass(frozen=True)
class Address:
    target: str  # As gRPC reads it.
    balances: bool

    @classmethod
    def parse(cls, address: str | Sequence[str], *, balance: bool) -> Address:
        if isinstance(address, str):
            if "," not in address or address.startswith("unix"):
                return cls(address, balance)
            address = address.removeprefix("ipv4:").removeprefix("ipv6:").split(",")
        servers = [server.strip() for server in address]
        if len(servers) == 1:
            return cls(servers[0], balance)
        return cls(f"ipv{_ip_version(servers)}:{','.join(servers)}", balances=True)

    def channel_options(self) -> list[tuple[str, object]]:
        options: list[tuple[str, object]] = []
        # A proxy's loopback is not ours, and it takes one address at a time.
        if _is_loopback(self.target) or "," in self.target:
            options.append(("grpc.enable_http_proxy", 0))
        if self.balances:
            options.append(("grpc.service_config", json.dumps(_BALANCING)))
            options.append(("grpc.dns_min_time_between_resolutions_ms", 1_000))
        return options

    def check_one_server(self) -> None:
        if self.balances:
            raise local_error(
                "INVALID_OPTION",
                ["balance"],
                "this client balances over several servers, and the request is about the state of "
                "one.",
                "connect to one server for it; or give them all the tensors, with --load.",
            )


def _host(server: str) -> str:
    return server.rpartition(":")[0].strip("[]")


def _is_loopback(target: str) -> bool:
    host = _host(re.sub("^(dns:///|dns:|ipv4:|ipv6:)", "", target))
    try:
        number = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return number.is_loopback or number.is_unspecified


def _ip_version(servers: list[str]) -> int:
    try:
        (version,) = {ipaddress.ip_address(_host(server)).version for server in servers}
    except ValueError:
        raise local_error(
            "INVALID_VALUE",
            ["address"],
            f"'address' is {servers}, but a list must hold addresses of one IP version.",
            "list the servers as IP:PORT, in numbers; or give one DNS name, and balance=True.",
        ) from None
    return version
