"""Collecting the input activations of each weight matrix, by running a sample layer by layer.

*Stage* n is block n, and the last stage is everything after the blocks. `LayerPass` runs the whole
sample through one stage before the next, and saves the hidden states to disk. So memory does not
grow with the model's depth, and a killed process loses at most one stage.

`LayerInputs` holds one stage's activations. GPTQ needs nothing else from inference, so it does not
depend on which engine ran the model.
"""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from ggufkit.calibrate.work_folder import Arrays, WorkFolder
from ggufkit.container.files import File
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model, block_counts
from ggufkit.container.tensors import block_of, group_of, parts_of
from ggufkit.container.types import INTEGER_TYPES
from ggufkit.errors import OutputError
from ggufkit.job import ordered_map, progress
from ggufkit.kernels import Array
from ggufkit.llamacpp.tensors import needs_float
from ggufkit.quant.codec import Floats
from ggufkit.quant.policy import OUTPUT, TOKENS
from ggufkit.quant.tiles import SUB_BLOCK
from ggufkit.runner.layer import Routed, Step
from ggufkit.runner.model import Runner
from ggufkit.table.geometry import has_table

T = TypeVar("T")
U = TypeVar("U")
Loader = Callable[[], Floats]
log = logging.getLogger(__name__)


def matrices_of(model: Model) -> dict[str, Tensor]:
    """Return the quantizable tensors that take part in a matrix multiplication.

    That excludes MTP blocks, the n-gram table, and embeddings that are not tied to the output.
    """
    layers, matrices = block_counts(model)[1], {}
    for name, tensor in model.tensors.items():
        if needs_float(tensor, model, mixed=True) or tensor.type in INTEGER_TYPES:
            continue
        looked_up = group_of(name) == "table" or (name == TOKENS and OUTPUT in model.tensors)
        if not looked_up and tensor.width % SUB_BLOCK == 0 and (block_of(name) or 0) < layers:
            matrices[name] = tensor
    return matrices


def stage_of(tensor: Tensor, layers: int) -> int:
    block = block_of(tensor.name)
    return layers if block is None else block


def slab_count(tensor: Tensor) -> int:
    """Return the number of matrices (experts or heads) stacked in a tensor, which is 1 if 2-D."""
    return tensor.rows // tensor.shape[1]


@dataclass
class Workers:
    """The thread pool and the memory limits of a calibration.

    How the work is divided depends only on the model and the sample, and each piece runs on one
    thread with single-threaded BLAS. So the result is bit-identical at any thread count or memory
    limit.
    """

    threads: int
    batch_tokens: int
    input_memory: int  # bytes of a stage's activations kept in memory; the rest spill to a file

    def __post_init__(self) -> None:
        self._running = threading.Semaphore(self.threads)

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """Map in parallel and in order. Concurrent maps share the limit on running threads."""

        def call(item: T) -> U:
            with self._running, np.errstate(all="ignore"):
                return function(item)

        return ordered_map(call, items, self.threads)


class LayerInputs:
    """The input activations of one stage's matrices, over the whole sample.

    The activations are kept because their Hessians would be larger: a layer has hundreds of
    experts, and each sees few tokens. `store` saves an array and returns a function that loads it.
    """

    def __init__(self, model: Model, store: Callable[[Floats], Loader]) -> None:
        self.model, self._store = model, store
        self._names: dict[str, str] = {}  # matrix name -> input name
        # (input name, expert) -> [(batch number, loader of the activations, router weights)]
        self._stored: dict[tuple[str | None, int], list[tuple[int, Loader, Floats | None]]] = {}

    def recorder(self, batch: int) -> Callable[[str, Floats, Routed | None], None]:
        """Return the runner's `on_input` callback for one batch, to be called from one thread."""
        last: Floats | None = None
        name = ""

        def record(matrix: str, x: Floats, routed: Routed | None) -> None:
            nonlocal last, name
            if x is not last:  # Consecutive matrices that get the same array share one input.
                last, name = x, matrix
                x.flags.writeable = False  # It is kept without a copy.
                slab, router_weights = routed or (0, None)
                load = self._store(np.ascontiguousarray(x, np.float32).reshape(-1, x.shape[-1]))
                self._stored.setdefault((name, slab), []).append((batch, load, router_weights))
            self._names[matrix] = name

        return record

    def name_of(self, tensor: Tensor) -> str | None:
        """Return the name of a tensor's input, or None if the tensor was never used.

        Matrices such as Q, K and V share one input, which is named after the first of them.
        """
        return self._names.get(parts_of(self.model, tensor)[0].name)

    def read(self, tensor: Tensor, slab: int = 0) -> Iterator[tuple[Floats, Floats | None]]:
        """Yield each batch's activations as [token, column], with any router weights."""
        stored = self._stored.get((self.name_of(tensor), slab), [])
        for _, load, router_weights in sorted(stored, key=lambda each: each[0]):
            yield load(), router_weights


class SpillFile:
    """Stores arrays in memory until they take `memory` bytes, and then in a temporary file."""

    def __init__(self, path: Path, memory: int) -> None:
        self._file, self._memory, self._end = File(path, writable=True), memory, 0
        self._lock = threading.Lock()

    def store(self, x: Floats) -> Loader:
        with self._lock:
            if x.nbytes <= self._memory:
                self._memory -= x.nbytes
                return lambda: x
            offset, self._end = self._end, self._end + x.nbytes
        self._file.write(x, offset)
        return functools.partial(self._load, offset, x.shape)

    def _load(self, offset: int, shape: tuple[int, ...]) -> Floats:
        x = np.empty(shape, np.float32)
        self._file.read_into(x, offset)
        return x

    def close(self) -> None:
        self._file.close()
        self._file.path.unlink()


class LayerPass:
    """Runs token sequences through the model one stage at a time, with a checkpoint after each.

    Each batch has a name, under which its hidden state is saved after every stage.
    """

    def __init__(
        self, runner: Runner, workers: Workers, folder: WorkFolder, sequences: Sequence[Array]
    ) -> None:
        self.runner, self.workers, self.folder, self.last = runner, workers, folder, runner.layers
        if has_table(runner.model):
            runner.weights.table  # noqa: B018 (Open it now, so that all threads share it.)
        self._batches: list[Array] = []
        for each in sequences:
            step = workers.batch_tokens // each.shape[1]
            self._batches += [each[start : start + step] for start in range(0, len(each), step)]

    @property
    def finished(self) -> bool:
        return bool(self.folder.load(f"checkpoint-{self.last}"))

    def run(
        self,
        label: str,
        work: Callable[[int], T],
        result_type: type[T],
        intact: Callable[[T], bool] = lambda result: True,
    ) -> list[T]:
        """Return `work(stage)` for every stage, and checkpoint each result.

        An interrupted pass resumes at the first stage whose result is missing or not `intact`.
        """
        results = self._resume(result_type, intact)
        if results:
            layers = min(len(results), self.last)
            log.info("resuming an interrupted calibration, after %d layers", layers)
        with threadpool_limits(1, "blas"), progress(label, self.last + 1, " layers") as advance:
            advance(len(results))
            for stage in range(len(results), self.last + 1):
                results.append(work(stage))
                self.checkpoint(stage, results[-1])
                advance(1)
        return results

    def checkpoint(self, stage: int, result: object) -> None:
        """Save a stage's result, and delete the previous stage's hidden states."""
        states = [path.stem for path in self.folder.path.glob(f"state-{stage}-*.npz")]
        encoded = np.frombuffer(msgspec.msgpack.encode(result), np.uint8)
        self.folder.save(f"checkpoint-{stage}", result=encoded, states=states)
        self.folder.remove(f"state-{stage - 1}-*" if stage < self.last else "state-*")

    def _resume(self, result_type: type[T], intact: Callable[[T], bool]) -> list[T]:
        """Return the checkpointed results, or [] if the hidden states to resume from are lost."""
        results: list[T] = []
        states: Iterable[str] = ()
        while saved := self.folder.load(f"checkpoint-{len(results)}"):
            result = msgspec.msgpack.decode(saved["result"].data, type=result_type)
            if not intact(result):
                break
            results.append(result)
            states = saved["states"]
        resumable = len(results) > self.last or all(map(self.folder.load, states))
        return results if resumable else []

    @contextlib.contextmanager
    def inputs(self, stage: int) -> Iterator[LayerInputs]:
        """Run every batch through a stage, and provide the input activations of its matrices."""
        runner = self.runner
        spill = SpillFile(self.folder.path / "inputs.spill", self.workers.input_memory)
        inputs = LayerInputs(runner.model, spill.store)

        def run_batch(number: int) -> None:
            step = Step(runner.weights, self._batches[number], on_input=inputs.recorder(number))
            state = self.forward(stage, step, f"batch-{number}")
            if stage < self.last:
                self.save_state(stage, f"batch-{number}", state)
            else:
                step.on_input(f"{runner.head}.weight", state["x"], None)

        with contextlib.closing(spill):
            list(self.workers.map(run_batch, range(len(self._batches))))
            runner.require_all_used(stage)
            yield inputs

    def forward(self, stage: int, step: Step, batch: str) -> Arrays:
        """Run one stage from a batch's saved state, and return the new state.

        A state has the residual stream as "x", and any other arrays that blocks pass to later ones.
        """
        if stage == 0:
            x = self.runner.begin(step)
        else:
            step.passed.update(self.load_state(stage - 1, batch))
            x = step.passed.pop("x")
        x = self.runner.block(step, stage, x) if stage < self.last else self.runner.end(step, x)
        return {"x": self.runner.require_finite(x), **step.passed}

    def save_state(self, stage: int, batch: str, state: Arrays) -> None:
        self.folder.save(f"state-{stage}-{batch}", **state)

    def load_state(self, stage: int, batch: str) -> Arrays:
        if (state := self.folder.load(f"state-{stage}-{batch}")) is None:
            raise OutputError(f"{self.folder.path} was changed while in use", "Run this again")
        return state
