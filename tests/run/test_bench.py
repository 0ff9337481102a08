import pytest

from ggufkit import system
from tests.helpers import CALIBRATION, HELD_OUT, refusal, run, run_json, write_gguf


@pytest.fixture
def options(synthetic):
    source = synthetic["qwen"]
    run(
        "repack",
        source,
        "--cluster-ngrams",
        "--corpus",
        CALIBRATION,
        "--hot-gib",
        0.005,
        "-o",
        "p.gguf",
    )
    return "p.gguf", "--text", HELD_OUT, "--against", source, "--tokens", 64, "--batch", 32


def test_a_paged_model_reads_less_and_the_kernel_agrees_with_the_count(options):
    paged = run_json("bench", *options)
    for phase in ("decode", "prefill"):
        ours, stock = paged[phase], paged["against"][phase]
        assert 10 < stock["reads_per_token"] <= 16
        assert ours["reads_per_token"] < 0.8 * stock["reads_per_token"]
        for each in (ours, stock):
            counted = each["reads_per_token"] * each["mean_request_bytes"]
            assert not each["cold"] or each["storage_bytes_per_token"] == pytest.approx(
                counted, 0.05
            )
            assert 0 < each["waiting_median"] <= each["waiting_p99"]


def test_a_cache_that_cannot_be_dropped_is_reported(options, monkeypatch):
    monkeypatch.setattr(system, "advise", lambda *arguments: False)
    result = run("bench", *options)
    assert "could not be emptied" in result.stderr and "stayed warm" in result.stdout


def test_a_model_with_no_table_is_refused():
    assert "no hashed n-gram table" in refusal(
        "bench", write_gguf("m.gguf", {}, {}), "--text", HELD_OUT
    )
