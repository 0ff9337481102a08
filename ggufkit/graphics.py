"""The GPUs that this machine's drivers report."""

import contextlib
import platform
import re
import subprocess

from ggufkit import hardware
from ggufkit.units import MIB

_NVIDIA = ("nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits")
# llama.cpp's names for GPUs that have no memory of their own.
_INTEGRATED = re.compile(
    r"Apple M\d|Intel.*(HD|Iris\S*( Xe| Plus)?|Arc\S*|Intel\(R\)) Graphics|Arc\S* 1\d0[TV]"
    r"|Radeon\S* (Vega \d+ )?Graphics|Radeon\S* (\d{3}M|80\d0S)|GB10|Orin|Thor|Tegra|Mali|Adreno"
    r"|llvmpipe"
)
# GB/s, as Apple gives them. Where a chip comes in two widths, it is the narrower.
_APPLE = {
    "M1": 68, "M1 Pro": 200, "M1 Max": 400, "M1 Ultra": 800,
    "M2": 100, "M2 Pro": 200, "M2 Max": 400, "M2 Ultra": 800,
    "M3": 100, "M3 Pro": 150, "M3 Max": 300, "M3 Ultra": 819,
    "M4": 120, "M4 Pro": 273, "M4 Max": 410, "M5": 153,
}  # fmt: skip


def _output(*command: str) -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command, capture_output=True, text=True, timeout=10, check=True
        ).stdout
    return ""


def cards() -> tuple[int, ...]:
    """The bytes of each NVIDIA or AMD card, the largest first."""
    files = hardware.SYS.glob("class/drm/card*/device/mem_info_vram_total")
    sizes = [int(size) for size in map(hardware.text_of, files) if size.isdigit()]
    sizes += [int(word) * MIB for word in _output(*_NVIDIA).split() if word.isdigit()]
    return tuple(sorted(sizes, reverse=True))


def is_integrated(name: str) -> bool:
    return bool(_INTEGRATED.search(name))


def apple_chip() -> str | None:
    """Such as "M2 Pro". Its GPU shares the RAM."""
    if platform.system() != "Darwin":
        return None
    found = re.match(r"Apple (.+)", _output("sysctl", "-n", "machdep.cpu.brand_string"))
    return found[1].strip() if found else None


def apple_bandwidth() -> float | None:
    return _APPLE.get(apple_chip() or "")


def nvidia_bandwidth() -> float | None:
    """In GB/s, of the slowest card. Its memory moves the bus's width twice in a cycle."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError, ValueError):
        pynvml.nvmlInit()
        found = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        megabits = min(
            pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_MEM)
            * pynvml.nvmlDeviceGetMemoryBusWidth(card)
            for card in found
        )
        return round(2 * megabits / 8e3) or None
    return None
