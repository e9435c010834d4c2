"""The logistic sweep beside scikit-learn's, on made-up features."""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import FEATSTORE, line, run, timed
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import featstore
from featstore.operations.embed import load_head
from featstore.operations.saved_splits import split_again
from featstore.probes.fitting import STRENGTHS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=20_000)
parser.add_argument("--width", type=int, default=768)
parser.add_argument("--classes", type=int, default=100)
parser.add_argument("--layers", type=int, default=12)
parser.add_argument(
    "--seconds",
    type=float,
    default=300,
    help="scikit-learn starts no further layer that would take the run past this",
)
parser.add_argument("--decay", type=float, default=0.5, help="axis k has spread k ** -decay")
options, began = parser.parse_args(), time.perf_counter()


def make_store(folder):
    """Gaussian classes that part with depth, in correlated features far from the origin."""
    random, width = np.random.default_rng(0), options.width
    classes = np.arange(options.rows) % options.classes
    shape, lam = (options.layers, options.rows, width), random.random(options.rows)
    features = np.lib.format.open_memmap(folder / "x.npy", "w+", np.float32, shape)
    for layer, apart in zip(features, np.linspace(2, 5, options.layers), strict=True):
        axes = np.linalg.qr(random.normal(size=(width, width)))[0]
        mixing = np.float32(np.arange(1, width + 1)[:, None] ** -options.decay * axes)
        means = np.float32(random.normal(size=(options.classes, width)) * apart / width**0.5)
        for start in range(0, options.rows, 10_000):
            block = slice(start, start + 10_000)
            x = random.standard_normal(layer[block].shape, np.float32) + means[classes[block]]
            x[:, 0] += 5 * lam[block]
            layer[block] = x @ mixing + 1
    features.flush()
    labels = pd.DataFrame({"category": classes, "lam": lam})
    return featstore.import_features(folder / "x.npy", folder / "s.zarr", labels=labels)


def peer_sweep(x, y, inner):
    """The same choice and refit, in float32 with warm starts and the default 100 iterations."""
    scaler = StandardScaler()
    x, model, tried = scaler.fit_transform(x), LogisticRegression(warm_start=True), []
    fit, check = (x[inner.train], y[inner.train]), (x[inner.held_out], y[inner.held_out])
    for strength in STRENGTHS:
        model.set_params(C=1 / strength).fit(*fit)
        tried.append((model.score(*check), strength, model.coef_, model.intercept_))
    _, strength, model.coef_, model.intercept_ = max(tried, key=lambda each: each[:2])
    return scaler, model.set_params(C=1 / strength).fit(x, y), strength


def sweep(store):
    seconds, _ = run(*FEATSTORE, "probe", store.path, "--head", "logistic")
    scores = featstore.probe(store, head="logistic").query("head == 'logistic'").set_index("layer")
    size = f"{options.layers} × {len(STRENGTHS)} fits, {options.rows:,} × {options.width}"
    line(f"featstore probe --head logistic, {size}", f"{seconds:.1f} s, with start-up and kNN")
    line("  classes; training rows", f"{options.classes}; {scores['n_train'].max():,}")
    line("  heads that did not converge", scores["unconverged"].sum())
    y, peer = store.labels["category"].to_numpy(), {}
    # Classes part steadily with depth, so layers taken from the middle outwards stand for all.
    for layer in sorted(store.layers(), key=lambda layer: abs(2 * layer - options.layers - 1)):
        if peer and time.perf_counter() - began + max(peer.values()) > options.seconds:
            break
        ours, x = scores.loc[layer], store.matrix(layer=layer)
        head = load_head(store, ours["probe"])
        train, test = head.train, head.held_out
        inner = split_again(store, "rows", "category", 42, train, numeric=False)
        peer[layer], (scaler, model, chosen) = timed(peer_sweep, x[train], y[train], inner)
        both = f"{model.score(scaler.transform(x[test]), y[test]):.4f} at {chosen:g}"
        both += f"; featstore {ours['accuracy']:.4f} at {ours['strength']:g}"
        line(f"scikit-learn, layer {layer}", f"{peer[layer]:.1f} s; accuracy {both}")
        if len(peer) == 1:
            agreement(store, layer, head, ours["accuracy"])
    whole, named = np.mean([*peer.values()]) * options.layers, ", ".join(map(str, sorted(peer)))
    how = "all layers" if len(peer) == options.layers else f"scaled up from layers {named}"
    line(f"scikit-learn, {how}", f"{whole:.1f} s; featstore is {whole / seconds:.1f}× as fast")


def agreement(store, layer, head, accuracy):
    """Both libraries' held-out scores at the strengths that featstore chose."""
    x = store.matrix(layer=layer)

    def theirs(model, head, label):
        y, model = store.labels[label].to_numpy(), make_pipeline(StandardScaler(), model)
        return model.fit(x[head.train], y[head.train]).score(x[head.held_out], y[head.held_out])

    strength = head.settings["strength"]
    found = theirs(LogisticRegression(C=1 / strength, max_iter=300, tol=1e-5), head, "category")
    line(f"  accuracy at strength {strength:g}", f"{found:.4f}; featstore {accuracy:.4f}")
    ours = featstore.probe(store, head="ridge", layer=layer).iloc[0]
    found = theirs(Ridge(ours["strength"]), load_head(store, ours["probe"]), "lam")
    line(f"  ridge R² at strength {ours['strength']:g}", f"{found:.5f}; featstore {ours['r2']:.5f}")


warnings.simplefilter("ignore", ConvergenceWarning)
with tempfile.TemporaryDirectory() as name:
    sweep(make_store(Path(name)))
