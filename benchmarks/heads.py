"""The logistic sweep beside scikit-learn's, on made-up features; or one large head's memory."""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import FEATSTORE, line, run, timed
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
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
parser.add_argument("--peer-layers", type=int, default=2, help="how many scikit-learn is timed on")
parser.add_argument("--decay", type=float, default=0.5, help="axis k has spread k ** -decay")
parser.add_argument("--memory", action="store_true", help="measure peak private memory (Linux)")
options = parser.parse_args()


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
    line("  heads that did not converge", scores["unconverged"].sum())
    timed_layers = [
        part[len(part) // 2] for part in np.array_split(store.layers(), options.peer_layers)
    ]
    y, lam, peer = store.labels["category"].to_numpy(), store.labels["lam"].to_numpy(), []
    for layer in map(int, timed_layers):
        ours, x = scores.loc[layer], store.matrix(layer=layer)
        head = load_head(store, ours["probe"])
        train, test = head.train, head.held_out
        inner = split_again(store, "rows", "category", 42, train, numeric=False)
        took, (scaler, model, chosen) = timed(peer_sweep, x[train], y[train], inner)
        peer.append(took)
        found = model.score(scaler.transform(x[test]), y[test])
        line(
            f"scikit-learn, layer {layer}",
            f"{took:.1f} s; strength {chosen:g}, accuracy {found:.4f}",
        )
        model.set_params(C=1 / ours["strength"], max_iter=1000, tol=1e-5)
        model.fit(scaler.transform(x[train]), y[train])
        theirs = model.score(scaler.transform(x[test]), y[test])
        both = f"{theirs:.4f}; featstore {ours['accuracy']:.4f}"
        line(f"  accuracy at featstore's strength {ours['strength']:g}, converged", both)
        ridge = featstore.probe(store, head="ridge", layer=layer).iloc[0]
        head, scaler = load_head(store, ridge["probe"]), StandardScaler()
        model = Ridge(ridge["strength"]).fit(scaler.fit_transform(x[head.train]), lam[head.train])
        theirs = model.score(scaler.transform(x[head.held_out]), lam[head.held_out])
        line(
            f"  ridge R² at strength {ridge['strength']:g}",
            f"{theirs:.5f}; featstore {ridge['r2']:.5f}",
        )
    whole = np.mean(peer) * options.layers
    scaled = f"scikit-learn, scaled from {len(peer)} layers to {options.layers}"
    line(scaled, f"{whole:.1f} s; featstore is {whole / seconds:.1f}× as fast")


def memory(store):
    for flags in (["--head", "logistic", "--strength", "100"], ["--head", "ridge"]):
        command, peak, start = [*FEATSTORE, "probe", store.path, *flags], 0, time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")[2]
                peak = max(peak, int([*status.split(), 0][0]))
                time.sleep(0.02)
        if process.returncode:
            sys.exit(process.returncode)
        found = f"{peak / 1024:,.0f} MB private, {time.perf_counter() - start:.0f} s"
        line(f"{' '.join(flags)}, {options.rows:,} × {options.width}", found)


warnings.simplefilter("ignore", ConvergenceWarning)
with tempfile.TemporaryDirectory() as name:
    (memory if options.memory else sweep)(make_store(Path(name)))
