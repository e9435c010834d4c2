"""A backbone on a device, turning batches of images into every wanted token."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featstore.extraction.loading import load_backbone
from featstore.extraction.specs import Spec
from featstore.extraction.tuned import TunedPass, known_weights
from featstore.runtime.devices import choose_device, fast_dtype
from featstore.runtime.errors import FeatstoreError
from featstore.runtime.graphs import Replayed, can_capture
from featstore.runtime.products import true_float32
from featstore.runtime.progress import notice
from featstore.runtime.tasks import batched, free_device_memory
from featstore.runtime.transfers import download, upload

GRAM_CHANNELS = 64
ERROR_BOUND = 0.025

Pending = Callable[[], dict[str, np.ndarray]]
"""Waits for a batch's features."""


@dataclass(frozen=True)
class Wanted:
    """Which features to compute. `precision` is "float32", or "mixed" with 16-bit patches."""

    tokens: list[str]
    layers: list[int]
    precision: str


def error_over_spread(fast: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """‖fast − exact‖ / ‖exact − its mean‖ on unit rows: (layer, image, feature) to (layer,)."""
    fast, exact = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (fast, exact))
    spread = exact - exact.mean(axis=1, keepdims=True)
    return np.linalg.norm(fast - exact, axis=(1, 2)) / np.linalg.norm(spread, axis=(1, 2))


class Extractor:
    def __init__(self, spec: Spec, device: str | None = None) -> None:
        self.device = choose_device(device)
        self.backbone = backbone = load_backbone(spec)
        self.depth = len(backbone.blocks)
        norm, self.constants = backbone.final_norm_parts()
        self.info: dict[str, Any] = spec.record() | {
            "architecture": backbone.architecture,
            "settings": backbone.settings,
            "weights": backbone.weights_digest(),
            "preprocessing": backbone.preprocessing,
            "depth": self.depth,
            "final_norm": norm,
            "versions": backbone.versions,
        }
        # RandomState's stream is frozen, so every NumPy release draws the same projection.
        projection = np.random.RandomState(42).standard_normal((backbone.width, GRAM_CHANNELS))
        self.gram_projection = (projection / GRAM_CHANNELS**0.5).astype(np.float32)
        self._projection = torch.from_numpy(self.gram_projection).to(self.device)
        self._triangle = torch.triu_indices(GRAM_CHANNELS, GRAM_CHANNELS).to(self.device)
        backbone.module.to(self.device)
        size = backbone.preprocessing["size"]
        pixels = torch.randn(1, 3, *size, generator=torch.Generator().manual_seed(0))
        with torch.inference_mode(), true_float32():
            self._weights = known_weights(backbone, pixels.to(self.device))
            n_tokens = backbone.embed(pixels.to(self.device))[0].shape[1]
        self._fast = fast_dtype(self.device) if self.is_tuned else None
        self._passes: dict[torch.dtype, TunedPass] = {}
        self._graphs: dict[object, Replayed] = {}
        self.overlaps = self.device.type == "cuda"
        # On a CPU, small batches stay in the cache.
        budget = {"cpu": 8, "mps": 32}.get(self.device.type, 128) * 201 * 768
        self.batch_size = min(256, max(1, budget // (n_tokens * backbone.width)))

    @property
    def is_tuned(self) -> bool:
        return self._weights is not None

    def width(self, token: str) -> int:
        return self._triangle.shape[1] if token == "gram" else self.backbone.width

    def check(self, tokens: list[str], layers: list[int]) -> None:
        name = self.info["spec"]
        if wrong := [layer for layer in layers if not 1 <= layer <= self.depth]:
            raise FeatstoreError(
                f"{name} has layers 1 to {self.depth}; there is no layer {wrong[0]}."
            )
        if "cls" in tokens and not self.backbone.has_cls:
            raise FeatstoreError(f"{name} has no CLS token. Ask for --token patch_mean instead.")

    def safe_precision(self, sample: list[Tensor], tokens: list[str], layers: list[int]) -> str:
        """Give "mixed" if that keeps within the error bound on these images, else "float32"."""
        if self._fast is None or len(sample) < 2:
            return "float32"
        exact = self._features(sample, tokens, layers, torch.float32)()
        fast = self._features(sample, tokens, layers, self._fast)()
        with np.errstate(invalid="ignore", divide="ignore"):
            worst = np.max([error_over_spread(fast[token], exact[token]) for token in tokens])
        safe = worst <= ERROR_BOUND
        del self._passes[torch.float32 if safe else self._fast]
        self._graphs.clear()
        if not safe:
            notice(
                f"Using float32 for {self.info['spec']}: on a sample of these images, 16-bit "
                f"patches moved the features by more than {ERROR_BOUND:.1%} of their spread."
            )
        return "mixed" if safe else "float32"

    def __call__(self, images: list[Tensor], wanted: Wanted) -> dict[str, np.ndarray]:
        """Results of `backbone.transform` to each token's (layer, image, feature) float32."""
        return self._launch(images, wanted)()

    def start(self, images: list[Tensor], wanted: Wanted) -> Pending:
        """Calling, in two halves. If the device `overlaps`, it is at work between them."""
        return self._launch(images, wanted) if self.overlaps else partial(self, images, wanted)

    def _launch(self, images: list[Tensor], wanted: Wanted) -> Pending:
        compute = partial(self._features, images, wanted.tokens, wanted.layers)
        if wanted.precision != "mixed" or self._fast is None:
            return compute(torch.float32)
        fast = compute(self._fast)

        def checked() -> dict[str, np.ndarray]:
            features = fast()
            finite = all(np.isfinite(array).all() for array in features.values())
            return features if finite else compute(torch.float32)()  # float16 overflows

        return checked

    def _features(
        self, images: list[Tensor], tokens: list[str], layers: list[int], dtype: torch.dtype
    ) -> Pending:
        def enqueue(part: list[Tensor]) -> list[Callable[[], np.ndarray]]:
            batch = upload(part, self.device)
            echo = batch[:, -1, -1].clone()
            return list(map(download, [*self._forward(batch, tokens, layers, dtype), echo]))

        parts = None
        while parts is None:
            with suppress(torch.OutOfMemoryError), torch.inference_mode(), true_float32():
                parts = [enqueue(part) for part in batched(images, self.batch_size)]
            if parts is None:  # only now has the error let go of the failed pass's tensors
                self._back_off(len(images))

        def collect() -> dict[str, np.ndarray]:
            # Each image's last row has been to the device and back, in step with its features.
            sent = torch.stack([image[-1, -1] for image in images]).numpy()
            if np.concatenate([part[-1]() for part in parts]).tobytes() != sent.tobytes():
                raise FeatstoreError(
                    f"A batch did not reach {self.device} as it was sent, and its features were "
                    "not kept. Check the device and its driver, or use another --device."
                )
            arrays = ([part[index]() for part in parts] for index in range(len(tokens)))
            return {
                token: found[0] if len(found) == 1 else np.concatenate(found, axis=1)
                for token, found in zip(tokens, arrays, strict=True)
            }

        return collect

    def _back_off(self, count: int) -> None:
        size = min(count, self.batch_size)
        if size == 1:
            raise FeatstoreError(
                f"{self.device} has too little free memory to run {self.info['spec']} on one "
                "image. Free some, or use another --device or a smaller --size."
            )
        self.batch_size = size // 2
        self._graphs.clear()
        free_device_memory()
        notice(f"{self.device} ran out of memory. Going on in batches of {self.batch_size}.")

    def _forward(
        self, batch: Tensor, tokens: list[str], layers: list[int], dtype: torch.dtype
    ) -> list[Tensor]:
        """Each token's (layer, image, feature), on the device."""
        pixels = self.backbone.pixels(batch)
        if self._weights is None:
            return self._pooled(partial(self.backbone.run, pixels), tokens, layers)
        if dtype not in self._passes:
            self._passes[dtype] = TunedPass(self.backbone, self._weights, dtype)
        tuned = self._passes[dtype]

        def blocks(x: Tensor, rope: Tensor | None = None) -> list[Tensor]:
            run = partial(tuned.run, x, rope, only_cls=tokens == ["cls"])
            return self._pooled(run, tokens, layers)

        # A library's embedding may talk to the host, so only the blocks go into a graph.
        inputs = [tensor for tensor in self.backbone.embed(pixels) if tensor is not None]
        if not (can_capture(self.device) and len(batch) == self.batch_size > 1):
            return blocks(*inputs)
        key = (*tokens, *layers, dtype, inputs[0].shape)
        return self._graphs.setdefault(key, Replayed(blocks))(*inputs)

    def _pooled(
        self, run: Callable[..., None], tokens: list[str], layers: list[int]
    ) -> list[Tensor]:
        found: dict[int, list[Tensor]] = {}

        def take(layer: int, x: Tensor) -> None:
            found[layer] = [self._pool(token, x) for token in tokens]

        run(layers, take)
        return [torch.stack(pooled) for pooled in zip(*(found[n] for n in layers), strict=True)]

    def _pool(self, token: str, x: Tensor) -> Tensor:
        if token == "cls":
            return x[:, 0].clone()
        patches = x[:, self.backbone.n_prefix :]
        if token == "patch_mean":
            return patches.mean(dim=1)
        channels = patches @ self._projection
        return (channels.mT @ channels)[:, self._triangle[0], self._triangle[1]] / patches.shape[1]
