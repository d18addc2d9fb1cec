"""Tables that are looked up together give what they give apart, to the bit."""

import copy
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import lossd
from harness import FIRST, SECOND, eventually, memory_used, refused

OP = "embedding_bag_collection"
KEYS = ["a", "b", "c"]
IDS, LENGTHS = torch.tensor([1, 8, 2, 0, 4, 4]), torch.tensor([2, 0, 1, 1, 0, 2])


@pytest.fixture
def tables(lt):
    sizes = {"a": (9, 4), "b": (3, 4), "c": (5, 4)}
    return lt.nn.EmbeddingBagCollection(sizes, sparse=True, device=FIRST)


@pytest.fixture
def sent(client, monkeypatch):
    """The calls of each request."""
    requests, make = [], client._request
    monkeypatch.setattr(
        client, "_request", lambda calls, *a, **k: requests.append(calls) or make(calls, *a, **k)
    )
    vars(client).pop("compute_all", None)  # On GPUs, the fixture repeats each call.
    return requests


def by_key(ids=IDS, lengths=LENGTHS):
    each = lengths.view(len(KEYS), -1)
    values = dict(zip(KEYS, ids.split(each.sum(1).tolist()), strict=True))
    return values, dict(zip(KEYS, each, strict=True))


@pytest.mark.parametrize("seed", range(12))
def test_the_op_has_the_bits_of_a_call_for_each_feature(client, seed):
    draw = np.random.default_rng(seed)
    count, bags, width = 1 + seed % 4, draw.choice([1, 33]), draw.choice([1, 7, 80])
    weights = [
        draw.standard_normal((draw.integers(1, 50), width), np.float32) for _ in range(count)
    ]
    lengths = draw.integers(5, size=(count, bags))
    ids = [draw.integers(len(w), size=n) for w, n in zip(weights, lengths.sum(1), strict=True)]
    upstream = draw.standard_normal((count, bags, width), np.float32)
    options = {"mode": ["sum", "sum", "mean"][seed % 3], "padding_idx": [None, -1][seed // 6]}
    named = {f"weight.{i}": weight for i, weight in enumerate(weights)}
    arguments = {"input": np.concatenate(ids), "lengths": lengths, **named}
    order = (1, 0, 2) if seed % 2 else (0, 1, 2)
    joint = client.compute(
        OP,
        arguments,
        options | {"batch_first": seed % 2 == 1},
        wrt=list(named),
        grad_output=upstream.transpose(order),
    )
    for i, weight in enumerate(weights):
        own = {"input": ids[i], "lengths": lengths[i], "weight": weight}
        alone = client.compute(
            "embedding_bag", own, options, wrt=["weight"], grad_output=upstream[i]
        )
        assert joint.output.transpose(order)[i].tobytes() == alone.output.tobytes()
        assert joint.grads[f"weight.{i}"].tobytes() == alone.grads["weight"].tobytes()


def test_the_op_names_the_argument_at_fault(client):
    large, small = np.ones((9, 2), np.float32), np.ones((3, 2), np.float32)
    good = {"input": [8, 2], "lengths": [[1], [1]], "weight.0": large, "weight.1": small}
    for change, reason, argument, says in [
        ({"input": [8, 3]}, "INDEX_OUT_OF_RANGE", "input", "'weight.1' has 3 rows"),
        ({"weight.1": small[:0]}, "INDEX_OUT_OF_RANGE", "input", "'weight.1' has 0 rows"),
        ({"lengths": [[1], [2]]}, "INVALID_OFFSETS", "lengths", "add up to 2"),
        ({"lengths": [[1, 1]]}, "SHAPE_MISMATCH", "lengths", "count the weights"),
        ({"weight.1": small.astype(np.float16)}, "DTYPE_MISMATCH", "weight.1", "each type"),
        ({"weight.1": small[:, :1]}, "SHAPE_MISMATCH", "weight.0", "[V1,2]"),
        (
            {"weight.1": None, "weight.2": small},
            "UNKNOWN_ARGUMENT",
            "weight.2",
            "'weight.1' is missing",
        ),
        ({f"weight.{i}": small for i in range(600)}, "LIMIT_EXCEEDED", "arguments", "602"),
    ]:
        with pytest.raises(lossd.Error) as caught:
            client.compute(OP, good | change)
        assert (caught.value.reason, caught.value.arguments[0]) == (reason, argument)
        assert says in str(caught.value)
        assert len(caught.value.violations) == (
            2 if "weight.2" in change and len(change) == 2 else 1
        )


def random_batch(draw, tables, weighted):
    keys = draw.sample(list(tables.features), draw.randint(1, len(tables.features)))
    lengths = {key: torch.randint(4, (5,)) for key in keys}
    values = {
        key: torch.randint(tables[tables.features[key]].num_embeddings, (int(own.sum()),))
        for key, own in lengths.items()
    }
    weights = {key: torch.rand(len(ids)) for key, ids in values.items()} if weighted else None
    return values, lengths, weights


def look_up_together(draw, tables, values, lengths, weights):
    if draw.random() < 0.5:
        keywords = {"lengths": lengths, "per_sample_weights": weights}
        if draw.random() < 0.5:
            offsets = {key: own.cumsum(0) - own for key, own in keywords.pop("lengths").items()}
            keywords["offsets"] = offsets
    else:
        keywords = {"keys": list(values), "lengths": torch.cat([*lengths.values()])}
        keywords["per_sample_weights"] = weights and torch.cat([*weights.values()])
        values = torch.cat([*values.values()])
    if draw.random() < 0.3:
        values, keywords = tables.prefetch(values, **keywords), {}
    if draw.random() < 0.5:
        return tables(values, **keywords), False
    widths = [tables[tables.features[key]].embedding_dim for key in lengths]
    return dict(
        zip(lengths, tables(values, **keywords, joined=True).split(widths, 1), strict=True)
    ), True


def backward_apart(tables, values, lengths, weights, upstream):
    """One pass for each feature, so that they add in their order."""
    outputs = {}
    for key, grad in upstream.items():
        table = tables[tables.features[key]]
        outputs[key] = table(values[key], None, weights and weights[key], lengths=lengths[key])
        if outputs[key].requires_grad:
            outputs[key].backward(grad)
    return outputs


@pytest.mark.parametrize("seed", range(16))
def test_a_collection_trains_as_its_tables_do_apart(lt, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    sizes = {name: (draw.randint(2, 40), draw.choice([4, 4, 4, 19])) for name in "abcde"}
    keywords = {"mode": draw.choice(["sum", "sum", "mean"]), "padding_idx": draw.choice([None, -1])}
    keywords |= {"sparse": seed % 2 == 0, "seed": seed, "features": {"x": "a", "y": "a"}}
    ours, theirs = (lt.nn.EmbeddingBagCollection(sizes, device=FIRST, **keywords) for _ in "12")
    for tables in (ours, theirs):
        tables["c"].requires_grad_(seed % 3 > 0)
        if seed % 4 == 0:
            tables["d"].shard()
    kind = [lt.optim.RowwiseAdagrad, lt.optim.AdamW, lt.optim.SGD][seed % 3]
    optimizers = [kind(tables.parameters(), lr=0.1) for tables in (ours, theirs)]
    for _ in range(3):
        for _ in range(draw.randint(1, 3)):
            batch = random_batch(draw, ours, keywords["mode"] == "sum" and draw.random() < 0.5)
            bags, is_joined = look_up_together(draw, ours, *batch)
            used = [key for key in bags if is_joined or draw.random() < 0.8]
            upstream = {key: torch.randn_like(bags[key]) for key in used}
            tracked = [key for key in used if bags[key].requires_grad]
            torch.autograd.backward([bags[k] for k in tracked], [upstream[k] for k in tracked])
            alone = backward_apart(theirs, *batch, upstream)
            assert all(bags[key].equal(alone[key]) for key in used)
            if draw.random() < 0.3:
                for tables in (ours, theirs):
                    torch.nn.utils.clip_grad_norm_(tables.parameters(), 0.5)
            if draw.random() < 0.2:
                where = draw.choice([FIRST, SECOND])
                ours["b"].place(where), theirs["b"].place(where)
        for optimizer in optimizers:
            optimizer.step()
        norms = [
            [p.grad is not None and p.grad.norm() for p in t.parameters()] for t in (ours, theirs)
        ]
        assert norms[0] == norms[1]
        for optimizer in optimizers:
            optimizer.zero_grad()
        assert_close(dict(ours.state_dict()), dict(theirs.state_dict()), rtol=0, atol=0)


def test_tables_of_one_kind_take_one_call_each_way(lt, tables, sent):
    optimizer = lt.optim.SGD(tables.parameters(), lr=1)
    values, lengths = by_key()
    tables(IDS, keys=KEYS, lengths=LENGTHS, joined=True).sum().backward()
    sum(tables(values, lengths=lengths).values()).sum().backward()
    optimizer.step()
    assert [[call.op for call in calls] for calls in sent] == [[OP]] * 4


def test_prefetched_ids_travel_once_and_are_freed_with_their_batch(client, lt, tables, sent):
    optimizer = lt.optim.SGD(tables.parameters(), lr=1)
    batch = tables.prefetch(IDS, keys=KEYS, lengths=LENGTHS)
    tables["a"].weight.push(torch.ones(9, 4))
    bags = tables(batch, joined=True)
    assert bags[0, :4].tolist() == [2] * 4
    bags.sum().backward()
    optimizer.step()
    given = [lossd.on(None, v).value for calls in sent for v in calls[0].arguments.values()]
    assert all(isinstance(value, lossd.Resident) for value in given)
    ids = given[0]._twin()
    del batch, bags, given, sent[:]

    def is_gone():
        try:
            ids.refresh()
        except lossd.Error:
            return True
        return False

    eventually(is_gone)


def test_a_prefetched_batch_outlasts_a_move_of_its_tables(tables):
    batch = tables.prefetch(IDS, keys=KEYS, lengths=LENGTHS)
    expected = tables(batch)
    assert_close(tables.place(SECOND)(batch), expected, rtol=0, atol=0)


def test_a_features_bags_are_a_tensor_of_their_own(tables):
    bags = tables(IDS, keys=KEYS, lengths=LENGTHS)
    assert all(each.is_contiguous() for each in bags.values())
    bags["b"].mul_(3).sum().backward()
    assert tables["a"].weight.grad is None
    assert tables["b"].weight.grad.is_sparse
    assert tables["b"].weight.grad.to_dense()[:, 0].tolist() == [3, 0, 3]


def test_learned_weights_of_ids_get_their_gradients(tables):
    values, lengths = by_key()
    jagged = torch.rand(6, requires_grad=True)
    apart = {key: each.detach().requires_grad_() for key, each in by_key(jagged)[0].items()}
    tables(IDS, keys=KEYS, lengths=LENGTHS, per_sample_weights=jagged)["c"].sum().backward()
    tables(values, lengths=lengths, per_sample_weights=apart)["c"].sum().backward()
    assert jagged.grad.tolist() == [0] * 4 + apart["c"].grad.tolist()
    assert apart["a"].grad is None


def test_one_features_bad_bags_do_not_hide_behind_anothers(tables):
    values = dict.fromkeys("ab", torch.tensor([0, 1, 2]))
    with refused("INVALID_OFFSETS", "lengths", says="feature 'a'"):
        tables(values, lengths={"a": torch.tensor([2, 2]), "b": torch.tensor([1, 1])})
    with refused("INVALID_OFFSETS", "offsets", says="feature 'b'"):
        tables(values, offsets={"a": torch.tensor([0, 2]), "b": torch.tensor([1, 2])})


def test_a_jagged_batch_is_refused_by_the_name_of_what_is_wrong(tables):
    good = {"values": IDS, "keys": KEYS, "lengths": LENGTHS}
    for change, reason, argument, says in [
        ({"values": IDS + 1}, "INDEX_OUT_OF_RANGE", "input", "feature 'a'"),
        ({"values": IDS[1:]}, "INVALID_OFFSETS", "lengths", "add up to 5"),
        ({"keys": None}, "INVALID_VALUE", "keys", "must list"),
        ({"keys": ["a", "a", "b"]}, "INVALID_VALUE", "keys", "each once"),
        ({"keys": ["a", "b", "z"]}, "UNKNOWN_ARGUMENT", "keys", "'z'"),
        ({"keys": set(KEYS)}, "INVALID_VALUE", "keys", "in order"),
        ({"values": [IDS, IDS]}, "MALFORMED_TENSOR", "values", "torch.cat"),
        ({"lengths": [3, -1, 1, 1, 0, 2]}, "INVALID_OFFSETS", "lengths", "at least 0"),
        ({"lengths": LENGTHS[1:]}, "SHAPE_MISMATCH", "lengths", "3 keys"),
        ({"lengths": None}, "SHAPE_MISMATCH", "values", "pass 'lengths'"),
        ({"offsets": LENGTHS}, "UNKNOWN_ARGUMENT", "offsets", "offsets.diff()"),
        ({"per_sample_weights": torch.ones(2)}, "SHAPE_MISMATCH", "per_sample_weights", "[6]"),
    ]:
        with refused(reason, argument, says=says):
            tables(**good | change)


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("how", ["place", "shard"])
def test_tables_may_move_between_the_two_passes(lt, tables, how, joined):
    twin = copy.deepcopy(tables)
    optimizer = lt.optim.SGD([*tables.parameters(), *twin.parameters()], lr=1)
    weights = [torch.arange(6.0).requires_grad_(joined) for _ in range(2)]
    for each, own in zip((tables, twin), weights, strict=True):
        batch = each.prefetch(IDS, keys=KEYS, lengths=LENGTHS, per_sample_weights=own)
        bags = each(batch, joined=joined)
        if each is tables:
            each["b"].place(SECOND) if how == "place" else each.shard()
        (bags if joined else bags["a"] + bags["b"]).square().sum().backward()
    optimizer.step()
    assert_close(dict(tables.state_dict()), dict(twin.state_dict()), rtol=0, atol=0)
    assert_close(weights[0].grad, weights[1].grad, rtol=0, atol=0)


def test_one_tables_step_leaves_anothers_backward_pass_alone(lt, tables):
    first, second = (lt.optim.SGD(tables[key].parameters(), lr=1) for key in "ab")
    before = tables["b"].weight.pull()
    bags = tables(IDS, keys=KEYS, lengths=LENGTHS, per_sample_weights=torch.full((6,), 2.0))
    bags["a"].sum().backward(retain_graph=True)
    first.step()
    bags["b"].sum().backward()
    second.step()
    assert_close(before - tables["b"].weight.pull(), torch.tensor([[2.0], [0], [2]]).expand(3, 4))


def test_a_gradient_does_not_keep_the_bags_of_unused_features(client, lt):
    keys = [str(number) for number in range(10)]
    tables = lt.nn.EmbeddingBagCollection(dict.fromkeys(keys, (100, 64)), sparse=True, device=FIRST)
    optimizer = lt.optim.SGD(tables.parameters())
    for key in keys:
        tables(torch.randint(100, (10, 1024, 1)), keys=keys)[key].sum().backward()
    assert memory_used(client) < 1 << 20  # One pass's bags take 2.5 MiB.
    optimizer.step()


def test_a_batch_whose_upload_failed_or_went_elsewhere_is_sent_again(
    client, lt, tables, monkeypatch
):
    expected = tables(IDS, keys=KEYS, lengths=LENGTHS)
    other = lt.nn.EmbeddingBagCollection(dict.fromkeys(KEYS, (9, 4)), device=SECOND)
    assert_close(tables(other.prefetch(IDS, keys=KEYS, lengths=LENGTHS)), expected)
    monkeypatch.setattr(client, "put", lambda *_, **__: client.get("absent"))
    assert_close(tables(tables.prefetch(IDS, keys=KEYS, lengths=LENGTHS)), expected)


@pytest.mark.parametrize("sparse", [False, True])
def test_the_function_takes_local_weights(lt, sparse):
    ids = torch.randint(3, (2, 4, 3))
    weights = [torch.randn(rows, 5, requires_grad=True) for rows in (3, 9)]
    ours = lt.functional.embedding_bag_collection(ids, weights, sparse=sparse)
    theirs = torch.stack([*map(torch.nn.functional.embedding_bag, ids, weights)], 1)
    assert_close(ours, theirs)
    grads = [torch.autograd.grad(each.square().sum(), weights) for each in (ours, theirs)]
    assert [grad.is_sparse for grad in grads[0]] == [sparse] * 2
    assert_close([grad.to_dense() for grad in grads[0]], grads[1])
