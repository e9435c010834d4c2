"""A trained classifier or regressor, what it said of the held-out rows, and its file."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from featstore.labels.text import as_text
from featstore.probes.scaling import Scaler, finite
from featstore.retrieval.space import Rows, blocks, unit
from featstore.runtime.errors import FeatstoreError
from featstore.store.final_norm import FinalNorm, Mapped
from featstore.store.tensors import pack, unpack

if TYPE_CHECKING:
    from featstore.probes.neighbours import Voters


@dataclass(frozen=True, eq=False)
class Fit:
    """A linear map of standardised features: `weight` (output, feature) and `bias` (output,)."""

    weight: np.ndarray
    bias: np.ndarray
    steps: int | None = None
    converged: bool = True


@dataclass(frozen=True, eq=False)
class Outcome:
    """Predictions for some rows, each array (row,). Classes are given as places in `names`."""

    rows: np.ndarray
    truth: np.ndarray
    predicted: np.ndarray
    top5: np.ndarray
    names: list[Any]
    """The head's classes, then any that only these rows have. Empty for a regression."""

    def scores(self) -> pd.DataFrame:
        """Each row's part in the scores that are means over rows."""
        if self.names:
            right = (self.predicted == self.truth).astype(float)
            return pd.DataFrame({"accuracy": right, "top5_accuracy": self.top5})
        error = self.predicted - self.truth
        spread = self.truth.var() if np.ptp(self.truth) else np.nan
        return pd.DataFrame({"r2": 1 - error**2 / spread, "mae": np.abs(error)})

    def take(self, chosen: np.ndarray) -> "Outcome":
        rows, truth, predicted, top5 = (array[chosen] for array in self.arrays().values())
        return Outcome(rows, truth, predicted, top5, self.names)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in ("rows", "truth", "predicted", "top5")}


@dataclass(frozen=True, eq=False)
class Head:
    """`predict` takes stored features, or new ones from the same model and layer."""

    id: str
    settings: dict[str, Any]
    """Head, model, token, layer, label, split, seed, strength, and the scores that chose it."""
    classes: list[Any] = field(repr=False)
    """The values that it can predict, in the order of its outputs. Empty for ridge."""
    train: np.ndarray = field(repr=False)
    """The numbers of the rows that it was trained on."""
    tensors: dict[str, np.ndarray] = field(repr=False)
    """`mean`, `scale`, `weight` and `bias`; for kNN, `classes`, the code of each training row."""
    inputs: dict[str, Any] = field(repr=False)
    outcome: Outcome = field(repr=False)
    # The rest is the store's, and is not in the head's file.
    final_norm: FinalNorm | None = field(default=None, repr=False)
    plane: Rows = field(default_factory=lambda: np.empty((0, 0)), repr=False)
    device: str | None = field(default=None, repr=False)

    @property
    def held_out(self) -> np.ndarray:
        """The numbers of the rows that it is scored on."""
        return self.outcome.rows

    @property
    def unconverged(self) -> bool:
        return self.settings["unconverged"]

    def predict(self, features: np.ndarray) -> np.ndarray:
        """(..., feature) as extracted to (...): a class, or for ridge a number."""
        outputs = self._outputs(features)
        return np.asarray(self.classes)[outputs.argmax(-1)] if self.classes else outputs[..., 0]

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        """(..., feature) to (..., class), in the order of `classes`. For kNN, shares of votes."""
        from scipy.special import softmax

        self._need_classes()
        outputs = self._outputs(features)
        return outputs if self.settings["head"] == "knn" else softmax(outputs, axis=-1)

    def predictions(self) -> pd.DataFrame:
        """`true` and `predicted` for each held-out row, indexed by its number."""
        found = self.outcome
        columns = {"true": found.truth, "predicted": found.predicted}
        if self.classes:
            columns = {name: pd.Index(found.names)[codes].array for name, codes in columns.items()}
        return pd.DataFrame(columns, pd.Index(found.rows, name="row"))

    def confusion(self) -> pd.DataFrame:
        """Counts of held-out rows: a row for each true class, a column for each predicted one."""
        self._need_classes()
        names = pd.Index(self.outcome.names)
        counts = np.zeros((len(names), len(names)), np.int32)
        np.add.at(counts, (self.outcome.truth, self.outcome.predicted), 1)
        return pd.DataFrame(counts, names.rename("true"), names.rename("predicted"), copy=False)

    def tried(self, features: Rows, rows: np.ndarray, values: pd.Series) -> Outcome:
        """The outcome on `features[rows]`, whose labels are `values`."""
        truth, names = values.to_numpy(), self.classes
        if names:
            # Two stores may type a label differently, so classes are matched as text.
            texts = pd.concat([as_text(pd.Series(names)), as_text(values)])
            truth = pd.factorize(texts)[0][len(names) :]
            names = names + values[truth >= len(names)].drop_duplicates().tolist()
        predicted, top5 = np.empty_like(truth), np.zeros(len(rows))
        for block, outputs in self._in_blocks(features, rows):
            predicted[block] = outputs.argmax(1) if names else outputs[:, 0]
            top5[block] = _among_first(5, outputs, truth[block]) if names else 0
        return Outcome(rows, truth, predicted, top5, names)

    def _need_classes(self) -> None:
        if not self.classes:
            raise FeatstoreError(
                "A ridge head predicts numbers, not classes. Use `predict` or `predictions`."
            )

    def _outputs(self, features: np.ndarray) -> np.ndarray:
        features = np.asarray(features)
        if features.shape[-1:] != (width := self.settings["width"],):
            raise FeatstoreError(
                f"The head takes vectors of {width} features; got {features.shape}."
            )
        flat = features.reshape(-1, width)
        outputs = np.empty((len(flat), len(self.classes) or 1))
        for block, found in self._in_blocks(flat, np.arange(len(flat))):
            outputs[block] = found
        return outputs.reshape(*features.shape[:-1], outputs.shape[1])

    def _in_blocks(self, features: Rows, rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        tensors = self.tensors
        for block in blocks(len(rows), int(np.clip(2**22 // (len(self.classes) or 1), 64, 1024))):
            x = finite(self._normed(features), rows[block])
            if self.settings["head"] == "knn":
                x, recipe = unit(x, rows[block]), self.settings["recipe"]
                yield block, self._voters.votes(x, tensors["classes"], self.device, **recipe)
            else:
                x = Scaler(tensors["mean"], tensors["scale"])(x.astype(np.float64))
                yield block, x @ tensors["weight"].T + tensors["bias"]

    def _normed(self, features: Rows) -> Rows:
        return Mapped(features, self.final_norm) if self.final_norm else features

    @cached_property
    def _voters(self) -> "Voters":
        from featstore.probes.neighbours import Voters

        return Voters(self._normed(self.plane), self.train)

    def encode(self) -> bytes:
        record = {name: getattr(self, name) for name in ("id", "settings", "classes", "inputs")}
        tensors = self.tensors | self.outcome.arrays() | {"train": self.train}
        return pack(tensors, record | {"names": self.outcome.names})

    @classmethod
    def decode(cls, data: bytes | None) -> "Head | None":
        """None for a file that is absent or damaged."""
        if not (found := unpack(data)):
            return None
        tensors, record = found
        rows, truth, predicted, top5 = map(tensors.pop, ("rows", "truth", "predicted", "top5"))
        outcome = Outcome(rows, truth, predicted, top5, record.pop("names"))
        return cls(**record, train=tensors.pop("train"), tensors=tensors, outcome=outcome)


def _among_first(k: int, outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The chance that each row's class is among its k highest, were ties broken at random."""
    known = truth < outputs.shape[1]
    own = np.take_along_axis(outputs, np.where(known, truth, 0)[:, None], 1)
    return known * np.clip((k - (outputs > own).sum(1)) / (outputs == own).sum(1), 0, 1)
