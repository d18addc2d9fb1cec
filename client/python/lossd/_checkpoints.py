"""A job's checkpoints."""

from __future__ import annotations

import builtins
from dataclasses import dataclass

from lossd._lease import Lease
from lossd._transport import Transport
from lossd.v1 import checkpoints_pb2 as messages


@dataclass(frozen=True)
class Checkpoint:
    """`folder` is inside the server's --data_dir."""

    name: str
    folder: str
    size_bytes: int


class Checkpoints:
    """What `Client.checkpoints` is. Each holds the job's named residents, and their state."""

    def __init__(self, transport: Transport, lease: Lease) -> None:
        self._transport = transport
        self._lease = lease
        self._last_group = ""  # By which a server knows whether it still has that training.

    def save(self, name: str | None = None) -> Checkpoint:
        """Returns once it is on disk. It replaces an earlier one of that name.

        It gives STATE_LOST if, since this client last joined a group, the server has restarted or
        another client has restored or deleted that group's residents.
        """
        request = messages.SaveCheckpointRequest(name=name or "", group=self._last_group)
        saved = self._transport.unary("SaveCheckpoint", request, messages.SaveCheckpointResponse)
        return _decode(saved.checkpoint)

    def restore(self, name: str | None = None, *, force: bool = False) -> Checkpoint:
        """The newest of that name, the one in that folder, or by default the newest of all.

        Handles on the residents that it replaces give STATE_LOST. If another client is training
        one, it gives IN_USE, unless it is forced.
        """
        request = messages.RestoreCheckpointRequest(
            name=name or "", force=force, lease=self._lease.id_if_held()
        )
        restored = self._transport.unary(
            "RestoreCheckpoint", request, messages.RestoreCheckpointResponse
        )
        self._last_group = ""
        return _decode(restored.checkpoint)

    def list(self) -> builtins.list[Checkpoint]:
        """Oldest first."""
        request = messages.ListCheckpointsRequest()
        listed = self._transport.unary("ListCheckpoints", request, messages.ListCheckpointsResponse)
        return [_decode(checkpoint) for checkpoint in listed.checkpoints]

    def delete(self, name: str) -> None:
        """Removes one from the disk: the newest of that name, or the one in that folder."""
        request = messages.DeleteCheckpointRequest(name=name)
        self._transport.unary("DeleteCheckpoint", request, messages.DeleteCheckpointResponse)


def _decode(proto: messages.Checkpoint) -> Checkpoint:
    return Checkpoint(proto.name, proto.folder, proto.size_bytes)
