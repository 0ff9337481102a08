"""A trellis table that stays in RAM, as `plan`, `split` and `report` compare it."""

from dataclasses import replace
from pathlib import Path

import pytest

import ggufkit
from ggufkit.container.model import open_model
from ggufkit.plan.machine import MachineOptions, machine_of
from ggufkit.plan.memory import model_demand
from ggufkit.plan.placement import best_placement
from ggufkit.plan.tables import best_resident, compare_resident, hashed_table
from ggufkit.presets import load_layout
from ggufkit.table.model import paging_and_curve
from ggufkit.units import GIB, MIB
from tests.helpers import cluster, parts_of, run, run_json, table_files, toy_model, with_changes

BARE = ("--vram-gib", 0, "--reserve-gib", 0, "--ctx", 16, "--layout", "hdd")
TIGHT = ("--ram-gib", 7 * MIB / GIB, *BARE)  # room for `small` in trellis3, and not in IQ4_NL


@pytest.fixture(scope="module")
def qwen(shapes, tmp_path_factory):
    return open_model(shapes(tmp_path_factory.mktemp("qwen") / "q.gguf", "qwen4-35b"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A table of 39 MiB, with no experts."""
    path = toy_model(tmp_path_factory.mktemp("small") / "small.gguf", 5000, width=128)
    return with_changes(parts_of(path), tensors={"blk.0.first.weight": (256, 64)}, path=path)


def compared(model, ram, layout, **drive):
    demand = model_demand(model, None, 8192)
    machine = machine_of(replace(load_layout(layout), **drive), ram, MachineOptions())
    table = hashed_table(model, *paging_and_curve(model))
    return compare_resident(table, demand, best_placement(demand, machine))


def remedies(model, *machine):
    return {each["id"]: each for each in run_json("plan", model, *machine)["remedies"]}


@pytest.mark.parametrize(
    ("ram", "layout", "expected"),
    [
        (16, "hdd", None),  # the experts need the RAM more
        (32, "nvme", None),  # it would be resident, and gain nothing
        (32, "hdd", "TRELLIS2"),
        (34, "hdd", "TRELLIS3"),  # which does as well
        (48, "hdd", None),  # the table is resident as it is
    ],
)
def test_it_wins_only_on_a_slow_drive_with_ram_to_spare_beside_the_experts(
    qwen, ram, layout, expected
):
    best = best_resident(compared(qwen, ram, layout))
    assert (best and best.type.name) == expected


def test_where_the_experts_do_not_fit_it_displaces_its_own_size_of_them_and_loses(qwen):
    for each in compared(qwen, 16, "nvme"):
        assert each.displaced == pytest.approx(each.size, rel=0.02) and 0 < each.gain < 0.7
    assert [each.placement for each in compared(qwen, 8, "nvme")] == [None, None]


def test_it_is_not_credited_with_the_gain_from_streaming(qwen):
    """On a drive that is slow to seek and quick to read, it is worth some experts."""
    Path("far.toml").write_text(
        'version = 1\nkind = "storage"\nlatency_ms = 50\nqueue_depth = 512\nbandwidth_mb_s = 50000'
    )
    advice = ggufkit.advise(qwen, ram_gib=18, vram_gib=0, layout="far.toml")
    found = {each.id: each for each in advice.remedies}
    best = best_resident(compared(qwen, 18, "far.toml"))
    assert best.displaced > GIB and "on top of streaming" in found["resident-table"].summary
    assert found["resident-table"].gain == best.placement.gain_over(advice.streaming)
    assert found["resident-table"].gain < best.placement.gain_over(advice.placement) / 2


def test_the_printed_command_gives_a_resident_table_that_needs_no_more(small):
    remedy = remedies(small, *TIGHT)["resident-table"]
    assert remedy["lossy"] and remedy["commands"][0][-1] == "trellis3"
    assert "the whole table stays in RAM" in run(*remedy["commands"][0][1:]).stderr
    output = min(Path().glob("small-split*.gguf"))
    plan = run_json("plan", output, *TIGHT)
    assert table_files(output).paging.cold.pages == plan["bytes"]["table"]["storage"] == 0
    assert f"{plan['bytes']['table']['ram'] / MIB:.1f} MiB as TRELLIS3" in remedy["summary"]
    assert [each["id"] for each in plan["remedies"]] == ["nothing", "quantize-for-speed"]


def test_a_trellis_table_gets_only_exact_remedies_and_a_smaller_trellis(small):
    run("repack", small, "--table-type", "trellis3", "--hot-gib", 0, "-o", "t3.gguf")
    run("repack", small, "--table-type", "trellis2", "--hot-gib", 0, "-o", "t2.gguf")
    tighter = ("--ram-gib", 5.5 * MIB / GIB, *BARE)
    lossy = {
        (name, machine[1]): [r["commands"][0][-1] for r in found.values() if r["lossy"]]
        for name, machine in (("t3", TIGHT), ("t3", tighter), ("t2", tighter))
        if "split" in (found := remedies(f"{name}.gguf", *machine))
    }
    assert list(lossy.values()) == [[], ["trellis2"], []]  # At first, resizing is as good.


def test_it_is_not_offered_for_a_table_that_is_dropped_or_cannot_be_paged(small):
    dropped = cluster(small, "dropped.gguf", "--table-type", "drop")
    few_heads = toy_model("few.gguf", 20_000, width=128, heads=2)
    for model in (dropped, few_heads):
        assert compared(open_model(model), 8, "hdd") == []


def test_without_the_bridge_only_the_standard_table_is_offered(small, remove_bridge):
    remove_bridge()
    found = remedies(small, *TIGHT)
    assert "resident-table" not in found and "0.37" in found["standard-table"]["summary"]
    run(*found["standard-table"]["commands"][0][1:])
    summary = run_json("inspect", min(Path().glob("small-split*.gguf")))
    assert (summary["kind"], *summary["groups"]["table"]["types"]) == ("standard", "Q2_0")


def test_q2_0_is_not_offered_for_rows_that_it_does_not_fit():
    found = remedies(toy_model("wide.gguf", 4000, width=160), *TIGHT)
    assert "table-type" in found and "standard-table" not in found


@pytest.mark.parametrize(
    ("ram", "options", "words"),
    [
        (32, (), "For it, give --table-type trellis2"),
        (32, ("--table-type", "trellis2"), "the whole table stays in RAM: 5.1 GiB"),
        (32, ("--table-type", "trellis2", "--hot-gib", 1), "Without --hot-gib, all of it would"),
        (16, ("--table-type", "trellis2"), "serves the experts better"),
        (8, ("--table-type", "trellis2"), "no room for all of it"),
    ],
)
def test_split_says_how_the_table_fares(qwen, ram, options, words):
    machine = ("--ram-gib", ram, "--layout", "hdd")
    result = run("split", qwen.path, *machine, *options, "-o", "out.gguf", "--dry-run")
    assert words in result.stderr and ("could stay in RAM" in result.stderr) == (not options)
    assert ("lossy" in result.stdout) == bool(options)


def test_the_report_shows_the_comparison(small):
    run("report", small, *TIGHT, "-o", "r.html")
    page = Path("r.html").read_text("utf-8")
    assert "wins here with --table-type trellis3" in page and "TRELLIS2" in page
