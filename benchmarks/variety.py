"""Extraction with other models, tokens and pictures, and `groupby`, each beside a plain peer.

Extraction is timed in one process after a warm-up, from files to features. featstore's time also
has loading the model, its precision check and saving. With `openvino` installed, it is a peer too.
"""

import importlib.util
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
import transformers
from measuring import data_folder, line, product_rate, timed
from PIL import Image
from safetensors.torch import save_file

from tiny import randomise  # isort: skip

import featstore
from featstore.extraction.extractor import error_over_spread
from featstore.extraction.specs import PRESETS

HF = "facebook/dinov2-small"
work = tempfile.TemporaryDirectory()
folder, stores = Path(work.name), iter(range(100))


class EveryLayer(torch.nn.Module):
    """A timm ViT's CLS tokens, (layer, image, feature)."""

    def __init__(self, model):
        super().__init__()
        self.model, self.tokens = model, []
        for block in model.blocks:
            block.register_forward_hook(lambda _m, _a, out: self.tokens.append(out[:, 0].clone()))

    def forward(self, pixels):
        self.tokens.clear()
        self.model.forward_features(pixels)
        return torch.stack(self.tokens)


def loop(forward, transform, files):
    def batch(start):
        pictures = (Image.open(file).convert("RGB") for file in files[start : start + 8])
        return np.asarray(forward(torch.stack([transform(picture) for picture in pictures])))

    with torch.inference_mode():
        batch(0)
        seconds, parts = timed(list, map(batch, range(0, len(files), 8)))
    return len(files) / seconds, np.concatenate(parts, axis=1)


def compare(title, files, peers, **options):
    """`peers` maps a name to its images a second and features; the first is the reference."""
    pd.DataFrame({"path": map(str, files)}).to_csv(table := folder / "files.csv", index=False)
    store = folder / f"{next(stores)}.zarr"
    rate = len(files) / timed(featstore.extract, table, store, **options)[0]
    (_, exact), *_ = peers.values()
    error = error_over_spread(featstore.open(store).dataset().cls.values, exact)
    ratios = (f"{name} {theirs:.2f}, {rate / theirs:.2f}×" for name, (theirs, _) in peers.items())
    line(f"{title}, {len(files)} images", f"{rate:.2f}/s; {'; '.join(ratios)}; {error.max():.3%}")


def presets(files):
    for name, architecture in PRESETS.items():
        model, given = timm.create_model(architecture, pretrained=name == "supervised").eval(), name
        if name != "supervised":
            save_file(randomise(model).state_dict(), weights := folder / "random.safetensors")
            given = f"{name}@{weights}"
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        some, every = files if name == "supervised" else files[:64], EveryLayer(model)
        peers = {"timm": loop(every, transform, some)}
        if name == "supervised" and importlib.util.find_spec("openvino"):
            peers["OpenVINO"] = loop(openvino_float32(every), transform, some)
        compare(name, some, peers, model=given)
        if name == "supervised":
            compare("  with patch_mean and gram", some, peers, token=["cls", "patch_mean", "gram"])


def openvino_float32(every):
    import openvino

    example = torch.zeros(8, 3, 224, 224)
    traced = torch.jit.trace(every, example, check_trace=False)
    converted = openvino.convert_model(traced, example_input=example, input=example.shape)
    compiled = openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda pixels: compiled(pixels.numpy())[0]


def hugging_face(files):
    model = transformers.AutoModel.from_pretrained(HF).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(HF)

    def forward(pixels):
        return torch.stack(model(pixels, output_hidden_states=True).hidden_states[1:])[:, :, 0]

    def transform(picture):
        return processor(picture, return_tensors="pt").pixel_values[0]

    large = [folder / f"{number}.jpg" for number in range(48)]
    for file, path in zip(files, large, strict=False):
        Image.open(file).convert("RGB").resize((4000, 3000)).save(path, quality=90)
    for title, some in ((f"hf:{HF}", files), ("  on 12-megapixel JPEGs", large)):
        compare(title, some, {"transformers": loop(forward, transform, some)}, model=f"hf:{HF}")


def group_means(n_rows=100_000):
    features = np.random.default_rng(0).standard_normal((n_rows, 768), np.float32)
    labels = pd.DataFrame({"style": np.arange(n_rows) % 1000}).astype(str)
    peer, _ = timed(lambda: pd.DataFrame(features).groupby(labels["style"]).mean())
    line(f"means of 1,000 groups, {n_rows:,} rows: pandas, in memory", f"{peer:.2f} s")
    for name in ("g.zarr", "g.h5"):
        cls = featstore.import_features(features, folder / name, labels=labels).dataset().cls
        lazy, _ = timed(lambda cls=cls: cls.sel(layer=1).groupby("style").mean().compute())
        loaded, _ = timed(lambda cls=cls: cls.sel(layer=1).compute().groupby("style").mean())
        scoring, _ = timed(featstore.evaluate, folder / name, "style", sample=1000)
        found = f"{lazy:.2f} s lazily, {loaded:.2f} s loaded first; evaluate {scoring:.2f} s"
        line(f"  {name}", found)


photographs = sorted((data_folder() / "objects").rglob("*.jpg"))[:128]
featstore.extract(photographs[0].parent, folder / "warm.zarr", layer=1)
line("float32 matrix products", f"{(rate := product_rate()) / 1e9:.0f} GFLOP/s")
line("  the limit for ViT-B/16, at 32.5 GFLOP an image", f"{rate / 32.5e9:.2f}/s")
presets(photographs)
hugging_face(photographs)
group_means()
