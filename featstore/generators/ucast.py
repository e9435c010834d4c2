"""The study's stylizer: VGG-19 up to relu4-1, AdaIN, and a decoder."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from featstore.generators.checkpoints import Checkpoint, Convolution
from featstore.runtime.errors import FeatstoreError
from featstore.runtime.products import true_float32

_POOL_BEFORE = (2, 4, 8)  # among the encoder's 3×3 convolutions
_UPSAMPLE_BEFORE = (1, 5, 7)


class Ucast:
    """The network in three parts, so that a pair costs only AdaIN and the decoder."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        self.batch = 1 if device.type == "cpu" else 16
        self._device, self._dtype = device, getattr(torch, precision)
        self._black = checkpoint.black
        colour, first, *rest = checkpoint.encoder
        self._encoder = [self._place(*layer) for layer in (_merge(colour, first), *rest)]
        self._decoder = [
            self._place(*(_for_small_input(*layer) if index in _UPSAMPLE_BEFORE else layer))
            for index, layer in enumerate(checkpoint.decoder)
        ]

    @torch.inference_mode()
    def encode_content(self, pixels: np.ndarray) -> torch.Tensor:
        """uint8 (H, W, 3) to float32 (1, 512, H/8, W/8), each channel standardised."""
        features = self._encode(pixels)
        mean, deviation = _statistics(features)
        return (features - mean) / deviation

    @torch.inference_mode()
    def encode_style(self, pixels: np.ndarray) -> torch.Tensor:
        """uint8 (H, W, 3) to float32 (2, 512, 1, 1): channel means, then deviations."""
        return torch.cat(_statistics(self._encode(pixels)))

    @torch.inference_mode()
    @true_float32()
    def stylize(self, content: torch.Tensor, styles: Sequence[torch.Tensor]) -> np.ndarray:
        """uint8 (styles, H, W, 3)."""
        mean, deviation = torch.stack(list(styles), dim=1)
        x = (content * deviation + mean).to(self._dtype, memory_format=torch.channels_last)
        for index, layer in enumerate(self._decoder):
            if index in _UPSAMPLE_BEFORE:
                x = F.pixel_shuffle(_convolve(x, layer, "replicate").relu_(), 2)
                # The shuffle leaves a one-pixel border, which becomes the next padding.
                x[..., 0, :], x[..., -1, :] = x[..., 2, :], x[..., -3, :]
                x[..., 0], x[..., -1] = x[..., 2], x[..., -3]
                continue
            x = F.conv2d(x, *layer) if index - 1 in _UPSAMPLE_BEFORE else _convolve(x, layer)
            if layer is not self._decoder[-1]:
                x.relu_()
        if not x.isfinite().all():
            raise FeatstoreError(
                f"The ucast network overflowed in {str(self._dtype).removeprefix('torch.')}, so "
                "the picture was not saved. Check the weights, or generate into another folder "
                "with --precision float32."
            )
        levels = (x.float() - self._black) * (255 / (1 - self._black))
        return levels.round_().clamp_(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy()

    @true_float32()
    def _encode(self, pixels: np.ndarray) -> torch.Tensor:
        x = torch.tensor(pixels, device=self._device)[None].permute(0, 3, 1, 2)
        x = x.float() * ((1 - self._black) / 255) + self._black
        x = x.to(self._dtype, memory_format=torch.channels_last)
        for index, layer in enumerate(self._encoder):
            if index in _POOL_BEFORE:
                x = F.max_pool2d(x, 2, ceil_mode=True)
            x = _convolve(x, layer).relu_()
        return x.float()

    def _place(self, weight: torch.Tensor, bias: torch.Tensor) -> Convolution:
        return (
            weight.to(self._device, self._dtype, memory_format=torch.channels_last),
            bias.to(self._device, self._dtype),
        )


def _convolve(x: torch.Tensor, layer: Convolution, padding: str = "reflect") -> torch.Tensor:
    return F.conv2d(F.pad(x, (1, 1, 1, 1), mode=padding), *layer)


def _statistics(features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    variance, mean = torch.var_mean(features, dim=(2, 3), keepdim=True)
    return mean, (variance + 1e-5).sqrt()


def _merge(colour: Convolution, first: Convolution) -> Convolution:
    """The 1×1 convolution and the 3×3 after it, as one.

    Torch picks a 1×1 kernel by thread count, which would make the pictures depend on it.
    """
    weight = first[0].double()
    return (
        torch.einsum("omhw,mi->oihw", weight, colour[0].double()[:, :, 0, 0]).float(),
        (first[1] + weight.sum(dim=(2, 3)) @ colour[1].double()).float(),
    )


def _for_small_input(weight: torch.Tensor, bias: torch.Tensor) -> Convolution:
    """Nearest upsampling and a 3×3 convolution, as four 2×2 ones on the small input.

    A 3×3 window on the doubled picture sees only 2×2 different pixels, so adding the taps that
    share a pixel saves five products in nine. `pixel_shuffle` interleaves the four outputs.
    """
    taps = torch.tensor([[[1, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]]).double()
    phases = torch.einsum("ayh,bxw,oihw->oabiyx", taps, taps, weight.double())
    return phases.flatten(0, 2).float(), bias.repeat_interleave(4)
