"""save_pretrained, without a large remote weight ever being whole in this process.

transformers writes the files, with zeros that take no memory in each such weight's place. The
values are written over those, a piece at a time, and only then do the files take their names.
"""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lossd.torch._mirror import Download, Mirror
from lossd.torch._parameter import RemoteParameter

_PIECE_BYTES = 16 << 20
_MARK_BYTES = 16


def save_pretrained(model: Any, save_directory: Any, *args: Any, **keywords: Any) -> None:
    stock = type(model).save_pretrained
    folder = Path(save_directory)
    parameters = model.state_dict(keep_vars=True)
    large = {
        os.urandom(_MARK_BYTES): p
        for p in dict.fromkeys(p for p in parameters.values() if isinstance(p, RemoteParameter))
        if p.nbytes > _PIECE_BYTES
    }
    special = ("state_dict", "push_to_hub", "distributed_checkpoint")
    is_special = args or any(keywords.get(name) for name in special) or folder.is_file()
    if is_special or not large or getattr(model, "peft_config", None):
        stock(model, save_directory, *args, **keywords)
        return
    stand_ins = {id(p): _stand_in(p, mark) for mark, p in large.items()}
    keywords["state_dict"] = {
        key: stand_ins[id(p)] if id(p) in stand_ins else _values_of(p)
        for key, p in parameters.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as unfinished:
        stock(model, unfinished, **keywords)
        files = sorted(Path(unfinished).iterdir())
        weights = [file for file in files if file.suffix == ".safetensors"]
        filled = {mark for file in weights for mark in _fill(file, large)}
        if weights and filled != large.keys():  # transformers stores one in another form.
            stock(model, save_directory, **keywords | {"state_dict": None})
            return
        for file in files:
            file.replace(folder / file.name)
    if weights:
        _remove_older_shards(folder, weights, keywords.get("variant"))


def _values_of(tensor: Any) -> Any:
    """As state_dict() has them."""
    if isinstance(tensor, RemoteParameter):
        return Mirror.of(Download.for_state_dict(tensor._contents))
    return tensor.detach() if isinstance(tensor, torch.Tensor) else tensor


def _stand_in(weight: RemoteParameter, mark: bytes) -> torch.Tensor:
    """Pages of zeros take no memory until they are written to."""
    zeros = np.zeros(weight.nbytes, np.uint8)
    zeros[:_MARK_BYTES] = np.frombuffer(mark, np.uint8)
    return torch.from_numpy(zeros).view(weight.dtype).view(weight.shape)


def _fill(path: Path, weights: dict[bytes, RemoteParameter]) -> list[bytes]:
    """Returns the marks that it found in a safetensors file."""
    found = []
    with path.open("r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        data = file.tell()
        for entry in header.values():
            start, end = entry["data_offsets"]
            file.seek(data + start)
            mark = file.read(_MARK_BYTES)
            weight = weights.get(mark)
            if weight is None or (end - start, entry["shape"]) != (weight.nbytes, [*weight.shape]):
                continue
            file.seek(data + start)
            rows = max(1, _PIECE_BYTES * len(weight) // weight.nbytes)
            for first in range(0, len(weight), rows):
                file.write(weight.resident.numpy(slice(first, first + rows)).view(np.uint8).data)
            found.append(mark)
    return found


def _remove_older_shards(folder: Path, written: list[Path], variant: str | None) -> None:
    stem, names = f"model.{variant}" if variant else "model", {file.name for file in written}
    for file in folder.glob("*-?????-of-?????.safetensors"):
        if file.name.rsplit("-", 3)[0] == stem and file.name not in names:
            file.unlink()
