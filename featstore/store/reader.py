"""`Store`: one consistent, read-only view of a store in either form."""

import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from featstore.labels.filters import equal_to, matches
from featstore.labels.tables import label_name, typed
from featstore.runtime.errors import FeatstoreError, some, unknown
from featstore.runtime.files import PathLike, digest
from featstore.store.directory import Directory, check_chunk
from featstore.store.final_norm import FinalNorm
from featstore.store.format import Slot
from featstore.store.results import Results
from featstore.store.rows import decode_rows
from featstore.store.samples import Samples
from featstore.store.summary import as_html, as_text, summarise

if TYPE_CHECKING:
    import xarray as xr

    from featstore.store.hdf5 import Hdf5File

_MOST_MAPS = 64  # of planes kept mapped; the system allows a process about 65,000 chunks
_URL = re.compile("https?:/", re.IGNORECASE)  # a `Path` keeps only one of the two slashes


class Store:
    """A store as it was when opened. Open it again to see rows added since."""

    def __init__(self, path: PathLike) -> None:
        if _URL.match(os.fspath(path)):
            raise FeatstoreError(
                "This needs the store's files, and was given a served store's address. Run it "
                "where the store is, or use the service's API; featstore.open(URL) reads features."
            )
        self.path = Path(path).expanduser().resolve()
        self.files: Directory | Hdf5File
        if self.path.is_file():
            from featstore.store import hdf5

            self.files = hdf5.Hdf5File(self.path)
        else:
            self.files = Directory(self.path)
        self.manifest = self.files.manifest
        if digest(self.files.rows) != self.manifest.rows:
            raise FeatstoreError(
                f"The row table of {self.path} is damaged. Restore it from a copy."
            )
        self._maps: dict[Slot, np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Another process maps the files for itself; pickling a map would copy its features."""
        return {"path": self.path, "files": self.files, "manifest": self.manifest, "_maps": {}}

    def __len__(self) -> int:
        return self.manifest.n_rows

    def __repr__(self) -> str:
        return as_text(self.info())

    def _repr_html_(self) -> str:
        return as_html(self.info())

    def info(self) -> dict[str, Any]:
        """What the store holds, as `featstore info --json` prints it."""
        return summarise(self.path, self.manifest, self.row_table, self.saved.counts())

    @property
    def models(self) -> list[str]:
        return list(self.manifest.models)

    def layers(self, model: str | None = None) -> list[int]:
        return sorted(self.manifest.models[self.model_name(model)].layers)

    def tokens(self, model: str | None = None) -> list[str]:
        return list(self.manifest.models[self.model_name(model)].tokens)

    @cached_property
    def labels(self) -> pd.DataFrame:
        """One row an image, indexed by row number. Columns of plain numbers are numeric."""
        return typed(self.label_text)

    def rows(self, where: str | None = None, **labels: object) -> np.ndarray:
        """The numbers of the rows that pass a filter expression and have the given labels."""
        mask = equal_to(self.label_text, labels) if labels else np.ones(len(self), bool)
        return np.flatnonzero(mask & matches(self.label_text, where, warn=True) if where else mask)

    def done(self, model: str | None = None) -> np.ndarray:
        """Which rows the model has finished: (image,) bool."""
        return self.manifest.models[self.model_name(model)].complete(len(self))

    def matrix(
        self, model: str | None = None, layer: int | None = None, token: str = "cls"
    ) -> np.ndarray:
        """One layer as a read-only, memory-mapped array (image, feature). Unfinished rows are NaN.

        `model` and `layer` may be left out where the store has only one.
        """
        slot = self.slot(model, layer, token)
        array = self._maps.get(slot)
        if array is None:
            if len(self._maps) >= _MOST_MAPS:
                self._maps.clear()
            array = self._maps[slot] = self.files.plane(slot)[0][: len(self)]
        return array

    def dataset(
        self,
        model: str | None = None,
        *,
        where: str | None = None,
        final_norm: bool = False,
        **labels: object,
    ) -> "xr.Dataset":
        """A model's tokens as lazy dask arrays (layer, image, feature), with labels as coordinates.

        `where` and keywords such as `style="a", lam=[0, 0.5]` choose rows.
        """
        from featstore.store.view import dask_dataset

        return dask_dataset(self, self.model_name(model), self.rows(where, **labels), final_norm)

    def torch_dataset(
        self,
        model: str | None = None,
        layer: int | None = None,
        *,
        label: str | None = None,
        token: str = "cls",
        where: str | None = None,
        final_norm: bool = False,
        **labels: object,
    ) -> Samples:
        """The chosen rows as `(features, target)` pairs for a torch `DataLoader`."""
        slot = self.slot(model, layer, token)
        norm = self.final_norm(slot.model, token) if final_norm else None
        return Samples(self, slot, self.rows(where, **labels), label, norm)

    def results(self, *, stale: bool = False) -> pd.DataFrame:
        """Saved scores, one a row. `stale` adds those whose features or labels have changed."""
        return self.saved.table(stale=stale)

    # What follows serves the rest of featstore, and may change between releases.

    @cached_property
    def row_table(self) -> pd.DataFrame:
        return decode_rows(self.files.rows)

    @cached_property
    def label_text(self) -> pd.DataFrame:
        """The labels as they were typed."""
        return decode_rows(self.files.rows, self.manifest.labels)

    @cached_property
    def saved(self) -> Results:
        return Results(self)

    def model_name(self, model: str | None) -> str:
        if model is None and len(self.models) == 1:
            return self.models[0]
        if model is None:
            raise FeatstoreError(
                f"Name a model (--model). {self.path} has: {some(self.models, 30) or 'none yet'}."
            )
        if model not in self.manifest.models:
            raise unknown("stored model", model, self.models)
        return model

    def label_name(self, label: str) -> str:
        if label_name(label) not in self.manifest.labels:
            raise unknown("label", label, self.manifest.labels)
        return label_name(label)

    def slot(self, model: str | None, layer: int | None, token: str) -> Slot:
        name = self.model_name(model)
        stored = self.manifest.models[name]
        or_model = " Or choose other models, with --model." * (len(self.models) > 1)
        if token not in stored.tokens:
            raise FeatstoreError(
                f"{name} is stored with the tokens {some(stored.tokens)}, not {token!r}. "
                f"`featstore extract --token` adds cls, patch_mean or gram.{or_model}"
            )
        if layer is None and len(stored.layers) == 1:
            layer = stored.layers[0]
        if layer is None or layer not in stored.layers:
            raise FeatstoreError(
                f"{name} is stored at layers {some(sorted(stored.layers), 64)}, counted from 1. "
                f"Give one as the layer{'' if layer is None else f', not {layer!r}'}.{or_model}"
            )
        return Slot(name, token, int(layer))

    def filled(self, *slots: Slot) -> np.ndarray:
        """Which rows hold features in every one of these planes: (image,) bool."""
        return np.logical_and.reduce([self.manifest.plane(slot).mask(len(self)) for slot in slots])

    def verified(self, slot: Slot) -> np.ndarray:
        """As `matrix`, after every chunk has passed its checksum. Unmapped when dropped."""
        array, manifest = self.files.plane(slot)
        for chunk in range(len(manifest.plane(slot).chunks)):
            check_chunk(self.path, array, manifest, slot, chunk)
        return array[: len(self)]

    def constant(self, model: str, name: str) -> np.ndarray:
        """`final_norm_weight`, `final_norm_bias` or `gram_projection`."""
        entry = self.manifest.models[model].constants[name]
        data = self.files.constant(model, name)
        if digest(data) != entry["checksum"]:
            raise FeatstoreError(
                f"In {self.path}, {model}/{name} is damaged. Run `featstore verify` on the store, "
                "then `featstore extract` to repair it."
            )
        return np.frombuffer(data, "<f4").reshape(entry["shape"])

    def final_norm(self, model: str, token: str) -> FinalNorm:
        settings: Mapping[str, Any] | None = self.manifest.models[model].info.get("final_norm")
        if settings is None or token == "gram":
            reason = "does not apply to gram" if settings else f"is not stored for {model}"
            raise FeatstoreError(f"The final norm {reason}. Leave the option out.")
        return FinalNorm(
            self.constant(model, "final_norm_weight"),
            self.constant(model, "final_norm_bias"),
            **settings,
        )


def open_store(store: "PathLike | Store") -> Store:
    """Open a Zarr or HDF5 store for reading, as it is now."""
    return Store(store.path if isinstance(store, Store) else store)


def open(store: "PathLike | Store", *, token: str | None = None) -> Store:
    """Open a Zarr store, an HDF5 file or the address of `featstore serve`, as it is now.

    `token` is the secret of a service that asks for one.
    """
    place = store.path if isinstance(store, Store) else store
    if not (isinstance(place, str) and _URL.match(place)):
        return Store(place)
    from featstore.store.remote import RemoteStore

    if isinstance(store, RemoteStore):
        token = token or store.files.token
    return RemoteStore(place, token)
