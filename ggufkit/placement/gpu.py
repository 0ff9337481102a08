"""What goes on the GPUs, much as llama.cpp's own fitting has it, in terms of -ngl and --n-cpu-moe.

A dense byte is read by every token and an expert's by few, so dense weights go first, from the
output downwards. Whole layers of experts then take what is left, again from the last.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ggufkit.container.header import TensorShape
from ggufkit.container.roles import TABLE
from ggufkit.placement.demand import Demand
from ggufkit.placement.machine import GPU_RESERVE

_ALIGNMENT = 256  # of a tensor in a GPU's buffer


@dataclass(frozen=True)
class Offload:
    layers: int = 0  # -ngl, which counts the output as one
    cpu_expert_layers: int = 0  # --n-cpu-moe
    tensors: frozenset[str] = frozenset()
    context: int = 0
    size: int = 0  # of everything above, and of a second copy of tied embeddings


def offload(demand: Demand, cards: Sequence[int], with_experts: bool = True) -> Offload:
    """A layer's dense weights lie on one card, and so do its experts."""
    rooms, blocks = [card - GPU_RESERVE for card in cards], len(demand.context)
    names: set[str] = set()
    size = context = layers = 0

    def take(tensors: Iterable[TensorShape], extra: int = 0) -> bool:
        nonlocal size
        movable = [tensor for tensor in tensors if tensor.name != TABLE]  # a stub stays
        needed = extra + sum(tensor.nbytes + _ALIGNMENT for tensor in movable)
        card = next((i for i, room in enumerate(rooms) if needed <= room), None)
        if card is not None:
            names.update(tensor.name for tensor in movable)
            rooms[card] -= needed
            size += needed
        return card is not None

    copy = demand.embeddings.nbytes if demand.embeddings and demand.tied else 0
    for block in range(blocks, -1, -1):
        own = demand.context[block] if block < blocks else 0
        if not take(demand.dense[block], own if block < blocks else copy):
            break
        layers, context = layers + 1, context + own
    cpu_expert_layers = blocks
    if demand.experts and with_experts and layers > blocks:
        for block in reversed(demand.experts.routed):
            if not take(demand.experts.tensors[block]):
                break
            cpu_expert_layers = block
    return Offload(layers, cpu_expert_layers, frozenset(names), context, size)
