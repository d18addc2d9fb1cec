"""Swaps a model's embedding and head for remote ones, and back."""

from __future__ import annotations

import contextlib
import logging
import types
import warnings
from collections.abc import Callable, MutableMapping
from typing import Any, TypeVar

import torch

from lossd._client import Client
from lossd._errors import Error, local_error
from lossd.torch._holder import HoldsRemoteParameters
from lossd.torch._maker import IfExists, Maker
from lossd.torch._parameter import RemoteParameter
from lossd.torch._private import has_gradient_hooks, own_parameters
from lossd.torch._state import get_client, set_client
from lossd.torch._tensors import map_tensors
from lossd.transformers._form import FLOATS
from lossd.transformers._logits import made
from lossd.transformers._mixins import Head, holders, mix_in, stock_class
from lossd.transformers._probe import compare, probe
from lossd.transformers._replaced import note_replaced
from lossd.transformers._saving import save_pretrained

M = TypeVar("M", bound=torch.nn.Module)

_log = logging.getLogger("lossd")


def offload(
    model: M,
    client: Client | None = None,
    *,
    precision: str | None = None,
    name: str | None = None,
    if_exists: IfExists = None,
    device: object = None,
    pool: str | None = None,
    sharded: bool = False,
) -> M:
    """Moves a causal language model's embedding and head to the server, and returns the model.

    Call it before making the optimizer. `client` becomes that of lossd.torch. `precision` is by
    default "medium" for a 16-bit head, and else "highest". The other keywords are those of
    lossd.torch's modules. If the model would compute something else, it raises ValueError and
    leaves the model as it was.
    """
    if precision not in (None, "highest", "high", "medium"):
        message = f"'precision' is {precision!r}, but must be 'highest', 'high' or 'medium'."
        raise local_error("INVALID_OPTION", ["precision"], message, "pass one, or leave it out.")
    if client is not None:
        set_client(client)
    get_client()
    own = _unwrapped(model)
    table, head = _layers_of(own)
    before = {p for p in (table.weight, head.weight, head.bias) if p is not None}
    remote = {p for p in before if isinstance(p, RemoteParameter)}
    if name and any(p.resident.leased for p in remote):
        raise _refusal(own, "it is offloaded already, without a name. Call to_local() first")

    def maker(path: str) -> Maker:
        origin = f"{path} of {type(own).__name__}"
        named = name and f"{name}.{path}"
        return Maker(named, if_exists, device, pool, sharded, None, None, origin=origin)

    with contextlib.ExitStack() as undo:
        expected = _probed(own, "its own forward pass fails on input_ids and labels alone")
        paths = {module: path for path, module in own.named_modules()}
        for layer, attribute in [(table, "weight"), (head, "weight"), (head, "bias")]:
            _upload(own, layer, attribute, maker(paths[layer]), undo)
        undo.callback(setattr, head, "__class__", type(head))
        mix_in(head, Head)
        undo.callback(vars(head).pop, "precision")
        head.precision = "highest"
        found = _probed(own, "its forward pass needs more of those weights than their layers give")
        try:
            if if_exists != "resume":  # Else the server's weights are others.
                compare(found, expected, head.weight.dtype)
        except ValueError as error:
            raise _refusal(own, str(error)) from None
        undo.pop_all()
    head.precision = precision
    note_replaced(before - remote)
    for parameter in remote:
        if sharded:
            parameter.resident.shard(pool)
        elif device or pool:
            parameter.resident.move(get_client().choose_device(device, pool=pool))
    if not found["is_fused"]:
        _log.warning("%s needs its logits whole, so its loss is not fused.", type(own).__name__)
    if "_lossd_hook" not in vars(own):
        own._lossd_hook = own.register_forward_hook(_make_logits_without_a_loss)
        own.save_pretrained = types.MethodType(save_pretrained, own)
    return model


def to_local(model: M) -> M:
    """Undoes `offload`, with the weights as they are now. Make any optimizer anew."""
    own = _unwrapped(model)
    remote = [p for p in own.parameters() if isinstance(p, RemoteParameter)]
    offloaded = [module for module in own.modules() if stock_class(module) is not type(module)]
    # All are downloaded before any is swapped, in case one fails.
    local = {
        p: torch.nn.Parameter(p.pull().to(p.device, copy=True), p.requires_grad)
        for p in remote
        if not any(_is_lossds(module) for _, module, _ in holders(own, p))
    }
    for parameter, replacement in local.items():
        for _, module, attribute in holders(own, parameter):
            own_parameters(module)[attribute] = replacement
    note_replaced(local)
    for module in offloaded:
        if isinstance(module, Head):
            vars(module).pop("precision")
        module.__class__ = stock_class(module)
    if "_lossd_hook" in vars(own):
        vars(own).pop("_lossd_hook").remove()
        del own.save_pretrained
    return model


def _is_lossds(module: torch.nn.Module) -> bool:
    return issubclass(stock_class(module), HoldsRemoteParameters)


def _unwrapped(model: Any) -> Any:
    """From under peft."""
    return model.get_base_model() if hasattr(model, "peft_type") else model


def _layers_of(model: Any) -> tuple[Any, Any]:
    if not hasattr(model, "get_output_embeddings"):
        raise _refusal(model, "it is no model of transformers. Offload that before you wrap it")
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is None:
        raise _refusal(model, "it has no head. Load it with AutoModelForCausalLM")
    if not isinstance(table, torch.nn.Embedding):
        raise _refusal(model, f"its embedding is a {_title(table)}, and no torch.nn.Embedding")
    if stock_class(head).forward is not torch.nn.Linear.forward or "forward" in vars(head):
        raise _refusal(model, f"its head is a {_title(head)}, with a forward pass of its own")
    for what, weight in [("embedding", table.weight), ("head", head.weight)]:
        if has_gradient_hooks(weight):
            fix = "Remove it, and change .grad between backward() and step()"
            raise _refusal(model, f"its {what} has a hook on its gradient. {fix}")
        if weight.is_meta:
            raise _refusal(model, f"its {what} is on the meta device. Load the weights first")
        if type(weight) not in (torch.nn.Parameter, RemoteParameter) or weight.dtype not in FLOATS:
            kind = f"{type(weight).__name__} of {weight.dtype}"
            raise _refusal(model, f"its {what} has a {kind}, and not plain 32- or 16-bit floats")
    return table, head


def _upload(
    model: Any, layer: Any, attribute: str, maker: Maker, undo: contextlib.ExitStack
) -> None:
    local = getattr(layer, attribute)
    if local is None:
        return
    remote = local
    if not isinstance(local, RemoteParameter):
        remote = maker.given(layer, attribute, local.detach())
        remote.requires_grad_(local.requires_grad)
        remote._move_anchor(local.device)
        if maker.has_made_a_name:
            undo.callback(_quietly, remote.resident.delete)
    for _, module, name in holders(model, local):
        undo.callback(setattr, module, "__class__", type(module))
        undo.callback(own_parameters(module).__setitem__, name, local)
        mix_in(module, HoldsRemoteParameters)
        own_parameters(module)[name] = remote


def _quietly(request: Callable[[], object]) -> None:
    """The error that is on its way matters more."""
    with contextlib.suppress(Error):
        request()


def _probed(model: Any, problem: str) -> dict[str, Any]:
    try:
        return probe(model)
    except Error:
        raise
    except Exception as error:
        raise _refusal(model, f"{problem} ({type(error).__name__}: {error})") from error


def _make_logits_without_a_loss(model: Any, _: object, output: Any) -> Any:
    """They are then what was asked for, as by generate()."""
    if type(model.get_output_embeddings().weight) is torch.nn.Parameter:
        message = "The model has a new, local head, as after adding tokens. Call offload() again."
        warnings.warn(message, stacklevel=2)
    if not isinstance(output, MutableMapping):
        has_loss = isinstance(output, tuple) and getattr(output[0], "ndim", None) == 0
        return output if has_loss else map_tensors(made, output)
    if output.get("loss") is None:
        for key, value in list(output.items()):
            output[key] = made(value)
    return output


def _title(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def _refusal(model: object, reason: str) -> ValueError:
    return ValueError(
        f"{type(model).__name__} cannot be offloaded: {reason}. The model is unchanged. For a loss "
        "on its hidden states, use lossd.torch.nn.LinearCrossEntropyLoss."
    )
