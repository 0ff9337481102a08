"""What a new user types, and what every writing command then prints."""

import logging
import re
from pathlib import Path

import pytest
from blake3 import blake3
from click.shell_completion import ShellComplete

import ggufkit
from ggufkit import job, shell
from ggufkit.cli.main import cli
from ggufkit.container.model import open_model
from tests.helpers import (
    HELD_OUT,
    csv_trace,
    dense_parts,
    moe_model,
    refusal,
    run,
    run_json,
    skewed_picks,
    with_changes,
)


@pytest.fixture
def dense():
    return with_changes(dense_parts(), path="dense.gguf")


@pytest.mark.parametrize("ram", ["32", "32GB", "32 gb", "32G", "32GiB", "32768MB", "0.03125TB"])
def test_memory_and_counts_take_units(toy, ram):
    machine = run_json("plan", toy, "--ram-gib", ram, "--vram-gib", "12GB,8gb", "--ctx", "128k")
    found = [machine["machine"][name] for name in ("ram", "cards", "context")]
    assert found == [32 << 30, [12 << 30, 8 << 30], 131072]
    assert ggufkit.Options(ram_gib=ram, ctx="128K") == ggufkit.Options(ram_gib=32, ctx=131072)


@pytest.mark.parametrize("words", [("--ram-gib", "32k"), ("--ctx", "8GB"), ("--ctx", "0.3k")])
def test_a_unit_of_another_kind_is_refused(toy, words):
    assert re.search("Write it like|not a whole number", refusal("plan", toy, *words))


def test_a_misspelt_command_gets_a_suggestion():
    assert "Did you mean 'quantize'?" in refusal("qantize")


def test_completion_offers_a_file_and_then_types():
    def offered(*words):
        items = ShellComplete(cli, {}, "ggufkit", "").get_completions(list(words[:-1]), words[-1])
        return [item.value if item.type == "plain" else item.type for item in items]

    assert offered("quantize", "q") == ["file"]
    assert offered("quantize", "m.gguf", "q4_k_") == ["Q4_K_S", "Q4_K_M"]
    assert offered("repack", "--type", "Q8") == ["Q8_0"]


def test_without_a_terminal_progress_is_a_line_now_and_then(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(job, "show_progress", False)
    with job.progress("measuring", 200) as advance:
        advance(20)
        monkeypatch.setattr(job, "PROGRESS_LOG_SECONDS", 0)
        advance(30)
    assert [message.split(" after")[0] for message in caplog.messages] == ["measuring: 25%"]


def test_folders_for_an_output_are_made_but_not_in_a_dry_run(dense):
    calibrate = "--calibrate", HELD_OUT, "--calibrate-tokens", 256
    words = "quantize", dense, "--bpw", 16, *calibrate, "-o", "new/deep/m.gguf"
    run(*words, "--dry-run")
    assert list(Path().iterdir()) == [dense]
    run(*words)
    files = {path.as_posix() for path in Path().rglob("*") if path.is_file()}
    assert files == {"dense.gguf", "new/deep/m.gguf", "new/deep/m.manifest.json"}
    assert "dense.gguf is no folder" in refusal("merge", dense, "-o", "dense.gguf/a/m.gguf")


def test_editing_a_folder_takes_an_output_folder_without_a_slash(dense):
    run("quantize", dense, "Q8_0", "Q4_0", "-o", "release")
    run("repack", "release", "--set", "general.license=mit", "-o", "fixed")
    assert len(list(Path("fixed").glob("*.gguf"))) == 2


def test_calibrating_is_advised_only_where_it_runs_and_an_embedder_gets_no_kl_divergence(dense):
    assert "--calibrate auto" in run("quantize", dense, "--bpw", 16, "--dry-run").stdout
    assert "--calibrate" not in run("quantize", moe_model(), "--bpw", 6, "--dry-run").output
    assert "Give --engine DIR" in refusal("quantize", "--bpw", 6, "--calibrate", "auto", "moe.gguf")
    embedder = with_changes(dense_parts(pooling_type=1))
    (output,) = run_json("quantize", embedder, "--bpw", 16)["outputs"]
    assert output["choice"]["kl_divergence"] is None


@pytest.mark.parametrize(
    ("texts", "name"), [(["auto"], "ggufkit-auto"), (["./auto"], "calibration")]
)
def test_a_calibration_is_recorded_in_llama_quantizes_keys(dense, texts, name):
    Path("auto").write_bytes(HELD_OUT.read_bytes())
    run(
        "quantize", dense, "Q4_0", "--calibrate", *texts, "--calibrate-tokens", "1k", "-o", "q.gguf"
    )
    keys = open_model(Path("q.gguf")).keys.under("quantize.imatrix")
    assert keys.text("dataset") == name and keys.text("file") == "imatrix.gguf"
    assert keys.integer("chunks_count") == 2 and keys.integer("entries_count") >= 7


WRITERS = {
    "quantize": ("quantize", "dense.gguf", "Q8_0"),
    "ladder": ("quantize", "dense.gguf", "Q8_0", "Q4_0", "-o", "some sizes"),
    "repack": ("repack", "dense.gguf", "--set", "a=b"),
    "release": ("repack", "dense.gguf", "--set", "a=b", "-o", "fixed/"),
    "split": ("split", "dense.gguf", "--max-size", "290k"),
    "merge": ("merge", "dense.gguf"),
    "restore": ("restore", "edited.gguf", "-o", "back"),
    "synth": ("synth", "--rows-per-head", 20, "-o", "synth.gguf"),
}


@pytest.mark.parametrize("words", WRITERS.values(), ids=WRITERS)
def test_json_describes_what_was_written_and_has_the_lines_that_are_printed(dense, words):
    run("repack", dense, "--set", "a=b", "-o", "edited.gguf")
    planned = run_json(*words, "--dry-run")
    assert planned["dry_run"] and not Path(planned["outputs"][0]["model"]).exists()
    outputs, text = run_json(*words)["outputs"], run(*words, "--force").stdout
    for output in outputs:
        for file in output["files"]:
            data = Path(file["path"]).read_bytes()
            assert (len(data), blake3(data).hexdigest()) == (file["size"], file["blake3"])
        check, serve = output["commands"]["check"], output["commands"]["run"]
        assert output["model"] in check and output["model"] in serve
        assert re.search(rf"^Run it: +{re.escape(shell.join(serve))}$", text, re.M)
    line = shell.split(re.search(r"^Check \w+: +ggufkit (.*)", text, re.M)[1])
    run(*line, *["--tokens", 64] * (line[0] == "verify"))


def test_profile_and_export_print_json_and_make_their_folders(model):
    profile = run_json(
        "profile", model, "--corpus", HELD_OUT, "--experts", "--expert-tokens", 64, "-o", "a/p"
    )
    assert profile["size"] == Path("a/p").stat().st_size and profile["ngrams"] > 0
    assert profile["expert_picks"] > 0 and not profile["public"]
    words = "export", model, "--profile", "a/p", "--format", "csv", "-o", "b/e.csv"
    assert run_json(*words, "--dry-run")["size"] is None and not Path("b").exists()
    assert run_json(*words)["size"] == Path("b/e.csv").stat().st_size


def test_a_model_that_gains_a_fill_order_is_run_through_the_bridge():
    model = moe_model()
    run("profile", model, "--trace", csv_trace(skewed_picks(99)), "-o", "p")
    (output,) = run_json("repack", model, "--profile", "p", "-o", "out.gguf")["outputs"]
    assert output["commands"]["run"] == ["ggufkit", "exec", "out.gguf", "--", "llama-server"]


def test_the_ollama_target_gives_one_file_and_the_lines_for_ollama(dense, install):
    shards = run_json("split", dense, "--max-size", "290k")["outputs"][0]["model"]
    words = "quantize", shards, "--vram-gib", 3, "--ctx", "2k", "--target", "ollama"
    printed = run(*words, "-o", "one.gguf").stdout
    lines = printed.replace(f"\n{'':12}ollama", " && ollama").splitlines()  # Windows has no &&.
    assert len(open_model(Path("one.gguf")).shards) == 1
    assert lines[-1] == (
        "In Ollama:  ggufkit export one.gguf --format modelfile --ctx 2048 -o one.Modelfile"
        " && ollama create one -f one.Modelfile && ollama run one"
    )
    assert "cannot load the shards" in refusal(*words, "--max-size", "290k")


def test_where_ollama_is_installed_its_lines_are_printed_for_what_it_loads(dense, install):
    assert "In Ollama" not in run("quantize", dense, "Q8_0", "--force").stdout
    install("ollama", "")
    assert "In Ollama" in run("quantize", dense, "Q8_0", "--force").stdout
    assert "In Ollama" not in run("split", dense, "--max-size", "290k").stdout


def test_a_sharded_or_paged_output_says_what_other_apps_need(dense, toy):
    assert "For Ollama, join them" in run("split", dense, "--max-size", "290k").stdout
    assert "Ollama and LM Studio cannot load" in run("repack", toy, "--cluster-ngrams").stdout
    assert "LM Studio" not in run("merge", dense).stdout
