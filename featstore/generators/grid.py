"""The content × style grid: rendering any pair from what its folder holds."""

import threading
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from featstore.generators.names import pair_path
from featstore.generators.output import is_finished, read_pixels
from featstore.generators.pyramid import Pyramid
from featstore.runtime.errors import FeatstoreError, unknown
from featstore.runtime.files import PathLike, digest

SIZE = 224


class Stylizer(Protocol):
    """Encodes each picture once, then joins a content with up to `batch` styles at a time."""

    batch: int

    def encode_content(self, pixels: np.ndarray) -> Any: ...
    def encode_style(self, pixels: np.ndarray) -> Any: ...
    def stylize(self, content: Any, styles: Sequence[Any]) -> np.ndarray: ...


def load_stylizer(
    name: str | None, weights: PathLike | None, device: str | None, precision: str
) -> tuple[Stylizer, dict[str, str]]:
    """The stylizer, and the settings that its pictures depend on."""
    name = name or ("pyramid" if weights is None else "ucast")
    if name not in ("ucast", "pyramid"):
        raise unknown("stylizer", name, ("ucast", "pyramid"))
    if name == "pyramid":
        if weights is not None:
            raise FeatstoreError(
                "The pyramid stylizer has no weights. Leave out --weights, or use --stylizer ucast."
            )
        return Pyramid(), {"stylizer": name}
    if weights is None:
        raise FeatstoreError(
            "The ucast stylizer needs --weights DIR, the folder that holds latest_net_AE.pth and "
            "latest_net_Dec_B.pth; docs/generators.md says where to get them. "
            "--stylizer pyramid needs none."
        )
    from featstore.generators.checkpoints import load_checkpoint
    from featstore.generators.precision import choose_precision
    from featstore.generators.ucast import Ucast

    place, precision = choose_precision(device, precision)
    checkpoint = load_checkpoint(weights)
    return Ucast(checkpoint, place, precision), {
        "stylizer": name,
        "checkpoint": checkpoint.layout,
        "weights": checkpoint.digest,
        "device": place.type,
        "precision": precision,
    }


def input_path(pool: str, name: str) -> str:
    """Where a grid keeps a resized input. `pool` is `contents` or `styles`."""
    return f"pools/{pool}/{name}.png"


def square(picture: Image.Image) -> np.ndarray:
    """An input as the stylizers take it: uint8 (SIZE, SIZE, 3)."""
    return np.asarray(picture.resize((SIZE, SIZE), Image.Resampling.BICUBIC))


class Grid:
    """Renders pairs, from any thread. It remembers every style and the last few contents.

    A pair is always rendered in the same batch, so its pixels cannot depend on which other
    pairs were asked for.
    """

    def __init__(
        self, folder: Path, settings: dict[str, Any], stylizer: Stylizer, *, remember: int = 1
    ) -> None:
        self.contents, self.styles = list(settings["contents"]), list(settings["styles"])
        self._folder, self._settings, self._stylizer = folder, settings, stylizer
        self._columns = {style: column for column, style in enumerate(self.styles)}
        self._lock = threading.Lock()
        self._content = lru_cache(remember)(
            lambda name: stylizer.encode_content(self.input("contents", name))
        )
        self._style = cache(lambda name: stylizer.encode_style(self.input("styles", name)))
        self._batch = lru_cache(remember)(self._render_batch)

    def input(self, pool: str, name: str) -> np.ndarray:
        """A resized input, checked against its recorded digest."""
        file = self._folder / input_path(pool, name)
        try:
            pixels = read_pixels(file)
            if digest(pixels) == self._settings[pool][name]["digest"]:
                return pixels
        except (OSError, SyntaxError):  # Pillow's errors for a damaged PNG
            pass
        raise FeatstoreError(
            f"{file} is missing or is not the picture this grid was made from. "
            "Run the same `featstore generate grid` command again to restore it."
        )

    def render(self, content: str, style: str) -> np.ndarray:
        """uint8 (SIZE, SIZE, 3)."""
        batch, offset = divmod(self._columns[style], self._stylizer.batch)
        with self._lock:
            return self._batch(content, batch)[offset]

    def pictures(self, content: str) -> Iterator[tuple[str, np.ndarray]]:
        """The path and pixels of each of a content's pairs that has no file yet."""
        for style in self.styles:
            if not is_finished(self._folder, path := pair_path(content, style)):
                yield path, self.render(content, style)

    def _render_batch(self, content: str, batch: int) -> np.ndarray:
        size = self._stylizer.batch
        styles = [self._style(name) for name in self.styles[batch * size : (batch + 1) * size]]
        return self._stylizer.stylize(self._content(content), styles)
