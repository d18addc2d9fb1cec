"""PyTorch's functions, modules and optimizers, computed by a lossd server, with autograd."""

from lossd.torch import functional, nn, optim
from lossd.torch._references import state_by_reference
from lossd.torch._state import get_client, set_client, set_default_device, set_pull_limit

__all__ = [
    "functional",
    "get_client",
    "nn",
    "optim",
    "set_client",
    "set_default_device",
    "set_pull_limit",
    "state_by_reference",
]
