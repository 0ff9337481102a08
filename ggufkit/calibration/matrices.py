"""The matrices that a calibration sees, and the stage of the model at which it sees each."""

from collections.abc import Iterable

from ggufkit.container.floats import needs_float
from ggufkit.container.fused import parts_of
from ggufkit.container.header import Tensor, TensorShape
from ggufkit.container.model import Model, Outline
from ggufkit.container.roles import TABLE, block_of
from ggufkit.container.types import INTEGER_TYPES
from ggufkit.experts.shape import block_counts
from ggufkit.quant.policy import OUTPUT, TOKENS
from ggufkit.quant.tiles import SUB_BLOCK


def head_of(model: Outline) -> str:
    return OUTPUT if OUTPUT in model.tensors else TOKENS


def multiplied(model: Outline, tensors: Iterable[TensorShape]) -> dict[str, int]:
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
