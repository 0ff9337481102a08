"""Every table command, on a small model with the rows and experts of Qwen4-35B-A3B."""

from pathlib import Path

import pytest

from ggufkit.units import PAGE_SIZE
from tests.helpers import HELD_OUT, cluster, run, run_json, table_files

MACHINE = ("--ram-gib", 16, "--vram-gib", 0, "--layout", "hdd")
SMALL = ("--geometry", "qwen4-35b", "--rows-per-head", 2500)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    path = tmp_path_factory.mktemp("qwen4") / "qwen.gguf"
    run("synth", "-o", path, *SMALL, "--table-type", "Q4_1")
    return path


def form_of(model):
    summary = run_json("inspect", model)
    return summary["kind"], *summary["groups"]["table"]["types"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--table-type int4", "standard IQ4_NL"),
        ("--table-type trellis2", "paged TRELLIS2"),
        pytest.param("--table-type Q2_0", "standard Q2_0", marks=pytest.mark.long),
        pytest.param("--table-type iq3 --hot-gib 0.001", "paged IQ3_S", marks=pytest.mark.long),
        pytest.param(
            "--table-type trellis3 --hot-type Q4_1 --hot-gib 0.001 --cluster-ngrams",
            "paged Q4_1 TRELLIS3",
            marks=pytest.mark.long,
        ),
    ],
)
def test_each_type_of_table_is_written_and_passes_the_gates(qwen, options, expected):
    run("repack", qwen, *options.split(), "-o", "out.gguf")
    assert " ".join(form_of("out.gguf")) == expected
    run_too = "trellis2" in options
    run("verify", qwen, "out.gguf", *(("--tokens", 16) if run_too else ("--skip", "behaviour")))
    run("validate", "out.gguf")


def test_a_table_with_dropped_rows_is_planned_at_its_own_size(qwen):
    cluster(qwen, "out.gguf", "--table-type", "drop", "--max-profiled-rows", 5000)
    assert run_json("inspect", "out.gguf")["table"]["paging"]["dropped"]
    assert sum(run_json("plan", "out.gguf", *MACHINE)["bytes"]["table"].values()) < 1 << 20


def test_a_q4_1_sidecar_gives_the_rows_of_a_trellis_table(qwen):
    run("repack", qwen, "--table-only", "-o", "sidecar.gguf")
    run("repack", qwen, "--table-type", "Q2_0", "-o", "coarse.gguf")
    trellis = ("--table-type", "trellis3")
    run("repack", "coarse.gguf", "--table-from", "sidecar.gguf", *trellis, "-o", "donated.gguf")
    run("repack", qwen, *trellis, "-o", "direct.gguf")
    donated, direct = (table_files(f"{name}.gguf").paths[0] for name in ("donated", "direct"))
    assert donated.read_bytes()[PAGE_SIZE:] == direct.read_bytes()[PAGE_SIZE:]  # past the header


@pytest.mark.long
def test_clustering_splitting_and_merging_are_exact_and_can_be_undone(qwen):
    run("profile", qwen, "--corpus", HELD_OUT, "--experts", "--expert-tokens", 32, "-o", "p")
    paged = cluster(qwen, "paged.gguf", "--profile", "p")
    run("split", paged, *MACHINE, "-o", "s.gguf")
    run("merge", min(Path().glob("s-*.gguf")), "-o", "merged.gguf")
    texts = [run("generate", m, "-p", "It was", "-n", 2).stdout for m in (qwen, "merged.gguf")]
    assert texts[0] == texts[1] and texts[0].strip()
    run("restore", paged, "-o", "back")
    assert Path("back/qwen.gguf").read_bytes() == qwen.read_bytes()


def test_a_resident_trellis_table_is_measured_run_and_reported(qwen):
    run("split", qwen, *MACHINE, "--table-type", "trellis2", "-o", "s.gguf")
    model = min(Path().glob("s-*.gguf"))
    assert run_json("plan", model, *MACHINE)["forecast"]["table"]["reads"] == 0
    result = run_json("bench", model, "--text", HELD_OUT, "--tokens", 64)
    assert result["decode"]["reads_per_token"] == 0
    assert run("generate", model, "-p", "It was", "-n", 2).stdout.strip()
    run("report", model, "-o", "r.html")
    assert "TRELLIS2" in Path("r.html").read_text("utf-8")
