"""PyTorch's functions and loss modules, computed by a lossd server, with autograd."""

from lossd.torch import functional, nn
from lossd.torch._state import get_client, set_client, set_default_device

__all__ = ["functional", "get_client", "nn", "set_client", "set_default_device"]
