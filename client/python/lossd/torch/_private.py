"""Every use of what PyTorch keeps private. A new release of it can break only this file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.nn import _reduction
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T", bound=torch.Tensor)


def make_subclass(kind: type[T], tensor: torch.Tensor) -> T:
    return torch.Tensor._make_subclass(kind, tensor)


def make_hollow(kind: type[T], like: torch.Tensor, device: torch.device) -> T:
    """It has the layout of `like`, and no storage. Every operation reaches __torch_dispatch__."""
    make: Any = torch.Tensor._make_wrapper_subclass
    return cast(T, make(kind, like.shape, like.stride(), dtype=like.dtype, device=device))


def is_from_ddp(tensor: torch.Tensor) -> bool:
    """Whether it is the copy that DDP makes of each output when it looks for unused parameters."""
    return type(tensor.grad_fn).__name__ == "_DDPSinkBackward"


def unguarded() -> AbstractContextManager[None]:
    """Inside, a subclass of Tensor acts as the plain tensor that it is made of."""
    return torch._C.DisableTorchFunctionSubclass()


def writes_to(tensor: torch.Tensor) -> int:
    """Grows with each operation in place."""
    return tensor._version


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def keep_from_compiler(*kinds: type[torch.Tensor]) -> None:
    """torch.compile then breaks its graph at one, and does not ask it for its values."""
    torch._dynamo.config.nontraceable_tensor_subclasses |= set(kinds)


def legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    return _reduction.legacy_get_string(size_average, reduce)


def will_accumulate(node: object) -> bool:
    """Whether this backward() adds to that leaf. It raises RuntimeError under autograd.grad()."""
    return bool(torch._C._will_engine_execute_node(node))  # type: ignore[arg-type]


def backward_id() -> int:
    """Of the backward() that is running."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Runs it when this backward() ends, after the callbacks that came before."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    """Unlike add_module, it takes any name."""
    return module._modules


@contextmanager
def hiding(module: torch.nn.Module, names: object) -> Iterator[None]:
    """Inside, PyTorch's own code does not see those parameters."""
    everything = module._parameters
    shown = {name: p for name, p in everything.items() if name not in cast(Any, names)}
    module._parameters = shown
    try:
        yield
    finally:
        module._parameters = everything | shown


class ExtensibleModule(torch.nn.Module):
    """Gives names of ours to the methods by which a module converts, saves and loads itself."""

    def _convert_own(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> set[str]:
        """Returns the parameters that it has dealt with."""
        return set()

    def _save_own(self, saved: dict[str, Any], prefix: str) -> None:
        """Runs after PyTorch has filled `saved`."""

    def _load_own(
        self, saved: dict[str, Any], prefix: str, *, assign: bool, errors: list[str]
    ) -> set[str]:
        """Returns the parameters that it has dealt with, or would have if they had been saved."""
        return set()

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        with hiding(self, self._convert_own(fn)):
            return cast(Any, super())._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            self._save_own(destination, prefix)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        metadata, _, missing, _, errors = rest
        hooks = self._load_state_dict_pre_hooks
        for hook in hooks.values():
            hook(state_dict, prefix, *rest)
        assign = metadata.get("assign_to_params_buffers", False)
        own = self._load_own(state_dict, prefix, assign=assign, errors=errors)
        missing += sorted(prefix + name for name in own if prefix + name not in state_dict)
        others = {key: v for key, v in state_dict.items() if key.removeprefix(prefix) not in own}
        self._load_state_dict_pre_hooks = {}
        try:
            with hiding(self, own):
                super()._load_from_state_dict(others, prefix, *rest)
        finally:
            self._load_state_dict_pre_hooks = hooks


def without_step_hooks(step: Any) -> Any:
    """An optimizer's step, as it was before PyTorch wrapped it in its hooks."""
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def leave_unscaling_to_grad_scaler(optimizer: Any) -> None:
    """With fused=True, GradScaler would leave it to PyTorch's kernel."""
    optimizer._step_supports_amp_scaling = False


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def ignored_by_ddp(module: torch.nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def expect_dense_gradients(
    wrapper: DistributedDataParallel, of: Callable[[torch.Tensor], bool]
) -> None:
    """DDP would wait for a sparse gradient of any table that has sparse=True."""
    stock: Any = type(wrapper)._build_params_for_reducer

    def build() -> tuple[list[torch.Tensor], list[bool]]:
        del vars(wrapper)["_build_params_for_reducer"]
        parameters, are_sparse = stock(wrapper)
        return parameters, [s and not of(p) for p, s in zip(parameters, are_sparse, strict=True)]

    vars(wrapper)["_build_params_for_reducer"] = build
