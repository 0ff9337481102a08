"""The rules of `validate` against llama.cpp's loader, its source and its own files."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

import ggufkit
from benchmarks import loader_agreement
from benchmarks.loader_agreement import complaint_of, refusal_of
from ggufkit.container.metadata import Kind, Value, text, u32
from ggufkit.llamacpp.architectures import ARCHITECTURES
from ggufkit.llamacpp.jinja import syntax_error
from ggufkit.llamacpp.targets import load_target
from ggufkit.llamacpp.tensors import may_have_tensor
from oracles import llama_cpp, models
from tests.check.test_validate_kinds import adapter, reranker
from tests.helpers import FIXTURE, dense_parts, parts_of, run, run_json, with_changes, write_gguf
from tests.llamacpp.test_jinja import PARSED, REFUSED

WITH_SHAPES = [name for name, row in ARCHITECTURES.items() if row.block_tensors]


def source(name):
    return (llama_cpp.source() / "src" / name).read_text()


def names(prefix):
    """What llama.cpp's source calls each architecture, or each tensor."""
    return dict(re.findall(rf'\{{ *({prefix}_\w+), *"([^"]*)"', source("llama-arch.cpp")))


def classes():
    """The class that loads each architecture."""
    cases = re.findall(r"case (LLM_ARCH_\w+):\s*return new (\w+)", source("llama-model.cpp"))
    return {names("LLM_ARCH")[constant]: name for constant, name in cases}


def test_every_sound_original_loads_and_passes():
    assert [str(c) for c in loader_agreement.unchanged() if c.refusal or c.complaint] == []


def test_the_files_of_llama_cpps_own_saver_pass_and_are_models():
    saved = llama_cpp.saved_models(Path("saved"), "|".join([*WITH_SHAPES, "gpt2", "mamba"]))
    assert len(saved) >= len(WITH_SHAPES)
    report = ggufkit.validate(saved)
    assert [(v.model, v.kind) for v in report.verdicts if not v.passed or v.kind != "model"] == []


def test_validate_and_llama_cpp_agree_on_which_changed_models_load():
    """benchmarks/loader_agreement.py runs 1,000."""
    cases = list(loader_agreement.changed(seed=1, count=150))
    assert 30 < sum(not case.refusal for case in cases) < 120
    disagreements = [str(case) for case in cases if not case.agrees]
    assert len(disagreements) <= 3, "\n".join(disagreements)


@pytest.mark.parametrize("name", [name for name in WITH_SHAPES if ARCHITECTURES[name].mtp_tensors])
def test_a_block_that_predicts_a_further_token_has_the_shapes_that_llama_cpp_wants(name):
    keys, tensors = parts = parts_of(models.tiny() / f"{name}.gguf")
    blocks, hidden = (keys[f"{name}.{key}"].decode() for key in ("block_count", "embedding_length"))
    if f"blk.{blocks - 1}.nextn.enorm.weight" in tensors:
        return assert_it_loads_only_whole(parts, {}, {}, f"blk.{blocks - 1}.")
    own = {"eh_proj": (2 * hidden, hidden), "enorm": (hidden,), "hnorm": (hidden,)}
    more = {f"{name}.block_count": u32(blocks + 1), f"{name}.nextn_predict_layers": u32(1)}
    if name == "qwen4exp":
        own |= {f"hc_head_{n}": tensors[f"output_hc_{n}.weight"] for n in ("norm", "down", "up")}
        own["hnorm"] = own["hc_head_norm"]
    for key in (f"{name}.attention.compress_ratios", f"{name}.attention.recurrent_layers"):
        if key in keys:
            items = keys[key].decode()
            more[key] = Value.array(keys[key].item_kind, items + items[-1:])
    last, new = f"blk.{blocks - 1}.", f"blk.{blocks}."
    block = {n.replace(last, new): each for n, each in tensors.items() if n.startswith(last)}
    block |= {f"{new}nextn.{n}.weight": each for n, each in own.items()}
    assert_it_loads_only_whole(parts, more, block, new)


def assert_it_loads_only_whole(parts, more, block, new):
    path = with_changes(parts, more, block)
    assert (refusal_of(path), complaint_of(path)) == ("", "")
    path = with_changes(parts, more, block | {f"{new}nextn.enorm.weight": None})
    assert refusal_of(path) and complaint_of(path)


def test_the_adapter_and_the_reranker_of_the_tests_load():
    head = {"output.weight": (32, 2048)}  # llama.cpp cannot adapt embeddings that serve as one
    base = with_changes(dense_parts(), tensors=head, path="base.gguf")
    assert not refusal_of(base, "--lora", with_changes(adapter()))
    unpaired = with_changes(adapter(), tensors={"token_embd.weight.lora_a": None})
    assert refusal_of(base, "--lora", unpaired) and complaint_of(unpaired)
    assert not refusal_of(with_changes(reranker()))


def test_real_files_pass_without_a_warning():
    files = (*map(models.gguf, models.HUB_NAMES), models.projector(), models.imatrix("smollm2"))
    strictly = ("--target", "llama.cpp", "--fail-on", "warning", "--ignore", "private.path")
    report = run_json("validate", *files, *strictly)
    assert [each["kind"] for each in report["models"]] == ["model", "model", "projector", "imatrix"]


def test_the_path_in_llama_imatrixs_file_is_found_and_llama_quantize_takes_the_clean_copy():
    printed = run("validate", models.imatrix("fixture"), code=1).stdout
    run(*shlex.split(re.search("`ggufkit (.*)`", printed)[1]), "-o", "clean.gguf")
    run("validate", "clean.gguf")
    assert b"calibration.txt" not in Path("clean.gguf").read_bytes()
    quantize = [llama_cpp.tool("quantize"), "--imatrix", "clean.gguf", FIXTURE, "q.gguf", "Q4_K_M"]
    subprocess.run(quantize, capture_output=True, check=True)
    run("validate", "q.gguf")


def test_llama_cpps_own_vocabularies_pass_but_for_one_that_is_named_after_a_folder():
    folder = llama_cpp.source() / "models"
    unnamed = ("--ignore", "vocabulary.pre-tokenizer")  # two of them are older than that key
    options = ("--target", "llama.cpp", "--fail-on", "warning", *unnamed)
    printed = run("validate", folder, *options, code=1).stdout
    assert printed.count(".gguf: passed") + 1 == len(list(folder.glob("*.gguf"))) > 15
    assert "aquila.gguf has a local path in general.name" in printed


def test_llama_cpps_own_templates_parse():
    paths = list((llama_cpp.source() / "models" / "templates").glob("*.jinja"))
    assert len(paths) > 80
    assert {path.name: syntax_error(path.read_text()) for path in paths} == dict.fromkeys(
        path.name for path in paths
    )


def test_llama_cpp_parses_just_the_templates_that_the_tests_say():
    def loads(template):
        keys = {"tokenizer.chat_template": text(template)}
        return not refusal_of(with_changes(dense_parts(), keys))

    assert list(filter(loads, [*PARSED, *REFUSED])) == PARSED


def test_no_tensor_that_llama_cpp_loads_is_called_stray():
    code = "".join(path.read_text() for path in (llama_cpp.source() / "src/models").glob("*.cpp"))
    loaders = dict(re.findall(r"^void (\w+)::load_arch_tensors(.*?)^}", code, re.M | re.S))
    parents = dict(re.findall(r"struct (\w+) *: *public (\w+)", source("models/models.h")))
    tensors, strays, seen = names("LLM_TENSOR"), [], 0
    for architecture, name in classes().items():
        while name and architecture not in (*WITH_SHAPES, "clip"):
            for constant in re.findall(r"tn\((LLM_TENSOR_\w+)", loaders.get(name, "")):
                tensor, seen = f"{tensors[constant].replace('%d', '1')}.weight", seen + 1
                strays += [(architecture, tensor)] * (not may_have_tensor(architecture, tensor))
            name = None if name in loaders else parents.get(name)
    assert seen > 2000 and strays == []


def test_the_target_lists_the_names_in_llama_cpps_source():
    target, code = load_target("llama.cpp"), source("llama-vocab.cpp")
    assert set(target.architectures) == {*classes(), "controlvector"}
    assert set(target.tokenizers) == set(re.findall(r'tokenizer_model == "(.+?)"', code))
    assert set(target.pre_tokenizers) == set(re.findall(r'tokenizer_pre == "(.+?)"', code))


@pytest.mark.parametrize(
    ("field", "key"),
    [
        ("architectures", "general.architecture"),
        ("tokenizers", "tokenizer.ggml.model"),
        ("pre_tokenizers", "tokenizer.ggml.pre"),
    ],
)
def test_the_older_target_lists_the_names_that_its_build_knows(field, key):
    def is_known(name):
        keys = {"general.architecture": text("llama"), "tokenizer.ggml.model": text("gpt2")}
        keys |= {"tokenizer.ggml.merges": Value.array(Kind.STRING, []), key: text(name)}
        command = [
            llama_cpp.older_tool("tokenize"),
            "-m",
            write_gguf("m.gguf", keys, {}),
            "-p",
            "a",
        ]
        said = subprocess.run(command, capture_output=True, errors="replace").stderr
        return not re.search(f"(unknown|unsupported) .*'{re.escape(name)}'", said)

    new, old = (
        {*getattr(load_target(name), field)} - {"clip", "controlvector"}
        for name in ("llama.cpp", "llama.cpp-b9222")
    )
    assert set(filter(is_known, new)) == old < new
