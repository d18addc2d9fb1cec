"""Trains a classifier on scikit-learn's digits through lossd, with NumPy alone.

Usage: digits.py ADDRESS, of a server with the devices cpu:0 and cpu:1.
"""

import hashlib
import sys

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

import lossd

Floats = NDArray[np.float32]
Labels = NDArray[np.int64]

STEPS = 200
LEARNING_RATE = 2.0


def train(client: lossd.Client, images: Floats, labels: Labels) -> dict[str, Floats]:
    """Gradient descent on a linear layer. The training set goes up once, and stays."""
    inputs, targets = client.put(None, images), client.put(None, labels)
    layer = {"weight": np.zeros((10, 64), np.float32), "bias": np.zeros(10, np.float32)}
    for step in range(STEPS + 1):
        logits = client.compute("linear", {"input": inputs, **layer}).output
        loss = client.compute("cross_entropy", {"input": logits, "target": targets}, wrt=["input"])
        backward = client.compute(
            "linear",
            {"input": inputs, **layer},
            wrt=["weight", "bias"],
            grad_output=loss.grads["input"],
            gradients_only=True,
        )
        for name, grad in backward.grads.items():
            layer[name] -= LEARNING_RATE * grad
        if step % 50 == 0 and client.default_device == "cpu:0":
            print(f"  step {step:3}  loss {loss.output:.4f}  on {loss.device}")
    return layer


def accuracy(
    client: lossd.Client, layer: dict[str, Floats], images: Floats, labels: Labels
) -> float:
    logits = client.compute("linear", {"input": images, **layer}).output
    result = client.compute("cross_entropy", {"input": logits, "target": labels})
    return int(result.extras["correct"]) / len(labels)


def show_misplaced_weight(client: lossd.Client) -> None:
    weight = client.put(None, np.ones(10, np.float32), device="cpu:0", origin="made in digits.py")
    logits = lossd.on("cpu:1", np.zeros((32, 10), np.float32))
    labels = lossd.on("cpu:1", np.zeros(32, np.int64))
    try:
        client.compute("cross_entropy", {"input": logits, "target": labels, "weight": weight})
    except lossd.Error as error:
        print(f"{error.reason}\n{error}")


def main(address: str) -> None:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.data[order] / 16).astype(np.float32), digits.target[order]
    held_out = len(labels) // 5

    with lossd.connect(address) as client:
        print("\nTraining a linear classifier on the digits, once on each device:")
        layers = {}
        for device in ("cpu:0", "cpu:1"):
            client.default_device = device
            layers[device] = train(client, images[held_out:], labels[held_out:])
        score = accuracy(client, layers["cpu:0"], images[:held_out], labels[:held_out])
        print(f"  held-out accuracy {score:.1%}")

        print("\nThe trained weights have the same bits:")
        for device, layer in layers.items():
            digest = hashlib.sha256(layer["weight"].tobytes() + layer["bias"].tobytes())
            print(f"  {device}  digest {digest.hexdigest()[:32]}")

        print("\nA class weight on the wrong device gives this error:")
        show_misplaced_weight(client)


if __name__ == "__main__":
    main(sys.argv[1])
