"""Modules. Those that torch.nn has are subclasses of its own, with the same signatures."""

from lossd.torch._collection import EmbeddingBagCollection
from lossd.torch._heads import LinearCrossEntropyLoss, LinearKLDivLoss
from lossd.torch._layers import Embedding, EmbeddingBag, Linear
from lossd.torch._losses import (
    BatchHardTripletLoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HuberLoss,
    KLDivLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    TripletMarginLoss,
)
from lossd.torch._parameter import RemoteParameter

__all__ = [
    "BCEWithLogitsLoss",
    "BatchHardTripletLoss",
    "CrossEntropyLoss",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "HuberLoss",
    "KLDivLoss",
    "L1Loss",
    "Linear",
    "LinearCrossEntropyLoss",
    "LinearKLDivLoss",
    "MSELoss",
    "NLLLoss",
    "RemoteParameter",
    "TripletMarginLoss",
]
