"""Search indexes as files beside a store's results. They can always be built again.

A file is its payload, then arrays and a record as `tensors.pack` writes them, then that part's
length in 8 bytes. It is mapped whole, so replacing it does not disturb a reader.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash

from featstore.runtime.files import digest, digest_json, locked
from featstore.store import commits
from featstore.store.format import RESULTS, Slot
from featstore.store.mapping import Region
from featstore.store.tensors import pack, unpack

if TYPE_CHECKING:
    from featstore.store.reader import Store

Sink = Callable[[Any], int]
Builder = Callable[[Sink], tuple[dict[str, np.ndarray], dict[str, Any]]]
_LAYOUT = 1  # raise this when a payload's meaning changes: saved indexes become stale


class Saved(NamedTuple):
    path: Path
    payload: np.ndarray
    tensors: dict[str, np.ndarray]
    record: dict[str, Any]


class IndexFile:
    """The index of one kind for one plane. `settings` holds whatever else tells indexes apart."""

    def __init__(self, store: "Store", kind: str, slot: Slot, settings: dict[str, Any]) -> None:
        self._store, self._slot = store, slot
        self._about = {"slot": vars(slot)} | settings
        self._name = f"index-{digest_json(self._about)[:16]}.{kind}"

    def stamp(self) -> list[tuple[int, int]]:
        """Changes when the index is built again, by any process."""
        stats = []
        for path in self._paths():
            with suppress(OSError):
                stats.append(path.stat())
        return [(stat.st_ino, stat.st_mtime_ns) for stat in stats]

    def earlier(self) -> dict[str, Any]:
        """The record of the saved index, stale or not; empty if there is none."""
        return next((saved.record for saved in self._found()), {})

    def get(self, build: Builder, **required: Any) -> Saved:
        """The saved index, built first if it is absent, stale, damaged or lacks `required`.

        Of the threads and processes that ask at once, one builds and the others wait for it.
        """
        required["version"] = _version(self._store, self._slot)
        if saved := self._current(required):
            return saved
        path = self._store.saved.folder() / self._name
        with locked(path.with_name(f"{self._name}.lock")):
            if saved := self._current(required):
                return saved
            commits.sweep(path)
            self._discard_orphans(path.parent)
            with commits.building(path) as temporary, temporary.open("wb") as file:
                checksum = xxhash.xxh3_128()

                def sink(data: Any) -> int:
                    checksum.update(data)
                    return file.write(data)

                tensors, record = build(sink)
                record |= self._about | required | {"payload": checksum.hexdigest()}
                file.write(trailer := pack(tensors, record))
                file.write(len(trailer).to_bytes(8, "little"))
            saved = _read(path)
        assert saved is not None
        return saved

    def _paths(self) -> list[Path]:
        """A store that this user cannot write may hold its owner's index."""
        folders = dict.fromkeys([self._store.saved.folder(), self._store.path / RESULTS])
        return [folder / self._name for folder in folders]

    def _found(self) -> list[Saved]:
        return list(filter(None, map(_read, self._paths())))

    def _current(self, required: dict[str, Any]) -> Saved | None:
        for saved in self._found():
            wanted = required.items() <= saved.record.items()
            if wanted and digest(saved.payload) == saved.record["payload"]:
                return saved
        return None

    def _discard_orphans(self, folder: Path) -> None:
        """A probe trained on new features has a new id, so nothing replaces the old one's index."""
        for path in folder.glob("index-*"):
            record = saved.record if (saved := _read(path)) else {}
            outdated = record.get("version") != _version(self._store, self._slot)
            if record.get("probe") and record["slot"] == vars(self._slot) and outdated:
                path.unlink(missing_ok=True)


def _version(store: "Store", slot: Slot) -> list[Any]:
    return [_LAYOUT, store.manifest.plane(slot).version, len(store)]


def _read(path: Path) -> Saved | None:
    with suppress(OSError, ValueError), path.open("rb") as file:
        region = Region(size := os.fstat(file.fileno()).st_size)
        region.place(file, 0, size)
        end = size - 8 - int.from_bytes(region.bytes[-8:].tobytes(), "little")
        if end >= 0 and (found := unpack(region.bytes[end:-8].tobytes())):
            return Saved(path, region.bytes[:end], *found)
    return None
