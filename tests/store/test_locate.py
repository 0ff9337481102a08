import shutil
from pathlib import Path

import numpy as np

from ggufkit.container.metadata import text
from ggufkit.store.locate import distinct_models
from tests.helpers import floats, refusal, run, run_json, write_gguf


def test_the_folders_one_model_is_found_among_accessories(toy):
    ones = floats(np.ones(4))
    write_gguf("mmproj.gguf", {"general.architecture": text("clip")}, {"v.weight": ones})
    write_gguf("imatrix.gguf", {"general.type": text("imatrix")}, {"a.counts": ones})
    write_gguf("mtp.gguf", {}, {"blk.48.nextn.eh_proj.weight": ones})
    assert run_json("inspect")["model"] == "toy.gguf"


def test_the_latest_in_a_line_is_used_and_named(paged):
    run("repack", "--set", "a=b")
    result = run("inspect")
    assert "using out-repack.gguf, the latest" in result.stderr
    paged.unlink()
    assert run_json("inspect", ".")["model"] == "out-repack.gguf"


def test_a_model_that_is_named_twice_keeps_its_first_place():
    names = ["m.gguf", "a-00002-of-00002.gguf", "a-00001-of-00002.gguf", "m.gguf"]
    assert distinct_models(names) == names[:2]


def test_unrelated_models_or_none_are_refused(toy):
    shutil.copy(toy, "other.gguf")
    assert "other.gguf, toy.gguf" in refusal("inspect")
    assert "toy.gguf, other.gguf. Name one" in refusal("inspect", "toy.gguf", "other.gguf")
    assert "different models" in refusal("merge", "toy.gguf", "other.gguf")
    Path("empty").mkdir()
    assert "no model" in refusal("inspect", "empty")


def test_no_default_output_lands_in_the_hugging_face_cache(toy, monkeypatch):
    snapshot = Path("hub/models--a--b/snapshots/1")
    snapshot.mkdir(parents=True)
    source = toy.absolute()
    monkeypatch.chdir(snapshot)
    assert "Hugging Face cache" in refusal("merge", source)
