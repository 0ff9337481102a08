import platform
from pathlib import Path

import pynvml
import pytest

from ggufkit import hardware
from ggufkit.units import GIB
from tests.helpers import put, run, run_json


@pytest.fixture(autouse=True)
def made_up_machine(monkeypatch, install, toy):
    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(hardware, "ram", lambda: 48 * GIB)
    monkeypatch.setattr(hardware, "storage_class", lambda path: "nfs")
    monkeypatch.setattr(hardware, "SYS", Path("sys"))
    monkeypatch.setattr(hardware, "UDEV", Path("udev"))
    monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def found(*options):
    machine = run_json("plan", *options)["machine"]
    sizes = [size / GIB for size in machine["cards"] or [machine["vram"]]]
    return sizes, machine["unified"], machine["layout"]["ram_gb_s"], machine["layout"]["vram_gb_s"]


def server_that_sees(*devices, uses=None, types=None):
    """A script that answers as llama.cpp does, and with `types` as the bridge in it does."""
    names = [name.partition(":")[0] for name, _ in devices]
    lines = ["echo --ctx-size --list-devices", "echo Available devices:", "echo loaded meta data"]
    lines += [f"echo '  {name} ({mib} MiB, {mib} MiB free)'" for name, mib in devices]
    lines += [f"echo 'using device {name} (a) (b) - 1 MiB free'" for name in uses or names]
    report = '>> "${GGUFKIT_SURVEY:-/dev/null}"'
    lines += [
        f"echo device {kind} {name} {report}"
        for kind, name in zip(types or (), names, strict=False)
    ]
    return "\n".join(lines)


def test_with_no_flags_it_reads_this_machine():
    machine = run_json("plan")["machine"]
    assert (machine["ram"], machine["vram"], machine["layout"]["name"]) == (48 * GIB, 0, "nfs")


def test_every_card_of_the_drivers_counts_but_an_integrated_ones_share(install):
    put("sys/class/drm/card0/device/mem_info_vram_total", f"{8 * GIB}\n")
    put("sys/class/drm/card1/device/mem_info_vram_total", f"{GIB // 2}\n")
    install("nvidia-smi", "echo 6144; echo 24576")
    assert found() == ([24, 8, 6], False, 50, 400)
    assert found("--vram-gib", 0)[0] == [0]


@pytest.mark.parametrize(
    ("visible", "sizes"),
    [("", [0]), ("-1", [0]), ("0", [6]), ("1,0", [24, 6]), ("GPU-b", [24]), ("0,7,1", [6])],
)
def test_a_card_that_is_hidden_from_cuda_does_not_count(install, monkeypatch, visible, sizes):
    install("nvidia-smi", "echo 6144, GPU-a1; echo 24576, GPU-b2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert found()[0] == sizes


def test_a_hidden_card_is_not_blamed_on_the_build(install, monkeypatch):
    install("nvidia-smi", "echo 24576, GPU-a1")
    install("llama-server", server_that_sees())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "does not use" not in run("plan").stderr


def test_an_nvidia_cards_bandwidth_comes_from_its_clock_and_its_bus(install, monkeypatch):
    install("nvidia-smi", "echo 24576")
    answers = {"Init": None, "DeviceGetCount": 1, "DeviceGetHandleByIndex": "an RTX 4090"}
    answers |= {"DeviceGetMaxClockInfo": 10501, "DeviceGetMemoryBusWidth": 384}
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)
    assert (found()[3], found("--vram-gb-s", 5)[3], found("--vram-gib", 8)[3]) == (1008, 5, 400)


def test_a_mac_has_its_chips_bandwidth_and_a_gpu_in_its_ram(install, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    install("sysctl", "echo Apple M2 Pro")
    assert found() == ([36], True, 200, 200)
    install(
        "llama-server", server_that_sees(("MTL0: Apple M2 Pro", 40960), ("BLAS: Accelerate", 0))
    )
    assert found() == ([40], True, 200, 200)
    assert found("--ram-gib", 24) == ([16], True, 200, 200)


@pytest.mark.parametrize(
    ("devices", "types", "expected"),
    [
        ({"Vulkan0: RX 7900": 24576, "Vulkan1: AMD Ryzen 7 9800X3D": 32990}, (1, 2), ([24], False)),
        ({"CUDA0: RTX 4090": 24576, "Vulkan0: RTX 4090": 24576}, (1, 1), ([24], False)),
        ({"Vulkan0: AMD Radeon Graphics (RADV GFX1201)": 16384}, (1,), ([16], False)),
        ({"CUDA0: NVIDIA GeForce": 16384}, (2,), ([16], True)),
    ],
    ids=["an integrated one too", "one card twice", "a discrete one", "an integrated one"],
)
def test_llama_cpp_says_which_gpus_count_and_of_what_type(install, devices, types, expected):
    first = next(iter(devices)).partition(":")[0]
    install("llama-server", server_that_sees(*devices.items(), uses=[first], types=types))
    assert found()[:2] == expected


def test_a_gpu_of_unknown_type_is_a_card_only_if_a_driver_knows_it(install):
    install("llama-server", server_that_sees(("CUDA0: A", 24080)))
    assert found()[1]
    install("nvidia-smi", "echo 24564")
    assert not found()[1]


def test_a_process_that_plans_again_sees_what_has_changed_since(install):
    install("llama-server", server_that_sees())
    assert found()[0] == [0]
    install("llama-server", server_that_sees(("CUDA0: NVIDIA GeForce RTX 4090", 24576)))
    assert found()[0] == [24]


def test_a_gpu_that_the_installed_llama_cpp_cannot_use_is_left_out_with_a_warning(install):
    install("nvidia-smi", "echo 24576")
    install("llama-server", server_that_sees())
    assert found()[0] == [0] and "does not use this machine's GPU (24.0 GiB)" in run("plan").stderr
