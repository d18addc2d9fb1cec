"""The state dicts of release 0.1 load, and train on as they did there."""

import pytest
import torch

from harness import ROOT
from released_models import OPTIMIZERS, Model, train

RUNS = torch.load(ROOT / "tests/data/state-dicts-0.1.pt")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_module_and_optimizer_goes_on(lt, name):
    model = Model()
    optimizer = getattr(lt.optim, name)(model.parameters())
    model.load_state_dict(RUNS[name]["model"])
    optimizer.load_state_dict(RUNS[name]["optimizer"])
    train(model, optimizer, range(3, 5))
    torch.testing.assert_close(
        [p.pull() for p in model.parameters()], RUNS[name]["two steps later"]
    )
    assert model.head.weight.equal(RUNS[name]["model"]["head.class_weight"])


@pytest.mark.parametrize("strict", [True, False])
def test_a_heads_saved_bias_is_never_dropped(lt, strict):
    with pytest.raises(RuntimeError, match="bias=True"):
        Model(bias=False).load_state_dict(RUNS["SGD"]["model"], strict=strict)


def test_a_heads_references_load(lt):
    head = lt.nn.LinearCrossEntropyLoss(3, 7, bias=True, name="head")
    layer = head.linear.named_parameters()
    saved = {name: {"lossd_revision": parameter.resident.revision} for name, parameter in layer}
    assert head.load_state_dict(saved) == ([], [])
