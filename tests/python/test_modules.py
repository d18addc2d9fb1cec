"""lossd.torch.nn against torch.nn, or against the ops' definitions."""

import inspect

import pytest
import torch
from torch.testing import assert_close

import definitions
import lossd
import lossd.torch
from harness import FIRST, SECOND, refused

torch.manual_seed(0)
X, Y, Z = torch.randn(3, 6, 4).unbind()
LABELS = torch.tensor([0, 1, 2, 3, 1, 2])
WEIGHT = torch.tensor([1.0, 2, 3, 4])


def value_and_gradient(function, first, *rest):
    leaf = first.clone().requires_grad_()
    loss = function(leaf, *rest)
    return loss, *torch.autograd.grad(loss, leaf, torch.full_like(loss, 3))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(
    ("name", "keywords", "arguments"),
    [
        ("NLLLoss", {"weight": WEIGHT, "ignore_index": 1}, (X, LABELS)),
        ("BCEWithLogitsLoss", {"weight": WEIGHT.flip(0), "pos_weight": WEIGHT}, (X, Y.sigmoid())),
        ("MSELoss", {}, (X, Y)),
        ("L1Loss", {}, (X, Y)),
        ("HuberLoss", {"delta": 0.5}, (X, Y)),
        ("TripletMarginLoss", {"margin": 2, "p": 1, "eps": 0.1, "swap": True}, (X, Y, Z)),
    ],
)
def test_a_module_is_pytorchs(lt, name, keywords, arguments, reduction):
    ours, theirs = (getattr(nn, name)(**keywords, reduction=reduction) for nn in (lt.nn, torch.nn))
    assert isinstance(ours, type(theirs))
    assert_close(ours.state_dict(), theirs.state_dict())
    assert_close(value_and_gradient(ours, *arguments), value_and_gradient(theirs, *arguments))


def test_signatures_are_pytorchs_and_every_op_has_a_function(client):
    def parameters(function, stock):
        own = inspect.signature(function).parameters.values()
        return [
            (p.name, p.kind, p.default) for p in own if p.kind < p.KEYWORD_ONLY or p.name in stock
        ]

    assert set(lossd.torch.functional.__all__) == set(client.describe().ops)
    for ours, theirs in [(lossd.torch.functional, torch.nn.functional), (lossd.torch.nn, torch.nn)]:
        for name in set(ours.__all__) & set(dir(theirs)) - {"linear"}:  # A builtin has none.
            stock = inspect.signature(getattr(theirs, name)).parameters
            assert parameters(getattr(ours, name), stock) == parameters(
                getattr(theirs, name), stock
            )


def test_batch_hard_triplet_loss(lt):
    assert_close(
        value_and_gradient(lt.nn.BatchHardTripletLoss(2, "sum"), X, LABELS),
        value_and_gradient(definitions.batch_hard_triplet_loss, X, LABELS, 2, "sum"),
    )


def test_a_loss_does_not_overrule_where_its_tensors_were_put(lt):
    split = lt.nn.BCEWithLogitsLoss(lossd.on(FIRST, WEIGHT), pos_weight=lossd.on(SECOND, WEIGHT))
    with refused("DEVICE_MISMATCH", "pos_weight"):
        split(X, Y.sigmoid())
    assert split.place(SECOND)(X, Y.sigmoid()) > 0
    with refused("DEVICE_MISMATCH", "weight"):
        lt.nn.CrossEntropyLoss(lossd.on(SECOND, WEIGHT), device=FIRST)(X, LABELS)


def test_a_layer_in_place_of_its_weight_is_named(lt):
    with pytest.raises(TypeError, match="'weight' is a module"):
        lt.nn.CrossEntropyLoss(torch.nn.Linear(4, 5))
