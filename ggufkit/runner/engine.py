"""Running any architecture that the user's llama.cpp knows, a block at a time like the runner.

llama.cpp gives the model's graph, `program` cuts it into stages, and its ggml computes the nodes,
one by one. So memory does not grow with the model's depth.

Products with the file's matrices go through `Weights`, as the runner's do. So they are read an
expert at a time, their inputs can be recorded, and other weights can take their place.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ggufkit.container.files import digest_of, mapped_bytes
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model, block_counts
from ggufkit.container.tensors import parts_of
from ggufkit.errors import UnsupportedError
from ggufkit.kernels import Array
from ggufkit.llamacpp import ggml
from ggufkit.llamacpp.ggml import Node, Operand
from ggufkit.llamacpp.graph import Graph, graphs_of
from ggufkit.llamacpp.programs import Libraries
from ggufkit.quant.codec import Floats
from ggufkit.runner.layer import Picks, Routed, State, Step
from ggufkit.runner.program import Program
from ggufkit.runner.weights import Weights
from ggufkit.units import round_up

_ALIGNMENT = 64  # bytes; some of ggml's kernels need aligned buffers
_ROUTER_WEIGHTS = "ffn_moe_weights"  # The last node whose name starts so has the final ones.


class Engine:
    """An `Inference` by llama.cpp. It can run only the token sequences that it is created with."""

    def __init__(self, model: Model, libraries: Libraries, sequences: Iterable[Array]) -> None:
        self.model, self.layers = model, block_counts(model)[1]
        self.library = ggml.load_library(libraries)
        self.identity = f"{digest_of(libraries.llama)} on {self.library.device_name}"
        self.weights = Weights(model, multiply=self.library.multiply)
        keys = sorted({tuple(tokens.tolist()) for each in sequences for tokens in each}, key=len)
        self._graphs = dict(zip(keys, graphs_of(libraries, model, keys), strict=True))
        self._programs: dict[int, Program] = {}
        for tokens, graph in self._graphs.items():
            if len(tokens) not in self._programs:
                self._programs[len(tokens)] = Program(model, graph, self.layers)
            if graph.nodes != self._programs[len(tokens)].graph.nodes:
                raise UnsupportedError(f"llama.cpp's graph for {model.path} depends on the text")
        longest = self._programs[len(keys[-1])]
        self.head = longest.matrices[longest.head].name.removesuffix(".weight")
        # The sum of a block's live buffers, and as much again for the inputs of its products.
        self.memory_per_token = 2 * longest.peak_bytes // len(keys[-1])
        self._stages: dict[str, int] = {}
        for index, tensor in longest.matrices.items():
            for each in (tensor, *parts_of(model, tensor)):
                self._stages.setdefault(each.name, longest.stage_of(index))

    def stage_of(self, name: str) -> int | None:
        return self._stages.get(name)

    def require_all_used(self, block: int | None = None) -> None:
        """Do nothing, since llama.cpp itself refuses a tensor that it does not know."""

    def forward(self, stage: int, step: Step, state: State) -> State:
        program = self._programs[step.tokens.shape[1]]
        graphs = [self._graphs[tuple(tokens.tolist())] for tokens in step.tokens]
        run = _Run(self, program, graphs, step)
        run.load(program.cuts[stage], state)
        run.compute(range(*program.cuts[stage : stage + 2]))
        if stage < self.layers:
            return run.save(program.cuts[stage + 1])
        name, x = f"{self.head}.weight", run.view(program.hidden)
        x = self.weights.rotation.undo(name, x.reshape(*step.tokens.shape, -1))
        step.on_input(name, x, None)
        return {"x": x}

    def logits(self, hidden: Floats, weights: Weights | None = None) -> Floats:
        """Return the logits for one sequence's final hidden states."""
        program, tokens = self._programs[len(hidden)], np.zeros((1, len(hidden)), np.int32)
        run = _Run(self, program, [program.graph], Step(weights or self.weights, tokens))
        stored = run.view(program.hidden)
        stored[:] = self.weights.rotation.apply(f"{self.head}.weight", hidden).reshape(stored.shape)
        run.compute(range(program.head, len(program.graph.nodes)))
        return run.view(program.graph.nodes[-1].result).reshape(len(hidden), -1)


class _Input(NamedTuple):
    x: Floats
    routed: Routed | None
    slab: int | None
    place: Any  # the index of its product in the node's result


class _Run:
    """The buffers of a batch of sequences, each as [sequence, byte], while a stage is computed."""

    def __init__(self, engine: Engine, program: Program, graphs: list[Graph], step: Step) -> None:
        self._engine, self._program, self._graphs, self._step = engine, program, graphs, step
        self._buffers: dict[int, Array] = {}
        # The last product's input, by its operands. The next product may share the very arrays.
        self._inputs: dict[tuple[Operand | None, ...], list[_Input]] = {}
        self._router_weights: Floats = np.empty(0, np.float32)

    def _buffer(self, number: int) -> Array:
        if number not in self._buffers:
            graph, count = self._program.graph, len(self._graphs)
            size = graph.sizes[number]
            if tensor := self._engine.model.tensors.get(graph.weights.get(number, "")):
                data = mapped_bytes(tensor.path)[tensor.offset : tensor.end]
                return self._buffers.setdefault(number, np.broadcast_to(data, (count, size)))
            stride = round_up(size, _ALIGNMENT)
            data = np.zeros(count * stride + _ALIGNMENT, np.uint8)
            data = data[-data.ctypes.data % _ALIGNMENT :][: count * stride]
            self._buffers[number] = data.reshape(count, stride)[:, :size]
            for row, each in zip(self._buffers[number], self._graphs, strict=True):
                if number in each.inputs:
                    row[:] = np.frombuffer(each.inputs[number], np.uint8)
        return self._buffers[number]

    def view(self, operand: Operand) -> Array:
        """Return an F32 or I32 operand as an array, with the sequences and then its four axes."""
        buffer = self._buffer(operand.buffer)
        first = buffer[:, operand.offset :][:, :4].view("i4" if operand.type == ggml.I32 else "f4")
        shape = len(buffer), *reversed(operand.shape)
        strides = buffer.strides[0], *reversed(operand.strides)
        return np.lib.stride_tricks.as_strided(first, shape, strides)

    def load(self, cut: int, state: State) -> None:
        for name, number in self._names_at(cut).items():
            self._buffer(number)[:] = state[name].reshape(len(self._graphs), -1).view(np.uint8)

    def save(self, cut: int) -> State:
        state = {name: self._buffers[n].copy() for name, n in self._names_at(cut).items()}
        return state | {"x": state["x"].view(np.float32).reshape(*self._step.tokens.shape, -1)}

    def _names_at(self, cut: int) -> dict[str, int]:
        """Name the buffers of a state. The newest is taken for the residual stream."""
        alive = self._program.alive_at(cut)
        return {"x" if number == alive[-1] else f"buffer-{number}": number for number in alive}

    def compute(self, indices: range) -> None:
        program = self._program
        for index in indices:
            node = program.graph.nodes[index]
            if factor := program.residual_factors.get(index):
                self._step.on_residual(self.view(node.source(0)).copy(), factor)
            if tensor := program.matrices.get(index):
                self._multiply(node, tensor)
            elif not self._look_up(node):
                buffers = [self._buffer(each.buffer) for each in node.operands]
                starts = np.array([[each.ctypes.data, each.strides[0]] for each in buffers])
                addresses = starts[:, 0] + starts[:, 1] * np.arange(len(self._graphs))[:, None]
                self._engine.library.compute(node, addresses.tolist())
            shared = (each.buffer for operands in self._inputs for each in operands if each)
            if node.result.buffer in shared:  # That input was changed in place.
                self._inputs = {}
            if node.name.startswith(_ROUTER_WEIGHTS) and "_sum" not in node.name:
                self._router_weights = self.view(node.result).flatten()
            if index + 1 < len(program.graph.nodes):
                for each in node.operands:
                    if program.last_use[each.buffer] == index:
                        self._buffers.pop(each.buffer, None)

    def _look_up(self, node: Node) -> bool:
        """Compute a node if it looks up token embeddings, so that they too come from `Weights`."""
        name = node.op == "GET_ROWS" and self._program.graph.weights.get(node.source(0).buffer)
        if name != "token_embd.weight":
            return False
        result, ids = self.view(node.result), self.view(node.source(1))
        rows = self._step.weights.embed(name, ids)
        result[:] = self._engine.weights.rotation.apply(name, rows).reshape(result.shape)
        return True

    def _multiply(self, node: Node, tensor: Tensor) -> None:
        step, result = self._step, self.view(node.result)
        if node.sources[1:] not in self._inputs:
            self._inputs = {node.sources[1:]: list(self._split_input(node, tensor))}
        parts = parts_of(self._engine.model, tensor)
        for x, routed, slab, place in self._inputs[node.sources[1:]]:
            outputs, products = 0 if slab is None else result.shape[-1], []
            for part in parts:
                step.on_input(part.name, x, routed)
                products.append(step.weights.product(part.name, x, slab, outputs))
            result[place] = np.concatenate(products, axis=-1) if parts[1:] else products[0]

    def _split_input(self, node: Node, tensor: Tensor) -> Iterator[_Input]:
        """Yield a copy of a product's input, in a part for each expert or head that has its own."""
        x, heads = self.view(node.source(1)), node.source(0).shape[2]
        x = self._engine.weights.rotation.undo(tensor.name, x)
        if node.op == "MUL_MAT_ID":
            picks, weights = self.view(node.source(2))[:, 0, 0], self._router_weights
            if self._step.tokens_per_expert:
                _employ_idle_experts(picks, node.source(0).shape[2])
            if weights.size != picks.size:  # The experts then count equally.
                weights = np.ones(picks.size, np.float32)
            weights = weights.reshape(picks.shape)
            totals = weights.sum(axis=2)
            for expert in np.unique(picks).tolist():
                sequence, token, rank = chosen = np.nonzero(picks == expert)
                tokens = sequence * picks.shape[1] + token
                routed = Routed(expert, Picks(tokens, weights[chosen], totals[sequence, token]))
                rows = x[sequence, 0, token, rank % x.shape[3]]
                yield _Input(rows, routed, expert, (sequence, 0, token, rank))
        elif heads == 1:
            yield _Input(x.copy(), None, None, ...)
        else:
            for head in range(heads):
                routed = Routed(head % (tensor.rows // tensor.shape[1]))
                yield _Input(x[:, :, head].copy(), routed, head, np.s_[:, :, head])


def _employ_idle_experts(picks: Array, experts: int) -> None:
    """Give each expert that no token picked the last pick of a token, from the busiest experts.

    A graph has no room for `Step.tokens_per_expert`, so this serves its purpose. It changes a few
    tokens' outputs a little."""
    loads, last = np.bincount(picks.ravel(), minlength=experts), picks[..., -1]
    for expert in np.flatnonzero(loads == 0):
        token = np.unravel_index(loads[last].argmax(), last.shape)
        if loads[last[token]] > 1:
            loads[last[token]] -= 1
            last[token], loads[expert] = expert, 1
