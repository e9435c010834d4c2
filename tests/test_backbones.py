"""The tuned pass, layer by layer, against each library's own forward."""

import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from tiny import TINY, picture, randomise, save_tiny

from featstore import FeatstoreError
from featstore.extraction.extractor import Extractor, Wanted, error_over_spread
from featstore.extraction.specs import PRESETS, Spec, parse_model
from featstore.store.final_norm import FinalNorm

PICTURES = [picture(seed) for seed in range(3)]


def load(argument, **options):
    return Extractor(Spec(parse_model(str(argument))[1], **options), "cpu")


def run(extractor, tokens=("cls",), precision="float32", layers=None):
    layers = layers or list(range(1, extractor.depth + 1))
    images = [extractor.backbone.transform(image) for image in PICTURES]
    return extractor(images, Wanted(list(tokens), layers, precision))


@torch.no_grad()
def timm_layers(model, **config):
    """Every block's tokens (layer, image, token, feature), by hooks on timm's forward."""
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | config)
    outputs = []
    for block in model.blocks:
        block.register_forward_hook(lambda _module, _args, output: outputs.append(output))
    model(torch.stack([transform(image) for image in PICTURES]))
    return torch.stack(outputs)


def assert_close(found, expected):
    assert error_over_spread(found, np.asarray(expected)).max() < 2e-4
    np.testing.assert_allclose(found, expected, atol=2e-4 * float(abs(expected).max()))


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_matches_timm_at_every_layer(preset, tmp_path, monkeypatch):
    model = randomise(timm.create_model(PRESETS[preset]))
    save_file(model.state_dict(), file := tmp_path / "model.safetensors")
    monkeypatch.setattr("timm.models._hub.hf_hub_download", lambda *_, **__: str(file))
    extractor, tokens = load(preset), timm_layers(model)
    file.unlink()
    assert extractor.is_tuned
    assert tokens.shape[2] == {"dinov3": 261}.get(preset, 197)
    found = run(extractor, ["cls", "patch_mean"])
    assert_close(found["cls"], tokens[:, :, 0])
    assert_close(found["patch_mean"], tokens[:, :, 5 if preset == "dinov3" else 1 :].mean(2))
    assert error_over_spread(run(extractor, precision="mixed")["cls"], found["cls"]).max() < 0.025
    norm = FinalNorm(*extractor.constants.values(), **extractor.info["final_norm"])
    theirs = model.fc_norm if preset == "beit3" else model.norm
    np.testing.assert_allclose(norm(found["cls"]), theirs(tokens[:, :, 0]).detach(), atol=1e-3)


def tiny_layers(model):
    config = {"input_size": (3, 32, 32), "crop_pct": 0.9, "interpolation": "bicubic"}
    return timm_layers(
        model, **config, crop_mode="center", mean=(0.5, 0.4, 0.3), std=(0.2, 0.3, 0.4)
    )


@pytest.mark.parametrize(
    ("architecture", "changes", "tuned"),
    [
        ("vit_tiny_patch16_224", {}, True),
        (
            "vit_tiny_patch16_224",
            {"act_layer": "gelu_tanh", "reg_tokens": 2, "init_values": 1},
            True,
        ),
        ("deit_tiny_distilled_patch16_224", {}, True),
        ("vit_small_patch16_dinov3_qkvb", {}, True),
        ("vit_tiny_patch16_224", {"qk_norm": True}, False),
        ("vit_base_patch16_rpn_224", {"class_token": True}, False),
        ("eva02_tiny_patch14_224", {}, False),
        ("beit_base_patch16_224", {}, False),
    ],
)
def test_unknown_blocks_run_through_the_library(tmp_path, architecture, changes, tuned):
    model = save_tiny(tmp_path / "m", architecture, **changes)
    extractor, tokens = load(tmp_path / "m"), tiny_layers(model)
    assert extractor.is_tuned == tuned
    assert_close(run(extractor)["cls"], tokens[:, :, 0])
    assert_close(run(extractor, layers=[2, 1])["cls"], tokens[[1, 0], :, 0])
    patches = tokens[:, :, -16:].double()
    channels = patches @ torch.from_numpy(extractor.gram_projection).double()
    gram = (channels.mT @ channels / 16).numpy()[..., *np.triu_indices(64)]
    assert_close(run(extractor, ["gram"])["gram"], gram)


def test_a_block_with_familiar_parts_but_other_maths_is_not_guessed_at(tmp_path, monkeypatch):
    def halved(self, x, **_):
        x = x + self.attn(self.norm1(x)) / 2
        return x + self.mlp(self.norm2(x))

    monkeypatch.setattr(timm.models.vision_transformer.Block, "forward", halved)
    model = save_tiny(tmp_path / "m")
    extractor = load(tmp_path / "m")
    assert not extractor.is_tuned
    assert_close(run(extractor)["cls"], tiny_layers(model)[:, :, 0])


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("vit", {}),
        ("deit", {}),
        ("dinov2", {}),
        ("dinov2_with_registers", {"num_register_tokens": 2}),
        ("dinov3_vit", {"num_register_tokens": 2}),
        ("vit_mae", {}),
        ("clip_vision_model", {}),
    ],
)
def test_transformers_models_match_their_hidden_states(tmp_path, kind, changes):
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 64, "image_size": 32, "patch_size": 8}
    config = transformers.AutoConfig.for_model(kind, **sizes, **changes)
    model = randomise(transformers.AutoModel.from_config(config))
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    model.config.mask_ratio = 0.0
    with torch.no_grad():
        output = model(**processor(images=PICTURES, return_tensors="pt"), output_hidden_states=True)
    tokens = torch.stack(output.hidden_states[1:])
    extractor = load(f"hf:{tmp_path}")
    found = run(extractor, ["cls", "patch_mean"])
    assert_close(found["cls"], tokens[:, :, 0])
    assert_close(found["patch_mean"], tokens[:, :, -16:].mean(2))
    assert extractor.info["final_norm"]["kind"] == "layer"
    larger = load(tmp_path, size=48, crop=0.75)
    assert larger.info["weights"] == extractor.info["weights"]
    assert larger.backbone.transform(PICTURES[0]).shape == (3, 48, 48)
    assert run(larger)["cls"].shape == (3, 3, 32)


def test_float16_patches_keep_the_bound_and_overflow_falls_back(tiny, monkeypatch):
    """The CUDA arithmetic, run on the CPU."""
    monkeypatch.setattr("featstore.extraction.extractor.fast_dtype", lambda _: torch.float16)
    extractor = load(tiny)
    exact = run(extractor)["cls"]
    assert 0 < error_over_spread(run(extractor, precision="mixed")["cls"], exact).max() < 0.005
    extractor = load(tiny)
    extractor.backbone.blocks[0].mlp.fc1.weight *= 1e6
    np.testing.assert_array_equal(run(extractor, precision="mixed")["cls"], run(extractor)["cls"])


def test_images_too_alike_for_half_precision_get_float32(tiny, monkeypatch, capsys):
    monkeypatch.setattr("featstore.extraction.extractor.fast_dtype", lambda _: torch.float16)
    extractor = load(tiny)
    unlike = [extractor.backbone.transform(image) for image in PICTURES]
    assert extractor.safe_precision(unlike, ["cls"], [1, 2, 3]) == "mixed"
    alike = [unlike[0].clone() for _ in range(3)]
    for number, image in enumerate(alike):
        image[0, 0, number] ^= 1
    assert extractor.safe_precision(alike, ["cls"], [1, 2, 3]) == "float32"
    assert "Using float32" in capsys.readouterr().err


def test_a_checkpoint_file_must_fill_the_architecture(tmp_path):
    state = randomise(timm.create_model("test_vit", num_classes=7)).state_dict()
    torch.save({"model": state}, tmp_path / "mine.pth")
    assert parse_model(f"test_vit@{tmp_path}/mine.pth")[0] == "mine"
    loaded = load(f"test_vit@{tmp_path}/mine.pth").backbone.module
    assert torch.equal(loaded.blocks[1].mlp.fc2.weight, state["blocks.1.mlp.fc2.weight"])
    state["blocks.0.stray"] = state.pop("blocks.1.mlp.fc2.weight")
    torch.save(state, tmp_path / "mine.pth")
    with pytest.raises(FeatstoreError, match=r"Missing: blocks.1.mlp.fc2.weight.*blocks.0.stray"):
        load(f"test_vit@{tmp_path}/mine.pth")
    with pytest.raises(FeatstoreError, match="name the architecture"):
        load(tmp_path / "mine.pth")


class _Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_checkpoint_cannot_run_code(tmp_path):
    torch.save({"model": _Payload(tmp_path / "ran")}, tmp_path / "bad.pth")
    with pytest.raises(FeatstoreError, match="holds only tensors"):
        load(f"test_vit@{tmp_path}/bad.pth")
    assert not (tmp_path / "ran").exists()


def test_size_and_crop_override_the_published_ones(tiny):
    extractor = load(tiny, size=48, crop=1.0)
    assert extractor.info["preprocessing"]["size"] == [48, 48]
    assert extractor.info["preprocessing"]["crop"] == 1.0
    assert run(extractor)["cls"].shape == (TINY["depth"], 3, 32)


def test_a_model_without_cls_offers_its_patches(tmp_path):
    model = save_tiny(tmp_path / "m", class_token=False, global_pool="avg")
    extractor = load(tmp_path / "m")
    with pytest.raises(FeatstoreError, match="no CLS token"):
        extractor.check(["cls"], [1])
    assert_close(run(extractor, ["patch_mean"])["patch_mean"], tiny_layers(model).mean(2))


@pytest.mark.parametrize("architecture", ["vit_tiny_patch16_224", "vit_small_patch16_dinov3_qkvb"])
def test_bfloat16_patches_keep_the_bound_on_any_cpu(tmp_path, monkeypatch, architecture):
    monkeypatch.setattr("featstore.extraction.extractor.fast_dtype", lambda _: torch.bfloat16)
    monkeypatch.setattr("featstore.runtime.products.has_onednn", lambda _: False)
    exact = tiny_layers(save_tiny(tmp_path / "m", architecture))[:, :, 0].numpy()
    found = run(load(tmp_path / "m"), precision="mixed")["cls"]
    assert 2e-4 < error_over_spread(found, exact).max() < 0.025


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("activation", ["gelu", "quick_gelu", "gelu_tanh"])
def test_float32_matches_timm_with_and_without_onednn(tmp_path, monkeypatch, onednn, activation):
    monkeypatch.setattr("featstore.runtime.products.has_onednn", lambda _: onednn)
    model = save_tiny(tmp_path / "m", act_layer=activation)
    assert_close(run(load(tmp_path / "m"))["cls"], tiny_layers(model)[:, :, 0])
