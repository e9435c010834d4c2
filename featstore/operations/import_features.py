"""`import`: features computed elsewhere, or another store, as a store."""

from pathlib import Path

import numpy as np
import pandas as pd

from featstore.labels.tables import TEXT, read_table
from featstore.operations.export import copy_store
from featstore.operations.options import OneOrMore, as_list, check_space, new_path
from featstore.runtime.errors import FeatstoreError, counted, some, system_errors
from featstore.runtime.files import PathLike
from featstore.runtime.progress import notice, progress
from featstore.store import commits
from featstore.store.convert import is_hdf5_name, to_hdf5
from featstore.store.format import DIGEST, GONE, SOURCE, STAMP, Model, Slot
from featstore.store.reader import Store
from featstore.store.writer import Transaction, new_store, transaction

MOST_WIDTH = 65_536


@system_errors
def import_features(
    file: PathLike | np.ndarray,
    store: PathLike,
    *,
    labels: PathLike | pd.DataFrame | None = None,
    model: str | None = None,
    layer: OneOrMore[int] = None,
) -> Store:
    """Store an array of shape (image, feature) or (layer, image, feature), or convert a store.

    Args:
        file: An `.npy` file or an array; or a store in either form, to copy whole.
        store: A new store, or a Zarr store that has these rows and gains a model.
        labels: A table with one row for each image, in the array's order.
        model: The name to store the features under; `imported` by default.
        layer: The numbers of the array's layers; by default 1, 2, and so on.
    """
    if not isinstance(file, np.ndarray) and Path(file).suffix.lower() != ".npy":
        if Path(file).is_file() and not is_hdf5_name(Path(file)):
            raise FeatstoreError(f"{file} is neither an .npy array nor a store. Use numpy.save.")
        if labels is not None or model or as_list(layer):
            raise FeatstoreError(
                "A store is imported whole. Leave out --labels, --model and --layer."
            )
        copy_store(Store(file), new_path(store))
        return Store(store)
    array = _checked(file if isinstance(file, np.ndarray) else load_array(Path(file).expanduser()))
    layers = as_list(layer) or list(range(1, len(array) + 1))
    if len(layers) != len(array) or min(layers) < 1:
        raise FeatstoreError(
            f"The array has {counted(len(array), 'layer')}. Give --layer once for each, from 1 up."
        )
    n_rows = array.shape[1]
    table = pd.DataFrame(index=range(n_rows)) if labels is None else read_table(labels, rows=n_rows)
    if len(table) != n_rows:
        raise FeatstoreError(
            f"The array has {counted(n_rows, 'image')}, and the labels have "
            f"{counted(len(table), 'row')}. Give one row for each image, in the array's order."
        )
    if "path" in table and len(twice := table["path"][table["path"].duplicated()]):
        raise FeatstoreError(f"The labels repeat a path: {some(twice)}. Give each row its own.")
    path, name = Path(store).expanduser().resolve(), model or "imported"
    check_space(path, array.size * 4 * (2 if is_hdf5_name(path) else 1))
    if is_hdf5_name(path):
        with commits.scratch_beside(new_path(path)) as root:
            with new_store(root) as change:
                _add(change, name, array, layers, table)
            to_hdf5(Store(root), path)
    else:
        with (
            new_store(path) if commits.is_vacant(path) else transaction(Store(path).path) as change
        ):
            _add(change, name, array, layers, table)
    return Store(path)


def load_array(path: Path) -> np.ndarray:
    if not path.is_file():
        raise FeatstoreError(f"There is no file at {path}. Check the path.")
    try:
        return np.lib.format.open_memmap(path, mode="r")  # which never unpickles
    except ValueError as error:
        raise FeatstoreError(
            f"{path} is not a whole .npy array of numbers ({error}). Write it with numpy.save."
        ) from error


def _checked(array: np.ndarray) -> np.ndarray:
    """The array as (layer, image, feature)."""
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "fiu":
        raise FeatstoreError(
            "Expected numbers of shape (image, feature) or (layer, image, feature); "
            f"got {array.dtype} of shape {array.shape}."
        )
    if array.shape[-1] > MOST_WIDTH:
        raise FeatstoreError(f"{array.shape[-1]:,} features is over the limit of {MOST_WIDTH:,}.")
    return array if array.ndim == 3 else array[None]


def _add(
    change: Transaction, name: str, array: np.ndarray, layers: list[int], table: pd.DataFrame
) -> None:
    if name in change.manifest.models:
        raise FeatstoreError(
            f"The store already has a model {name!r}. Choose another with --model."
        )
    rows = np.arange(len(table))
    if len(change.rows):
        rows = _join(change, table)
    else:
        paths = table["path"] if "path" in table else pd.Series(rows).astype(TEXT)
        ordered = pd.concat(
            [paths.rename("path"), table.drop(columns="path", errors="ignore")], axis=1
        )
        change.set_rows(ordered.assign(**{SOURCE: -1, STAMP: "", DIGEST: "", GONE: False}))
    dtype = "float16" if array.dtype == np.float16 else "float32"
    change.add_model(name, Model({"depth": max(layers)}, dtype))
    change.add_planes(name, {"cls": array.shape[2]}, layers)
    with progress("Importing", len(layers), "layers") as advance:
        for number, values in zip(layers, array, strict=True):
            change.fill(Slot(name, "cls", number), rows, values)
            advance(1)


def _join(change: Transaction, table: pd.DataFrame) -> np.ndarray:
    """The store's row for each of the table's: by path, or by position if there is none."""
    stored, rows = change.rows, np.arange(len(table))
    if "path" in table and stored["path"].is_unique:
        rows = pd.Index(stored["path"]).get_indexer(table["path"])
        if len(strangers := table["path"][rows < 0]):
            raise FeatstoreError(f"The store has no row for {some(strangers)}. Use a new store.")
    elif len(table) != len(stored):
        raise FeatstoreError(
            f"The store has {counted(len(stored), 'row')} and the array {len(table):,}. "
            "Give --labels with a path column, or use a new store."
        )
    else:
        notice("Matching the array to the store's rows by position.")
    table = table.set_axis(rows)
    for label in table.columns.intersection(stored.columns):
        if not table[label].equals(stored[label].iloc[rows]):
            raise FeatstoreError(
                f"The table and the store disagree on {label}, so their rows may be other images "
                "or in another order. Correct the table, or use a new store."
            )
    if len(extra := table.columns.difference(stored.columns, sort=False)):
        change.set_rows(stored.join(table[extra]))
    return rows
