"""Redrawing a starting image with SDXL, held to the line drawing by a ControlNet."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from featstore.runtime.errors import FeatstoreError, import_extra, some
from featstore.runtime.files import PathLike, digest

BASE = "stabilityai/stable-diffusion-xl-base-1.0"
CONTROLNET = "diffusers/controlnet-canny-sdxl-1.0"


@dataclass(frozen=True)
class Diffusion:
    """How the starting image is redrawn. Only `strength` comes from the study."""

    prompt: str = ""
    negative_prompt: str = ""
    strength: float = 0.35
    steps: int = 30
    guidance: float = 5.0
    control_at_drawing: float = 1.0
    control_at_photo: float = 0.3

    def __post_init__(self) -> None:
        if not 0 < self.strength <= 1 or int(self.steps * self.strength) < 1:
            raise FeatstoreError(
                "SDXL runs int(steps × strength) steps, with strength above 0 and at most 1, but "
                f"steps is {self.steps} and strength is {self.strength}. Choose values that give "
                "at least one step."
            )
        for name in ("guidance", "control_at_drawing", "control_at_photo"):
            if not 0 <= getattr(self, name) < np.inf:
                raise FeatstoreError(f"{name} must be 0 or more, but it is {getattr(self, name)}.")

    def control_scale(self, lam: float) -> float:
        """The ControlNet's weight, which is linear in λ."""
        return float((1 - lam) * self.control_at_drawing + lam * self.control_at_photo)


class Sdxl:
    """diffusers' SDXL + ControlNet image-to-image pipeline."""

    def __init__(
        self,
        diffusion: Diffusion,
        weights: PathLike | None,
        controlnet: PathLike | None,
        device: str | None,
        precision: str,
    ) -> None:
        from featstore.generators.precision import choose_precision

        place, precision = choose_precision(device, precision)
        diffusers = import_extra("diffusers", "sdxl")
        import_extra("transformers", "sdxl")
        self.sources = {"weights": locate(weights or BASE)}
        self.sources["controlnet"] = locate(controlnet or CONTROLNET)
        pipeline = _load(
            diffusers.StableDiffusionXLControlNetImg2ImgPipeline,
            self.sources["weights"],
            precision,
            controlnet=_load(diffusers.ControlNetModel, self.sources["controlnet"], precision),
            add_watermarker=False,
        )
        _check_parts(pipeline, self.sources)
        pipeline.vae.register_to_config(force_upcast=True)  # in float16 it overflows to black
        pipeline.vae.enable_slicing()
        pipeline.set_progress_bar_config(disable=True)
        self.settings = asdict(diffusion) | {
            "weights": _weights_digest(pipeline),
            "scheduler": type(pipeline.scheduler).__name__,
            "device": place.type,
            "precision": str(pipeline.unet.dtype).removeprefix("torch."),
        }
        self._diffusion, self._pipeline = diffusion, pipeline.to(place)

    def render(
        self,
        starts: Sequence[np.ndarray],
        drawings: Sequence[np.ndarray],
        lam: float,
        seeds: Sequence[int],
    ) -> list[np.ndarray | None]:
        """Each picture as uint8 (H, W, 3), or None where it came out black or NaN."""
        import torch

        # A Canny ControlNet expects light lines on a dark ground.
        edges = [255 - drawing if np.median(drawing) > 127 else drawing for drawing in drawings]
        negative = self._diffusion.negative_prompt  # "" would replace SDXL's zero embedding
        try:
            with warnings.catch_warnings():  # diffusers calls things that it has deprecated
                warnings.filterwarnings("ignore", "`upcast_vae`|__array__")
                images = self._pipeline(
                    prompt=[self._diffusion.prompt] * len(starts),
                    negative_prompt=[negative] * len(starts) if negative else None,
                    image=[Image.fromarray(start) for start in starts],
                    control_image=[Image.fromarray(edge) for edge in edges],
                    strength=self._diffusion.strength,
                    num_inference_steps=self._diffusion.steps,
                    guidance_scale=self._diffusion.guidance,
                    controlnet_conditioning_scale=self._diffusion.control_scale(lam),
                    generator=[torch.Generator().manual_seed(seed) for seed in seeds],
                    output_type="np",
                ).images
        except torch.OutOfMemoryError as error:
            raise FeatstoreError(
                f"The device ran out of memory on a batch of {len(starts)}. Run the command again "
                "with a smaller --batch-size; finished pictures are kept."
            ) from error
        return [
            np.rint(image * 255).astype(np.uint8)
            if np.isfinite(image).all() and image.max() > 2 / 255
            else None
            for image in images
        ]


def locate(model: PathLike) -> str:
    """A local folder's absolute path, or else a Hugging Face name."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return str(folder.resolve())
    if isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
        return model
    raise FeatstoreError(
        f"{model} is neither a folder nor a Hugging Face name such as {BASE}. Check the path."
    )


def _load(kind: Any, source: str, precision: str, **parts: Any) -> Any:
    import torch

    # Half-size files are a variant: half the download, and often all that a local copy holds.
    half = source in (BASE, CONTROLNET) and precision == "float16"
    if files := [
        file.name for file in Path(source).glob("**/diffusion_pytorch_model*.safetensors")
    ]:
        half = all(".fp16" in name for name in files)
    try:
        return kind.from_pretrained(
            source,
            dtype=getattr(torch, precision),
            variant="fp16" if half else None,
            use_safetensors=True,
            **parts,
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise FeatstoreError(
            f"{source} could not be loaded as a {kind.__name__} with safetensors weights: "
            f"{str(error).strip().splitlines()[0]} A download needs the Hugging Face hub. Give "
            "--weights and --controlnet folders in diffusers' layout, or use --renderer blend, "
            "which needs no weights."
        ) from error


def _check_parts(pipeline: Any, sources: dict[str, str]) -> None:
    """diffusers loads the wrong kind of model with no more than a line in its log."""
    for name in ("controlnet", "unet", "vae"):
        state = getattr(pipeline, name).state_dict()
        if missing := [key for key, tensor in state.items() if tensor.is_meta]:
            raise FeatstoreError(
                f"{sources.get(name, sources['weights'])} lacks weights that a {name} needs: "
                f"{some(missing, 3)}. Check that it is that kind of model, and complete."
            )
    widths = [part.config.cross_attention_dim for part in (pipeline.controlnet, pipeline.unet)]
    if widths[0] != widths[1]:
        raise FeatstoreError(
            f"The ControlNet {sources['controlnet']} takes {widths[0]} text features, but "
            f"{sources['weights']} gives {widths[1]}. Use one made for SDXL, such as {CONTROLNET}."
        )


def _weights_digest(pipeline: Any) -> str:
    import torch

    digests = [
        digest(tensor.contiguous().view(-1).view(torch.uint8).numpy())
        for _, part in sorted(pipeline.components.items())
        if isinstance(part, torch.nn.Module)
        for _, tensor in sorted(part.state_dict().items())
    ]
    return digest("".join(digests).encode())
