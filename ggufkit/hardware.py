"""What this machine has: RAM, a GPU, and the kind of drive under a file."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

from ggufkit.units import MIB

PROC, SYS = Path("/proc"), Path("/sys")
_NETWORK = re.compile(r"nfs\d?|cifs|smb\d?|9p|ceph|lustre|afs|fuse\.(sshfs|rclone|glusterfs|s3fs)")
_NVIDIA = ("nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits")


def _text(path: Path) -> str:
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
    root = SYS / "fs" / "cgroup"
    own = root / _text(PROC / "self" / "cgroup").rpartition("::/")[2]
    files = [folder / "memory.max" for folder in (own, *own.parents) if folder.is_relative_to(root)]
    limits = map(_text, [*files, root / "memory" / "memory.limit_in_bytes"])
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])


def vram() -> int:
    """Of the largest NVIDIA or AMD card; 0 if there is none."""
    files = SYS.glob("class/drm/card*/device/mem_info_vram_total")
    sizes = [int(size) for size in map(_text, files) if size.isdigit()]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.run(_NVIDIA, capture_output=True, text=True, timeout=10, check=True)
        sizes += [int(word) * MIB for word in answer.stdout.split() if word.isdigit()]
    return max(sizes, default=0)


def storage_class(path: Path) -> str | None:
    """nvme, sata, hdd or nfs; None where the system does not say, as for a virtual disk."""
    real, found = path.resolve(), ("", "", "")
    for line in _text(PROC / "self" / "mountinfo").splitlines():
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
    rotational = _text(device / "queue/rotational") or _text(device.parent / "queue/rotational")
    return {"0": "sata", "1": "hdd"}.get(rotational) if name.startswith(("sd", "mmc")) else None
