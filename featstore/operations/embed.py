"""`load_probe` and `embed`: using a saved probe."""

import fnmatch
from typing import TYPE_CHECKING

import numpy as np

from featstore.probes.probe import Probe
from featstore.retrieval.space import blocks
from featstore.runtime.errors import FeatstoreError, counted, some
from featstore.runtime.files import PathLike
from featstore.runtime.progress import notice
from featstore.store.format import Slot
from featstore.store.reader import Store, open_store

if TYPE_CHECKING:
    import xarray as xr


def load_probe(store: PathLike | Store, probe: str, *, stale: bool = False) -> Probe:
    """A saved probe, by the id that `probe` gave it.

    One whose features or labels have changed since is refused, unless `stale` is true.
    """
    store = store if isinstance(store, Store) else open_store(store)
    files = fnmatch.filter(store.saved.names(), "p*.safetensors")
    ids = [name.removesuffix(".safetensors") for name in files]
    if probe not in ids:
        known = f"It has {some(ids)}" if ids else "It has none"
        raise FeatstoreError(
            f"{store.path} has no probe {probe!r}. {known}; `featstore probe` prints their ids."
        )
    loaded = Probe.decode(store.saved.read(f"{probe}.safetensors"))
    if loaded is None:
        raise FeatstoreError(f"The probe {probe} is damaged. `featstore probe` trains it again.")
    if not stale and not store.saved.is_current(loaded.inputs):
        raise FeatstoreError(
            f"The probe {probe} is stale: the store's features or labels have changed since it "
            "was trained. Run `featstore probe` again, and use the new id."
        )
    return loaded


def embed(
    store: PathLike | Store, probe: str, *, where: str | None = None, **labels: object
) -> "xr.DataArray":
    """Rows through a probe: (image, embedding), with labels and `held_out` as coordinates."""
    import xarray as xr

    from featstore.store.view import image_coordinates

    store = open_store(store)
    loaded = load_probe(store, probe)
    slot, rows = Slot(**loaded.inputs["slot"]), store.rows(where, **labels)
    done = store.filled(slot)[rows]
    if not done.all():
        notice(f"Left out {counted(int((~done).sum()), 'row')} with no features.")
    rows, plane = rows[done], store.verified(slot)
    values = np.empty((len(rows), len(loaded.weight)), np.float32)
    for block in blocks(len(rows), 4096):
        values[block] = loaded.embed(plane[rows[block]])
    held_out = {"held_out": ("image", np.isin(rows, loaded.held_out))}
    return xr.DataArray(
        values,
        dims=("image", "embedding"),
        coords=image_coordinates(store, rows) | held_out,
        name=probe,
        attrs={key: value for key, value in loaded.settings.items() if key != "recipe"},
    )
