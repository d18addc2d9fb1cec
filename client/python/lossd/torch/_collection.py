"""Many tables, looked up in one round trip."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

from lossd._errors import Error, local_error
from lossd.torch._autograd import Argument, call_all
from lossd.torch._layers import EmbeddingBag
from lossd.torch._maker import Weights, sizes_of
from lossd.torch._private import own_modules
from lossd.torch._tensors import eagerly

_Features = Mapping[str, Argument]


class EmbeddingBagCollection(torch.nn.Module):
    """An EmbeddingBag for each of `tables`, which maps a name to (rows, width).

    Each table is placed as any module is, the largest first: so without a device or a default one,
    they spread over the pool. A feature uses the table of its own name, or the one that `features`
    gives. The other keywords are EmbeddingBag's, and `collection[table]` is that module.
    """

    def __init__(
        self,
        tables: Mapping[str, tuple[int, int]],
        mode: str = "sum",
        *,
        features: Mapping[str, str] | None = None,
        name: str | None = None,
        seed: int | None = None,
        pool: str | None = None,
        _weights: Mapping[str, Weights] | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__()
        self.pool = pool
        self.features = {table: table for table in tables} | dict(features or {})
        _check_known("features", self.features.values(), tables)
        numbers = {table: number for number, table in enumerate(tables)}
        made = {
            table: EmbeddingBag(
                *tables[table],
                mode=mode,
                name=None if name is None else f"{name}.{table}",
                seed=None if seed is None else seed + numbers[table],
                pool=pool,
                _weight=None if _weights is None else _weights[table],
                **keywords,
            )
            for table in sorted(tables, key=lambda table: -tables[table][0] * tables[table][1])
        }
        # Not a ModuleDict, which would refuse a table called "items" or "type".
        self.tables = torch.nn.Module()
        own_modules(self.tables).update({table: made[table] for table in tables})

    @classmethod
    def from_pretrained(
        cls, embeddings: Mapping[str, Weights], freeze: bool = True, **keywords: Any
    ) -> EmbeddingBagCollection:
        """As EmbeddingBag's, with a weight for each table."""
        tables = {table: sizes_of(table, weight) for table, weight in embeddings.items()}
        return cls(tables, _weights=embeddings, _freeze=freeze, **keywords)

    def __getitem__(self, table: str) -> EmbeddingBag:
        module = own_modules(self.tables)[table]
        assert isinstance(module, EmbeddingBag)
        return module

    def place(self, device: object) -> EmbeddingBagCollection:
        """Moves every table to `device`."""
        for table in own_modules(self.tables):
            self[table].place(device)
        return self

    def shard(self, pool: str | None = None) -> EmbeddingBagCollection:
        """Cuts every table's rows over the devices of `pool`, by default the collection's."""
        for table in own_modules(self.tables):
            self[table].shard(pool or self.pool)
        return self

    @eagerly
    def forward(
        self,
        values: _Features,
        *,
        lengths: _Features | None = None,
        offsets: _Features | None = None,
        per_sample_weights: _Features | None = None,
    ) -> dict[str, torch.Tensor]:
        """The bags of each feature in `values`, which has lengths, has offsets, or is 2-D."""
        _check_known("values", values, self.features)
        others = {"offsets": offsets, "per_sample_weights": per_sample_weights, "lengths": lengths}
        for argument, given in others.items():
            _check_known(argument, given or {}, values)
        calls = [
            self[self.features[feature]]._call(
                indices, *((given or {}).get(feature) for given in others.values())
            )
            for feature, indices in values.items()
        ]
        try:
            return dict(zip(values, call_all(calls, self.pool), strict=True))
        except Error as error:
            if (index := error.violations[0].call_index) is not None:
                error.args = (f"feature {list(values)[index]!r}: {error}",)
            raise


def _check_known(argument: str, names: Collection[str], known: Collection[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        message = f"'{argument}' has {unknown[0]!r}, which is not known here."
        fix = f"use one of {', '.join(map(repr, known))}."
        raise local_error("UNKNOWN_ARGUMENT", [argument], message, fix)
