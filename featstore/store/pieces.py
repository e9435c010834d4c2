"""Chunks that a worker writes by itself, and that the run's one writer then commits.

A worker takes no lock and touches no file of the store. Each piece has a name of its own, so one
from a task that died, or ran twice, is only an unused file.
"""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featstore.runtime.errors import FeatstoreError
from featstore.runtime.files import digest, sync
from featstore.store import commits
from featstore.store import format as fmt
from featstore.store.format import Slot
from featstore.store.writer import Transaction, model_file


class Piece(NamedTuple):
    """An uncompressed chunk of `size` rows, which is NaN but for the store's rows `rows`."""

    slot: Slot
    size: int
    rows: np.ndarray
    file: Path
    checksum: str


@contextmanager
def inbox(root: Path, model: str) -> Iterator[Path]:
    """A new folder for pieces. If this run is killed, the model's next writer removes it."""
    folder = commits.beside(model_file(root, model))
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # after an error, a worker may still be writing


def write_pieces(
    folder: Path, slot: Slot, size: int, dtype: str, rows: np.ndarray, values: np.ndarray
) -> list[Piece]:
    """Flush finite `values` (n, width) for `rows` (n,) to disk, in chunks of `size` rows."""
    pieces = []
    for chunk in np.unique(rows // size):
        among = rows // size == chunk
        data = np.full((size, values.shape[1]), np.nan, np.dtype(dtype).newbyteorder("<"))
        data[rows[among] % size] = values[among]
        file = folder / uuid.uuid4().hex
        file.write_bytes(data.data)
        sync(file)
        pieces.append(Piece(slot, size, rows[among].astype(np.int32), file, digest(data)))
    return pieces


def adopt(change: Transaction, piece: Piece) -> None:
    """Give the store a piece's rows. As with `fill`, a row that holds features keeps them."""
    manifest, slot = change.manifest, piece.slot
    plane, chunk = manifest.plane(slot), int(piece.rows[0]) // piece.size
    done = plane.mask(manifest.n_rows)
    if done[piece.rows].all():
        return
    if (
        plane.checksum(chunk) is None
        and not manifest.models[slot.model].compressed
        and piece.size == manifest.token(slot).chunk_rows
        and piece.file.stat().st_size == manifest.chunk_bytes(slot)
    ):
        key = change.record_chunk(slot, chunk, piece.checksum)
        piece.file.replace(change.root / fmt.staged_key(key, piece.checksum))
        done[piece.rows] = True
        plane.set_mask(done)
        return
    data = piece.file.read_bytes()
    if digest(data) != piece.checksum:
        raise FeatstoreError(
            f"A chunk of {slot} did not arrive as its worker wrote it, and was not stored. "
            "Check the shared file system, and run the same command again."
        )
    values = np.frombuffer(data, manifest.dtype(slot)).reshape(piece.size, -1)
    change.fill(slot, piece.rows, values[piece.rows % piece.size])
