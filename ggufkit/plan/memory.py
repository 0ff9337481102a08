"""The memory budget that `plan`, `split`, `quantize`, `pin` and `exec` share.

A `Demand` describes a model's memory requirements. `offload` assigns what it can to the GPUs.
`memory_budget` then adds up what must be in RAM, and what that leaves for experts and for pages of
the n-gram table.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ggufkit import shell
from ggufkit.container.header import TensorShape
from ggufkit.container.model import Model, Structure, block_counts
from ggufkit.container.tensors import TABLE, block_of
from ggufkit.errors import UsageError
from ggufkit.experts.shape import Experts, experts_of
from ggufkit.experts.usage import Usage
from ggufkit.llamacpp.context import attention_operations, checkpoint_bytes, context_bytes
from ggufkit.llamacpp.server import SLOTS
from ggufkit.plan.forecast import PROMPT_TOKENS, ExpertMisses
from ggufkit.plan.machine import GPU_RESERVE, Machine
from ggufkit.table.format import Paging
from ggufkit.table.geometry import rows_per_token
from ggufkit.table.model import ReadCurve, paging_and_curve, typical_curve
from ggufkit.units import GIB, PAGE_SIZE, format_size, round_up

_EMBEDDINGS = "token_embd.weight"
ROW_LOOKUPS = (_EMBEDDINGS, TABLE)  # A token reads only a few rows of these, and they stay in RAM.
_GPU_ALIGNMENT = 256  # of a tensor in a GPU's buffer
_NEED_LABELS = {
    "dense": "dense weights",
    "gpu": "what the GPU holds",
    "context": "the context",
    "compute": "compute buffers",
    "table": "the table's index or hot file",
    "reserve": "the reserve",
}


@dataclass(frozen=True)
class TableDemand:
    """How much RAM an n-gram table can use, and how its reads from storage fall as it gets more.

    Sizes are in bytes. The default instance stands for a model with no table.
    """

    size: int = 0  # of the whole table
    least: int = 0  # what must be in RAM: a paged table's index, or its hot file if that is fixed
    most: int = 0  # the most that can be in RAM
    rows_per_token: int = 0
    row_bytes: int = 0
    resident: tuple[int, ...] = (0,)  # amounts of the table in RAM, in increasing order
    reads: tuple[float, ...] = (0.0,)  # page reads per token from a cold cache, at each of those
    measured: bool = False  # whether `reads` were measured, or are typical values
    paged: bool = False
    page_size: int = PAGE_SIZE


def unpaged_table_demand(tensor: TensorShape, rows_per_token: int) -> TableDemand:
    """Return the demand of a table that is an ordinary tensor, and is read by page faults."""
    size, reads = tensor.nbytes, typical_curve(1, rows_per_token, clustered=False).stock
    row_bytes = size // max(tensor.shape[-1] if tensor.shape else 1, 1)
    return TableDemand(size, 0, size, rows_per_token, row_bytes, (0, size), (reads, 0.0))


def paged_table_demand(
    paging: Paging, rows_per_token: int, curve: ReadCurve, fixed: bool = False
) -> TableDemand:
    """Return the demand of a paged table. Unless `fixed`, the planner may resize its hot file."""
    least = paging.hot_size(0)
    most = size = paging.hot_size(paging.stored_rows)
    sizes = (paging.hot_size(min(rows, paging.stored_rows)) for rows in curve.rows)
    reads = dict(zip(sizes, curve.reads, strict=True)) | {size: 0.0}
    if fixed:
        least = most = paging.hot_size(paging.hot_rows)
        size = most + paging.cold.pages * paging.page_size
    return TableDemand(
        size=size,
        least=least,
        most=most,
        rows_per_token=rows_per_token,
        row_bytes=paging.page_size // paging.hot.rows_per_page,
        resident=tuple(reads),
        reads=tuple(reads.values()),
        measured=curve.measured,
        paged=True,
        page_size=paging.page_size,
    )


def table_demand(
    model: Structure, paging: Paging | None, curve: ReadCurve | None
) -> TableDemand | None:
    """Return the demand of the model's table as it is now, if it has one."""
    if TABLE not in model.tensors or not curve:
        return None
    if paging:
        return paged_table_demand(paging, rows_per_token(model), curve, fixed=True)
    return unpaged_table_demand(model.tensors[TABLE], rows_per_token(model))


@dataclass(frozen=True)
class Demand:
    """A model's memory requirements. To plan for other types, replace its `model` or `table`."""

    model: Structure
    usage: Usage | None  # how often each expert is picked
    table: TableDemand | None
    context: list[int]  # the bytes of KV cache and recurrent state, by block
    extra_slots: int  # the bytes of context that llama-server's default number of slots would add
    checkpoint: int  # the bytes of one of llama-server's context checkpoints
    attention: float  # the operations of attention for a token in the middle of a long prompt

    @cached_property
    def experts(self) -> Experts | None:
        return experts_of(self.model)

    @cached_property
    def routed(self) -> list[TensorShape]:
        """The expert tensors, except those of MTP blocks."""
        experts = self.experts
        return [t for block in experts.routed for t in experts.tensors[block]] if experts else []

    @cached_property
    def idle(self) -> list[TensorShape]:
        """The tensors of multi-token prediction (MTP) blocks, which only speculation uses."""
        (blocks, layers), tensors = block_counts(self.model), self.model.tensors
        return [t for name, t in tensors.items() if block_of(name) in range(layers, blocks)]

    @cached_property
    def dense(self) -> list[TensorShape]:
        """The tensors that must be in memory: all but experts, MTP blocks and an unpaged table."""
        excluded = {tensor.name for tensor in (*self.routed, *self.idle)}
        if self.table and not self.table.paged:
            excluded.add(TABLE)
        return [tensor for name, tensor in self.model.tensors.items() if name not in excluded]

    @property
    def tied_output(self) -> TensorShape | None:
        """The embeddings, if they serve as the output matrix too."""
        tensors = self.model.tensors
        return None if "output.weight" in tensors else tensors.get(_EMBEDDINGS)


def demand_of(
    model: Structure,
    usage: Usage | None,
    table: TableDemand | None,
    context: int,
    sequences: int = 1,
) -> Demand:
    """Return a model's demand when `sequences` sequences share a context of `context` tokens."""
    cache = context_bytes(model, context, sequences)
    extra_slots = max(sum(context_bytes(model, context, SLOTS)) - sum(cache), 0)
    attention = attention_operations(model, PROMPT_TOKENS // 2)
    return Demand(model, usage, table, cache, extra_slots, checkpoint_bytes(model), attention)


def model_demand(model: Model, usage: Usage | None, context: int, sequences: int = 1) -> Demand:
    """Return the demand of a model on disk, with its table in its present form."""
    table = table_demand(model, *paging_and_curve(model))
    return demand_of(model, usage, table, context, sequences)


@dataclass(frozen=True)
class Offload:
    """The part of a model that is placed on the GPUs."""

    layers: int  # -ngl, which counts the output as one
    cpu_expert_layers: int  # --n-cpu-moe
    tensors: frozenset[str]
    context: int  # the bytes of KV cache and recurrent state
    size: int  # the bytes of the tensors, the context, and a second copy of tied embeddings
    is_complete: bool  # whether the GPUs hold every layer, with all its experts


def offload(demand: Demand, gpus: Sequence[int], with_experts: bool = True) -> Offload:
    """Assign tensors to GPUs with these sizes in bytes, much as llama.cpp's --fit does.

    Every token reads all dense weights but few experts, so dense weights are placed first, from the
    output back to block 0. Whole layers of experts then fill what is left, last layer first.
    """
    free, blocks = [size - GPU_RESERVE for size in gpus], len(demand.context)
    total, names = sum(free), set[str]()

    def take(tensors: Sequence[TensorShape], extra: int = 0) -> bool:
        """Put all the tensors on the first GPU that has room, and tell whether one had."""
        needed = extra + sum(tensor.nbytes + _GPU_ALIGNMENT for tensor in tensors)
        gpu = next((i for i, room in enumerate(free) if needed <= room), None)
        if gpu is not None:
            names.update(tensor.name for tensor in tensors)
            free[gpu] -= needed
        return gpu is not None

    # The output counts as one more block. A block's extra bytes are its context, and the output's
    # are a copy of the embeddings, if those are tied.
    extras = [*demand.context, demand.tied_output.nbytes if demand.tied_output else 0]
    dense: list[list[TensorShape]] = [[] for _ in extras]
    if gpus:
        for tensor in demand.dense:
            if tensor.name not in ROW_LOOKUPS:
                block = block_of(tensor.name)
                dense[blocks if block is None else min(block, blocks)].append(tensor)
    layers = 0
    while layers <= blocks and take(dense[blocks - layers], extras[blocks - layers]):
        layers += 1
    cpu_expert_layers = blocks
    if demand.experts and with_experts and layers > blocks:
        for block in reversed(demand.experts.routed):
            if not take(demand.experts.tensors[block]):
                break
            cpu_expert_layers = block
    context = sum(demand.context[blocks + 1 - layers :])
    is_complete = layers > blocks and all(tensor.name in names for tensor in demand.routed)
    size = total - sum(free)
    return Offload(layers, cpu_expert_layers, frozenset(names), context, size, is_complete)


class TooLittleRamError(UsageError):
    """The parts of a model that must stay in RAM do not fit.

    `least` is the RAM in bytes that would suffice. `command`, if any, writes a model that fits.
    """

    def __init__(self, cause: str, remedy: str, least: int, command: Sequence[str] = ()) -> None:
        super().__init__(cause, remedy)
        self.least, self.command = least, list(command)

    def __str__(self) -> str:
        message = super().__str__()
        return f"{message}: {shell.join(self.command)}" if self.command else message


@dataclass(frozen=True)
class MemoryBudget:
    """The fixed uses of a machine's RAM. Experts and table pages share what these leave."""

    machine: Machine
    needs: dict[str, int]  # bytes, by purpose
    experts: ExpertMisses | None  # for the experts that are not on a GPU, if there are any

    @property
    def spare(self) -> int:
        """The bytes that are left for experts and table pages. It is negative if RAM is short."""
        return self.machine.ram - sum(self.needs.values())

    def cold_read_room(self, streamed: bool) -> int:
        """Return the bytes of page cache that prompt processing needs for one layer of experts."""
        # Streamed experts are read into the bridge's cache, except that a GPU bypasses that cache
        # and reads a prompt's experts from the mapped file.
        is_needed = self.machine.gpus or not streamed
        return self.experts.largest_layer if self.experts and is_needed else 0

    def require_fit(self) -> None:
        if self.spare < 0:
            least = self.machine.least_ram(sum(self.needs.values()) - self.needs["reserve"])
            raise TooLittleRamError(
                f"{format_size(self.machine.ram)} of RAM is too little for what has to be in "
                f"memory: {describe_needs(self.needs)}",
                f"The least that works is --ram-gib {math.ceil(100 * least / GIB) / 100:g}",
                least,
            )


def describe_needs(needs: dict[str, int]) -> str:
    """Format `needs` as "SIZE for PURPOSE, ...". A key with no label is printed as it is."""
    labels = _NEED_LABELS | {key: key for key in needs if key not in _NEED_LABELS}
    sizes = ((needs.get(key), purpose) for key, purpose in labels.items())
    return ", ".join(f"{format_size(size)} for {purpose}" for size, purpose in sizes if size)


def memory_budget(demand: Demand, machine: Machine, gpu: Offload) -> MemoryBudget:
    """Add up what must be in the machine's RAM, given what `gpu` has moved to its GPUs."""
    dense = (tensor for tensor in demand.dense if tensor.name not in gpu.tensors)
    needs = {
        "reserve": machine.reserved,
        "context": sum(demand.context) - gpu.context,
        "dense": sum(round_up(tensor.nbytes, PAGE_SIZE) + PAGE_SIZE for tensor in dense),
        "table": demand.table.least if demand.table else 0,
    }
    if machine.unified:
        needs["gpu"] = gpu.size
    if not demand.experts or gpu.cpu_expert_layers <= demand.experts.routed[0]:
        return MemoryBudget(machine, needs, None)
    misses = ExpertMisses(demand.experts, demand.usage, gpu.cpu_expert_layers)
    return MemoryBudget(machine, needs, misses)
