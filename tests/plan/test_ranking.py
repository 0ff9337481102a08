from pathlib import Path

import pytest

import ggufkit
from tests.helpers import (
    CALIBRATION,
    dense_parts,
    imatrix_for,
    listing,
    native,
    refusal,
    run,
    run_json,
    with_changes,
)

KINDS = ("IQ1_S", "Q3_K", "Q4_K", "Q5_K", "Q8_0", "BF16")
RAMS = (6, 12, 18, 20, 24, 32, 256)


@pytest.fixture
def ladder(shapes):
    """Qwen4-35B-A3B's shapes, whose experts take 6 to 60 GiB."""
    Path("rel").mkdir()
    for kind in KINDS:
        shapes(Path(f"rel/{kind}.gguf"), "qwen4-35b", kind)


def order(*machine, models=("rel",)):
    plan = run_json("plan", *models, "--layout", "nvme", *machine)
    assert plan["model"] == plan["ranking"][0]["model"] == plan["launch"][2]
    return {Path(each["model"]).stem: each for each in plan["ranking"]}


@pytest.mark.parametrize(
    ("layout", "vram", "rams"),
    [
        ("hdd", 0, (18, 24, 256)),
        pytest.param("nvme", 0, RAMS, marks=pytest.mark.long),
        pytest.param("hdd", 0, RAMS, marks=pytest.mark.long),
        pytest.param("nvme", 12, RAMS, marks=pytest.mark.long),
    ],
)
def test_more_ram_never_gets_a_quant_that_loses_more(ladder, layout, vram, rams):
    before, models = listing(), list(map(ggufkit.find_model, Path("rel").iterdir()))
    machines = ({"ram_gib": n, "vram_gib": vram, "layout": layout} for n in rams)
    bests = [ggufkit.advise(models, **machine).ranking[0] for machine in machines]
    losses = [each.loss for each in bests]
    assert losses == sorted(losses, reverse=True) and losses[0] > losses[-1]
    assert bests[-1].name == native("rel/Q8_0.gguf")  # BF16 is slower and no better
    assert listing() == before


def test_a_table_with_dropped_rows_is_not_taken_for_lossless(model):
    run("repack", model, "--table-type", "drop", "--corpus", CALIBRATION, "-o", "dropped.gguf")
    run("quantize", model, "Q8_0", "-o", "q8.gguf")
    ranking = run_json("plan", "dropped.gguf", "q8.gguf", "--ram-gib", 8)["ranking"]
    assert ranking[0]["model"] == "q8.gguf" and ranking[1]["loss"] > 10 * ranking[0]["loss"]


def test_an_imatrix_serves_a_dense_model_and_one_that_it_does_not_fit_hides_no_other(model):
    dense = with_changes(dense_parts(), path="dense.gguf")
    plan = run_json("plan", dense, model, "--ram-gib", 8, "--imatrix", imatrix_for(dense))
    assert plan["model"] == "dense.gguf" and "imatrix.gguf" in plan["ranking"][1]["problem"]
    run("report", dense, "--imatrix", "imatrix.gguf", "-o", "r.html")


def test_a_ruined_quant_is_not_the_best_merely_because_it_fits(ladder):
    ranking = order("--ram-gib", 14, "--vram-gib", 0)
    best, ruined = next(iter(ranking.values())), ranking["IQ1_S"]
    assert best["streamed"] and not ruined["streamed"] and ruined["loss"] > 0.5 > best["loss"]


def test_each_row_is_that_models_own_plan_or_the_reason_for_none(ladder, shapes):
    machine = ("--ram-gib", 6, "--vram-gib", 0)
    files = [*Path("rel").iterdir(), shapes(Path("large.gguf"))]
    ranking = order(*machine, models=files)
    assert "The least that works is --ram-gib" in ranking["large"]["problem"]
    alone = run_json("plan", "rel/Q4_K.gguf", "--layout", "nvme", *machine)
    assert ranking["Q4_K"]["forecast"] == alone["streaming"]["forecast"]
    assert ranking["Q4_K"]["size"] == Path("rel/Q4_K.gguf").stat().st_size
    assert "large.gguf does not run" in run("plan", *files, *machine).stdout


def test_where_none_runs_the_nearest_is_named(ladder):
    message = refusal("plan", "rel", "--ram-gib", 2, "--vram-gib", 0)
    assert native("none of the 6 models runs. rel/IQ1_S.gguf") in message
