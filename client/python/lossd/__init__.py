"""Losses, embeddings and their gradients from a lossd server, on NumPy arrays."""

from lossd._calls import Call, Result
from lossd._checkpoints import Checkpoint, Checkpoints
from lossd._client import Client, connect
from lossd._cuda_array import CudaArray
from lossd._errors import ArgumentSummary, Error, Violation
from lossd._group import Group
from lossd._info import DeviceInfo, OpInfo, ServerInfo
from lossd._jobs import JobInfo, JobUsage
from lossd._placed import Placed, on
from lossd._resident import Resident, Shard
from lossd._serve import serve
from lossd._tls import Tls

__all__ = [
    "ArgumentSummary",
    "Call",
    "Checkpoint",
    "Checkpoints",
    "Client",
    "CudaArray",
    "DeviceInfo",
    "Error",
    "Group",
    "JobInfo",
    "JobUsage",
    "OpInfo",
    "Placed",
    "Resident",
    "Result",
    "ServerInfo",
    "Shard",
    "Tls",
    "Violation",
    "connect",
    "on",
    "serve",
]
