"""The matrices that a calibration sees, and the stage of the model at which it sees each."""

import contextlib
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from ggufkit.calibrate.hessian import Moments, moments_of, spans_of
from ggufkit.calibrate.work_folder import Arrays, WorkFolder
from ggufkit.container.files import File
from ggufkit.container.header import Tensor, TensorShape
from ggufkit.container.model import Model, Structure, block_counts
from ggufkit.container.tensors import TABLE, block_of, parts_of
from ggufkit.container.types import INTEGER_TYPES
from ggufkit.errors import OutputError
from ggufkit.job import Job, ordered_map
from ggufkit.kernels import Array
from ggufkit.llamacpp.floats import needs_float
from ggufkit.quant.codec import Floats
from ggufkit.quant.policy import OUTPUT, TOKENS
from ggufkit.quant.tiles import SUB_BLOCK
from ggufkit.runner.layer import Routed, Step
from ggufkit.runner.model import Runner
from ggufkit.units import MIB


def head_of(model: Structure) -> str:
    return OUTPUT if OUTPUT in model.tensors else TOKENS


def multiplied(model: Structure, tensors: Iterable[TensorShape]) -> dict[str, int]:
    """Those of `tensors` that may be quantized and have inputs, each with its stage: the number of
    its block, or for what follows the blocks, their count. MTP blocks are not run."""
    layers, head = block_counts(model)[1], head_of(model)
    stages = {}
    for tensor in tensors:
        block, looked_up = block_of(tensor.name), tensor.name in (TOKENS, TABLE)
        if needs_float(tensor, model, mixed=True) or tensor.type in INTEGER_TYPES:
            continue
        if tensor.shape[0] % SUB_BLOCK or (looked_up and tensor.name != head):
            continue
        if block is None or block < layers:
            stages[tensor.name] = layers if block is None else block
    return stages


def names_in_runner(model: Model, tensor: Tensor) -> list[str]:
    return [part.name for part in parts_of(model, tensor)]


def slabs_in(tensor: Tensor) -> int:
    """One for each expert, or in latent attention for each head; 1 for a plain matrix. Each slab
    has inputs of its own."""
    return tensor.rows // tensor.shape[1]


# What the matrices of one layer were given to multiply, kept until the whole sample has passed.
#
# Covariances would be larger than this: a layer has hundreds of experts, and each sees few tokens.


class Spool:
    """Keeps arrays in `room` bytes of memory, and the rest in a file."""

    def __init__(self, path: Path, room: int) -> None:
        self._file, self._room, self._end = File(path, writable=True), room, 0
        self._lock = threading.Lock()

    def put(self, x: Floats, shares: Floats | None) -> "Piece":
        with self._lock:
            if x.nbytes <= self._room:
                self._room -= x.nbytes
                return Piece(x, shares)
            offset, self._end = self._end, self._end + x.nbytes
        self._file.write(x, offset)
        return Piece((self._file, offset, x.shape), shares)

    def close(self) -> None:
        self._file.close()
        self._file.path.unlink()


@dataclass(frozen=True)
class Piece:
    place: Floats | tuple[File, int, tuple[int, ...]]
    shares: Floats | None  # for an expert's tokens

    def values(self) -> Floats:
        """[token, column], not to be changed."""
        if not isinstance(self.place, tuple):
            return self.place
        file, offset, shape = self.place
        file.read_into(x := np.empty(shape, np.float32), offset)
        return x


class Inputs:
    """An input goes by the name of the first matrix that multiplied it. `keep` stores a piece."""

    def __init__(self, keep: Callable[[Floats, Floats | None], Piece]) -> None:
        self._keep = keep
        self._last: tuple[Floats | None, str] = None, ""
        self.names: dict[str, str] = {}  # by matrix, its input
        self._pieces: dict[tuple[str, int], list[Piece]] = defaultdict(list)

    def note(self, matrix: str, x: Floats, routed: Routed | None) -> None:
        if x is not self._last[0]:
            self._last, x.flags.writeable = (x, matrix), False  # as it is kept without a copy
            expert, shares = routed or (0, None)
            flat = np.ascontiguousarray(x, np.float32).reshape(-1, x.shape[-1])
            self._pieces[matrix, expert].append(self._keep(flat, shares))
        self.names[matrix] = self._last[1]

    def add(self, other: "Inputs") -> None:
        self.names |= other.names
        for key, pieces in other._pieces.items():
            self._pieces[key] += pieces

    def of(self, name: str, expert: int = 0) -> Iterator[tuple[Floats, Floats | None]]:
        """In batches, each with its shares."""
        return ((piece.values(), piece.shares) for piece in self._pieces.get((name, expert), ()))


# Taking a sample through a model one layer at a time, on several threads and resumably.
#
# The work is cut up by the model and the sample alone, and each piece runs on one thread. So
# neither
# the number of threads nor the memory limit changes a bit of the result.


T = TypeVar("T")
U = TypeVar("U")
_BATCH_MEMORY, _MOST_IN_A_BATCH = 160 * MIB, 2048  # of a batch's activations; and tokens
_DECODING = 64 * MIB  # for a block of weights, with noise or in all the forms that rounding needs
log = logging.getLogger(__name__)


class Workers:
    """As many threads as the memory allows. Half of what is left over may hold inputs."""

    def __init__(self, runner: Runner, longest: int, job: Job, held: int = 0) -> None:
        model, per_token = runner.model, runner.memory_per_token
        self.batch_tokens = max(min(_BATCH_MEMORY // per_token, _MOST_IN_A_BATCH), longest)
        widths = {model.tensors[name].width for name in multiplied(model, model.tensors.values())}
        squares = [[4 * (s.stop - s.start) ** 2 for s in spans_of(width)] for width in widths]
        # A thread's covariances, their factors, one waiting for its turn, and work on one span.
        factoring = max((4 * sum(each) + 3 * max(each) for each in squares), default=0)
        vocabulary = model.tensors[head_of(model)].rows
        each = _DECODING + max(self.batch_tokens * per_token, factoring, 2048 * vocabulary)
        spare = job.spare_memory(held + each + factoring // 2, "calibrating this model")
        self.threads = min(job.threads, 1 + spare // 2 // each)
        self.room = (spare - (self.threads - 1) * each) // 2
        self._turns = threading.Semaphore(self.threads)

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """One map may feed another, and they then share the threads."""

        def in_turn(item: T) -> U:
            with self._turns, np.errstate(all="ignore"):
                return function(item)

        return ordered_map(in_turn, items, self.threads)


class LayerPass:
    """Stage n is block n, and the last is all that follows the blocks. A track is some tokens on
    their way through; what leaves a stage on each track lies on the desk."""

    def __init__(
        self, runner: Runner, workers: Workers, desk: WorkFolder, sequences: Sequence[Array]
    ) -> None:
        self.runner, self.workers, self.desk, self.last = runner, workers, desk, runner.layers
        batches = []
        for each in sequences:
            step = workers.batch_tokens // each.shape[1]
            batches += [each[start : start + step] for start in range(0, len(each), step)]
        self._batches = {f"batch-{number}": batch for number, batch in enumerate(batches)}

    @property
    def finished(self) -> bool:
        return bool(self.desk.load(f"done-{self.last}"))

    def stages(self, intact: Callable[[Arrays], bool] = lambda results: True) -> Iterator[int]:
        """Those that an earlier run has not finished."""
        done = 0
        while done <= self.last and (results := self.desk.load(f"done-{done}")) and intact(results):
            done += 1
        if 0 < done <= self.last:
            tracks = self.results(done - 1)["tracks"]
            done *= all(self.desk.load(f"state-{done - 1}-{track}") for track in tracks)
        if done:
            log.info("resuming an interrupted calibration, after %d layers", min(done, self.last))
        with threadpool_limits(1, "blas"):
            yield from range(done, self.last + 1)

    def finish(self, stage: int, results: Arrays) -> None:
        start = f"state-{stage}-"
        tracks = [path.stem.removeprefix(start) for path in self.desk.folder.glob(f"{start}*.npz")]
        self.desk.save(f"done-{stage}", tracks=tracks, **results)
        self.desk.remove(f"state-{stage - 1}-*" if stage < self.last else "state-*")

    def results(self, stage: int) -> Arrays:
        return self._saved(f"done-{stage}")

    def state(self, stage: int, track: str) -> Floats:
        return self._saved(f"state-{stage}-{track}")["x"]

    def _saved(self, name: str) -> Arrays:
        if (arrays := self.desk.load(name)) is None:
            raise OutputError(f"{self.desk.folder} was changed while in use", "Run this again")
        return arrays

    def run(self, stage: int, step: Step, track: str) -> Floats:
        """Take what the stage before left on `track` through this one. What it leaves beside its
        output is then in `step.passed`."""
        runner = self.runner
        if stage:
            step.passed.update(self._saved(f"state-{stage - 1}-{track}"))
        x = step.passed.pop("x") if stage else runner.begin(step)
        x = runner.block(step, stage, x) if stage < self.last else runner.end(step, x)
        return runner.require_finite(x)

    def keep(self, stage: int, track: str, x: Floats, passed: Arrays) -> None:
        self.desk.save(f"state-{stage}-{track}", x=x, **passed)

    @contextlib.contextmanager
    def inputs(self, stage: int) -> Iterator[Inputs]:
        """Of the stage's matrices, over the whole sample."""

        def run(track: str) -> Inputs:
            seen = Inputs(spool.put)
            step = Step(self.runner.weights, self._batches[track], on_input=seen.note)
            x = self.run(stage, step, track)
            if stage < self.last:
                self.keep(stage, track, x, step.passed)
            else:
                seen.note(head_of(self.runner.model), x, None)
            return seen

        spool = Spool(self.desk.folder / "inputs.spool", self.workers.room)
        with contextlib.closing(spool):
            found = Inputs(spool.put)
            for seen in self.workers.map(run, self._batches):
                found.add(seen)
            self.runner.require_all_used(stage)
            yield found

    def pooled(self, inputs: Inputs, stage: int) -> Moments | None:
        """Of every token that came to the stage's experts."""
        router = self.runner.weights.tensors.get(f"blk.{stage}.ffn_gate_inp.weight")
        if not router or router.name not in inputs.names:  # an MTP block follows the last
            return None
        return moments_of(inputs.of(inputs.names[router.name]), router.width)


def shares_pool(tensor: Tensor) -> bool:
    """Whether these experts multiply what their router does."""
    return "_exps" in tensor.name and "ffn_down" not in tensor.name
