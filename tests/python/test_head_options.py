"""The heads' options, linear_log_probs and linear_topk, against their definitions in float64."""

import math

import numpy as np
import pytest
import torch

import definitions
from accuracy import in_lossd, in_torch, normal
from harness import bits, refused
from shards import BLOCK, Draw

CROSS_ENTROPY, LOG_PROBS, KL = "linear_cross_entropy", "linear_log_probs", "linear_kl_div"
SHAPING = [{"logit_scale": 0.3}, {"logit_scale": 16}, {"softcap": 1.5}, {"softcap": 30}]
COSINES = {"normalize": True}
OPTIONS = {
    CROSS_ENTROPY: [
        *SHAPING,
        COSINES,
        COSINES | {"arc_margin": 0.5},
        COSINES | {"arc_margin": 1.7},
        COSINES | {"cos_margin": 0.35},
        {"z_loss": 0.05},
        {"label_smoothing": 0.1},
    ],
    LOG_PROBS: [{}, *SHAPING, COSINES, {"temperature": 0.7}],
    KL: [
        *SHAPING,
        *({"beta": beta} for beta in (1, 0.5, 0.1, 0.99)),
        {"teacher_logit_scale": 2},
        {"teacher_softcap": 2},
        {"temperature": 2},
    ],
}


def draw_arguments(op, draw, rows=None, classes=None):
    rows = rows or draw.pick((5,), (2, 3), (70,))
    classes, width = classes or draw.pick(9, 1025, BLOCK + 7, 2 * BLOCK + 1), draw.pick(3, 33)
    kept = draw.random.random(rows) < 0.8
    kept.flat[0] = True
    arguments = {
        "input": draw.floats(*rows, width),
        "linear_weight": draw.floats(classes, width) / np.float32(width**0.5),
    }
    biases = {"linear_bias": classes}
    if op == KL:
        biases["teacher_bias"] = padded = classes + draw.pick(0, 5, BLOCK)
        arguments |= {"teacher_input": draw.floats(*rows, 4), "mask": kept}
        arguments["teacher_weight"] = draw.floats(padded, 4)
    else:
        arguments["target"] = np.where(kept, draw.random.integers(classes, size=rows), -100)
    return arguments | {name: draw.floats(n) for name, n in biases.items() if draw.pick(0, 1)}


def call_of(op, draw, arguments, options):
    rows = arguments["input"].shape[:-1]
    if op != LOG_PROBS:
        options = {"reduction": draw.pick("none", "mean", "sum")} | options
    shape = (*rows, 2) if op == LOG_PROBS else rows if options["reduction"] == "none" else ()
    wrt = [n for n, array in arguments.items() if array.dtype.kind == "f" and n != "weight"]
    return op, arguments, options, wrt, draw.floats(*shape)


def assert_near_float64(client, call):
    """Within 2e-5 of the largest element, plus twice PyTorch's own error in float32."""
    exact, theirs = in_torch(*call, torch.float64), in_torch(*call, torch.float32)
    for name, ours in in_lossd(client, *call).items():
        assert ours.shape == exact[name].shape
        allowed = 2e-5 * np.abs(exact[name]).max() + 2 * np.abs(theirs[name] - exact[name]).max()
        assert np.abs(ours - exact[name]).max() <= allowed, (name, call[2])


@pytest.mark.parametrize(
    ("op", "options"), [(op, each) for op, all_ in OPTIONS.items() for each in all_], ids=str
)
def test_an_option_alone(client, op, options):
    for draw in map(Draw, range(3)):
        assert_near_float64(client, call_of(op, draw, draw_arguments(op, draw), options))


def draw_options(op, draw):
    return {k: v for each in OPTIONS[op] if draw.pick(0, 0, 1) for k, v in each.items()}


@pytest.mark.parametrize("op", OPTIONS)
def test_options_together(client, op):
    for draw in map(Draw, range(30)):
        arguments = draw_arguments(op, draw)
        if op == CROSS_ENTROPY and draw.pick(0, 1):
            arguments["weight"] = np.abs(draw.floats(len(arguments["linear_weight"]))) + 0.1
        assert_near_float64(client, call_of(op, draw, arguments, draw_options(op, draw)))


@pytest.mark.parametrize(("precision", "bound"), [("high", 2e-4), ("medium", 5e-2)])
@pytest.mark.parametrize("op", OPTIONS)
def test_options_at_a_lower_precision(client, op, precision, bound):
    for draw in map(Draw, range(8)):
        _, arguments, options, *rest = call_of(
            op, draw, draw_arguments(op, draw), draw_options(op, draw)
        )
        options["logit_scale"] = min(options.get("logit_scale", 1), 2)
        exact = in_torch(op, arguments, options, *rest, torch.float64)
        for name, ours in in_lossd(
            client, op, arguments, options | {"precision": precision}, *rest
        ).items():
            assert np.linalg.norm(ours - exact[name]) <= bound * np.linalg.norm(exact[name]), name


@pytest.mark.parametrize("op", OPTIONS)
def test_ignored_rows_are_as_if_they_were_not_there(client, op):
    draw = Draw(0)
    arguments = draw_arguments(op, draw, rows=(2500,), classes=20)
    kept = arguments["mask"] if op == KL else arguments["target"] >= 0
    for precision in ("highest", "medium"):
        options = draw_options(op, draw) | {"precision": precision}
        options |= {} if op == LOG_PROBS else {"reduction": "none"}
        *_, wrt, upstream = call_of(op, draw, arguments, options)
        fewer = {name: a[kept] if len(a) == 2500 else a for name, a in arguments.items()}
        alone = in_lossd(client, op, fewer, options, wrt, upstream[kept])
        upstream[~kept] = np.nan
        for name, array in in_lossd(client, op, arguments, options, wrt, upstream).items():
            if len(array) == 2500:
                assert not array[~kept].any()
                array = array[kept]
            # A bias is summed in the segments of all the rows.
            np.testing.assert_allclose(array, alone[name], 0, 1e-4 * ("bias" in name))


@pytest.mark.parametrize("op", OPTIONS)
def test_with_every_row_ignored_all_is_zero(client, op):
    arguments = draw_arguments(op, Draw(1))
    arguments["mask" if op == KL else "target"][...] = False if op == KL else -100
    options = {"softcap": 3} | ({"beta": 0.5} if op == KL else COSINES)
    results = in_lossd(client, *call_of(op, Draw(0), arguments, options))
    assert not any(array.any() for array in results.values())


def test_a_cosine_of_exactly_1_or_minus_1_has_its_margin_and_a_finite_gradient(client):
    weight = normal(np.random.default_rng(0), 6, 33)
    arguments = {"input": np.stack([2 * weight[1], -weight[2]]), "linear_weight": weight}
    arguments["target"] = np.array([1, 2])
    options = COSINES | {
        "arc_margin": 0.5,
        "cos_margin": 0.1,
        "logit_scale": 4,
        "reduction": "none",
    }
    wide = {
        name: torch.from_numpy(arguments[name]).double().requires_grad_()
        for name in ("input", "linear_weight")
    }
    logits = definitions.logits_of(**wide, normalize=True).clone()
    # At either end, a cosine's own gradient is 0.
    logits[0, 1], logits[1, 2] = math.cos(0.5) - 0.1, -1 - 0.5 * math.sin(0.5) - 0.1
    losses = torch.nn.functional.cross_entropy(4 * logits, torch.tensor([1, 2]), reduction="none")
    losses.sum().backward()
    ours = in_lossd(client, CROSS_ENTROPY, arguments, options, list(wide), np.ones(2, np.float32))
    np.testing.assert_allclose(ours["output"], losses.detach(), 1e-5)
    for name, tensor in wide.items():
        np.testing.assert_allclose(ours[name], tensor.grad, 0, 1e-5)


@pytest.mark.parametrize("name", ["input", "linear_weight"])
@pytest.mark.parametrize(("op", "options"), [(CROSS_ENTROPY, {"arc_margin": 0.5}), (LOG_PROBS, {})])
def test_a_zero_row_is_normalized_as_pytorch_does(client, op, options, name):
    draw = Draw(0)
    arguments = draw_arguments(op, draw, rows=(5,), classes=9)
    arguments[name][0] = arguments["target"][0] = 0
    call = call_of(op, draw, arguments, COSINES | options)
    exact = in_torch(*call, torch.float64)
    for key, ours in in_lossd(client, *call).items():
        for part in (
            [np.s_[:1], np.s_[1:]] if key == name else [...]
        ):  # That row's is 1e12 times larger.
            np.testing.assert_allclose(
                ours[part], exact[key][part], 0, 2e-5 * np.abs(exact[key][part]).max()
            )


@pytest.mark.parametrize(
    ("op", "options"),
    [
        (CROSS_ENTROPY, COSINES | {"arc_margin": 0.5, "logit_scale": 8, "z_loss": 0.1}),
        (CROSS_ENTROPY, {"softcap": 3}),
        (LOG_PROBS, {"temperature": 0.7, "logit_scale": 2}),
        (KL, {"beta": 1}),
        (KL, {"beta": 0.3, "teacher_logit_scale": 2}),
    ],
)
def test_masked_classes_count_for_nothing_unless_a_cap_lifts_them(client, op, options):
    draw = Draw(0)
    arguments = draw_arguments(op, draw, rows=(5,), classes=2 * BLOCK + 9)
    masked = np.arange(2 * BLOCK + 9) < BLOCK + 50
    if op != KL:
        arguments["target"][...] = 2 * BLOCK
    else:
        arguments["teacher_weight"] = arguments["teacher_weight"][: len(masked)]
    biases = ["linear_bias", *["teacher_bias"] * (op == KL)]
    arguments |= {
        name: np.where(masked, -1e30, draw.floats(len(masked))).astype("f") for name in biases
    }
    _, _, options, wrt, upstream = call = call_of(op, draw, arguments, options)
    exact = in_torch(*call, torch.float64)
    for name in biases:
        arguments[name][masked] = -np.inf
    for name, ours in in_lossd(client, op, arguments, options, wrt, upstream).items():
        assert np.abs(ours - exact[name]).max() <= 2e-5 * np.abs(exact[name]).max(), name


@pytest.mark.parametrize("precision", ["highest", "medium"])
@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_a_student_equal_to_its_teacher_has_exactly_no_loss_and_no_gradient(
    client, beta, precision
):
    draw = Draw(0)
    x, w, b = draw.floats(7, 16), draw.floats(BLOCK + 9, 16), draw.floats(BLOCK + 9)
    arguments = {"input": x, "linear_weight": w, "linear_bias": b}
    arguments |= {"teacher_input": x, "teacher_weight": w, "teacher_bias": b}
    for shaping in ({}, {"softcap": 5, "logit_scale": 0.3}):
        options = shaping | {f"teacher_{name}": value for name, value in shaping.items()}
        result = client.compute(
            KL, arguments, options | {"beta": beta, "precision": precision}, wrt=arguments
        )
        assert not any(array.any() for array in (result.output, *result.grads.values()))


def test_a_mixture_is_finite_where_the_two_share_no_class(client):
    arguments = {"input": [1.0], "linear_weight": [[0.0], [-np.inf]]}
    arguments |= {"teacher_input": [1.0], "teacher_weight": [[-np.inf], [0.0]]}
    assert client.compute(KL, arguments, {"beta": 0.5}).output == pytest.approx(np.log(2))


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_the_top_k_are_those_of_a_stable_sort_of_linears_logits(client, precision):
    for draw in map(Draw, range(8)):
        classes = draw.pick(9, 1025, 2 * BLOCK + 1)
        x, w = draw.floats(2, 3, 4).round(), draw.floats(classes, 4).round()  # With many ties.
        b, k = draw.masking_bias(classes).round(), draw.pick(0, 1, 9, classes)
        options = {"precision": precision}
        logits = client.compute("linear", {"input": x, "weight": w, "bias": b}, options).output
        top = client.compute(
            "linear_topk", {"input": x, "linear_weight": w, "linear_bias": b}, options | {"k": k}
        )
        order = np.argsort(-logits, kind="stable")[..., :k]
        np.testing.assert_array_equal(top.extras["classes"], order, strict=True)
        np.testing.assert_array_equal(top.output, np.take_along_axis(logits, order, -1))


def test_the_top_k_of_shaped_cosines_are_near_float64s(lt):
    x, w = torch.randn(5, 8, requires_grad=True), torch.randn(BLOCK + 9, 8)
    options = COSINES | {"logit_scale": 4, "softcap": 9}
    values, indices = lt.functional.linear_topk(x, w, k=7, **options)
    exact = definitions.logits_of(x.double(), w.double(), **options).detach()
    torch.testing.assert_close(values, exact.topk(7).values.float())
    torch.testing.assert_close(values, exact.gather(1, indices).float())
    assert not values.requires_grad


@pytest.mark.parametrize("op", OPTIONS)
def test_a_function_of_lossd_torch_has_its_ops_bits(client, lt, op):
    for draw in map(Draw, range(6)):
        call = call_of(op, draw, draw_arguments(op, draw), draw_options(op, draw))
        _, arguments, options, wrt, upstream = call
        tensors = {
            name: torch.tensor(a, requires_grad=name in wrt) for name, a in arguments.items()
        }
        output = getattr(lt.functional, op)(**tensors, **options)
        output = torch.stack(output, -1) if op == LOG_PROBS else output
        output.backward(torch.tensor(upstream))
        for name, expected in in_lossd(client, *call).items():
            found = output if name == "output" else tensors[name].grad
            assert found.detach().numpy().tobytes() == expected.tobytes()


def test_the_modules_pass_their_options_on(lt):
    x, teacher, target = torch.randn(5, 4), torch.randn(12, 4), torch.arange(5)
    options = COSINES | {
        "arc_margin": 0.5,
        "cos_margin": 0.1,
        "logit_scale": 8,
        "softcap": 9,
        "z_loss": 0.1,
    }
    head = lt.nn.LinearCrossEntropyLoss(4, 9, **options)
    weight = head.linear.weight.pull()
    torch.testing.assert_close(
        head(x, target), definitions.linear_cross_entropy(x, weight, target, **options)
    )
    cosines = definitions.logits_of(x, weight, normalize=True)
    assert head.predict(x).equal(cosines.argmax(1))
    assert head.topk(x, 3).indices.equal(cosines.topk(3).indices)

    options = {
        "beta": 0.3,
        "logit_scale": 2,
        "softcap": 3,
        "teacher_logit_scale": 4,
        "teacher_softcap": 5,
    }
    options["teacher_bias"] = torch.randn(12)
    student = lt.nn.LinearKLDivLoss(4, 9, teacher, bias=True, **options)
    weight, bias = student.weight.pull(), student.bias.pull()
    expected = definitions.linear_kl_div(x, weight, -x, teacher, linear_bias=bias, **options)
    torch.testing.assert_close(student(x, -x), expected)
    assert [p.requires_grad for p in student.parameters()] == [True, True, False, False]


def test_an_option_at_its_default_changes_no_bit(client):
    arguments = draw_arguments(CROSS_ENTROPY, Draw(0))
    unused = {"normalize": False, "arc_margin": 0, "logit_scale": 1, "softcap": None, "z_loss": 0}
    plain, spelt = (
        client.compute(CROSS_ENTROPY, arguments, o, wrt=["input"]) for o in ({}, unused)
    )
    assert bits(spelt) == bits(plain)


@pytest.mark.parametrize(
    ("op", "options", "says"),
    [
        (CROSS_ENTROPY, {"arc_margin": 0.5}, "normalize=True"),
        (CROSS_ENTROPY, {"arc_margin": 28.6, "normalize": True}, "3.14"),
        (CROSS_ENTROPY, {"softcap": 0}, ()),
        (CROSS_ENTROPY, {"logit_scale": math.nan}, ()),
        (CROSS_ENTROPY, {"z_loss": -1}, ()),
        (LOG_PROBS, {"temperature": 0}, ()),
        (KL, {"beta": 1.5}, "0 to 1"),
        ("linear_topk", {"k": 10}, "9 rows"),
        ("linear_topk", {"k": -1}, ()),
    ],
)
def test_a_bad_option_is_named(client, op, options, says):
    arguments = draw_arguments(op, Draw(0), classes=9)
    if op == "linear_topk":
        del arguments["target"]
    with refused("INVALID_OPTION", next(iter(options)), says=says):
        client.compute(op, arguments, options)


def test_an_option_that_probabilities_would_lose_is_refused(lt):
    with refused("INVALID_OPTION", "softcap", says="probabilities"):
        lt.functional.linear_cross_entropy(
            torch.ones(2, 3), torch.ones(4, 3), torch.ones(2, 4), softcap=1
        )


def test_an_option_that_is_to_be_learned_is_refused(lt):
    head = lt.nn.LinearCrossEntropyLoss(3, 4, logit_scale=torch.nn.Parameter(torch.tensor(2.0)))
    with refused("INVALID_OPTION", "logit_scale", says="detach()"):
        head(torch.ones(1, 3), torch.tensor([0]))
