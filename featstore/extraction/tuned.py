"""The tuned forward pass: patches in the fast type, the CLS row in float32.

Early CLS tokens of unrelated images differ by about 1%, no more than bfloat16's rounding. So
the CLS row is computed apart from the patches, and never meets a rounded weight.
"""

from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featstore.extraction.backbone import Backbone, tokens_of
from featstore.extraction.blocks import BlockWeights, read_block
from featstore.runtime.products import PackedLinear, linear

_MOST_UNFUSED_TOKENS = 1500
_EXACT_KEY_BLOCKS = 2  # with rotary positions, the blocks whose keys the CLS row gets in float32


def _norm(x: Tensor, norm: nn.LayerNorm | None) -> Tensor:
    if norm is None:
        return x
    if x.dtype == torch.float16:  # CUDA refuses float32 weights with it
        return _norm(x.float(), norm).half()
    return F.layer_norm(x, norm.normalized_shape, norm.weight, norm.bias, norm.eps)


class _Block:
    def __init__(self, weights: BlockWeights, dtype: torch.dtype, rotary: bool) -> None:
        self.w, self.dtype, self.rotary = weights, dtype, rotary

    @cached_property
    def _packed(self) -> list[PackedLinear]:
        w, (weight, bias) = self.w, self.w.qkv
        if not self.rotary:
            # Softmax ignores what all keys share. Without it, keys and scores round more finely.
            shared = _norm(weight.new_zeros(weight.shape[1]), w.norm1)
            bias = bias.clone()
            bias.chunk(3)[1].copy_(-weight.chunk(3)[1] @ shared)
        parts = [((weight, bias), None), (w.out, None), (w.up, w.activation), (w.down, None)]
        return [PackedLinear(*affine, self.dtype, activation) for affine, activation in parts]

    def _attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """On a CPU, two bfloat16 products take a third of the fused kernel's time."""
        if self.dtype != torch.bfloat16 or self.rotary or q.shape[2] > _MOST_UNFUSED_TOKENS:
            return F.scaled_dot_product_attention(q, k, v)
        return ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v

    def _heads(self, x: Tensor) -> Tensor:
        """(B, N, heads × d) as (B, heads, N, d)."""
        return x.unflatten(-1, (self.w.heads, -1)).transpose(1, 2)

    def _rotate(self, x: Tensor, rope: Tensor) -> Tensor:
        """Turn the patches of (B, heads, N, d) in place, as timm does; earlier tokens stay."""
        from timm.layers import apply_rot_embed_cat

        patches = x[:, :, -len(rope) :]
        patches.copy_(apply_rot_embed_cat(patches, rope, half=self.w.rotate_half))
        return x

    def project(self, normed: Tensor, rope: Tensor | None) -> list[Tensor]:
        """Queries, keys and values in the fast type, each (B, heads, N, d)."""
        q, k, v = map(self._heads, self._packed[0](normed.to(self.dtype)).chunk(3, -1))
        return [q, k, v] if rope is None else [self._rotate(q, rope), self._rotate(k, rope), v]

    def advance(self, x: Tensor, qkv: list[Tensor]) -> None:
        """Move all tokens (B, N, D) through the block in place. Their sum stays float32."""
        _, out, up, down = self._packed
        mixed = self._attention(*qkv).transpose(1, 2).flatten(2)
        x += out(_norm(mixed, self.w.attention_norm))
        x += down(_norm(up(_norm(x, self.w.norm2).to(self.dtype)), self.w.mlp_norm))

    def exact_keys(self, normed: Tensor, rope: Tensor) -> Tensor:
        weight, bias = (part.chunk(3)[1] for part in self.w.qkv)
        return self._rotate(self._heads(linear(normed, weight, bias)), rope)

    def cls_row(self, x: Tensor, normed: Tensor, keys: Tensor | None) -> Tensor:
        """The block's CLS output (B, D) in float32.

        One query needs no keys or values: it is carried back through the key weights, and the
        tokens are averaged before the value weights. Rotated `keys` do not allow the first step.
        """
        w = self.w
        (w_q, w_k, w_v), (b_q, _, b_v) = (part.chunk(3) for part in w.qkv)
        w_k, w_v = w_k.unflatten(0, (w.heads, -1)), w_v.unflatten(0, (w.heads, -1))
        query = linear(normed[:, 0], w_q, b_q).unflatten(-1, (w.heads, -1))
        query *= query.shape[-1] ** -0.5
        if keys is None:
            scores = torch.einsum("bhd,hdc->bhc", query, w_k) @ normed.mT
        else:
            scores = torch.einsum("bhd,bhnd->bhn", query, keys.float())
        mixed = torch.einsum("bhc,hdc->bhd", scores.softmax(-1) @ normed, w_v).flatten(1) + b_v
        cls = x[:, 0] + linear(_norm(mixed, w.attention_norm), *w.out)
        hidden = w.activation(linear(_norm(cls, w.norm2), *w.up))
        return cls + linear(_norm(hidden, w.mlp_norm), *w.down)


class TunedPass:
    """Stands in for `Backbone.run`. Weights are packed for `dtype` when first used."""

    def __init__(self, backbone: Backbone, weights: list[BlockWeights], dtype: torch.dtype) -> None:
        self._backbone = backbone
        rotary = getattr(backbone.module, "rope", None) is not None
        self._blocks = [_Block(block, dtype, rotary) for block in weights]

    def run(
        self,
        x: Tensor,
        rope: Tensor | None,
        layers: list[int],
        take: Callable[[int, Tensor], None],
        *,
        only_cls: bool,
    ) -> None:
        """Go on from `Backbone.embed`, overwriting its tokens `x`. Nothing waits for a GPU."""
        x = x.contiguous()
        for layer, block in enumerate(self._blocks[: max(layers)], start=1):
            normed = _norm(x, block.w.norm1)
            needs_patches = layer < max(layers) or not only_cls
            qkv = block.project(normed, rope) if needs_patches else []
            cls = None
            if self._backbone.has_cls and (block.dtype != torch.float32 or not needs_patches):
                keys = None
                if rope is not None:
                    rounded = qkv and layer > _EXACT_KEY_BLOCKS
                    keys = qkv[1] if rounded else block.exact_keys(normed, rope)
                cls = block.cls_row(x, normed, keys)
            if needs_patches:
                block.advance(x, qkv)
            if cls is not None:
                x[:, 0] = cls
            if layer in layers:
                take(layer, x)


def known_weights(backbone: Backbone, pixels: Tensor) -> list[BlockWeights] | None:
    """The blocks' weights, if on a few tokens each block gives what the library's own does."""
    x, rope = backbone.embed(pixels)
    if x.ndim != 3 or getattr(backbone.module, "rope_mixed", False):
        return None
    patches = min(4, x.shape[1] - backbone.n_prefix)
    x = torch.cat([x[:, : backbone.n_prefix], x[:, -patches:]], dim=1)
    rope = None if rope is None else rope[-patches:]
    found = []
    for block in backbone.blocks:
        if (weights := read_block(block)) is None:
            return None
        expected = tokens_of(block(x) if rope is None else block(x, rope=rope))
        plain, normed = _Block(weights, torch.float32, rope is not None), _norm(x, weights.norm1)
        keys = None if rope is None else plain.exact_keys(normed, rope)
        change = (expected - x)[:, 0]
        error = plain.cls_row(x, normed, keys) - expected[:, 0]
        if not error.norm() <= 1e-4 * change.norm() + 1e-6 * x[:, 0].norm():
            return None
        found.append(weights)
        x = expected
    return found
