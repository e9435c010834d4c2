"""The pictures behind a store's rows, read from where they were extracted."""

import io
import threading

from PIL import Image

from featstore.generators.virtual import open_grid
from featstore.images.container import Container, UnreadableImage
from featstore.images.decoding import decode
from featstore.images.sources import open_container
from featstore.runtime.errors import FeatstoreError
from featstore.store.format import DIGEST, SOURCE
from featstore.store.reader import Store


class Pictures:
    """Keeps each source open until `close`. Several threads may use it at once."""

    def __init__(self) -> None:
        self._containers: dict[str, Container] = {}
        self._lock = threading.Lock()

    def image(self, store: Store, row: int) -> Image.Image:
        """The picture whose features the row holds. Raises `UnreadableImage`."""
        path, source, stored = (store.row_table[name].iat[row] for name in ("path", SOURCE, DIGEST))
        if source < 0:
            raise UnreadableImage("its features were imported, without pictures")
        try:
            container = self._container(store.manifest.sources[source]["location"])
            data = container.read(path)
        except FeatstoreError as error:
            raise UnreadableImage("its source has moved, or cannot be opened") from error
        if stored and container.identify(path, data) != stored:
            raise UnreadableImage("it has changed since it was extracted")
        return decode(data)

    def thumbnail(self, store: Store, row: int, size: int) -> bytes:
        """A JPEG no wider or taller than `size`."""
        image, file = self.image(store, row), io.BytesIO()
        image.thumbnail((size, size))
        image.save(file, "JPEG", quality=85)
        return file.getvalue()

    def close(self) -> None:
        while self._containers:
            self._containers.popitem()[1].close()

    def _container(self, location: str) -> Container:
        with self._lock:
            if location not in self._containers:
                self._containers[location] = open_grid(location) or open_container(location)
            return self._containers[location]
