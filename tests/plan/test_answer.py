"""The first lines of a plan, the forecasts in them, and the machines that have names."""

import re
from pathlib import Path

import pytest

import ggufkit
from ggufkit import shell
from ggufkit.container.metadata import text, u32
from ggufkit.presets import machine_presets
from ggufkit.units import GIB
from tests.helpers import (
    cluster,
    dense_parts,
    floats,
    refusal,
    run,
    run_json,
    with_changes,
    write_gguf,
)

SMALL = ("--ram-gib", 32, "--vram-gib", 0, "--layout", "nvme")
ANSWER = r"(.*): about [\d.,]+ tokens per second, and [\d.]+ \w+ for a prompt of 8,000 tokens\."


def forecast(model, *options):
    return run_json("plan", model, "--layout", "nvme", *options)["answer"]["forecast"]


def test_the_first_line_says_what_to_do_and_how_fast_and_the_second_how(qwen):
    for ram, summary, program in (
        (32, "Stream the experts", "ggufkit"),
        (128, "Run it as it is", "llama-server"),
    ):
        options = (*SMALL[2:], "--ram-gib", ram)
        first, second, *_ = run("plan", qwen, *options).stdout.splitlines()
        answer = run_json("plan", qwen, *options)["answer"]
        assert re.fullmatch(ANSWER, first)[1] == answer["summary"] == summary
        assert [shell.split(second)] == answer["commands"] and second.split()[0] == program
        low, high = answer["forecast"]["range"]
        assert low < answer["forecast"]["expected"] < high


def test_remedies_stand_in_the_order_of_their_gains_exact_ones_first(qwen):
    printed = run("plan", qwen, "--ram-gib", 64, "--vram-gib", 24, "--layout", "hdd").stdout
    _, exact, lossy = re.split(r"^(?:Exact|Lossy) remedies.*", printed, flags=re.M)
    for part in (exact, lossy):
        gains = [float(gain) for gain in re.findall(r"^ +([\d.]+)x ", part, re.M)]
        assert gains and gains == sorted(gains, reverse=True)
    assert "Nothing" not in run("plan", qwen, *SMALL[2:], "--ram-gib", 200).stdout


def test_few_cores_slow_decoding_and_more_speed_up_only_prompts(qwen):
    two, sixteen, many = (
        forecast(qwen, "--ram-gib", 200, "--vram-gib", 0, "--cores", n) for n in (2, 16, 32)
    )
    assert two["expected"] < 0.7 * sixteen["expected"] and sixteen["expected"] == many["expected"]
    assert sixteen["prompt_seconds"] == pytest.approx(2 * many["prompt_seconds"])


def test_on_a_fast_gpu_the_number_of_tensors_limits_decoding(qwen):
    slow, fast, faster = (
        forecast(qwen, "--ram-gib", 200, "--vram-gib", 200, "--vram-gb-s", rate)["expected"]
        for rate in (100, 10_000, 1_000_000)
    )
    assert 10 * slow < fast < faster < 1.5 * fast < 500


def test_a_prompt_reads_nearly_every_cold_expert_for_each_batch(qwen):
    plan = run_json("plan", qwen, *SMALL, "--cores", 999)["streaming"]
    seconds_a_pass = plan["bytes"]["experts"]["storage"] / 3e9
    assert plan["forecast"]["prompt_seconds"] == pytest.approx(8000 / 512 * seconds_a_pass, rel=0.1)


@pytest.mark.parametrize("name", machine_presets())
def test_every_machine_gives_a_plan_for_its_own_system(toy, name):
    machine, preset = ggufkit.advise(toy, machine=name).placement.machine, machine_presets()[name]
    assert (machine.ram, machine.system) == (preset["ram_gib"] * GIB, preset["system"])
    assert machine.gpus and machine.layout.vram_gb_s == preset.get("vram_gb_s", preset["ram_gb_s"])


def test_other_options_override_a_machine_and_an_unknown_one_is_refused(toy):
    def machine(*options):
        found = run_json("plan", toy, "--machine", *options)["machine"]
        return found["ram"] / GIB, found["vram"] / GIB, found["layout"]["vram_gb_s"]

    assert machine("RTX 5090") == (32, 32, 1792) and machine("m4-max") == (36, 27, 410)
    assert machine("rtx-5090", "--ram-gib", 96, "--vram-gib", 0) == (96, 0, 400)
    assert machine("m4-max", "--ram-gib", 128, "--ram-gb-s", 546) == (128, 96, 546)
    assert "strix-halo" in refusal("plan", toy, "--machine", "abacus")


def test_a_machine_stands_for_its_options_in_every_command(model):
    options = ("--ram-gib", 32, "--vram-gib", 12, "--ram-gb-s", 80, "--vram-gb-s", 360)
    for command in ("split", "quantize"):
        run(command, model, "--machine", "rtx-3060", "-o", f"{command}-a/m.gguf")
        run(command, model, *options, "--system", "windows", "-o", f"{command}-b/m.gguf")
        a, b = (min(Path(f"{command}-{side}").glob("*.gguf")).read_bytes() for side in "ab")
        assert a == b
    assert ggufkit.hot_set(model, machine="m1").placement.machine.unified


@pytest.mark.parametrize("mac", [("--machine", "m2-max"), ("--ram-gib", 32, "--unified")], ids=str)
def test_nothing_that_needs_the_bridge_is_recommended_for_a_mac(qwen, mac):
    plan = run_json("plan", qwen, *mac, "--layout", "hdd")
    commands = [c for each in (plan["answer"], *plan["remedies"]) for c in each["commands"]]
    assert commands and not plan["streaming"] and plan["machine"]["layout"]["ram_gb_s"] >= 120
    assert not {"exec", "--cluster-ngrams", "trellis2", "iq3"} & {w for c in commands for w in c}
    assert "ggufkit exec" not in run("split", qwen, *mac, "--dry-run").stdout


def test_a_paged_model_on_a_mac_is_to_be_restored(toy):
    answer = run_json("plan", cluster(toy), "--machine", "m1")["answer"]
    assert answer["commands"] == [["ggufkit", "restore", "out.gguf"]] and not answer["forecast"]


def test_a_projector_beside_the_model_is_counted_and_loaded():
    model = with_changes(dense_parts(), {"general.name": text("a")}, path="m.gguf")
    alone = run_json("plan", model, *SMALL)
    keys = {"general.architecture": text("clip"), "general.type": text("mmproj")}
    keys |= {"general.name": text("a"), "clip.vision.projection_dim": u32(32)}
    write_gguf("mmproj-m.gguf", keys, {"mm.weight": floats([[0] * 32] * 8)})
    plan = run_json("plan", model, *SMALL)
    assert plan["ram"]["reserve"] - alone["ram"]["reserve"] == GIB // 2 + 1024
    assert plan["answer"]["commands"][0][-2:] == ["--mmproj", "mmproj-m.gguf"]


def test_a_folder_is_ranked_even_if_one_model_was_made_of_the_other():
    source = with_changes(dense_parts(), path="m-F32.gguf")
    run("quantize", source, "Q8_0", "-o", "m-Q8_0.gguf")
    assert len(run_json("plan", ".", *SMALL)["ranking"]) == 2
