from pathlib import Path

import pytest

from scripts import qwen_shapes
from tests.helpers import listing, moe_model, refusal, run, run_json

KINDS = ("IQ1_S", "Q3_K", "Q4_K", "Q5_K", "Q8_0", "BF16")


@pytest.fixture
def ladder():
    """Qwen4-35B-A3B's shapes, whose experts take 6 to 60 GiB."""
    Path("rel").mkdir()
    for kind in KINDS:
        qwen_shapes.write(f"rel/{kind}.gguf", "qwen4-35b", kind)


def order(*machine):
    plan = run_json("plan", "rel", "--layout", "nvme", *machine)
    assert plan["model"] == plan["ranking"][0]["model"] == plan["launch"][2]
    return {Path(each["model"]).stem: each for each in plan["ranking"]}


def test_the_best_is_the_least_lossy_that_fits_and_more_ram_never_loses_more(ladder):
    before = listing()
    bests = [next(iter(order("--ram-gib", n, "--vram-gib", 0))) for n in (20, 24, 28, 64, 256)]
    assert bests == ["Q3_K", "Q4_K", "Q5_K", "Q8_0", "Q8_0"]
    assert listing() == before


def test_a_ruined_quant_is_not_the_best_merely_because_it_fits(ladder):
    ranking = order("--ram-gib", 14, "--vram-gib", 0)
    best, ruined = next(iter(ranking.values())), ranking["IQ1_S"]
    assert best["streamed"] and not ruined["streamed"] and ruined["loss"] > 0.5 > best["loss"]


def test_each_row_is_that_models_own_plan_or_the_reason_for_none(ladder):
    machine = ("--ram-gib", 6, "--vram-gib", 0)
    qwen_shapes.write("rel/large.gguf")
    ranking = order(*machine)
    assert "The least that works is --ram-gib" in ranking["large"]["problem"]
    alone = run_json("plan", "rel/Q4_K.gguf", "--layout", "nvme", *machine)
    assert ranking["Q4_K"]["forecast"] == alone["streaming"]["forecast"]
    assert ranking["Q4_K"]["size"] == Path("rel/Q4_K.gguf").stat().st_size
    assert "large.gguf does not run" in run("plan", *Path("rel").iterdir(), *machine).stdout


def test_where_none_runs_the_nearest_is_named(ladder):
    message = refusal("plan", "rel", "--ram-gib", 2, "--vram-gib", 0)
    assert "none of the 6 models runs. rel/IQ1_S.gguf" in message


def test_different_models_are_ranked_with_a_warning(model):
    assert "not all quants of one model" in run("plan", model, moe_model(), "--ram-gib", 8).stderr
