"""Test weights that are no plain rounding by the products that they give on real inputs.

A calibration such as GPTQ moves weights away from the original's so that their errors cancel on the
inputs that the model really gets. Damage moves them too, but its errors do not cancel. So the
original is run on a few windows of text, and each unresolved piece multiplies the inputs that the
original's piece got. The baseline is a plain encoding of the original in the same type.

GPTQ can leave a block as far off as a damaged one, to make up for errors elsewhere in its row.
Putting the original's values back into such an outlier gains the row little or nothing, whereas
damage only adds to the row's error.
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

# The products may have this many times the squared error of the plain encoding's. An expert is
# calibrated on a small part of a text, and a model has hundreds, so the worst of them is worse.
_MAX_RATIO, _MAX_RATIO_IN_AN_EXPERT = 3.0, 4.0
# An outlier may add this share of the squared error that its row has in the plain encoding. Damage
# that costs less is caught only by digests.
_MAX_RATIO_OF_AN_OUTLIER = 0.5
_TOKENS_PER_EXPERT = 32  # An expert that fewer pick also gets those that its router rates highest.
# Another text has inputs that this one lacks, so this share of their energy is spread evenly.
_UNSEEN_INPUTS = 0.02
# In the test for cancelling, no token counts for more than this many times the median one. An
# attention sink would otherwise be the only sample.
_HEAVIEST_TOKEN = 4.0
# Errors that are independent of the inputs leave a share of 1, give or take the second figure.
_CANCELS_BELOW, _BY_CHANCE = 0.98, 0.12


@dataclass(frozen=True)
class ProductErrors:
    """These are sums of the squared errors in a piece's products with its inputs."""

    actual: float = 0.0
    plain: float = 0.0  # With the plain encoding in the piece's place.
    joint: float = 0.0  # As `actual`, but with the heaviest tokens scaled down.
    separate: float = 0.0  # What `joint` would be if no weight's error offset another's.
    tokens: int = 0
    medians: float = 0.0  # The median token's ratio of `actual` to `plain`, times `tokens`.
    by_outlier: Array | float = 0.0  # What each outlier adds to its row, and that row's `plain`.

    def __add__(self, other: "ProductErrors") -> "ProductErrors":
        return ProductErrors(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def of_piece(self, piece: ComparedPiece) -> Measurement:
        ratio, allowed = self.actual / self.plain, _MAX_RATIO
        if expert_layer(piece.tensor) is not None:
            # A sound expert may be poor on a kind of token that its calibration lacked, while
            # damage reaches every token. So an expert fails only if its median token fails too.
            ratio, allowed = min(ratio, self.medians / self.tokens), _MAX_RATIO_IN_AN_EXPERT
        text = (
            f"gives {ratio:.1f} times the squared error of a plain encoding of the original on "
            "real inputs. It was made from other weights, or calibrated on too little text"
        )
        return Measurement("data.products", ratio / allowed, text)

    def of_outliers(self) -> Iterator[Measurement]:
        for added, plain in np.asarray(self.by_outlier):
            ratio = float(added / plain) if plain else np.inf
            text = (
                f"has a block that is far from the original's, and adds {ratio:.1f} times the "
                "squared error of a plain encoding of its whole row on real inputs"
            )
            yield Measurement(BLOCK_RULE, ratio / _MAX_RATIO_OF_AN_OUTLIER, text)


def calibrated_pieces(errors: Mapping[ComparedPiece, ProductErrors]) -> set[ComparedPiece]:
    """Return the pieces whose errors cancel. Calibration may gain nothing in a seldom used expert,
    so the pieces of the whole file are tested together, and failing that those of each tensor."""
    if _errors_cancel(errors.values()):
        return set(errors)
    by_tensor = defaultdict(list)
    for piece, each in errors.items():
        by_tensor[piece.tensor].append(each)
    tensors = {name for name, own in by_tensor.items() if _errors_cancel(own)}
    return {piece for piece in errors if piece.tensor in tensors}


def _errors_cancel(errors: Collection[ProductErrors]) -> bool:
    """Tell whether the errors of the median piece cancel by more than chance explains."""
    if not (shares := [each.joint / each.separate for each in errors if each.separate]):
        return False
    return bool(np.median(shares) <= _CANCELS_BELOW - _BY_CHANCE / len(shares) ** 0.5)


def product_errors(
    runner: Runner, output: Model, pieces: Collection[ComparedPiece], windows: Array, job: Job
) -> dict[ComparedPiece, ProductErrors]:
    """Run the original on [sequence, token] windows, and measure the output's pieces on its inputs.

    A piece that gets none is left out: one of an MTP block, or of embeddings that are looked up."""
    meter = _ProductMeter(runner.weights, Weights(output), pieces, job)
    step = Step(runner.weights, windows, on_input=meter.add, tokens_per_expert=_TOKENS_PER_EXPERT)
    blocks = {block_of(piece.tensor) for piece in pieces}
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
    """Gather the pieces' inputs from the runner, and measure products whenever memory is full."""

    def __init__(self, old: Weights, new: Weights, pieces: Collection[ComparedPiece], job: Job):
        self._old, self._new, self._threads = old, new, job.threads
        self._room, self._held = job.spare_memory() // 8, 0
        self._pieces: dict[str, list[ComparedPiece]] = defaultdict(list)
        for piece in pieces:
            self._pieces[piece.tensor].append(piece)
        self._inputs: dict[tuple[str, int], list[Floats]] = defaultdict(list)
        self.errors: dict[ComparedPiece, ProductErrors] = defaultdict(ProductErrors)

    def add(self, name: str, x: Floats, routed: Routed | None) -> None:
        if name in self._pieces:
            self._inputs[name, routed.expert if routed else 0].append(x.reshape(-1, x.shape[-1]))
            self._held += x.nbytes
        if self._held > self._room:
            self.flush()

    def flush(self) -> None:
        for piece, errors in ordered_map(self._measure, self._work(), self._threads):
            self.errors[piece] += errors
        self._inputs.clear()
        self._held = 0

    def _work(self) -> Iterator[tuple[ComparedPiece, range, Floats]]:
        """Yield each piece's rows with their inputs. Each expert or head has its own of both."""
        for (name, slab), batches in self._inputs.items():
            x, size = np.concatenate(batches), self._old.tensors[name].shape[1]
            for piece in self._pieces[name]:
                start, stop = piece.rows.start, piece.rows.stop
                if rows := range(max(start, slab * size), min(stop, (slab + 1) * size)):
                    yield piece, rows, x

    @np.errstate(all="ignore")
    def _measure(
        self, work: tuple[ComparedPiece, range, Floats]
    ) -> tuple[ComparedPiece, ProductErrors]:
        piece, rows, x = work
        old, new = (w.rows(piece.tensor, rows.start, rows.stop) for w in (self._old, self._new))
        kind = self._new.tensors[piece.tensor].type
        errors = new - old, round_trip(kind, old) - old  # The actual ones, and the plain ones.
        squares = np.square(x)
        energies = squares.sum(axis=1, dtype=np.float64)
        limited = np.minimum(energies, _HEAVIEST_TOKEN * np.median(energies))
        weights = np.divide(limited, energies, out=np.zeros_like(limited), where=energies > 0)
        unseen = _UNSEEN_INPUTS * energies / x.shape[1]
        by_token = [np.square(x @ each.T).sum(axis=1, dtype=np.float64) for each in errors]
        by_column = [np.square(each).sum(axis=0, dtype=np.float64) for each in errors]
        actual, plain = (by_token[i] + unseen * by_column[i].sum() for i in range(2))
        ratios = np.divide(actual, plain, out=np.ones_like(actual), where=plain > 0)
        by_outlier = np.zeros((len(piece.result.outliers), 2))
        for number, at in enumerate(piece.result.outliers):
            row, column = divmod(at + (piece.rows.start - rows.start) * x.shape[1], x.shape[1])
            if 0 <= row < len(rows):
                forms = np.stack([errors[0][row], errors[0][row], errors[1][row]])
                forms[1, column : column + kind.block] = 0  # The row without the outlier's error.
                sums = np.square(forms @ x.T, dtype=np.float64).sum(axis=1)
                sums += unseen.sum() * np.square(forms, dtype=np.float64).sum(axis=1)
                by_outlier[number] = sums[0] - sums[1], sums[2]
        return piece, ProductErrors(
            actual=actual.sum(),
            plain=plain.sum(),
            tokens=len(x),
            medians=float(np.median(ratios)) * len(x),
            joint=weights @ by_token[0],
            separate=weights.astype(np.float32) @ squares @ by_column[0],
            by_outlier=by_outlier,
        )
