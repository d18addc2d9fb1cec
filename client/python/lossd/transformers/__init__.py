"""Moves a language model's embedding and head to a lossd server, and fuses its loss."""

from lossd.transformers._offload import offload, to_local
from lossd.transformers._trainer import Trainer

__all__ = ["Trainer", "offload", "to_local"]
