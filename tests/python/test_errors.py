"""The second promise: an error names the argument, and the fix."""

import pickle

import grpc
import numpy as np
import pytest

import lossd
from harness import FIRST, SECOND, refused


def floats(*shape):
    return np.zeros(shape, np.float32)


def ints(*shape):
    return np.zeros(shape, np.int64)


GOOD = {
    "cross_entropy": {"input": floats(2, 3), "target": ints(2)},
    "kl_div": {"input": floats(2, 3), "target": floats(2, 3)},
    "embedding": {"input": ints(2, 2), "weight": floats(5, 3)},
    "embedding_bag": {"input": ints(4), "weight": floats(5, 3), "offsets": [0, 2]},
    "lengths_to_offsets": {"lengths": [1]},
    "linear": {"input": floats(2, 3), "weight": floats(4, 3)},
}
CE, BAG = "cross_entropy", "embedding_bag"


@pytest.mark.parametrize(
    ("op", "changes", "blame", "says"),
    [
        (CE, {"target": ints(5)}, "SHAPE_MISMATCH input target", "needs it to be [2]"),
        (CE, {"target": ints(2, 1)}, "SHAPE_MISMATCH input target", "squeeze"),
        (CE, {"target": floats(2, 4)}, "SHAPE_MISMATCH input target", "needs it to be [2,3]"),
        (
            CE,
            {"input": floats(2, 7, 3), "target": ints(2, 7)},
            "SHAPE_MISMATCH input target",
            "[14,3]",
        ),
        (CE, {"target": floats(2, 1)}, "SHAPE_MISMATCH input target", "convert it to int64"),
        (CE, {"target": ints(3)}, "SHAPE_MISMATCH input target", "transpose"),
        (
            CE,
            {"input": floats(2, 7, 3), "target": floats(2, 7, 3), "weight": floats(3)},
            "SHAPE_MISMATCH weight input",
            "class axis",
        ),
        (CE, {"weight": "class_weight"}, "DTYPE_MISMATCH weight", "client.get('class_weight')"),
        (CE, {"input": floats()}, "SHAPE_MISMATCH input", "[N,C,...] or [C]"),
        (CE, {"target": floats(2)}, "DTYPE_MISMATCH target", "convert the labels to int64"),
        (CE, {"target": ints(2, 3)}, "DTYPE_MISMATCH target", "one-hot"),
        (CE, {"input": ints(2, 3)}, "DTYPE_MISMATCH input", "float32"),
        (CE, {"target": None}, "MISSING_ARGUMENT target", "pass 'target'"),
        (CE, {"wieght": floats(3)}, "UNKNOWN_ARGUMENT wieght", "did you mean 'weight'?"),
        (CE, {"label_smoothing": 0.1}, "UNKNOWN_ARGUMENT label_smoothing", "among the options"),
        (CE, {"input": floats(*[1] * 17)}, "LIMIT_EXCEEDED input", "the most is 16"),
        (CE, {"input": [[1.0], [2.0, 3.0]]}, "MALFORMED_TENSOR input", "equal lengths"),
        (CE, {"input": np.ma.zeros((2, 3))}, "MALFORMED_TENSOR input", "mask"),
        (CE, {"target": ["cat", "dog"]}, "DTYPE_MISMATCH target", "an integer type"),
        (CE, {"input": floats(2, 3) * 1j}, "DTYPE_MISMATCH input", "complex64"),
        ("kl_div", {"target": floats(3)}, "SHAPE_MISMATCH input target", "needs it to be [2,3]"),
        ("embedding", {"weight": floats(5)}, "SHAPE_MISMATCH weight", "[V,D]"),
        ("embedding", {"input": floats(2)}, "DTYPE_MISMATCH input", "int64"),
        (BAG, {"offsets": None}, "MISSING_ARGUMENT offsets", "'lengths'"),
        (BAG, {"offsets": []}, "INVALID_OFFSETS offsets", "in no bag"),
        (BAG, {"lengths": [2, 2]}, "UNKNOWN_ARGUMENT lengths", "leave 'lengths' out"),
        (BAG, {"input": ints(2, 2)}, "UNKNOWN_ARGUMENT offsets", "input [B,L]"),
        (
            BAG,
            {"per_sample_weights": floats(4)},
            "INVALID_OPTION mode per_sample_weights",
            "mode='sum'",
        ),
        ("linear", {"weight": floats(3, 4)}, "SHAPE_MISMATCH input weight", "transpose 'weight'"),
        ("linear", {"bias": floats(3)}, "SHAPE_MISMATCH bias weight", "needs it to be [4]"),
        (
            "linear",
            {"input": floats(2**30, 0), "weight": floats(2**30, 0)},
            "LIMIT_EXCEEDED output",
            "2^40",
        ),
        (
            "linear",
            {"input": floats(2**18, 0), "weight": floats(2**18, 0)},
            "OUT_OF_MEMORY output",
            "256.0 GiB",
        ),
    ],
)
def test_bad_argument(client, op, changes, blame, says):
    with refused(*blame.split(), says=says):
        client.compute(op, {**GOOD[op], **changes})


@pytest.mark.parametrize(
    ("op", "changes", "blame", "position", "says"),
    [
        (CE, {"target": [0, 3]}, "INDEX_OUT_OF_RANGE target", (1,), "count from 1"),
        (CE, {"target": [-1, 9]}, "INDEX_OUT_OF_RANGE target", (0,), "ignore_index=-1"),
        (CE, {"input": floats(3), "target": 5}, "INDEX_OUT_OF_RANGE target", (), "'target' is 5"),
        (
            CE,
            {"target": np.full(2, 2**64 - 100, np.uint64)},
            "INDEX_OUT_OF_RANGE target",
            (0,),
            str(2**64 - 100),
        ),
        (
            "kl_div",
            {"target": [[0, 0, 0], [0, -0.5, -1]]},
            "INVALID_VALUE target",
            (1, 1),
            "log_target=True",
        ),
        (
            "embedding",
            {"input": [[0, 1], [2**32, 5]]},
            "INDEX_OUT_OF_RANGE input",
            (1, 0),
            "5 rows",
        ),
        (BAG, {"offsets": [0, 3, 2]}, "INVALID_OFFSETS offsets", (2,), "at least 3"),
        (BAG, {"offsets": [0, 5]}, "INVALID_OFFSETS offsets", (1,), "at most 4"),
        (BAG, {"offsets": None, "lengths": [1, 2]}, "INVALID_OFFSETS lengths", (1,), "add up to 4"),
        (
            BAG,
            {"offsets": None, "lengths": [5, -1]},
            "INVALID_OFFSETS lengths",
            (0,),
            "add up to 4",
        ),
        (BAG, {"offsets": None, "lengths": [-1, 5]}, "INVALID_VALUE lengths", (0,), "negative"),
        (
            "lengths_to_offsets",
            {"lengths": [[2**62], [2**62]]},
            "INVALID_VALUE lengths",
            (1, 0),
            "int64",
        ),
    ],
)
def test_bad_value(client, op, changes, blame, position, says):
    with refused(*blame.split(), says=says) as caught:
        client.compute(op, {**GOOD[op], **changes})
    assert caught.value.position == position


@pytest.mark.parametrize(
    ("op", "option", "value", "says"),
    [
        (CE, "reduction", "meen", "did you mean 'mean'?"),
        (CE, "reduction", "batchmean", "'none', 'mean' or 'sum'"),
        (CE, "label_smothing", 0.1, "did you mean 'label_smoothing'?"),
        (CE, "label_smoothing", 1.5, "from 0 to 1"),
        (CE, "label_smoothing", float("nan"), "from 0 to 1"),
        (CE, "ignore_index", 1.5, "an integer"),
        (CE, "ignore_index", 2**70, "int64"),
        (CE, "weight", floats(3), "among the arguments"),
        ("kl_div", "log_target", "yes", "True or False"),
        ("embedding", "padding_idx", 5, "[-5, 5)"),
        ("embedding", "max_norm", 1.0, "never writes"),
    ],
)
def test_bad_option(client, op, option, value, says):
    with refused("INVALID_OPTION", option, says=says):
        client.compute(op, GOOD[op], {option: value})


@pytest.mark.parametrize(
    ("keywords", "blame", "says"),
    [
        ({"wrt": ["inptu"]}, "UNKNOWN_ARGUMENT inptu", "did you mean 'input'?"),
        ({"wrt": ["target"]}, "INVALID_OPTION target wrt", "does not compute"),
        ({"wrt": ["weight"]}, "MISSING_ARGUMENT weight", "not passed"),
        ({"wrt": ["input"], "grad_output": floats(2)}, "SHAPE_MISMATCH grad_output", "shape []"),
        ({"wrt": ["input"], "grad_output": ints()}, "DTYPE_MISMATCH grad_output", "float"),
        ({"grad_output": 1.0}, "MISSING_ARGUMENT wrt grad_output", "'wrt'"),
        ({"device": "cuda:99"}, "UNKNOWN_DEVICE device", (f"use '{FIRST}'", f"'{SECOND}'")),
        ({"device": FIRST, "pool": "b"}, "DEVICE_MISMATCH device", f"pool 'b' ({SECOND})"),
        ({"pool": "defualt"}, "UNKNOWN_POOL pool", "did you mean 'default'?"),
        ({"on_mismatch": "move"}, "INVALID_OPTION on_mismatch", "'copy'"),
        ({"keep": ""}, "INVALID_VALUE name", "empty"),
    ],
)
def test_bad_call(client, keywords, blame, says):
    with refused(*blame.split(), says=says):
        client.compute(CE, GOOD[CE], **keywords)


@pytest.mark.parametrize(
    ("shape", "keywords", "blame", "says"),
    [
        ((-1, 3), {}, "MALFORMED_TENSOR shape", "-1 is not inferred"),
        ((1.5,), {}, "MALFORMED_TENSOR shape", "int64"),
        ((2**40, 2**40), {}, "LIMIT_EXCEEDED shape", "2^40"),
        ((2**35,), {}, "OUT_OF_MEMORY shape", "--memory_limit"),
        ((3,), {"init": "nomral"}, "INVALID_OPTION init", "did you mean 'normal'?"),
        ((3,), {"init": "normal", "std": -1}, "INVALID_OPTION std", "from 0"),
        ((3,), {"init": "normal", "low": 0}, "INVALID_OPTION low", "'mean', 'std' or"),
        ((3,), {"init": "uniform", "low": 2}, "INVALID_OPTION high", "at least 'low'"),
        ((3,), {"init": "normal", "dtype": "int32"}, "DTYPE_MISMATCH dtype", "bfloat16"),
        ((3,), {"dtype": "float33"}, "DTYPE_MISMATCH dtype", "float32"),
    ],
)
def test_bad_create(client, shape, keywords, blame, says):
    with refused(*blame.split(), says=says):
        client.create("t", shape, **keywords)
    assert client.list() == []


def test_unknown_names_get_a_suggestion(client):
    with refused("UNKNOWN_OP", "op", says="did you mean 'cross_entropy'?") as caught:
        client.compute("crossentropy", GOOD[CE])
    assert caught.value.code == grpc.StatusCode.NOT_FOUND
    client.put("class_weight", [1.0])
    with refused("TENSOR_NOT_FOUND", "name", says="did you mean 'class_weight'?"):
        client.get("class_weights")


def test_all_faults_of_a_stage_come_together_with_their_calls(client):
    calls = [
        lossd.Call(CE, GOOD[CE]),
        lossd.Call(CE, {**GOOD[CE], "weight": floats(9)}, {"reduction": "all"}),
        lossd.Call("linear", {"input": floats(2)}),
    ]
    with refused("SHAPE_MISMATCH", "weight", "input", says="linear (call 2)") as caught:
        client.compute_all(calls)
    found = [(v.call_index, v.reason) for v in caught.value.violations]
    assert found == [(1, "SHAPE_MISMATCH"), (1, "INVALID_OPTION"), (2, "MISSING_ARGUMENT")]
    assert (caught.value.violations[0].expected, caught.value.violations[0].actual) == (
        "[3]",
        "[9]",
    )
    assert caught.value.argument_summaries[2] == lossd.ArgumentSummary(
        "weight", "float32", (9,), "", "call argument", 1
    )


def test_one_fault_does_not_hide_the_bad_options(client):
    gone = client.put("gone", floats(5, 3))
    gone.delete()
    for weight, options, expected in [
        (gone, {"mode": "avg"}, [["weight"], ["mode"]]),
        (floats(5, 3), {"mod": "sum", "padding_idx": 9}, [["mod"], ["padding_idx"]]),
    ]:
        with pytest.raises(lossd.Error) as caught:
            client.compute(BAG, {**GOOD[BAG], "weight": weight}, options)
        assert [violation.arguments for violation in caught.value.violations] == expected


def test_resident_indices_are_checked_and_the_first_bad_one_is_named(client):
    indices = ints(2_000_000)
    indices[[700_001, 1_900_000]] = 5
    with refused("INDEX_OUT_OF_RANGE", "input", says="resident 'ids'") as caught:
        client.compute("embedding", {"input": client.put("ids", indices), "weight": floats(5, 1)})
    assert caught.value.position == (700_001,)


def test_an_error_survives_pickling(client):
    with refused("INDEX_OUT_OF_RANGE", "target") as caught:
        client.compute(CE, {**GOOD[CE], "target": [0, 9]})
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.position, copy.code) == (str(caught.value), (1,), caught.value.code)
