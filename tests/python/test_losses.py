"""The elementwise, picked and triplet losses: accuracy, edge values and errors."""

import itertools
import math

import numpy as np
import pytest
import torch

from accuracy import SIZES, check_beside_pytorch, in_lossd, in_torch, normal
from harness import refused

BCE = "binary_cross_entropy_with_logits"
REDUCTIONS = ["none", "mean", "sum"]
TRIPLET = ["anchor", "positive", "negative"]
INF, NAN = math.inf, math.nan


def floats(values):
    return np.array(values, np.float32)


def uniform(random, *shape):
    return np.asarray(random.random(shape), np.float32)


def upstream(random, reduction, *shape):
    return normal(random, *(shape if reduction == "none" else ()))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("op", ["mse_loss", "l1_loss", "huber_loss"])
def test_errors_against_float64(client, op, size):
    random = np.random.default_rng(size)
    for reduction, weighted in itertools.product(REDUCTIONS, [False, True]):
        arguments = {"input": normal(random, 3, size, scale=2), "target": normal(random, 3, size)}
        if weighted:
            arguments["weight"] = uniform(random, 3, size)
        options = {"reduction": reduction, **({"delta": 1.5} if op == "huber_loss" else {})}
        check_beside_pytorch(
            client,
            (op, arguments, options, ["input", "target"], upstream(random, reduction, 3, size)),
            {},
        )


@pytest.mark.parametrize("size", [1, 7, 129, 1025])
def test_binary_cross_entropy_with_every_broadcast_against_float64(client, size):
    random = np.random.default_rng(size)
    shape = (2, 3, 1, size)
    shapes = [None, (), (size,), (3, 1, 1), (2, 1, 1, size), (2, 3, 1, 1), (1, 3, 1, size), shape]
    for (weight, pos_weight), reduction in zip(
        itertools.product(shapes, repeat=2), itertools.cycle(REDUCTIONS)
    ):
        arguments = {"input": normal(random, *shape, scale=5), "target": uniform(random, *shape)}
        for name, own in [("weight", weight), ("pos_weight", pos_weight)]:
            if own is not None:
                arguments[name] = np.asarray(2 * uniform(random, *own))
        grad_output = upstream(random, reduction, *shape)
        call = BCE, arguments, {"reduction": reduction}, ["input", "target"], grad_output
        # The gradient is a difference of two terms of up to this size.
        check_beside_pytorch(
            client,
            call,
            {"input": np.abs(grad_output).max() / (math.prod(shape) if reduction == "mean" else 1)},
        )


def test_a_confident_right_logit_keeps_its_small_loss_and_gradient(client):
    logits = np.linspace(-80, 80, 1601, dtype=np.float32)
    arguments = {"input": logits, "target": floats(logits > 0)}
    result = client.compute(BCE, arguments, {"reduction": "none"}, wrt=["input", "target"])
    odds = np.exp(-np.abs(logits.astype(np.float64)))
    np.testing.assert_allclose(result.output, np.log1p(odds), rtol=3e-7)
    np.testing.assert_allclose(np.abs(result.grads["input"]), odds / (1 + odds), rtol=3e-7)
    np.testing.assert_array_equal(result.grads["target"], -logits)


@pytest.mark.parametrize("classes", SIZES)
def test_nll_loss_against_float64(client, classes):
    random = np.random.default_rng(classes)
    for rows, reduction in itertools.product([(), (6,), (2, 3)], REDUCTIONS):
        labels = np.asarray(random.integers(classes, size=rows))
        labels.reshape(-1)[1:2] = -100
        arguments = {
            "input": -uniform(random, *rows[:1], classes, *rows[1:]),
            "target": labels,
            "weight": uniform(random, classes),
        }
        check_beside_pytorch(
            client,
            (
                "nll_loss",
                arguments,
                {"reduction": reduction},
                ["input"],
                upstream(random, reduction, *rows),
            ),
            {},
        )


@pytest.mark.parametrize("width", SIZES)
def test_triplets_against_float64(client, width):
    random = np.random.default_rng(width)
    for p, swap, reduction in itertools.product([1, 2, INF], [False, True], REDUCTIONS):
        arguments = {name: normal(random, 2, 3, width) for name in TRIPLET}
        options = {"p": p, "swap": swap, "reduction": reduction}
        call = "triplet_margin_loss", arguments, options, TRIPLET, upstream(random, reduction, 2, 3)
        # The loss is a difference of distances, and a gradient one of slopes of up to 1.
        distance = np.linalg.norm(arguments["anchor"] - arguments["negative"], p, axis=-1).max()
        slope = np.abs(call[-1]).max() / (width**0.5 if p == 2 else 1)
        check_beside_pytorch(
            client,
            call,
            {
                "output": distance * (6 if reduction == "sum" else 1),
                **dict.fromkeys(TRIPLET, slope),
            },
        )


@pytest.mark.parametrize("p", [1, 2, INF])
def test_triplets_with_ties_and_zero_distances_have_pytorchs_gradients(client, p):
    random = np.random.default_rng(0)
    arguments = {name: floats(random.integers(-1, 2, (300, 3))) for name in TRIPLET}
    options = {"p": p, "swap": True, "eps": 0, "reduction": "none"}
    call = "triplet_margin_loss", arguments, options, TRIPLET, np.ones(300, np.float32)
    # Exactly at the margin, lossd takes the slope from beyond it, and PyTorch that from within.
    exact = in_torch(call[0], arguments, {**options, "margin": 1 + 1e-12}, *call[3:], torch.float64)
    for name, ours in in_lossd(client, *call).items():
        np.testing.assert_allclose(ours, exact[name], atol=1e-6)


@pytest.mark.parametrize(("count", "width"), [(2, 1), (9, 7), (64, 129), (130, 16), (8, 9000)])
def test_batch_hard_triplets_against_float64(client, count, width):
    random = np.random.default_rng(count)
    for labels, reduction in itertools.product([2, 8], REDUCTIONS):
        arguments = {
            "input": normal(random, count, width),
            "target": random.permutation(count) % labels,
        }
        options = {"reduction": reduction, "margin": 0.5}
        call = (
            "batch_hard_triplet_loss",
            arguments,
            options,
            ["input"],
            upstream(random, reduction, count),
        )
        check_beside_pytorch(
            client, call, {"output": (2 * width) ** 0.5 * (count if reduction == "sum" else 1)}
        )


@pytest.mark.parametrize(
    ("labels", "loss"),
    [
        ([1, 1, 0, 0], 0),
        ([1, 0, 1, 0], 1.7142),
        (np.array([2**63 + 1, 2**63 + 2] * 2, np.uint64), 1.7142),
        ([-100, 7, -100, 7], 1.7142),
    ],
)
def test_batch_hard_triplets_of_coinciding_rows(client, labels, loss):
    rows = floats([[1, 1], [1, 1], [0, 0], [0, 0]])
    result = client.compute(
        "batch_hard_triplet_loss", {"input": rows, "target": labels}, wrt=["input"]
    )
    assert result.output == pytest.approx(loss, abs=5e-5)
    slope = math.sqrt(2) / 4 if loss else 0  # The clamped distance to the negative has none.
    np.testing.assert_allclose(result.grads["input"], slope * (2 * rows - 1), rtol=1e-6)


@pytest.mark.parametrize(
    ("op", "arguments", "expected"),
    [
        (
            "mse_loss",
            {"input": [INF, NAN, INF], "target": [0.0, 0, 0], "weight": [0.0, 0, 1]},
            [0, NAN, INF],
        ),
        ("l1_loss", {"input": [-INF, NAN, 1], "target": [0.0, 0, 1]}, [INF, NAN, 0]),
        ("huber_loss", {"input": [-INF, NAN, 1e30], "target": [0.0, 0, 0]}, [INF, NAN, 1e30]),
        (BCE, {"input": [-INF, NAN, 0], "target": [1, 1, NAN], "pos_weight": 0.0}, [0, NAN, NAN]),
        (
            "nll_loss",
            {
                "input": [[-INF, 0], [0, -INF], [NAN, NAN]],
                "target": [0, 1, -100],
                "weight": [0.0, 1],
            },
            [0, INF, 0],
        ),
        (
            "triplet_margin_loss",
            {
                "anchor": [[0.0], [0], [NAN]],
                "positive": [[INF], [0], [0]],
                "negative": [[0], [INF], [9]],
            },
            [INF, 0, NAN],
        ),
        ("batch_hard_triplet_loss", {"input": [[0], [NAN], [9]], "target": [0, 1, 2]}, [NAN] * 3),
    ],
)
def test_edge_values(client, op, arguments, expected):
    np.testing.assert_array_equal(
        client.compute(op, arguments, {"reduction": "none"}).output, floats(expected)
    )


@pytest.mark.parametrize("p", [1, 2, INF])
def test_a_nan_reaches_a_triplets_loss_and_gradients_in_every_norm(client, p):
    arguments = {"anchor": [1.0, 2], "positive": [0.0, 0], "negative": [NAN, 50]}
    result = client.compute("triplet_margin_loss", arguments, {"p": p}, wrt=TRIPLET)
    assert np.isnan(result.output)
    assert all(np.isnan(grad).any() for grad in result.grads.values())


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        *(
            (op, {"input": (0, 3), "target": (0, 3)})
            for op in (BCE, "mse_loss", "l1_loss", "huber_loss")
        ),
        ("mse_loss", {"input": (2,), "target": (2,), "weight": (2,)}),
        ("triplet_margin_loss", dict.fromkeys(TRIPLET, (0, 3))),
    ],
)
def test_a_mean_over_nothing_or_over_no_weight_is_zero(client, op, shapes):
    arguments = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    result = client.compute(op, arguments, wrt=list(arguments)[:1])
    assert result.output == 0
    assert not any(grad.any() for grad in result.grads.values())


ROWS = np.ones((4, 3), np.float32)
PAIR = {"input": ROWS, "target": ROWS}


@pytest.mark.parametrize(
    ("op", "arguments", "options", "blame", "says"),
    [
        (
            BCE,
            {**PAIR, "pos_weight": ROWS[:, 0]},
            {},
            "SHAPE_MISMATCH pos_weight input",
            "broadcasts to [4,3]",
        ),
        (BCE, {**PAIR, "weight": ROWS[None]}, {}, "SHAPE_MISMATCH weight input", "[1,4,3]"),
        (BCE, {**PAIR, "target": ROWS.astype(int)}, {}, "DTYPE_MISMATCH target", "float32"),
        (BCE, {**PAIR, "target": -ROWS}, {}, "INVALID_VALUE target", "-1 and 1"),
        (BCE, {**PAIR, "target": 1.02 * ROWS}, {}, "INVALID_VALUE target", "'target'[0,0] is 1.02"),
        ("l1_loss", {**PAIR, "weight": ROWS[0]}, {}, "SHAPE_MISMATCH weight input", "[4,3]"),
        ("huber_loss", PAIR, {"delta": 0}, "INVALID_OPTION delta", "from 1e-30"),
        ("nll_loss", PAIR, {}, "DTYPE_MISMATCH target", "argmax"),
        (
            "nll_loss",
            {"input": ROWS, "target": [1, 2, 3, 1]},
            {},
            "INDEX_OUT_OF_RANGE target",
            "count from 1",
        ),
        (
            "triplet_margin_loss",
            dict.fromkeys(TRIPLET, ROWS),
            {"p": 3},
            "INVALID_OPTION p",
            "1, 2 or infinity",
        ),
        (
            "triplet_margin_loss",
            {**dict.fromkeys(TRIPLET, ROWS), "negative": ROWS[:1]},
            {},
            "SHAPE_MISMATCH anchor negative",
            "[4,3]",
        ),
        (
            "batch_hard_triplet_loss",
            {"input": ROWS, "target": [5] * 4},
            {},
            "INVALID_VALUE target",
            "every label in 'target' is 5",
        ),
        (
            "batch_hard_triplet_loss",
            {"input": ROWS[:1], "target": [0]},
            {},
            "INVALID_VALUE target",
            "several labels",
        ),
    ],
)
def test_errors(client, op, arguments, options, blame, says):
    with refused(*blame.split(), says=says):
        client.compute(op, arguments, options)


def test_targets_that_overshoot_a_little_are_taken(client):
    assert np.isfinite(client.compute(BCE, {"input": [1.0, 1], "target": [-0.01, 1.01]}).output)


def test_no_weight_at_all_gives_no_gradient_even_against_an_infinity(client):
    arguments = {"input": [INF, 1], "target": [0.0, 0], "weight": [0.0, 0]}
    assert client.compute("mse_loss", arguments, wrt=["input"]).grads["input"].tolist() == [0, 0]


def test_too_many_pairs_are_blamed_on_the_rows(client):
    arguments = {"input": np.ones((100_000, 1), np.float32), "target": np.arange(100_000)}
    with refused("OUT_OF_MEMORY", "input", says="each pair"):
        client.compute("batch_hard_triplet_loss", arguments)
