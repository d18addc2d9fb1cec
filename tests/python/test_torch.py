"""lossd.torch, beside PyTorch's own functions and modules."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import lossd
from harness import FIRST, SECOND, refused


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def labels(bound, *shape):
    return torch.randint(bound, shape)


SAMPLES = {
    "labels": lambda: (
        "cross_entropy",
        [leaf(6, 4), labels(4, 6), torch.rand(4)],
        {"ignore_index": 1},
    ),
    "pixels": lambda: (
        "cross_entropy",
        [leaf(2, 4, 3, 5), labels(4, 2, 3, 5)],
        {"reduction": "none"},
    ),
    "soft": lambda: ("cross_entropy", [leaf(6, 4), leaf(6, 4)], {"label_smoothing": 0.2}),
    "kl": lambda: (
        "kl_div",
        [leaf(3, 4), leaf(3, 4)],
        {"reduction": "batchmean", "log_target": True},
    ),
    "embedding": lambda: ("embedding", [labels(5, 3, 4), leaf(5, 2), -1], {}),
    "sparse": lambda: ("embedding", [labels(9, 12), leaf(9, 2), 3], {"sparse": True}),
    "bags": lambda: ("embedding_bag", [labels(5, 9), leaf(5, 2), torch.tensor([0, 4])], {}),
    "weighted bags": lambda: (
        "embedding_bag",
        [labels(5, 2, 3), leaf(5, 2)],
        {"mode": "sum", "per_sample_weights": leaf(2, 3)},
    ),
    "linear": lambda: ("linear", [leaf(2, 3, 4), leaf(5, 4), leaf(5)], {}),
    "transposed": lambda: ("linear", [leaf(4, 3).T, leaf(4, 5).T], {}),
    "bfloat16": lambda: (
        "linear",
        [leaf(3, 4, dtype=torch.bfloat16), leaf(5, 4, dtype=torch.bfloat16)],
        {},
    ),
}


@pytest.mark.parametrize("unit", [True, False], ids=["ones", "any grad_output"])
@pytest.mark.parametrize("sample", SAMPLES)
def test_values_and_gradients_match(lt, sample, unit):
    op, args, kwargs = SAMPLES[sample]()
    leaves = [x for x in [*args, *kwargs.values()] if getattr(x, "requires_grad", False)]
    ours, theirs = getattr(lt.functional, op)(*args, **kwargs), getattr(F, op)(*args, **kwargs)
    assert_close(ours, theirs)
    grad_output = torch.ones_like(theirs) if unit else torch.randn_like(theirs)
    grads = [torch.autograd.grad(output, leaves, grad_output) for output in (ours, theirs)]
    for our_grad, their_grad in zip(*grads, strict=True):
        assert our_grad.layout == their_grad.layout
        assert_close(our_grad.to_dense(), their_grad.to_dense())


def test_a_scalar_loss_and_its_gradient_take_one_round_trip(lt, client, monkeypatch):
    calls, compute = [], client.compute_all
    monkeypatch.setattr(
        client, "compute_all", lambda c, **k: calls.append(c[0].wrt) or compute(c, **k)
    )
    logits, target = leaf(3, 4), labels(4, 3)
    loss = lt.functional.cross_entropy(lossd.on(SECOND, logits), target)
    loss.backward(retain_graph=True)
    assert calls == [["input"]]

    once = logits.grad.clone()
    loss.backward()
    assert_close(logits.grad, 2 * once)
    with torch.no_grad():
        assert not lt.functional.cross_entropy(logits, target).requires_grad
    assert calls[-1] == []


def test_a_loss_scale_saves_small_float16_gradients(lt):
    logits = torch.tensor([[0.0, -20.0]], dtype=torch.float16, requires_grad=True)
    (65536 * lt.functional.cross_entropy(logits, torch.tensor([0]))).backward()
    assert logits.grad[0, 1].item() == pytest.approx(65536 * torch.e**-20, rel=1e-3)


def test_gradients_flow_past_a_resident(lt, client):
    weight, hidden = torch.randn(5, 4), leaf(3, 4)
    lt.functional.linear(hidden, client.put(None, weight.numpy())).sum().backward()
    assert_close(hidden.grad, weight.sum(0).expand(3, 4))


def test_lengths_work_in_place_of_offsets(lt):
    ids, table, lengths = labels(5, 6), torch.randn(5, 2), torch.tensor([1, 0, 5])
    offsets = lt.functional.lengths_to_offsets(lengths)
    expected = F.embedding_bag(ids, table, offsets, include_last_offset=True)
    assert_close(lt.functional.embedding_bag(ids, table, lengths=lengths), expected)


def test_what_cannot_work_raises(lt):
    logits, target = leaf(3, 4), labels(4, 3)
    with refused("INVALID_OPTION", "weight", "wrt", says="detach"):
        lt.functional.cross_entropy(logits, target, leaf(4))
    with refused("MALFORMED_TENSOR", "input", says="dense"):
        lt.functional.cross_entropy(logits.to_sparse(), target)

    (grad,) = torch.autograd.grad(
        lt.functional.cross_entropy(logits, target), logits, create_graph=True
    )
    with pytest.raises(RuntimeError, match="second derivative"):
        (grad.square().sum() + logits.sum()).backward()

    changed = logits * 1
    loss = lt.functional.cross_entropy(changed, target)
    changed.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()

    lt.set_client(None)
    with pytest.raises(RuntimeError, match="set_client"):
        lt.functional.cross_entropy(logits, target)


def test_it_runs_under_torch_compile(lt):
    logits, target = leaf(3, 4), labels(4, 3)
    step = torch.compile(
        lambda x: 3 * lt.functional.cross_entropy(x.tanh(), target), backend="aot_eager"
    )
    expected = 3 * F.cross_entropy(logits.tanh(), target)
    assert_close(torch.autograd.grad(step(logits), logits), torch.autograd.grad(expected, logits))


def test_a_loss_module_keeps_its_state_as_pytorchs_does(lt):
    logits, target = torch.randn(6, 4), labels(4, 6)
    theirs = torch.nn.CrossEntropyLoss(torch.rand(4), label_smoothing=0.1)
    ours = lt.nn.CrossEntropyLoss(torch.ones(4), label_smoothing=0.1, device=SECOND)
    ours.load_state_dict(theirs.state_dict())
    clone = copy.deepcopy(ours).to("cpu")
    assert clone.device == SECOND
    assert_close(clone(logits, target), theirs(logits, target))


def test_a_loss_module_may_hold_a_resident(lt, client):
    logits, target, weight = torch.randn(6, 4), labels(4, 6), torch.rand(4)
    criterion = lt.nn.CrossEntropyLoss(client.put("w", weight.numpy(), device=FIRST))
    with refused("DEVICE_MISMATCH", "weight", says="attribute of CrossEntropyLoss"):
        criterion(lossd.on(SECOND, logits), target)
    criterion.place(SECOND)
    assert client.get("w").device == SECOND
    assert_close(
        criterion(lossd.on(SECOND, logits), target), F.cross_entropy(logits, target, weight)
    )


def test_a_module_without_tensors_follows_its_arguments_unless_it_is_placed(lt):
    lt.set_default_device(FIRST)
    logs, target = torch.randn(3, 4), torch.rand(3, 4)
    criterion = lt.nn.KLDivLoss(reduction="batchmean")
    expected = F.kl_div(logs, target, reduction="batchmean")
    assert_close(criterion(lossd.on(SECOND, logs), target), expected)
    with refused("DEVICE_MISMATCH", "input"):
        criterion.place(FIRST)(lossd.on(SECOND, logs), target)
    with refused("UNKNOWN_DEVICE", "device"):
        lt.nn.KLDivLoss(device="cuda:99")


def test_an_array_that_changes_before_backward_does_not_move_the_gradient(lt):
    table, rows = leaf(4, 1), np.array([0, 1])
    output = lt.functional.embedding(rows, table)
    rows[:] = 2, 3
    output.sum().backward()
    assert table.grad.flatten().tolist() == [1, 1, 0, 0]


def test_a_modules_named_device_is_never_overruled(lt, client, monkeypatch):
    results, compute = [], client.compute_all
    monkeypatch.setattr(
        client, "compute_all", lambda c, **k: results.extend(compute(c, **k)) or results
    )
    criterion = lt.nn.CrossEntropyLoss(torch.ones(4), device=SECOND, on_mismatch="copy")
    criterion(lossd.on(FIRST, torch.randn(6, 4)), labels(4, 6))
    assert (results[0].device, results[0].copied) == (SECOND, ["input"])


def test_a_resident_is_the_modules_weight(lt, client):
    logits, target, weight = torch.randn(6, 4), labels(4, 6), client.put(None, torch.rand(4))
    criterion = lt.nn.CrossEntropyLoss(weight)
    assert criterion.weight is copy.deepcopy(criterion).weight is weight
    with pytest.raises(TypeError, match="Save its name"):
        pickle.dumps(criterion)
    criterion.weight = None
    assert_close(criterion(logits, target), F.cross_entropy(logits, target))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parameters_and_dtypes_of_pytorch_can_be_put(client, dtype):
    weight = torch.nn.Linear(3, 2, dtype=dtype).weight
    resident = client.put(None, weight.T)
    assert resident.numpy().astype(np.float32).tolist() == weight.T.tolist()
    assert client.create(None, weight.shape, dtype=dtype).dtype == resident.dtype
