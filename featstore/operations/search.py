"""`search`: the stored rows nearest to a row, a picture or a vector."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from featstore.images.container import UnreadableImage
from featstore.images.decoding import check_size
from featstore.labels.filters import matches
from featstore.operations.import_features import load_array
from featstore.operations.options import OneOrMore, as_ints, as_list
from featstore.operations.searcher import Query, Searcher, Target
from featstore.runtime.errors import FeatstoreError, counted, some, system_errors
from featstore.runtime.files import PathLike
from featstore.runtime.progress import notice
from featstore.store.reader import Store, open_store


@system_errors
def search(
    store: PathLike | Store,
    image: PathLike | Image.Image | bytes | None = None,
    *,
    row: int | None = None,
    vector: Any = None,
    k: int = 10,
    model: OneOrMore[str] = None,
    layer: OneOrMore[int] = None,
    token: str | None = None,
    final_norm: bool = False,
    probe: str | None = None,
    where: str | None = None,
    exclude_same: OneOrMore[str] = None,
    approximate: bool = False,
    device: str | None = None,
) -> pd.DataFrame:
    """The nearest rows by cosine similarity, with their labels; k for each model and layer.

    Args:
        store: A store or its path.
        image: A picture's file, bytes or Pillow image; or the `path` of a stored row.
        row: A stored row's number, in place of `image`. A row is never its own neighbour.
        vector: Features as extracted, (feature,), or their `.npy` file, in place of `image`.
        k: How many neighbours, up to 1,000.
        model: By default every stored model that can take the query.
        layer: By default every stored layer.
        token: `cls` (the default), `patch_mean` or `gram`.
        final_norm: Apply the model's final norm to the query and the rows first.
        probe: A saved probe's id. It decides the model, layer and token.
        where: A filter for the rows searched, such as `lam == 1`.
        exclude_same: Skip rows that share one of these labels with the stored query.
        approximate: Use the approximate index, building it if need be. Filtered search is exact.
        device: Where a new picture's features are computed.
    """
    store, searcher = open_store(store), Searcher(device)
    query, [k] = _query(store, image, row, vector), as_ints("k", [k])
    chosen = targets(searcher, store, model, layer, token, final_norm, probe, query)
    if isinstance(query, np.ndarray) and len(chosen) > 1:
        raise FeatstoreError(
            "A vector comes from one model and layer. Give one --model and --layer."
        )
    if where:
        matches(store.label_text, where, warn=True)
    tables = []
    for target in chosen:
        found = searcher.nearest(
            store,
            target,
            query,
            k,
            where=where,
            exclude_same=as_list(exclude_same),
            approximately=approximate,
        )
        if not found.n_gallery:
            raise FeatstoreError(
                f"No row with features from {target.slot.model} is left to search. "
                "Loosen --where or --exclude-same, or add images."
            )
        if lacking := int((~searcher.gallery(store, target).usable).sum()):
            notice(f"Leaving out {counted(lacking, 'row')} with no vector in {target.slot}.")
        columns = target.record | {
            "approximate": found.index_recall is not None,
            "index_recall": np.nan if found.index_recall is None else found.index_recall,
            "rank": np.arange(1, len(found.rows) + 1),
            "row": found.rows,
            "score": found.scores,
        }
        if target.probe:
            columns["held_out"] = np.isin(found.rows, target.probe.held_out)
        labels = store.labels.iloc[found.rows].reset_index(drop=True)
        for name in labels.columns.intersection(list(columns)):
            labels = labels.rename(columns={name: f"_{name}"})  # no label starts with one
        tables.append(pd.DataFrame(columns).join(labels))
    return pd.concat(tables, ignore_index=True)


def targets(
    searcher: Searcher,
    store: Store,
    model: OneOrMore[str],
    layer: OneOrMore[int],
    token: str | None,
    final_norm: bool,
    probe: str | None,
    query: Query | None = None,
) -> list[Target]:
    """A space for each model and layer. Unnamed models that cannot take the query are left out."""
    models, layers = as_list(model), as_ints("layer", layer)
    if not models and probe is None:
        models = [name for name in store.models if _can_take(store, name, query)] or store.models
        if not models:
            raise FeatstoreError(f"{store.path} has no features yet. Run `featstore extract`.")
        if others := [name for name in store.models if name not in models]:
            notice(f"Leaving out {some(others)}: unfinished, or imported without its weights.")
    every = probe is None and not isinstance(query, np.ndarray)
    return [
        searcher.target(store, name, number, token, final_norm, probe, query)
        for name in models or [None]
        for number in layers or (store.layers(name) if every else [None])  # type: ignore[list-item]
    ]


def _can_take(store: Store, model: str, query: Query | None) -> bool:
    if isinstance(query, bytes) and "spec" not in store.manifest.models[model].info:
        return False
    done = store.done(model)
    return bool((done[query : query + 1] if isinstance(query, int) else done).any())


def _query(store: Store, image: Any, row: Any, vector: Any) -> Query:
    if sum(value is not None for value in (image, row, vector)) != 1:
        raise FeatstoreError("Give one thing to search for: an image, --row or --vector.")
    if row is not None:
        if np.ndim(row):
            raise FeatstoreError("row takes one row's number. Search for each in turn.")
        return int(as_ints("row", [row])[0])
    if vector is not None:
        if isinstance(vector, str | os.PathLike):
            vector = load_array(Path(vector).expanduser())
        if (array := np.asarray(vector)).dtype.kind not in "fiu":
            raise FeatstoreError(f"A vector holds numbers; got {array.dtype}.")
        return np.array(array[0] if array.ndim == 2 and len(array) == 1 else array, np.float64)
    if isinstance(image, bytes):
        return image
    if isinstance(image, Image.Image):
        # Through a lossless file, so that it is turned upright and made RGB as a file would be.
        kind = "PNG" if image.mode in ("P", "RGB") else "TIFF"
        image.save(file := io.BytesIO(), kind, exif=image.getexif().tobytes())
        return file.getvalue()
    if not isinstance(image, str | os.PathLike):
        raise FeatstoreError(
            f"An image is a path, bytes or a Pillow image; got {type(image).__name__}. "
            "A row's number goes in row=, and features in vector=."
        )
    return _file_or_row(store, os.fspath(image))


def _file_or_row(store: Store, name: str) -> Query:
    if (path := Path(name).expanduser()).is_file():
        try:
            check_size(path.stat().st_size)
        except UnreadableImage as error:
            raise FeatstoreError(f"{name} cannot be used: {error}.") from error
        return path.read_bytes()
    rows = np.flatnonzero(store.label_text["path"] == name.encode(errors="replace").decode())
    if len(rows) > 1:
        raise FeatstoreError(f"Rows {some(rows)} all have the path {name!r}. Choose with --row.")
    if not len(rows):
        raise FeatstoreError(
            f"{name!r} is neither an image file nor the path of a stored row. Check it, or give "
            "a row's number with --row."
        )
    return int(rows[0])
