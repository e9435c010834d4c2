"""A loaded vision transformer, described the same way whichever library it came from."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from featstore.runtime.files import digest


class _Enough(Exception):
    """Ends a library's forward pass once it has given what was wanted."""


@dataclass(frozen=True, eq=False)
class Backbone:
    module: nn.Module
    forward: Callable[[torch.Tensor], object]
    """The library's own forward, from `pixels` through at least the last block."""
    blocks: list[nn.Module]
    final_norm: nn.Module | None
    width: int
    n_prefix: int
    """Tokens before the patches: CLS, then registers or a distillation token."""
    has_cls: bool
    transform: Callable[[Image.Image], torch.Tensor]
    """An RGB image to (3, H, W): uint8 if it is still to be normalised, else float32.

    It can be pickled, for a process that decodes.
    """
    preprocessing: dict[str, Any]
    architecture: str
    settings: dict[str, Any]
    """What the checkpoint's configuration changes without changing weights, such as heads."""
    versions: dict[str, str]

    def pixels(self, batch: torch.Tensor) -> torch.Tensor:
        """Stacked results of `transform` as the model's input: (B, 3, H, W) float32."""
        if batch.dtype != torch.uint8:
            return batch
        mean, std = (
            _by_channel(tuple(self.preprocessing[key]), batch.device) for key in ("mean", "std")
        )
        return batch.float().div_(255).sub_(mean).div_(std)

    def embed(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """What the library hands its first block: tokens (B, N, D), and any rotary table."""
        seen: list[Any] = []

        def stop(_: nn.Module, args: Any, kwargs: Any) -> None:
            seen.extend([args[0] if args else kwargs["hidden_states"], kwargs.get("rope")])
            raise _Enough

        with self.blocks[0].register_forward_pre_hook(stop, with_kwargs=True), suppress(_Enough):
            self.forward(pixels)
        return seen[0], seen[1]

    def run(
        self, pixels: torch.Tensor, layers: list[int], take: Callable[[int, torch.Tensor], None]
    ) -> None:
        """Run the library's forward, and give `take` each wanted layer's tokens (B, N, D)."""

        def hook(layer: int) -> Callable[..., None]:
            def after(_module: nn.Module, _args: Any, output: Any) -> None:
                take(layer, tokens_of(output))
                if layer == max(layers):
                    raise _Enough

            return after

        with ExitStack() as hooks, suppress(_Enough):
            for layer in layers:
                hooks.enter_context(self.blocks[layer - 1].register_forward_hook(hook(layer)))
            self.forward(pixels)

    def weights_digest(self) -> str:
        """Covers values and their order but not their names, which libraries change."""
        tensors = self.module.state_dict().values()
        return digest(*(tensor.detach().cpu().contiguous().numpy() for tensor in tensors))

    def final_norm_parts(self) -> tuple[dict[str, Any] | None, dict[str, np.ndarray]]:
        """The final norm's settings and arrays; None if it is no LayerNorm or RMSNorm."""
        norm: Any = self.final_norm
        is_rms = type(norm).__name__.lower() == "rmsnorm"
        if not (is_rms or isinstance(norm, nn.LayerNorm)):
            return None, {}
        weight, bias = getattr(norm, "weight", None), getattr(norm, "bias", None)
        arrays = {
            "final_norm_weight": torch.ones(self.width) if weight is None else weight,
            "final_norm_bias": torch.zeros(self.width) if bias is None else bias,
        }
        settings = {"kind": "rms" if is_rms else "layer", "eps": norm.eps}
        return settings, {name: array.detach().cpu().numpy() for name, array in arrays.items()}


@cache
def _by_channel(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """Sending these to a GPU with every batch would wait for the batch before."""
    return torch.tensor(values, device=device).view(3, 1, 1)


def tokens_of(output: Any) -> torch.Tensor:
    """A block's tokens, which transformers sometimes wraps in a tuple."""
    return output[0] if isinstance(output, tuple) else output


def first_module(parent: nn.Module, names: Iterable[str]) -> Any:
    """The first of the named submodules that exists and does something, or None."""
    modules = dict(parent.named_modules(remove_duplicate=False))
    found = (modules.get(name) for name in names)
    return next((m for m in found if m is not None and not isinstance(m, nn.Identity)), None)
