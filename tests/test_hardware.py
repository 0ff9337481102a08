import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from ggufkit import hardware
from ggufkit.units import GIB, MIB
from tests.helpers import put

MOUNTS = r"""1 0 8:2 / / rw - ext4 /dev/sda2 rw
2 1 0:9 / /my\040share rw shared:1 - nfs4 server:/export rw
3 1 259:1 / /fast rw - btrfs /dev/nvme0n1p1 rw
4 1 253:0 / /fast/vault rw - xfs /dev/dm-0 rw
5 1 254:0 / /virtual rw - ext4 /dev/vda rw
"""


@pytest.fixture(autouse=True)
def made_up_system(monkeypatch):
    monkeypatch.setattr(hardware, "PROC", Path("proc"))
    monkeypatch.setattr(hardware, "SYS", Path("sys"))
    monkeypatch.setattr(hardware, "UDEV", Path("udev"))


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("", "hdd"),
        ("/my share", "nfs"),
        ("/fast", "nvme"),
        ("/fast/vault", "sata"),
        ("/virtual", None),
    ],
)
def test_the_drive_under_a_file_is_found(folder, expected):
    put("proc/self/mountinfo", MOUNTS)
    for name, rotational in {"sda": "1", "sdb": "0", "vda": "1"}.items():
        put(f"sys/class/block/{name}/queue/rotational", rotational)
    put("sys/class/block/sda/sda2/partition", "2")
    Path("sys/class/block/sda2").symlink_to("sda/sda2")
    put("sys/class/block/dm-0/slaves/sdb", "")
    assert hardware.storage_class(Path(f"{folder}/model.gguf")) == expected


def test_a_containers_limit_caps_ram():
    assert hardware.ram() > GIB
    put("proc/self/cgroup", "0::/a/b\n")
    put("sys/fs/cgroup/a/b/memory.max", "max\n")
    put("sys/fs/cgroup/a/memory.max", f"{GIB}\n")
    assert hardware.ram() == GIB


def test_available_memory_is_the_kernels_figure_within_a_containers_limit(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=4 * MIB))
    assert hardware.available_ram() == 4 * MIB
    put("sys/fs/cgroup/memory.max", f"{8 * MIB}\n")
    put("sys/fs/cgroup/memory.current", f"{7 * MIB}\n")
    put("sys/fs/cgroup/memory.stat", f"inactive_file {MIB}\n")
    assert hardware.available_ram() == 2 * MIB


def test_a_system_with_no_figures_of_its_memory_gives_none(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", Path("proc/meminfo").read_text)
    assert hardware.available_ram() is None and hardware.ram() is None


@pytest.mark.posix
def test_the_readahead_under_a_file_is_its_devices_or_for_a_partition_the_drives():
    device = Path().stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    assert hardware.readahead(Path()) is None
    put("sys/dev/block/sda/sda2/partition", "2")
    put("sys/dev/block/sda/queue/read_ahead_kb", "4096\n")
    Path("sys/dev/block", number).symlink_to("sda/sda2")
    assert hardware.readahead(Path()) == 4 * MIB
    put(f"sys/class/bdi/{number}/read_ahead_kb", "1024\n")
    assert hardware.readahead(Path()) == MIB


@pytest.mark.parametrize(
    ("places", "bits", "expected"),
    [
        ([], 64, None),
        (["P0 CHANNEL A", "P0 CHANNEL A"], 64, 38.4),
        (["P0 CHANNEL A", "P0 CHANNEL A", "P0 CHANNEL B", "P0 CHANNEL B"], 64, 76.8),
        ([f"P0 CHANNEL {name}" for name in "ABCDEFGH"], 64, 307.2),
        ([f"Controller{i}-Channel{name}" for i in (0, 1) for name in "ABCD"], 16, 76.8),
        (["BANK 0"], 64, 38.4),
        (["BANK 0", "BANK 1", "BANK 2", "BANK 3"], 64, 76.8),
    ],
)
def test_the_bandwidth_of_ram_is_that_of_its_channels(places, bits, expected):
    lines = ["E:MEMORY_DEVICE_99_PRESENT=0", "E:MEMORY_DEVICE_99_BANK_LOCATOR=P0 CHANNEL Z"]
    for i, place in enumerate(places):
        facts = {
            "SIZE": GIB,
            "BANK_LOCATOR": place,
            "DATA_WIDTH": bits,
            "CONFIGURED_SPEED_MTS": 4800,
        }
        lines += [f"E:MEMORY_DEVICE_{i}_{key}={value}" for key, value in facts.items()]
    put("udev/data/+dmi:id", "\n".join(lines))
    assert hardware.ram_bandwidth() == expected
