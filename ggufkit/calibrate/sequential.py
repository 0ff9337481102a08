"""Sequential rounding: each matrix by GPTQ, on the inputs that the already rounded ones give it.

The sample runs as two *streams*, one through the source and one through the model as rounded so
far. In a block, the matrices that share an input are a *group*, such as Q, K and V. For each group
in turn, the rounded stream runs up to that input. The group's matrices are then shifted towards
the source's outputs and rounded (see `group`), and take the place of the source's in that stream.

The rounded tensors go into temporary files, which are later copied into the output.
"""

import contextlib
import functools
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from ggufkit.calibrate.activations import LayerInputs, LayerPass, Loader, router_of
from ggufkit.calibrate.compensation import PairedInputs
from ggufkit.calibrate.gptq import borrows_from_router
from ggufkit.calibrate.group import GroupRounder, RoundedRows
from ggufkit.container.files import File, digest_of
from ggufkit.container.header import Tensor
from ggufkit.container.tensors import parts_of
from ggufkit.container.types import TensorType
from ggufkit.llamacpp.rotation import Rotation
from ggufkit.quant.codec import Floats, Loss
from ggufkit.runner.layer import Routed, Step
from ggufkit.runner.weights import Weights

_SOURCE, _ROUNDED = "source", "rounded"  # the streams
_StageFiles = dict[str, tuple[str, Loss]]  # tensor name -> its file's digest, and its error


@dataclass(frozen=True, eq=False)
class Mix:
    """The tensors that are to be rounded for one output, with their types, and its rotation.

    A tensor is the source's, or a part of a fused one. Its bytes depend on all that come before it.
    """

    types: Mapping[Tensor, TensorType]
    rotation: Rotation

    @functools.cached_property
    def name(self) -> str:
        facts = [[t.name, kind.name, t.name in self.rotation] for t, kind in self.types.items()]
        return blake3(json.dumps([self.rotation.block, *sorted(facts)]).encode()).hexdigest(8)

    def file_name(self, tensor: Tensor) -> str:
        """Name a tensor's file. This avoids the tensor's name, which may hold any characters."""
        place = f"{tensor.path.name}-{tensor.offset}-{tensor.rows}"
        return f"{self.name}-{place}.{self.types[tensor].name}"


class Rounded(NamedTuple):
    """The temporary file that holds a rounded tensor, and the quantization error."""

    path: Path
    digest: str
    loss: Loss


class _Stop(Exception):
    """Ends a run of the rounded stream, once it has given the input that it was run for."""


class _RoundedStream:
    """Runs the rounded model through one stage again and again, each time a little further.

    The results of a block's costly parts, such as its attention, are kept once they are final."""

    def __init__(self, layers: LayerPass, stage: int, store: Callable[[Floats], Loader]) -> None:
        self._pass, self._stage, self._store = layers, stage, store
        self._kept: dict[tuple[int, str], Loader] = {}  # by batch and part

    def record(self, weights: Weights, pending: Collection[str], inputs: LayerInputs) -> None:
        """Record inputs as far as the first of the `pending` matrices, which are yet to be rounded.

        Experts get their inputs one after the other. So a run passes over them, and only leaves out
        their products."""

        def run_batch(number: int) -> None:
            step = inputs.step(weights.skipping(pending), self._pass.batches[number], number)
            state = self._pass.state_before(self._stage, f"{_ROUNDED}-{number}")
            with contextlib.suppress(_Stop):
                self._pass.inference.forward(self._stage, self._until(pending, step, number), state)

        list(self._pass.workers.map(run_batch, range(len(self._pass.batches))))

    def advance(self, weights: Weights) -> None:
        """Run the whole stage, and save the states for the next."""
        self._pass.advance(
            self._stage, _ROUNDED, lambda tokens, n: self._until((), Step(weights, tokens), n)
        )

    def _until(self, pending: Collection[str], step: Step, batch: int) -> Step:
        is_final = bool(pending)  # whether results are worth keeping, as nothing was left out yet

        def on_input(name: str, x: Floats, routed: Routed | None) -> None:
            nonlocal is_final
            step.on_input(name, x, routed)
            if name in pending and not routed:
                raise _Stop
            is_final = is_final and name not in pending

        def reuse(name: str, compute: Callable[[], Floats]) -> Floats:
            if load := self._kept.get((batch, name)):
                return load()
            result = compute()
            if is_final:
                self._kept[batch, name] = self._store(np.ascontiguousarray(result, np.float32))
            return result

        return replace(step, on_input=on_input, reuse=reuse)


class SequentialPass:
    """Rounds the tensors of one mix, layer by layer."""

    def __init__(self, layers: LayerPass, mix: Mix) -> None:
        self._pass, self._mix = layers, mix
        self._inference, self._model = layers.inference, layers.inference.model
        self._paths = {t.name: layers.folder.path / mix.file_name(t) for t in mix.types}

    def run(self, activity: str) -> dict[str, Rounded]:
        """Return the rounded tensors by name."""

        def intact(files: _StageFiles) -> bool:
            paths = ((self._paths[name], digest) for name, (digest, _) in files.items())
            return all(path.is_file() and digest_of(path) == digest for path, digest in paths)

        stages = self._pass.run(activity, self._round_stage, _StageFiles, intact)
        return {n: Rounded(self._paths[n], *each) for files in stages for n, each in files.items()}

    def _round_stage(self, stage: int, earlier: list[_StageFiles]) -> _StageFiles:
        layers, memory = self._pass, self._pass.workers.input_memory // 2
        pending = [t for t in self._mix.types if self._inference.stage_of(t.name) == stage]
        # The router is not rounded, but its input serves the experts.
        if (router := router_of(self._model, stage)) and pending:
            pending.append(router)
        compared = self._parts(t for t in pending if not (router and borrows_from_router(t)))
        done = {name for files in earlier for name in files}
        weights = self._inference.weights
        rounder = GroupRounder(weights, self._mix.rotation, layers.workers)
        losses: dict[str, Loss] = {}
        with layers.spill_file("reused", memory=0) as spill:
            stream = _RoundedStream(layers, stage, spill.store)
            with layers.recording(_SOURCE, memory, compared, True) as source:
                layers.advance(stage, _SOURCE, functools.partial(source.step, weights))
                for group in source.groups(pending):
                    types = {t: self._mix.types[t] for t in group if t in self._mix.types}
                    with layers.recording(_ROUNDED, memory, self._parts(group[:1]), True) as inputs:
                        stream.record(self._weights(done), self._parts(pending), inputs)
                        paired = PairedInputs(source, inputs)
                        if router in group:
                            rounder.note_router(group[0], paired)
                        losses |= self._write(rounder.round(types, paired, group[0]))
                    done |= losses.keys()
                    pending = [tensor for tensor in pending if tensor not in group]
            if stage < layers.last:
                stream.advance(self._weights(done))
        return {name: (digest_of(self._paths[name]), loss) for name, loss in losses.items()}

    def _write(self, chunks: Iterable[RoundedRows]) -> dict[str, Loss]:
        """Write rows to their tensors' files, and return each tensor's error."""
        losses: dict[str, Loss] = defaultdict(Loss)
        for name, first_row, data, loss in chunks:
            with File(self._paths[name], writable=True) as file:
                file.write(data, first_row * data.shape[1])
            losses[name] += loss
        return losses

    def _weights(self, done: Collection[str]) -> Weights:
        """Return the source's weights, with the rounded tensors that are `done` in their place."""
        source, rounded = self._inference.weights, []
        for tensor, kind in self._mix.types.items():
            if tensor.name in done:
                size, path = kind.nbytes(tensor.shape), self._paths[tensor.name]
                rounded.append(Tensor(tensor.name, tensor.shape, kind, size, path, offset=0))
        parts = {part.name: part for each in rounded for part in parts_of(self._model, each)}
        rotated = source.rotation.names | (self._mix.rotation.names & parts.keys())
        return source.replaced(parts, replace(self._mix.rotation, names=rotated))

    def _parts(self, tensors: Iterable[Tensor]) -> set[str]:
        return {part.name for tensor in tensors for part in parts_of(self._model, tensor)}
