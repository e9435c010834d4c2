"""What `search`, `index` and the service share: spaces to search, and their indexes."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from featstore.labels.filters import matches
from featstore.operations.embed import load_probe
from featstore.operations.memo import Memo
from featstore.operations.new_images import NewImages
from featstore.probes.probe import Probe
from featstore.retrieval import approximate
from featstore.retrieval.nearest import Gallery, Survey, survey
from featstore.runtime.errors import FeatstoreError, counted
from featstore.runtime.files import digest
from featstore.runtime.progress import notice
from featstore.store.final_norm import Mapped
from featstore.store.format import Slot
from featstore.store.indexes import IndexFile, Saved, Sink
from featstore.store.reader import Store

MOST_K = 1000
RECALL = 0.98

Query = int | np.ndarray | bytes
"""A stored row, a vector as extracted, or an encoded picture."""


@dataclass(frozen=True)
class Target:
    """A space to search: a plane, as it is, after the final norm, or through a probe."""

    slot: Slot
    final_norm: bool = False
    probe: Probe | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return {"final_norm": self.final_norm, "probe": self.probe and self.probe.id}

    @property
    def record(self) -> dict[str, Any]:
        return vars(self.slot) | self.settings

    @property
    def weights(self) -> str | None:
        """A probe trained again on another device keeps its id, but not its weights."""
        return digest(self.probe.weight) if self.probe else None


@dataclass(frozen=True, eq=False)
class Neighbours:
    rows: np.ndarray
    scores: np.ndarray
    n_gallery: int
    index_recall: float | None
    """The measured Recall@10 of the approximate index that was used; None if search was exact."""


class Searcher:
    """Searches any number of stores and their later states. Several threads may use it at once."""

    def __init__(self, device: str | None = None) -> None:
        self._images = NewImages(device)
        self._planes, self._galleries, self._indexes = Memo(48), Memo(48), Memo(48)
        self._probes, self._filters, self._codes = Memo(64), Memo(32), Memo(8)

    def target(
        self,
        store: Store,
        model: str | None,
        layer: int | None,
        token: str | None,
        final_norm: bool,
        probe: str | None,
        query: Query | None = None,
    ) -> Target:
        """The space that these options name. Without a layer or a probe, it is the last layer."""
        if probe is None:
            if layer is None and isinstance(query, np.ndarray) and len(store.layers(model)) > 1:
                raise FeatstoreError("A vector comes from one layer. Say which, with --layer.")
            layer = store.layers(model)[-1] if layer is None else layer
            return Target(store.slot(model, layer, token or "cls"), final_norm)
        loaded = self._probes.get(probe, lambda: load_probe(store, probe), weakref.ref(store))
        own = loaded.settings
        asked = {"model": model, "layer": layer, "token": token, "final_norm": final_norm or None}
        for name, value in asked.items():
            if value not in (None, own[name]):
                raise FeatstoreError(
                    f"The probe {probe} was trained with {name} {own[name]!r}, not {value!r}. "
                    f"Leave --{name.replace('_', '-')} out."
                )
        return Target(Slot(**loaded.inputs["slot"]), own["final_norm"], loaded)

    def plane(self, store: Store, slot: Slot) -> np.ndarray:
        """A plane that has passed its checksums."""
        return self._planes.get(slot, lambda: store.verified(slot), _state(store, slot))

    def passing(self, store: Store, where: str | None) -> np.ndarray:
        """Which rows pass a filter: (image,) bool, not to be changed."""
        if not where:
            return np.ones(len(store), bool)
        table = store.label_text
        return self._filters.get(where, lambda: matches(table, where), store.manifest.rows)

    def nearest(
        self,
        store: Store,
        target: Target,
        query: Query,
        k: int,
        *,
        where: str | None = None,
        exclude_same: Sequence[str] = (),
        approximately: bool = False,
    ) -> Neighbours:
        """The first k rows by cosine. A stored row is never its own neighbour."""
        if not 1 <= k <= MOST_K:
            raise FeatstoreError(f"k must be from 1 to {MOST_K:,}; got {k}.")
        if exclude_same and not isinstance(query, int):
            raise FeatstoreError("--exclude-same needs a stored row: other queries have no labels.")
        labels = [store.label_name(name) for name in exclude_same]
        allowed = self.passing(store, where)
        vector = self._vector(store, target, query)
        gallery = self.gallery(store, target)
        allowed = allowed & gallery.usable
        if isinstance(query, int):
            allowed[query] = False
            for codes in (self._label_codes(store, label) for label in labels):
                allowed &= (codes != codes[query]) | (codes < 0)
        n_gallery = int(np.count_nonzero(allowed))
        # An index's recall was measured without filters, and says nothing about one.
        if approximately and not where and not labels and n_gallery:
            index, record = self._index(store, target)
            rows, scores = index.nearest(vector, k, allowed)
            if len(rows) == min(k, n_gallery):
                return Neighbours(rows, scores, n_gallery, record["recall_at_10"])
        return Neighbours(*gallery.nearest(vector, k, allowed), n_gallery, None)

    def gallery(self, store: Store, target: Target) -> Gallery:
        slot = target.slot

        def make() -> Gallery:
            if not (filled := store.filled(slot)).any():
                raise FeatstoreError(f"{slot} has no features yet. Run `featstore extract`.")
            features: Any = self.plane(store, slot)
            if function := _function(store, target):
                features = Mapped(features, function)
            if not target.probe:
                return Gallery(features, survey(features, filled))
            file = IndexFile(store, "flat", slot, target.settings)
            saved = file.get(
                lambda sink: (vars(survey(features, filled, sink)), {}), weights=target.weights
            )
            points = saved.payload.view("<f4").reshape(len(store), -1)
            return Gallery(features, Survey(**saved.tensors), points)

        version = _state(store, slot), target.weights
        return self._galleries.get(tuple(target.record.values()), make, version)

    def saved_index(self, store: Store, target: Target, recall: float | None = None) -> Saved:
        """The approximate index. Without `recall`, a stale one is rebuilt for the one it had."""
        gallery = self.gallery(store, target)
        if (n_rows := int(gallery.usable.sum())) < 2:
            raise FeatstoreError(
                f"{target.slot} has {counted(n_rows, 'row')} to search, and an index needs 2."
            )
        file = IndexFile(store, "faiss", target.slot, target.settings)

        def build(sink: Sink) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
            notice(f"Building an approximate index of {target.slot}.")
            wanted = recall or file.earlier().get("target", RECALL)
            index, measured = approximate.build(gallery, wanted)
            approximate.write(index, sink)
            return {}, measured

        return file.get(build, weights=target.weights, **({"target": recall} if recall else {}))

    def _index(self, store: Store, target: Target) -> tuple[approximate.Approximate, dict]:
        def make() -> tuple[approximate.Approximate, dict]:
            _, payload, _, record = self.saved_index(store, target)
            gallery = self.gallery(store, target)
            return approximate.Approximate.mapped(gallery, payload, record["visited"]), record

        stamp = IndexFile(store, "faiss", target.slot, target.settings).stamp()
        version = _state(store, target.slot), target.weights, stamp
        return self._indexes.get(tuple(target.record.values()), make, version)

    def _label_codes(self, store: Store, label: str) -> np.ndarray:
        column = store.label_text[label]
        return self._codes.get(label, lambda: pd.factorize(column)[0], store.manifest.rows)

    def _vector(self, store: Store, target: Target, query: Query) -> np.ndarray:
        """The query in the target's space."""
        slot, function = target.slot, _function(store, target)
        if isinstance(query, bytes):
            vector = self._images.vector(store, slot, query)
        elif isinstance(query, int):
            check_row(store, query)
            if not store.filled(slot)[query]:
                raise FeatstoreError(
                    f"Row {query} has no features from {slot.model}: it is unfinished, or failed."
                )
            vector = self.plane(store, slot)[query]
        else:
            vector, width = query, store.manifest.token(slot).width
            if vector.shape != (width,):
                raise FeatstoreError(
                    f"Expected one vector of {width} features, as extracted from {slot}; "
                    f"got shape {vector.shape}."
                )
        with np.errstate(all="ignore"):
            length = np.linalg.norm(vector.astype(float))
            vector = np.asarray(function(vector) if function else vector, np.float64)
            if not (0 < length < np.inf and 0 < np.linalg.norm(vector) < np.inf):
                raise FeatstoreError("The query's vector is zero or not finite, so has no cosine.")
        return vector


def check_row(store: Store, row: int) -> None:
    if not 0 <= row < len(store):
        raise FeatstoreError(f"There is no row {row}. Rows run from 0 to {len(store) - 1}.")


def _function(store: Store, target: Target) -> Any:
    """What takes stored features to the target's space; None if they are in it."""
    if target.probe:
        return target.probe.project
    return store.final_norm(target.slot.model, target.slot.token) if target.final_norm else None


def _state(store: Store, slot: Slot) -> tuple[object, ...]:
    return store.manifest.id, store.manifest.plane(slot).version, len(store)
