"""Saved probes, splits and scores, and whether each still describes the store."""

import io
import json
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from featstore.labels.filters import matches
from featstore.labels.tables import TEXT
from featstore.runtime.errors import FeatstoreError
from featstore.runtime.files import cache_folder, digest, digest_json, locked, write_whole
from featstore.store.format import Slot

if TYPE_CHECKING:
    from featstore.store.reader import Store

METHOD = 1
"""Raise this when a change alters the values of probes or scores: saved ones become stale."""

_RANKING = 2  # stamped on each score; without it, mAP@k miscounted runs of near ties
_SAVED = (".json", ".safetensors", ".parquet")


class Results:
    """Files kept with a store, or in the user's cache where the store cannot be written."""

    def __init__(self, store: "Store") -> None:
        self._store = store
        self._cache = cache_folder() / "results" / digest(store.manifest.id.encode())
        self._digests: dict[tuple[str, str, str], str | None] = {}

    def names(self) -> list[str]:
        cached = [path.name for path in self._cache.glob("*")]
        return sorted({n for n in self._store.files.result_names() + cached if n.endswith(_SAVED)})

    def read(self, name: str) -> bytes | None:
        """The file where this user would write it, or failing that, in the other place."""
        stored, cached = self._store.files.result(name), self._cache / name
        if cached.exists() and not (stored and self._store.files.results_folder()):
            return cached.read_bytes()
        return stored

    def write(self, name: str, data: bytes) -> None:
        write_whole(self.folder() / name, data)

    def lock(self) -> AbstractContextManager[None]:
        """Held while a file is read, extended and written back."""
        return locked(self.folder() / "results.lock")

    def folder(self) -> Path:
        """Where this user's results are written."""
        folder = self._store.files.results_folder() or self._cache
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def write_score(self, name: str, score: dict[str, Any]) -> None:
        score = score | {"ranking": _RANKING}
        self.write(name, json.dumps(score | {"checksum": digest_json(score)}).encode())

    def score(self, name: str) -> dict[str, Any] | None:
        """A saved score. One that is damaged counts as absent, and is computed again."""
        with suppress(ValueError, KeyError):
            score = json.loads(self.read(name) or b"")
            if score.pop("checksum") == digest_json(score):
                return score
        return None

    def write_split(self, name: str, held_out: pd.Series) -> None:
        table = pd.DataFrame({"value": held_out.index, "held_out": held_out.to_numpy()})
        self.write(name, table.to_parquet(index=False, write_page_checksum=True))

    def split(self, name: str) -> pd.Series:
        """Whether each value is held out; empty if the split has not been saved."""
        if (data := self.read(name)) is None:
            return pd.Series([], pd.Index([], TEXT), bool)
        try:
            table = pd.read_parquet(io.BytesIO(data), page_checksum_verification=True)
            return table.set_index("value")["held_out"]
        except (OSError, ValueError, KeyError) as error:
            raise FeatstoreError(
                f"The saved split {name} of {self._store.path} is damaged. Restore it from a "
                "copy, or delete it to have it drawn again."
            ) from error

    def inputs(self, slot: Slot, labels: Iterable[str], filters: Iterable[str]) -> dict[str, Any]:
        """Fingerprints of a plane, and of labels and filters over its rows.

        A label that the store lacks is recorded as None, so that gaining it is a change too.
        """
        return {
            "method": METHOD,
            "slot": vars(slot),
            "features": self._store.manifest.plane(slot).version,
            "labels": {name: self._digest(slot, "label", name) for name in labels},
            "filters": {text: self._digest(slot, "filter", text) for text in filters},
        }

    def is_current(self, inputs: dict[str, Any]) -> bool:
        slot = Slot(**inputs["slot"])
        return slot in self._store.manifest.slots() and inputs == self.inputs(
            slot, inputs["labels"], inputs["filters"]
        )

    def _digest(self, slot: Slot, kind: str, text: str) -> str | None:
        plane, table = self._store.manifest.plane(slot), self._store.label_text
        key = kind, text, str(plane.done)
        if key not in self._digests:
            done, found = plane.mask(len(table)), None
            if kind == "filter":
                try:
                    found = digest(matches(table, text)[done])
                except FeatstoreError:
                    found = None
            elif text in table and (values := table[text][done]).notna().any():
                codes, classes = pd.factorize(values)
                found = digest(codes.astype(np.int64), json.dumps(classes.tolist()).encode())
            self._digests[key] = found
        return self._digests[key]

    def table(self, *, stale: bool, kind: str = "score") -> pd.DataFrame:
        records: list[dict[str, Any]] = []
        for name in self.names():
            if name.startswith(f"{kind}-") and (saved := self.score(name)):
                current = is_sound(saved) and all(map(self.is_current, saved["inputs"]))
                if current or stale:
                    extra = {"stale": not current} if stale else {}
                    for record in saved["records"]:
                        records.append(record | extra | (self._left_out(record) if current else {}))
        table = as_table(records)
        return table.sort_values(_ORDER, na_position="first", ignore_index=True)

    def _left_out(self, record: dict[str, Any]) -> dict[str, int]:
        """Rows that the store has gained since, and the record's plane lacks, are left out too."""
        if "n_left_out" not in record:
            return {}
        filled = self._store.filled(Slot(record["model"], record["token"], record["layer"]))
        lacking = int(np.count_nonzero(~filled))
        return {"n_left_out": max(record["n_left_out"], lacking)}

    def counts(self) -> dict[str, int]:
        table = self.table(stale=True)
        stale = table["stale"] if len(table) else pd.Series(dtype=bool)
        return {
            "probes": table["probe"][~stale].nunique(),
            "scores": int((~stale).sum()),
            "stale": int(stale.sum()),
        }


def is_sound(score: dict[str, Any]) -> bool:
    """False for a saved score that holds a metric which its release could get wrong."""
    names = {name for record in score["records"] for name in record}
    return "ranking" in score or not any(re.fullmatch(r"map_at_\d+", name) for name in names)


_ORDER = ["model", "token", "label", "split", "layer", "dim"]


def as_table(records: list[dict[str, Any]]) -> pd.DataFrame:
    """Score records as a DataFrame whose whole-number columns stay whole around gaps."""
    table = pd.DataFrame(records, columns=None if records else [*_ORDER, "probe"])
    whole = [name for name in ("dim", "seed", "steps", "n_train", "stopped_at") if name in table]
    return table.astype(dict.fromkeys(whole, "Int64"))
