"""Matrix products at the best speed the device has, and float32 that means float32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from threading import Lock
from typing import Any

import torch
import torch.nn.functional as F

from featstore.runtime.devices import has_onednn

_FUSED = {None: ("none", None), F.gelu: ("gelu", "none"), F.silu: ("swish", None)}


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear`. With AVX-512 it runs in oneDNN, which on AMD is twice as fast as the default."""
    if x.dtype != torch.float64 and has_onednn(x.device):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], None)
    return F.linear(x, weight, bias)


def stacked(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`linear` for each of a stack: (s, n, k) and (s, m, k) to (s, n, m). `bias` is (s,)."""
    if len(x) == 1:
        bias = None if bias is None else bias.expand(weight.shape[1]).contiguous()
        return linear(x[0], weight[0], bias)[None]
    return x @ weight.mT if bias is None else torch.baddbmm(bias[:, None, None], x, weight.mT)


class PackedLinear:
    """A frozen linear layer and its activation, with the weights laid out once for `dtype`."""

    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor,
        dtype: torch.dtype,
        activation: object = None,
    ) -> None:
        self._packed = dtype != torch.float16 and has_onednn(weight.device)
        # A rounded bias shifts every token alike, and would be most of bfloat16's error.
        self._weight, self._bias = weight.to(dtype), bias if self._packed else bias.to(dtype)
        self._activation = activation
        if self._packed:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, 1024)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        activation = self._activation
        if not self._packed:
            y = F.linear(x, self._weight, self._bias)
        else:
            name, variant = _FUSED.get(activation, _FUSED[None])  # type: ignore[call-overload]
            y = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, name, [], variant)
            if activation in _FUSED:
                return y
        return activation(y) if callable(activation) else y


_lock, _users, _earlier = Lock(), list[None](), ExitStack()


@contextmanager
def true_float32() -> Iterator[None]:
    """Switch off TF32, which cuDNN uses by default and a notebook may have enabled for products.

    The switches are the process's, so the last thread to leave puts them back.
    """
    with _lock:
        if not _users:
            _switch_off_tf32(_earlier)
        _users.append(None)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            if not _users:
                _earlier.close()


def _switch_off_tf32(undo: ExitStack) -> None:
    """Torch has older and newer switches, and refuses to read the older once the two disagree."""
    backends: Any = torch.backends
    newer = []
    if hasattr(backends, "fp32_precision"):
        newer = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
        newer += [backends.mkldnn.matmul, backends.mkldnn.conv]
    for switch in newer:
        undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    with suppress(RuntimeError):
        undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    for switch in newer:
        switch.fp32_precision = "ieee"
