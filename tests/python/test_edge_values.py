"""What each op gives where a formula alone does not say."""

import numpy as np
import pytest

INF, NAN = np.inf, np.nan


def empty(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("op", "arguments", "options", "expected"),
    [
        ("cross_entropy", {"input": empty(0, 3), "target": []}, {}, 0),
        ("cross_entropy", {"input": empty(2, 0), "target": empty(2, 0)}, {}, 0),
        ("cross_entropy", {"input": empty(2, 3, 0), "target": empty(2, 0, dtype=int)}, {}, 0),
        ("cross_entropy", {"input": [[1, 2]], "target": [0], "weight": [0, 1]}, {}, 0),
        ("cross_entropy", {"input": [[-INF, 2]], "target": [0], "weight": [0, 1]}, {}, 0),
        ("cross_entropy", {"input": [[-INF, 2]], "target": [0]}, {}, INF),
        ("cross_entropy", {"input": [[3e38, -3e38]], "target": [0]}, {}, 0),
        ("cross_entropy", {"input": [[NAN, 2]], "target": [1]}, {}, NAN),
        ("cross_entropy", {"input": [[NAN, 2]], "target": [[0.0, 1.0]]}, {}, NAN),
        ("cross_entropy", {"input": [0, 0], "target": 1}, {"reduction": "none"}, np.log(2)),
        ("cross_entropy", {"input": [0, 0], "target": [True]}, {}, np.log(2)),
        ("cross_entropy", {"input": [[0, 0]], "target": [7]}, {"ignore_index": 7}, 0),
        ("kl_div", {"input": [], "target": []}, {}, 0),
        ("kl_div", {"input": -2, "target": 1}, {"reduction": "batchmean"}, 2),
        ("kl_div", {"input": [-INF], "target": [0.5]}, {}, INF),
        ("kl_div", {"input": [-INF], "target": [-200]}, {"log_target": True}, INF),
        ("kl_div", {"input": [-1], "target": [-0.0]}, {}, 0),
        ("kl_div", {"input": [NAN], "target": [0]}, {}, NAN),
        ("kl_div", {"input": [0], "target": [NAN]}, {}, NAN),
        ("embedding", {"input": 1, "weight": [[1, 2], [3, 4]]}, {}, [3, 4]),
        ("embedding", {"input": [], "weight": empty(0, 2)}, {}, empty(0, 2)),
        (
            "embedding_bag",
            {"input": [], "weight": [[1]], "offsets": [0, 0]},
            {"mode": "max"},
            [[0], [0]],
        ),
        ("embedding_bag", {"input": [[0, 1]], "weight": [[1], [NAN]]}, {"mode": "max"}, [[NAN]]),
        (
            "embedding_bag",
            {"input": [[0, 1]], "weight": [[-INF], [-INF]]},
            {"mode": "max"},
            [[-INF]],
        ),
        ("embedding_bag", {"input": [[1, 1]], "weight": [[1], [NAN]]}, {"padding_idx": -1}, [[0]]),
        (
            "embedding_bag",
            {"input": [0, 1, 1], "weight": [[1], [4]], "lengths": [2, 1]},
            {},
            [[2.5], [4]],
        ),
        ("lengths_to_offsets", {"lengths": []}, {}, [0]),
        ("lengths_to_offsets", {"lengths": np.full(2, 255, np.uint8)}, {}, [0, 255, 510]),
        ("linear", {"input": empty(1, 0), "weight": empty(2, 0), "bias": [5, 6]}, {}, [[5, 6]]),
        ("linear", {"input": [1, 2], "weight": [3, 4], "bias": 100}, {}, 111),
    ],
)
def test_output(client, op, arguments, options, expected):
    output = client.compute(op, arguments, options).output
    assert output.shape == np.shape(expected)
    np.testing.assert_allclose(output, expected, rtol=1e-6)


def test_correct_counts_rows_whose_first_maximum_is_the_label(client):
    logits = np.zeros((6, 2000), np.float32)
    logits[0, 1500] = 1
    logits[1:3, [3, 1500]] = 1
    logits[3, [3, 1500]] = NAN, 1
    logits[4:, 1500] = 1
    labels = [1500, 3, 1500, 1500, -100, 4]
    assert (
        client.compute("cross_entropy", {"input": logits, "target": labels}).extras["correct"] == 2
    )


def test_sums_and_denominators_average_across_batches(client):
    random = np.random.default_rng(0)
    logits, labels = random.standard_normal((30, 4), np.float32), random.integers(4, size=30)
    labels[::4] = -100

    def loss(rows):
        arguments = {"input": logits[rows], "target": labels[rows], "weight": [1, 2, 3, 4]}
        return client.compute("cross_entropy", arguments)

    parts = [loss(slice(0, 7)).extras, loss(slice(7, 30)).extras]
    mean = sum(part["sum"] for part in parts) / sum(part["denominator"] for part in parts)
    assert mean == pytest.approx(loss(slice(None)).output, rel=1e-6)


def test_an_ignored_row_has_no_gradient_even_under_an_infinite_grad_output(client):
    arguments = {"input": [[1, 2], [3, 4]], "target": [-100, 0]}
    result = client.compute(
        "cross_entropy", arguments, {"reduction": "none"}, wrt=["input"], grad_output=[INF, 1]
    )
    assert result.grads["input"][0].tolist() == [0, 0]


def test_a_shared_bias_gets_the_sum_of_the_whole_grad_output(client):
    arguments = {"input": empty(2, 1), "weight": empty(3, 1), "bias": 0}
    result = client.compute("linear", arguments, wrt=["bias"], grad_output=[[1, 2, 3], [4, 5, 6]])
    assert result.grads["bias"].tolist() == 21
