"""Comparing a requantized tensor with its original, piece by piece. No piece spans two experts."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ggufkit.check.soundness import Judged, examine_matrix
from ggufkit.container.files import Opener
from ggufkit.container.header import Tensor
from ggufkit.container.tensors import expert_layer, place_in
from ggufkit.job import ordered_map
from ggufkit.kernels import Array
from ggufkit.quant import codec
from ggufkit.units import ceil_div

_VALUES_AT_ONCE = 1 << 20


def compare_tensors(
    original: tuple[Tensor, Opener],
    output: tuple[Tensor, Opener],
    threads: int,
    advance: Callable[[int], object],
) -> Iterator[Judged]:
    (old, _), (new, _) = sides = original, output

    def read(rows: range) -> tuple[range, list[Array]]:
        stored = [np.empty(len(rows) * tensor.row_bytes, np.uint8) for tensor, _ in sides]
        for (tensor, opener), data in zip(sides, stored, strict=True):
            opener(tensor.path).read_into(data, tensor.offset + rows.start * tensor.row_bytes)
            advance(len(data))
        return rows, stored

    def compare(work: tuple[range, list[Array]]) -> Judged:
        rows, (before, after) = work
        examined = examine_matrix(
            new.type,
            codec.decode(old.type, before).reshape(len(rows), -1),
            codec.decode(new.type, after).reshape(len(rows), -1),
        )
        block = place_of_block(new, rows, examined.difference.at)
        return Judged(f"{_place_of(new, rows)}, in {new.path},", block, examined, rows)

    return ordered_map(compare, map(read, _pieces_of(new)), threads)


def place_of_block(tensor: Tensor, rows: range, at: int) -> str:
    """How a message names the block that starts `at` values into a piece."""
    return f"{place_in(tensor, rows.start + at // tensor.width)}, in {tensor.path},"


def _slab_rows(tensor: Tensor) -> int:
    return tensor.shape[1] if expert_layer(tensor.name) is not None else tensor.rows


def _pieces_of(tensor: Tensor) -> Iterator[range]:
    slab = _slab_rows(tensor)
    count = min(ceil_div(slab * tensor.width, _VALUES_AT_ONCE), slab)
    for first in range(0, tensor.rows, slab):
        cuts = (first + slab * i // count for i in range(count + 1))
        yield from itertools.starmap(range, itertools.pairwise(cuts))


def _place_of(tensor: Tensor, rows: range) -> str:
    slab = _slab_rows(tensor)
    expert, first = divmod(rows.start, slab)
    words = [tensor.name]
    if slab < tensor.rows:
        words.append(f"expert {expert}")
    if len(rows) < slab:
        words.append(f"rows {first:,} to {first + len(rows) - 1:,}")
    return ", ".join(words)
