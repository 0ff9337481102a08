"""Choose the flags that keep llama-server within a memory budget, for `plan` and `exec`.

In addition to the model, the server keeps several slots, checkpoints of each slot, and a prompt
cache. By default these take 8 GiB or more, which would evict experts from memory.
"""

from dataclasses import dataclass

from ggufkit.llamacpp import flags
from ggufkit.llamacpp.flags import Command, Settings
from ggufkit.units import MIB

SLOTS, CHECKPOINTS, PROMPT_CACHE_MIB = 4, 32, 8192  # the server's defaults
DEFAULTS: Settings = {flags.CHECKPOINTS: CHECKPOINTS, flags.PROMPT_CACHE: PROMPT_CACHE_MIB}
_MIN_CHECKPOINTS = 2  # per slot. With fewer, every turn of a chat reprocesses the whole prompt.


@dataclass(frozen=True)
class ServerLimits:
    """Limits on llama-server's slots, checkpoints and prompt cache, and the memory they use."""

    slots: int
    checkpoints: int  # for each slot
    prompt_cache_mib: int
    size: int  # total bytes, excluding the slots that are already budgeted as context

    @property
    def settings(self) -> Settings:
        # Omit --parallel at its default: the slots then share the context instead of dividing it.
        slots: Settings = {} if self.slots == SLOTS else {flags.SLOTS: self.slots}
        return {
            **slots,
            flags.CHECKPOINTS: self.checkpoints,
            flags.PROMPT_CACHE: self.prompt_cache_mib,
        }


def server_limits(
    room: int, extra_slots: int, checkpoint: int, command: Command | None = None
) -> ServerLimits:
    """Divide `room` bytes between the server's slots, checkpoints and prompt cache.

    `extra_slots` is the bytes that the default slots need in addition to the first slot, and
    `checkpoint` is the bytes of one checkpoint. Values that the user's `command` sets are kept,
    even if they exceed `room`.
    """
    slots, count, cache_mib = (
        command.number(flag) if command else None
        for flag in (flags.SLOTS, flags.CHECKPOINTS, flags.PROMPT_CACHE)
    )
    size = 0
    if slots is None and extra_slots + SLOTS * _MIN_CHECKPOINTS * checkpoint > room:
        slots = 1
    elif slots is None or slots <= 0:  # To llama.cpp, -1 means the default.
        slots, size = SLOTS, extra_slots
    if count is None and checkpoint:
        # Use about half of the remaining room, and leave the rest to the prompt cache.
        affordable = max(room - size, 0) // (slots * checkpoint)
        count = min(max(affordable // 2, _MIN_CHECKPOINTS), affordable, CHECKPOINTS)
    elif count is None:
        count = CHECKPOINTS
    size += slots * count * checkpoint
    if cache_mib is None:
        cache_mib = min(max(room - size, 0) // MIB, PROMPT_CACHE_MIB)
    elif cache_mib < 0:  # This means no limit, and is budgeted as the default.
        cache_mib = PROMPT_CACHE_MIB
    return ServerLimits(slots, count, cache_mib, size + cache_mib * MIB)


def mmap_settings(*, experts: bool, table: bool, stock_table: bool) -> Settings:
    """Return the flags that leave the experts, the n-gram table, or both, memory-mapped.

    `stock_table` says that the model has a table stored as an ordinary tensor, and not paged.
    """
    settings: Settings = {}
    if experts or table:  # With some GPUs, llama.cpp does not map the files unless told to.
        settings[flags.LOAD_MODE] = "mmap"
    if experts:  # Repacking would copy them into private memory.
        settings[flags.NO_REPACK] = True
    if stock_table:
        settings[flags.LAZY_MODE] = "on" if table else "off"
    return settings
