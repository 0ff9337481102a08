"""What the operating system and the drivers say of this machine's RAM, GPUs and drives."""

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
_CGROUPS = (  # For versions 2 and 1: the controller, two files, and the prefix in memory.stat.
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_NETWORK = re.compile(r"nfs\d?|cifs|smb\d?|9p|ceph|lustre|afs|fuse\.(sshfs|rclone|glusterfs|s3fs)")
_CHANNEL = re.compile(r"(?:(?:P|CPU|Node|Controller) ?\d+\W*)?Channel ?\w", re.I)
_USUAL_BUS_BITS = 128  # of a desktop or a laptop
_APPLE_GB_S = {  # as Apple gives them; where a chip comes in two widths, the narrower
    "M1": {"": 68, "Pro": 200, "Max": 400, "Ultra": 800},
    "M2": {"": 100, "Pro": 200, "Max": 400, "Ultra": 800},
    "M3": {"": 100, "Pro": 150, "Max": 300, "Ultra": 819},
    "M4": {"": 120, "Pro": 273, "Max": 410},
    "M5": {"": 153},
}


def output_of(*command: str) -> str:
    """Return what a command prints, or nothing if it cannot be run."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        # A GPU's driver may be slow to start.
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=20)
        return done.stdout.decode(errors="replace")
    return ""


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def ram() -> int | None:
    """Return the bytes of RAM that are installed, or a container's limit if that is less."""
    import psutil

    with contextlib.suppress(OSError):
        return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups())])
    return None


def available_ram() -> int | None:
    """Return the bytes that a new process could take now. The page cache counts as free."""
    import psutil

    with contextlib.suppress(OSError):
        left = (max(limit - used, 0) for limit, used in _cgroups())
        return min([psutil.virtual_memory().available, *left])
    return None


def _cgroups() -> Iterator[tuple[int, int]]:
    """Yield the limit of each cgroup around this process, and its use apart from the page cache."""
    own = _read(PROC / "self" / "cgroup")
    for controller, limit_file, usage_file, prefix in _CGROUPS:
        root = SYS / "fs" / "cgroup" / controller
        group = re.search(rf"^\d+:{controller}:/(.*)", own, re.M)
        innermost = root / (group[1] if group else "")
        for folder in (innermost, *innermost.parents):
            if folder.is_relative_to(root) and (limit := _read(folder / limit_file)).isdigit():
                statistics = _read(folder / "memory.stat")
                cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", statistics, re.M)
                yield int(limit), int(_read(folder / usage_file) or 0) - sum(map(int, cached))


def ram_bandwidth() -> float | None:
    """Return the RAM's GB/s, by an Apple chip's name or the firmware's list of memory modules."""
    generation, _, tier = apple_chip().partition(" ")
    if gb_s := _APPLE_GB_S.get(generation, {}).get(tier):
        return gb_s
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    listed = _read(UDEV / "data" / "+dmi:id")  # A virtual machine lists none.
    for number, key, value in re.findall(r"^E:MEMORY_DEVICE_(\d+)_(\w+)=(.*)", listed, re.M):
        modules[number][key] = value
    speeds, channel_bits, unnamed_bits = [], {}, 0
    for module in modules.values():
        speed, bits = module.get("CONFIGURED_SPEED_MTS", ""), module.get("DATA_WIDTH", "64")
        if speed.isdigit() and bits.isdigit() and "SIZE" in module:
            speeds.append(int(speed))
            if name := _CHANNEL.search(f"{module.get('LOCATOR')} {module.get('BANK_LOCATOR')}"):
                channel_bits[name[0]] = int(bits)  # Modules on one channel take turns.
            else:
                unnamed_bits += int(bits)
    width = sum(channel_bits.values()) or min(unnamed_bits, _USUAL_BUS_BITS)
    return round(min(speeds, default=0) * width / 8e3, 1) or None


def apple_chip() -> str:
    """Return the name of an Apple chip, such as "M2 Pro", or nothing on any other machine."""
    is_mac = platform.system() == "Darwin"
    brand = output_of("sysctl", "-n", "machdep.cpu.brand_string").strip() if is_mac else ""
    return brand.removeprefix("Apple ") if brand.startswith("Apple ") else ""


def cards() -> list[int]:
    """Return the bytes of each NVIDIA or AMD card, the largest first."""
    amd = map(_read, SYS.glob("class/drm/card*/device/mem_info_vram_total"))
    nvidia = output_of("nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits")
    sizes = [int(size) for size in amd if size.isdigit()]
    sizes += [int(line) * MIB for line in nvidia.splitlines() if line.strip().isdigit()]
    return sorted(sizes, reverse=True)


def nvidia_bandwidth() -> float | None:
    """Return the GB/s of the slowest NVIDIA card. Its memory moves two bus widths in a cycle."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError, ValueError):
        pynvml.nvmlInit()
        megabits = min(
            pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_MEM)
            * pynvml.nvmlDeviceGetMemoryBusWidth(card)
            for card in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        )
        return round(2 * megabits / 8e3) or None
    return None


def readahead(path: Path) -> int | None:
    """Return the bytes that the kernel reads around a page fault in a file."""
    device = path.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}" if hasattr(os, "major") else ""
    block = (SYS / "dev" / "block" / number).resolve()  # A partition has its drive's setting.
    folders = (SYS / "class" / "bdi" / number, block.parent / "queue")
    sizes = (_read(folder / "read_ahead_kb") for folder in folders)
    return next((int(size) * KIB for size in sizes if size.isdigit()), None)


def storage_class(path: Path) -> str | None:
    """Name the drive under a path: nvme, sata, hdd or nfs. A virtual disk gives None."""
    real, mount_point, file_system, source = path.resolve(), "", "", ""
    for line in _read(PROC / "self" / "mountinfo").splitlines():
        own, _, shared = (part.split() for part in line.partition(" - "))
        point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), own[4])
        if real.is_relative_to(point) and len(point) >= len(mount_point) and len(shared) > 1:
            mount_point, file_system, source = point, shared[0], shared[1]
    if _NETWORK.fullmatch(file_system):
        return "nfs"
    return _drive_class(Path(source).resolve().name) if source.startswith("/dev/") else None


def _drive_class(name: str) -> str | None:
    device = (SYS / "class" / "block" / name).resolve()
    if under := sorted(device.glob("slaves/*")):  # LVM, encryption or RAID
        return _drive_class(under[0].name)
    if name.startswith("nvme"):
        return "nvme"
    rotational = _read(device / "queue/rotational") or _read(device.parent / "queue/rotational")
    return {"0": "sata", "1": "hdd"}.get(rotational) if name.startswith(("sd", "mmc")) else None
