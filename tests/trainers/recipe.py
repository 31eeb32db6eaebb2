"""What both training scripts are told, and the batches that they share."""

import json
import sys
from types import SimpleNamespace

import numpy as np

STEPS, LENGTH, VOCABULARY = 3, 12, 96
USUAL = {"lr": 1e-3, "eps": 1e-8, "decay": 0.1, "clip": 0, "aux": 0, "frozen": "nothing", "means": False, "layers": 2}


def microbatches(step):
    """Token ids, their next tokens, and each microbatch's share of the step's labels. The shares are unequal."""
    ids = np.random.default_rng(step).integers(1, VOCABULARY, (2, 2, LENGTH))
    labels = np.roll(ids, -1, -1)
    labels[0, :, 5:] = labels[1, :, -1:] = -100
    counts = (labels >= 0).sum((1, 2))
    return zip(ids, labels, (counts / counts.sum()).tolist(), strict=True)


def main(build, train):
    """`CHECKPOINT OPTIONS` trains once. `CHECKPOINT --each {FOLDER: OPTIONS}` captures several runs in one process."""
    checkpoint, given = sys.argv[1], json.loads(sys.argv[-1])
    if "--each" not in sys.argv:
        options = SimpleNamespace(**USUAL | given)
        train(build(checkpoint, options), options)
        return
    from alignment import capture_model

    for folder, changes in given.items():
        options = SimpleNamespace(**USUAL | changes)
        with capture_model(model := build(checkpoint, options), folder):
            train(model, options)
