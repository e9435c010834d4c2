"""Features of a picture that is not in a store, made as the store's own were."""

import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from featstore.extraction.decoders import picture_or_fault
from featstore.extraction.specs import Spec
from featstore.operations.memo import Memo
from featstore.operations.reuse import model_difference
from featstore.runtime.errors import FeatstoreError
from featstore.runtime.files import digest, digest_json
from featstore.runtime.tasks import collector_paused
from featstore.store.format import Slot
from featstore.store.reader import Store

if TYPE_CHECKING:
    from featstore.extraction.extractor import Extractor

# Forward hooks and torch's precision switches are shared by every thread.
_forward = threading.Lock()
_decoding = threading.Lock()  # one picture can take a gigabyte


class NewImages:
    """Keeps models loaded, and the last pictures' features at every layer."""

    def __init__(self, device: str | None = None) -> None:
        self._device, self._models, self._features = device, Memo(4), Memo(32)

    def vector(self, store: Store, slot: Slot, data: bytes) -> np.ndarray:
        """An encoded picture's token at one layer: (feature,) float32."""
        info, layers = store.manifest.models[slot.model].info, store.layers(slot.model)
        if "spec" not in info:
            raise FeatstoreError(
                f"{slot.model} holds imported features, so the store has no model to run on a new "
                "image. Search by a stored row or by a vector."
            )

        def compute() -> np.ndarray:
            with _decoding:
                image = picture_or_fault(data)
            if isinstance(image, str):
                raise FeatstoreError(f"The image cannot be used: {image}.")
            with _forward:
                extractor = self._models.get(model, lambda: self._load(slot.model, info))
                from featstore.extraction.extractor import Wanted

                wanted = Wanted([slot.token], layers, "float32")
                return extractor([extractor.backbone.transform(image)], wanted)[slot.token][:, 0]

        model = digest_json(info)
        features = self._features.get((model, slot.token, *layers, digest(data)), compute)
        return features[layers.index(slot.layer)]

    def _load(self, name: str, info: dict[str, Any]) -> "Extractor":
        spec = Spec(info["spec"], info.get("size"), info.get("crop"))
        if spec.local and not spec.local.exists():
            raise FeatstoreError(
                f"The checkpoint of {name} is no longer at {spec.local}. Put it back, or say where "
                f"it is now: `featstore extract SOURCE STORE --model {name}=MODEL`."
            )
        with collector_paused():
            from featstore.extraction.extractor import Extractor

            extractor = Extractor(spec, self._device)
        if difference := model_difference(info, extractor.info):
            raise FeatstoreError(
                f"{spec.text} now loads with other {difference} than the store's {name} was made "
                "with, so a new image cannot be compared with its rows. Restore the checkpoint, "
                "or search by a stored row."
            )
        return extractor
