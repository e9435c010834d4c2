"""From a container's bytes to the model's input, on threads or, for a GPU, in processes."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from queue import SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from featstore.images.container import Container, UnreadableImage
from featstore.images.decoding import decode
from featstore.images.folder import FolderContainer
from featstore.runtime.processes import Helper
from featstore.runtime.tasks import batched, cores, map_ahead

if TYPE_CHECKING:
    from torch import Tensor

    from featstore.extraction.extractor import Extractor

_MOST_ASPECT = 500  # resizing by the shorter side would make a thinner image enormous
_MOST_DECODERS = 32
_MANY_IMAGES = 10_000  # threads finish fewer in the time that processes take to import torch
_AT_ONCE = 32  # images in one call to a process


class Item(NamedTuple):
    row: int
    path: str
    digest: str


Prepared = Generator[tuple[Item, "Tensor | str"], None, None]


def load(container: Container, item: Item) -> Image.Image | str:
    """The picture, or the reason there is none."""
    return picture_or_fault(_fetch(container, item))


def _fetch(container: Container, item: Item) -> bytes | str:
    try:
        data = container.read(item.path)
        same = container.identify(item.path, data) == item.digest
    except UnreadableImage as error:
        return str(error)
    return data if same else "the file changed while the command ran"


def picture_or_fault(data: bytes | str) -> Image.Image | str:
    if isinstance(data, str):
        return data
    try:
        image = decode(data)
    except UnreadableImage as error:
        return str(error)
    if max(image.size) > _MOST_ASPECT * min(image.size):
        return f"{image.width} × {image.height} is over the limit of {_MOST_ASPECT} to 1"
    return image


def decoding_processes(device_type: str, n_images: int) -> int:
    """Threads share the GIL, which is enough to feed a CPU and not a large GPU."""
    worthwhile = device_type == "cuda" and n_images >= _MANY_IMAGES and cores() > 2
    return min(cores() - 1, _MOST_DECODERS) if worthwhile else 0


class Decoders:
    """Gives the same tensors from `processes` processes as, with none, from threads."""

    def __init__(self, processes: int = 0) -> None:
        self._helpers = [Helper(threads=1) for _ in range(processes)]
        self._free: SimpleQueue[Helper] = SimpleQueue()
        for helper in self._helpers:
            self._free.put(helper)

    def close(self) -> None:
        for helper in self._helpers:
            helper.close()

    def prepared(
        self, container: Container, items: Iterable[Item], extractor: "Extractor"
    ) -> Prepared:
        """Each item in turn with the model's input for it, or the reason there is none."""
        transform = extractor.backbone.transform
        if self._helpers:
            return self._in_processes(container, items, transform)

        def prepare(item: Item) -> tuple[Item, "Tensor | str"]:
            image = load(container, item)
            return item, image if isinstance(image, str) else transform(image)

        threads = min(cores(), _MOST_DECODERS)
        return map_ahead(prepare, items, workers=threads, ahead=2 * extractor.batch_size)

    def _in_processes(
        self, container: Container, items: Iterable[Item], transform: Callable[..., "Tensor"]
    ) -> Prepared:
        from torch import from_numpy

        def prepare(batch: list[Item]) -> list[tuple[Item, "Tensor | str"]]:
            helper = self._free.get()
            try:
                if type(container) is FolderContainer:
                    arrays = helper.call(_from_files, transform, container, batch)
                else:  # an archive's index, or a stylizer, is too much to have in every process
                    files = [_fetch(container, item) for item in batch]
                    arrays = helper.call(_from_bytes, transform, files)
            finally:
                self._free.put(helper)
            inputs = (array if isinstance(array, str) else from_numpy(array) for array in arrays)
            return list(zip(batch, inputs, strict=True))

        count = len(self._helpers)
        results = map_ahead(prepare, batched(items, _AT_ONCE), workers=count, ahead=2 * count)
        with closing(results):
            for result in results:
                yield from result


def _from_files(
    transform: Callable[..., "Tensor"], container: Container, items: list[Item]
) -> list[np.ndarray | str]:
    return _from_bytes(transform, (_fetch(container, item) for item in items))


def _from_bytes(
    transform: Callable[..., "Tensor"], files: Iterable[bytes | str]
) -> list[np.ndarray | str]:
    return [
        image if isinstance(image, str) else transform(image).contiguous().numpy()
        for image in map(picture_or_fault, files)
    ]
