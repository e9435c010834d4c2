"""Changing many files of a store at once, so that a crash leaves the old state or the new.

New files are first flushed to disk in the staging folder. Replacing the manifest, whose journal
lists them, is the commit. Only then are they moved to their Zarr keys; a reader looks in the
staging folder first, and the next writer finishes any moves that a crash cut short.
"""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from featstore.runtime.errors import FeatstoreError
from featstore.runtime.files import digest, sync, write_whole
from featstore.store import format as fmt
from featstore.store.format import Manifest

_UNFINISHED = ".featstore-tmp"


def stage(root: Path, manifest: Manifest, key: str, data: Any, checksum: str = "") -> None:
    """Write the next version of the file at `key`."""
    manifest.journal[key] = checksum = checksum or digest(data)
    write_whole(root / fmt.staged_key(key, checksum), data)


def commit(root: Path, manifest: Manifest) -> None:
    sync(root / fmt.STAGED)
    write_whole(root / fmt.MANIFEST, manifest.encode(), scratch=root / fmt.STAGED)
    sync(root / fmt.STATE)


def settle(root: Path, manifest: Manifest) -> None:
    """Carry out the committed manifest's journal, and discard whatever else is staged."""
    staging = root / fmt.STAGED
    staging.mkdir(exist_ok=True)  # some ways of copying a store drop empty folders
    if not os.listdir(staging) and None not in manifest.journal.values():
        return
    changed: set[Path] = set()
    for key, checksum in manifest.journal.items():
        target = root / key
        if ".." in Path(key).parts or Path(key).is_absolute():
            raise FeatstoreError(f"The manifest of {root} names a file outside the store: {key}")
        if checksum is None:
            target.unlink(missing_ok=True)
        elif (staged := root / fmt.staged_key(key, checksum)).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            staged.replace(target)
            changed.update(Path(key).parents)
    for folder in changed:
        sync(root / folder)
    for leftover in staging.iterdir():
        leftover.unlink()


def is_vacant(path: Path) -> bool:
    """Whether a new store can go here without replacing anything."""
    return not path.exists() or (path.is_dir() and not os.listdir(path))


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield an unused name on the same disk as `path`, and remove whatever is left under it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = beside(path)
    try:
        yield temporary
    finally:
        _remove(temporary)


@contextmanager
def building(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, and rename it to `path` when it is whole."""
    with scratch_beside(path) as temporary:
        yield temporary
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)


def discard(folder: Path) -> None:
    """Delete a store without ever leaving part of it under its name."""
    shutil.rmtree(folder.replace(beside(folder)))


def sweep(path: Path) -> None:
    """Remove what killed builders of `path` left, when the caller knows that none is running."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.*{_UNFINISHED}"):
        _remove(leftover)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def beside(path: Path) -> Path:
    """An unused name, which `sweep` knows for a leftover of `path`."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{_UNFINISHED}")
