"""Tell GPTQ-calibrated weights from damaged ones, by multiplying them with real activations.

Calibration moves weights away from the original's so that their errors cancel on the inputs that
the model really gets. Damage moves them too, but its errors do not cancel. So the original is run
on a little text, and each piece (a range of rows) that failed the tests in `rounding` is multiplied
by the recorded inputs. Its error is compared with that of a plain encoding, which is the original
quantized to the same type without calibration.

GPTQ can leave an outlier block, as far from the original as a damaged one, to make up for errors
elsewhere in its row. Restoring the original values of such a block barely improves the row's
product, whereas restoring a damaged block does.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import astuple, dataclass

import numpy as np

from ggufkit.check.rounding import BLOCK_RULE, ComparedPiece, Measurement, round_trip
from ggufkit.container.model import Model
from ggufkit.container.tensors import block_of, expert_layer
from ggufkit.job import Job, ordered_map, progress
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Routed, Step
from ggufkit.runner.model import Runner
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
    # [outlier block, 2]: the error that the block adds to its row, and that row's `plain`.
    by_outlier: Array | float = 0.0

    def __add__(self, other: "ProductErrors") -> "ProductErrors":
        return ProductErrors(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def measure_piece(self, piece: ComparedPiece) -> Measurement:
        ratio, allowed = self.actual / self.plain, _MAX_RATIO
        if expert_layer(piece.tensor) is not None:
            # A sound expert may be poor on a qtype of token that its calibration lacked, while
            # damage reaches every token. So an expert fails only if its median token fails too.
            ratio, allowed = min(ratio, self.medians / self.tokens), _MAX_RATIO_IN_AN_EXPERT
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
    """Tell whether the errors of the median piece cancel by more than chance explains."""
    if not (ratios := [each.joint / each.separate for each in errors if each.separate]):
        return False
    return bool(np.median(ratios) <= _CANCELS_BELOW - _BY_CHANCE / len(ratios) ** 0.5)


def product_errors(
    runner: Runner, output: Model, pieces: Collection[ComparedPiece], tokens: Array, job: Job
) -> dict[ComparedPiece, ProductErrors]:
    """Run the original on [sequence, token] ids, and measure each piece on the inputs it would get.

    Pieces that multiply no input are omitted: those of MTP blocks and of embedding tables."""
    meter = _ProductMeter(runner.weights, Weights(output), pieces, job)
    step = Step(runner.weights, tokens, on_input=meter.add, tokens_per_expert=_TOKENS_PER_EXPERT)
    blocks = {block_of(piece.tensor) for piece in pieces}
    # Stop after the last block with a piece. None stands for a tensor outside the blocks.
    layers = min(max(runner.layers if each is None else each + 1 for each in blocks), runner.layers)
    x = runner.begin(step)
    with progress("checking calibrated weights", layers, " layers") as advance:
        for number in range(layers):
            x = runner.require_finite(runner.block(step, number, x))
            runner.require_all_used(number)
            advance(1)
    if None in blocks:
        meter.add(f"{runner.head}.weight", runner.end(step, x), None)
    meter.flush()
    return {piece: errors for piece, errors in meter.errors.items() if errors.plain > 0}


class _ProductMeter:
    """Buffers the inputs of the pieces under test, and measures them whenever the buffer fills."""

    def __init__(self, old: Weights, new: Weights, pieces: Collection[ComparedPiece], job: Job):
        self._old, self._new, self._threads = old, new, job.threads
        self._capacity, self._buffered = job.spare_memory() // 8, 0
        self._pieces: dict[str, list[ComparedPiece]] = defaultdict(list)
        for piece in pieces:
            self._pieces[piece.tensor].append(piece)
        self._inputs: dict[tuple[str, int], list[Floats]] = defaultdict(list)
        self.errors: dict[ComparedPiece, ProductErrors] = defaultdict(ProductErrors)

    def add(self, name: str, x: Floats, routed: Routed | None) -> None:
        if name in self._pieces:
            self._inputs[name, routed.expert if routed else 0].append(x.reshape(-1, x.shape[-1]))
            self._buffered += x.nbytes
        if self._buffered > self._capacity:
            self.flush()

    def flush(self) -> None:
        for piece, errors in ordered_map(self._measure, self._work(), self._threads):
            self.errors[piece] += errors
        self._inputs.clear()
        self._buffered = 0

    def _work(self) -> Iterator[tuple[ComparedPiece, range, Floats]]:
        """Yield each piece's rows with their inputs, separately for each expert or head."""
        for (name, slab), batches in self._inputs.items():
            x = self._new.rotation.apply(name, np.concatenate(batches))
            slab_rows = self._old.tensors[name].shape[1]
            for piece in self._pieces[name]:
                start = max(piece.rows.start, slab * slab_rows)
                if rows := range(start, min(piece.rows.stop, (slab + 1) * slab_rows)):
                    yield piece, rows, x

    @np.errstate(all="ignore")
    def _measure(
        self, work: tuple[ComparedPiece, range, Floats]
    ) -> tuple[ComparedPiece, ProductErrors]:
        piece, rows, x = work
        old, new = (w.rows(piece.tensor, rows.start, rows.stop) for w in (self._old, self._new))
        old = self._new.rotation.rebase(self._old.rotation, piece.tensor, old)
        qtype = self._new.tensors[piece.tensor].type
        errors = new - old, round_trip(qtype, old) - old  # Of the output and the plain encoding.
        squares = np.square(x)
        energies = squares.sum(axis=1, dtype=np.float64)
        capped = np.minimum(energies, _MAX_TOKEN_ENERGY * np.median(energies))
        token_weights = np.divide(capped, energies, out=np.zeros_like(capped), where=energies > 0)
        unseen = _UNSEEN_INPUTS * energies / x.shape[1]
        by_token = [np.square(x @ each.T).sum(axis=1, dtype=np.float64) for each in errors]
        by_column = [np.square(each).sum(axis=0, dtype=np.float64) for each in errors]
        actual, plain = (by_token[i] + unseen * by_column[i].sum() for i in range(2))
        ratios = np.divide(actual, plain, out=np.ones_like(actual), where=plain > 0)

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
        return piece, ProductErrors(
            actual=actual.sum(),
            plain=plain.sum(),
            tokens=len(x),
            medians=float(np.median(ratios)) * len(x),
            joint=token_weights @ by_token[0],
            separate=token_weights.astype(np.float32) @ squares @ by_column[0],
            by_outlier=by_outlier,
        )
