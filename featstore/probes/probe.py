"""A trained probe, and its safetensors form. Using one needs no torch."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from featstore.probes.recipe import Recipe
from featstore.retrieval.space import unit
from featstore.runtime.errors import FeatstoreError
from featstore.store.final_norm import FinalNorm
from featstore.store.tensors import pack, unpack

_NEAR_GUESSING, _STILL_FALLING = 0.8, 0.03  # shares of the loss of a guess


@dataclass(frozen=True, eq=False)
class Trained:
    """What training gives. The fields are `Probe`'s; `chosen` joins its settings."""

    weight: np.ndarray
    losses: np.ndarray
    bias: np.ndarray | None = None
    chosen: dict[str, Any] = field(default_factory=dict)

    def project(self, units: np.ndarray) -> np.ndarray:
        """(n, feature) unit vectors in float64 to (n, dim)."""
        return units @ self.weight.T.astype(float) + (0 if self.bias is None else self.bias)


@dataclass(frozen=True, eq=False)
class Probe:
    """`embed` maps stored features, or new ones from the same model and layer, to unit vectors."""

    id: str
    settings: dict[str, Any]
    """Model, token, layer, label, split, dim, seed and recipe."""
    weight: np.ndarray = field(repr=False)
    """(dim, feature) float32."""
    losses: np.ndarray = field(repr=False)
    """The training loss at each step."""
    held_out: np.ndarray = field(repr=False)
    """The numbers of the rows that it is scored on."""
    inputs: dict[str, Any] = field(repr=False)
    final_norm: FinalNorm | None = field(default=None, repr=False)
    bias: np.ndarray | None = field(default=None, repr=False)
    """(dim,) float64, added to the product with unit-length features. Only if tuned."""

    @property
    def unconverged(self) -> bool:
        """Whether the loss ended near a guess's or still falling, unless validation stopped it."""
        steps = len(self.losses)
        if not steps or steps < self.settings["steps"]:
            return False
        if steps < 4:
            return True
        guessing = Recipe(**self.settings["recipe"]).guessing_loss(self.settings["n_train"])
        _, second, _, last = (part.mean() / guessing for part in np.array_split(self.losses, 4))
        return bool(last > _NEAR_GUESSING or second - last > _STILL_FALLING)

    def project(self, features: np.ndarray) -> np.ndarray:
        """`embed` before its last normalisation, in float64: early layers' rows barely differ."""
        features = np.asarray(features)
        if features.shape[-1:] != self.weight.shape[1:]:
            raise FeatstoreError(
                f"The probe takes vectors of {self.weight.shape[1]} features; got {features.shape}."
            )
        features = self.final_norm(features) if self.final_norm else features
        if self.bias is None:
            return features @ self.weight.T.astype(float)
        return unit(features) @ self.weight.T.astype(float) + self.bias

    def embed(self, features: np.ndarray) -> np.ndarray:
        """(..., feature) as extracted to (..., dim) float32. A final norm is applied here."""
        return unit(self.project(features)).astype(np.float32)

    __call__ = embed

    def encode(self) -> bytes:
        tensors = {"weight": self.weight, "losses": self.losses, "held_out": self.held_out}
        record = {"id": self.id, "settings": self.settings, "inputs": self.inputs}
        if self.bias is not None:
            tensors["bias"] = self.bias
        if norm := self.final_norm:
            tensors |= {"final_norm_weight": norm.weight, "final_norm_bias": norm.bias}
            record["final_norm"] = {"kind": norm.kind, "eps": norm.eps}
        return pack(tensors, record)

    @classmethod
    def decode(cls, data: bytes | None) -> "Probe | None":
        """None for a file that is absent or damaged."""
        if not (found := unpack(data)):
            return None
        tensors, record = found
        if "final_norm" in record:
            arrays = tensors.pop("final_norm_weight"), tensors.pop("final_norm_bias")
            record["final_norm"] = FinalNorm(*arrays, **record["final_norm"])
        fields: dict[str, Any] = record | tensors
        return cls(**fields)
