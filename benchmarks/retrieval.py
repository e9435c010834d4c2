"""Recall@1 and full mAP beside pytorch-metric-learning, each in a process of its own.

With --large, the study's 200,000 rows instead, which the peer has not the memory for.
"""

import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import FEATSTORE, line, peak_megabytes, run, timed, watched

import featstore


def ours(folder):
    evaluate = featstore.evaluate
    before = peak_megabytes()
    seconds, scores = timed(evaluate, folder / "a.zarr", "category")
    return seconds, peak_megabytes() - before, scores["recall_at_1"][0], scores["map"][0]


def peer(folder):
    import torch

    if version("pytorch-metric-learning").startswith("2."):
        from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
    else:
        from pytorch_metric_learning.evaluation import AccuracyCalculator

    features, classes = (torch.from_numpy(np.load(folder / name)) for name in ("x.npy", "y.npy"))
    calculator = AccuracyCalculator(include=("precision_at_1", "mean_average_precision"))
    before = peak_megabytes()
    seconds, scores = timed(calculator.get_accuracy, features, classes)
    values = scores["precision_at_1"], scores["mean_average_precision"]
    return seconds, peak_megabytes() - before, *values


def vectors(n_rows, n_classes, signal=0.4):
    random, classes = np.random.default_rng(0), np.arange(n_rows) % n_classes
    features = signal * random.normal(size=(n_classes, 256))[classes]
    features += random.normal(size=(n_rows, 256))
    return (features / np.linalg.norm(features, axis=1, keepdims=True)).astype(np.float32), classes


def large(signal):
    features, classes = vectors(200_000, 200, signal)
    with tempfile.TemporaryDirectory() as name:
        store = Path(name, "s.zarr")
        featstore.import_features(features, store, labels=pd.DataFrame({"category": classes}))
        seconds, memory, _ = watched(*FEATSTORE, "evaluate", store, "--label", "category")
        mean_ap = featstore.open(store).results()["map"].item()
    line(f"200,000 × 256, 200 classes, mAP {mean_ap:.2f}", f"{seconds:.0f} s, {memory:.0f} MB")


def compare(n_rows, n_classes):
    features, classes = vectors(n_rows, n_classes)
    with tempfile.TemporaryDirectory() as name:
        folder, labels = Path(name), pd.DataFrame({"category": classes})
        np.save(folder / "x.npy", features)
        np.save(folder / "y.npy", classes)
        for store in ("a.zarr", "b.zarr"):  # two, since a store remembers its scores
            featstore.import_features(features, folder / store, labels=labels)
        found = {
            s: json.loads(run(sys.executable, __file__, s, folder)[1]) for s in ("peer", "ours")
        }
        command, _ = run(*FEATSTORE, "evaluate", folder / "b.zarr", "--label", "category")
    print(f"{n_rows:,} × 256, {n_classes} classes")
    gallery, out = features.copy(), np.empty((500, n_rows), np.float32)
    blocks = np.split(features, n_rows // 500)
    product, _ = timed(lambda: [np.matmul(block, gallery.T, out=out) for block in blocks])
    line("  the float32 similarity product alone", f"{product:.2f} s")
    for side, (seconds, memory, recall, mean_ap) in found.items():
        line(f"  {side}", f"{seconds:.2f} s, {memory:.0f} MB, R@1 {recall:.6f}, mAP {mean_ap:.6f}")
    line(
        "  ratio; the whole command", f"{found['peer'][0] / found['ours'][0]:.1f}×; {command:.2f} s"
    )


if len(sys.argv) == 3:
    print(json.dumps({"ours": ours, "peer": peer}[sys.argv[1]](Path(sys.argv[2]))))
elif sys.argv[1:] == ["--large"]:
    for signal in (0.65, 0.4):
        large(signal)
else:
    for size in ((10_000, 200), (10_000, 2000), (10_000, 2), (1000, 20)):
        compare(*size)
