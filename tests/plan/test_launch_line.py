import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ggufkit
from ggufkit.llamacpp.server import SLOTS, server_limits
from ggufkit.units import GIB, MIB
from tests.helpers import run

OLD = "-c, --ctx-size N; -ngl N; --n-cpu-moe N; --no-repack"


def lines(model, ram, vram):
    advice = ggufkit.advise(model, ram_gib=ram, vram_gib=vram, layout="hdd")
    commands = [advice.launch, *(words for each in advice.remedies for words in each.commands)]
    return [shlex.join(words) for words in commands if "-c" in words]


@pytest.mark.parametrize(
    "vram", [8, *(pytest.param(n, marks=pytest.mark.long) for n in (0, "24,12"))]
)
def test_layers_are_left_to_llama_cpp_whatever_gpu_was_seen(qwen, vram):
    found = lines(qwen, 32, vram)
    assert len(found) > 1 and not any("-ngl" in line or "-moe" in line for line in found)


def test_a_build_that_cannot_fit_layers_is_told_them_and_gets_only_flags_that_it_has(qwen, install):
    install("llama-server", f"echo '{OLD}'")
    line = "llama-server -m qwen.gguf -c 8192 -ngl 49 --n-cpu-moe 36 --no-repack"
    assert lines(qwen, 32, 24)[0] == line
    assert lines(qwen, 88, 0) == ["llama-server -m qwen.gguf -c 8192"]


def test_pin_names_the_layers_since_it_holds_the_other_experts(qwen):
    launch = shlex.join(ggufkit.hot_set(qwen, ram_gib=32, vram_gib=24).launch)
    assert "-ngl 49 --n-cpu-moe 36 --load-mode mmap --no-repack" in launch


def test_the_one_program_of_the_installer_is_named_in_every_line(model, install):
    install("llama", f"[ \"$1\" = serve ] && echo '{OLD}'")
    assert lines(model, 8, 0)[0].startswith("llama serve -m model.gguf")
    assert "llama serve -m" in run("split", model, "--ram-gib", 8).stdout
    assert "llama serve -m" in run("repack", model, "--set", "general.name=x").stdout


def test_the_installed_program_is_asked_for_its_flags_once(model, install):
    install("llama", f"echo \"$*\" >> asked; echo '{OLD}'")
    run("split", model, "--ram-gib", 8, "--dry-run")
    run("plan", model, "--ram-gib", 8, "--vram-gib", 0)
    assert Path("asked").read_text() == "serve --help\n"


def test_another_program_called_llama_is_passed_over(model, install):
    install("llama", "echo 'usage: llama stack --help'")
    assert lines(model, 8, 0)[0].startswith("llama-server -m")


def test_the_servers_caches_are_held_to_what_is_spare(qwen):
    small, large = (ggufkit.advise(qwen, ram_gib=ram, vram_gib=0) for ram in (32, 256))
    server = small.placement.server
    assert GIB < server.size <= small.placement.ram["reserve"] / 2 + small.placement.ram["unused"]
    limits = f"--ctx-checkpoints {server.checkpoints} --cache-ram {server.prompt_cache_mib}"
    assert shlex.join(small.launch).endswith(limits) and "--cache-ram" not in large.launch


@given(*[st.integers(0, 20 * GIB), st.integers(0, GIB), st.integers(0, 300 * MIB)])
def test_slots_checkpoints_and_prompts_together_stay_in_their_room(room, more_slots, checkpoint):
    server = server_limits(room, more_slots, checkpoint)
    taken = server.slots * server.checkpoints * checkpoint + server.prompt_cache_mib * MIB
    assert taken + more_slots * (server.slots == SLOTS) == server.size <= room
