"""What llama-server keeps beside the model: further slots, checkpoints and a cache of prompts.

Left to itself it would give them 8 GiB and more, and push the experts out for that.
"""

from dataclasses import dataclass

from ggufkit.units import MIB

SLOTS, PROMPT_CACHE_MIB, CHECKPOINTS = 4, 8192, 32  # its defaults
LEAST_CHECKPOINTS = 2  # for each slot; with fewer, every turn of a chat reads its prompt again


@dataclass(frozen=True)
class Server:
    slots: int = SLOTS
    checkpoints: int = CHECKPOINTS  # for each slot
    prompt_cache_mib: int = PROMPT_CACHE_MIB
    size: int = 0  # of all that, the first slot aside

    @property
    def flags(self) -> list[tuple[str, int]]:
        """Those that hold it to these figures."""
        settings = (
            ("--parallel", self.slots, SLOTS),
            ("--ctx-checkpoints", self.checkpoints, CHECKPOINTS),
            ("--cache-ram", self.prompt_cache_mib, PROMPT_CACHE_MIB),
        )
        return [(flag, value) for flag, value, default in settings if value != default]


def server_within(room: int, more_slots: int, checkpoint: int) -> Server:
    """`more_slots` is what the default slots take beyond one, and `checkpoint` what one takes."""
    several = more_slots + SLOTS * LEAST_CHECKPOINTS * checkpoint <= room
    slots, size = (SLOTS, more_slots) if several else (1, 0)
    count = CHECKPOINTS
    if checkpoint:
        possible = (room - size) // (slots * checkpoint)
        count = min(max(possible // 2, LEAST_CHECKPOINTS), possible, CHECKPOINTS)
    size += slots * count * checkpoint
    prompts = min((room - size) // MIB, PROMPT_CACHE_MIB)
    return Server(slots, count, prompts, size + prompts * MIB)
