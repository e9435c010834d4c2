"""How a probe is trained. The defaults are the study's."""

import math
from dataclasses import dataclass

from featstore.runtime.errors import FeatstoreError, unknown

LOSSES = ("focal", "infonce")
RECIPES = ("study", "tuned")
CONDITIONINGS = ("none", "centred", "whitened", "discriminant")
_LEAST_STEPS = 500  # ten epochs of a few thousand rows are too few steps to learn anything
_EPOCHS = 10
_EPOCH_BATCH = 512


@dataclass(frozen=True)
class Recipe:
    loss: str = "focal"
    epochs: int | None = None
    steps: int | None = None
    lr: float = 1e-3
    weight_decay: float = 1e-2
    classes_per_batch: int = 32
    rows_per_class: int = 16
    gamma: float = 1.0
    alpha: float = 0.75
    temperature: float = 0.0667
    bias: float = -10.0
    tuned: bool = False
    """Choose the input's conditioning and the stopping point on validation rows."""

    def __post_init__(self) -> None:
        if self.loss not in LOSSES:
            raise unknown("loss", self.loss, LOSSES)
        if self.epochs is not None and self.steps is not None:
            raise FeatstoreError("Give --epochs or --steps, not both.")
        least = {"epochs": 1, "steps": 1, "classes_per_batch": 2, "rows_per_class": 2}
        least_real = {"lr": 1e-12, "temperature": 1e-3, "weight_decay": 0, "gamma": 0, "alpha": 0}
        for name, bound in (least | least_real).items():
            value = getattr(self, name)
            if value is not None and not bound <= value < math.inf:
                raise FeatstoreError(f"{name} must be at least {bound}; got {value}.")
        if self.alpha > 1:
            raise FeatstoreError(f"alpha must be at most 1; got {self.alpha}.")

    def n_steps(self, n_rows: int) -> int:
        epoch = math.ceil(n_rows / _EPOCH_BATCH)
        if self.epochs:
            return self.epochs * epoch
        return self.steps or max(_EPOCHS * epoch, _LEAST_STEPS)

    def guessing_loss(self, n_rows: int) -> float:
        """The least loss of a probe that gives every pair the same logit."""
        if self.loss == "infonce":
            return math.log(min(n_rows, self.classes_per_batch * self.rows_per_class) - 1)
        return min(
            -self.alpha * (1 - p) ** self.gamma * math.log(p)
            - (1 - self.alpha) * p**self.gamma * math.log(1 - p)
            for p in (percent / 100 for percent in range(1, 100))
        )

    def most_steps(self, n_rows: int) -> int:
        """`n_steps`, with those of the tuned recipe's trial runs."""
        return self.n_steps(n_rows) * (1 + self.tuned * len(CONDITIONINGS))
