"""A generator's folder: who may write in it, with which settings, and what is finished."""

import io
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pandas as pd
from PIL import Image

from featstore.runtime.cluster import Worker, Workers
from featstore.runtime.errors import FeatstoreError, some
from featstore.runtime.files import PathLike, locked, sync, write_whole
from featstore.runtime.progress import progress
from featstore.runtime.tasks import cores, map_ahead
from featstore.runtime.version import __version__

T = TypeVar("T")
Picture = tuple[str, np.ndarray]
Render: TypeAlias = Callable[[T, Worker], Iterable[Picture]]

FORMAT = 1
JPEG_QUALITY = 90
SETTINGS = "settings.json"
LABELS = "labels.csv"
SHEET = "contact_sheet.png"
_LOCK = ".featstore-lock"
_SCRATCH = ".featstore-scratch"
_LAST_BYTES = {".jpeg": b"\xff\xd9", ".png": b"IEND\xaeB`\x82"}


def encode(path: str, pixels: np.ndarray) -> bytes:
    """uint8 (H, W, 3) as the JPEG or PNG file that `path` names."""
    buffer = io.BytesIO()
    if path.endswith(".jpeg"):
        Image.fromarray(pixels).save(buffer, "JPEG", quality=JPEG_QUALITY)
    else:
        Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def is_finished(folder: Path, path: str) -> bool:
    """Whether a picture is there to its last byte.

    Renaming protects against a killed process. Pictures are not flushed one by one, so after a
    power cut a renamed file may still be empty or short.
    """
    ending = _LAST_BYTES[os.path.splitext(path)[1]]
    try:
        with open(os.path.join(folder, path), "rb", buffering=0) as file:
            file.seek(-len(ending), os.SEEK_END)
            return file.read() == ending
    except OSError:
        return False


def read_pixels(file: Path) -> np.ndarray:
    """One of a generator's own files, as uint8 (H, W, 3)."""
    with Image.open(file) as picture:
        return np.asarray(picture)


def read_record(folder: Path) -> dict[str, Any] | None:
    """What a generator recorded in `folder`, or None if none has."""
    try:
        record = json.loads((folder / SETTINGS).read_bytes())
        version = record["featstore_generator_format"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if version != FORMAT:
        raise FeatstoreError(
            f"{folder} was generated in format {version}, and this featstore knows format "
            f"{FORMAT}. Upgrade featstore, or generate into another folder."
        )
    return record


class Output:
    """A claimed folder. Nothing in it changes until `begin` has accepted the settings."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._scratch = folder / _SCRATCH
        self._staged = self._scratch / "staged"
        # A task that outlives its run finds this gone, and cannot write into a later run's folder.
        self._pictures = self._scratch / uuid.uuid4().hex
        self._pictures.mkdir()
        self._record: dict[str, Any] = {}

    def stage(self, path: str, data: bytes) -> None:
        """Set a file aside, for `begin` to put in place."""
        (self._staged / path).parent.mkdir(parents=True, exist_ok=True)
        (self._staged / path).write_bytes(data)

    def begin(self, settings: dict[str, Any], **notes: Any) -> None:
        """Record what the pictures depend on, or refuse if the folder holds other settings."""
        settings = json.loads(json.dumps(settings))
        self._record = read_record(self.folder) or {"featstore_generator_format": FORMAT}
        if changes := _changes(self._record.get("settings", settings), settings):
            raise FeatstoreError(
                f"{self.folder} was generated with other settings ({'; '.join(changes)}). "
                "Repeat those settings to finish it, or generate into another folder."
            )
        self.note(featstore=__version__, **notes, settings=settings)
        for file in self._staged.glob("**/*"):
            target = self.folder / file.relative_to(self._staged)
            if file.is_dir():
                target.mkdir(exist_ok=True)
            elif not target.is_file() or target.read_bytes() != file.read_bytes():
                file.replace(target)

    def note(self, **notes: Any) -> None:
        """Record facts that may differ from one run to the next."""
        self._record |= notes
        self.keep(SETTINGS, json.dumps(self._record, indent=1).encode() + b"\n")

    def keep(self, path: str, data: bytes) -> None:
        """Write a file durably, unless it holds `data` already."""
        target = self.folder / path
        if not target.is_file() or target.read_bytes() != data:
            write_whole(target, data, scratch=self._scratch)

    def keep_labels(self, table: pd.DataFrame) -> None:
        """Write the label table, unless it is there: the user may have added columns to it."""
        if not (self.folder / LABELS).exists():
            temporary = self._scratch / LABELS
            table.to_csv(temporary, index=False)
            sync(temporary)
            temporary.replace(self.folder / LABELS)

    def write_pictures(
        self, workers: Workers, render: Render[T], shares: Iterable[T], total: int
    ) -> None:
        """Have the workers write the pictures that `render(share, worker)` gives.

        Each appears whole, under its final name, so a task may be cut short or repeated.
        """
        with progress("Generating", total, "images") as advance:
            if workers.is_remote or workers.count > 1:
                for _, count in workers.map(partial(self._write_share, render), shares):
                    advance(count)
            else:  # one stream of pictures keeps the writing threads busy, and the bar smooth
                rendered = (pictures for _, pictures in workers.map(render, shares))
                for _ in self._written(chain.from_iterable(rendered)):
                    advance(1)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_record": {}}  # workers only write pictures

    def _write_share(self, render: Render[T], share: T, worker: Worker) -> int:
        return sum(1 for _ in self._written(render(share, worker)))

    def _written(self, pictures: Iterable[Picture]) -> Iterator[None]:
        """Encode and write on other threads, while this one renders the next."""
        threads = min(cores(), 8)
        return map_ahead(self._write, pictures, workers=threads, ahead=4 * threads)

    def _write(self, picture: Picture) -> None:
        temporary = os.path.join(self._pictures, f"{uuid.uuid4().hex}.tmp")
        with open(temporary, "wb") as file:
            file.write(encode(*picture))
        target = os.path.join(self.folder, picture[0])
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(temporary, target)


@contextmanager
def claim(out: PathLike, *, inputs: Iterable[PathLike]) -> Iterator[Output]:
    """Lock `out` for one run. A run that fails before `begin` leaves no trace."""
    folder = Path(out).expanduser().resolve()
    for source in inputs:
        if folder.is_relative_to(Path(source).expanduser().resolve()):
            raise FeatstoreError(
                f"The output folder {folder} is within the input {source}, so its pictures "
                "would be read as inputs. Choose a folder outside it."
            )
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        foreign = read_record(folder) is None and set(os.listdir(folder)) - {_LOCK, _SCRATCH}
        if not foreign:
            (folder / _LOCK).open("a").close()
    except OSError as error:
        raise FeatstoreError(
            f"{folder} cannot be used as the output folder ({error.strerror}). Choose another."
        ) from error
    if foreign:
        raise FeatstoreError(
            f"{folder} holds files that no featstore generator made ({some(sorted(foreign))}). "
            "Choose a new or empty folder."
        )
    refusal = f"Another run is generating into {folder}. Wait for it, or choose another folder."
    with locked(folder / _LOCK, refusal=refusal):
        try:
            shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
            (folder / _SCRATCH / "staged").mkdir(parents=True)
            yield Output(folder)
        except OSError as error:
            raise FeatstoreError(
                f"Generating into {folder} stopped: {error}. Fix that and run the same command "
                "again; finished pictures are kept."
            ) from error
        finally:
            shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
            if not (folder / SETTINGS).exists():
                with suppress(OSError):
                    (folder / _LOCK).unlink()
                    for path in made:
                        path.rmdir()


def check_worker(found: dict[str, Any], recipe: dict[str, Any]) -> None:
    """Refuse a worker whose model, as `found`, would not make the pictures of `recipe`."""
    if changes := _changes(recipe, recipe | found):
        raise FeatstoreError(
            f"A worker would render other pictures than the rest ({'; '.join(changes)}). "
            "Give all workers the same weights and the same kind of device."
        )


def _changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    if old["generator"] != new["generator"]:
        return [f"it is a {old['generator']}, not a {new['generator']}"]
    changes = []
    for key in old | new:
        was, now = old.get(key), new.get(key)
        if isinstance(was, dict) and isinstance(now, dict):
            groups = {
                "added": [name for name in now if name not in was],
                "removed": [name for name in was if name not in now],
                "changed": [name for name in now if was.get(name, now[name]) != now[name]],
            }
            changes += [f"{key} {how}: {some(names, 3)}" for how, names in groups.items() if names]
        elif was != now:
            changes.append(f"{key} was {was!r} and is now {now!r}")
    return changes
