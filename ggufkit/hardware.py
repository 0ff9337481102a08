"""Detecting this computer's RAM, GPUs and drives."""

import contextlib
import os
import platform
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ggufkit.units import KIB, MIB

PROC, SYS, UDEV = Path("/proc"), Path("/sys"), Path("/run/udev")
_CGROUPS = (  # For cgroup v2 and v1: controller, limit file, usage file, key prefix in memory.stat.
    ("", "memory.max", "memory.current", ""),
    ("", "memory.high", "memory.current", ""),  # Beyond this one, a process is stalled.
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_NETWORK_FS = r"nfs\d?|cifs|smb\d?|9p|ceph|lustre|afs|fuse\.(sshfs|rclone|glusterfs|s3fs)"
_MEMORY_CHANNEL = re.compile(r"(?:(?:P|CPU|Node|Controller) ?\d+\W*)?Channel ?\w", re.I)
_DESKTOP_BUS_BITS = 128  # the memory bus width assumed at most, if no channel is named


def output_of(*command: str) -> str:
    """Run a command and return its stdout, or "" if it cannot be run or times out."""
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
    """Yield the memory limit and usage, less page cache, of each cgroup containing this process."""
    membership = _read(PROC / "self" / "cgroup")
    for controller, limit_file, usage_file, prefix in _CGROUPS:
        root = SYS / "fs" / "cgroup" / controller
        group = re.search(rf"^\d+:{controller}:/(.*)", membership, re.M)
        innermost = root / (group[1] if group else "")
        for folder in (innermost, *innermost.parents):
            if folder.is_relative_to(root) and (limit := _read(folder / limit_file)).isdigit():
                statistics = _read(folder / "memory.stat")
                cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", statistics, re.M)
                yield int(limit), int(_read(folder / usage_file) or 0) - sum(map(int, cached))


def cores() -> int | None:
    """Return the physical cores that this process may use. llama.cpp runs a thread on each."""
    import psutil

    physical = psutil.cpu_count(logical=False)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else physical
    return min(physical, allowed) if physical and allowed else None


def ram_bandwidth() -> float | None:
    """Estimate the RAM's bandwidth in GB/s, from the firmware's list of memory modules."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    listed = _read(UDEV / "data" / "+dmi:id")  # A virtual machine lists none.
    for number, key, value in re.findall(r"^E:MEMORY_DEVICE_(\d+)_(\w+)=(.*)", listed, re.M):
        modules[number][key] = value
    speeds, channel_bits, unnamed_bits = [], {}, 0
    for module in modules.values():
        speed, bits = module.get("CONFIGURED_SPEED_MTS", ""), module.get("DATA_WIDTH", "64")
        if speed.isdigit() and bits.isdigit() and "SIZE" in module:
            speeds.append(int(speed))
            locator = f"{module.get('LOCATOR')} {module.get('BANK_LOCATOR')}"
            if name := _MEMORY_CHANNEL.search(locator):
                channel_bits[name[0]] = int(bits)  # Modules on one channel share its bandwidth.
            else:
                unnamed_bits += int(bits)
    width = sum(channel_bits.values()) or min(unnamed_bits, _DESKTOP_BUS_BITS)
    return round(min(speeds, default=0) * width / 8e3, 1) or None


def apple_chip() -> str:
    """Return the name of this Mac's Apple chip, such as "M2 Pro", or "" on any other machine."""
    is_mac = platform.system() == "Darwin"
    brand = output_of("sysctl", "-n", "machdep.cpu.brand_string").strip() if is_mac else ""
    return brand.removeprefix("Apple ") if brand.startswith("Apple ") else ""


def gpu_sizes() -> list[int]:
    """Return the memory in bytes of each AMD GPU and each visible NVIDIA one, largest first."""
    amd = map(_read, SYS.glob("class/drm/card*/device/mem_info_vram_total"))
    query = ("--query-gpu=memory.total,uuid", "--format=csv,noheader,nounits")
    nvidia = [line.partition(",") for line in output_of("nvidia-smi", *query).splitlines()]
    visible = _visible_to_cuda([uuid.strip() for _, _, uuid in nvidia])
    sizes = [int(size) for size in amd if size.isdigit()]
    sizes += [int(mib) * MIB for mib in (nvidia[i][0].strip() for i in visible) if mib.isdigit()]
    return sorted(sizes, reverse=True)


def _visible_to_cuda(uuids: list[str]) -> set[int]:
    """Return the places in `uuids` of the cards that CUDA_VISIBLE_DEVICES leaves.

    The driver's tools ignore that variable. It lists cards by number or by the start of a UUID, and
    CUDA stops at the first entry that names none. The numbers are taken to be nvidia-smi's.
    """
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return set(range(len(uuids)))
    visible = set()
    for name in map(str.strip, listed.split(",")):
        named = [i for i, uuid in enumerate(uuids) if name == str(i) or uuid.startswith(name)]
        if not name or len(named) != 1:
            break
        visible.add(named[0])
    return visible


def nvidia_bandwidth() -> float | None:
    """Return the memory bandwidth in GB/s of the slowest NVIDIA GPU, or None if there is none."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError, ValueError):
        pynvml.nvmlInit()
        megabits = min(
            pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_MEM)
            * pynvml.nvmlDeviceGetMemoryBusWidth(card)
            for card in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        )
        return round(2 * megabits / 8e3) or None  # The memory makes two transfers per cycle.
    return None


def readahead(path: Path) -> int | None:
    """Return the kernel's read-ahead size in bytes for the drive that holds `path`, if known."""
    device = path.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}" if hasattr(os, "major") else ""
    block = (SYS / "dev" / "block" / number).resolve()  # A partition has its drive's setting.
    folders = (SYS / "class" / "bdi" / number, block.parent / "queue")
    sizes = (_read(folder / "read_ahead_kb") for folder in folders)
    return next((int(size) * KIB for size in sizes if size.isdigit()), None)


def storage_class(path: Path) -> str | None:
    """Return the type of drive that holds `path`: nvme, sata, hdd, nfs, or None if unknown.

    A virtual disk counts as unknown.
    """
    if sys.platform == "win32":
        from ggufkit import windows

        return "nfs" if windows.is_on_network(path) else None
    real, mount_point, file_system, source = path.resolve(), "", "", ""
    for line in _read(PROC / "self" / "mountinfo").splitlines():
        # "ID PARENT DEVICE ROOT MOUNT_POINT ... - FILE_SYSTEM SOURCE ...", with octal escapes.
        mount, _, details = (part.split() for part in line.partition(" - "))
        point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), mount[4])
        if real.is_relative_to(point) and len(point) >= len(mount_point) and len(details) > 1:
            mount_point, file_system, source = point, details[0], details[1]
    if re.fullmatch(_NETWORK_FS, file_system):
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
