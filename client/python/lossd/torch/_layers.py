"""PyTorch's tables and linear layer, with their weights on the server.

`device` is one of the server's. With a `name`, the weights are the residents NAME.weight and
NAME.bias, which outlive the client and go into checkpoints; `if_exists` says what to do if the
server has them. `seed` fixes their start, and is by default drawn from PyTorch's generator. If they
are `sharded`, or name no device and fit on none, their rows are cut over the devices of `pool`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from lossd._calls import Call, OnMismatch
from lossd.torch import functional
from lossd.torch._autograd import Argument, call_all
from lossd.torch._maker import IfExists, Maker, Start, Weights, sizes_of
from lossd.torch._parameter import RemoteParameter
from lossd.torch._resident_module import Pretrained, ResidentModule
from lossd.torch._tensors import eagerly


class _Table(ResidentModule):
    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None

    @classmethod
    def from_pretrained(
        cls, embeddings: Weights, freeze: bool = True, *args: Any, **keywords: Any
    ) -> Any:
        """From a tensor (uploaded), a resident (used as it is) or a module's weight.

        That is tied with freeze=False. Frozen, this table follows it and adds no gradient.
        """
        # PyTorch's two classes list the rest as their constructors do, but for these last two.
        last = zip(("include_last_offset", "padding_idx"), args[5:], strict=False)
        sizes = sizes_of("embeddings", embeddings)
        table: Any = cls
        return table(
            *sizes, *args[:5], **dict(last), _weight=embeddings, _freeze=freeze, **keywords
        )

    def _make(self, weight: Weights | None, freeze: bool, std: float) -> None:
        shape = (self.num_embeddings, self.embedding_dim)
        if weight is None:
            start = Start("normal", {"std": std, "padding_idx": self.padding_idx})
            self._seed("weight", shape, start, freeze=freeze)
        elif sizes_of("_weight", weight) == shape:
            self._give("weight", weight, bool(freeze))
        else:
            raise ValueError(f"'_weight' has shape {tuple(weight.shape)}, but must have {shape}.")

    def _lookup_options(self) -> dict[str, Any]:
        names = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")
        return {name: getattr(self, name) for name in names}


class Embedding(_Table, torch.nn.Embedding):
    """torch.nn.Embedding. Its rows start normal, with deviation `std`."""

    weight: RemoteParameter

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Weights | None = None,
        _freeze: bool = False,
        device: object = None,
        dtype: torch.dtype | None = None,
        *,
        name: str | None = None,
        if_exists: IfExists = None,
        seed: int | None = None,
        std: float = 1.0,
        pool: str | None = None,
        sharded: bool = False,
        on_mismatch: OnMismatch = "error",
    ) -> None:
        options = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        super().__init__(num_embeddings, embedding_dim, *options, device="meta")
        self._begin(Maker(name, if_exists, device, pool, sharded, dtype, seed), on_mismatch)
        self._make(_weight, _freeze, std)

    @eagerly
    def forward(self, input: Argument) -> torch.Tensor:
        return functional.embedding(
            input, self.weight, **self._lookup_options(), on_mismatch=self.on_mismatch
        )


class EmbeddingBag(_Table, torch.nn.EmbeddingBag):
    """torch.nn.EmbeddingBag. `lengths` may stand in for `offsets`."""

    weight: RemoteParameter

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Weights | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: object = None,
        dtype: torch.dtype | None = None,
        *,
        name: str | None = None,
        if_exists: IfExists = None,
        seed: int | None = None,
        std: float = 1.0,
        pool: str | None = None,
        sharded: bool = False,
        on_mismatch: OnMismatch = "error",
        _freeze: bool = False,
    ) -> None:
        options = (max_norm, norm_type, scale_grad_by_freq, mode, sparse, None, include_last_offset)
        super().__init__(num_embeddings, embedding_dim, *options, padding_idx, device="meta")
        self._begin(Maker(name, if_exists, device, pool, sharded, dtype, seed), on_mismatch)
        self._make(_weight, _freeze, std)

    @eagerly
    def forward(
        self,
        input: Argument,
        offsets: Argument | None = None,
        per_sample_weights: Argument | None = None,
        *,
        lengths: Argument | None = None,
    ) -> torch.Tensor:
        bounds = {"offsets": offsets, "lengths": lengths}
        arguments = {"input": input, **bounds, "per_sample_weights": per_sample_weights}
        return call_all([self._call(arguments)])[0]

    def _call(self, given: Mapping[str, object]) -> Call:
        arguments = {"input": given["input"], "weight": self.weight, **given}
        options = {"mode": self.mode, "include_last_offset": self.include_last_offset}
        options |= self._lookup_options()
        return Call("embedding_bag", arguments, options, on_mismatch=self.on_mismatch)


class Linear(ResidentModule, torch.nn.Linear):
    """torch.nn.Linear."""

    weight: RemoteParameter

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: object = None,
        dtype: torch.dtype | None = None,
        *,
        precision: str = "highest",
        name: str | None = None,
        if_exists: IfExists = None,
        seed: int | None = None,
        pool: str | None = None,
        sharded: bool = False,
        on_mismatch: OnMismatch = "error",
        _given: Pretrained | None = None,
        _origin: str = "",
    ) -> None:
        super().__init__(in_features, out_features, bias=False, device="meta")
        self.precision = precision
        maker = Maker(name, if_exists, device, pool, sharded, dtype, seed, origin=_origin)
        self._begin(maker, on_mismatch)
        self._make_layer(in_features, out_features, bias, _given)

    @classmethod
    def from_pretrained(
        cls,
        weight: Weights,
        bias: Weights | None = None,
        freeze: bool | None = None,
        **keywords: Any,
    ) -> Linear:
        """As Embedding's, from a weight of [out_features, in_features].

        With `freeze` left out, another module's weight is tied, and any other is frozen.
        """
        outputs, inputs = sizes_of("weight", weight)
        return cls(inputs, outputs, _given=Pretrained(weight, bias, freeze), **keywords)

    @eagerly
    def forward(self, input: Argument) -> torch.Tensor:
        return functional.linear(
            input, self.weight, self.bias, precision=self.precision, on_mismatch=self.on_mismatch
        )
