"""Moving batches to and from a device. On CUDA neither direction makes the caller wait."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor


def upload(parts: list[Tensor], device: torch.device) -> Tensor:
    """`torch.stack(parts)` on the device. The copy overlaps the work already queued there."""
    if device.type != "cuda":
        return (torch.stack(parts) if len(parts) > 1 else parts[0][None]).to(device)
    # torch reuses pinned memory only once the copies that read it are over.
    pinned = torch.empty(len(parts), *parts[0].shape, dtype=parts[0].dtype, pin_memory=True)
    torch.stack(parts, out=pinned)
    copying, computing = _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        batch = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    batch.record_stream(computing)
    return batch


def download(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Queue a copy of the tensor's present value; the function returned waits for it."""
    if tensor.device.type != "cuda":
        return tensor.cpu().numpy
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> np.ndarray:
        copied.synchronize()
        return pinned.numpy()

    return wait


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
