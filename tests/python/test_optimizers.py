"""The optimizers against PyTorch's, on identical gradients."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from harness import refused
from twins import assert_near

CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.5, "lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 2}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.2, "maximize": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.2, "decoupled_weight_decay": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.3}),
]


def give(table, gradient, rows=None):
    """Makes `gradient` exactly that of the table's `rows`."""
    rows = torch.arange(len(gradient)) if rows is None else torch.tensor(rows)
    table(rows).backward(gradient)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_weights_and_state_are_pytorchs_and_either_loads_the_others_state(lt, name, options):
    torch.manual_seed(0)
    local = torch.nn.Parameter(torch.randn(9, 37))
    table = lt.nn.Embedding.from_pretrained(local, freeze=False)
    ours = getattr(lt.optim, name)(table.parameters(), **options)
    theirs = getattr(torch.optim, name)([local], **options)
    for step in range(20):
        if step == 10:
            ours = getattr(lt.optim, name)(table.parameters())
            ours.load_state_dict(theirs.state_dict())
        if step == 15:
            theirs.load_state_dict(ours.state_dict())
        local.grad = torch.randn(9, 37)
        ours.zero_grad()
        give(table, local.grad)
        ours.step()
        theirs.step()
    assert_near([table.weight.pull()], [local])
    for key, expected in theirs.state[local].items():
        assert_near([ours.state_dict()["state"][0][key]], [expected])


def test_rowwise_adagrad_keeps_one_sum_for_each_row(lt):
    torch.manual_seed(0)
    layer = lt.nn.Linear(5, 3)
    expected = {name: p.pull() for name, p in layer.named_parameters()}
    sums = {"weight": torch.full((3, 1), 0.1), "bias": torch.full((3,), 0.1)}
    optimizer = lt.optim.RowwiseAdagrad(
        layer.parameters(), lr=0.3, weight_decay=0.1, initial_accumulator_value=0.1
    )
    for gradient in torch.randn(4, 3, 5):
        optimizer.zero_grad()
        layer(torch.eye(5)).backward(gradient.T)
        optimizer.step()
        for name, raw in {"weight": gradient, "bias": gradient.sum(1)}.items():
            decayed = raw + 0.1 * expected[name]
            sums[name] += decayed.square().mean(1, True) if name == "weight" else decayed.square()
            expected[name] -= 0.3 * decayed / sums[name].sqrt()
    assert_near(layer.state_dict(), expected)
    assert_near([optimizer.state_dict()["state"][0]["sum"]], [sums["weight"].flatten()])


@pytest.mark.parametrize(
    ("name", "options", "sparse"),
    [
        *[(name, options, False) for name, options in CASES],
        ("SGD", {"lr": 0.1}, True),
        ("Adagrad", {"lr": 0.1, "lr_decay": 0.1}, True),
        ("SparseAdam", {"lr": 0.1, "eps": 0.01, "maximize": True}, True),
    ],
)
def test_a_table_of_which_few_rows_are_used_trains_as_pytorchs(lt, name, options, sparse):
    start, results = torch.randn(7, 5), []
    for nn, optim in [(lt.nn, lt.optim), (torch.nn, torch.optim)]:
        table = nn.Embedding.from_pretrained(start.clone(), freeze=False, sparse=sparse)
        optimizer = getattr(optim, name)(table.parameters(), **options)
        for step in range(9):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            if step % 4 != 3:
                table(torch.tensor([step % 5, 1])).square().sum().backward()
            optimizer.step()
        results.append([table.weight.detach(), *optimizer.state[table.weight].values()])
    assert_near(*results)


def test_sparse_adam_refuses_a_dense_table_as_pytorchs_does(lt):
    table = lt.nn.Embedding(3, 2)
    optimizer = lt.optim.SparseAdam(table.parameters())
    give(table, torch.ones(3, 2))
    with pytest.raises(RuntimeError, match="sparse=True"):
        optimizer.step()


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RowwiseAdagrad", "Adam", "AdamW"])
def test_a_sparse_tables_other_rows_keep_their_bits_and_their_state(lt, name):
    table = lt.nn.Embedding(6, 4, sparse=True)
    momentum = {"momentum": 0.9} if name == "SGD" else {}
    optimizer = getattr(lt.optim, name)(table.parameters(), lr=0.1, weight_decay=0.5, **momentum)

    def step(rows):
        optimizer.zero_grad()
        give(table, torch.ones(len(rows), 4), rows)
        optimizer.step()
        state = optimizer.state_dict()["state"][0]
        return [table.weight.pull(), *(t.clone() for key, t in state.items() if key != "step")]

    for before, after in zip(step([1, 4]), step([4, 2]), strict=True):
        assert [row for row in range(6) if not before[row].equal(after[row])] == [2, 4]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_too_small_for_16_bits_add_up_in_a_master_weight(lt, dtype):
    table = lt.nn.Embedding.from_pretrained(torch.ones(2, 3, dtype=dtype), freeze=False)
    optimizer = lt.optim.SGD(table.parameters(), lr=2**-13)

    def after_steps(count):
        for _ in range(count):
            optimizer.zero_grad()
            give(table, torch.ones(2, 3, dtype=dtype))
            optimizer.step()
        return table.weight.pull()

    assert_close(after_steps(32), torch.full((2, 3), 1 - 2**-8, dtype=dtype), rtol=0, atol=0)
    table.weight.push(torch.full((2, 3), 3.0))
    assert (after_steps(1) == 3).all(), "the old master must not come back"


@pytest.mark.parametrize(
    ("optimizer", "options", "blamed", "says"),
    [
        ("sgd", {"lr": -1}, "lr", "a number from 0"),
        ("sgd", {"scale": float("nan")}, "scale", "nan"),
        ("sgd", {"momentom": 0.9}, "momentom", "did you mean 'momentum'"),
        ("sgd", {"nesterov": True}, "nesterov", "momentum"),
        ("adamw", {"beta2": 1}, "beta2", "below 1"),
    ],
)
def test_a_bad_hyperparameter_is_named(client, optimizer, options, blamed, says):
    group = client.join_group([client.put(None, np.ones((2, 2), np.float32))], optimizer)
    with refused("INVALID_OPTION", blamed, says=says):
        group.step(**options)
    group.step()
    assert group.steps == 1
