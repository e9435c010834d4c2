"""Choosing a torch device, and what it computes quickly."""

from functools import cache

import torch

from featstore.runtime.errors import FeatstoreError


def choose_device(name: str | None = None) -> torch.device:
    """The named device, or the best present: CUDA, then MPS, then the CPU."""
    if name in (None, "auto"):
        if torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise FeatstoreError(
            f"The device {name!r} cannot be used here. The best one present is "
            f"{choose_device()}, which leaving --device out selects."
        ) from error


def fast_dtype(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that the hardware multiplies itself; emulating one is slower than float32."""
    if device.type == "cuda":
        return torch.float16 if torch.cuda.get_device_capability(device)[0] >= 7 else None
    native = has_onednn(device) and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native and torch.ops.mkldnn._is_mkldnn_bf16_supported() else None


@cache
def has_onednn(device: torch.device) -> bool:
    """Whether to multiply in oneDNN. It needs AVX-512 to gain; with AVX2 it loses a fifth."""
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )
