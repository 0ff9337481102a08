"""Estimating the memory, disk space and time that a calibration needs, before it starts."""

import functools
import math
import time
from collections.abc import Collection, Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from ggufkit.calibrate.activations import LayerInputs, Loader, Workers, slab_count
from ggufkit.calibrate.gptq import spans_of
from ggufkit.calibrate.sample import Sample
from ggufkit.calibrate.sensitivity import groups_of
from ggufkit.container.header import Tensor
from ggufkit.container.tensors import block_of, expert_layer
from ggufkit.experts.shape import experts_of
from ggufkit.job import Job
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Step
from ggufkit.runner.model import Runner
from ggufkit.runner.weights import UnreadWeights
from ggufkit.table.model import paging_of
from ggufkit.units import MIB

_BATCH_MEMORY, _MAX_BATCH_TOKENS = 160 * MIB, 2048
_WEIGHT_MEMORY = 64 * MIB  # per thread, for a chunk of weights and its noisy or GPTQ copies
_FILE_OVERHEAD = 8192  # bytes, for a header and the unused end of the last file system block
_MAX_SMALL_BATCHES = 32  # state files for the sample's `probes` and `openings`
# Costs, in units of one multiply-add within a large matrix product.
_RUNNING = 2.2  # one multiply-add in the runner
_DECODING = 60  # dequantizing one weight
_ROUNDING = 1500  # quantizing one weight, in addition to GPTQ's matrix products


class Cost:
    """Fits a calibration's threads and buffers to the memory limit, and estimates disk and time."""

    def __init__(self, runner: Runner, sample: Sample, matrices: Collection[Tensor], job: Job):
        self._runner, self._sample, self._matrices = runner, sample, matrices
        self._groups = groups_of(runner, matrices)
        self.imatrix_bytes = sum(4 * slab_count(tensor) * tensor.width for tensor in matrices)
        self.workers = self._plan_workers(job)

    def _plan_workers(self, job: Job) -> Workers:
        """Use as many threads as fit in memory, and half of the remainder to hold activations."""
        runner, per_token = self._runner, self._runner.memory_per_token
        batch_tokens = min(_BATCH_MEMORY // per_token, _MAX_BATCH_TOKENS)
        batch_tokens = max(batch_tokens, self._sample.windows.shape[1])
        hessians = 0
        for width in {tensor.width for tensor in self._matrices}:
            squares = [4 * (span.stop - span.start) ** 2 for span in spans_of(width)]
            # Per thread: the covariances, their factors, a queued set, and scratch for one span.
            hessians = max(hessians, 4 * sum(squares) + 3 * max(squares))
        logits = 2048 * runner.weights.tensor(f"{runner.head}.weight").rows
        per_thread = _WEIGHT_MEMORY + max(batch_tokens * per_token, hessians, logits)

        paging = paging_of(runner.model)
        shared = self.imatrix_bytes + (paging.index_bytes if paging else 0) + hessians // 2
        spare = job.spare_memory(shared + per_thread, "calibrating this model")
        threads = min(job.threads, 1 + spare // 2 // per_thread)
        return Workers(threads, batch_tokens, (spare - (threads - 1) * per_thread) // 2)

    def disk_to_measure(self) -> int:
        # Each stage runs the probe sequences once without noise, and once for each group of
        # matrices whose noise has entered by then.
        # noise has entered by then.
        probe_tokens = [
            self._sample.probes.size * (1 + sum(each.first_stage <= stage for each in self._groups))
            for stage in range(self._runner.layers + 1)
        ]
        return self._peak_disk(self._sample.windows.size, probe_tokens)

    def disk_to_round(self, rounded_bytes: int, files: int) -> int:
        tokens = self._sample.windows.size + self._sample.openings.size
        activations = self._peak_disk(tokens, [0] * (self._runner.layers + 1))
        return activations + rounded_bytes + files * _FILE_OVERHEAD

    def _peak_disk(self, tokens: int, probe_tokens: Sequence[int]) -> int:
        """Return the most bytes of disk that any stage needs.

        A stage stores its input and output hidden states, and the activations that do not fit in
        memory. It deletes those activations before it runs `probe_tokens[stage]` more tokens.
        """
        inputs, states = self._bytes_per_token
        # Activations are kept or spilled a batch at a time, so up to a batch of memory goes unused.
        in_memory = max(self.workers.input_memory - max(inputs) * self.workers.batch_tokens, 0)
        most = entering = 0.0
        for input_size, state_size, probes in zip(inputs, states, probe_tokens, strict=True):
            spilled = max(input_size * tokens - in_memory, 0)
            most = max(most, entering + state_size * tokens + max(spilled, state_size * probes))
            entering = state_size * (tokens + probes)
        # One file for each checkpoint, and at most an input and an output state for each sequence.
        files = len(states) + 2 * (len(self._sample.windows) + _MAX_SMALL_BATCHES)
        return int(most) + files * _FILE_OVERHEAD

    @functools.cached_property
    def _bytes_per_token(self) -> tuple[list[float], list[float]]:
        """For each stage, the bytes per token of its activations and of its output hidden state.

        Both depend on the architecture, so they are measured on one sequence. The runner skips its
        matrix products for this, which is fast and reads no weight matrix.
        """
        runner, window = self._runner, self._sample.windows[:1]
        inputs = [0.0] * (runner.layers + 1)
        states: list[float] = []

        def count(x: Floats) -> Loader:
            inputs[len(states)] += x.nbytes / window.size
            return lambda: np.empty(0, np.float32)

        with runner.weights.opener as opener:
            record = LayerInputs(runner.model, count).recorder(0)
            step = Step(UnreadWeights(runner.model, opener=opener), window, on_input=record)
            x = runner.begin(step)
            for number in range(runner.layers):
                x = runner.block(step, number, x)
                states.append(sum(each.nbytes for each in (x, *step.passed.values())) / window.size)
            x = runner.end(step, x)
            record(f"{runner.head}.weight", x, None)
        return inputs, [*states, x.nbytes / window.size]

    def seconds_to_measure(self) -> float:
        layers, windows = self._runner.layers, self._sample.windows.size
        # The probe sequences run once without noise, once for each group from its first block on,
        # and through one block for each matrix.
        runs = 1 + sum((layers - g.first_stage + len(g.tensors)) / layers for g in self._groups)
        work = self._forward_cost(windows, windows // self.workers.batch_tokens + 1)
        work += runs * self._forward_cost(self._sample.probes.size, 2)
        return work / _multiply_adds_per_second() / self.workers.threads

    def seconds_to_round(self, tensors: Collection[Tensor]) -> float:
        """Estimate GPTQ's time. `tensors` lists a tensor once for each type that it will get."""
        tokens = self._sample.windows.size + self._sample.openings.size
        work = self._forward_cost(tokens, tokens // self.workers.batch_tokens + 2)
        for tensor in set(tensors):  # Its Hessians serve all its types.
            span = spans_of(tensor.width)[0].stop
            products = tokens * self.active_share(tensor) / 2 + span
            work += slab_count(tensor) * tensor.width * span * products
        work += sum(math.prod(t.shape) * (_ROUNDING + spans_of(t.width)[0].stop) for t in tensors)
        return work / _multiply_adds_per_second() / self.workers.threads

    def active_share(self, tensor: Tensor) -> float:
        """Return the fraction of a tensor's weights that one token uses: below 1 for experts."""
        block = expert_layer(tensor.name)
        if block is None or not (experts := experts_of(self._runner.model)):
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
