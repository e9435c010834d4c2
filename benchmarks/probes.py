"""A probe sweep beside the plain autograd loop, on a 12-layer store with a `style` label."""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from measuring import FEATSTORE, line, product_rate, run, timed

from plain_probe import train_plainly  # isort: skip

import featstore
from featstore.retrieval.ranks import Metrics
from featstore.retrieval.scoring import score_queries
from featstore.retrieval.task import Task

DIMS = [16, 32, 64, 128, 256]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store", type=Path)
parser.add_argument("--layer", type=int, action="append", help="repeatable; by default all")
options = parser.parse_args()
original, layers = featstore.open(options.store), options.layer or list(range(1, 13))
features, labels = original.dataset("supervised").cls.values, original.labels


def plain_map(store, record, dtype):
    """The seconds that the plain loop trains for on the record's split, and its mAP."""
    held = featstore.load_probe(store, record.probe).held_out
    train = np.setdiff1d(np.arange(len(labels)), held)
    classes, x = labels[record.label].factorize(sort=True)[0], features[record.layer - 1]
    settings = int(record.dim), int(record.steps), int(record.seed), dtype
    seconds, weight = timed(train_plainly, x[train], classes[train], *settings)
    scores = score_queries(x.astype(float) @ weight.T, Task(classes, held, held), Metrics())
    return seconds, np.nanmean(scores["map"])


with tempfile.TemporaryDirectory() as folder:
    store = Path(folder, "s.zarr")
    featstore.import_features(features, store, labels=labels)
    copy = shutil.copytree(store, Path(folder, "copy.zarr"))
    flags = [
        "--label",
        "style",
        *(f"--dim={dim}" for dim in DIMS),
        *(f"--layer={n}" for n in layers),
    ]
    command, _ = run(*FEATSTORE, "probe", copy, *flags)
    again, _ = run(*FEATSTORE, "probe", copy, *flags)
    call, scores = timed(featstore.probe, store, label="style", dim=DIMS, layer=layers)
    probes = scores.dropna(subset="probe")
    plain = np.array([plain_map(store, record, torch.float32) for record in probes.itertuples()])
    peer = plain[:, 0].sum()
    line(f"plain float32 loop, training {len(probes)} probes", f"{peer:.1f} s")
    line("  featstore.probe, with scoring and saving", f"{call:.1f} s, {peer / call:.1f}×")
    line("  the command", f"{command:.1f} s, {peer / command:.1f}×; repeated, {again:.1f} s")
    # Each step projects 512 rows and compares them in pairs, forwards and backwards.
    work = probes["steps"] * 4 * 512 * probes["dim"] * (features.shape[2] + 512)
    line("  its matrix products, at the best rate", f"{work.sum() / product_rate():.1f} s")
    line("  largest gap in mAP", f"{np.abs(probes['map'] - plain[:, 1]).max():.5f}")
    for layer in (1, 6, 12):
        pairs = []
        for seed in (0, 1, 2):
            *_, record = featstore.probe(store, label="style", layer=layer, seed=seed).itertuples()
            pairs.append([record.map, plain_map(store, record, torch.float64)[1]])
        ours, theirs = np.mean(pairs, axis=0)
        line(f"layer {layer}, mAP over 3 seeds", f"{ours:.5f}; plain float64 {theirs:.5f}")
