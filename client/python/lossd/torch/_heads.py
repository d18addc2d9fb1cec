"""A linear layer and its loss in one module, whose logits never exist whole.

The layer's weights are made as those of lossd.torch.nn.Linear are.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from lossd._calls import OnMismatch
from lossd._placed import on
from lossd._resident import Resident
from lossd.torch import functional
from lossd.torch._autograd import Argument
from lossd.torch._head_functions import Formula, TopK, flat_cross_entropy
from lossd.torch._layers import Linear
from lossd.torch._maker import IfExists, Maker, Weights, sizes_of
from lossd.torch._module import built_at
from lossd.torch._parameter import RemoteParameter
from lossd.torch._references import is_reference
from lossd.torch._resident_module import Pretrained, ResidentModule
from lossd.torch._tensors import eagerly

_Stock: Any = getattr(torch.nn, "LinearCrossEntropyLoss", torch.nn.Module)  # Older ones lack it.


class LinearCrossEntropyLoss(_Stock):  # type: ignore[misc]
    """torch.nn.LinearCrossEntropyLoss: `linear` is the layer, and `weight` is the classes'.

    The server chooses its own chunks, so `options` has no effect. Further keywords are Linear's.
    """

    linear: Linear
    weight: torch.Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: object = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: torch.Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: object = None,
        normalize: bool = False,
        arc_margin: float = 0.0,
        cos_margin: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        precision: str = "highest",
        max_workspace_bytes: int | None = None,
        on_mismatch: OnMismatch = "error",
        **keywords: Any,
    ) -> None:
        torch.nn.Module.__init__(self)
        if "class_weight" in keywords:
            raise TypeError("The classes' weights are the argument 'weight', not 'class_weight'.")
        self.num_classes = num_classes
        self.out_features = out_features
        self.reduction = reduction
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.options = options
        self.normalize = normalize
        self.arc_margin = arc_margin
        self.cos_margin = cos_margin
        self.logit_scale = logit_scale
        self.softcap = softcap
        self.z_loss = z_loss
        self.precision = precision
        self.max_workspace_bytes = max_workspace_bytes
        self.on_mismatch = on_mismatch
        self._origin = f"{type(self).__name__}, created at {built_at(self)}"
        self.register_buffer("weight", None)
        self.weight = None if weight is None else torch.as_tensor(weight)
        outputs = math.prod(out_features, start=num_classes)
        keywords |= {"precision": precision, "on_mismatch": on_mismatch, "_origin": self._origin}
        self.linear = Linear(in_features, outputs, bias, device, dtype, **keywords)
        self.register_load_state_dict_pre_hook(_migrate_keys)

    @classmethod
    def from_pretrained(
        cls,
        weight: Weights,
        /,
        bias: Weights | None = None,
        freeze: bool | None = None,
        **keywords: Any,
    ) -> LinearCrossEntropyLoss:
        """As Linear's, from the layer's weight. The keyword `weight` is the classes'."""
        outputs, inputs = sizes_of("weight", weight)
        classes = outputs // math.prod(keywords.get("out_features", ()))
        return cls(inputs, classes, _given=Pretrained(weight, bias, freeze), **keywords)

    @property
    def device(self) -> str:
        """The layer's."""
        return self.linear.device

    @property
    def resumed(self) -> bool:
        """The layer's."""
        return self.linear.resumed

    @resumed.setter
    def resumed(self, is_resumed: bool) -> None:
        self.linear.resumed = is_resumed

    def place(self, device: object) -> LinearCrossEntropyLoss:
        """Moves the layer."""
        self.linear.place(device)
        return self

    def shard(self, pool: str | None = None) -> LinearCrossEntropyLoss:
        """Shards the layer."""
        self.linear.shard(pool)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        # Else a weight that is meant to be tied would be taken for something else.
        if isinstance(value, torch.Tensor) and (
            name == "bias" or (name == "weight" and value.dim() > 1)
        ):
            raise AttributeError(f"The layer's {name} is .linear.{name}. Assign to that.")
        super().__setattr__(name, value)

    @eagerly
    def forward(self, input: Argument, target: Argument) -> torch.Tensor:
        weight = self.weight
        return flat_cross_entropy(
            input,
            self.linear.weight,
            target,
            self.linear.bias,
            None if weight is None else on(None, weight, origin=f"weight of {self._origin}"),
            out_features=self.out_features,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            formula=Formula(
                self.normalize,
                self.arc_margin,
                self.cos_margin,
                self.logit_scale,
                self.softcap,
                self.z_loss,
            ),
            precision=self.precision,
            max_workspace_bytes=self.max_workspace_bytes,
            device=None,
            on_mismatch=self.on_mismatch,
        )

    @eagerly
    def predict(self, input: torch.Tensor) -> torch.Tensor:
        """The class of each row's first largest logit."""
        if self.out_features:
            logits = self.linear(input).detach().unflatten(-1, (-1, *self.out_features))
            return logits.argmax(input.dim() - 1)  # type: ignore[no-any-return]
        return self.topk(input, 1).indices.squeeze(-1)

    @eagerly
    def topk(self, input: Argument, k: int) -> TopK:
        """Each row's k largest logits, without any margin, and their classes."""
        if self.out_features:
            raise ValueError("topk() needs a head without out_features. Rank what .linear gives.")
        return functional.linear_topk(
            input,
            self.linear.weight,
            self.linear.bias,
            k=k,
            normalize=self.normalize,
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            precision=self.precision,
            max_workspace_bytes=self.max_workspace_bytes,
            on_mismatch=self.on_mismatch,
        )


def _migrate_keys(
    head: LinearCrossEntropyLoss, saved: dict[str, Any], prefix: str, *rest: Any
) -> None:
    """Release 0.1 saved the layer as `weight` and `bias`, and the classes' as `class_weight`."""
    first = saved.get(f"{prefix}weight")
    if not (is_reference(first) or getattr(first, "ndim", 0) == 2):
        return
    for old, new in [
        ("weight", "linear.weight"),
        ("bias", "linear.bias"),
        ("class_weight", "weight"),
    ]:
        if prefix + old in saved:
            saved[prefix + new] = saved.pop(prefix + old)
    if f"{prefix}linear.bias" in saved and head.linear.bias is None:
        errors = rest[-1]
        errors.append(f"{prefix}bias was saved, but the head has none. Build it with bias=True.")


class LinearKLDivLoss(ResidentModule):
    """`functional.linear_kl_div`. The teacher's weights are frozen, and uploaded if local."""

    bias: RemoteParameter | None
    teacher_weight: RemoteParameter
    teacher_bias: RemoteParameter | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        teacher_weight: Weights,
        device: object = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = False,
        teacher_bias: Weights | None = None,
        temperature: float = 1.0,
        beta: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        teacher_logit_scale: float = 1.0,
        teacher_softcap: float | None = None,
        reduction: str = "mean",
        precision: str = "highest",
        max_workspace_bytes: int | None = None,
        name: str | None = None,
        if_exists: IfExists = None,
        seed: int | None = None,
        pool: str | None = None,
        sharded: bool = False,
        on_mismatch: OnMismatch = "error",
        _given: Pretrained | None = None,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.num_classes = num_classes
        self.temperature = temperature
        self.beta = beta
        self.logit_scale = logit_scale
        self.softcap = softcap
        self.teacher_logit_scale = teacher_logit_scale
        self.teacher_softcap = teacher_softcap
        self.reduction = reduction
        self.precision = precision
        self.max_workspace_bytes = max_workspace_bytes
        sizes_of("teacher_weight", teacher_weight)
        teacher = getattr(teacher_weight, "resident", teacher_weight)
        beside = teacher if isinstance(teacher, Resident) else None
        self._begin(Maker(name, if_exists, device, pool, sharded, dtype, seed, beside), on_mismatch)
        for attribute in ("weight", "bias", "teacher_weight", "teacher_bias"):
            self.register_parameter(attribute, None)
        self._make_layer(in_features, num_classes, bias, _given)
        self._give("teacher_weight", teacher_weight, None)
        if teacher_bias is not None:
            self._give("teacher_bias", teacher_bias, None)

    @classmethod
    def from_pretrained(
        cls,
        weight: Weights,
        teacher_weight: Weights,
        freeze: bool | None = None,
        *,
        bias: Weights | None = None,
        **keywords: Any,
    ) -> LinearKLDivLoss:
        """As Linear's, from a weight of [num_classes, in_features]."""
        classes, inputs = sizes_of("weight", weight)
        given = Pretrained(weight, bias, freeze)
        return cls(inputs, classes, teacher_weight, _given=given, **keywords)

    @eagerly
    def forward(
        self, input: Argument, teacher_input: Argument, mask: Argument | None = None
    ) -> torch.Tensor:
        return functional.linear_kl_div(
            input,
            self.weight,
            teacher_input,
            self.teacher_weight.detach(),
            mask,
            linear_bias=self.bias,
            teacher_bias=None if self.teacher_bias is None else self.teacher_bias.detach(),
            temperature=self.temperature,
            beta=self.beta,
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            teacher_logit_scale=self.teacher_logit_scale,
            teacher_softcap=self.teacher_softcap,
            reduction=self.reduction,
            precision=self.precision,
            max_workspace_bytes=self.max_workspace_bytes,
            on_mismatch=self.on_mismatch,
        )
