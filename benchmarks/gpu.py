"""The GPU tests, then extraction, a probe sweep and exact mAP, each beside its H100 target.

It downloads nothing: weights are random and pictures are generated. About 20 GB of temporary disk.
"""

import argparse
import io
import math
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from measuring import line, timed
from PIL import Image
from safetensors.torch import save_file
from torchvision.datasets import ImageFolder

from generator_inputs import picture  # isort: skip
from plain_probe import focal_loss, pair_logits  # isort: skip
from tiny import randomise  # isort: skip

import featstore
from featstore.extraction.extractor import error_over_spread
from featstore.probes.sampler import square_batches
from featstore.probes.training import initial_weight
from featstore.retrieval.ranks import Metrics
from featstore.retrieval.scoring import score_queries
from featstore.retrieval.task import Task
from featstore.runtime.devices import choose_device
from featstore.runtime.tasks import cores

DIMS = [16, 32, 64, 128, 256]


def write_jpegs(folder, count):
    """Up to 2,000 pictures, repeated with a number at the end so that none is taken for a copy."""
    files = []
    for seed in range(min(count, 2000)):
        picture(seed, (224, 224)).save(buffer := io.BytesIO(), "JPEG", quality=90)
        files.append(buffer.getvalue())
    for number in range(count):
        path = folder / f"{number // 1000:04}" / f"{number:07}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files[number % len(files)] + b"%d" % number)


def timm_features(model, batches, device, autocast):
    """Every layer's CLS token: (layer, image, feature)."""
    found, tokens = [], []
    hooks = [
        block.register_forward_hook(lambda _m, _a, out: tokens.append(out[:, 0].float().clone()))
        for block in model.blocks
    ]
    with torch.inference_mode(), torch.autocast(device.type, enabled=autocast):
        for pixels, _ in batches:
            model.forward_features(pixels.to(device, non_blocking=True))
            found.append(torch.stack(tokens).cpu())
            tokens.clear()
    for hook in hooks:
        hook.remove()
    return torch.cat(found, dim=1).numpy()


def extraction(folder, device, small):
    count, architecture = (40, "test_vit") if small else (200_000, "vit_base_patch16_224")
    write_jpegs(folder / "images", count)
    model = randomise(timm.create_model(architecture, num_classes=0))
    save_file(model.state_dict(), weights := folder / "random.safetensors")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = ImageFolder(
        folder / "images", transform, loader=lambda p: Image.open(p).convert("RGB")
    )
    loader = torch.utils.data.DataLoader(
        images, 256, num_workers=cores() - 1, pin_memory=device.type == "cuda"
    )
    first = [next(iter(torch.utils.data.DataLoader(images, 256)))]
    exact = timm_features(model, first, torch.device("cpu"), autocast=False)
    timm_features(model.to(device), first, device, autocast=True)
    peer, theirs = timed(timm_features, model, loader, device, autocast=True)
    options = {"model": f"{architecture}@{weights}", "device": str(device)}
    seconds, _ = timed(featstore.extract, folder / "images", folder / "e.zarr", **options)
    store, n = featstore.open(folder / "e.zarr"), exact.shape[1]
    # A late copy of those pictures, which has been through the graph.
    late = max(0, count // 2000 - 1) * 2000
    ours = store.dataset().cls[:, late : late + n].values
    precision = store.info()["models"]["random"]["precision"]
    line(f"extraction, {count:,} JPEGs: timm autocast, DataLoader", f"{count / peer:,.0f} images/s")
    line(
        f"  featstore.extract ({precision}), with start-up and saving",
        f"{count / seconds:,.0f} images/s (target 8,000), {peer / seconds:.2f}× (target 2×)",
    )
    errors = [error_over_spread(found, exact).max() for found in (ours, theirs[:, :n])]
    line("  worst error over spread", "{:.2%} (bound 2.5%); timm's {:.2%}".format(*errors))
    return errors[0] <= 0.025


def train_plainly(features, classes, dim, steps, device):
    """The plain autograd loop of tests/plain_probe.py, with everything held on the device."""
    x, y = torch.tensor(features, device=device), torch.tensor(classes, device=device)
    weight = initial_weight(dim, x.shape[1], 42).to(device).requires_grad_()
    with device:
        scalars = [torch.tensor(v, requires_grad=True) for v in (math.log(1 / 0.0667), -10.0)]
    groups = [{"params": [weight], "weight_decay": 1e-2}, {"params": scalars, "weight_decay": 0}]
    optimiser = torch.optim.AdamW(groups, lr=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for batch in islice(square_batches(classes, 32, 16, 42), steps):
        optimiser.zero_grad()
        with device:
            focal_loss(pair_logits(x[batch], weight, *scalars), y[batch]).backward()
        optimiser.step()
        schedule.step()
    return weight.detach().cpu().numpy()


def clustered(rows, width, n_classes, signal):
    random, classes = np.random.default_rng(0), np.arange(rows) % n_classes
    centres = signal * random.standard_normal((n_classes, width), np.float32)
    return centres[classes] + random.standard_normal((rows, width), np.float32), classes


def probes(folder, device, small):
    rows, layers, n_classes, steps = (600, 1, 50, 5) if small else (100_000, 12, 1000, 1600)
    features, classes = clustered(rows, 768, n_classes, 0.3)
    features = np.stack([np.roll(features, layer, axis=1) for layer in range(layers)])
    labels, store = pd.DataFrame({"style": [f"s{n:04}" for n in classes]}), folder / "p.zarr"
    featstore.import_features(features, store, labels=labels)
    options = {"label": "style", "dim": DIMS, "steps": steps, "device": str(device)}
    seconds, scores = timed(featstore.probe, store, **options)
    peer, gaps = 0.0, []
    for record in scores.dropna(subset="probe").itertuples():
        held = featstore.load_probe(store, record.probe).held_out
        train, x = np.setdiff1d(np.arange(rows), held), features[record.layer - 1]
        took, weight = timed(
            train_plainly, x[train], classes[train], int(record.dim), steps, device
        )
        plain = score_queries(
            x @ weight.T, Task(classes, held, held), Metrics(), device=str(device)
        )
        peer += took
        gaps.append(abs(np.nanmean(plain["map"]) - record.map))
    line(f"probes, {len(gaps)} on {rows:,} rows: the plain loop, training only", f"{peer:.1f} s")
    line(
        "  featstore.probe, with scoring and saving",
        f"{seconds:.1f} s, {peer / seconds:.1f}× (target 10×); largest gap in mAP {max(gaps):.4f}",
    )
    return max(gaps) <= 0.01


def exact_map(_folder, device, small):
    count = 600 if small else 200_000
    features, classes = clustered(count, 256, 200, 0.4)
    rows = np.arange(count)
    task = Task(classes, rows, rows)
    seconds, scores = timed(score_queries, features, task, Metrics(), device=str(device))
    some = rows[:: count // 200]
    expected = score_queries(features, Task(classes, some, rows), Metrics())
    gap = np.abs(scores["map"][some] - expected["map"]).max()
    line(f"exact mAP, {count:,} × 256, 200 classes", f"{seconds:.1f} s (target 10 s)")
    line(f"  largest gap to the CPU over {len(some)} queries", f"{gap:.1e}")
    return gap <= 2e-5


def tests(_folder, _device, _small):
    file = Path(__file__).parents[1] / "tests" / "test_gpu.py"
    return subprocess.run([sys.executable, "-m", "pytest", "-q", file]).returncode == 0


def main():
    parts = {part.__name__: part for part in (tests, extraction, probes, exact_map)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append", help="repeatable")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script")
    parser.add_argument("--folder", help="where to keep temporary files")
    arguments = parser.parse_args()
    try:
        device = choose_device(arguments.device)
    except featstore.FeatstoreError:
        sys.exit(f"There is no {arguments.device} here. To try the script: --device cpu --small")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{name}, {cores()} cores, torch {torch.__version__}", flush=True)
    wrong = []
    for part in arguments.only or parts:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            wrong += [] if parts[part](Path(folder), device, arguments.small) else [part]
    sys.exit(f"Wrong results in: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
