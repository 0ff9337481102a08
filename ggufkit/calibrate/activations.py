"""Collecting the inputs of each matrix, by taking a sample through the model one stage at a time.

Stage n is block n, and the last stage is all that follows the blocks. `LayerPass` runs the whole
sample through one stage before the next, and leaves the hidden states on disk. So memory does not
grow with the model's depth, and a killed run loses one stage at most.

`LayerInputs` holds what a stage's matrices multiplied. It is all that GPTQ needs of a model's run,
and it does not depend on what ran the model.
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
    """Return the tensors that may be quantized and that multiply something. That leaves out MTP
    blocks, the n-gram table, and embeddings that do not also serve as the output matrix."""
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
    """Return the number of experts or heads in a tensor, each with inputs of its own; or else 1."""
    return tensor.rows // tensor.shape[1]


@dataclass
class Workers:
    """The threads and the memory that a calibration may use.

    The work is cut up by the model and the sample alone, and each piece runs on one thread, with
    BLAS held to one. So neither the threads nor the memory limit changes a bit of the result."""

    threads: int
    batch_tokens: int
    input_memory: int  # bytes of a stage's inputs that stay in memory. The rest go to a file

    def __post_init__(self) -> None:
        self._running = threading.Semaphore(self.threads)

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """Map in order. If one map takes its items from another, the two share the threads."""

        def call(item: T) -> U:
            with self._running, np.errstate(all="ignore"):
                return function(item)

        return ordered_map(call, items, self.threads)


class LayerInputs:
    """The inputs of one stage's matrices, over the whole sample.

    The inputs themselves are kept, as their Hessians would be larger: a layer has hundreds of
    experts, and each sees few tokens. `store` keeps an array, and returns a function to load it."""

    def __init__(self, model: Model, store: Callable[[Floats], Loader]) -> None:
        self.model, self._store = model, store
        self._names: dict[str, str] = {}  # by matrix, the name of its input
        # By input and slab, each batch's number, the loader of its tokens and any router weights.
        self._stored: dict[tuple[str | None, int], list[tuple[int, Loader, Floats | None]]] = {}

    def recorder(self, batch: int) -> Callable[[str, Floats, Routed | None], None]:
        """Return the function to call for each matrix product of one batch, on any one thread."""
        last: Floats | None = None
        name = ""

        def record(matrix: str, x: Floats, routed: Routed | None) -> None:
            nonlocal last, name
            if x is not last:
                last, name = x, matrix
                x.flags.writeable = False  # It is kept without a copy.
                slab, router_weights = routed or (0, None)
                load = self._store(np.ascontiguousarray(x, np.float32).reshape(-1, x.shape[-1]))
                self._stored.setdefault((name, slab), []).append((batch, load, router_weights))
            self._names[matrix] = name

        return record

    def name_of(self, tensor: Tensor) -> str | None:
        """Return the name of a tensor's input, or None if it multiplied nothing. Matrices such as
        Q, K and V share one input, which is stored once and named after the first of them."""
        return self._names.get(parts_of(self.model, tensor)[0].name)

    def read(self, tensor: Tensor, slab: int = 0) -> Iterator[tuple[Floats, Floats | None]]:
        """Yield the inputs as [token, column], batch by batch, with an expert's router weights."""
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
        self._file.read_into(x := np.empty(shape, np.float32), offset)
        return x

    def close(self) -> None:
        self._file.close()
        self._file.path.unlink()


class LayerPass:
    """One resumable pass of the reference runner over some sequences, stage by stage.

    Each batch has a name, under which its hidden state is saved after every stage."""

    def __init__(
        self, runner: Runner, workers: Workers, folder: WorkFolder, sequences: Sequence[Array]
    ) -> None:
        self.runner, self.workers, self.folder, self.last = runner, workers, folder, runner.layers
        if has_table(runner.model):
            runner.weights.table  # noqa: B018 (It is opened once, for all threads to share.)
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
        """Return `work(stage)` for every stage, and checkpoint each result. An earlier run's
        results are reused for as long as they are `intact`."""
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
        """Record a stage as done, with its hidden states, and delete those of the stage before."""
        states = [path.stem for path in self.folder.path.glob(f"state-{stage}-*.npz")]
        encoded = np.frombuffer(msgspec.msgpack.encode(result), np.uint8)
        self.folder.save(f"checkpoint-{stage}", result=encoded, states=states)
        self.folder.remove(f"state-{stage - 1}-*" if stage < self.last else "state-*")

    def _resume(self, result_type: type[T], intact: Callable[[T], bool]) -> list[T]:
        results: list[T] = []
        states: Iterable[str] = ()
        while saved := self.folder.load(f"checkpoint-{len(results)}"):
            result = msgspec.msgpack.decode(saved["result"].data, type=result_type)
            if not intact(result):
                break
            results.append(result)
            states = saved["states"]
        can_go_on = len(results) > self.last or all(map(self.folder.load, states))
        return results if can_go_on else []

    @contextlib.contextmanager
    def inputs(self, stage: int) -> Iterator[LayerInputs]:
        """Run every batch through a stage, and yield the inputs that its matrices got."""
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
        """Run one stage from a batch's saved state, and return its new state: the residual as "x",
        and whatever else the blocks pass on."""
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
