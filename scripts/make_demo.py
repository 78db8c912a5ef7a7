"""Train the classifier that `qnn demo` embeds, and write it with its data.

    python scripts/make_demo.py        (needs scikit-learn, for the data alone)

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, 1998; CC BY 4.0).
"""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

OUTPUT = Path(__file__).parents[1] / "qnn/cli/digits/digits.npz"
WIDTH, EPOCHS, BATCH = 32, 30, 32
TEST, CALIBRATION = 500, 128
STRIDES = {"conv1": 1, "conv2": 2}


def windows(stride):
    """What each tap of a 3x3 window sees of a padded 8x8 image."""
    return [np.s_[:, i : i + 8 : stride, j : j + 8 : stride] for i in range(3) for j in range(3)]


def forward(weights, x):
    """Return the logits, and what each layer read and wrote."""
    saved = []
    for name, stride in STRIDES.items():
        padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
        patches = np.concatenate([padded[tap] for tap in windows(stride)], axis=-1)
        filters = weights[f"{name}.weight"].reshape(WIDTH, -1)
        x = np.maximum(patches @ filters.T + weights[f"{name}.bias"], 0)
        saved.append((patches, x))
    return x.reshape(len(x), -1) @ weights["logits.weight"].T + weights["logits.bias"], saved


def gradients(weights, x, labels):
    """The gradients of the mean cross-entropy."""
    logits, saved = forward(weights, x)
    odds = np.exp(logits - logits.max(1, keepdims=True))
    error = (odds / odds.sum(1, keepdims=True) - np.eye(10)[labels]) / len(x)
    features = saved[-1][1]
    found = {"logits.weight": error.T @ features.reshape(len(x), -1), "logits.bias": error.sum(0)}
    error = (error @ weights["logits.weight"]).reshape(features.shape)
    for (name, stride), (patches, result) in zip(
        reversed(STRIDES.items()), saved[::-1], strict=True
    ):
        filters, error = weights[f"{name}.weight"], error * (result > 0)
        found[f"{name}.bias"] = error.sum((0, 1, 2))
        found[f"{name}.weight"] = np.tensordot(error, patches, [(0, 1, 2)] * 2).reshape(
            filters.shape
        )
        padded = np.zeros((len(x), 10, 10, filters.shape[-1]))
        for index, tap in enumerate(windows(stride)):
            padded[tap] += error @ filters[:, index // 3, index % 3]
        error = padded[:, 1:-1, 1:-1]
    return found


def train(x, labels, random):
    shapes = {"conv1": (WIDTH, 3, 3, 1), "conv2": (WIDTH, 3, 3, WIDTH), "logits": (10, 16 * WIDTH)}
    weights = {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
        weights[f"{name}.bias"] = np.zeros(shape[0])
    momentum = dict.fromkeys(weights, 0)
    for epoch in range(EPOCHS):
        for batch in np.array_split(random.permutation(len(x)), len(x) // BATCH):
            for name, gradient in gradients(weights, x[batch], labels[batch]).items():
                momentum[name] = 0.9 * momentum[name] + gradient + 1e-4 * weights[name]
                weights[name] -= 0.05 * (1 - epoch / EPOCHS) * momentum[name]
    return {name: array.astype(np.float32) for name, array in weights.items()}


def main():
    random, digits = np.random.default_rng(0), load_digits()
    order = random.permutation(len(digits.images))
    pixels = digits.images[order, ..., None].astype(np.uint8)
    labels = digits.target[order].astype(np.uint8)
    weights = train(pixels[TEST:] / 16, labels[TEST:], random)
    answers = forward(weights, pixels[:TEST] / 16)[0].argmax(1)
    print(f"test accuracy: {np.mean(answers == labels[:TEST]):.1%}")
    data = {"test": pixels[:TEST], "labels": labels[:TEST], "calibration": pixels[-CALIBRATION:]}
    np.savez_compressed(OUTPUT, **weights, **data)


if __name__ == "__main__":
    main()
