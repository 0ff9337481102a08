"""How long the arithmetic of a token and of a long prompt takes, on so many cores or on a GPU.

The figures for a core, and a GPU's time for each tensor, are measured ones. The others for a GPU
are guesses from its bandwidth. docs/benchmarks.md says how well they all forecast.
"""

import math
from typing import NamedTuple

from ggufkit.container.header import TensorShape
from ggufkit.container.tensors import block_of
from ggufkit.plan.forecast import BATCH_TOKENS, PROMPT_TOKENS
from ggufkit.plan.machine import Machine
from ggufkit.plan.memory import ROW_LOOKUPS, Demand, Offload

# The most that one core does in a second: for a single token, the bytes that it reads and the
# weights that it multiplies by; and in a batch, the operations that it is expected to do.
_CORE_BYTES, _CORE_WEIGHTS, _CORE_OPERATIONS = 28e9, 18e9, 75e9
# The least that a GPU spends on a tensor of any size, in starting the kernels that go with it.
_GPU_TENSOR_SECONDS = 4e-6
# A GPU's operations in a batch for each byte of its bandwidth. Integrated ones do fewer.
_CARD_INTENSITY, _INTEGRATED_INTENSITY = 80, 25
_GPU_EXPERT_COST = 4  # An expert gets few of a batch's tokens, which wastes most of a GPU.
_PCIE_BYTES = 12e9  # a second


class WeightsUsed(NamedTuple):
    """The weights that one token multiplies by, of those in VRAM or of those in RAM."""

    size: float  # bytes
    reads: float  # separate runs of those bytes
    dense: list[TensorShape]
    of_experts: float  # a number of weights
    tensors: int  # those of `dense`, and those of experts

    @property
    def weights(self) -> float:
        return self.of_experts + sum(math.prod(tensor.shape) for tensor in self.dense)


def weights_used(demand: Demand, gpu: Offload, on_gpu: bool) -> WeightsUsed:
    dense = (t for t in demand.dense if (t.name in gpu.tensors) == on_gpu)
    whole = [tensor for tensor in dense if tensor.name not in ROW_LOOKUPS]
    if demand.tied_output and (gpu.layers > 0) == on_gpu:
        whole.append(demand.tied_output)
    size, reads, of_experts = float(sum(tensor.nbytes for tensor in whole)), len(whole), 0.0
    tensors = len(whole)
    if experts := demand.experts:
        for block in experts.routed:
            if (block >= gpu.cpu_expert_layers) == on_gpu:
                share = experts.used[block] / experts.count
                for tensor in experts.tensors[block]:
                    size += tensor.nbytes * share
                    of_experts += math.prod(tensor.shape) * share
                    reads += experts.used[block]
                    tensors += 1
    if demand.table and not on_gpu:
        size += demand.table.rows_per_token * demand.table.row_bytes
        reads += demand.table.rows_per_token
    return WeightsUsed(size, float(reads), whole, of_experts, tensors)


def token_seconds_in_ram(machine: Machine, used: WeightsUsed) -> float:
    """Return the least time for the CPU to multiply one token by these weights."""
    bandwidth = min(1e9 * machine.layout.ram_gb_s, machine.cores * _CORE_BYTES)
    return max(used.size / bandwidth, used.weights / (machine.cores * _CORE_WEIGHTS))


def token_seconds_on_gpu(machine: Machine, used: WeightsUsed) -> float:
    """Return the least time for the GPUs to multiply one token by these weights."""
    return used.size / (1e9 * machine.layout.vram_gb_s) + used.tensors * _GPU_TENSOR_SECONDS


def prompt_seconds(
    demand: Demand, machine: Machine, on_gpu: WeightsUsed, in_ram: WeightsUsed, experts: float
) -> float:
    """Return the expected time of a prompt, if none of the model has to be read from storage.

    llama.cpp gives every large batch to the GPU, and copies to it the weights that are in RAM.
    `experts` is the bytes that a batch uses of the experts there.
    """
    # Only a prompt's last token goes through the output matrix.
    in_blocks = (t for t in (*on_gpu.dense, *in_ram.dense) if block_of(t.name) is not None)
    dense = 2 * sum(math.prod(tensor.shape) for tensor in in_blocks) + demand.attention
    routed = 2 * (on_gpu.of_experts + in_ram.of_experts)
    if not machine.gpus:
        return PROMPT_TOKENS * (dense + routed) / (machine.cores * _CORE_OPERATIONS)
    intensity = _INTEGRATED_INTENSITY if machine.unified else _CARD_INTENSITY
    operations = PROMPT_TOKENS * (dense + _GPU_EXPERT_COST * routed)
    copying = 1e9 * machine.layout.ram_gb_s / 2 if machine.unified else _PCIE_BYTES
    copied = PROMPT_TOKENS / BATCH_TOKENS * (experts + sum(t.nbytes for t in in_ram.dense))
    return operations / (1e9 * machine.layout.vram_gb_s * intensity) + copied / copying
