"""The five failures of other frameworks that lossd exists to end."""

import inspect

import numpy as np
import pytest
import torch

import lossd
from harness import Server, refused

LOGITS = torch.linspace(-2, 2, 50).reshape(10, 5)
LABELS = torch.arange(10) % 5


def test_class_weights_left_on_another_device_are_named_with_where_they_were_made(lt):
    weight = torch.tensor([1.0, 2, 3, 4, 5])
    lt.set_default_device("cpu:0")
    line = inspect.currentframe().f_lineno + 1
    criterion = lt.nn.CrossEntropyLoss(weight=weight)
    logits, labels = lossd.on("cpu:1", LOGITS), lossd.on("cpu:1", LABELS)

    with refused("DEVICE_MISMATCH", "weight") as caught:
        criterion(logits, labels)
    origin = f"attribute of CrossEntropyLoss, created at test_five_failures.py:{line}"
    assert str(caught.value).splitlines() == [
        "cross_entropy: 'weight' is on cpu:0, but 'input' and 'target' are on cpu:1.",
        "  input   float32[10,5]  cpu:1  call argument",
        "  target  int64[10]      cpu:1  call argument",
        f"  weight  float32[5]     cpu:0  {origin}",
        "Fix: move 'weight' to cpu:1, or pass on_mismatch=\"copy\".",
    ]

    # Both fixes work.
    expected = torch.nn.functional.cross_entropy(LOGITS, LABELS, weight)
    copying = lt.nn.CrossEntropyLoss(weight=weight, on_mismatch="copy")
    torch.testing.assert_close(copying(logits, labels), expected)
    torch.testing.assert_close(criterion.place("cpu:1")(logits, labels), expected)


def test_unplaced_labels_follow_the_logits_and_misplaced_ones_are_named(client):
    logits = client.put("logits", LOGITS.numpy(), device="cpu:1")
    result = client.compute("cross_entropy", {"input": logits, "target": LABELS.numpy()})
    assert result.device == "cpu:1"
    with refused("DEVICE_MISMATCH", "target", says="move 'target' to cpu:1"):
        client.compute(
            "cross_entropy", {"input": logits, "target": lossd.on("cpu:0", LABELS.numpy())}
        )


@pytest.mark.parametrize("device", ["cpu:0", "cpu:1"])
def test_one_rule_places_every_tensor_and_module(client, lt, device):
    lt.set_default_device(device)
    table = client.create("table", (10, 4), init="normal")
    layer = client.put("layer", np.ones((3, 4), np.float32))
    criterion = lt.nn.CrossEntropyLoss(weight=torch.ones(3))
    assert {table.device, layer.device, criterion.device} == {device}

    hidden = client.compute("embedding", {"input": [1, 2], "weight": table}, keep=True)
    logits = client.compute("linear", {"input": hidden.output, "weight": layer}, keep=True)
    assert {hidden.output.device, logits.output.device} == {device}
    assert criterion(logits.output, torch.tensor([0, 2])).item() == pytest.approx(np.log(3))


def test_zeros_in_a_kl_target_give_the_same_finite_bits_on_every_device(client):
    target = np.zeros((4, 37), np.float32)
    target[:, :2] = 0.5
    log_probabilities = np.full_like(target, -np.inf)
    log_probabilities[:, :4] = np.log(0.25)

    def bits(client, device):
        arguments = {"input": log_probabilities, "target": target}
        options = {"reduction": "batchmean"}
        result = client.compute("kl_div", arguments, options, wrt=list(arguments), device=device)
        assert result.output == pytest.approx(np.log(2))
        assert not result.grads["target"][:, 2:].any()
        np.testing.assert_array_equal(result.grads["input"], -target / 4)
        return [array.tobytes() for array in (result.output, *result.grads.values())]

    with Server("--cpu_isa=scalar") as scalar, scalar.connect() as reference:
        assert bits(client, "cpu:0") == bits(client, "cpu:1") == bits(reference, "cpu:0")


def test_offsets_are_made_and_kept_where_the_lengths_are(client):
    client.default_device = "cpu:0"
    lengths = client.put("lengths", [[2], [0], [1]], device="cpu:1")
    result = client.compute("lengths_to_offsets", {"lengths": lengths}, keep="offsets")
    offsets = client.get("offsets")
    assert result.device == offsets.device == "cpu:1"
    assert offsets.numpy().tolist() == [0, 2, 2, 3]

    table = client.put("table", [[1.0], [10.0], [100.0]], device="cpu:1")
    arguments = {"input": [0, 1, 2], "weight": table, "offsets": offsets}
    bags = client.compute("embedding_bag", arguments, {"mode": "sum", "include_last_offset": True})
    assert bags.output.tolist() == [[11], [0], [100]]
