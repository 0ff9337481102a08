"""Estimating the memory, disk space and time that a calibration needs, before it starts."""

import functools
import math
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from ggufkit.calibrate.activations import LayerInputs, Loader, Workers, router_of, slab_count
from ggufkit.calibrate.gptq import borrows_from_router, spans_of
from ggufkit.calibrate.group import rows_at_once
from ggufkit.calibrate.sample import Sample
from ggufkit.calibrate.sensitivity import groups_of
from ggufkit.container.header import Tensor
from ggufkit.container.tensors import block_of, expert_layer
from ggufkit.experts.shape import experts_of
from ggufkit.job import Job
from ggufkit.quant.codec import Floats
from ggufkit.runner.inference import Inference
from ggufkit.runner.layer import State
from ggufkit.table.model import paging_of
from ggufkit.units import MIB

_BATCH_MEMORY, _MAX_BATCH_TOKENS = 160 * MIB, 2048
_WEIGHT_MEMORY = 64 * MIB  # per thread, for a chunk of weights and its noisy or GPTQ copies
_SQUARES_TO_FIT = 7  # matrices of a span's size: an inverse, and the products with an error map
_FILE_OVERHEAD = 8192  # bytes, for a header and the unused end of the last file system block
_MAX_SMALL_BATCHES = 32  # state files for the sample's `probes` and `openings`
# Costs, in units of one multiply-add within a large matrix product.
_RUNNING = 2.2  # one multiply-add in the runner
_DECODING = 60  # dequantizing one weight
_FACTORING = 6  # inverting and factoring a Hessian, for each unit of the cube of its size
_ROUNDING = 1500  # quantizing one weight, in addition to GPTQ's matrix products


class _Stage(NamedTuple):
    """The bytes that a stage stores for each token."""

    inputs: float  # of all its matrices
    compared: float  # the inputs and residuals that rounding keeps of the source
    largest_group: float  # the input and any residual of one group of matrices
    reused: float  # the results that the rounded stream keeps from one run to the next
    state: float  # its output


class Cost:
    """Fits a calibration's threads and buffers to the memory limit, and estimates disk and time."""

    def __init__(
        self, inference: Inference, sample: Sample, matrices: Collection[Tensor], job: Job
    ) -> None:
        self._inference, self._sample, self._matrices = inference, sample, matrices
        self._groups = groups_of(inference, matrices)
        self._tokens = sample.windows.size + sample.openings.size  # that rounding runs
        self.imatrix_bytes = sum(4 * slab_count(tensor) * tensor.width for tensor in matrices)
        self.workers = self._plan_workers(job)

    def _plan_workers(self, job: Job) -> Workers:
        """Use as many threads as fit in memory, and half of the remainder to hold activations."""
        inference, per_token = self._inference, self._inference.memory_per_token
        batch_tokens = min(_BATCH_MEMORY // per_token, _MAX_BATCH_TOKENS)
        batch_tokens = max(batch_tokens, self._sample.windows.shape[1])
        # A thread that measures holds an input's covariances, their factors, a queued set, and
        # scratch for one span. Fitting a shift takes more: on every thread for experts, and for
        # other matrices on just one. A chunk of rows has a miss for each token.
        hessians = fitting = 0
        for tensor in self._matrices:
            squares = [4 * (span.stop - span.start) ** 2 for span in spans_of(tensor.width)]
            held, for_fit = 5 * sum(squares) + 3 * max(squares), _SQUARES_TO_FIT * max(squares)
            misses = 4 * self._tokens * min(rows_at_once(tensor.width), tensor.shape[1])
            misses = int(misses * self.active_share(tensor)) * (block_of(tensor.name) is not None)
            hessians = max(hessians, held + for_fit * (slab_count(tensor) > 1), misses)
            fitting = max(fitting, held + for_fit)
        logits = 2048 * inference.weights.tensor(f"{inference.head}.weight").rows
        per_thread = _WEIGHT_MEMORY + max(batch_tokens * per_token, hessians, logits)

        paging = paging_of(inference.model)
        shared = self.imatrix_bytes + (paging.index_bytes if paging else 0) + fitting
        spare = job.spare_memory(shared + per_thread, "calibrating this model")
        threads = min(job.threads, 1 + spare // 2 // per_thread)
        return Workers(threads, batch_tokens, (spare - (threads - 1) * per_thread) // 2)

    def disk_to_measure(self) -> int:
        # Each stage runs the probe sequences once without noise, and once for each group of
        # matrices whose noise has entered by then. It has deleted its activations before that.
        tokens, most, entering = self._sample.windows.size, 0.0, 0.0
        for number, stage in enumerate(self._stages):
            runs = 1 + sum(group.first_stage <= number for group in self._groups)
            probes = runs * self._sample.probes.size
            spilled = self._spilled(stage.inputs, tokens, self.workers.input_memory)
            most = max(most, entering + stage.state * tokens + max(spilled, stage.state * probes))
            entering = stage.state * (tokens + probes)
        return int(most) + self._overhead(streams=1)

    def disk_to_round(self, rounded_bytes: int, files: int) -> int:
        # The rounded stream saves its state only after the stage's activations are deleted.
        tokens, most, entering = self._tokens, 0.0, 0.0
        memory = self.workers.input_memory // 2
        for stage in self._stages:
            spilled = self._spilled(stage.compared, tokens, memory)
            spilled += self._spilled(stage.largest_group, tokens, memory)
            saved = (stage.state + stage.reused) * tokens
            most = max(most, entering + saved + max(spilled, stage.state * tokens))
            entering = 2 * stage.state * tokens
        return int(most) + self._overhead(streams=2) + rounded_bytes + files * _FILE_OVERHEAD

    def _spilled(self, per_token: float, tokens: int, memory: int) -> float:
        # Activations are kept or spilled a batch at a time, so up to a batch of memory goes unused.
        return max(per_token * tokens - max(memory - per_token * self.workers.batch_tokens, 0), 0)

    def _overhead(self, streams: int) -> int:
        # One file for each checkpoint, and at most an input and an output state for each sequence.
        states = 2 * streams * (len(self._sample.windows) + _MAX_SMALL_BATCHES)
        return (len(self._stages) + states) * _FILE_OVERHEAD

    @functools.cached_property
    def _stages(self) -> list[_Stage]:
        """Measure each stage on one sequence, in a dry run that reads no matrix."""
        weights, window = self._inference.weights.skipping(), self._sample.windows[:1]
        state: State = {}

        def size_of(x: Floats) -> Loader:
            """Stand in for storing an array. The loader gives only its bytes per token."""
            return functools.partial(np.array, x.nbytes / window.size, np.float32)

        def measure(number: int) -> _Stage:
            nonlocal state
            inputs, reused = LayerInputs(weights.model, size_of, weights.tensors, True), []

            def reuse(name: str, compute: Callable[[], Floats]) -> Floats:
                reused.append((result := compute()).nbytes / window.size)
                return result

            step = replace(inputs.step(weights, window, 0), reuse=reuse)
            state = self._inference.forward(number, step, state)
            every = compared = largest = 0.0
            for first, *_ in inputs.groups(filter(inputs.name_of, weights.tensors.values())):
                slabs = (inputs.batches(first, slab) for slab in range(slab_count(first)))
                found = [each for batches in slabs for each in batches.get(0, [])]
                every += (size := sum(float(each.load()) for each in found))
                size += float(found[0].residual()) if found[0].residual else 0.0
                borrows = borrows_from_router(first) and router_of(weights.model, number)
                compared, largest = compared + size * (not borrows), max(largest, size)
            saved = sum(each.nbytes for each in state.values()) / window.size
            return _Stage(every, compared, largest, sum(reused), saved)

        with weights.opener:
            return list(map(measure, range(self._inference.layers + 1)))

    def seconds_to_measure(self) -> float:
        layers, windows = self._inference.layers, self._sample.windows.size
        # The probe sequences run once without noise, once for each group from its first block on,
        # and through one block for each matrix.
        runs = 1 + sum((layers - g.first_stage + len(g.tensors)) / layers for g in self._groups)
        work = self._forward_cost(windows, windows // self.workers.batch_tokens + 1)
        work += runs * self._forward_cost(self._sample.probes.size, 2)
        return work / _multiply_adds_per_second() / self.workers.threads

    def seconds_to_round(self, tensors: Collection[Tensor]) -> float:
        """Estimate the time that rounding these tensors for one output takes."""
        # Both streams run the model, and the rounded one runs some matrices twice.
        work = 2.2 * self._forward_cost(self._tokens, self._tokens // self.workers.batch_tokens + 2)
        for tensor in tensors:  # It needs a covariance, and products with its miss.
            span = spans_of(tensor.width)[0].stop
            # An expert's gate and up matrices share a Hessian, and fit nothing themselves.
            sharing = 4 if borrows_from_router(tensor) else 1
            products = self._tokens * self.active_share(tensor) + _FACTORING * span
            work += slab_count(tensor) * tensor.width * span * products / sharing
        work += sum(math.prod(t.shape) * (_ROUNDING + spans_of(t.width)[0].stop) for t in tensors)
        return work / _multiply_adds_per_second() / self.workers.threads

    def active_share(self, tensor: Tensor) -> float:
        """Return the fraction of a tensor's weights that one token uses: below 1 for experts."""
        block = expert_layer(tensor.name)
        if block is None or not (experts := experts_of(self._inference.model)):
            return 1.0
        return experts.used[block] / experts.count

    def _forward_cost(self, tokens: int, batches: int) -> float:
        return sum(
            math.prod(t.shape) * (_RUNNING * tokens * self.active_share(t) + _DECODING * batches)
            for t in self._matrices
            if block_of(t.name) is not None
        )


@functools.cache
def _multiply_adds_per_second() -> float:
    """Benchmark a matrix product on one thread of this machine."""
    square, best = np.ones((512, 512), np.float32), math.inf
    with threadpool_limits(1, "blas"):
        for _ in range(5):
            began = time.perf_counter()
            square @ square.copy()
            best = min(best, time.perf_counter() - began)
    return len(square) ** 3 / best


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return "a minute or less"
    if seconds < 5400:
        return f"about {seconds / 60:.0f} minutes"
    return f"about {seconds / 3600:.1f} hours"
