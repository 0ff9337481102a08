"""The settings that hold llama-server to a memory budget, for printed launch lines and `exec`.

Beside the model, the server keeps several slots, checkpoints of each slot, and a cache of prompts.
By default it gives them 8 GiB and more, which would push experts out of memory.
"""

from dataclasses import dataclass

from ggufkit.llamacpp import flags
from ggufkit.llamacpp.flags import Command, Settings
from ggufkit.units import MIB

SLOTS, CHECKPOINTS, PROMPT_CACHE_MIB = 4, 32, 8192  # the server's defaults
DEFAULTS: Settings = {flags.CHECKPOINTS: CHECKPOINTS, flags.PROMPT_CACHE: PROMPT_CACHE_MIB}
_LEAST_CHECKPOINTS = 2  # With fewer in a slot, every turn of a chat reads its prompt again.


@dataclass(frozen=True)
class ServerLimits:
    """How much llama-server may keep beside the model."""

    slots: int
    checkpoints: int  # for each slot
    prompt_cache_mib: int
    size: int  # the bytes of all three, apart from slots that are counted as context

    @property
    def settings(self) -> Settings:
        # The default slots share the context. Asked for by number, they would divide it.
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

    `extra_slots` is the bytes that the default slots take beyond the first, and `checkpoint` is the
    bytes of one checkpoint. What the user's `command` sets stands, even if it exceeds the room.
    """
    slots, count, prompts = (
        command.number(flag) if command else None
        for flag in (flags.SLOTS, flags.CHECKPOINTS, flags.PROMPT_CACHE)
    )
    size = 0
    if slots is None and extra_slots + SLOTS * _LEAST_CHECKPOINTS * checkpoint > room:
        slots = 1
    elif slots is None or slots <= 0:  # To llama.cpp, -1 means the default.
        slots, size = SLOTS, extra_slots
    if count is None and checkpoint:
        most = max(room - size, 0) // (slots * checkpoint)
        count = min(max(most // 2, _LEAST_CHECKPOINTS), most, CHECKPOINTS)
    elif count is None:
        count = CHECKPOINTS
    size += slots * count * checkpoint
    if prompts is None:
        prompts = min(max(room - size, 0) // MIB, PROMPT_CACHE_MIB)
    elif prompts < 0:  # This means no limit, and is budgeted as the default.
        prompts = PROMPT_CACHE_MIB
    return ServerLimits(slots, count, prompts, size + prompts * MIB)


def mmap_settings(*, experts: bool, table: bool, stock_table: bool) -> Settings:
    """Return the settings that leave the experts, the table, or both, in their mapped files."""
    settings: Settings = {}
    if experts or table:  # With some GPUs, llama.cpp does not map the files unless told to.
        settings[flags.LOAD_MODE] = "mmap"
    if experts:  # Repacking would copy them into private memory.
        settings[flags.NO_REPACK] = True
    if stock_table:
        settings[flags.LAZY_MODE] = "on" if table else "off"
    return settings
