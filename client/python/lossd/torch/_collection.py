"""Many tables, looked up in one round trip."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch

from lossd._calls import Call
from lossd._errors import Error, local_error
from lossd.torch import _features, _joint
from lossd.torch._anchored import Anchored
from lossd.torch._autograd import Argument, call_all
from lossd.torch._features import Batch, Lookup
from lossd.torch._layers import EmbeddingBag
from lossd.torch._maker import Weights, sizes_of
from lossd.torch._private import own_modules
from lossd.torch._state import get_client
from lossd.torch._tensors import eagerly

_Ids = Mapping[str, Argument] | torch.Tensor

_MOST_FEATURES = 512  # Of one call.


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
        values: _Ids | Batch,
        *,
        lengths: _Ids | None = None,
        offsets: Mapping[str, Argument] | None = None,
        per_sample_weights: _Ids | None = None,
        keys: Sequence[str] | None = None,
        joined: bool = False,
    ) -> Any:
        """Each feature's bags, in a dict; or if `joined`, side by side in one tensor.

        `values` is a dict by feature, as the rest then are: each has lengths or offsets, or is 2-D.
        Or it is one tensor with the ids of the features in `keys`, end to end, and `lengths` has
        the sizes of their bags. Or it is what `prefetch` returned.
        """
        batch = self._batch(values, lengths, offsets, per_sample_weights, keys)
        if not batch.keys:
            return torch.empty(0, 0) if joined else {}
        uploaded = batch.uploads.get(self)
        is_uploaded = uploaded is not None and uploaded.exception() is None
        lookups = uploaded.result() if uploaded and is_uploaded else self._plan(batch)
        try:
            bags = self._look_up(batch, lookups, joined)
        except Error as error:
            is_alone = not is_uploaded and not any(each.is_jagged for each in lookups)
            if is_alone or error.violations[0].call_index is None:
                raise
        else:
            return bags
        # Alone, a feature's error gives a position among its own ids.
        return self._look_up(batch, [Lookup([key], batch.apart[key]) for key in batch.keys], joined)

    @eagerly
    def prefetch(
        self,
        values: _Ids,
        *,
        lengths: _Ids | None = None,
        offsets: Mapping[str, Argument] | None = None,
        per_sample_weights: _Ids | None = None,
        keys: Sequence[str] | None = None,
    ) -> Batch:
        """Starts to send a batch's ids, and returns at once. Call the module with the result.

        The rows are read only then. Leave the tensors unchanged until that call's backward pass.
        """
        batch = self._batch(values, lengths, offsets, per_sample_weights, keys)
        client, lookups = get_client(), self._plan(batch)
        homes = [self._table(each.keys[0]).weight.resident.device for each in lookups]

        def sent(name: str, value: object, device: str) -> object:
            if name == "per_sample_weights" or not isinstance(value, torch.Tensor) or value.is_cuda:
                return value
            return client.put(None, value, device=device, pool=self.pool)._deleted_with_handle()

        batch.uploads[self] = client._workers.submit(
            lambda: [
                each._replace(arguments={n: sent(n, v, home) for n, v in each.arguments.items()})
                for each, home in zip(lookups, homes, strict=True)
            ]
        )
        return batch

    def _table(self, key: str) -> EmbeddingBag:
        return self[self.features[key]]

    def _batch(
        self, values: Any, lengths: Any, offsets: Any, weights: Any, keys: Sequence[str] | None
    ) -> Batch:
        others = {"offsets": offsets, "per_sample_weights": weights, "lengths": lengths}
        if isinstance(values, Batch):
            _refuse_any(
                others | {"keys": keys}, "a batch from prefetch()", "pass it to prefetch()."
            )
            _check_known("values", values.keys, self.features)
            return values
        if isinstance(values, Mapping):
            _refuse_any({"keys": keys}, "a dict of 'values'", "leave it out.")
            _check_known("values", values, self.features)
            given = {name: each for name, each in others.items() if each is not None}
            for name, each in given.items():
                if not isinstance(each, Mapping):
                    _refuse_any(
                        {name: each}, "a dict of 'values'", "make it a dict by feature too."
                    )
                _check_known(name, each, values)
            by_key = {
                key: {"input": ids} | {name: each.get(key) for name, each in given.items()}
                for key, ids in values.items()
            }
            return Batch(list(values), by_key=by_key)
        dicts = {name: each for name, each in others.items() if isinstance(each, Mapping)}
        _refuse_any(dicts, "one tensor of 'values'", "make it one tensor too.")
        _refuse_any({"offsets": offsets}, "one tensor of 'values'", "pass lengths=offsets.diff().")
        keys = [] if keys is None or isinstance(keys, set | frozenset | str) else list(keys)
        if not keys or len(set(keys)) < len(keys):
            message = "'keys' must list the features that 'values' has, in order and each once."
            raise local_error("INVALID_VALUE", ["keys"], message, "pass a list of their names.")
        _check_known("keys", keys, self.features)
        return Batch.of_jagged(keys, values, lengths, weights)

    def _plan(self, batch: Batch) -> list[Lookup]:
        """As few calls as can be."""
        tables = [self._table(key) for key in batch.keys]
        kinds = [_kind_of_table(table) for table in tables]
        are_alike = len(set(kinds)) == 1 and kinds[0] is not None
        if batch.jagged is not None and are_alike and len(kinds) <= _MOST_FEATURES:
            return [Lookup(batch.keys, batch.jagged, is_jagged=True)]
        groups: list[dict[str, Any]] = []  # Each has its features' lengths.
        newest: dict[Hashable, int] = {}  # The last group of each kind, and of each weight.
        for key, table, kind in zip(batch.keys, tables, kinds, strict=True):
            arguments, place = batch.apart[key], len(groups)
            lengths = kind and _features.lengths_of(arguments, table.include_last_offset)
            if isinstance(lengths, torch.Tensor) and not _has_own_gradient(batch, arguments):
                both = kind, _features.kind_of_bags(arguments, lengths)
                found = newest.get(both, -1)
                # Features that share a weight must add to its gradient in their own order.
                if found >= newest.get(id(table.weight), 0) and len(groups[found]) < _MOST_FEATURES:
                    place = found
                newest[both] = place
            if place == len(groups):
                groups.append({})
            groups[place][key], newest[id(table.weight)] = lengths, place
        return [lookup for group in groups for lookup in _lookups_of(group, batch)]

    def _look_up(self, batch: Batch, lookups: Sequence[Lookup], joined: bool) -> Any:
        is_whole = joined and len(lookups) == 1 and lookups[0].is_jagged
        try:
            outputs = call_all([self._call(each, is_whole) for each in lookups], self.pool)
        except Error as error:
            index = error.violations[0].call_index
            if index is not None and not lookups[index].is_jagged:
                error.args = (f"feature {lookups[index].keys[0]!r}: {error}",)
            raise
        if is_whole:
            return outputs[0].flatten(1)
        found = dict(zip((key for each in lookups for key in each.keys), outputs, strict=True))
        bags = {key: found[key] for key in batch.keys}
        if joined and len(sizes := {len(each) for each in bags.values()}) > 1:
            message = f"'joined' needs as many bags of each feature, but they have {sorted(sizes)}."
            raise local_error("SHAPE_MISMATCH", ["joined"], message, "leave it out, to get a dict.")
        return torch.cat(list(bags.values()), 1) if joined else bags

    def _call(self, lookup: Lookup, batch_first: bool) -> Call:
        first = self._table(lookup.keys[0])
        if not lookup.is_jagged:
            return first._call(lookup.arguments)
        weights = {f"weight.{i}": self._table(key).weight for i, key in enumerate(lookup.keys)}
        options = first._lookup_options() | {"mode": first.mode, "batch_first": batch_first}
        options["padding_idx"] = _padding_of(first)
        arguments = {**lookup.arguments, **weights}
        return Call(_joint.OP, arguments, options, on_mismatch=first.on_mismatch)


def _padding_of(table: EmbeddingBag) -> int | None:
    """Equal for tables of any sizes whose last rows are padding."""
    return -1 if table.padding_idx == table.num_embeddings - 1 else table.padding_idx


def _kind_of_table(table: EmbeddingBag) -> Hashable:
    """Equal for tables that one call can take. None for one that must have its own."""
    weight: object = table.weight
    if (
        not isinstance(weight, Anchored)
        or (resident := weight.resident).shards
        or table.mode == "max"
    ):
        return None
    options = table.mode, table.sparse, table.scale_grad_by_freq, table.max_norm, table.on_mismatch
    return *resident.devices, resident.dtype, resident.shape[1], _padding_of(table), *options


def _has_own_gradient(batch: Batch, arguments: _features.Arguments) -> bool:
    """Such weights of an unused feature must get none, where a joint call would give zeros."""
    return batch.jagged is None and getattr(
        arguments.get("per_sample_weights"), "requires_grad", False
    )


def _lookups_of(group: Mapping[str, Any], batch: Batch) -> list[Lookup]:
    features = [batch.apart[key] for key in group]
    jagged = _features.join(features, list(group.values())) if len(group) > 1 else None
    if jagged is not None:
        return [Lookup(list(group), jagged, is_jagged=True)]
    return [Lookup([key], batch.apart[key]) for key in group]


def _refuse_any(arguments: Mapping[str, object], beside: str, fix: str) -> None:
    for name, value in arguments.items():
        if value is not None:
            message = f"'{name}' is a {type(value).__name__}, which does not go with {beside}."
            raise local_error("UNKNOWN_ARGUMENT", [name], message, fix)


def _check_known(argument: str, names: Collection[str], known: Collection[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        message = f"'{argument}' has {unknown[0]!r}, which is not known here."
        fix = f"use one of {', '.join(map(repr, known))}."
        raise local_error("UNKNOWN_ARGUMENT", [argument], message, fix)
