"""A real service on a free loopback port, and a store with awkward labels to put behind it."""

import threading
from contextlib import contextmanager

import numpy as np
import pandas as pd
from tiny import put

import featstore
from featstore.service.server import prepare

MARKUP = '<img src=x onerror="document.title=1">'
SECRET = "a-token-of-enough-length"


@contextmanager
def serving(store, token=None):
    server, listener = prepare(store, host="127.0.0.1", port=0, token=token, device=None)
    thread = threading.Thread(target=server.run, args=([listener],))
    with listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def pictured_store(folder, model):
    """Ten contents in six styles, with probes of both labels at layers 1 and 3."""
    content, style = np.divmod(np.arange(60), 6)
    table = pd.DataFrame(
        {
            "path": [f"{number:02}.png" for number in range(60)],
            "content": [f"c{number}" if number else MARKUP for number in content],
            "style": [f"s{number}" for number in style],
            "lam": style / 10,
            "score": [None, *(f"00{number % 2}" for number in range(59))],
        }
    )
    for seed, name in enumerate(table["path"]):
        put(folder / "images" / name, seed)
    table.to_csv(folder / "images" / "labels.csv", index=False)
    featstore.extract(
        folder / "images", path := folder / "s.zarr", model=model, precision="float32"
    )
    featstore.probe(path, layer=[1, 3], dim=8, steps=2, split="instance")
    return path


def plain_neighbours(features, vector, k, allowed=None):
    """The first k rows by cosine, and their cosines, in extended precision."""
    rows, vector = np.asarray(features, np.longdouble), np.asarray(vector, np.longdouble)
    cosines = rows @ vector / np.sqrt((rows**2).sum(axis=1) * (vector**2).sum())
    order = np.argsort(-cosines, kind="stable")
    order = order[allowed[order]] if allowed is not None else order
    return order[:k].tolist(), cosines[order[:k]].astype(float)
