"""`precision`: the bits of docs/precision.md, whatever computes them."""

import ml_dtypes
import numpy as np
import pytest
import torch

import exact
import lossd
from exact import F32
from harness import SIMULATOR, Server, bits, environment

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

PRECISIONS = pytest.mark.parametrize("precision", ["high", "medium"])
BF16 = ml_dtypes.bfloat16
HEAD_GRADIENTS = ["input", "linear_weight", "linear_bias"]


def floats(seed, *shape, dtype=F32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_same(ours, theirs):
    theirs = np.where(np.isnan(theirs), np.nan, theirs).astype(ours.dtype)
    np.testing.assert_array_equal(ours.astype(F32), theirs.astype(F32))
    assert ours.tobytes() == theirs.tobytes()


def awkward_rows(width):
    """At the bound, zero, with an outlier, tiny, huge, and not finite."""
    rows = np.ones((12, width), F32)
    rows[1, width // 2 :] = -1
    rows[2], rows[3] = np.eye(1, width), np.eye(1, width) + 1 / 256
    rows[4], rows[5], rows[6] = 0, 1e-42, -3e38
    rows[7:] = floats(0, 5, width)
    rows[7:11, -1] = 1e6, np.inf, -np.inf, np.nan
    return rows


def head(rows, width, classes, dtype=F32):
    random = np.random.default_rng(rows)
    target = (random.zipf(1.3, rows) * 1000) % classes  # Many rows share a target.
    return {
        "input": floats(1, rows, width, dtype=dtype),
        "linear_weight": floats(2, classes, width, dtype=dtype),
        "linear_bias": floats(3, classes, dtype=dtype),
        "target": np.where(random.random(rows) < 0.1, -100, target),
    }


@PRECISIONS
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    "shape", [(5, 33, 7), (3, 8200, 5), (8200, 3, 5), (3, 5, 20_500), (0, 3, 2), (3, 0, 2)]
)
def test_linear_and_its_gradients_have_the_documented_bits(client, precision, dtype, shape):
    rows, width, outputs = shape
    x, w = floats(0, rows, width, dtype=dtype), floats(1, outputs, width, dtype=dtype)
    bias, upstream = floats(2, outputs), floats(3, rows, outputs)
    result = client.compute(
        "linear",
        {"input": x, "weight": w, "bias": bias},
        {"precision": precision},
        wrt=["input", "weight"],
        grad_output=upstream,
    )
    x, w = x.astype(F32), w.astype(F32)
    assert_same(result.output, exact.forward(x, w, precision) + bias)
    for ours, theirs in zip(
        result.grads.values(), exact.gradients(upstream, x, w, precision), strict=True
    ):
        assert_same(ours, theirs)


@pytest.mark.once
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_result_of_many_tiles_has_the_documented_bits(client, dtype):
    x, w = floats(0, 4100, 3, dtype=dtype), floats(1, 4099, 3)
    output = client.compute("linear", {"input": x, "weight": w}, {"precision": "medium"}).output
    assert_same(output, exact.forward(x.astype(F32), w, "medium"))


@PRECISIONS
@pytest.mark.parametrize("width", [2, 768, 4096, 4101])
def test_awkward_rows_have_the_documented_bits_and_spoil_no_others(client, precision, width):
    rows = awkward_rows(width)
    options = {"precision": precision}
    output = client.compute("linear", {"input": rows, "weight": rows}, options).output
    assert_same(output, exact.forward(rows, rows, precision))
    assert np.isnan(output[8:11]).all()
    assert (output[4, :8] == 0).all()
    # Every element of a level row is rounded the same way. `high` leaves only that error's square.
    assert output[0, 0] == pytest.approx(width, rel=2e-2 if precision == "medium" else 2e-2**2)
    for row, expected in zip(rows, output, strict=True):
        assert_same(
            client.compute("linear", {"input": row, "weight": rows}, options).output, expected
        )


@PRECISIONS
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    "shape", [(9, 33, 12_301), (1025, 2, 3), (8100, 3, 11), (8300, 3, 11), (5, 4100, 9)]
)
def test_a_head_has_the_documented_bits(client, precision, dtype, shape):
    arguments = head(*shape, dtype)
    arguments["input"][arguments["target"] < 0] = np.nan
    x, w = (arguments[name].astype(F32) for name in ("input", "linear_weight"))
    logits = exact.forward(x, w, precision) + arguments["linear_bias"].astype(F32)
    plain = client.compute(
        "cross_entropy", {"input": logits, "target": arguments["target"]}, wrt=["input"]
    )
    kept = arguments["target"] >= 0
    expected = exact.gradients(
        plain.grads["input"][kept], x[kept], w, precision, arguments["target"][kept]
    )

    options = {"precision": precision}
    result = client.compute("linear_cross_entropy", arguments, options, wrt=HEAD_GRADIENTS)
    assert_same(result.output, plain.output)
    assert_same(result.grads["input"][kept], expected[0])
    assert not result.grads["input"][~kept].any()
    assert_same(result.grads["linear_weight"], expected[1])
    layer = {
        "input": np.ones((len(x), 1), F32),
        "weight": w[:, :1],
        "bias": arguments["linear_bias"],
    }
    of_bias = client.compute("linear", layer, wrt=["bias"], grad_output=plain.grads["input"])
    assert_same(result.grads["linear_bias"], of_bias.grads["bias"])


@PRECISIONS
def test_a_student_equal_to_its_teacher_has_no_loss_and_no_gradient(client, precision):
    x, w = floats(0, 5, 33), floats(1, 4200, 33)
    arguments = {"input": x, "linear_weight": w, "teacher_input": x, "teacher_weight": w}
    result = client.compute("linear_kl_div", arguments, {"precision": precision}, wrt=arguments)
    assert result.output == 0
    assert not any(grad.any() for grad in result.grads.values())


@pytest.mark.parametrize(("precision", "bound"), [("high", 1e-5), ("medium", 2e-2)])
def test_the_divergence_is_near_that_at_highest(client, precision, bound):
    arguments = {"input": floats(0, 7, 33), "linear_weight": floats(1, 4200, 33) / 4}
    arguments |= {"teacher_input": floats(2, 7, 4100) / 64, "teacher_weight": floats(3, 4200, 4100)}
    highest, ours = (
        client.compute("linear_kl_div", arguments, {"precision": each}, wrt=arguments)
        for each in ("highest", precision)
    )
    for name, grad in highest.grads.items():
        assert 0 < np.linalg.norm(ours.grads[name] - grad) < 10 * bound * np.linalg.norm(grad)
    assert ours.output == pytest.approx(highest.output, rel=bound)


@PRECISIONS
def test_a_rows_loss_and_gradient_are_the_same_alone_and_in_a_batch(client, precision):
    arguments = head(12, 33, 4200) | {"input": awkward_rows(33)}
    options = {"precision": precision, "reduction": "none"}

    def compute(rows):
        part = {name: arguments[name][rows] for name in ("input", "target")}
        upstream = np.ones(len(part["target"]), F32)
        result = client.compute(
            "linear_cross_entropy", arguments | part, options, wrt=["input"], grad_output=upstream
        )
        return np.column_stack([result.output, result.grads["input"]])

    alone = np.concatenate([compute(slice(row, row + 1)) for row in range(12)])
    assert_same(alone, compute(slice(None)))


@PRECISIONS
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    ("shape", "wrt"),
    [((8300, 5, 40), HEAD_GRADIENTS), ((9, 5, 16_400), HEAD_GRADIENTS), ((40, 5, 8200), ["input"])],
)
def test_the_workspace_does_not_change_the_bits(client, precision, dtype, shape, wrt):
    def compute(limit):
        options = {"precision": precision, "max_workspace_bytes": limit}
        return bits(client.compute("linear_cross_entropy", head(*shape, dtype), options, wrt=wrt))

    with pytest.raises(lossd.Error, match="max_workspace_bytes") as refusal:
        compute(1)
    least = int(refusal.value.violations[0].expected.removeprefix("at least "))
    assert compute(least) == compute(least * 5 // 4) == compute(None)


@pytest.mark.once
def test_the_default_workspace_shrinks_to_the_least_and_then_says_what_would_help():
    def compute(memory):
        with (
            Server(f"--memory_limit={memory}", "--cpu_threads=1") as server,
            server.connect() as client,
        ):
            options = {"precision": "medium"}
            return client.compute(
                "linear_cross_entropy", head(4096, 4, 8200), options, wrt=HEAD_GRADIENTS
            )

    assert compute("140MiB").output > 0
    with pytest.raises(lossd.Error, match="send fewer than 4096 rows at once"):
        compute("64MiB")


def test_an_unknown_precision_is_refused_with_the_choices(client):
    with pytest.raises(lossd.Error, match=r"'precision'.*highest.*high.*medium"):
        client.compute("linear", {"input": [[1.0]], "weight": [[1.0]]}, {"precision": "low"})


def test_the_modules_pass_their_precision_on_in_both_directions(client, lt):
    arguments = head(6, 9, 50)
    x, w, target = (torch.from_numpy(arguments[n]) for n in ("input", "linear_weight", "target"))
    cases = [
        (lt.nn.Linear, (), (), "linear", {"weight": w}),
        (lt.nn.LinearCrossEntropyLoss, (), (target,), "linear_cross_entropy", {"target": target}),
        (
            lt.nn.LinearKLDivLoss,
            (w * 2,),
            (x,),
            "linear_kl_div",
            {"teacher_input": x, "teacher_weight": w * 2},
        ),
    ]
    for module, made_from, called_with, op, others in cases:
        input = x.clone().requires_grad_()
        output = module.from_pretrained(w, *made_from, precision="medium")(input, *called_with)
        output.sum().backward()
        expected = client.compute(
            op,
            {"input": x, **others} | ({} if op == "linear" else {"linear_weight": w}),
            {"precision": "medium"},
            wrt=["input"],
            grad_output=np.ones(output.shape, F32),
        )
        assert_same(output.detach().numpy(), expected.output)
        assert_same(input.grad.numpy(), expected.grads["input"])


@pytest.mark.once
@pytest.mark.skipif(not SIMULATOR.exists(), reason="needs nvcc")
@pytest.mark.parametrize(
    ("fault", "at_start", "after_use"),
    [
        ("none", "tensor cores by cuBLASLt 13.0", "tensor cores by cuBLASLt 13.0"),
        ("no_library", "does not start", "does not start"),
        ("library_refuses", "no algorithm", "no algorithm"),
        ("inexact_library", "not exact", "not exact"),
        ("inexact_algorithm", "tensor cores by cuBLASLt", "not exact"),
        ("inexact_depth", "tensor cores by cuBLASLt", "not exact"),
    ],
)
def test_a_library_that_is_not_exact_is_not_used_and_status_says_so(
    tmp_path, fault, at_start, after_use
):
    (tmp_path / f"{fault}.0").touch()
    rows = np.concatenate([awkward_rows(4088), floats(0, 120, 4088) + 8])
    env = environment("simulated", GPUSIM_FAULTS=str(tmp_path))
    with Server("--devices=cuda:0", env=env) as server, server.connect() as client:
        assert at_start in client.describe().devices["cuda:0"].description
        for input in (rows[-4:], rows, rows[:12]):
            arguments = {"input": input, "weight": rows[:16]}
            output = client.compute("linear", arguments, {"precision": "medium"}).output
            assert_same(output, exact.forward(input, rows[:16], "medium"))
        assert after_use in client.describe().devices["cuda:0"].description


@pytest.mark.once
@pytest.mark.skipif(not SIMULATOR.exists(), reason="needs nvcc")
def test_status_counts_the_products_that_the_library_declines(tmp_path):
    x, env = floats(0, 5, 33), environment("simulated", GPUSIM_FAULTS=str(tmp_path))
    with Server("--devices=cuda:0", env=env) as server, server.connect() as client:
        assert "declined" not in client.describe().devices["cuda:0"].description
        (tmp_path / "library_refuses.0").touch()
        for _ in range(2):
            output = client.compute("linear", {"input": x, "weight": x}, {"precision": "medium"})
            assert_same(output.output, exact.forward(x, x, "medium"))
        assert "declined 2 products" in client.describe().devices["cuda:0"].description
