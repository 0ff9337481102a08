"""What this machine has: RAM, and the kind of drive under a file."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ggufkit.units import KIB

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
