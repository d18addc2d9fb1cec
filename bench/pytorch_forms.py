"""The ways in which PyTorch can run an op."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from definitions import function_of
from peers import Peers
from race import Form
from workloads import HAS_BFLOAT16, Step, Tensors, inputs_in_turn

_PRODUCTS = {"linear", "linear_cross_entropy", "linear_kl_div", "linear_log_probs", "linear_topk"}


class _OneDnnLinear(torch.autograd.Function):
    """In float32, F.linear always takes MKL, which is slow on some processors."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        ctx.save_for_backward(input, weight)
        output: Tensor = _one_dnn_product(input, weight, bias)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (input, weight), wanted = grads, ctx.saved_tensors, ctx.needs_input_grad
        return (
            _one_dnn_product(grad, weight.T) if wanted[0] else None,
            _one_dnn_product(grad.T, input.T) if wanted[1] else None,
            grad.sum(0) if any(wanted[2:]) else None,
        )


# An op of our own, since torch.compile takes PyTorch's only with a constant weight.
@torch.library.custom_op("bench::one_dnn_product", mutates_args=())
def _one_dnn_product(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return product


_one_dnn_product.register_fake(lambda x, weight, bias=None: x.new_empty(len(x), len(weight)))


def _one_dnn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output: Tensor = _OneDnnLinear.apply(input, weight, bias)
    return output


def function_in(form: str, op: str) -> Callable[..., Tensor]:
    """`form` is one of the names that `forms_of` gives."""
    function = function_of(op)
    if "oneDNN" in form:
        function = (
            _one_dnn_linear
            if op == "linear"
            else functools.partial(function, linear=_one_dnn_linear)
        )
    if "chunked" in form:
        options = torch.nn.LinearCrossEntropyOptions()
        if rows := form.partition(" by ")[2]:
            options = dataclasses.replace(options, batch_chunk_size=int(rows), chunking_method=None)
        function = functools.partial(F.linear_cross_entropy, options=options)
    return torch.compile(
        lambda **inputs: function(**inputs), dynamic=False, disable="compiled" not in form
    )


def forms_of(
    op: str,
    make: Callable[..., Step],
    peers: Peers,
    device: torch.device,
    *,
    in_bfloat16: bool = False,
    rows: int = 0,
    has_options: bool = False,
) -> list[Form]:
    """Each is made by make(form=its name)."""
    names = ["eager", "compiled"]
    if op in _PRODUCTS and device.type == "cpu" and not in_bfloat16:  # That takes oneDNN anyway.
        names += ["oneDNN", "oneDNN, compiled"]
    can_chunk = hasattr(torch.nn, "LinearCrossEntropyOptions") and not has_options
    if op == "linear_cross_entropy" and can_chunk:
        # In bfloat16 it also sums the chunks' losses so, and many small ones give a wrong loss.
        has_many = in_bfloat16 and (rows > 512 or HAS_BFLOAT16)  # Then it has more classes.
        names += [f"chunked by {rows // parts}" for parts in (1, 2, 8)] if has_many else ["chunked"]
    forms = [Form(name, peers.tuned, functools.partial(make, form=name), device) for name in names]
    if in_bfloat16:
        return forms
    return [*forms, Form("default", peers.default, forms[0].make, device, is_default=True)]


def op_step(
    op: str,
    options: dict[str, object],
    wrt: tuple[str, ...],
    tensors: Tensors,
    device: torch.device,
    form: str,
) -> Step:
    function = functools.partial(function_in(form, op), **options)
    inputs = {
        name: tensor.to(device).detach().requires_grad_(name in wrt)
        for name, tensor in tensors.items()
    }
    grad_output = inputs.pop("grad_output", None)
    upcoming = inputs_in_turn(inputs)
    leaves = [inputs[name] for name in wrt]

    def step() -> Tensors:
        output = function(**inputs | {"input": next(upcoming)})
        grads = torch.autograd.grad(output, leaves, grad_output) if leaves else ()
        return {"output": output, **dict(zip(wrt, grads, strict=True))}

    return step


def head_step(tensors: Tensors, device: torch.device, in_bfloat16: bool, form: str) -> Step:
    """With bfloat16, the weight and its state stay float32, as under autocast."""
    function = function_in(form, "linear_cross_entropy")
    hidden = tensors["input"].to(device).requires_grad_()
    weight = tensors["linear_weight"].to(device).requires_grad_()
    target = tensors["target"].to(device)
    optimizer = torch.optim.AdamW([weight], fused=True)
    dtype = torch.bfloat16 if in_bfloat16 else torch.float32

    def step() -> Tensors:
        optimizer.zero_grad()
        hidden.grad = None
        loss = function(input=hidden.to(dtype), linear_weight=weight.to(dtype), target=target)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        assert hidden.grad is not None
        results = {"output": loss, "input": hidden.grad.to(dtype)}
        # AdamW's first step is a gradient's sign, which bfloat16 gets wrong near 0.
        return results if in_bfloat16 else {**results, "weight": weight}

    return step
