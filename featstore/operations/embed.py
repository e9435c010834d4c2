"""`load_probe`, `load_head` and `embed`: using what `probe` has saved."""

import fnmatch
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from featstore.operations.transfer import P, Use, borrow
from featstore.probes.head import Head
from featstore.probes.probe import Probe
from featstore.retrieval.space import blocks
from featstore.runtime.errors import FeatstoreError, counted, some
from featstore.runtime.files import PathLike
from featstore.runtime.progress import notice
from featstore.store.format import Slot
from featstore.store.reader import Store, open_store

if TYPE_CHECKING:
    import xarray as xr


def saved_ids(store: Store, kind: type[Probe | Head]) -> list[str]:
    files = fnmatch.filter(store.saved.names(), f"{'h' if kind is Head else 'p'}*.safetensors")
    return [name.removesuffix(".safetensors") for name in files]


def load_probe(store: PathLike | Store, probe: str, *, stale: bool = False) -> Probe:
    """A saved probe, by the id that `probe` gave it.

    One whose features or labels have changed since is refused, unless `stale` is true.
    """
    store = store if isinstance(store, Store) else open_store(store)
    if probe in saved_ids(store, Head):
        raise FeatstoreError(
            f"{probe} is a head: it predicts a label, and has no embedding. Use a probe trained "
            "without --head, or load this one with `featstore.load_head`."
        )
    return _load(store, probe, Probe, stale)


def load_head(store: PathLike | Store, head: str, *, device: str | None = None) -> Head:
    """A saved classifier or regressor, by the id that `probe(head=...)` gave it.

    One whose features or labels have changed since is refused. A kNN head searches on `device`.
    """
    store = store if isinstance(store, Store) else open_store(store)
    loaded = _load(store, head, Head, False)
    slot, settings = Slot(**loaded.inputs["slot"]), loaded.settings
    norm = store.final_norm(slot.model, slot.token) if settings["final_norm"] else None
    plane = store.verified(slot) if settings["head"] == "knn" else loaded.plane
    return replace(loaded, final_norm=norm, plane=plane, device=device)


def _load(store: Store, id_: str, kind: type[P], stale: bool) -> P:
    noun = kind.__name__.lower()
    if id_ not in (ids := saved_ids(store, kind)):
        known = f"It has {some(ids)}" if ids else "It has none"
        raise FeatstoreError(
            f"{store.path} has no {noun} {id_!r}. {known}; `featstore probe` prints their ids. "
            "`evaluate` also takes another store's, as STORE:ID."
        )
    loaded = kind.decode(store.saved.read(f"{id_}.safetensors"))
    if loaded is None:
        raise FeatstoreError(f"The {noun} {id_} is damaged. `featstore probe` trains it again.")
    if not stale and not store.saved.is_current(loaded.inputs):
        raise FeatstoreError(
            f"The {noun} {id_} is stale: the store's features or labels have changed since it "
            "was trained. Run `featstore probe` again, and use the new id."
        )
    return loaded


def use_probe(
    store: Store, name: str, load: Callable[[Store, str], P], models: list[str]
) -> Use[P]:
    """The probe or head named `ID` or `STORE:ID`. `models` may say which of `store`'s it fits."""
    place, _, id_ = name.rpartition(":")
    source = open_store(place) if place else store
    if source.path != store.path:
        return borrow(store, source, load(source, id_), models)
    loaded = load(store, id_)
    return Use(loaded, Slot(**loaded.inputs["slot"]), np.zeros(len(store), bool))


def embed(
    store: PathLike | Store, probe: str, *, where: str | None = None, **labels: object
) -> "xr.DataArray":
    """Rows through a probe: (image, embedding), with labels and `held_out` as coordinates.

    Another store's probe is named `STORE:ID`; `held_out` then marks images it did not train on.
    """
    import xarray as xr

    from featstore.store.view import image_coordinates

    store = open_store(store)
    use = use_probe(store, probe, load_probe, [])
    loaded, rows = use.probe, store.rows(where, **labels)
    done = store.filled(use.slot)[rows]
    if not done.all():
        notice(f"Left out {counted(int((~done).sum()), 'row')} with no features.")
    rows, plane = rows[done], store.verified(use.slot)
    values = np.empty((len(rows), len(loaded.weight)), np.float32)
    for block in blocks(len(rows), 4096):
        values[block] = loaded.embed(plane[rows[block]])
    held_out = ~use.seen[rows] if use.lender else np.isin(rows, loaded.held_out)
    return xr.DataArray(
        values,
        dims=("image", "embedding"),
        coords=image_coordinates(store, rows) | {"held_out": ("image", held_out)},
        name=loaded.id,
        attrs={key: value for key, value in loaded.settings.items() if key != "recipe"},
    )
