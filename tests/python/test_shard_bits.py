"""Seeded properties: no result depends on how the weights are cut."""

import numpy as np
import pytest

from harness import bits
from shards import BLOCK, POOLS, Draw, backward, in_parallel, many_layouts, state_of

pytestmark = pytest.mark.once


@pytest.fixture(scope="module")
def layouts():
    with many_layouts() as server:
        yield server


def embedding(draw):
    rows, width = draw.rows(), draw.pick(1, 5, 33)
    ids = draw.ids(rows, draw.pick(0, 1, 9), 7)
    padding = draw.pick(None, -1, int(ids.flat[0]) if ids.size else 0)
    options = {"padding_idx": padding, "scale_grad_by_freq": draw.pick(False, True)}
    weights = {"weight": draw.floats(rows, width, dtype=draw.dtype())}
    return weights, {"input": ids}, options, draw.floats(*ids.shape, width)


def embedding_bag(draw):
    rows, width, mode = draw.rows(), draw.pick(1, 5, 33), draw.pick("sum", "sum", "mean", "max")
    lengths = draw.random.integers(0, 12, draw.pick(1, 20))
    ids = draw.ids(rows, lengths.sum())
    others = {"input": ids, "lengths": lengths}
    if mode == "sum" and draw.pick(False, True):
        others["per_sample_weights"] = draw.floats(len(ids))
    options = {"mode": mode, "padding_idx": draw.pick(None, int(ids[0]) if len(ids) else 0)}
    # Rounded, so that maxima tie across shards.
    weights = {"weight": draw.floats(rows, width).round().astype(draw.dtype())}
    return weights, others, options, draw.floats(len(lengths), width)


def linear(draw):
    outputs, width, rows = draw.rows(), draw.pick(1, 6), draw.pick(0, 1, 5)
    weights = {"weight": draw.floats(outputs, width, dtype=draw.dtype())}
    others = {"input": draw.floats(rows, width, dtype=draw.dtype())}
    draw.pick(weights, others, {})["bias"] = draw.floats(outputs)
    if draw.pick(False, False, True):
        weights.pop("bias", None)
        others["bias"] = draw.floats(1)
    return weights, others, {}, draw.floats(rows, outputs, dtype=draw.dtype())


def head_options(draw, rows):
    options = {
        "reduction": draw.pick("mean", "sum", "none"),
        "max_workspace_bytes": draw.pick(None, 400_000, 1 << 20),
        "return_normalizers": True,
    }
    return options, draw.floats(*([rows] if options["reduction"] == "none" else []))


def linear_cross_entropy(draw):
    classes, width, rows = draw.rows(), draw.pick(1, 6), draw.pick(0, 1, 3, 11)
    weights = {"linear_weight": draw.floats(classes, width, dtype=draw.dtype())}
    target = np.where(draw.random.random(rows) < 0.2, -100, draw.ids(classes, rows))
    others = {"input": draw.floats(rows, width, dtype=draw.dtype()), "target": target}
    bias = draw.pick(None, draw.floats(classes), draw.masking_bias(classes))
    if bias is not None:
        draw.pick(weights, others)["linear_bias"] = bias
    else:  # Every block then has the row's largest logit.
        weights["linear_weight"] = np.resize(weights["linear_weight"][:512], (classes, width))
    if draw.pick(False, True):
        others["weight"] = np.abs(draw.floats(classes))
    options, upstream = head_options(draw, rows)
    return weights, others, options | {"label_smoothing": draw.pick(0, 0, 0.1)}, upstream


def linear_kl_div(draw):
    classes, rows = draw.rows(), draw.pick(1, 7)
    weights = {
        "linear_weight": draw.floats(classes, 3, dtype=draw.dtype()),
        "teacher_weight": draw.floats(classes, 5),
    }
    others = {"input": np.abs(draw.floats(rows, 3)), "teacher_input": np.abs(draw.floats(rows, 5))}
    if draw.pick(False, True):
        weights["teacher_weight"][:, 0] = draw.masking_bias(classes)
    if draw.pick(False, True):
        others["mask"] = draw.random.random(rows) < 0.7
    options, upstream = head_options(draw, rows)
    return weights, others, options | {"temperature": draw.pick(1, 2.5)}, upstream


def linear_log_probs(draw):
    weights, others, options, _ = linear_cross_entropy(draw)
    others.pop("weight", None)
    del options["reduction"], options["label_smoothing"]
    return weights, others, options | {"temperature": 0.7}, draw.floats(len(others["input"]), 2)


def linear_topk(draw):
    weights, others, options, _ = linear_log_probs(draw)
    del others["target"]
    k = min(draw.pick(1, 5, 100), len(weights["linear_weight"]))
    return weights, others, {"k": k, "max_workspace_bytes": options["max_workspace_bytes"]}, None


@pytest.mark.parametrize("seed", range(24, 36))
@pytest.mark.parametrize(
    "make", [linear_cross_entropy, linear_kl_div, linear_log_probs, linear_topk]
)
def test_a_head_with_options_has_one_devices_bits(layouts, make, seed):
    draw = Draw(seed)
    weights, others, options, upstream = make(draw)
    options |= {"logit_scale": draw.pick(1, 4), "softcap": draw.pick(None, 3)}
    options["precision"] = draw.pick("highest", "highest", "high", "medium")
    if options["max_workspace_bytes"]:
        options["max_workspace_bytes"] *= 2 if options["precision"] == "highest" else 16
    if make is linear_kl_div:
        padded = len(weights["teacher_weight"]) + draw.pick(0, 9, 2 * BLOCK, 5 * BLOCK)
        weights["teacher_weight"] = draw.floats(padded, 5)
        draw.pick(weights, others)["teacher_bias"] = draw.floats(padded)
        draw.pick(weights, others, {})["linear_bias"] = draw.floats(len(weights["linear_weight"]))
        options |= {"beta": draw.pick(0, 0.3, 1), "teacher_softcap": draw.pick(None, 2)}
    else:
        options["normalize"] = draw.pick(False, True, True)
    if make is linear_cross_entropy:
        options |= {"z_loss": 0.01, "arc_margin": 0.5 * options["normalize"]}
    compare_layouts(layouts, draw, make.__name__, weights, others, options, upstream)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize(
    "make", [embedding, embedding_bag, linear, linear_cross_entropy, linear_kl_div]
)
def test_every_result_and_gradient_has_one_devices_bits(layouts, make, seed):
    draw = Draw(seed)
    compare_layouts(layouts, draw, make.__name__, *make(draw))


@pytest.mark.parametrize("seed", range(16, 24))
@pytest.mark.parametrize("make", [linear, linear_cross_entropy, linear_kl_div])
def test_so_has_each_at_a_lower_precision(layouts, make, seed):
    draw = Draw(seed)
    weights, others, options, upstream = make(draw)
    options["precision"] = "medium" if seed % 3 else "high"
    if options.get("max_workspace_bytes"):
        options["max_workspace_bytes"] = 4 << 20
    compare_layouts(layouts, draw, make.__name__, weights, others, options, upstream)


def compare_layouts(layouts, draw, op, weights, others, options, upstream):
    differentiable = [
        name
        for name, array in (weights | others).items()
        if array.dtype.kind not in "ib" and (name, op) != ("weight", "linear_cross_entropy")
    ]
    wrt = [name for name in differentiable if draw.pick(True, True, True, False)] or differentiable
    asked = {} if upstream is None else {"wrt": wrt, "grad_output": upstream}
    with layouts.connect() as client:
        forward = client.compute(op, weights | others, options, device="cpu:0")
        whole = client.compute(op, weights | others, options, device="cpu:0", **asked)
        for pool, devices in POOLS.items():
            client.pool = pool
            arguments = others | {n: client.put(None, w, sharded=True) for n, w in weights.items()}
            home = {"device": draw.pick(*devices)}
            assert bits(client.compute(op, arguments, options, **home)) == bits(forward), pool
            if not asked:
                continue
            assert bits(client.compute(op, arguments, options, **home, **asked)) == bits(whole), (
                pool
            )
            arguments["normalizers"] = forward.extras.get("normalizers")
            only = client.compute(op, arguments, options, gradients_only=True, **home, **asked)
            assert bits(only) == [grad.tobytes() for grad in whole.grads.values()], pool


def test_the_lowest_class_wins_a_tie_across_shards(layouts):
    weight = np.zeros((7 * BLOCK, 2), np.float32)
    weight[[BLOCK + 5, 3 * BLOCK, 7 * BLOCK - 1], 0] = 1
    arguments = {"input": np.eye(2, dtype=np.float32), "target": [3 * BLOCK, 0]}
    with layouts.connect() as client:
        for pool in POOLS:
            head = client.put(None, weight, pool=pool, sharded=True)
            result = client.compute("linear_cross_entropy", arguments | {"linear_weight": head})
            assert result.extras["prediction"].tolist() == [BLOCK + 5, 0]
            assert result.extras["correct"] == 1


@pytest.mark.parametrize("init", ["normal", "uniform", "ones"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5 * BLOCK + 1,), (3 * BLOCK + 9, 3)])
def test_seeded_values_do_not_depend_on_the_layout(layouts, init, shape):
    keywords = {
        "init": init,
        "seed": 7,
        "padding_idx": 2 * BLOCK if len(shape) and shape[0] else None,
    }
    with layouts.connect() as client:
        whole = client.create(None, shape, device="cpu:0", **keywords).numpy()
        for pool in POOLS:
            sharded = client.create(None, shape, pool=pool, sharded=True, **keywords)
            assert sharded.numpy().tobytes() == whole.tobytes()


OPTIMIZERS = {
    "sgd": {"momentum": 0.9, "weight_decay": 0.01},
    "adagrad": {"initial_accumulator_value": 0.1},
    "rowwise_adagrad": {},
    "adamw": {},
    "adam": {"weight_decay": 0.1},
    "sparse_adam": {},
}


def train(server, optimizer, seed, pools):
    """Two ranks train a table, and a head that is tied to another. Each backward pass and each step
    finds the weights in the next of `pools`; None is whole."""
    draw = Draw(seed)
    rows, dtype = draw.rows() + BLOCK, draw.dtype()
    with server.connect() as client:
        shapes = (rows, 5), (rows, 4), (rows,)
        weights = [client.put(None, draw.floats(*s, dtype=dtype), device="cpu:0") for s in shapes]
        table, tied, bias = weights
        groups = [client.join_group(weights, optimizer, rank=r, ranks=2) for r in range(2)]
        turns = iter(pools * 20)

        def rearrange():
            pool = next(turns)
            for weight in weights:
                weight.shard(pool) if pool else weight.move("cpu:0")
            if pool and seed % 2:
                bias.move(POOLS[pool][-1])

        def calls():
            bags = {"input": draw.ids(rows, 6, 4), "weight": table}
            head = {"input": draw.floats(3, 4), "target": draw.ids(rows, 3)}
            head |= {"linear_weight": tied, "linear_bias": bias}
            tokens = {"input": draw.ids(rows, 8), "weight": tied}
            return [
                backward("embedding_bag", bags, ["weight"], grad_output=draw.floats(6, 5)),
                backward("embedding", tokens, ["weight"], grad_output=draw.floats(8, 4)),
                backward("linear_cross_entropy", head, ["linear_weight", "linear_bias"]),
                backward("embedding", tokens, ["weight"], grad_output=draw.floats(8, 4)),
            ]

        def clip_and_step(rank):
            by_name = groups[rank].barrier()
            norms = [by_name[weight.name] for weight in weights]
            scale = min(1, 0.5 / float(np.linalg.norm(norms)))
            groups[rank].step(lr=0.1, scale=scale, **OPTIMIZERS[optimizer])
            return norms

        norms = []
        for _ in range(2):
            for group in [*groups, groups[0]]:
                rearrange()
                group.backward(calls())
            rearrange()
            norms += in_parallel(clip_and_step, 2)
        assert all(norm > 0 for step in norms for norm in step)
        return norms, [state_of(weight) for weight in weights]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_with_clipping_and_two_ranks_has_one_devices_bits(layouts, optimizer, seed):
    seed += 2 * list(OPTIMIZERS).index(optimizer)
    whole = train(layouts, optimizer, seed, [None])
    for pool in POOLS:
        assert train(layouts, optimizer, seed, [pool]) == whole, pool


@pytest.mark.parametrize("seed", range(4))
def test_weights_may_be_cut_anew_between_a_backward_pass_and_its_step(layouts, seed):
    pools = [str(pool) for pool in np.random.default_rng(seed).permutation(list(POOLS))]
    assert train(layouts, "adamw", seed, [*pools, None]) == train(layouts, "adamw", seed, [None])
