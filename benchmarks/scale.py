"""Time, private memory and disk reads of each command, on synthetic stores of growing size.

Linux only. The largest store takes 28 GB of disk; give it more layers than fit in memory.
With --images it times `generate` and `extract` instead, each twice, in up to 20 GB.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import FEATSTORE, watched

from tiny import put, save_tiny  # isort: skip

import featstore

WIDTH = 768
SAMPLE = "--sample 1000"
COMMANDS = [
    "import x.npy one.zarr --labels labels.parquet",
    "export one.zarr one.h5",
    "info s.zarr",
    "verify s.zarr",
    f"probe s.zarr --label style --steps 500 {SAMPLE}",
    f"probe one.zarr --label style {SAMPLE}",
    f"evaluate one.zarr --label style {SAMPLE}",
    "probe one.zarr --head ridge",
    "probe one.zarr --head logistic --label content_category",
    "search one.zarr --row 0",
    "index one.zarr",
    "compare s.zarr --layer 1 --layer 2",
    f"study one.zarr --label style --only curves --only errors --dim 256 --steps 500 {SAMPLE}",
    "report one.zarr report",
]
IMAGE_COMMANDS = [
    *["generate grid contents styles grid"] * 2,
    *["extract grid s.zarr --model m=./model"] * 2,
]


def make(folder, n_rows, n_layers):
    """A square grid whose features are a content's vector, a fainter style's, and noise."""
    random, side = np.random.default_rng(0), round(n_rows**0.5)
    content, style = np.divmod(np.arange(n_rows), side)
    names = {"content": content, "content_category": content % 10, "style": style}
    labels = pd.DataFrame(names | {"style_category": style % 10}).astype(str)
    labels.assign(lam=style % 5 / 4).to_parquet(folder / "labels.parquet")
    contents, styles = random.standard_normal((2, side + 1, WIDTH), np.float32)
    layer = np.lib.format.open_memmap(folder / "x.npy", "w+", np.float32, (n_rows, WIDTH))
    for rows in np.array_split(np.arange(n_rows), n_rows // 10_000 + 1):
        noise = random.standard_normal((len(rows), WIDTH), np.float32)
        layer[rows] = contents[content[rows]] + 0.3 * styles[style[rows]] + noise
    layer.flush()
    layers = np.broadcast_to(layer, (n_layers, *layer.shape))
    featstore.import_features(layers, folder / "s.zarr", labels=folder / "labels.parquet")


def make_pools(folder, n_rows):
    """A square grid's inputs, and a model of two 768-wide layers that costs little to run."""
    for number in range(round(n_rows**0.5)):
        put(folder / "contents" / f"c{number}.png", 2 * number)
        put(folder / "styles" / f"s{number}.png", 2 * number + 1)
    save_tiny(folder / "model", embed_dim=WIDTH, depth=2, patch_size=32, mlp_ratio=0.01)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, action="append", help="repeatable")
parser.add_argument("--layers", type=int, default=9)
parser.add_argument("--only", action="append", help="commands that start so; repeatable")
parser.add_argument("--images", action="store_true")
options = parser.parse_args()
for n_rows in options.rows or [10_000, 100_000, 1_000_000]:
    print(f"{n_rows:,} rows; a layer holds {n_rows * WIDTH * 4 / 1e9:.2f} GB")
    with tempfile.TemporaryDirectory() as name:
        if options.images:
            make_pools(Path(name), n_rows)
        else:
            make(Path(name), n_rows, options.layers)
        for command in IMAGE_COMMANDS if options.images else COMMANDS:
            if command.startswith(("import", *(options.only or [""]))):
                seconds, private, read = watched(*FEATSTORE, *command.split(), cwd=name)
                print(
                    f"{seconds:7.1f} s {private:6,.0f} MB {read:6.1f} GB read", command, flush=True
                )
