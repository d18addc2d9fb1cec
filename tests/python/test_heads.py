"""The fused heads: accuracy, extras, edge values and errors."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

import lossd
from accuracy import in_lossd, in_torch, normal
from harness import FIRST, Server, bits, eventually, memory_used, refused

# Rows, width and classes.
SHAPES = [
    ((), 5, 7),
    ((6,), 1, 129),
    ((2, 3), 33, 1025),
    ((1100,), 8, 10),
    ((2048,), 3, 5),
    ((3500,), 2, 3),
    ((3,), 1030, 9),
    ((4,), 16, 50_257),
]
REDUCTIONS = ["none", "mean", "sum"]
HEAD = ["input", "linear_weight", "linear_bias"]
HEADS = ["input", "linear_weight", "teacher_input", "teacher_weight"]


def head(rows, width, classes):
    random = np.random.default_rng(classes)
    labels = np.asarray(random.integers(classes, size=rows))
    labels.reshape(-1)[1:2] = -100
    return {
        "input": normal(random, *rows, width),
        "linear_weight": normal(random, classes, width, scale=2 / width**0.5),
        "linear_bias": normal(random, classes),
        "target": labels,
    }


def heads(rows, width, classes):
    student, teacher = head(rows, width, classes), head(rows, width + 3, classes)
    values = [side[name] for side in (student, teacher) for name in HEAD[:2]]
    return {**dict(zip(HEADS, values, strict=True)), "mask": np.asarray(student["target"] >= 0)}


def grad_output(reduction, rows):
    return normal(np.random.default_rng(0), *(rows if reduction == "none" else ()))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_linear_cross_entropy_is_linear_and_then_cross_entropy(client, shape):
    """Those two are held to float64 by their own tests."""
    rows, width, classes = shape
    for reduction, smoothing, weighted in itertools.product(REDUCTIONS, [0.0, 0.1], [False, True]):
        arguments = head(*shape)
        weight = {"weight": np.linspace(0.5, 2, classes, dtype=np.float32)} if weighted else {}
        options = {"reduction": reduction, "label_smoothing": smoothing}
        upstream = grad_output(reduction, rows)
        fused = client.compute(
            "linear_cross_entropy", {**arguments, **weight}, options, wrt=HEAD, grad_output=upstream
        )

        layer = {
            "input": arguments["input"].reshape(-1, width),
            "weight": arguments["linear_weight"],
            "bias": arguments["linear_bias"],
        }
        logits = client.compute("linear", layer).output
        labelled = {"input": logits, "target": arguments["target"].reshape(-1), **weight}
        upstream = upstream.reshape(-1) if reduction == "none" else upstream
        loss = client.compute(
            "cross_entropy", labelled, options, wrt=["input"], grad_output=upstream
        )
        back = client.compute(
            "linear", layer, wrt=list(layer), grad_output=loss.grads["input"]
        ).grads
        assert fused.output.tobytes() == loss.output.tobytes()
        assert fused.grads["input"].tobytes() == back["input"].tobytes()
        assert fused.extras["correct"] == loss.extras["correct"]
        predicted = np.where(arguments["target"] < 0, -1, logits.argmax(1).reshape(rows))
        np.testing.assert_array_equal(fused.extras["prediction"], predicted, strict=True)
        assert fused.grads["linear_bias"].tobytes() == back["bias"].tobytes()
        # Past 1,024 rows, the fused chain is longer than a segment.
        allowed = 0 if len(logits) <= 1024 else 1e-5 * np.abs(back["weight"]).max()
        np.testing.assert_allclose(
            fused.grads["linear_weight"], back["weight"], rtol=0, atol=allowed
        )


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_heads_against_float64(client, shape):
    for reduction, temperature in itertools.product(REDUCTIONS, [1.0, 3.0]):
        upstream = grad_output(reduction, shape[0])
        options = {"reduction": reduction, "temperature": temperature}
        for call in (
            ("linear_kl_div", heads(*shape), options, HEADS, upstream),
            ("linear_cross_entropy", head(*shape), {"reduction": reduction}, HEAD, upstream),
        ):
            exact = in_torch(*call, torch.float64)
            for name, ours in in_lossd(client, *call).items():
                assert np.abs(ours - exact[name]).max() <= 1e-5 * np.abs(exact[name]).max(), name


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize(
    ("op", "make", "wrt"), [("linear_cross_entropy", head, HEAD), ("linear_kl_div", heads, HEADS)]
)
def test_a_16_bit_gradient_is_the_float32_one_rounded_once(client, op, make, wrt, dtype):
    arguments = make((2500,), 8, 10)
    narrow = {**arguments, **{name: arguments[name].astype(dtype) for name in wrt}}
    wide = {**arguments, **{name: narrow[name].astype(np.float32) for name in wrt}}
    expected, actual = (
        in_lossd(client, op, a, {"reduction": "sum"}, wrt, None) for a in (wide, narrow)
    )
    assert actual.pop("output") == expected["output"]
    for name, grad in actual.items():
        assert grad.tobytes() == expected[name].astype(dtype).tobytes()


@pytest.mark.parametrize(
    ("op", "make", "wrt"), [("linear_cross_entropy", head, HEAD), ("linear_kl_div", heads, HEADS)]
)
def test_an_ignored_row_changes_nothing_whatever_it_holds(client, op, make, wrt):
    arguments = make((5,), 4, 9)
    clean = client.compute(op, arguments, wrt=wrt)
    for name in {"input", "teacher_input"} & set(arguments):
        arguments[name][1, :3] = [np.nan, np.inf, -np.inf]
    spoilt = client.compute(op, arguments, wrt=wrt)
    assert bits(spoilt) == bits(clean)
    assert clean.extras["denominator"] == 4
    assert not clean.grads["input"][1].any()


@pytest.mark.parametrize(
    ("op", "make", "wrt"), [("linear_cross_entropy", head, HEAD), ("linear_kl_div", heads, HEADS)]
)
def test_no_rows_give_no_loss_and_zero_gradients(client, op, make, wrt):
    result = client.compute(op, make((0, 3), 4, 9), wrt=wrt)
    assert result.output == 0
    assert result.grads["linear_weight"].shape == (9, 4)
    assert not any(grad.any() for grad in result.grads.values())


def test_a_student_that_is_its_teacher_has_exactly_no_loss_and_no_gradient(client):
    arguments = heads((7,), 16, 3000)
    arguments.update(teacher_input=arguments["input"], teacher_weight=arguments["linear_weight"])
    result = client.compute("linear_kl_div", arguments, {"temperature": 3}, wrt=HEADS)
    assert not any(array.any() for array in (result.output, *result.grads.values()))


def test_a_class_that_the_teacher_rules_out_adds_nothing_and_one_that_the_student_does_is_infinite(
    client,
):
    def loss(student, teacher):
        arguments = dict(zip(HEADS, ([1.0], student, [1.0], teacher), strict=True))
        return client.compute("linear_kl_div", arguments).output

    even, narrow = [[0.0], [0.0]], [[0.0], [-np.inf]]
    assert loss(narrow, narrow) == 0
    assert loss(even, narrow) == pytest.approx(np.log(2))
    assert loss(narrow, even) == np.inf


ONE, TWO = head((5,), 4, 9), heads((5,), 4, 9)


@pytest.mark.parametrize(
    ("op", "arguments", "blame", "says"),
    [
        (
            "linear_cross_entropy",
            {**ONE, "linear_weight": ONE["linear_weight"].T, "linear_bias": None},
            "SHAPE_MISMATCH input linear_weight",
            "transpose 'linear_weight'",
        ),
        (
            "linear_cross_entropy",
            {**ONE, "target": [0, 9, 0, 0, 0]},
            "INDEX_OUT_OF_RANGE target",
            "'linear_weight' has 9 classes",
        ),
        ("linear_cross_entropy", {**ONE, "target": [0] * 4}, "SHAPE_MISMATCH input target", "[5]"),
        (
            "linear_cross_entropy",
            {**ONE, "linear_weight": None, "weight": ONE["linear_weight"]},
            "MISSING_ARGUMENT linear_weight",
            "'weight' scales",
        ),
        (
            "linear_kl_div",
            {**TWO, "teacher_weight": TWO["teacher_weight"][:8]},
            "SHAPE_MISMATCH linear_weight teacher_weight",
            "[9,7]",
        ),
        (
            "linear_kl_div",
            {**TWO, "mask": ONE["target"] * 0 - 100},
            "INVALID_VALUE mask",
            "labels != ignore_index",
        ),
        ("linear_kl_div", {**TWO, "mask": np.ones(5, np.float32)}, "DTYPE_MISMATCH mask", "bool"),
    ],
)
def test_errors(client, op, arguments, blame, says):
    with refused(*blame.split(), says=says):
        client.compute(op, arguments)


def test_a_row_that_cannot_fit_is_refused_with_the_limit_that_would_do(client):
    weight = client.create(None, (40_000_000, 0))
    arguments = {"input": np.ones((1, 0), np.float32), "linear_weight": weight, "target": [0]}
    with refused("LIMIT_EXCEEDED", "max_workspace_bytes", "linear_weight") as caught:
        client.compute("linear_cross_entropy", arguments, {"max_workspace_bytes": 1000})
    least = int(caught.value.violations[0].expected.removeprefix("at least "))
    assert least < 1 << 20  # Though the row's logits are 160 MB.
    with refused("LIMIT_EXCEEDED", "max_workspace_bytes", "linear_weight"):
        client.compute("linear_cross_entropy", arguments, {"max_workspace_bytes": least - 1})


@pytest.mark.parametrize(
    ("op", "arguments", "name"),
    [
        (
            "linear",
            {"input": ONE["input"], "weight": ONE["linear_weight"], "bias": ONE["linear_bias"]},
            "weight",
        ),
        ("linear_cross_entropy", ONE, "linear_weight"),
        ("linear_kl_div", TWO, "linear_weight"),
        ("linear_kl_div", TWO, "teacher_weight"),
    ],
)
def test_a_transposed_weight_gets_that_fix_and_no_other(client, op, arguments, name):
    with pytest.raises(lossd.Error) as caught:
        client.compute(op, {**arguments, name: arguments[name].T})
    assert all(v.fix.startswith(f"transpose '{name}'") for v in caught.value.violations)
    assert str(caught.value).count("Fix: ") == 1


def test_a_student_near_its_teacher_has_a_small_absolute_error_and_no_negative_loss(client):
    arguments = heads((200,), 16, 5000)
    for noise in (1e-2, 1e-4):
        near = arguments["input"] + normal(np.random.default_rng(0), 200, 16, scale=noise)
        arguments.update(teacher_input=near, teacher_weight=arguments["linear_weight"])
        call = (
            "linear_kl_div",
            arguments,
            {"reduction": "none"},
            ["input"],
            np.ones(200, np.float32),
        )
        ours = in_lossd(client, *call)["output"]
        assert ours.min() >= 0
        assert np.abs(ours - in_torch(*call, torch.float64)["output"]).max() <= 1e-6


def test_a_limit_beyond_the_devices_memory_is_blamed(client):
    arguments = {
        "input": np.ones((1000, 0), np.float32),
        "linear_weight": np.ones((1_000_000, 0), np.float32),
        "target": [0] * 1000,
    }
    with refused("OUT_OF_MEMORY", "max_workspace_bytes", says="lower 'max_workspace_bytes'"):
        client.compute(
            "linear_cross_entropy", arguments, {"max_workspace_bytes": 1 << 40}, wrt=["input"]
        )


@pytest.mark.once
def test_the_default_workspace_shrinks_to_fit_the_device_with_the_same_bits(client):
    chance = np.random.default_rng(0)
    arguments = {
        "input": chance.normal(size=(256, 8)).astype(np.float32),
        "linear_weight": chance.normal(size=(50_000, 8)).astype(np.float32),
        "target": chance.integers(50_000, size=256),
    }
    call = {"op": "linear_cross_entropy", "arguments": arguments, "wrt": ["input", "linear_weight"]}
    with Server("--memory_limit=16MiB") as server, server.connect() as small:
        for options in ({}, {"max_workspace_bytes": None}):
            assert bits(small.compute(**call, options=options)) == bits(client.compute(**call))


@pytest.mark.once
def test_other_calls_take_turns_with_a_long_head(server, client):
    arguments = {
        "input": np.ones((10_000_000, 0), np.float32),
        "linear_weight": np.ones((1_000_000, 0), np.float32),
        "target": client.create(None, 10_000_000, dtype="uint8", device=FIRST),
    }
    with server.connect(timeout=4) as other:
        long = other.compute_async(
            "linear_cross_entropy", arguments, {"max_workspace_bytes": 16 << 20}
        )
        eventually(lambda: client.describe().devices[FIRST].active_calls == 1)
        for _ in range(5):
            client.compute("lengths_to_offsets", {"lengths": [1]}, device=FIRST)
        assert not long.done()
        assert long.exception().reason == "DEADLINE_EXCEEDED"


def test_a_head_stops_when_its_client_gives_up(server, client):
    """It would run for hours."""
    rows = 10_000_000
    arguments = {
        "input": np.ones((rows, 0), np.float32),
        "linear_weight": np.ones((1_000_000, 0), np.float32),
        "target": client.create(None, rows, dtype="uint8"),
    }
    with server.connect(timeout=2) as hasty, refused("DEADLINE_EXCEEDED"):
        hasty.compute("linear_cross_entropy", arguments, {"max_workspace_bytes": 16 << 20})
    eventually(lambda: memory_used(client) == rows, seconds=60)
