"""The abstraction spectrum: each photograph at several λ, from line drawing to photograph."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from skimage.feature import canny

from featstore.generators.names import shared_parts
from featstore.generators.output import is_finished, read_pixels
from featstore.generators.sdxl import Sdxl
from featstore.images.container import Source, UnreadableImage
from featstore.images.decoding import decode
from featstore.runtime.errors import FeatstoreError, counted, some
from featstore.runtime.files import digest
from featstore.runtime.tasks import batched

LAMS = tuple(step / 10 for step in range(11))


def original_path(name: str) -> str:
    """The resized photograph."""
    return f"originals/{name}.png"


def drawing_path(name: str) -> str:
    """The line drawing, at the photograph's size."""
    return f"drawings/{name}.png"


def render_path(name: str, lam: float) -> str:
    """One scene at one λ."""
    return f"lam_{lam!r}/{name}.png"


def scene_paths(name: str, lams: Sequence[float]) -> list[str]:
    """A scene's photograph, then its renders."""
    return [original_path(name), *(render_path(name, lam) for lam in lams)]


def checked_lams(lam: float | Sequence[float] | None) -> list[float]:
    """The distinct values in rising order; `LAMS` if there are none."""
    values = [] if lam is None else np.atleast_1d(np.asarray(lam, float)).tolist()
    if outside := [value for value in values if not 0 <= value <= 1]:
        raise FeatstoreError(
            f"λ runs from 0 (the drawing) to 1 (the photograph), but --lam is {some(outside)}."
        )
    return sorted({abs(value) for value in values or LAMS})  # abs turns -0.0 into 0.0


def fit(picture: Image.Image, size: int) -> np.ndarray:
    """uint8 (H, W, 3) of about `size`² pixels, in the same shape; SDXL needs multiples of 8."""
    scale = size / np.sqrt(picture.width * picture.height)
    width, height = (max(32, 8 * round(side * scale / 8)) for side in picture.size)
    return np.asarray(picture.resize((width, height), Image.Resampling.BICUBIC))


def canny_drawing(photograph: np.ndarray, sigma: float) -> np.ndarray:
    """Black lines on white. `sigma` and the lines' width grow with the picture, from 512² px."""
    scale = max(np.sqrt(photograph[..., 0].size) / 512, 0.5)
    grey = np.asarray(Image.fromarray(photograph).convert("L")) / 255
    # A wider blur flattens the gradient, so the thresholds fall with it.
    edges = canny(grey, sigma * scale, 0.1 / scale, 0.2 / scale, mode="nearest")
    for _ in range(round(2 * scale) - 1):  # thinner lines would fade at a ViT's resolution
        edges[1:] |= edges[:-1].copy()
        edges[:, 1:] |= edges[:, :-1].copy()
    return np.where(edges[..., None], 0, np.full_like(photograph, 255))


def match_drawings(photographs: Sequence[str], drawings: Sequence[str]) -> dict[str, str]:
    """Each photograph's drawing: the one with its stem, and in a tie, with its folders too."""
    by_stem = defaultdict(list)
    for path in drawings:
        by_stem[_backwards(path)[0]].append(path)
    matches, missing = {}, []
    for photograph in photographs:
        parts = _backwards(photograph)
        shared = {path: shared_parts([parts, _backwards(path)]) for path in by_stem[parts[0]]}
        best = [path for path, count in shared.items() if count == max(shared.values())]
        if len(best) > 1:
            raise FeatstoreError(
                f"The photograph {photograph} matches several drawings: {some(best)}. Keep one, "
                "or lay the drawings out in the photographs' folders."
            )
        if best:
            matches[photograph] = best[0]
        else:
            missing.append(photograph)
    if missing:
        raise FeatstoreError(
            f"There is no drawing with the file stem of {counted(len(missing), 'photograph')}: "
            f"{some(missing)}. The drawings are named like {some(drawings[:2])}. Add or rename "
            "each, or leave out --drawings to use Canny edges throughout."
        )
    owners: dict[str, str] = {}
    for photograph, drawing in matches.items():
        if owners.setdefault(drawing, photograph) != photograph:
            raise FeatstoreError(
                f"The drawing {drawing} matches both {owners[drawing]} and {photograph}. Give "
                "each its own, laid out in the photographs' folders."
            )
    return matches


def read_drawing(drawings: Source, path: str, photograph: np.ndarray) -> np.ndarray:
    """The user's drawing, stretched over its photograph."""
    try:
        drawing = decode(drawings.container.read(path))
    except UnreadableImage as error:
        raise UnreadableImage(f"its drawing {path}: {error}") from error
    return np.asarray(drawing.resize(photograph.shape[1::-1], Image.Resampling.BICUBIC))


def starting_image(drawing: np.ndarray, photograph: np.ndarray, lam: float) -> np.ndarray:
    """`(1 − λ) · drawing + λ · photograph`, as uint8."""
    mixed = np.float32(1 - lam) * drawing + np.float32(lam) * photograph
    return np.rint(mixed).astype(np.uint8)


def batches(folder: Path, names: Sequence[str], size: int) -> Iterator[list[str]]:
    """The scenes that are rendered together, which have one shape."""
    shapes = defaultdict(list)
    for name in names:
        with Image.open(folder / original_path(name)) as picture:
            shapes[picture.size].append(name)
    return (batch for group in shapes.values() for batch in batched(group, size))


def pictures(
    folder: Path, batch: Sequence[str], lams: Sequence[float], sdxl: Sdxl | None, seed: int
) -> Iterator[tuple[str, np.ndarray]]:
    """The path and pixels of each render that has no file yet; without `sdxl`, the blend.

    At each λ a batch is rendered whole even if only part is missing, so that a resumed run rounds
    as an unbroken one does.
    """
    photographs = [read_pixels(folder / original_path(name)) for name in batch]
    drawings = [read_pixels(folder / drawing_path(name)) for name in batch]
    for lam in lams:
        paths = [render_path(name, lam) for name in batch]
        if not (wanted := [path for path in paths if not is_finished(folder, path)]):
            continue
        starts = [starting_image(*two, lam) for two in zip(drawings, photographs, strict=True)]
        seeds = [int(digest(f"{seed}/{path}".encode())[:8], 16) for path in paths]
        renders = sdxl.render(starts, drawings, lam, seeds) if sdxl else starts
        for path, pixels in zip(paths, renders, strict=True):
            if pixels is None:
                raise FeatstoreError(
                    f"SDXL gave a black or NaN picture for {path}, which was not saved. Check "
                    "the weights, or generate into another folder with --precision float32."
                )
            if path in wanted:
                yield path, pixels


def _backwards(path: str) -> list[str]:
    return os.path.splitext(path)[0].split("/")[::-1]
