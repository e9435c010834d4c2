"""Changing a store. Every change is made inside `transaction`, and lands whole or not at all."""

import errno
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from featstore.runtime.errors import FeatstoreError
from featstore.runtime.files import digest, locked
from featstore.store import commits
from featstore.store import format as fmt
from featstore.store.directory import is_writable, open_file, read_chunk, read_manifest
from featstore.store.format import Manifest, Model, Plane, Slot, Token
from featstore.store.mirror import BLOSC, mirror_files
from featstore.store.rows import decode_rows, encode_rows, label_names, no_rows

_MOST_CHUNKS = 128  # a layer with more is rewritten in larger chunks, if they can be larger
_digests: dict[str, pd.Series] = {}  # of the last row table, which a GPU's saves would keep reading


class Transaction:
    """The changes that one commit will make."""

    def __init__(self, root: Path, manifest: Manifest) -> None:
        self.root = root
        self.manifest = manifest
        self._new_labels = self._new_shapes = False

    @cached_property
    def rows(self) -> pd.DataFrame:
        with open_file(self.root, self.manifest, fmt.rows_key(self.manifest.rows)) as file:
            return decode_rows(file.read())

    def set_rows(self, rows: pd.DataFrame) -> None:
        """Replace the row table with one that has the same rows first, then any new ones."""
        manifest, data = self.manifest, encode_rows(rows)
        fmt.check_names(list(manifest.models), label_names(rows))
        if manifest.rows:
            manifest.journal[fmt.rows_key(manifest.rows)] = None
        manifest.rows, manifest.n_rows, manifest.labels = digest(data), len(rows), label_names(rows)
        commits.stage(self.root, manifest, fmt.rows_key(manifest.rows), data)
        self.rows = rows
        self._new_labels = self._new_shapes = True

    def expect(self, rows: Collection[int], digests: Collection[str]) -> None:
        """Make sure that these rows still stand for the images that a writer has worked on."""
        if (stored := _digests.get(self.manifest.rows)) is None:
            with open_file(self.root, self.manifest, fmt.rows_key(self.manifest.rows)) as file:
                stored = decode_rows(file.read(), [fmt.DIGEST])[fmt.DIGEST]
            _digests.clear()
            _digests[self.manifest.rows] = stored
        if stored.reindex(list(rows)).tolist() != list(digests):
            raise FeatstoreError(
                f"Another process replaced or pruned rows of {self.root}. Run the command again."
            )

    def write_mirror_again(self) -> None:
        self.manifest.mirror = {}
        self._new_labels = self._new_shapes = True

    def add_model(self, name: str, model: Model) -> None:
        fmt.check_names([*self.manifest.models, name], self.manifest.labels)
        self.manifest.models[name] = model
        self._new_shapes = True

    def describe(self, name: str, facts: dict[str, Any]) -> None:
        """Add to, or correct, what is recorded about a model."""
        self.manifest.models[name].info |= facts
        self._new_shapes = True

    def add_planes(self, name: str, widths: dict[str, int], layers: Sequence[int]) -> None:
        """Give a model these tokens and layers too. New layers go after the stored ones."""
        model = self.manifest.models[name]
        model.layers += [layer for layer in layers if layer not in model.layers]
        for key, width in widths.items():
            size = fmt.chunk_rows_for(self.manifest.n_rows, width, model.dtype)
            model.tokens.setdefault(key, Token(width, size, []))
        for token in model.tokens.values():
            token.planes += [Plane() for _ in model.layers[len(token.planes) :]]
        self._new_shapes = True

    def put_constant(self, model: str, name: str, array: np.ndarray) -> None:
        """Store a small float32 array beside a model's features."""
        data, shape = np.ascontiguousarray(array, "<f4"), list(array.shape)
        self.manifest.models[model].constants[name] = {"shape": shape, "checksum": digest(data)}
        commits.stage(self.root, self.manifest, fmt.constant_key(model, name, shape), data)
        self._new_shapes = True

    def fill(self, slot: Slot, rows: np.ndarray, values: np.ndarray) -> None:
        """Store `values` (n, width) at `rows` (n,). A row that holds features keeps them."""
        plane = self.manifest.plane(slot)
        done = plane.mask(self.manifest.n_rows)
        new = np.flatnonzero(~done[rows])
        for chunk, among, places in self._by_chunk(slot, rows[new]):
            data = read_chunk(self.root, self.manifest, slot, chunk).copy()
            with np.errstate(over="ignore"):
                data[places] = stored = np.asarray(values[new[among]], data.dtype)
            if not (finite := np.isfinite(stored).all(axis=1)).all():
                raise FeatstoreError(
                    f"Row {new[among][~finite][0]} of the features for {slot} has NaN, infinity "
                    f"or a value too large for {data.dtype}. Remove or repair such rows."
                )
            self.put_chunk(slot, chunk, data)
        if len(new):
            done[rows] = True
            plane.set_mask(done)

    def clear(self, rows: np.ndarray) -> None:
        """Forget every model's features and failures for rows whose images have changed."""
        for slot in self.manifest.slots():
            done = self.manifest.plane(slot).mask(self.manifest.n_rows)
            for chunk, _, places in self._by_chunk(slot, rows[done[rows]]):
                data = read_chunk(self.root, self.manifest, slot, chunk).copy()
                data[places] = np.nan
                self.put_chunk(slot, chunk, data)
            self.manifest.forget(slot, rows)
        for name in self.manifest.models:
            self.forgive(name, rows)

    def drop_chunk(self, slot: Slot, chunk: int) -> None:
        """Give up a damaged chunk, so that its rows are extracted again."""
        self.manifest.journal[self.manifest.chunk_key(slot, chunk)] = None
        self.manifest.forget_chunk(slot, chunk)

    def forgive(self, name: str, rows: np.ndarray) -> None:
        """Remove the record of these rows' failures."""
        model = self.manifest.models[name]
        failed = np.array(list(model.failed), np.int64)
        for row in failed[np.isin(failed, rows)]:
            del model.failed[str(row)]

    def keep(self, kept: np.ndarray) -> None:
        """Remove the rows where `kept` is False, and number the rest anew."""
        old_rows, new_row = np.flatnonzero(kept), np.cumsum(kept) - 1
        for name, model in self.manifest.models.items():
            for key, token in model.tokens.items():
                self._rewrite(name, key, old_rows, token.chunk_rows)
            for slot in self.manifest.slots(name):
                plane = self.manifest.plane(slot)
                plane.set_mask(plane.mask(len(kept))[kept])
            model.failed = {
                str(new_row[int(row)]): why for row, why in model.failed.items() if kept[int(row)]
            }
            model.epoch += 1
        self.set_rows(self.rows[kept].reset_index(drop=True))

    def put_chunk(self, slot: Slot, chunk: int, data: np.ndarray | None) -> None:
        """Stage a whole chunk (chunk_rows, width), or its removal."""
        plane, checksum = self.manifest.plane(slot), None if data is None else digest(data)
        plane.chunks += [None] * (chunk + 1 - len(plane.chunks))
        if checksum == plane.chunks[chunk]:
            return
        key = self.record_chunk(slot, chunk, checksum)
        if checksum:
            if self.manifest.models[slot.model].compressed:
                from numcodecs import Blosc

                data = Blosc(**BLOSC, shuffle=Blosc.SHUFFLE).encode(data)
            commits.stage(self.root, self.manifest, key, data, checksum)

    def record_chunk(self, slot: Slot, chunk: int, checksum: str | None) -> str:
        """Enter a chunk in the manifest, and give the key under which to stage its file."""
        plane, key = self.manifest.plane(slot), self.manifest.chunk_key(slot, chunk)
        plane.chunks += [None] * (chunk + 1 - len(plane.chunks))
        plane.chunks[chunk] = self.manifest.journal[key] = checksum
        return key

    def _by_chunk(
        self, slot: Slot, rows: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each chunk that `rows` touch, with their indices in `rows` and in the chunk."""
        chunks, places = np.divmod(rows, self.manifest.token(slot).chunk_rows)
        order = np.argsort(chunks, kind="stable")
        touched, starts = np.unique(chunks[order], return_index=True)
        for chunk, among in zip(touched, np.split(order, starts[1:]), strict=False):
            yield int(chunk), among, places[among]

    def _rewrite(self, name: str, key: str, old_rows: np.ndarray, size: int) -> None:
        """Lay a token's `old_rows` out from row 0, in chunks of `size` rows."""
        before = Transaction(self.root, self.manifest.copy())
        self.manifest.models[name].tokens[key].chunk_rows = size
        for layer in self.manifest.models[name].layers:
            slot = Slot(name, key, layer)
            plane = self.manifest.plane(slot)
            read: Callable[[int], np.ndarray] = lru_cache(1)(
                lambda chunk, slot=slot: read_chunk(self.root, before.manifest, slot, chunk)
            )
            done = plane.mask(self.manifest.n_rows)
            for chunk in range(max(len(plane.chunks), -(-len(old_rows) // size))):
                rows, data = old_rows[chunk * size : (chunk + 1) * size], None
                if done[rows].any():
                    data = self.manifest.blank(slot)
                    for source, among, places in before._by_chunk(slot, rows):
                        data[among] = read(source)[places]
                self.put_chunk(slot, chunk, data)
            del plane.chunks[-(-len(old_rows) // size) :]

    def commit(self) -> None:
        manifest = self.manifest
        for name, model in manifest.models.items():
            for key, token in model.tokens.items():
                size = fmt.chunk_rows_for(manifest.n_rows, token.width, model.dtype)
                if manifest.n_rows > _MOST_CHUNKS * token.chunk_rows and size > token.chunk_rows:
                    self._rewrite(name, key, np.arange(manifest.n_rows), size)
        if self._new_shapes:
            labels = self.rows[manifest.labels] if self._new_labels else None
            for key, data in mirror_files(manifest, labels).items():
                if manifest.mirror.get(key) != digest(data):
                    manifest.mirror[key] = digest(data)
                    commits.stage(self.root, manifest, key, data)
        commits.commit(self.root, manifest)


@contextmanager
def transaction(root: Path) -> Iterator[Transaction]:
    """Wait for the store's other writers, and commit on leaving the block without an error."""

    def settled() -> Manifest:
        manifest = Manifest.decode(read_manifest(root), root)
        commits.settle(root, manifest)
        manifest.journal = {}
        return manifest

    with locked(_state(root) / "commit.lock"):
        change = Transaction(root, settled())
        before = change.manifest.encode()
        try:
            yield change
            if change.manifest.encode() != before:
                change.commit()
        finally:
            settled()


@contextmanager
def new_store(root: Path, manifest: Manifest | None = None) -> Iterator[Transaction]:
    """The first transaction of a store, which appears at `root` only when it is committed."""
    with commits.building(root) as temporary:
        (temporary / fmt.STAGED).mkdir(parents=True)
        (temporary / fmt.RESULTS).mkdir()
        change = Transaction(temporary, manifest or Manifest())
        change.set_rows(no_rows())
        yield change
        change.commit()
        commits.settle(temporary, change.manifest)


def ensure_store(root: Path) -> None:
    """Make an empty store, unless there is one or another process makes one first."""
    try:
        if commits.is_vacant(root):
            with new_store(root):
                pass
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise


def finish_commit(root: Path) -> None:
    """Complete whatever a killed writer left half done, where the store can be written."""
    if is_writable(root / fmt.STATE):
        with transaction(root):
            pass


@contextmanager
def sole_writer(root: Path, model: str) -> Iterator[None]:
    """Claim a model. Commits stay safe without this; it stops two jobs doing the same work."""
    with locked(
        model_file(root, model),
        refusal=f"Another process is writing the model {model!r} in {root}. "
        "Wait for it to finish, or stop it.",
    ):
        with suppress(OSError):  # the workers of a killed run may still be adding to its folder
            commits.sweep(model_file(root, model))
        yield


def model_file(root: Path, model: str) -> Path:
    """The lock of a model's writer."""
    return _state(root) / f"model-{digest(model.encode())[:16]}.lock"


def _state(root: Path) -> Path:
    if not is_writable(root / fmt.STATE):
        raise FeatstoreError(f"{root} is read-only. Copy it, or write to another store.")
    return root / fmt.STATE
