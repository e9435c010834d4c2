"""Loading transformers models, which run with their own image processor."""

import inspect
import json
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import nn

from featstore.extraction.backbone import Backbone, first_module
from featstore.extraction.specs import Spec
from featstore.runtime.errors import FeatstoreError, import_extra, some

_RECORDED = (
    *("do_resize", "size", "resample", "do_center_crop", "crop_size"),
    *("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"),
)
_INCIDENTAL = (
    *("_commit_hash", "_name_or_path", "architectures", "transformers_version"),
    *("dtype", "torch_dtype", "id2label", "label2id"),
)


def _create(transformers: Any, name: str) -> tuple[Any, Any]:
    # transformers warns of every classifier it leaves out; keys that matter are checked below.
    logs = transformers.logging
    verbosity, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        model, report = transformers.AutoModel.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    finally:
        logs.set_verbosity(verbosity)
        if bars:
            logs.enable_progress_bar()
    spare = ("pooler.dense", "mask_token")
    if missing := [key for key in report["missing_keys"] if not any(s in key for s in spare)]:
        raise FeatstoreError(f"The checkpoint hf:{name} lacks weights: {some(sorted(missing))}.")
    model = getattr(model, "vision_model", model)
    # These may be random, and no feature depends on them; they must not enter the weights' hash.
    if hasattr(getattr(model, "pooler", None), "dense"):
        model.pooler = None
    if hasattr(getattr(model, "embeddings", None), "mask_token"):
        model.embeddings.mask_token = None
    return model.eval().requires_grad_(False), processor


def _transform(processor: Any, changes: dict[str, Any], image: Image.Image) -> torch.Tensor:
    return processor(images=image, return_tensors="pt", **changes)["pixel_values"][0]


def load_transformers(spec: Spec) -> Backbone:
    transformers = import_extra("transformers", "hf")
    name = spec.text.removeprefix("hf:")
    model, processor = _create(transformers, name)
    published = type(model.config).get_config_dict(name)[0]
    published = published.get("vision_config", published)
    config = model.config
    depth, patch = getattr(config, "num_hidden_layers", 0), getattr(config, "patch_size", None)
    stacks = [m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == depth]
    if not stacks or not isinstance(patch, int) or not hasattr(config, "hidden_size"):
        raise FeatstoreError(
            f"{spec.text} is not a plain vision transformer, with one stack of blocks over one "
            "sequence of tokens. Choose a model such as hf:facebook/dinov2-small."
        )
    settings = json.loads(processor.to_json_string())
    settings = {key: settings[key] for key in _RECORDED if settings.get(key) is not None}

    changes: dict[str, Any] = {}
    size = list(_transform(processor, changes, Image.new("RGB", (64, 48))).shape[1:])
    if spec.size or spec.crop:
        shortest = settings["size"].get("shortest_edge")
        side = spec.size or size[0]
        resized = round(side / (spec.crop or size[0] / (shortest or settings["size"]["height"])))
        size = [side, side]
        changes = {
            "size": {"shortest_edge": resized}
            if shortest
            else {"height": resized, "width": resized},
            "do_center_crop": True,
            "crop_size": {"height": side, "width": side},
        }
    n_patches = (size[0] // patch) * (size[1] // patch)
    accepted = inspect.signature(model.forward).parameters
    options = {}
    if "interpolate_pos_encoding" in accepted and size != [config.image_size] * 2:
        options["interpolate_pos_encoding"] = True

    def forward(pixels: torch.Tensor) -> object:
        if "noise" not in accepted:
            return model(pixel_values=pixels, **options)
        # MAE hides and shuffles patches by this noise, even in evaluation mode.
        config.mask_ratio = 0.0
        in_order = torch.arange(float(n_patches), device=pixels.device).expand(len(pixels), -1)
        return model(pixel_values=pixels, noise=in_order, **options)

    names = {key.rpartition(".")[2] for key, _ in model.named_parameters()}
    backbone = Backbone(
        module=model,
        forward=forward,
        blocks=list(stacks[0]),
        final_norm=first_module(model, ["layernorm", "norm", "post_layernorm", "pooler.layernorm"]),
        width=config.hidden_size,
        n_prefix=0,
        has_cls=bool(names & {"cls_token", "class_embedding"}),
        transform=partial(_transform, processor, changes),
        preprocessing={"size": size, "processor": settings | changes},
        architecture=f"hf:{config.model_type}",
        settings={k: v for k, v in published.items() if k not in _INCIDENTAL},
        versions={"torch": str(torch.__version__), "transformers": transformers.__version__},
    )
    tokens, _ = backbone.embed(torch.zeros(1, 3, *size))
    return replace(backbone, n_prefix=tokens.shape[1] - n_patches)
