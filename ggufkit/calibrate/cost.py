"""The memory, disk and time that a calibration takes, worked out before it starts."""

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

_BATCH_MEMORY, _MOST_BATCH_TOKENS = 160 * MIB, 2048
_WEIGHT_MEMORY = 64 * MIB  # for a block of weights, with noise or in all the forms that GPTQ needs
_FILE_OVERHEAD = 8192  # bytes, for a header and the rest of the file's last block
_MOST_SMALL_BATCHES = 32  # of probes and openings
# Time is counted in the multiply-adds of a large matrix product. These are the costs of one of the
# runner's multiply-adds, of decoding a weight, and of rounding one, beside GPTQ's matrix products.
_RUNNING, _DECODING, _ROUNDING = 2.2, 60, 1500


class Cost:
    """Shares out the job's memory as `workers`, and estimates each pass's disk and time."""

    def __init__(self, runner: Runner, sample: Sample, matrices: Collection[Tensor], job: Job):
        self._runner, self._sample, self._matrices = runner, sample, matrices
        self._groups = groups_of(runner, matrices)
        self.imatrix_bytes = sum(4 * slab_count(tensor) * tensor.width for tensor in matrices)
        self.workers = self._plan_workers(job)

    def _plan_workers(self, job: Job) -> Workers:
        """Take as many threads as fit in memory. Half of what is then left may hold inputs."""
        runner, per_token = self._runner, self._runner.memory_per_token
        batch_tokens = min(_BATCH_MEMORY // per_token, _MOST_BATCH_TOKENS)
        batch_tokens = max(batch_tokens, self._sample.windows.shape[1])
        hessians = 0
        for width in {tensor.width for tensor in self._matrices}:
            squares = [4 * (span.stop - span.start) ** 2 for span in spans_of(width)]
            # A thread holds covariances, their factors, a set that waits, and work on one span.
            hessians = max(hessians, 4 * sum(squares) + 3 * max(squares))
        logits = 2048 * runner.weights.tensor(f"{runner.head}.weight").rows
        per_thread = _WEIGHT_MEMORY + max(batch_tokens * per_token, hessians, logits)

        paging = paging_of(runner.model)
        shared = self.imatrix_bytes + (paging.index_bytes if paging else 0) + hessians // 2
        spare = job.spare_memory(shared + per_thread, "calibrating this model")
        threads = min(job.threads, 1 + spare // 2 // per_thread)
        return Workers(threads, batch_tokens, (spare - (threads - 1) * per_thread) // 2)

    def disk_to_measure(self) -> int:
        # The probes go through a stage once without noise, and once for each group so far.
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
        """Return the most disk that any stage takes. A stage keeps the states that enter and leave
        it, and the inputs that do not fit in memory. Its probes run once those inputs are gone."""
        inputs, states = self._bytes_per_token
        # Memory takes inputs in pieces of up to a batch, so the last of it may go unused.
        in_memory = max(self.workers.input_memory - max(inputs) * self.workers.batch_tokens, 0)
        most = entering = 0.0
        for input_size, state_size, probes in zip(inputs, states, probe_tokens, strict=True):
            spilled = max(input_size * tokens - in_memory, 0)
            most = max(most, entering + state_size * tokens + max(spilled, state_size * probes))
            entering = state_size * (tokens + probes)
        # A checkpoint is a file, and so is each sequence at most, as it enters and as it leaves.
        files = len(states) + 2 * (len(self._sample.windows) + _MOST_SMALL_BATCHES)
        return int(most) + files * _FILE_OVERHEAD

    @functools.cached_property
    def _bytes_per_token(self) -> tuple[list[float], list[float]]:
        """Return the size of each stage's inputs, and of the state that it leaves.

        Both depend on the architecture. So one window goes through the runner with its matrix
        products left out, which is quick and reads no matrix, and the arrays are counted."""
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
        # The probes run clean, from each group's first block on, and for each matrix in its block.
        runs = 1 + sum((layers - g.first_stage + len(g.tensors)) / layers for g in self._groups)
        work = self._forward_pass(windows, windows // self.workers.batch_tokens + 1)
        work += runs * self._forward_pass(self._sample.probes.size, 2)
        return work / _multiply_adds_per_second() / self.workers.threads

    def seconds_to_round(self, tensors: Collection[Tensor]) -> float:
        """Estimate the time to round `tensors`, which lists each once for every type it gets."""
        tokens = self._sample.windows.size + self._sample.openings.size
        work = self._forward_pass(tokens, tokens // self.workers.batch_tokens + 2)
        for tensor in set(tensors):  # Its Hessians serve all its types.
            span = spans_of(tensor.width)[0].stop
            products = tokens * self.active_share(tensor) / 2 + span
            work += slab_count(tensor) * tensor.width * span * products
        work += sum(math.prod(t.shape) * (_ROUNDING + spans_of(t.width)[0].stop) for t in tensors)
        return work / _multiply_adds_per_second() / self.workers.threads

    def active_share(self, tensor: Tensor) -> float:
        """Return the share of a tensor's weights that one token is multiplied by."""
        block = expert_layer(tensor.name)
        if block is None or not (experts := experts_of(self._runner.model)):
            return 1.0
        return experts.used[block] / experts.count

    def _forward_pass(self, tokens: int, batches: int) -> float:
        return sum(
            math.prod(t.shape) * (_RUNNING * tokens * self.active_share(t) + _DECODING * batches)
            for t in self._matrices
            if block_of(t.name) is not None
        )


@functools.cache
def _multiply_adds_per_second() -> float:
    """Time a matrix product on one thread of this machine."""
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
