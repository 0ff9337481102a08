"""What this machine has: RAM, and the kind of drive under a file."""

import contextlib
import os
import platform
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ggufkit.units import KIB, MIB

PROC, SYS, UDEV = Path("/proc"), Path("/sys"), Path("/run/udev")
_NETWORK = re.compile(r"nfs\d?|cifs|smb\d?|9p|ceph|lustre|afs|fuse\.(sshfs|rclone|glusterfs|s3fs)")
_CGROUPS = (  # versions 2 and 1
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_CHANNEL = re.compile(r"(?:(?:P|CPU|Node|Controller) ?\d+\W*)?Channel ?\w", re.I)
_USUAL_BUS = 128  # bits, of a desktop or a laptop


def text_of(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def ram() -> int | None:
    """In bytes, or a container's limit if that is less."""
    try:
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return None
    return min([installed, *(limit for limit, _ in _containers())])


def available_ram() -> int | None:
    """What a new process could take now, the page cache counting as free."""
    if not (found := re.search(r"^MemAvailable: *(\d+) kB", text_of(PROC / "meminfo"), re.M)):
        return None
    return max(min([int(found[1]) * KIB, *(limit - used for limit, used in _containers())]), 0)


def _containers() -> Iterator[tuple[int, int]]:
    """The limit of each cgroup that this process is in, and its use apart from the page cache."""
    own = text_of(PROC / "self" / "cgroup")
    for controller, limit_file, usage_file, prefix in _CGROUPS:
        root = SYS / "fs" / "cgroup" / controller
        group = re.search(rf"^\d+:{controller}:/(.*)", own, re.M)
        innermost = root / (group[1] if group else "")
        for folder in (innermost, *innermost.parents):
            if folder.is_relative_to(root) and (limit := text_of(folder / limit_file)).isdigit():
                cached = re.findall(
                    rf"^{prefix}(?:in)?active_file (\d+)", text_of(folder / "memory.stat"), re.M
                )
                yield int(limit), int(text_of(folder / usage_file) or 0) - sum(map(int, cached))


def readahead(path: Path) -> int | None:
    """The bytes that the kernel reads around a page fault in this file."""
    device = path.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}" if hasattr(os, "major") else ""
    block = (SYS / "dev" / "block" / number).resolve()  # a partition has its drive's
    folders = (SYS / "class" / "bdi" / number, block.parent / "queue")
    sizes = (text_of(folder / "read_ahead_kb") for folder in folders)
    return next((int(size) * KIB for size in sizes if size.isdigit()), None)


def ram_bandwidth() -> float | None:
    """In GB/s, by the firmware's list of memory modules. A virtual machine has none."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    listed = text_of(UDEV / "data" / "+dmi:id")
    for number, key, value in re.findall(r"^E:MEMORY_DEVICE_(\d+)_(\w+)=(.*)", listed, re.M):
        modules[number][key] = value
    speeds, channels, unnamed = [], {}, 0
    for module in modules.values():
        speed, bits = module.get("CONFIGURED_SPEED_MTS", ""), module.get("DATA_WIDTH", "64")
        if speed.isdigit() and bits.isdigit() and "SIZE" in module:
            speeds.append(int(speed))
            if name := _CHANNEL.search(f"{module.get('LOCATOR')} {module.get('BANK_LOCATOR')}"):
                channels[name[0]] = int(bits)  # modules on one channel take turns
            else:
                unnamed += int(bits)
    width = sum(channels.values()) or min(unnamed, _USUAL_BUS)
    return round(min(speeds, default=0) * width / 8e3, 1) or None


def storage_class(path: Path) -> str | None:
    """nvme, sata, hdd or nfs; None where the system does not say, as for a virtual disk."""
    real, found = path.resolve(), ("", "", "")
    for line in text_of(PROC / "self" / "mountinfo").splitlines():
        own, _, shared = (part.split() for part in line.partition(" - "))
        point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), own[4])
        if real.is_relative_to(point) and len(point) >= len(found[0]) and len(shared) > 1:
            found = point, shared[0], shared[1]
    _, file_system, source = found
    if _NETWORK.fullmatch(file_system):
        return "nfs"
    return _drive_class(Path(source).resolve().name) if source.startswith("/dev/") else None


def _drive_class(name: str) -> str | None:
    device = (SYS / "class" / "block" / name).resolve()
    if under := sorted(device.glob("slaves/*")):  # LVM, encryption or RAID
        return _drive_class(under[0].name)
    if name.startswith("nvme"):
        return "nvme"
    rotational = text_of(device / "queue/rotational") or text_of(device.parent / "queue/rotational")
    return {"0": "sata", "1": "hdd"}.get(rotational) if name.startswith(("sd", "mmc")) else None


# The GPUs that this machine's drivers report.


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
    files = SYS.glob("class/drm/card*/device/mem_info_vram_total")
    sizes = [int(size) for size in map(text_of, files) if size.isdigit()]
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
