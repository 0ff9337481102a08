from pathlib import Path

from ggufkit.container.metadata import text
from tests.helpers import cluster, run, run_json, write_gguf


def test_bytes_are_split_into_dense_experts_and_table(model):
    facts = run_json("inspect", model, "--tensors", "--keys")
    sizes = {name: group["size"] for name, group in facts["groups"].items()}
    assert (sizes["table"], sizes["experts"]) == (161_280 * 64, 3 * 3 * 8 * 512 * 32 * 2)
    assert sum(sizes.values()) == sum(tensor["size"] for tensor in facts["tensors"])
    assert {"name": "general.architecture", "type": "string", "value": "qwen4exp"} in facts["keys"]


def test_a_paged_model_shows_its_real_table_its_files_and_its_history(model):
    facts = run_json("inspect", cluster(model))
    assert (facts["kind"], facts["table"]["rows"], len(facts["files"])) == ("paged", 161_280, 3)
    assert "repack  from model.gguf" in run("inspect", "out.gguf").stdout


def test_text_from_a_model_cannot_drive_the_terminal():
    write_gguf("m.gguf", {"general.name": text("a\x1b[2Jb\nerror: c\udcff\u202e")}, {})
    shown = run("inspect", Path("m.gguf"), "--keys").stdout
    assert r"a\x1b[2Jb\nerror: c\udcff\u202e" in shown and "\x1b" not in shown
