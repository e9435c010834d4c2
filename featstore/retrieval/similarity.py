"""Linear CKA (Kornblith et al. 2019) between every two of many matrices, in bounded memory.

For centred X and Y it is ‖XᵀY‖² / (‖XᵀX‖ ‖YᵀY‖), and ‖XᵀY‖² = ⟨XXᵀ, YYᵀ⟩. The first form costs
rows × width² and the second rows² × width, so the smaller side decides. Rows are centred before
they are cast to float32, and sums are kept in float64.
"""

from collections.abc import Callable, Sequence
from itertools import combinations_with_replacement

import numpy as np

from featstore.retrieval.space import Rows, blocks
from featstore.runtime.errors import FeatstoreError
from featstore.runtime.progress import progress

_TILE = 4096  # columns whose products with as many others are summed in one pass
_BLOCK_VALUES = 2**24

Centred = Callable[[np.ndarray], np.ndarray]


def linear_cka(matrices: Sequence[Rows], rows: np.ndarray) -> np.ndarray:
    """(matrix, matrix), over `rows` of each. NaN for a matrix whose rows are all the same."""
    centred = [_centred(matrix, rows) for matrix in matrices]
    widths = [read(rows[:1]).shape[1] for read in centred]
    sums = (_by_rows if len(rows) < sum(widths) else _by_columns)(centred, widths, rows)
    lengths = np.sqrt(np.diag(sums))
    lengths[lengths == 0] = np.nan
    return (sums / np.outer(lengths, lengths)).clip(0, 1)


def _centred(matrix: Rows, rows: np.ndarray) -> Centred:
    """Reads rows less their mean, scaled so that float32 neither overflows nor underflows."""
    origin = matrix[rows[:1]][0].astype(np.float64)
    total, reach = np.zeros_like(origin), 0.0
    for block in blocks(len(rows), max(1, 2**20 // len(origin))):
        x = matrix[rows[block]] - origin
        if not (sound := np.isfinite(x).all(axis=1)).all():
            raise FeatstoreError(
                f"The vector of row {rows[block][~sound][0]} is not finite. Leave such rows out."
            )
        total, reach = total + x.sum(axis=0), max(reach, np.abs(x).max())
    mean = origin + total / len(rows)
    return lambda chosen: ((matrix[chosen] - mean) / (reach or 1)).astype(np.float32)


def _by_rows(centred: list[Centred], widths: list[int], rows: np.ndarray) -> np.ndarray:
    size = max(16, min(int((_BLOCK_VALUES / len(widths)) ** 0.5), 2 * _BLOCK_VALUES // sum(widths)))
    parts, sums = list(blocks(len(rows), size)), np.zeros((len(widths), len(widths)))
    with progress("CKA", len(parts) * (len(parts) + 1) // 2, "blocks") as advance:
        for number, one in enumerate(parts):
            held = [read(rows[one]) for read in centred]
            for other in parts[number:]:
                others = held if other == one else (read(rows[other]) for read in centred)
                pairs = zip(held, others, strict=True)
                grams = np.stack([(x @ y.T).ravel() for x, y in pairs], dtype=np.float64)
                sums += (1 if other == one else 2) * (grams @ grams.T)
                advance(1)
    return sums


def _by_columns(centred: list[Centred], widths: list[int], rows: np.ndarray) -> np.ndarray:
    owners = np.repeat(np.arange(len(widths)), widths)
    starts, sums = np.cumsum([0, *widths]), np.zeros((len(widths), len(widths)))

    def read(tile: slice, chosen: np.ndarray) -> np.ndarray:
        first, last = owners[tile][[0, -1]]
        whole = np.concatenate([each(chosen) for each in centred[first : last + 1]], axis=1)
        return whole[:, tile.start - starts[first] : tile.stop - starts[first]]

    pairs = list(combinations_with_replacement(blocks(len(owners), _TILE), 2))
    size = max(16, _BLOCK_VALUES // (_TILE + 2 * max(widths)))
    with progress("CKA", len(pairs) * len(rows), "rows") as advance:
        for one, other in pairs:
            products = np.zeros((one.stop - one.start, other.stop - other.start))
            for block in blocks(len(rows), size):
                x = read(one, rows[block])
                products += x.T @ (x if other == one else read(other, rows[block]))
                advance(len(x))
            left, right = (np.eye(len(widths))[owners[tile]] for tile in (one, other))
            part = left.T @ np.square(products, out=products) @ right
            sums += part if other == one else part + part.T
    return sums
