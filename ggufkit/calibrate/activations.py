"""Collecting the input activations of each weight matrix, by running a sample layer by layer.

*Stage* n is block n, and the last stage is everything after the blocks. `LayerPass` runs the whole
sample through one stage before the next, and saves the hidden states to disk. So memory does not
grow with the model's depth, and a killed process loses at most one stage.

`LayerInputs` holds one stage's activations. Rounding needs nothing else from inference, so it does
not depend on whether the runner or llama.cpp ran the model.
"""

import contextlib
import functools
import logging
import re
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from ggufkit.calibrate.work_folder import WorkFolder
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
from ggufkit.runner.inference import Inference
from ggufkit.runner.layer import Picks, Routed, State, Step
from ggufkit.runner.model import Runner
from ggufkit.runner.weights import Weights
from ggufkit.table.geometry import has_table

T = TypeVar("T")
U = TypeVar("U")
Loader = Callable[[], Floats]
# The matrices that end a sublayer, so that their product is added to the residual stream.
_WRITER = re.compile(r"blk\.\d+\.(attn_output|ssm_out|ffn_down(_exps|_shexp)?)\.weight")
_MAX_SEQUENCES = 64  # in a batch, since each has recurrent states or a KV cache however short it is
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


def router_of(model: Model, block: int | None) -> Tensor | None:
    """Return the matrix that picks a block's experts, unless that block is not run."""
    is_run = block is not None and block < block_counts(model)[1]
    return model.tensors.get(f"blk.{block}.ffn_gate_inp.weight") if is_run else None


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


class Recorded(NamedTuple):
    """One batch's input to a matrix, or to one expert or head of it."""

    load: Loader  # gives [token, column]
    picks: Picks | None
    # For a matrix that ends a sublayer: the whole batch's residual stream, in units of its product.
    residual: Loader | None


class LayerInputs:
    """The input activations of one stage's matrices, over the whole sample.

    The activations are kept because their Hessians would be larger: a layer has hundreds of
    experts, and each sees few tokens. `store` saves an array and returns a function that loads it.
    Only the `wanted` matrices are recorded, and `residuals` adds the residual stream.
    """

    def __init__(
        self,
        model: Model,
        store: Callable[[Floats], Loader],
        wanted: Collection[str],
        residuals: bool = False,
    ) -> None:
        self.model, self._store, self._wanted, self._residuals = model, store, wanted, residuals
        self._names: dict[int, dict[str, str]] = {}  # batch number -> matrix name -> input name
        self._stored: dict[tuple[str | None, int], dict[int, list[Recorded]]] = {}

    def step(self, weights: Weights, tokens: Array, batch: int) -> Step:
        """Return a step that records one batch's inputs, and is to be run on one thread."""
        names = self._names[batch] = {}
        seen: dict[int, tuple[weakref.ref[Floats], str]] = {}  # by the id of an input array
        stored: set[int] = set()
        residual: Callable[[], Loader] | None = None  # It stores the stream, only if called.
        width = 0

        def note_residual(stream: Floats, factor: float) -> None:
            nonlocal residual, width
            width = stream.size // tokens.size  # No matrix has the width of several streams.
            residual = functools.cache(lambda: self._store(stream.reshape(-1, width) / factor))

        def record(matrix: str, x: Floats, routed: Routed | None) -> None:
            nonlocal residual
            stream = residual if self._takes_residual(weights, matrix, width) else None
            if stream and not routed:
                residual = None  # Where two sublayers read one stream, only the first corrects it.
            if id(x) not in seen or seen[id(x)][0]() is not x:
                seen[id(x)] = weakref.ref(x), matrix
                stored.discard(id(x))
            name = names.setdefault(matrix, seen[id(x)][1])  # Those that get one array share it.
            if matrix in self._wanted and id(x) not in stored:
                stored.add(id(x))
                x.flags.writeable = False  # It is kept without a copy.
                load = self._store(np.ascontiguousarray(x, np.float32).reshape(-1, x.shape[-1]))
                expert, picks = routed or (0, None)
                recorded = Recorded(load, picks, stream() if stream else None)
                self._stored.setdefault((name, expert), {}).setdefault(batch, []).append(recorded)

        return Step(weights, tokens, on_input=record, on_residual=note_residual)

    def _takes_residual(self, weights: Weights, matrix: str, width: int) -> bool:
        """Tell whether a matrix is to correct the error in a residual stream of this width."""
        if not (self._residuals and _WRITER.fullmatch(matrix)):
            return False
        # A shared expert sees every token, and so does that better than the routed ones.
        rivals = [matrix.replace("_exps", each) for each in ("_shexp", "") if "_exps" in matrix]
        rivals.append(matrix.replace(".weight", ".scale"))  # That would multiply the correction.
        tensors = weights.tensors
        return tensors[matrix].shape[1] == width and tensors.keys().isdisjoint(rivals)

    def name_of(self, tensor: Tensor) -> str | None:
        """Return the name of a tensor's input, or None if the tensor was never used.

        Matrices such as Q, K and V share one input, which is named after the first of them.
        """
        matrix = parts_of(self.model, tensor)[0].name
        by_batch = (names for _, names in sorted(self._names.items()))
        return next((names[matrix] for names in by_batch if matrix in names), None)

    def groups(self, tensors: Iterable[Tensor]) -> list[list[Tensor]]:
        """Group the tensors that share an input, all in the order of use. Unused ones go last."""
        by_name = {parts_of(self.model, tensor)[0].name: tensor for tensor in tensors}
        used = (matrix for _, names in sorted(self._names.items()) for matrix in names)
        groups: dict[str, list[Tensor]] = {}
        for name in dict.fromkeys([*used, *by_name]):
            if tensor := by_name.get(name):
                groups.setdefault(self.name_of(tensor) or name, []).append(tensor)
        return list(groups.values())

    def batches(self, tensor: Tensor, slab: int = 0) -> dict[int, list[Recorded]]:
        """Return a matrix's inputs by batch number, in order."""
        return dict(sorted(self._stored.get((self.name_of(tensor), slab), {}).items()))

    def read(self, tensor: Tensor, slab: int = 0) -> Iterator[tuple[Floats, Floats | None]]:
        """Yield each batch's activations as [token, column], with any router weights."""
        for batch in self.batches(tensor, slab).values():
            for load, picks, _ in batch:
                yield load(), picks.weights if picks else None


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

    Each batch has a name, under which its hidden state is saved after every stage. Passes that
    share a folder need different `label`s.
    """

    def __init__(
        self,
        inference: Inference,
        workers: Workers,
        folder: WorkFolder,
        sequences: Sequence[Array],
        label: str = "",
    ) -> None:
        self.inference, self.workers, self.folder = inference, workers, folder
        self.last, self._label, self._checkpoints = inference.layers, label, f"checkpoint-{label}-"
        if isinstance(inference, Runner) and has_table(inference.model):
            inference.weights.table  # noqa: B018 (Open it now, so that all threads share it.)
        self.batches: list[Array] = []
        for each in sequences:
            step = min(workers.batch_tokens // each.shape[1], _MAX_SEQUENCES)
            self.batches += [each[start : start + step] for start in range(0, len(each), step)]

    @property
    def finished(self) -> bool:
        return bool(self.folder.load(f"{self._checkpoints}{self.last}"))

    def run(
        self,
        activity: str,
        work: Callable[[int, list[T]], T],
        result_type: type[T],
        intact: Callable[[T], bool] = lambda result: True,
    ) -> list[T]:
        """Return `work(stage, earlier results)` for every stage, and checkpoint each result.

        An interrupted pass resumes at the first stage whose result is missing or not `intact`.
        """
        results = self._resume(result_type, intact)
        if results:
            layers = min(len(results), self.last)
            log.info("resuming an interrupted calibration, after %d layers", layers)
        with threadpool_limits(1, "blas"), progress(activity, self.last + 1, " layers") as advance:
            advance(len(results))
            for stage in range(len(results), self.last + 1):
                results.append(work(stage, results))
                self.checkpoint(stage, results[-1])
                advance(1)
        return results

    def checkpoint(self, stage: int, result: object) -> None:
        """Save a stage's result, and delete the previous stage's hidden states."""
        states = [path.stem for path in self.folder.path.glob(self._state(stage, "*.npz"))]
        encoded = np.frombuffer(msgspec.msgpack.encode(result), np.uint8)
        self.folder.save(f"{self._checkpoints}{stage}", result=encoded, states=states)
        self.folder.remove(self._state(stage - 1, "*") if stage < self.last else "state-*")

    def _resume(self, result_type: type[T], intact: Callable[[T], bool]) -> list[T]:
        """Return the checkpointed results, or [] if the hidden states to resume from are lost."""
        results: list[T] = []
        states: Iterable[str] = ()
        while saved := self.folder.load(f"{self._checkpoints}{len(results)}"):
            result = msgspec.msgpack.decode(saved["result"].data, type=result_type)
            if not intact(result):
                break
            results.append(result)
            states = saved["states"]
        resumable = len(results) > self.last or all(map(self.folder.load, states))
        return results if resumable else []

    def spill_file(self, name: str, memory: int) -> contextlib.closing[SpillFile]:
        return contextlib.closing(SpillFile(self.folder.path / f"{name}.spill", memory))

    @contextlib.contextmanager
    def recording(
        self, name: str, memory: int, wanted: Collection[str], residuals: bool = False
    ) -> Iterator[LayerInputs]:
        """Provide an empty `LayerInputs`, which spills to a file beyond `memory` bytes."""
        with self.spill_file(name, memory) as spill:
            yield LayerInputs(self.inference.model, spill.store, wanted, residuals)

    def advance(self, stage: int, stream: str, step_of: Callable[[Array, int], Step]) -> None:
        """Run every batch of a stream through a stage, and save its states.

        `step_of` is called with each batch's tokens and number."""

        def run_batch(number: int) -> None:
            step, name = step_of(self.batches[number], number), f"{stream}-{number}"
            state = self.forward(stage, step, name)
            if stage < self.last:
                self.save_state(stage, name, state)

        list(self.workers.map(run_batch, range(len(self.batches))))
        self.inference.require_all_used(stage)

    def forward(self, stage: int, step: Step, batch: str) -> State:
        """Run one stage from a batch's saved state, and return the new state."""
        state = self.inference.forward(stage, step, self.state_before(stage, batch))
        step.weights.require_finite(state["x"])
        return state

    def state_before(self, stage: int, batch: str) -> State:
        return self.load_state(stage - 1, batch) if stage else {}

    def _state(self, stage: object, batch: str) -> str:
        return f"state-{self._label}-{stage}-{batch}"

    def save_state(self, stage: int, batch: str, state: State) -> None:
        self.folder.save(self._state(stage, batch), **state)

    def load_state(self, stage: int, batch: str) -> State:
        if (state := self.folder.load(self._state(stage, batch))) is None:
            raise OutputError(f"{self.folder.path} was changed while in use", "Run this again")
        return state
