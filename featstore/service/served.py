"""The store behind the service, opened again whenever it changes on disk."""

import json
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import pyarrow as pa
from anyio import CapacityLimiter
from fastapi import Depends, Request

from featstore.extraction.specs import Spec
from featstore.operations.embed import load_probe
from featstore.operations.memo import Memo
from featstore.operations.pictures import Pictures
from featstore.operations.searcher import Searcher
from featstore.runtime.errors import FeatstoreError
from featstore.runtime.files import PathLike, cache_folder
from featstore.runtime.tables import as_json
from featstore.runtime.tasks import cores
from featstore.store.format import MANIFEST, Manifest
from featstore.store.reader import Store

_FOLDERS = re.compile(r"""(?<![^\s'"`(\[=@])/(?:[^\s'"`/]+/)+""")


class Unreadable(FeatstoreError):
    """The served store can no longer be opened, which is no fault of the request."""


class Snapshot:
    """One state of the store. A request uses one from start to end."""

    def __init__(self, path: Path) -> None:
        self.store, self.pictures = Store(path), Pictures()
        self._probes: dict[str, dict[str, Any]] = {}

    def __del__(self) -> None:
        """An archive may have been replaced along with the rows, so each state opens its own."""
        if hasattr(self, "pictures"):
            self.pictures.close()

    @cached_property
    def labels(self) -> pa.Table:
        table = pa.Table.from_pandas(self.store.label_text, preserve_index=False)
        return table.replace_schema_metadata().combine_chunks()

    def labelled(self, rows: np.ndarray) -> list[dict[str, Any]]:
        found = self.labels.take(rows).to_pylist()
        return [
            {"row": r, "labels": labels} for r, labels in zip(rows.tolist(), found, strict=True)
        ]

    @cached_property
    def public_manifest(self) -> Manifest:
        """The manifest with only the last part of each path on this machine."""
        manifest = self.store.manifest.copy()
        manifest.journal, manifest.mirror = {}, {}
        manifest.sources = [{"location": Path(s["location"]).name} for s in manifest.sources]
        for model in manifest.models.values():
            if "spec" in model.info:
                model.info["spec"] = self.without_paths(model.info["spec"])
            model.failed = {row: self.without_paths(why) for row, why in model.failed.items()}
        return manifest

    def without_paths(self, text: str) -> str:
        """Paths cut to their last part. Known ones go first, since they may hold spaces."""
        manifest = self.store.manifest
        paths = [self.store.path, cache_folder()]
        paths += [Path(source["location"]) for source in manifest.sources]
        specs = [Spec(m.info["spec"]) for m in manifest.models.values() if "spec" in m.info]
        paths += [spec.local for spec in specs if spec.local]
        for path in sorted(paths, key=lambda path: -len(path.parts)):
            if len(path.parts) > 2:  # `/data` could as well be a piece of a row's own path
                text = text.replace(str(path), path.name)
        return _FOLDERS.sub("", text)

    def probes(self) -> list[dict[str, Any]]:
        """The settings of each saved probe that is sound and current."""
        ids = re.findall(r"^(p\w+)\.safetensors$", "\n".join(self.store.saved.names()), re.M)
        for name in ids:
            if name not in self._probes:
                try:
                    self._probes[name] = load_probe(self.store, name).settings | {"id": name}
                except FeatstoreError:
                    continue
        return [self._probes[name] for name in ids if name in self._probes]


class Served:
    """What all requests share."""

    def __init__(self, path: PathLike, device: str | None) -> None:
        self.path, self.searcher = Store(path).path, Searcher(device)
        self._watched = self.path if self.path.is_file() else self.path / MANIFEST
        self._latest = Memo(1)
        # Slow kinds of work have their own threads, and never take those that searches need.
        self.uploads, self.thumbnails = CapacityLimiter(4), CapacityLimiter(min(cores(), 4))
        self.indexed = CapacityLimiter(16)  # these may wait for an index to be built
        self.evaluations, self.n_evaluations = CapacityLimiter(1), 0
        self.last = self.now()

    def now(self) -> Snapshot:
        stat = os.stat(self._watched)
        stamp = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        try:
            self.last = snapshot = self._latest.get("store", lambda: Snapshot(self.path), stamp)
        except FeatstoreError as error:
            raise Unreadable(error) from error
        return snapshot


async def _served(request: Request) -> Served:
    return request.app.state.served


Shared = Annotated[Served, Depends(_served)]


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    return json.loads(as_json(table))
