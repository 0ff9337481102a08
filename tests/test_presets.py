import codecs
from pathlib import Path

import pytest

from ggufkit.llamacpp.targets import load_target
from ggufkit.presets import PRESETS, load_layout
from tests.helpers import refusal, run, run_json

LAYOUT = (
    '# Le disque du café, près de la fenêtre\ndescription = "mine"\n'
    "latency_ms = 0.5\nqueue_depth = 4\nbandwidth_mb_s = 200\n"
)
SAVED = {
    "bom": codecs.BOM_UTF8 + LAYOUT.encode(),
    "crlf": LAYOUT.replace("\n", "\r\n").encode(),
    "cr": LAYOUT.replace("\n", "\r").encode(),
    "utf-16": LAYOUT.encode("utf-16"),
    "utf-16 with no bom": LAYOUT.encode("utf-16-le"),
    "latin-1": LAYOUT.encode("latin-1"),
    "blank lines": LAYOUT.replace("\n", "  \n\n").encode(),
}


def test_every_shipped_layout_and_target_loads():
    for path in set(PRESETS.glob("*.toml")) - {PRESETS / "machines.toml"}:
        load = load_target if "llama" in path.name else load_layout
        assert load(path.stem.upper()).description


@pytest.mark.parametrize("form", SAVED)
def test_a_layout_reads_alike_however_it_was_saved(form):
    path = Path("mon modèle.toml")
    path.write_text(LAYOUT, "utf-8")
    clean = load_layout(path)
    path.write_bytes(SAVED[form])
    assert load_layout(path) == clean and clean.queue_depth == 4


def test_a_layout_of_doubtful_encoding_is_to_be_saved_as_utf_8(toy):
    Path("mine.toml").write_bytes(b'description = "caf\xe9"\n')
    message = refusal("plan", toy, "--layout", "mine.toml")
    assert "offset 18" in message and "Save it as UTF-8" in message and "--encoding" not in message


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("0.5", "0,5", "line 3"),
        ("0.5", '"0.5"', "got `str` - at `$.latency_ms`"),
        ("0.5", "nan", ">= 1e-06 - at `$.latency_ms`"),
        ("= 4", "= 0", ">= 1 - at `$.queue_depth`"),
        ("= 4", "= true", "Expected `int`, got `bool` - at `$.queue_depth`"),
        ("= 4", "= 4\npage_size = 5000", "power of two"),
        ("= 4", "= 4\nversion = 2", "Upgrade"),
        ("= 4", '= 4\nkind = "target"', "not a storage layout"),
        ("= 4", "= 4\npage = 1", "unknown field 'page'"),
        ("latency_ms = 0.5", "", "does not give latency_ms"),
        pytest.param("mine", "e" * (1 << 20), "not a small text file", id="huge"),
        ("mine", "\0\1\2", "binary file"),
    ],
)
def test_a_faulty_layout_is_refused_with_its_cause(toy, old, new, words):
    Path("mine.toml").write_text(LAYOUT.replace(old, new), "utf-8")
    assert words in refusal("plan", toy, "--layout", "mine.toml")


def test_bench_measures_a_layout_that_plan_takes(model, toy):
    measured = run_json("bench", model, "--write-layout", "here.toml")["layout"]
    assert run_json("plan", model, "--layout", "here.toml")["machine"]["layout"] == measured
    assert measured != vars(load_layout("nvme")) and 0 < measured["latency_ms"] < 1000
    assert "too small" in refusal("bench", toy, "--write-layout", "toy.toml")
    run("bench", model, code=2)
