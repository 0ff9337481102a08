"""Tell GPTQ-calibrated weights from damaged ones, by multiplying them with real activations.

Calibration moves weights away from the original's so that their errors cancel on the inputs that
the model really gets. Damage moves them too, but its errors do not cancel. So the original is run
on a little text, and each piece (a range of rows) that failed the tests in `rounding` is multiplied
by the recorded inputs. Its error is compared with that of a plain encoding, which is the original
quantized to the same type without calibration.

Sequential rounding also shifts a matrix on purpose, to make up for the errors before it. So the
output is run too, and a piece is forgiven as much of its error as it *repays*, by bringing the
output's products closer to the original's. Damage knows nothing of those errors, and repays none.

GPTQ can leave an outlier block, as far from the original as a damaged one, to make up for errors
elsewhere in its row. Restoring the original values of such a block barely improves the row's
product, whereas restoring a damaged block does.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from ggufkit.calibrate.activations import LayerInputs
from ggufkit.calibrate.compensation import Pair, PairedInputs, misses_of
from ggufkit.check.rounding import BLOCK_RULE, ComparedPiece, Measurement, round_trip
from ggufkit.container.model import Model
from ggufkit.container.tensors import expert_layer, group_of
from ggufkit.job import Job, ordered_map, progress
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.inference import choose_engine, open_inference
from ggufkit.runner.layer import State
from ggufkit.runner.weights import Weights

# The products may have this many times the plain encoding's squared error. Experts get more, since
# each is calibrated on few tokens, and the worst of a model's hundreds must still pass.
_MAX_RATIO, _MAX_RATIO_IN_AN_EXPERT = 3.0, 4.0
# An outlier block may add this fraction of the squared error that its row has in the plain
# encoding. Damage that costs less is caught only by digests.
_MAX_RATIO_OF_AN_OUTLIER = 0.5
_TOKENS_PER_EXPERT = 32  # Every expert is tested on at least this many. See `Step`.
# Other texts produce inputs that this one lacks. They are modelled as white noise with this
# fraction of the real inputs' energy (sum of squares).
_UNSEEN_INPUTS = 0.02
# When testing whether errors cancel, a token's energy is capped at this multiple of the median. An
# attention sink would otherwise outweigh all other tokens.
_MAX_TOKEN_ENERGY = 4.0
# Where the earlier errors are large, as in a damaged file, any change may repay much by chance.
_STANDARD_ERRORS = 3.0
# Errors that do not cancel give `joint / separate` = 1, with a spread of `_BY_CHANCE` per piece.
_CANCELS_BELOW, _BY_CHANCE = 0.98, 0.12


@dataclass(frozen=True)
class ProductErrors:
    """The squared errors of a piece's products with its inputs, which add up over batches."""

    actual: float = 0.0  # With the output's weights.
    plain: float = 0.0  # With the plain encoding of the original.
    joint: float = 0.0  # Like `actual`, but with each token's energy capped.
    separate: float = 0.0  # What `joint` would be if no weight's error offset another's.
    tokens: int = 0
    medians: float = 0.0  # The median token's ratio of `actual` to `plain`, times `tokens`.
    # On the output's own inputs: the squared change in the products, and how much less than that
    # it adds to their squared distance from the original's.
    change: float = 0.0
    repaid: float = 0.0
    variance: float = 0.0  # Of `repaid`, judged by how much it differs from row to row.
    # [outlier block, 2]: the error that the block adds to its row, and that row's `plain`.
    by_outlier: Array | float = 0.0

    def __add__(self, other: "ProductErrors") -> "ProductErrors":
        return ProductErrors(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def unpaid(self) -> float:
        """The share of the piece's error that it does not repay beyond all chance."""
        sure = self.repaid - _STANDARD_ERRORS * self.variance**0.5
        return max(1 - sure / self.change, 0) if self.change > 0 and sure > 0 else 1

    def measure_piece(self, piece: ComparedPiece) -> Measurement:
        ratio, allowed = self.actual / self.plain, _MAX_RATIO
        if expert_layer(piece.tensor) is not None:
            # A sound expert may be poor on a kind of token that its calibration lacked, while
            # damage reaches every token. So an expert fails only if its median token fails too.
            ratio, allowed = min(ratio, self.medians / self.tokens), _MAX_RATIO_IN_AN_EXPERT
        ratio *= self.unpaid
        problem = (
            f"gives {ratio:.1f} times the squared error of a plain encoding of the original on "
            "real inputs. It was made from other weights, or calibrated on too little text"
        )
        return Measurement("data.products", ratio / allowed, problem)

    def measure_outliers(self) -> Iterator[Measurement]:
        for added, plain in np.asarray(self.by_outlier):
            ratio = float(added / plain) if plain else np.inf
            problem = (
                f"has a block that is far from the original's, and adds {ratio:.1f} times the "
                "squared error of a plain encoding of its whole row on real inputs"
            )
            yield Measurement(BLOCK_RULE, ratio / _MAX_RATIO_OF_AN_OUTLIER, problem)


def calibrated_pieces(errors: Mapping[ComparedPiece, ProductErrors]) -> set[ComparedPiece]:
    """Return the pieces that count as calibrated, because their errors cancel on real inputs.

    Calibration may gain nothing in a rarely used expert, so no piece is judged alone. All pieces of
    the file are tested together, and if that fails, those of each tensor."""
    if _errors_cancel(errors.values()):
        return set(errors)
    by_tensor = defaultdict(list)
    for piece, each in errors.items():
        by_tensor[piece.tensor].append(each)
    tensors = {name for name, found in by_tensor.items() if _errors_cancel(found)}
    return {piece for piece in errors if piece.tensor in tensors}


def _errors_cancel(errors: Collection[ProductErrors]) -> bool:
    """Tell whether the median piece's errors cancel, among themselves or against earlier ones, by
    more than chance explains."""
    if not (
        ratios := [each.unpaid * each.joint / each.separate for each in errors if each.separate]
    ):
        return False
    return bool(np.median(ratios) <= _CANCELS_BELOW - _BY_CHANCE / len(ratios) ** 0.5)


def product_errors(
    original: Model,
    output: Model,
    pieces: Collection[ComparedPiece],
    tokens: Array,
    engine: Path | None,
    job: Job,
    damaged: Collection[str],
) -> dict[ComparedPiece, ProductErrors]:
    """Run both models on [sequence, token] ids, and measure each piece on the inputs it would get.

    `engine` is a llama.cpp for a model that the runner lacks. Pieces that multiply no input are
    omitted: those of MTP blocks and of embedding tables.

    Damage can drown what a sound piece repays. So the output also runs with the original's tensors
    in place of the `damaged` ones, unless those are rotated, and a piece keeps its better result.
    """
    inference = open_inference(original, choose_engine(original, engine, if_needed=True), [tokens])
    old, new = inference.weights, Weights(output)
    alike = {
        name: tensor
        for name, tensor in new.tensors.items()
        if name in old.tensors and old.tensors[name].shape == tensor.shape
        if group_of(name) != "table"
    }
    restored = set(damaged) - old.rotation.names
    repaired = {name: tensor for name, tensor in alike.items() if name not in restored}
    variants = [alike, repaired] if restored else [alike]
    streams = [old, *(old.replaced(each, new.rotation.only(each)) for each in variants)]
    by_stage = defaultdict(list)
    for piece in pieces:
        by_stage[inference.stage_of(piece.tensor)].append(piece)
    stages = range(
        max((n + 1 for n in by_stage if n is not None and n <= inference.layers), default=0)
    )
    errors: dict[ComparedPiece, ProductErrors] = {}
    states: list[State] = [{} for _ in streams]

    def run(stream: int) -> LayerInputs:
        wanted = {piece.tensor for piece in by_stage[stage]}
        inputs = LayerInputs(original, lambda x: lambda: x, wanted, residuals=True)
        step = replace(
            inputs.step(streams[stream], tokens, 0), tokens_per_expert=_TOKENS_PER_EXPERT
        )
        states[stream] = inference.forward(stage, step, states[stream])
        return inputs

    def measure(source: LayerInputs, inputs: LayerInputs) -> list[ProductErrors]:
        meter = _ProductMeter(old, new, source, inputs)
        with threadpool_limits(1, "blas"):
            return list(ordered_map(meter.measure, by_stage[stage], job.threads))

    with progress("checking calibrated weights", len(stages), " layers") as advance:
        for stage in stages:
            source = run(0)
            old.require_finite(states[0]["x"])
            inference.require_all_used(stage)
            results = [measure(source, run(stream)) for stream in range(1, len(streams))]
            for piece, *found in zip(by_stage[stage], *results, strict=True):
                errors[piece] = min(found, key=lambda each: each.unpaid)
            advance(1)
    return {piece: each for piece, each in errors.items() if each.plain > 0}


class _ProductMeter:
    """Measures pieces of one stage, given its inputs in the original and in the output."""

    def __init__(self, old: Weights, new: Weights, source: LayerInputs, output: LayerInputs):
        self._old, self._new = old, new
        self._source, self._paired = source, PairedInputs(source, output)

    def measure(self, piece: ComparedPiece) -> ProductErrors:
        """Add up the errors of each expert or head that the piece has rows of."""
        count, total = self._old.tensors[piece.tensor].shape[1], ProductErrors()
        for slab in range(piece.rows.start // count, (piece.rows.stop - 1) // count + 1):
            start, stop = slab * count, (slab + 1) * count
            rows = range(max(piece.rows.start, start), min(piece.rows.stop, stop))
            total += self._measure_slab(piece, slab, rows)
        return total

    @np.errstate(all="ignore")
    def _measure_slab(self, piece: ComparedPiece, slab: int, rows: range) -> ProductErrors:
        name, tensor, rotation = piece.tensor, self._old.tensors[piece.tensor], self._new.rotation
        if not (batches := [x for x, _ in self._source.read(tensor, slab)]):
            return ProductErrors()
        x = rotation.apply(name, np.concatenate(batches))
        stored, new = (w.rows(name, rows.start, rows.stop) for w in (self._old, self._new))
        old = rotation.rebase(self._old.rotation, name, stored)
        qtype = self._new.tensors[name].type
        errors = new - old, round_trip(qtype, old) - old  # Of the output and the plain encoding.
        squares = np.square(x)
        energies = squares.sum(axis=1, dtype=np.float64)
        limited = np.minimum(energies, _MAX_TOKEN_ENERGY * np.median(energies))
        token_weights = np.divide(limited, energies, out=np.zeros_like(limited), where=energies > 0)
        unseen = _UNSEEN_INPUTS * energies / x.shape[1]
        by_token = [np.square(x @ each.T).sum(axis=1, dtype=np.float64) for each in errors]
        by_column = [np.square(each).sum(axis=0, dtype=np.float64) for each in errors]
        actual, plain = (by_token[i] + unseen * by_column[i].sum() for i in range(2))
        ratios = np.divide(actual, plain, out=np.ones_like(actual), where=plain > 0)

        pairs, first = list(self._paired.read(tensor, slab)), rows.start % tensor.shape[1]
        values, difference = self._old.rotation.undo(name, stored), rotation.undo(name, errors[0])
        change, repaid = _repayments(pairs, values, difference, slice(first, first + len(rows)))

        by_outlier = np.zeros((len(piece.result.outliers), 2))
        for number, at in enumerate(piece.result.outliers):
            row, column = divmod(at + (piece.rows.start - rows.start) * x.shape[1], x.shape[1])
            if 0 <= row < len(rows):
                # The row's error as it is, with the block restored, and in the plain encoding.
                variants = np.stack([errors[0][row], errors[0][row], errors[1][row]])
                variants[1, column : column + qtype.block] = 0
                sums = np.square(variants @ x.T, dtype=np.float64).sum(axis=1)
                sums += unseen.sum() * np.square(variants, dtype=np.float64).sum(axis=1)
                by_outlier[number] = sums[0] - sums[1], sums[2]
        return ProductErrors(
            actual=actual.sum(),
            plain=plain.sum(),
            tokens=len(x),
            medians=float(np.median(ratios)) * len(x),
            joint=token_weights @ by_token[0],
            separate=token_weights.astype(np.float32) @ squares @ by_column[0],
            change=change.sum(),
            repaid=repaid.sum(),
            variance=len(rows) * repaid.var(ddof=1) if len(rows) > 1 else np.inf,
            by_outlier=by_outlier,
        )


def _repayments(
    pairs: list[Pair], values: Floats, difference: Floats, rows: slice
) -> tuple[Array, Array]:
    """Return `ProductErrors.change` and `repaid` for each of some rows, which `difference` moved.

    What a row repays by chance grows with its miss. So one that misses by more than the median gets
    less credit, or a few outlier channels would drown the evidence of all the others."""
    misses = misses_of(pairs, lambda pair: pair.miss(values, rows))
    moves = misses_of(pairs, lambda pair: pair.z @ difference.T)
    missed, change, repaid = sums = np.zeros((3, len(values)))
    for move, miss in zip(moves, misses, strict=True):
        sums += [(a * b).sum(axis=0) for a, b in ((miss, miss), (move, move), (2 * move, miss))]
    if typical := np.median(missed):
        repaid *= typical / np.maximum(missed, typical)
    return change, repaid
