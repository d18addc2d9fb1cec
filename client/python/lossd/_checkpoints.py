"""The server's checkpoints."""

from __future__ import annotations

import builtins
from dataclasses import dataclass

from lossd._transport import Transport
from lossd.v1 import checkpoints_pb2 as messages


@dataclass(frozen=True)
class Checkpoint:
    """`folder` is inside the server's --data_dir."""

    name: str
    folder: str
    size_bytes: int


class Checkpoints:
    """What `Client.checkpoints` is. Each holds every named resident, with its optimizer state."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def save(self, name: str | None = None) -> Checkpoint:
        """Returns once it is on disk. It replaces an earlier one of that name."""
        request = messages.SaveCheckpointRequest(name=name or "")
        saved = self._transport.unary("SaveCheckpoint", request, messages.SaveCheckpointResponse)
        return _decode(saved.checkpoint)

    def restore(self, name: str | None = None) -> Checkpoint:
        """By default the newest. Handles on the residents that it replaces give STATE_LOST."""
        request = messages.RestoreCheckpointRequest(name=name or "")
        restored = self._transport.unary(
            "RestoreCheckpoint", request, messages.RestoreCheckpointResponse
        )
        return _decode(restored.checkpoint)

    def list(self) -> builtins.list[Checkpoint]:
        """Oldest first."""
        request = messages.ListCheckpointsRequest()
        listed = self._transport.unary("ListCheckpoints", request, messages.ListCheckpointsResponse)
        return [_decode(checkpoint) for checkpoint in listed.checkpoints]

    def delete(self, name: str) -> None:
        """Removes it from the disk."""
        request = messages.DeleteCheckpointRequest(name=name)
        self._transport.unary("DeleteCheckpoint", request, messages.DeleteCheckpointResponse)


def _decode(proto: messages.Checkpoint) -> Checkpoint:
    return Checkpoint(proto.name, proto.folder, proto.size_bytes)
