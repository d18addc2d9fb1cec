"""The modules whose weights are on the server."""

import copy
import gc
import pickle

import pytest
import torch
from torch.testing import assert_close

import definitions
import lossd
from harness import FIRST, SECOND, eventually, refused
from twins import assert_near

torch.manual_seed(0)
WEIGHT, TEACHER = torch.randn(2, 6, 4).unbind()
X = torch.randn(5, 4)
INDICES = torch.tensor([0, 3, 3, 5, 1])

# The arguments beyond two sizes or a weight.
MODULES = {
    "Embedding": (),
    "EmbeddingBag": (),
    "Linear": (),
    "LinearCrossEntropyLoss": (),
    "LinearKLDivLoss": (TEACHER,),
}


def devices_of(module):
    return {parameter.resident.refresh().device for parameter in module.parameters()}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_obeys_the_default_device_and_moves_only_when_told(lt, name):
    kind, rest = getattr(lt.nn, name), MODULES[name]
    lt.set_default_device(SECOND)
    seeded, given = kind(4, 6, *rest, seed=3), kind.from_pretrained(WEIGHT, *rest)
    elsewhere = kind(4, 6, *rest, seed=3, device=FIRST)
    assert [devices_of(m) for m in (seeded, given, elsewhere)] == [{SECOND}, {SECOND}, {FIRST}]
    assert devices_of(seeded.to("cpu").float()) == {SECOND}
    assert (devices_of(given.place(FIRST)), given.device) == ({FIRST}, FIRST)

    assert given.weight.pull().equal(WEIGHT)
    assert (given.weight.requires_grad, seeded.weight.requires_grad) == (False, True)
    assert seeded.weight.pull().equal(elsewhere.weight.pull())
    assert not seeded.weight.pull().equal(kind(4, 6, *rest).weight.pull())


def test_seeded_weights_start_as_pytorchs_do(lt):
    torch.manual_seed(1)
    table, layer = lt.nn.Embedding(200, 50, padding_idx=-2), lt.nn.Linear(100, 80)
    assert table.weight.pull().std() == pytest.approx(1, abs=0.03)
    assert (table.weight.pull().abs().sum(1) == 0).nonzero().tolist() == [[198]]
    for values in layer.state_dict().values():
        assert 0.09 < values.abs().max() <= 0.1
    assert not layer.bias.pull().equal(layer.weight.pull().flatten()[:80])
    torch.manual_seed(1)
    assert lt.nn.Embedding(200, 50, padding_idx=-2).weight.pull().equal(table.weight.pull())
    half = lt.nn.Linear(3, 2, dtype=torch.bfloat16).weight
    assert (half.shape, half.dtype, half.numel(), half.dim()) == ((2, 3), torch.bfloat16, 6, 2)


@pytest.mark.parametrize(
    ("name", "options", "arguments"),
    [
        ("Embedding", {"padding_idx": 3}, (INDICES,)),
        ("Embedding", {"scale_grad_by_freq": True}, (INDICES.view(1, 5),)),
        ("Embedding", {}, (INDICES[:0],)),
        ("EmbeddingBag", {"mode": "max"}, (INDICES, torch.tensor([0, 2, 2]))),
        ("EmbeddingBag", {"mode": "mean", "padding_idx": 5}, (INDICES, torch.tensor([0, 1]))),
        ("EmbeddingBag", {"mode": "sum"}, (INDICES, torch.tensor([0, 4]), X[:, 0])),
        ("EmbeddingBag", {"include_last_offset": True}, (INDICES, torch.tensor([0, 2, 5]))),
    ],
)
def test_a_table_is_pytorchs(lt, name, options, arguments):
    results = []
    for nn, optim in [(lt.nn, lt.optim), (torch.nn, torch.optim)]:
        table = getattr(nn, name).from_pretrained(WEIGHT.clone(), freeze=False, **options)
        optimizer = optim.SGD(table.parameters(), lr=0.5)
        output = table(*arguments)
        output.square().sum().backward()
        optimizer.step()
        results.append((output, table.state_dict()))
    assert_close(*results)


def test_a_student_learns_from_a_frozen_teacher(client, lt):
    module = lt.nn.LinearKLDivLoss.from_pretrained(
        WEIGHT, client.put("teacher", TEACHER), freeze=False, temperature=2
    )
    optimizer = lt.optim.SGD(module.parameters(), lr=0.5)
    mask = INDICES != 3
    module(X, X.flip(0), mask).backward()
    optimizer.step()
    local = WEIGHT.clone().requires_grad_()
    definitions.linear_kl_div(X, local, X.flip(0), TEACHER, mask, 2).backward()
    assert_near(module.state_dict(), {"weight": WEIGHT - local.grad / 2, "teacher_weight": TEACHER})
    assert client.get("teacher").group == ""


def test_an_error_says_which_module_holds_the_weight(lt):
    head = lt.nn.LinearCrossEntropyLoss.from_pretrained(WEIGHT, device=FIRST)
    says = "weight of LinearCrossEntropyLoss, created at test_layers.py"
    with refused("DEVICE_MISMATCH", "input", says=says):
        head(lossd.on(SECOND, X), INDICES)
    assert head.predict(X).equal((X @ WEIGHT.T).argmax(1))
    with refused("SHAPE_MISMATCH", "weight", says="is a Linear"):
        lt.nn.LinearCrossEntropyLoss.from_pretrained(torch.nn.Linear(4, 5))


def test_a_name_is_shared_and_resumed_but_never_taken_for_other_weights(client, lt):
    table = lt.nn.Embedding.from_pretrained(WEIGHT, freeze=False, name="words", device=FIRST)
    with refused("TENSOR_EXISTS", "name", says="other values"):
        lt.nn.Embedding.from_pretrained(TEACHER, name="words")
    with refused("TENSOR_EXISTS", "name", says="float32[6, 5]"):
        lt.nn.Embedding(6, 5, name="words")
    with refused("DEVICE_MISMATCH", "device", says="place"):
        lt.nn.Embedding(6, 4, name="words", device=SECOND)
    optimizer = lt.optim.Adagrad(table.parameters())
    table(INDICES).sum().backward()
    optimizer.step()

    again = lt.nn.Embedding.from_pretrained(WEIGHT, freeze=False, name="words")
    with pytest.raises(ValueError, match="Two parameters"):
        lt.optim.Adagrad([table.weight, again.weight])
    resumed = lt.optim.Adagrad(again.parameters())
    assert (resumed.steps, resumed.state_dict()["state"][0]["step"]) == (1, 1)
    assert client.get("words.weight").numpy().tolist() == again.weight.pull().tolist()


def test_a_copy_is_a_new_resident_and_an_unnamed_one_ends_with_its_module(client, lt):
    layer = lt.nn.Linear.from_pretrained(WEIGHT)
    other = copy.deepcopy(layer)
    other.weight.push(TEACHER)
    assert (layer.weight.pull().equal(WEIGHT), len(client.list())) == (True, 2)
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(layer)
    del other
    gc.collect()
    eventually(lambda: len(client.list()) == 1)
    assert_close(layer(X), X @ WEIGHT.T)


def test_load_state_dict_reports_as_pytorchs_does(lt):
    layer = lt.nn.Linear(4, 6)
    result = layer.load_state_dict({"weight": WEIGHT, "extra": X}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["bias"], ["extra"])
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        layer.load_state_dict({"weight": X, "bias": torch.zeros(6)})
    assert layer.weight.pull().equal(WEIGHT)


def test_a_collection_spreads_its_tables_and_uses_one_round_trip_each_way(client, lt, monkeypatch):
    weights = {"items": torch.randn(30, 4), "users": torch.randn(20, 3), "tags": WEIGHT}
    bags = lt.nn.EmbeddingBagCollection.from_pretrained(
        weights, freeze=False, features={"seen": "items"}, name="bags"
    )
    assert devices_of(bags) == {FIRST, SECOND}
    assert client.get("bags.items.weight").shape == (30, 4)
    optimizer = lt.optim.SGD(bags.parameters(), lr=1)
    sent, unary = [], client._transport.unary
    monkeypatch.setattr(
        client._transport,
        "unary",
        lambda method, *words, **keywords: sent.append(method) or unary(method, *words, **keywords),
    )
    vars(client).pop("compute_all", None)  # On GPUs, the fixture repeats each call.

    pooled = bags(
        {"items": INDICES, "seen": INDICES.view(1, 5), "users": INDICES, "tags": INDICES},
        lengths={"items": torch.tensor([2, 0, 3]), "tags": torch.tensor([5])},
        offsets={"users": torch.tensor([0, 4])},
        per_sample_weights={"users": X[:, 0]},
    )
    (pooled["items"].sum() + pooled["seen"].sum() + pooled["users"].sum()).backward()
    assert sent == ["Compute", "Compute", "Barrier"]
    optimizer.step()

    assert_close(pooled["items"][2], weights["items"][[3, 5, 1]].sum(0))
    weights["items"].index_add_(0, INDICES, torch.full((5, 4), -2.0))
    weights["users"].index_add_(0, INDICES, -X[:, :1].expand(5, 3))
    assert_close({table: bags[table].weight.pull() for table in weights}, weights)
    assert devices_of(bags.place(SECOND)) == {SECOND}


def test_a_collection_names_the_feature_at_fault(lt):
    lt.set_default_device(SECOND)
    bags = lt.nn.EmbeddingBagCollection({"a": (9, 2), "b": (3, 2)}, seed=0)
    assert devices_of(bags) == {SECOND}
    with refused("INDEX_OUT_OF_RANGE", "input", says="feature 'b'"):
        bags({"a": INDICES[None], "b": INDICES[None]})
    with refused("UNKNOWN_ARGUMENT", "values", says="'a', 'b'"):
        bags({"c": INDICES[None]})
