"""Judging weights that are no plain rounding by the products that they give on real inputs.

Calibration, as GPTQ does it, moves weights away from their source so that their errors cancel on
the inputs that a model really meets. Damage moves them too, and its errors do not cancel. So the
original is run on a few windows of text, and each doubtful piece multiplies the inputs that its
source got. The yardstick is a plain encoding of that source in the same type.

A stray block, one that lies as far from its source as a wreck does, is judged in the same way. If
it is sound, it makes up for errors elsewhere in its row, so that putting the source's values back
would gain the row little or nothing. A wreck only adds to the row's error.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from ggufkit.check.passage import Passage
from ggufkit.check.soundness import BLOCK_RULE, Reading, plainly_rounded
from ggufkit.container.model import Model
from ggufkit.container.tensors import block_of, expert_layer
from ggufkit.job import Job, ordered_map, progress
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Routed, Step
from ggufkit.runner.model import Runner
from ggufkit.runner.weights import Weights

# The squared error of the products, over that of the plain encoding. An expert was calibrated on a
# small part of a text, and a model has hundreds, so the worst of them strays further.
_ALLOWED, _ALLOWED_IN_AN_EXPERT = 3.0, 4.0
# What one stray block may add to its row's squared error, over that of the row's plain encoding.
_ALLOWED_TO_A_BLOCK = 0.5
_TOKENS_PER_EXPERT = 32
# Another text has inputs that this one lacks, so this share of their energy is spread evenly.
_UNSEEN_INPUTS = 0.02
# In the test for cancelling, no token counts for more than this many times the median one. An
# attention sink would otherwise be the only sample.
_HEAVIEST_TOKEN = 4.0
# Errors that are independent of the inputs leave a share of 1, give or take the second figure.
_CANCELS_BELOW, _BY_CHANCE = 0.98, 0.12


class Piece(NamedTuple):
    tensor: str  # its unfused name
    rows: range
    strays: tuple[int, ...]  # where each stray block starts among the piece's values


@dataclass(frozen=True)
class ProductErrors:
    """Sums of squared errors in a piece's products."""

    seen: float = 0.0
    plain: float = 0.0  # with the plain encoding in the piece's place
    joint: float = 0.0  # as `seen`, with heavy tokens held down
    separate: float = 0.0  # what `joint` would be if no weight's error offset another's
    tokens: int = 0
    medians: float = 0.0  # the median token's ratio of `seen` to `plain`, times `tokens`
    by_stray: Array | float = 0.0  # what each stray block adds to its row, and that row's `plain`

    def __add__(self, other: "ProductErrors") -> "ProductErrors":
        return ProductErrors(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def reading(self, tensor: str) -> Reading:
        """A sound expert may serve badly a kind of token that its calibration lacked, while damage
        reaches every token. So an expert fails only if its median token fails too."""
        ratio, allowed = self.seen / self.plain, _ALLOWED
        if expert_layer(tensor) is not None:
            ratio, allowed = min(ratio, self.medians / self.tokens), _ALLOWED_IN_AN_EXPERT
        return Reading(
            "data.products",
            ratio / allowed,
            f"gives {ratio:.1f} times the squared error of a plain encoding of the original on "
            "real inputs. It was made from other weights, or calibrated on too little text",
        )

    def stray_readings(self, piece: Piece) -> Iterator[tuple[int, Reading]]:
        """For each stray block, where it starts and what its test gave."""
        for at, (added, plain) in zip(piece.strays, np.asarray(self.by_stray), strict=True):
            ratio = float(added / plain) if plain else np.inf
            words = (
                f"has a block that is far from the original's, and adds {ratio:.1f} times the "
                "squared error of a plain encoding of its whole row on real inputs"
            )
            yield at, Reading(BLOCK_RULE, ratio / _ALLOWED_TO_A_BLOCK, words)


def calibrated_pieces(errors: Mapping[Piece, ProductErrors]) -> set[Piece]:
    """Those in which a calibration shows. It may gain nothing in a seldom used expert, so the
    pieces of a file are taken together, and failing that those of each tensor."""
    if _cancel(errors.values()):
        return set(errors)
    by_tensor = defaultdict(list)
    for piece, each in errors.items():
        by_tensor[piece.tensor].append(each)
    tensors = {name for name, own in by_tensor.items() if _cancel(own)}
    return {piece for piece in errors if piece.tensor in tensors}


def _cancel(errors: Collection[ProductErrors]) -> bool:
    """Whether the errors of the typical piece cancel by more than chance explains."""
    if not (shares := [each.joint / each.separate for each in errors if each.separate]):
        return False
    return bool(np.median(shares) <= _CANCELS_BELOW - _BY_CHANCE / len(shares) ** 0.5)


def product_errors(
    original: Model, output: Model, pieces: Collection[Piece], passage: Passage, job: Job
) -> dict[Piece, ProductErrors]:
    """A piece that the runner never multiplies is left out, as those of an MTP block are."""
    runner, windows = Runner(original), passage.windows()
    meter = _Meter(runner, Weights(output), pieces, job)
    step = Step(runner.weights, windows, on_input=meter.note, tokens_per_expert=_TOKENS_PER_EXPERT)
    blocks = {block_of(piece.tensor) for piece in pieces}
    last = max(runner.layers if block is None else block + 1 for block in blocks)
    x = runner.begin(step)
    with progress("judging calibrated weights", min(last, runner.layers), " layers") as advance:
        for number in range(min(last, runner.layers)):
            x = runner.require_finite(runner.block(step, number, x))
            runner.require_all_used(number)
            advance(1)
    if None in blocks:
        meter.note(f"{runner.head}.weight", runner.end(step, x), None)
    meter.flush()
    return {piece: errors for piece, errors in meter.errors.items() if errors.plain > 0}


class _Meter:
    """It gathers the inputs of the doubtful pieces, and measures when they fill its memory."""

    def __init__(self, runner: Runner, output: Weights, pieces: Collection[Piece], job: Job):
        self._old, self._new, self._threads = runner.weights, output, job.threads
        self._room, self._held = job.spare_memory() // 8, 0
        self._pieces: dict[str, list[Piece]] = defaultdict(list)
        for piece in pieces:
            self._pieces[piece.tensor].append(piece)
        self._inputs: dict[tuple[str, int], list[Floats]] = defaultdict(list)
        self.errors: dict[Piece, ProductErrors] = defaultdict(ProductErrors)

    def note(self, name: str, x: Floats, routed: Routed | None) -> None:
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

    def _work(self) -> Iterator[tuple[Piece, range, Floats]]:
        """Each expert or head has its own slab of rows, and its own inputs."""
        for (name, slab), batches in self._inputs.items():
            x, size = np.concatenate(batches), self._old.tensors[name].shape[1]
            for piece in self._pieces[name]:
                start, stop = piece.rows.start, piece.rows.stop
                if rows := range(max(start, slab * size), min(stop, (slab + 1) * size)):
                    yield piece, rows, x

    @np.errstate(all="ignore")
    def _measure(self, work: tuple[Piece, range, Floats]) -> tuple[Piece, ProductErrors]:
        piece, rows, x = work
        old, new = (w.rows(piece.tensor, rows.start, rows.stop) for w in (self._old, self._new))
        kind = self._new.tensors[piece.tensor].type
        seen, plain = new - old, plainly_rounded(kind, old) - old
        squares = np.square(x)
        energies = squares.sum(axis=1, dtype=np.float64)
        limited = np.minimum(energies, _HEAVIEST_TOKEN * np.median(energies))
        weights = np.divide(limited, energies, out=np.zeros_like(limited), where=energies > 0)
        unseen = _UNSEEN_INPUTS * energies / x.shape[1]
        by_token = [np.square(x @ each.T).sum(axis=1, dtype=np.float64) for each in (seen, plain)]
        by_column = [np.square(each).sum(axis=0, dtype=np.float64) for each in (seen, plain)]
        ours, yardstick = (by_token[i] + unseen * by_column[i].sum() for i in range(2))
        ratios = np.divide(ours, yardstick, out=np.ones_like(ours), where=yardstick > 0)
        by_stray = np.zeros((len(piece.strays), 2))
        for number, at in enumerate(piece.strays):
            row, column = divmod(at + (piece.rows.start - rows.start) * x.shape[1], x.shape[1])
            if 0 <= row < len(rows):
                block = slice(column, column + kind.block)
                by_stray[number] = _added_by(block, seen[row], plain[row], x, unseen.sum())
        return piece, ProductErrors(
            seen=ours.sum(),
            plain=yardstick.sum(),
            tokens=len(x),
            medians=float(np.median(ratios)) * len(x),
            joint=weights @ by_token[0],
            separate=weights.astype(np.float32) @ squares @ by_column[0],
            by_stray=by_stray,
        )


def _added_by(block: slice, seen: Floats, plain: Floats, x: Floats, unseen: float) -> Array:
    """From a row's errors in weights: what the block adds to the squared error of the row's
    products, and that error for the plain encoding."""
    errors = np.stack([seen, seen, plain])
    errors[1, block] = 0
    squares = np.square(errors @ x.T, dtype=np.float64).sum(axis=1)
    whole, without, yardstick = squares + unseen * np.square(errors, dtype=np.float64).sum(axis=1)
    return np.array([whole - without, yardstick])
