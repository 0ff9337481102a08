import mmap
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import ggufkit
from ggufkit import hardware, system
from ggufkit.container.files import File
from ggufkit.container.model import open_model
from tests.helpers import cluster, imatrix_for, moe_model, refusal, run, run_json

MACHINE = ("--ram-gib", 0.004, "--reserve-gib", 0, "--ctx", 16)
_MADV_PAGEOUT = 21
_TRIES = 40


@pytest.fixture
def shards():
    """Experts 5 and 2 of each layer are hot. The pinned set is within the usual 8 MiB limit."""
    model = moe_model(widths=(64,) * 8)
    counts = [1, 1, 8000, 1, 1, 9000, 1, 1]
    run("split", model, "--imatrix", imatrix_for(model, counts=counts), *MACHINE, "-o", "m.gguf")
    return open_model(min(Path().glob("m-*.gguf")))


def evict(model, locked=frozenset()):
    """Press on the page cache, with the files mapped as a runtime maps them, until no expert is
    left but the `locked` ones. The kernel passes over pages that are busy, so one try may not do.
    Return the experts that are resident in the end."""
    for _ in range(_TRIES):
        for shard in model.shards:
            with File(shard.path) as file:
                with mmap.mmap(file.fd, 0, prot=mmap.PROT_READ) as mapping:
                    mapping[:: mmap.PAGESIZE]
                    mapping.madvise(_MADV_PAGEOUT)
                system.evict_from_page_cache(file.fd, 0, file.size)
        if (left := resident_experts(model)) <= locked:
            break
        time.sleep(0.05)
    return left


def require_eviction(model):
    if evict(model):
        pytest.skip("the temporary folder's file system does not give up its pages")


def resident_experts(model):
    found = set()
    for tensor in model.shards[2].tensors:
        with File(tensor.path) as file:
            slab = tensor.nbytes // 8
            for expert in range(8):
                if system.resident_bytes(file.fd, tensor.offset + expert * slab, slab) == slab:
                    found.add((int(tensor.name.split(".")[1]), expert))
    return found


def planned_experts(hot):
    return {divmod(pair, 8) for pair in hot.placement.hot_experts.tolist()}


@pytest.mark.posix
def test_pinned_ranges_are_locked_and_survive_an_eviction_that_removes_the_others(shards):
    hot = ggufkit.hot_set(shards)
    assert planned_experts(hot) >= {(layer, expert) for layer in range(8) for expert in (2, 5)}
    assert hot.size <= hot.placement.ram["dense"] + hot.placement.ram["experts"]
    require_eviction(shards)
    command = [sys.executable, "-m", "ggufkit", "pin", shards.path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("Pinned") for line in process.stdout)
            status = Path(f"/proc/{process.pid}/status").read_text()
            assert int(re.search(r"VmLck:\s+(\d+)", status)[1]) * 1024 == hot.size
            assert evict(shards, planned_experts(hot)) == planned_experts(hot)
            groups = run_json("pin", shards.path, "--status")["groups"]
            assert groups["dense"]["resident"] == groups["dense"]["size"]
            assert 0.25 <= groups["experts"]["resident"] / groups["experts"]["size"] < 0.6
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
    assert not evict(shards)


@pytest.mark.posix
def test_warming_reads_the_hot_set_and_locks_nothing(shards):
    hot = ggufkit.hot_set(shards)
    for _ in range(_TRIES):  # Pages that are not locked may be reclaimed at any moment.
        require_eviction(shards)
        hot.warm()
        if (found := resident_experts(shards)) >= planned_experts(hot):
            break
    assert found == planned_experts(hot)
    assert "into the page cache" in run("pin", shards.path, "--warm").stdout
    assert "blk.0.ffn_up_exps.weight" in run("pin", shards.path, "--status", "--tensors").stdout
    assert not evict(shards)


def test_a_file_that_was_never_split_is_planned_on_the_spot_less_what_the_gpu_holds():
    model = moe_model()
    assert "holds no plan" in refusal("pin", model)
    whole = ggufkit.hot_set(model, ram_gib=1, reserve_gib=0)
    assert whole.size >= model.stat().st_size - mmap.PAGESIZE and "--no-repack" in whole.launch
    assert ggufkit.hot_set(model, ram_gib=1, reserve_gib=0, vram_gib=8).size <= 5 * mmap.PAGESIZE


@pytest.mark.posix
def test_a_paged_table_is_left_to_the_bridge(model):
    paged = cluster(model)
    assert {each.path for each in ggufkit.hot_set(paged, ram_gib=8).ranges} == {paged}
    assert run_json("pin", paged, "--status")["groups"]["table"]["size"] > 10**7


@pytest.mark.posix
def test_a_memlock_limit_that_is_too_low_is_explained(shards):
    script = (
        "import os, resource, sys, ggufkit; hot = ggufkit.hot_set(sys.argv[1]); "
        "import ctypes, psutil; resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536)); "
        "os.getuid() or os.setuid(65534); hot.pinned().__enter__()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, shards.path], capture_output=True, text=True
    )
    assert "the memlock limit allows 64.0 KiB" in done.stderr and "--warm" in done.stderr


def test_a_plan_for_a_larger_machine_is_refused(shards, monkeypatch):
    monkeypatch.setattr(hardware, "ram", lambda: 1 << 20)
    assert "this machine has 1.0 MiB" in refusal("pin", shards.path, "--warm")
