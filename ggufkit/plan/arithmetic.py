"""How long the arithmetic of a token and of a long prompt takes, on so many cores or on a GPU.

The figures for a core are measured ones, and docs/benchmarks.md says how well they forecast. Those
for a GPU are rough guesses from its bandwidth, which no measurement has checked.
"""

from dataclasses import dataclass

from ggufkit.plan.machine import Machine

PROMPT_TOKENS, BATCH_TOKENS = 8000, 512
# The most that one core does in a second: for a single token, the bytes that it reads and the
# weights that it multiplies by; and in a batch, the operations that it is expected to do.
_CORE_BYTES, _CORE_WEIGHTS, _CORE_OPERATIONS = 28e9, 18e9, 75e9
# A GPU's operations in a batch for each byte of its bandwidth. Integrated ones do fewer.
_CARD_INTENSITY, _INTEGRATED_INTENSITY = 80, 25
_GPU_EXPERT_COST = 4  # An expert gets few of a batch's tokens, which wastes most of a GPU.
_PCIE_BYTES = 12e9  # a second


def token_seconds_in_ram(machine: Machine, size: float, weights: float) -> float:
    """Return the least time for the CPU to multiply by so many weights, of `size` bytes."""
    bandwidth = min(1e9 * machine.layout.ram_gb_s, machine.cores * _CORE_BYTES)
    return max(size / bandwidth, weights / (machine.cores * _CORE_WEIGHTS))


@dataclass(frozen=True)
class BatchWork:
    """What a prompt asks of the processors."""

    dense: float  # operations for each token, attention included
    experts: float  # operations for each token
    in_ram: float  # the bytes of weights that a batch uses, and that are not on a GPU


def prompt_seconds(machine: Machine, work: BatchWork) -> float:
    """Return the expected time of a prompt, if none of the model has to be read from storage.

    llama.cpp gives every large batch to the GPU, and copies to it the weights that are in RAM.
    """
    if not machine.gpus:
        return PROMPT_TOKENS * (work.dense + work.experts) / (machine.cores * _CORE_OPERATIONS)
    intensity = _INTEGRATED_INTENSITY if machine.unified else _CARD_INTENSITY
    operations = PROMPT_TOKENS * (work.dense + _GPU_EXPERT_COST * work.experts)
    copying = 1e9 * machine.layout.ram_gb_s / 2 if machine.unified else _PCIE_BYTES
    copied = PROMPT_TOKENS / BATCH_TOKENS * work.in_ram
    return operations / (1e9 * machine.layout.vram_gb_s * intensity) + copied / copying
