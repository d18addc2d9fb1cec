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

    given, seeded, elsewhere, other = (
        next(module.parameters()) for module in (given, seeded, elsewhere, kind(4, 6, *rest))
    )
    assert given.pull().equal(WEIGHT)
    assert (given.requires_grad, seeded.requires_grad) == (False, True)
    assert seeded.pull().equal(elsewhere.pull())
    assert not seeded.pull().equal(other.pull())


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
    bags({"tags": INDICES[None]})["tags"].mul(0).sum().backward()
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
    assert sent == ["Compute", "Compute"]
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


def test_a_collection_takes_more_features_than_a_request_has_calls(lt):
    features = {f"f{i}": "t" for i in range(1030)}
    bags = lt.nn.EmbeddingBagCollection.from_pretrained({"t": WEIGHT}, False, features=features)
    optimizer = lt.optim.SGD(bags.parameters(), lr=2**-10)
    values = dict.fromkeys(features, torch.tensor([[1]]))
    sum(bags(values).values()).sum().backward()
    optimizer.step()
    assert_close(bags["t"].weight.pull()[1], WEIGHT[1] - 1030 / 1024)
    with refused("INDEX_OUT_OF_RANGE", "input", says="feature 'f1028'"):
        bags(values | {"f1028": torch.tensor([[6]])})


@pytest.mark.parametrize("name", ["Embedding", "Linear"])
def test_a_frozen_module_from_anothers_weight_follows_it_and_adds_no_gradient(lt, name):
    policy = lt.nn.Embedding.from_pretrained(torch.zeros(4, 4), freeze=False)
    reference = getattr(lt.nn, name).from_pretrained(policy.weight, freeze=True)
    optimizer = lt.optim.SGD(policy.parameters(), lr=1)
    ids = torch.arange(4)
    (policy(ids) - reference(ids if name == "Embedding" else torch.eye(4))).sum().backward()
    optimizer.step()
    assert reference.weight.pull().tolist() == [[-1] * 4] * 4
    assert lt.nn.Embedding.from_pretrained(policy.weight, freeze=False).weight is policy.weight
    assert lt.nn.Linear.from_pretrained(policy.weight).weight is policy.weight


@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyLoss"), reason="PyTorch lacks it")
@pytest.mark.parametrize("out_features", [(), (2, 3)])
@pytest.mark.parametrize("has_probabilities", [False, True])
def test_the_head_is_pytorchs(lt, out_features, has_probabilities):
    options = {"out_features": out_features, "weight": torch.rand(6), "label_smoothing": 0.1}
    ours, theirs = (
        nn.LinearCrossEntropyLoss(4, 6, bias=True, **options) for nn in (lt.nn, torch.nn)
    )
    assert isinstance(ours, type(theirs))
    assert repr(ours).count(theirs.extra_repr()) == 1
    ours.load_state_dict(theirs.state_dict())
    target = torch.randn(5, 6, *out_features).softmax(1)
    target = target if has_probabilities else target.argmax(1)
    results = []
    for head, optim in [(ours, lt.optim), (theirs, torch.optim)]:
        optimizer = optim.SGD(head.parameters(), lr=1)
        loss = head(X, target)
        loss.backward()
        optimizer.step()
        results.append((loss, head.state_dict()))
    assert_close(*results)
    assert_close(ours.predict(X), theirs.linear(X).view(5, 6, *out_features).argmax(1))


def test_the_heads_old_spellings_name_the_new_ones(lt):
    head = lt.nn.LinearCrossEntropyLoss(4, 6)
    with pytest.raises(AttributeError, match=r"\.linear\.weight"):
        head.weight = lt.nn.Embedding(6, 4).weight
    with pytest.raises(TypeError, match="argument 'weight'"):
        lt.nn.LinearCrossEntropyLoss(4, 6, class_weight=torch.ones(6))
    with refused("INVALID_OPTION", "ignore_index", says="probabilities"):
        lt.nn.LinearCrossEntropyLoss(4, 6, ignore_index=0)(X, torch.rand(5, 6))


def test_a_head_takes_probabilities_for_sequences(lt):
    hidden, target = torch.randn(2, 3, 4), torch.rand(2, 3, 6)
    losses = lt.functional.linear_cross_entropy(hidden, WEIGHT, target, reduction="none")
    assert_close(losses, -((hidden @ WEIGHT.T).log_softmax(-1) * target).sum(-1))


@pytest.mark.parametrize("how", ["to_empty", "assign"])
def test_a_model_built_on_the_meta_device_makes_its_weights_later(client, lt, how):
    def build():
        head = lt.nn.LinearCrossEntropyLoss(4, 6, bias=True, name="head", device=SECOND)
        return torch.nn.Sequential(lt.nn.Embedding(6, 4, padding_idx=0), head)

    with torch.device("meta"):
        model = build().to(torch.bfloat16)
    model[0].requires_grad_(False)
    assert client.list() == []
    assert all(p.is_meta for p in model.parameters())
    saved = {key: torch.ones(p.shape, dtype=p.dtype) for key, p in model.state_dict().items()}
    if how == "assign":
        model.load_state_dict(saved, assign=True)
    else:
        model.to_empty(device="cpu")[0].reset_parameters()
        assert model[0].weight.abs().sum(1).ne(0).tolist() == [False] + [True] * 5
        model.load_state_dict(saved)
    assert_close(model.state_dict(), saved)
    assert [p.requires_grad for p in model.parameters()] == [False, True, True]
    assert (client.get("head.bias").device, len(client.list())) == (SECOND, 3)
    assert lt.nn.Linear(2, 2, device="meta").weight.is_meta
