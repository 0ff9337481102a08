"""Finding a model's blocks, matrices and residual stream in the graph that llama.cpp gives for it.

The graph is cut between blocks where the fewest bytes are alive, which is usually just the residual
stream. Nothing here depends on the architecture.
"""

import bisect
import math

import numpy as np

from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.container.tensors import block_of
from ggufkit.errors import UnsupportedError
from ggufkit.llamacpp import ggml
from ggufkit.llamacpp.ggml import Node
from ggufkit.llamacpp.graph import Graph

_NORMS = ("NORM", "RMS_NORM")


class Program:
    """What is known in advance of the graph for one length of sequence. Nodes go by their index."""

    def __init__(self, model: Model, graph: Graph, layers: int) -> None:
        self.graph, nodes = graph, graph.nodes
        self.matrices = {i: t for i, node in enumerate(nodes) if (t := _matrix(model, graph, node))}
        self.last_use = {each.buffer: i for i, node in enumerate(nodes) for each in node.operands}
        self.first_write = {node.result.buffer: i for i, node in reversed(list(enumerate(nodes)))}
        self.head = max(self.matrices, default=0)
        if not self.matrices or block_of(self.matrices[self.head].name) is not None:
            raise UnsupportedError(f"llama.cpp's graph for {model.path} ends in no output matrix")
        self.hidden = nodes[self.head].source(1)

        changes = np.zeros(len(nodes) + 1, np.int64)
        for buffer, first in self.first_write.items():
            changes[first + 1] += graph.sizes[buffer]
            changes[self.last_use[buffer] + 1] -= graph.sizes[buffer]
        alive = changes.cumsum()  # the bytes that are alive before each node
        self.peak_bytes = int(alive[: self.head].max())
        blocks = np.array([self._block_read_by(node) for node in nodes[: self.head]])
        self.cuts = [0]  # Stage n has the nodes from `cuts[n]` to `cuts[n + 1]`.
        for block in range(1, layers + 1):
            stop = min(np.flatnonzero(blocks >= block), default=self.head)
            start = max(np.flatnonzero(blocks[:stop] >= 0), default=-1) + 1
            self.cuts.append(int(start + alive[start : stop + 1].argmin()))
        self.cuts.append(self.head)
        norms = (i for i, node in enumerate(nodes) if node.op in _NORMS)
        self.residual_factors = {i: factor for i in norms if (factor := self._residual_factor(i))}

    def _block_read_by(self, node: Node) -> int:
        names = (self.graph.weights.get(each.buffer, "") for each in node.operands)
        return max((n for n in map(block_of, names) if n is not None), default=-1)

    def _residual_factor(self, norm: int) -> float:
        """If a sublayer's output is later added to this norm's input, return its factor, or else 0.

        An output that has a norm or learned factors of its own does not count."""
        nodes, stream = self.graph.nodes, self.graph.nodes[norm].source(0).buffer
        if (user := nodes[self.last_use[stream]]).op == "GET_ROWS":  # The last block picks tokens.
            stream = user.result.buffer
            user = nodes[self.last_use[stream]]
        others = [each.buffer for each in user.operands[1:] if each.buffer != stream]
        if user.op != "ADD" or not others or self.first_write.get(others[0], 0) <= norm:
            return 0.0
        output = nodes[self.first_write[others[0]]]
        if output.op == "SCALE":
            return float(np.int32(output.parameters[0]).view(np.float32))
        return float(output.op not in ("MUL", *_NORMS))

    def stage_of(self, index: int) -> int:
        """Return the stage of a node. The output matrix counts towards the last."""
        return bisect.bisect_right(self.cuts[:-1], index) - 1

    def alive_at(self, cut: int) -> list[int]:
        """List the buffers that cross a cut, in the order in which they were first written."""
        crossing = (b for b, first in self.first_write.items() if first < cut <= self.last_use[b])
        return sorted(crossing, key=self.first_write.__getitem__)


def _matrix(model: Model, graph: Graph, node: Node) -> Tensor | None:
    """Return the file's tensor if a node multiplies by all of it, as it is stored."""
    if node.op not in ("MUL_MAT", "MUL_MAT_ID"):
        return None
    matrix, x = node.source(0), node.source(1)
    if not (tensor := model.tensors.get(graph.weights.get(matrix.buffer, ""))):
        return None
    is_whole = (matrix.shape[0], math.prod(matrix.shape[1:3])) == (tensor.width, tensor.rows)
    is_plain = is_whole and list(matrix.strides) == sorted(matrix.strides) and tensor.type.known
    fits = node.op == "MUL_MAT_ID" or matrix.shape[2] in (1, x.shape[2])
    return tensor if is_plain and fits and x.type == ggml.F32 else None
