"""Shifting and rounding the matrices that share one input, such as a block's Q, K and V.

A matrix that adds to the residual stream has a miss of its own, which is fitted for each chunk of
its rows. Any other matrix misses only by `(x - z) @ W.T`. So x - z is fitted on z once, and that
*error map* serves the whole group. The experts that read the router's input use the router's map,
which has seen every token.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ggufkit.calibrate import gptq
from ggufkit.calibrate.activations import Workers, slab_count
from ggufkit.calibrate.compensation import PairedInputs, Regression, cross_products, misses_of
from ggufkit.calibrate.gptq import Mapper, Moments
from ggufkit.container.header import Tensor
from ggufkit.container.types import TensorType
from ggufkit.kernels import Array
from ggufkit.llamacpp.rotation import Rotation
from ggufkit.quant import codec
from ggufkit.quant.codec import Floats, Loss, loss_between, require_in_range
from ggufkit.quant.gptq import Hessian, round_rows
from ggufkit.quant.policy import TOKENS
from ggufkit.runner.weights import Weights

_VALUES_AT_ONCE = 1 << 19
_ROWS_PER_COLUMN = 1 / 64  # Each chunk of rows may read all inputs, so a wide one is not too thin.


class RoundedRows(NamedTuple):
    name: str
    first_row: int
    data: Array  # [row, byte]
    loss: Loss


class _Span(NamedTuple):
    """What rounding needs to know of some consecutive columns of an input."""

    columns: slice
    hessians: dict[bool, Hessian]  # by whether a tensor is rotated
    fit: Regression | Floats | None  # for a miss of its own, or an error map, or nothing


class _Chunk(NamedTuple):
    tensor: Tensor
    type: TensorType
    slab: int
    rows: slice  # within that expert or head
    spans: list[_Span]


def rows_at_once(width: int) -> int:
    return max(_VALUES_AT_ONCE // width // 64, round(width * _ROWS_PER_COLUMN / 64), 1) * 64


class GroupRounder:
    """Rounds the groups of one stage, in the order of their use. `rotation` is the output's."""

    def __init__(self, source: Weights, rotation: Rotation, workers: Workers) -> None:
        self._source, self._rotation, self._map = source, rotation, workers.map
        self._of_router: tuple[Moments, list[Floats]] | None = None

    def note_router(self, router: Tensor, inputs: PairedInputs) -> None:
        """Keep the moments and the error maps of the router's input, for its experts to borrow.

        The router itself stays as it is. Shifting it too would undo only about 3% of the changes in
        the experts that it picks."""
        moments = gptq.moments_of(inputs.rounded.read(router), router.width, self._map)
        self._of_router = moments, _error_maps(inputs, router, 0, moments, self._map)

    def round(
        self, types: Mapping[Tensor, TensorType], inputs: PairedInputs, first: Tensor
    ) -> Iterator[RoundedRows]:
        """Round each tensor to its type. `inputs` has their input under the tensor `first`."""
        slabs = range(slab_count(first) if types else 0)
        # The threads share the experts, or else the tokens of the one matrix.
        outer, inner = (self._map, map) if len(slabs) > 1 else (map, self._map)

        def chunks_of(slab: int) -> list[_Chunk]:
            spans, chunks = self._prepare(first, slab, types, inputs, inner), []
            for tensor, kind in types.items():
                count, step = tensor.shape[1], rows_at_once(tensor.width)
                for start in range(0, count, step):
                    rows = slice(start, min(start + step, count))
                    chunks.append(_Chunk(tensor, kind, slab, rows, spans))
            return chunks

        chunks = itertools.chain.from_iterable(outer(chunks_of, slabs))
        return self._map(lambda chunk: self._round_chunk(chunk, inputs), chunks)

    def _prepare(
        self,
        first: Tensor,
        slab: int,
        types: Mapping[Tensor, TensorType],
        inputs: PairedInputs,
        mapper: Mapper,
    ) -> list[_Span]:
        moments = gptq.moments_of(inputs.rounded.read(first, slab), first.width, mapper)
        layer, columns = None, gptq.spans_of(first.width)
        fits: list[Regression | Floats | None] = [None] * len(columns)
        if self._of_router and gptq.borrows_from_router(first):
            layer, fits[:] = self._of_router
        elif inputs.has_drift(first, slab):
            fits[:] = (Regression.of(each, moments.total) for each in moments.covariances)
        elif moments.total and first.name != TOKENS:  # A shift would spoil the tokens' lookup.
            fits[:] = _error_maps(inputs, first, slab, moments, mapper)
        examples, spans = {tensor.name in self._rotation: tensor for tensor in types}, []
        hessians = gptq.regularized(moments, layer, first.name)
        for span, hessian, fit in zip(columns, hessians, fits, strict=True):
            forms = (gptq.factored(hessian, span, t, self._rotation) for t in examples.values())
            spans.append(_Span(span, dict(zip(examples, forms, strict=True)), fit))
        return spans

    def _round_chunk(self, chunk: _Chunk, inputs: PairedInputs) -> RoundedRows:
        tensor, kind, slab, rows, spans = chunk
        first_row = slab * tensor.shape[1] + rows.start
        values = self._source.decode(tensor, first_row, first_row + rows.stop - rows.start)
        # Nothing has checked for NaN in an expert that no token picked.
        values = self._source.rotation.undo(tensor.name, self._source.require_finite(values))
        require_in_range(kind, values, tensor.name)
        misses: list[Floats] = []
        if isinstance(spans[0].fit, Regression):
            misses += misses_of(inputs.read(tensor, slab), lambda pair: pair.miss(values, rows))
        parts, loss = [], Loss()
        for columns, hessians, fit in spans:
            rotation, shift = gptq.rotation_in(columns, tensor, self._rotation), None
            rotate = functools.partial(rotation.apply, tensor.name)
            if isinstance(fit, Regression):
                shift = fit.fit(cross_products(misses, inputs.inputs(tensor, slab, columns)))
            elif fit is not None:
                shift = values[:, columns] @ fit
            old, hessian = rotate(values[:, columns]), hessians[tensor.name in self._rotation]
            parts.append(round_rows(kind, old, hessian, None if shift is None else rotate(shift)))
            new = codec.decode(kind, parts[-1]).reshape(old.shape)
            loss += loss_between(old.ravel(), new.ravel())
            if misses and columns.stop < tensor.width:  # The next span makes up for this one too.
                change = rotation.undo(tensor.name, new - old)
                for miss, z in zip(misses, inputs.inputs(tensor, slab, columns), strict=True):
                    miss -= z @ change.T
        return RoundedRows(tensor.name, first_row, np.hstack(parts), loss)


def _error_maps(
    inputs: PairedInputs, tensor: Tensor, slab: int, moments: Moments, mapper: Mapper
) -> list[Floats]:
    """Fit x - z on z, separately in each span. `values @ map` is then the shift of some rows."""

    def fit(span: slice, covariance: Floats) -> Floats:
        errors = misses_of(inputs.read(tensor, slab), lambda pair: pair.error[:, span])
        cross = cross_products(errors, inputs.inputs(tensor, slab, span), mapper)
        return Regression.of(covariance, moments.total).fit(cross)

    return list(map(fit, gptq.spans_of(tensor.width), moments.covariances))
