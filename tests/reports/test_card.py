"""The whole model card of `verify --markdown`."""

import json
import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import ggufkit
from ggufkit.container.metadata import Kind, Value, text, u32
from tests.helpers import (
    CALIBRATION,
    cluster,
    dense_parts,
    imatrix_for,
    quantized,
    refusal,
    run,
    with_changes,
)

URL = "https://huggingface.co/org/tuned"
HOSTILE = "x\n---\n```\n<img src=x> [a](http://b) /home/me/secret"


def strings(*items):
    return Value.array(Kind.STRING, items)


def source_with(keys, path="source.gguf"):
    values = {f"general.{k}": text(v) if isinstance(v, str) else v for k, v in keys.items()}
    return with_changes(dense_parts(), values, path=path)


def card_of(source, *outputs, code=0):
    outputs = outputs or [quantized(source, "Q8_0").path]
    quick = "--tokens", 64, "--skip", "data", "--no-greedy"
    result = run("verify", source, *outputs, "--markdown", *quick, code=code)
    return ModelCard(result.stdout), result.stderr


def test_the_front_matter_is_what_the_hub_reads():
    keys = {"source.repo_url": URL, "license": "Apache-2.0", "languages": strings("no", "en-GB")}
    tags = strings("transformers", "chat", "image-text-to-text")
    card, said = card_of(source_with(keys | {"tags": tags}))
    assert card.data.to_dict() == {
        "base_model": "org/tuned",
        "base_model_relation": "quantized",
        "license": "apache-2.0",
        "language": ["no"],
        "pipeline_tag": "image-text-to-text",
        "tags": ["gguf", "chat", "image-text-to-text"],
    }
    assert f"]({URL})" in card.text and "warning" not in said


@pytest.mark.parametrize(
    ("keys", "path", "base"),
    [
        ({"repo_url": f"{URL}/"}, "a.gguf", "org/tuned"),
        ({"source.huggingface.repository": "org/tuned"}, "a.gguf", "org/tuned"),
        ({}, "models--my-org--tuned-GGUF/snapshots/c0ffee/a.gguf", "my-org/tuned-GGUF"),
        ({"base_model.0.repo_url": URL}, "a.gguf", None),
        ({"source.repo_url": "https://github.com/org/tuned"}, "a.gguf", None),
    ],
)
def test_the_base_model_is_the_originals_own_repository_and_is_never_guessed(keys, path, base):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    card, said = card_of(source_with(keys, path))
    assert card.data.base_model == base
    assert ("names no base model" in said) == (base is None)


def test_a_value_that_the_outputs_removed_or_replaced_is_not_published():
    source = source_with({"source.repo_url": URL, "license": "gpl-3.0"})
    edits = "--unset", "general.source.repo_url", "--set", "general.license=mit"
    run("repack", source, *edits, "-o", "out.gguf")
    card, _ = card_of(source, "out.gguf")
    assert card.data.license == "mit" and "tuned" not in str(card)


def test_the_chart_has_a_bar_for_each_output_that_passed_in_order_of_size():
    source = source_with({})
    outputs = [quantized(source, k, output=f"{k}.gguf").path for k in ("Q8_0", "Q4_0", "Q5_0")]
    Path("cut.gguf").write_bytes(b"GGUF")
    card, _ = card_of(source, *outputs, "cut.gguf", code=1)
    names, bars = zip(*re.findall(r"^(\S+) .* KiB  ([█▏]+) ", card.text, re.M), strict=True)
    assert names == ("Q4_0.gguf", "Q5_0.gguf", "Q8_0.gguf")
    assert len(bars[0]) > len(bars[1]) > len(bars[2])
    assert card.text.count("cut.gguf") == 1 and "llama-server -m Q8_0.gguf" in card.text


def test_it_tells_how_each_file_was_made_and_names_no_text():
    source, private = source_with({}), shutil.copy(CALIBRATION, "diary.txt")
    calibrated = "--calibrate", private, "--calibrate", "auto", "--calibrate-tokens", 1024
    run("quantize", source, "--bpw", 12, *calibrated, "-o", "a.gguf")
    quantized(source, "Q4_0", "--imatrix", imatrix_for(source), output="b.gguf")
    card, _ = card_of(source, "a.gguf", "b.gguf", shutil.copy("b.gguf", "c.gguf"))
    a, b, c = card.text.partition("How it was made")[2].strip().splitlines()
    assert ggufkit.__version__ in a and "12 bits per weight" in a and "GPTQ on 1,024 tokens" in a
    assert "ggufkit's text and the publisher's text" in a and "diary" not in str(card)
    assert "`Q4_0`" in b and "imatrix" in b and "GPTQ" not in b
    assert "no manifest" in c and "imatrix" in c


def test_a_paged_model_is_run_through_the_bridge(model):
    card = run("verify", model, cluster(model), "--markdown", "--skip", "behaviour").stdout
    assert "\nggufkit exec out.gguf -- llama-server\n" in card


def test_a_glob_over_a_vision_models_release_may_name_the_projector_and_the_original():
    source = source_with({"name": "Tiny"})
    keys = {"general.architecture": text("clip"), "clip.vision.projection_dim": u32(32)}
    with_changes((keys, {}), {}, {"v.blk.0.ffn_up.weight": (32, 4)}, "mmproj-out.gguf")
    card, said = card_of(source, "mmproj-out.gguf", quantized(source, "Q8_0").path, source)
    assert "llama-server -m out.gguf --mmproj mmproj-out.gguf" in card.text
    assert "mmproj-* is left out" in said and "against `source.gguf`" in card.text


@pytest.mark.posix
def test_no_key_manifest_or_file_name_adds_markup_or_a_path():
    keys = dict.fromkeys(("name", "license", "license.link", "source.repo_url"), URL + HOSTILE)
    source = source_with(keys | dict.fromkeys(("tags", "languages"), strings(HOSTILE)))
    output = quantized(source, "Q4_0", output="a\n```\n<b>.gguf").path
    manifest = next(Path().glob("*.manifest.json"))
    options = {"type": HOSTILE, "size": 10**400, "vram_gib": [[HOSTILE]], "calibrate": [HOSTILE]}
    stored = json.loads(manifest.read_text()) | {"tool": HOSTILE, "options": options}
    manifest.write_text(json.dumps(stored | {"history": [{"options": HOSTILE}]}))
    card, _ = card_of(source, output.absolute())
    assert card.data.to_dict() == {"pipeline_tag": "text-generation", "tags": ["gguf"]}
    outside_of_code = re.split(r"^```.*", card.text, flags=re.M)[::2]
    assert len(outside_of_code) == 3 and not set("".join(outside_of_code)) & set("<[")
    assert "secret" not in str(card) and Path.cwd().name not in str(card)


def test_the_function_gives_the_table_unless_asked_for_the_whole_card():
    source = source_with({})
    report = ggufkit.verify(source, quantized(source, "Q8_0").path, tokens=64, skip="data")
    table = ggufkit.model_card(report)
    assert table.startswith("| File |") and table in ggufkit.model_card(report, whole=True)
    assert "without --markdown" in refusal("verify", source, "out.gguf", "--table-only")
