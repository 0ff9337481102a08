import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import ggufkit
from ggufkit.plan.placement import WORTHWHILE
from ggufkit.units import GIB
from tests.helpers import (
    cluster,
    csv_trace,
    listing,
    moe_model,
    refusal,
    run,
    run_json,
    skewed_picks,
    toy_model,
)

BARE = ("--vram-gib", 0, "--reserve-gib", 0, "--ctx", 16)


def advice(model, ram, layout="nvme", *options):
    plan = run_json("plan", model, "--ram-gib", ram, "--layout", layout, "--vram-gib=0", *options)
    return plan["forecast"]["bottleneck"], {each["id"]: each for each in plan["remedies"]}


def test_the_real_shapes_are_short_of_experts_then_of_table_then_of_nothing(qwen):
    before = listing()
    for ram in (32, 64):
        bottleneck, remedies = advice(qwen, ram)
        assert bottleneck == "experts" and list(remedies)[:2] == ["stream", "quantize"]
    bottleneck, remedies = advice(qwen, 88, "hdd")
    assert bottleneck == "table" and remedies["local-table"]["gain"] > remedies["cluster"]["gain"]
    assert advice(qwen, 88)[0] == "neither"
    bottleneck, remedies = advice(qwen, 128, "hdd")
    assert (bottleneck, list(remedies)) == ("neither", ["nothing", "quantize-for-speed"])
    assert listing() == before


EVERY_RAM = (16, 32, 48, 56, 64, 72, 88, 128)


@pytest.mark.parametrize(
    ("layout", "vram", "rams"),
    [
        ("nvme", 0, (56, 72, 88)),
        pytest.param("nvme", 0, EVERY_RAM, marks=pytest.mark.long),
        pytest.param("hdd", 0, EVERY_RAM, marks=pytest.mark.long),
        pytest.param("sata", 24, EVERY_RAM, marks=pytest.mark.long),
    ],
)
def test_more_ram_never_ends_in_slower_advice(qwen, layout, vram, rams):
    def ends(ram):
        advice = ggufkit.advise(qwen, ram_gib=ram, vram_gib=vram, layout=layout)
        now, exact = advice.placement.forecast.tokens_per_second, [1.0]
        exact += [each.gain for each in advice.remedies if not each.lossy]
        return now * max(exact), now * max(each.gain for each in advice.remedies)

    speeds = np.array([ends(ram) for ram in rams])
    # A gain below the worthwhile one is not offered.
    assert (speeds * WORTHWHILE >= np.maximum.accumulate(speeds)).all()


def test_counts_narrow_the_forecast_and_stay_within_its_range():
    model = moe_model(widths=(64,) * 12)
    run("profile", model, "--trace", csv_trace(skewed_picks(layers=12)), "-o", "p")
    machine = ("--ram-gib", 0.005, *BARE, "--layout", "sata")
    guessed, known = (
        run_json("plan", model, *machine, *more)["streaming"]["forecast"]
        for more in ((), ("--profile", "p"))
    )
    (low, high), (least, most) = guessed["range"], known["range"]
    assert low < known["tokens_per_second"] < high and most / least < high / low
    printed = run("plan", model, *machine).stdout
    assert re.search(r"Expect [\d.,]+ to [\d.,]+ tokens per second, or .* streamed", printed)
    assert "RAM's 50 GB/s" in printed and "off by up to 3 times for the experts" in printed


def test_several_cards_hold_more_than_the_largest_and_less_than_one_of_their_sum(qwen):
    plan = run_json("plan", qwen, "--ram-gib", 32, "--vram-gib", "24,12")
    placements = [ggufkit.hot_set(qwen, ram_gib=32, vram_gib=n).placement for n in (24, 36)]
    one, pooled = (each.bytes["experts"]["gpu"] for each in placements)
    assert one + 8 * GIB < plan["bytes"]["experts"]["gpu"] < pooled
    assert plan["machine"]["cards"] == [24 * GIB, 12 * GIB]
    assert "--vram-gib 24,12" in shlex.join(plan["remedies"][1]["commands"][0])
    assert ggufkit.advise(qwen, ram_gib=32, vram_gib="24,12").to_json()["bytes"] == plan["bytes"]


def test_a_gpu_in_the_ram_counts_it_once_and_takes_experts_only_if_they_all_fit(qwen):
    def plan(ram):
        found = run_json("plan", qwen, "--ram-gib", ram, "--unified", "--ram-gb-s", 400)
        assert sum(found["ram"].values()) == ram * GIB
        assert found["machine"]["layout"]["vram_gb_s"] == 400
        return found, shlex.join(found["launch"])

    (small, line), (large, plain) = plan(64), plan(128)
    assert small["bytes"]["experts"]["gpu"] == 0 < small["bytes"]["experts"]["storage"]
    assert small["ram"]["gpu"] > small["bytes"]["dense"]["gpu"] > 0 and "--n-cpu-moe 48" in line
    assert large["bytes"]["experts"]["ram"] == 0 and "-ngl" not in plain
    assert large["machine"]["vram"] == 96 * GIB


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--vram-gib", "24,x"), "is no amount"),
        (("--vram-gib", "4,4", "--unified"), "the one part of the RAM"),
        (("--vram-gib", 9, "--unified"), "up to 8"),
        (("--vram-gib", 0, "--vram-gb-s", 900), "no effect without --vram-gib"),
    ],
)
def test_a_machine_that_cannot_be_is_refused(toy, options, words):
    assert words in refusal("plan", toy, "--ram-gib", 8, *options)


def test_a_split_keeps_every_detail_of_its_machine(model):
    machine = ("--ram-gib", 8, "--vram-gib", "6,4", "--ram-gb-s", 80, "--vram-gb-s", 900)
    run("split", model, *machine, "-o", "s.gguf")
    first = min(Path().glob("s-*.gguf"))
    planned = run_json("plan", first, *machine, "--layout", "nvme")["machine"]
    assert run_json("inspect", first)["plan"]["machine"] == planned | {"system": None}
    assert "--unified needs --ram-gib" in refusal("split", model, "--max-size", "1G", "--unified")


def test_assumptions_are_stated():
    result = run("plan", moe_model(), "--ram-gib", 0.002, *BARE)
    assert "as uneven as is typical" in result.stderr and "reserve for the system" in result.stdout


def test_too_little_ram_is_refused_with_the_least_and_a_quant_that_would_run(qwen):
    with pytest.raises(ggufkit.UsageError) as caught:
        ggufkit.advise(qwen, ram_gib=6, vram_gib=0)
    message = str(caught.value)
    assert message.endswith(shlex.join(caught.value.command))
    assert (
        "The least that works is --ram-gib" in message and "ggufkit quantize qwen.gguf" in message
    )


def test_a_dense_model_gets_a_ceiling_from_its_size(toy):
    forecast = run_json("plan", toy, "--ram-gib", 8, "--vram-gib", 0)["forecast"]
    assert forecast["tokens_per_second"] == pytest.approx(50e9 / (2 * 60 + 16 * 32))


@pytest.mark.parametrize(("stickiness", "recommended"), [(0, True), (0.9, False)])
def test_pinning_is_recommended_only_without_the_bridge_and_where_it_beats_the_page_cache(
    stickiness, recommended, remove_bridge
):
    trace = csv_trace(skewed_picks(layers=12, stickiness=stickiness))
    run("profile", moe_model(widths=(64,) * 12), "--trace", trace, "-o", "p")
    _, remedies = advice("moe.gguf", 0.005, "sata", "--profile", "p", *BARE)
    assert "stream" in remedies and "pin" not in remedies
    remove_bridge()
    _, remedies = advice("moe.gguf", 0.005, "sata", "--profile", "p", *BARE)
    assert "stream" not in remedies and ("pin" in remedies) == recommended
    if recommended:
        run(*remedies["pin"]["commands"][0][1:], "--warm")


def test_streaming_is_forecast_beside_stock_and_its_line_has_the_forecasts_cache(qwen):
    plan = run_json("plan", qwen, "--ram-gib", 32, "--vram-gib", 0)
    stock, streamed = plan["forecast"], plan["streaming"]["forecast"]
    remedy = plan["remedies"][0]
    assert streamed["experts"]["bytes"] < stock["experts"]["bytes"] and not remedy["lossy"]
    assert remedy["gain"] == streamed["tokens_per_second"] / stock["tokens_per_second"]
    *start, size = remedy["commands"][0][:5]
    assert start == ["ggufkit", "exec", "qwen.gguf", "--cache-gib"]
    assert float(size) * GIB == pytest.approx(plan["streaming"]["ram"]["experts"], rel=1e-3)
    assert run_json("plan", qwen, "--ram-gib", 128)["streaming"] is None


def test_every_remedys_command_works_as_printed(synthetic, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("local").absolute()))
    seen = set()
    Path("local").mkdir()
    paged = cluster(synthetic["qwen"], "paged.gguf")
    for model in (synthetic["qwen"], paged):
        for remedy in advice(model, 0.052, "hdd", *BARE)[1].values():
            seen.add(remedy["id"])
            words = remedy["commands"][0]
            if remedy["id"] == "stream":
                run(*words[1 : words.index("--")], "--print-env")
            else:
                run(*words[1:], "--dry-run")
    assert seen >= {"local-table", "cluster", "table-type", "resident-table", "split"}


def test_a_hot_file_that_is_too_large_can_be_cut_again():
    paged = cluster(toy_model("big.gguf", rows_per_head=20_000), "out.gguf", "--hot-gib", 1)
    assert "A smaller hot file would fit: ggufkit split" in refusal(
        "plan", paged, "--ram-gib", 0.005, *BARE
    )
