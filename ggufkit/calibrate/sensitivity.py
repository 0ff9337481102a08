"""Measuring how much KL divergence an error in each matrix causes, by adding noise to its weights.

The noise is tested on a few short token sequences, the *probes*. Propagating each matrix's noise to
the logits would take time quadratic in the depth. So two things are measured instead: a matrix's
*effect*, which is the error that its noise causes in its own block's output, and the KL divergence
that noise in a whole *group* of matrices causes. A group's divergence is then divided among its
matrices in proportion to their effects. The groups are few, so time is linear in the depth.

GPTQ protects columns with outlier activations, and the first token's attention sink. So the noise
spares both, or a few layers would seem several times as sensitive as they are.

The same pass sums the squares of each matrix's inputs, which gives an imatrix.
"""

import functools
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from ggufkit.calibrate import gptq
from ggufkit.calibrate.activations import LayerInputs, LayerPass, router_of, slab_count
from ggufkit.calibrate.sample import Sample
from ggufkit.container.header import Tensor
from ggufkit.container.tensors import parts_of
from ggufkit.kernels import Array
from ggufkit.quant.codec import Floats
from ggufkit.quant.gptq import Hessian
from ggufkit.quant.imatrix import MeasuredMatrix, Measurements
from ggufkit.quant.policy import TOKENS
from ggufkit.quant.prior import MAX_IMPORTANCE
from ggufkit.quant.sampling import INPUT_BLOCKS, ROUNDING_TO_8_BITS
from ggufkit.runner.inference import Inference
from ggufkit.runner.layer import State, Step, flatten
from ggufkit.runner.weights import Weights

_NOISE = 0.15  # times a row's RMS, which is about the error of a 3-bit type
_SINK_SHARE = 0.01  # At most this share of tokens are attention sinks, with far larger activations.
_DEPTH_RANGES = 6  # The blocks are divided into this many consecutive ranges.
_SAMPLE = "sample"  # the name of the stream that gives the imatrix
_CLEAN = "clean"  # the name of the batch that runs without noise
_Scales = Mapping[str, Floats]  # tensor name -> its `_column_scales`


class Group(NamedTuple):
    """Matrices that get noise at the same time, so that one forward pass measures them all."""

    name: str
    first_stage: int
    tensors: list[Tensor]


def groups_of(inference: Inference, matrices: Collection[Tensor]) -> list[Group]:
    """Group the matrices by depth range, with the feed-forward ones separate from the rest.

    The last block behaves unlike the others, and is a range by itself. Each matrix after the blocks
    is its own group. The final group is the token embeddings, as a lookup table.
    """
    layers, stages = inference.layers, {t: inference.stage_of(t.name) or 0 for t in matrices}
    members: dict[object, list[Tensor]] = defaultdict(list)
    for tensor, stage in stages.items():
        depth = _DEPTH_RANGES if stage == layers - 1 else stage * _DEPTH_RANGES // layers
        members[(depth, "ffn" in tensor.name) if stage < layers else tensor.name].append(tensor)
    groups = [
        Group(f"group-{number}", min(stages[tensor] for tensor in tensors), tensors)
        for number, tensors in enumerate(members.values())
    ]
    return [*groups, Group("embeddings", 0, [inference.weights.tensor(TOKENS)])]


class _InputSummary(msgspec.Struct):
    """The statistics kept of one input's activations, which several matrices may share."""

    name: str
    remainder: float  # GPTQ's error as a fraction of round-to-nearest's, on this input
    errors: dict[int, float]  # from `_rounding_errors`
    slabs: int
    data: bytes  # the array from `_sums_of_squares`

    @property
    def sums(self) -> Floats:
        return np.frombuffer(self.data, np.float32).reshape(self.slabs, -1)


class _StageResult(msgspec.Struct):
    inputs: dict[str, _InputSummary]  # by tensor name, for the tensors that were used
    effects: dict[str, float]  # by tensor name, the relative squared error in its block's output
    divergences: list[float]  # KL divergence for each group; empty before the last stage


class SensitivityPass:
    """Runs the model layer by layer, to measure each matrix's sensitivity and imatrix entry.

    The imatrix comes from the whole sample, and the sensitivities from rerunning a few short
    sequences with Gaussian noise added to the weights.
    """

    def __init__(self, layers: LayerPass, sample: Sample, matrices: Collection[Tensor]) -> None:
        self._pass, self._sample, self._matrices = layers, sample, matrices
        self._inference, self._map = layers.inference, layers.workers.map
        self._groups = groups_of(self._inference, matrices)

    def run(self) -> Measurements:
        stages = self._pass.run("measuring", self._measure_stage, _StageResult)
        inputs = {name: each for stage in stages for name, each in stage.inputs.items()}
        effects = {name: each for stage in stages for name, each in stage.effects.items()}
        matrices = _sensitivities(self._groups, inputs, effects, stages[-1].divergences)
        sums = {each.name: each.sums for each in inputs.values()}
        return Measurements(self._sample.windows.size, matrices, sums)

    def _measure_stage(self, stage: int, earlier: object) -> _StageResult:
        last = self._pass.last
        tensors = [each for each in self._matrices if self._inference.stage_of(each.name) == stage]
        inputs = self._summarise_inputs(stage, tensors)
        scales = {name: _column_scales(each.sums) for name, each in inputs.items()}
        effects = self._run_probes(stage, tensors, scales)
        return _StageResult(inputs, effects, self._divergences(scales) if stage == last else [])

    def _summarise_inputs(self, stage: int, tensors: list[Tensor]) -> dict[str, _InputSummary]:
        layers, weights = self._pass, self._inference.weights
        with layers.recording(_SAMPLE, layers.workers.input_memory, weights.tensors) as inputs:
            layers.advance(stage, _SAMPLE, functools.partial(inputs.step, weights))
            all_tokens = None
            if router := router_of(inputs.model, stage):
                all_tokens = gptq.moments_of(inputs.read(router), router.width, self._map)
            names = {tensor: name for tensor in tensors if (name := inputs.name_of(tensor))}
            users = {name: tensor for tensor, name in names.items()}

            def summarise(name: str) -> _InputSummary:
                tensor, sums = users[name], _sums_of_squares(inputs, users[name])
                batches = inputs.read(tensor, slab := _typical_slab(sums[:, 0]))
                layer = all_tokens if gptq.borrows_from_router(tensor) else None
                hessians = gptq.regularized(gptq.moments_of(batches, tensor.width), layer, name)
                remainder = float(np.mean([Hessian.of(each).remainder for each in hessians]))
                errors = _rounding_errors(inputs.read(tensor, slab), sums[slab])
                return _InputSummary(name, remainder, errors, len(sums), sums.tobytes())

            summaries = {each.name: each for each in self._map(summarise, users)}
        return {tensor.name: summaries[name] for tensor, name in names.items()}

    def _run_probes(self, stage: int, tensors: list[Tensor], scales: _Scales) -> dict[str, float]:
        """Return the relative error that noise in each tensor alone causes in a stage's output.

        Also advance the probes' saved hidden states by this stage: the one without noise, and one
        for each group.
        """

        def forward(noisy: Sequence[Tensor], batch: str) -> State:
            weights = _with_noise(self._inference.weights, noisy, scales)
            return self._pass.forward(stage, Step(weights, self._sample.probes), batch)

        def propagate(group: Group) -> None:
            state = forward(group.tensors, group.name if group.first_stage < stage else _CLEAN)
            for name, values in state.items():
                if values.ndim > 2:  # The attention sink stays free of noise.
                    values[:, :1] = clean[name][:, :1]
            self._pass.save_state(stage, group.name, state)

        def effect(tensor: Tensor) -> float:
            if stage == self._pass.last:  # Each matrix here is alone in its group.
                return 1.0
            change = forward([tensor], _CLEAN)["x"] - clean["x"]
            noise, signal = (np.square(flatten(x)).sum(axis=2) for x in (change, clean["x"]))
            return float(np.mean((noise / np.maximum(signal, 1e-30))[:, 1:]))

        clean = forward([], _CLEAN)
        self._pass.save_state(stage, _CLEAN, clean)
        list(self._map(propagate, [group for group in self._groups if group.first_stage <= stage]))
        return dict(zip((each.name for each in tensors), self._map(effect, tensors), strict=True))

    def _divergences(self, scales: _Scales) -> list[float]:
        """Return the mean KL divergence of each group's noisy logits from the noise-free ones."""
        inference, last, probes = self._inference, self._pass.last, self._sample.probes
        names = _CLEAN, *(group.name for group in self._groups)
        hidden = {name: self._pass.load_state(last, name)["x"] for name in names}

        def log_probabilities(batch: str, probe: int, noisy: Sequence[Tensor]) -> Floats:
            weights = _with_noise(inference.weights, noisy, scales)
            logits = inference.logits(hidden[batch][probe], weights)
            logits -= weights.require_finite(logits).max(axis=1, keepdims=True)
            logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
            return logits

        def sum_divergences(probe: int) -> list[float]:
            clean, totals = log_probabilities(_CLEAN, probe, []), []
            probabilities = np.exp(clean)
            for name, first_stage, tensors in self._groups:
                # Tied embeddings are in two groups. Only the output group adds noise here.
                noisy = tensors if first_stage == last else []
                change = clean - log_probabilities(name, probe, noisy)
                totals.append(float(np.einsum("tv,tv->t", probabilities, change).sum()))
            return totals

        totals = np.sum(list(self._map(sum_divergences, range(len(probes)))), axis=0)
        return list(np.maximum(totals / probes.size, 0).tolist())


def _sums_of_squares(inputs: LayerInputs, tensor: Tensor) -> Floats:
    """Return imatrix data: for each expert its token count, then each column's sum of squares."""
    sums = np.zeros((slab_count(tensor), 1 + tensor.width), np.float32)
    for slab, row in enumerate(sums):
        for x, _ in inputs.read(tensor, slab):
            row[0] += len(x)
            row[1:] += np.einsum("ti,ti->i", x, x)
    return sums


def _rounding_errors(batches: Iterable[tuple[Floats, object]], sums: Floats) -> dict[int, float]:
    """Return, by block length, the error from llama.cpp rounding an input to 8 bits.

    It is in the units of a relative squared error of the weights, given the input's row of
    `_sums_of_squares`. A block's largest value sets its step. So where every token has a huge
    activation, as in GPT-2's last layer, this error is far larger than that of any weight."""
    count, squares = sums[0], sums[1:] * np.square(_column_scales(sums[None])[0])
    peaks: dict[int, list[Floats]] = {n: [] for n in INPUT_BLOCKS if len(squares) % n == 0}
    for x, _ in batches:
        for length, found in peaks.items():
            found.append(np.square(np.abs(x).reshape(len(x), -1, length).max(axis=2)).mean(axis=1))
    errors = {}
    for length, found in peaks.items() if squares.any() else ():
        by_token = np.concatenate(found)
        by_token = by_token.clip(max=np.quantile(by_token, 1 - _SINK_SHARE))
        errors[length] = ROUNDING_TO_8_BITS * float(by_token.mean() * count / squares.mean())
    return errors


def _typical_slab(tokens: Floats) -> int:
    """Return the expert with the token-weighted median load, given each expert's token count."""
    order = np.argsort(tokens, kind="stable")
    return int(order[np.searchsorted(np.cumsum(tokens[order]), tokens.sum() / 2)])


def _column_scales(sums: Array) -> Floats:
    """Return [expert, column] factors for the noise, which are below 1 for outlier activations."""
    squares = sums[:, 1:]
    cap = MAX_IMPORTANCE * np.median(squares, axis=1, keepdims=True)
    outliers = (squares > cap) & (cap > 0)
    return np.sqrt(np.divide(cap, squares, out=np.ones_like(squares), where=outliers))


@functools.cache
def _gaussian_pool() -> Floats:
    return np.random.default_rng(0).standard_normal(1 << 22, np.float32)


def _with_noise(weights: Weights, noisy: Sequence[Tensor], scales: _Scales) -> Weights:
    """Return a view of `weights` that adds deterministic Gaussian noise to the `noisy` tensors."""
    by_part = {part.name: tensor for tensor in noisy for part in parts_of(weights.model, tensor)}

    def add_noise(name: str, start: int, rows: Floats) -> Floats:
        if not (tensor := by_part.get(name)):
            return rows
        pool, rms = _gaussian_pool(), np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])
        first = zlib.crc32(f"{name} {start}".encode()) % len(pool)
        noise = pool[first : first + rows.size]
        while len(noise) < rows.size:
            noise = np.concatenate([noise, pool[: rows.size - len(noise)]])
        altered: Floats = noise.reshape(rows.shape) * (_NOISE * rms[:, None])
        if tensor.name in scales:
            altered *= scales[tensor.name][start // tensor.shape[1]]
        altered = weights.rotation.apply(name, altered)  # The scales are of unrotated columns.
        altered += rows
        return altered

    return weights.altered(add_noise)


def _sensitivities(
    groups: list[Group],
    inputs: Mapping[str, _InputSummary],
    effects: Mapping[str, float],
    divergences: list[float],
) -> dict[str, MeasuredMatrix]:
    """Divide each group's divergence among its matrices, in proportion to their effects."""
    *by_group, lookup = (divergence / _NOISE**2 for divergence in divergences)
    matrices = {}
    for group, group_sensitivity in zip(groups[:-1], by_group, strict=True):
        group_effect = sum(effects[tensor.name] for tensor in group.tensors) or 1.0
        for tensor in group.tensors:
            effect, summary = effects[tensor.name], inputs.get(tensor.name)
            # A sparse attention indexer has no effect on sequences as short as the probes.
            if not effect and "indexer." in tensor.name:
                effect = group_effect / len(group.tensors)
            sensitivity = group_sensitivity * effect / group_effect
            found = (
                (summary.remainder, summary.name, summary.errors) if summary else (1.0, None, {})
            )
            matrices[tensor.name] = MeasuredMatrix(tensor.shape, sensitivity, *found)

    # The token lookup adds to the embeddings' sensitivity, and GPTQ does not reduce that part.
    head = matrices.get(TOKENS, MeasuredMatrix(groups[-1].tensors[0].shape, 0.0, 1.0))
    total = head.sensitivity + lookup
    remainder = (head.sensitivity * head.remainder + lookup) / total if total else 1.0
    errors = {n: each * head.sensitivity / (total or 1) for n, each in head.input_errors.items()}
    return matrices | {TOKENS: MeasuredMatrix(head.shape, total, remainder, head.input, errors)}
