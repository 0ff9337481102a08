import platform
from pathlib import Path

import pynvml
import pytest

from ggufkit import hardware
from ggufkit.llamacpp.programs import find_installation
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


def found(*options):
    machine = run_json("plan", *options)["machine"]
    sizes = [size / GIB for size in machine["cards"] or [machine["vram"]]]
    return sizes, machine["unified"], machine["layout"]["ram_gb_s"], machine["layout"]["vram_gb_s"]


def server_that_sees(*devices):
    lines = (f"echo '  {name} ({mib} MiB, {mib} MiB free)'" for name, mib in devices)
    return "\n".join(["echo --ctx-size --list-devices", "echo Available devices:", *lines])


def test_with_no_flags_it_reads_this_machine():
    machine = run_json("plan")["machine"]
    assert (machine["ram"], machine["vram"], machine["layout"]["name"]) == (48 * GIB, 0, "nfs")


def test_every_card_of_the_drivers_counts_but_an_integrated_ones_share(install):
    put("sys/class/drm/card0/device/mem_info_vram_total", f"{8 * GIB}\n")
    put("sys/class/drm/card1/device/mem_info_vram_total", f"{GIB // 2}\n")
    install("nvidia-smi", "echo 6144; echo 24576")
    assert found() == ([24, 8, 6], False, 50, 400)
    assert found("--vram-gib", 0)[0] == [0]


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


def test_the_installed_llama_cpp_says_which_gpus_count(install):
    devices = (
        ("Vulkan0: Intel(R) UHD Graphics 770 (ADL-S GT1)", 24576),
        ("Vulkan1: Arc B580", 12288),
    )
    install("llama-server", server_that_sees(*devices))
    assert found()[:2] == ([12], False)


def test_a_process_that_plans_again_sees_what_has_changed_since(install):
    install("llama-server", server_that_sees())
    assert found()[0] == [0]
    install("llama-server", server_that_sees(("CUDA0: NVIDIA GeForce RTX 4090", 24576)))
    assert found()[0] == [24]


def test_a_gpu_that_the_installed_llama_cpp_cannot_use_is_left_out_with_a_warning(install):
    install("nvidia-smi", "echo 24576")
    install("llama-server", server_that_sees())
    assert found()[0] == [0] and "cannot use this machine's GPU (24.0 GiB)" in run("plan").stderr


@pytest.mark.parametrize(
    ("name", "integrated"),
    [
        ("Intel(R) Iris(R) Xe Graphics (TGL GT2)", True),
        ("Intel(R) Arc(tm) Graphics (MTL)", True),
        ("Intel(R) Arc(TM) 140V GPU (16GB)", True),
        ("AMD Radeon Graphics (RADV GFX1151)", True),
        ("AMD Radeon 780M Graphics", True),
        ("Radeon 8060S Graphics", True),
        ("NVIDIA GB10", True),
        ("Intel(R) Arc(tm) A770 Graphics (DG2)", False),
        ("AMD Radeon RX 7900 XTX (RADV NAVI31)", False),
        ("AMD Radeon RX 6800M", False),
        ("NVIDIA GeForce RTX 4090", False),
    ],
)
def test_integrated_gpus_are_known_by_name(install, name, integrated):
    install("llama-server", server_that_sees((f"Vulkan0: {name}", 1024)))
    assert find_installation().devices() == [(GIB, integrated)]
