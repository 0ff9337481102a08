"""How much KL divergence an error in each matrix causes, found by adding noise to its weights.

Following each matrix's noise to the logits would take time as the square of the depth. So two
things are measured instead: what a matrix's noise does to the output of its own block, and what the
noise of a whole group does to the logits. A group's divergence is shared out by the first.

Rounding guards the columns with outlying inputs, and the paths by which a first token becomes an
attention sink. So the noise spares both, or a few layers would seem several times as sensitive.
"""

import copy
import functools
import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggufkit.calibrate.activations import (
    Inputs,
    LayerPass,
    head_of,
    multiplied,
    names_in_runner,
    shares_pool,
    slabs_in,
)
from ggufkit.calibrate.hessian import Moments, hessian_of, moments_of
from ggufkit.calibrate.rounding import damping_of
from ggufkit.calibrate.sample import Sample
from ggufkit.calibrate.work_folder import Arrays
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.quant.imatrix import Matrix, Measured
from ggufkit.quant.policy import TOKENS
from ggufkit.quant.prior import OUTLYING
from ggufkit.runner.layer import Step
from ggufkit.runner.weights import Weights
from ggufkit.table.geometry import has_table

NOISE = 0.15  # of a row's RMS: about the error of a 3-bit type
BANDS = 6  # of layers. Each makes two groups: its feed-forward matrices, and the others
_LOGITS_AT_ONCE = 128
_CLEAN, _LOOKED_UP = "clean", "looked-up"


class Group(NamedTuple):
    first: int  # the stage at which its noise begins
    tensors: list[Tensor]


def groups_of(model: Model, layers: int) -> dict[str, Group]:
    """The last block is like no other, and is a band by itself. What follows it is measured matrix
    by matrix, and so are the embeddings."""
    members = defaultdict(list)
    stages = multiplied(model, model.tensors.values())
    for name, stage in stages.items():
        band = BANDS if stage == layers - 1 else stage * BANDS // layers
        members[f"{band}-{'ffn' in name}" if stage < layers else name].append(model.tensors[name])
    groups = {key: Group(min(stages[t.name] for t in each), each) for key, each in members.items()}
    return groups | {_LOOKED_UP: Group(0, [model.tensors[TOKENS]])}


@functools.cache
def _noise() -> Floats:
    return np.random.default_rng(0).standard_normal(1 << 22, np.float32)


def _sizes_by_column(sums: Array) -> Floats:
    """[expert, column], from the inputs' sums of squares."""
    most = OUTLYING * np.median(sums, axis=1, keepdims=True)
    outlying = (sums > most) & (most > 0)
    return np.sqrt(np.divide(most, sums, out=np.ones_like(sums), where=outlying))


def _with_noise(
    noisy: Mapping[str, tuple[int, Floats]], name: str, start: int, rows: Floats
) -> Floats:
    """`noisy` has, by name, the rows of one expert and `_sizes_by_column`."""
    if name not in noisy:
        return rows
    per_expert, columns = noisy[name]
    pool, sizes = _noise(), np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])
    first = zlib.crc32(f"{name} {start}".encode()) % len(pool)
    noise = pool[first : first + rows.size]
    while len(noise) < rows.size:
        noise = np.concatenate([noise, pool[: rows.size - len(noise)]])
    altered: Floats = noise.reshape(rows.shape) * (NOISE * sizes[:, None])
    altered *= columns[start // per_expert]
    altered += rows
    return altered


class SensitivityPass:
    def __init__(self, walk: LayerPass, sample: Sample) -> None:
        self._walk, self._sample, self._model = walk, sample, walk.runner.model
        self._stages = multiplied(self._model, self._model.tensors.values())
        self._groups, self._head = groups_of(self._model, walk.last), head_of(self._model)
        self._columns: dict[str, Floats] = {}  # for the tensors of the present stage
        if has_table(self._model):
            walk.runner.weights.table  # noqa: B018 (opened once, for all the copies to share)

    def run(self, advance: Callable[[int], object]) -> Measured:
        """`advance` is told how many stages are done."""
        walk = self._walk
        for stage in walk.stages():
            advance(stage)
            tensors = [self._model.tensors[n] for n, own in self._stages.items() if own == stage]
            with walk.inputs(stage) as inputs:
                names, sums, remainders = self._summarise(tensors, inputs, stage)
            self._columns = {
                t.name: _sizes_by_column(sums[name][:, 1:])
                for t, name in zip(tensors, names, strict=True)
                if name
            }
            effects = self._probe(tensors, stage)
            facts = [
                [t.name, *rest]
                for t, *rest in zip(tensors, names, remainders, effects, strict=True)
            ]
            divergences = self._divergences() if stage == walk.last else {}
            walk.finish(stage, {"facts": np.array(json.dumps([facts, divergences])), **sums})
        return self._result()

    def _summarise(
        self, tensors: list[Tensor], inputs: Inputs, stage: int
    ) -> tuple[list[str | None], Arrays, list[float]]:
        """Each tensor's input, those inputs' sums, and what feedback would leave of its error."""
        names = [inputs.names.get(names_in_runner(self._model, t)[0]) for t in tensors]
        first = {name: t for name, t in zip(names, tensors, strict=True) if name}
        pooled = self._walk.pooled(inputs, stage)

        def summary(name: str) -> tuple[Array, float]:
            return _summary(first[name], name, inputs, pooled, damping_of(self._model, first[name]))

        found = dict(zip(first, self._walk.workers.map(summary, first), strict=True))
        remainders = [found[name][1] if name else 1.0 for name in names]
        return names, {name: sums for name, (sums, _) in found.items()}, remainders

    def _weights(self, noisy: Sequence[Tensor]) -> Weights:
        weights = copy.copy(self._walk.runner.weights)
        known: dict[str, tuple[int, Floats]] = {}
        for tensor in noisy:
            columns = self._columns.get(tensor.name, np.ones((slabs_in(tensor), 1), np.float32))
            known |= dict.fromkeys(names_in_runner(self._model, tensor), (tensor.shape[1], columns))
        weights.alter = functools.partial(_with_noise, known)
        return weights

    def _probe(self, tensors: list[Tensor], stage: int) -> list[float]:
        """Take every group's track through the stage. Returns each tensor's own effect there."""
        walk = self._walk

        def run(noisy: Sequence[Tensor], origin: str) -> tuple[Floats, Arrays]:
            step = Step(self._weights(noisy), self._sample.probes)
            return walk.run(stage, step, origin), step.passed

        def follow(key: str) -> None:
            first, members = self._groups[key]
            x, passed = run([] if key == self._head else members, key if first < stage else _CLEAN)
            x[:, 0] = clean[:, 0]
            for name, values in passed.items():
                values[:, :1] = clean_passed[name][:, :1]
            walk.keep(stage, key, x, passed)

        def effect(tensor: Tensor) -> float:
            change = run([tensor], _CLEAN)[0] - clean
            by_token = (*self._sample.probes.shape, -1)
            noise, signal = (np.square(x.reshape(by_token)).sum(axis=2) for x in (change, clean))
            return float(np.mean((noise / np.maximum(signal, 1e-30))[:, 1:]))

        clean, clean_passed = run([], _CLEAN)
        walk.keep(stage, _CLEAN, clean, clean_passed)
        begun = [key for key, group in self._groups.items() if group.first <= stage]
        list(walk.workers.map(follow, begun))
        return (
            list(walk.workers.map(effect, tensors)) if stage < walk.last else [1.0] * len(tensors)
        )

    def _divergences(self) -> dict[str, float]:
        walk, count = self._walk, self._sample.probes.size
        hidden = {k: walk.state(walk.last, k).reshape(count, -1) for k in (_CLEAN, *self._groups)}

        def log_probabilities(key: str, start: int) -> Floats:
            weights = self._weights(self._groups[key].tensors if key == self._head else [])
            logits = walk.runner.logits_by(weights, hidden[key][start : start + _LOGITS_AT_ONCE])
            logits -= walk.runner.require_finite(logits).max(axis=1, keepdims=True)
            logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
            return logits

        def sums(start: int) -> list[float]:
            clean = log_probabilities(_CLEAN, start)
            odds = np.exp(clean)
            changes = (clean - log_probabilities(key, start) for key in self._groups)
            return [float(np.einsum("tv,tv->t", odds, change).sum()) for change in changes]

        totals = np.sum(list(walk.workers.map(sums, range(0, count, _LOGITS_AT_ONCE))), axis=0)
        return dict(zip(self._groups, np.maximum(totals / count, 0).tolist(), strict=True))

    def _result(self) -> Measured:
        facts: dict[str, list[Any]] = {}
        inputs: Arrays = {}
        matrices: dict[str, Matrix] = {}
        for stage in range(self._walk.last + 1):
            results = self._walk.results(stage)
            rows, divergences = json.loads(str(results["facts"]))
            facts |= {name: rest for name, *rest in rows}
            inputs |= {name: results[name] for _, name, *_ in rows if name}
        for key, (_, tensors) in self._groups.items():
            sensitivity = divergences[key] / NOISE**2
            if key == _LOOKED_UP:  # it comes last, and adds to a head that is the same tensor
                head = matrices.get(TOKENS, Matrix(tensors[0].shape, 0.0, 1.0))
                total = head.sensitivity + sensitivity
                left = (head.sensitivity * head.remainder + sensitivity) / total if total else 1.0
                matrices[TOKENS] = Matrix(head.shape, total, left, head.input)
                continue
            whole = sum(facts[tensor.name][2] for tensor in tensors) or 1.0
            for tensor in tensors:
                name, left, effect = facts[tensor.name]
                if not effect and "indexer." in tensor.name:
                    effect = whole / len(tensors)  # it chooses only in texts longer than a probe
                matrices[tensor.name] = Matrix(
                    tensor.shape, sensitivity * effect / whole, left, name
                )
        return Measured(self._sample.windows.size, matrices, inputs)


def _summary(
    tensor: Tensor, name: str, inputs: Inputs, pooled: Moments | None, damping: float
) -> tuple[Array, float]:
    """The remainder is that of one expert: the one that the middle token went to, if they are
    lined up by how busy they are."""
    sums = np.zeros((slabs_in(tensor), 1 + tensor.width), np.float32)
    for expert, row in enumerate(sums):
        for x, _ in inputs.of(name, expert):
            row[0] += len(x)
            row[1:] += np.einsum("ti,ti->i", x, x)
    order = np.argsort(sums[:, 0], kind="stable")
    middle = order[np.searchsorted(np.cumsum(sums[order, 0]), sums[:, 0].sum() / 2)]
    moments = moments_of(inputs.of(name, int(middle)), tensor.width)
    spans = hessian_of(moments, pooled if shares_pool(tensor) else None, damping)
    return sums, float(np.mean([span.remainder for span in spans]))
