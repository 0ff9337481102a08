"""The memory that llama.cpp's context takes: an F16 cache of keys and values, and F32 states."""

from ggufkit.container.model import Outline
from ggufkit.placement.context_blocks import Kept, kept_by_block
from ggufkit.units import round_up

_PADDING = 256  # cells
_BATCH = 512  # tokens that are computed at once, for which a window has room besides
_F16, _F32 = 2, 4


def context_bytes(model: Outline, tokens: int, sequences: int = 1) -> list[int]:
    """For each block. Sequences share the tokens, and each has its own windows and states."""
    cells = round_up(tokens, _PADDING)
    return [
        max(sequences * _size(kept, cells, 1) if kept.apart else _size(kept, cells, sequences), 0)
        for kept in kept_by_block(model)
    ]


def _size(kept: Kept, cells: int, sequences: int) -> int:
    visible = cells
    if kept.window:
        visible = min(round_up(sequences * kept.window + _BATCH, _PADDING), cells)
    pools = round_up(-(-cells // kept.ratio), _PADDING)
    cache = visible * kept.cell + cells * kept.index + pools * kept.pool
    return kept.copies * (_F16 * cache + _F32 * sequences * kept.state)


def checkpoint_bytes(model: Outline) -> int:
    """What llama-server saves of a sequence to go back to: its states and its sliding windows."""
    return sum(
        max(kept.copies * (_F16 * kept.window * kept.cell + _F32 * kept.state), 0)
        for kept in kept_by_block(model)
    )
