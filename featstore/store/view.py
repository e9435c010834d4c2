"""A store as an xarray Dataset."""

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from featstore.labels.filters import equal_to, matches
from featstore.runtime.errors import FeatstoreError, counted, some
from featstore.runtime.files import digest, digest_json
from featstore.runtime.progress import notice
from featstore.store.format import feature_dimension

if TYPE_CHECKING:
    from featstore.store.reader import Store

Labelled = TypeVar("Labelled", xr.Dataset, xr.DataArray)
DASK_ROWS = 8192
_SETTINGS = [
    *("model", "token", "label", "split", "layer", "dim", "seed", "final_norm"),
    *("query", "gallery", "exclude_same", "by", "group", "head", "control"),
]


class _LazyToken(BackendArray):
    """(layer, image, feature), read through the memory maps only when indexed."""

    def __init__(
        self, store: "Store", model: str, token: str, rows: np.ndarray, norm: bool
    ) -> None:
        stored = store.manifest.models[model]
        self._store, self._model, self._token, self._rows = store, model, token, rows
        self._layers = np.array(store.layers(model))
        self._norm = store.final_norm(model, token) if norm else None
        self.shape = len(self._layers), len(rows), stored.tokens[token].width
        # NumPy would sum float16 in float16, and get a mean of many rows wrong.
        self.dtype = np.dtype(np.float32)

    def __getitem__(self, key: Any) -> np.ndarray:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, key: tuple[Any, Any, Any]) -> np.ndarray:
        layers, rows = self._layers[key[0]], self._rows[key[1]]
        out = np.empty((*layers.shape, *rows.shape, self.shape[2]), self.dtype)
        for index, layer in np.ndenumerate(layers):
            values = self._store.matrix(self._model, int(layer), self._token)[rows]
            out[index] = self._norm(values) if self._norm else values
        return out[..., key[2]]


def image_coordinates(store: "Store", rows: np.ndarray) -> dict[str, Any]:
    """`image`, the row's number in the store, and every label along it."""
    labels = store.labels.iloc[rows]
    return {"image": rows} | {name: ("image", column.to_numpy()) for name, column in labels.items()}


def lazy_dataset(store: "Store", model: str, rows: np.ndarray, final_norm: bool) -> xr.Dataset:
    if unfinished := int((~store.done(model)[rows]).sum()):
        notice(f"{model} has no features for {counted(unfinished, 'row')}; those read as NaN.")
    tokens = {
        token: xr.Variable(
            ("layer", "image", feature_dimension(token)),
            indexing.LazilyIndexedArray(
                _LazyToken(store, model, token, rows, final_norm and token != "gram")
            ),
            encoding={"preferred_chunks": {"layer": 1, "image": DASK_ROWS}},
        )
        for token in store.tokens(model)
    }
    info = store.manifest.models[model].info
    attributes = {key: value for key, value in info.items() if isinstance(value, str | int)}
    return xr.Dataset(
        tokens,
        coords={"layer": store.layers(model)} | image_coordinates(store, rows),
        attrs=attributes | {"model": model, "final_norm_applied": int(final_norm)},
    )


def dask_dataset(store: "Store", model: str, rows: np.ndarray, final_norm: bool) -> xr.Dataset:
    dataset = lazy_dataset(store, model, rows, final_norm)
    versions = [store.manifest.plane(slot).version for slot in store.manifest.slots(model)]
    # Dask shares the results of tasks with equal names, so the name must follow the contents.
    name = digest_json([versions, digest(rows), final_norm, dataset.attrs])
    # Only the tokens are chunked: `groupby` and `sel` need the labels in memory.
    chunked = dataset.reset_coords(drop=True).chunk({"layer": 1, "image": DASK_ROWS}, token=name)
    return chunked.assign_coords(dataset.coords)


def select(data: Labelled, where: str | None = None, **labels: object) -> Labelled:
    """Keep the images that pass a filter expression and have the given labels.

    Unlike `sel`, this takes several labels and lists of values, and always keeps `image`.
    """
    along = {name: c.to_numpy() for name, c in data.coords.items() if c.dims == ("image",)}
    table = pd.DataFrame(along).drop(columns="image", errors="ignore")
    mask = equal_to(table, labels) if labels else np.ones(len(table), bool)
    return data.isel(
        image=np.flatnonzero(mask & matches(table, where, warn=True) if where else mask)
    )


def as_dataset(scores: pd.DataFrame) -> xr.Dataset:
    """Scores from `probe`, `evaluate` or `results` as arrays over whatever was varied.

    The raw baseline is at `dim` 0, and any other setting that does not apply is "".
    """
    table = scores.assign(dim=scores["dim"].fillna(0).astype(int))
    settings = [name for name in _SETTINGS if name in table]
    varied = [name for name in settings if table[name].nunique(dropna=False) > 1] or ["layer"]
    if table.duplicated(varied).any():
        raise FeatstoreError(
            f"Some scores have the same {some(varied, 20)}, and differ in recipe or rows. "
            "Keep one of each, for example with scores[scores.steps != 500]."
        )
    shared = {n: table[n].iloc[0] for n in settings if n not in varied and table[n].notna().all()}
    axes = [
        table[n].astype(object).fillna("").map(str) if table[n].hasnans else table[n]
        for n in varied
    ]
    values = table.drop(columns=[*settings, "recipe"]).astype({"steps": float, "n_train": float})
    index = pd.MultiIndex.from_arrays([axis.to_numpy() for axis in axes], names=varied)
    return xr.Dataset.from_dataframe(
        values.set_axis(index).astype({"probe": object})
    ).assign_coords(shared)
