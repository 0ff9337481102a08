from pathlib import Path

import gguf
import numpy as np
import pytest

import ggufkit
from ggufkit.container.metadata import Kind, Value, text
from ggufkit.container.model import split_keys
from ggufkit.store.manifest import IMATRIX_KEY
from tests.helpers import (
    contents,
    dense_parts,
    floats,
    imatrix_for,
    parts_of,
    refusal,
    run,
    with_changes,
    write_gguf,
)


def test_keys_keep_their_type_and_place_and_new_ones_go_last(toy):
    Path("template").write_text("{{ hi }}")
    edits = ["qwen4exp.ple.eos_token_id=7", "tokenizer.chat_template=@template", "a=1.5", "b=true",
             "c=plain words", "d:i16[]=[1,-2]", "e:str=12", "f=@@x", "g=12"]  # fmt: skip
    run("repack", toy, "-o", "out.gguf", *(word for edit in edits for word in ("--set", edit)))
    fields = gguf.GGUFReader("out.gguf").fields
    found = [(fields[e.split("=")[0].split(":")[0]]) for e in edits]
    assert [(field.types[-1].name, field.contents()) for field in found] == [
        ("UINT32", 7), ("STRING", "{{ hi }}"), ("FLOAT32", 1.5), ("BOOL", True),
        ("STRING", "plain words"), ("INT16", [1, -2]), ("STRING", "12"), ("STRING", "@x"),
        ("UINT32", 12),
    ]  # fmt: skip
    (old_keys, old_tensors), (new_keys, new_tensors) = parts_of(toy), parts_of("out.gguf")
    assert list(new_keys) == [*old_keys, *"abcdefg"]
    assert new_tensors == old_tensors


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ("qwen4exp.block_count=-1", "not a u32"),
        ("qwen4exp.block_count=1.5", "not a u32"),
        ("qwen4exp.ple.layers=3", "not a u32[]"),
        ("split.count=2", "cannot be set"),
        ("a:float=1", "no value type"),
        ("nothing", "KEY=VALUE"),
    ],
)
def test_a_wrong_edit_is_refused(toy, edit, words):
    assert words in refusal("repack", toy, "--set", edit)


def test_the_plan_goes_by_the_edited_keys(model):
    def traffic(*edits):
        options = ggufkit.Options(ram_gib=8, set=edits)
        return ggufkit.plan_repack(model, "out.gguf", options).placement.to_json()["forecast"][
            "ram"
        ]["bytes"]

    edit = "qwen4exp.expert_used_count=8"
    run("repack", model, "--set", edit, "-o", "edited.gguf")
    two_steps = ggufkit.plan_repack("edited.gguf", "out.gguf", ggufkit.Options(ram_gib=8))
    assert traffic() < traffic(edit) == two_steps.placement.to_json()["forecast"]["ram"]["bytes"]


def test_a_key_that_steers_the_model_is_no_exact_change_and_can_be_undone(model):
    printed = run("repack", model, "--set", "qwen4exp.expert_used_count=1", "-o", "out.gguf")
    assert "The change is lossy" in printed.stdout and "expert_used_count" in printed.stderr
    report = ggufkit.verify(model, ["out.gguf"], tokens=64, max_kld=9)
    structure, _, behaviour = report.verdicts[0].checks
    assert report.passed and not structure.measures["exact"] and behaviour.measures["mean_kld"] > 0
    assert "behaviour.kld" in run("verify", model, "out.gguf", "--max-kld", 1e-9, code=1).stdout
    run("restore", "out.gguf", "--check")


@pytest.mark.parametrize("edit", ["general.name=x", "qwen4exp.expert_used_count=2"])
def test_a_name_and_a_value_that_stays_are_exact(model, edit):
    assert "The change is exact" in run("repack", model, "--set", edit, "-o", "out.gguf").stdout
    assert "the change is exact" in run("verify", model, "out.gguf", "--tokens", 16).stdout


@pytest.mark.parametrize("step", [("--table-only",), ("--type", "Q8_0")])
def test_no_later_step_undoes_an_edit(model, step):
    run("repack", model, *step, "--set", "general.file_type=99", "-o", "out.gguf")
    assert gguf.GGUFReader("out.gguf").fields["general.file_type"].contents() == 99


def test_an_edit_of_the_hash_rebinds_a_paged_table_and_can_be_undone(paged):
    run("repack", paged, "--set", "qwen4exp.ple.eos_token_id=5", "-o", "next.gguf")
    old, new = (parts_of(path)[0]["ggufkit.table.binding"] for path in (paged, "next.gguf"))
    assert old != new
    run("restore", "next.gguf", "-o", "back")


def test_an_edit_that_breaks_a_later_step_is_not_blamed_on_the_file(model):
    message = refusal("split", model, "--ram-gib", 8, "--set", "qwen4exp.expert_used_count=0")
    assert "would not load with that qwen4exp.expert_used_count" in message


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("tokenizer.chat_templat", "tokenizer.chat_template"),
        ("general.nmae", "general.name"),
        ("qwen4exp.context_lenght", "qwen4exp.context_length"),
        ("qwen4exp.ple.ngram_sise", "qwen4exp.ple.ngram_size"),
        ("llama.block_count", "qwen4exp.block_count"),
        ("block_count", "qwen4exp.block_count"),
        ("tokenizer.chat_template", None),
        ("tokenizer.chat_template.rag", None),
        ("general.base_model.0.name", None),
        ("general.mine", None),
        ("qwen4exp.ple.ngram_size", None),
    ],
)
def test_a_misspelt_key_that_llama_cpp_reads_is_refused_unless_it_has_a_type(toy, key, meant):
    edit = f"{key}=3"
    if meant and not meant.startswith("general."):
        message = refusal("repack", toy, "--set", edit)
        assert f"Did you mean {meant}?" in message
        edit = message.split()[-1].replace("VALUE", "3")
    said = run("repack", toy, "--set", edit, "--dry-run").stderr
    warnings = [line for line in said.splitlines() if "Did you mean" in line]
    expected = f"warning: --set adds the unknown key {key}. Did you mean {meant}?"
    assert warnings == ([expected] if meant else [])


def test_unset_removes_just_its_keys_and_is_exact_and_undone_to_the_byte(model):
    source = with_changes(parts_of(model), {"a": text("1"), "a.b": text("2")}, path="m.gguf")
    removals = ("--unset", "general.name", "--unset", "a")
    assert "The change is exact" in run("repack", source, *removals, "-o", "out.gguf").stdout
    (old_keys, old_tensors), (new_keys, new_tensors) = parts_of(source), parts_of("out.gguf")
    assert list(new_keys) == [key for key in old_keys if key not in ("general.name", "a")]
    assert new_tensors == old_tensors
    report = run("verify", source, "out.gguf", "--tokens", 16).stdout
    assert "the change is exact" in report and "general.name was unset" in report
    run("restore", "out.gguf", "-o", "back")
    assert Path("back/m.gguf").read_bytes() == source.read_bytes()


def test_unsetting_a_key_that_steers_the_model_is_lossy_to_verify_too():
    base = {"llama.rope.freq_base": Value.of(Kind.F32, 2.0)}
    source = with_changes(dense_parts(), base, path="m.gguf")
    printed = run("repack", source, "--unset", *base, "-o", "out.gguf")
    assert "The change is lossy" in printed.stdout and "without llama.rope" in printed.stderr
    report = ggufkit.verify(source, ["out.gguf"], tokens=64, max_kld=9)
    structure, _, behaviour = report.verdicts[0].checks
    assert report.passed and not structure.measures["exact"] and behaviour.measures["mean_kld"] > 0
    run("restore", "out.gguf", "--check")


def test_verify_knows_the_edits_of_earlier_steps(model):
    run("repack", model, "--unset", "general.name", "--set", "a:u8=1", "-o", "one.gguf")
    run("split", "one.gguf", "--max-size", "1GiB", "--set", "b=2", "-o", "two.gguf")
    run("verify", model, "two.gguf", "--skip", "behaviour")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("general.nmae",), "no key 'general.nmae'. The nearest is general.name"),
        (("block_count",), "The nearest is qwen4exp.block_count"),
        (("split.count",), "cannot be unset"),
        (("general.alignment",), "cannot be unset"),
        (("ggufkit.table.id",), "cannot be unset"),
        (("general.architecture",), "would not load without general.architecture"),
        (("qwen4exp.block_count",), "would not load without qwen4exp.block_count"),
        (("qwen4exp.attention.head_count_kv",), "would not load without"),
        (("tokenizer.ggml.tokens",), "would not load without tokenizer.ggml.tokens"),
        (("general.name", "--set", "general.name:str=x"), "both name general.name"),
        (("general.name", "--table-only"), "--unset has no effect"),
    ],
)
def test_a_wrong_unset_is_refused(model, options, words):
    assert words in refusal("repack", model, "--unset", *options)


def test_a_malformed_key_can_be_unset_though_another_fault_lies_behind_it():
    faults = {"llama.rope.freq_base": text("high")}, {"blk.0.ffn_up.weight": None}
    run("repack", with_changes(dense_parts(), *faults), "--unset", "llama.rope.freq_base")


def test_no_later_step_brings_an_unset_key_back(model):
    run("repack", model, "--type", "Q8_0", "--unset", "general.file_type", "-o", "out.gguf")
    assert "general.file_type" not in parts_of("out.gguf")[0]


def test_unset_also_takes_a_later_shards_copy_of_the_key():
    for i in range(2):
        keys = {"general.architecture": text("toy"), "a": text("private"), **split_keys(i, 2, 2)}
        write_gguf(f"m-0000{i + 1}-of-00002.gguf", keys, {f"t{i}": floats([1, 2])})
    run("repack", "m-00001-of-00002.gguf", "--unset", "a", "-o", "out.gguf")
    assert [b"private" in data for data in contents(".", "out*.gguf").values()] == [False] * 2
    run("restore", "out-00001-of-00002.gguf", "--check")


def test_unsetting_a_quantizers_key_is_no_sign_that_types_may_have_changed():
    source = with_changes(dense_parts(), {IMATRIX_KEY: text("imatrix.dat")}, path="m.gguf")
    run("repack", source, "--unset", IMATRIX_KEY, "-o", "out.gguf")
    keys, tensors = parts_of("out.gguf")
    _, shape, data = tensors[name := "blk.0.ffn_up.weight"]
    halves = np.frombuffer(data, np.float32).astype(np.float16).tobytes()
    write_gguf("out.gguf", keys, tensors | {name: ("F16", shape, halves)})
    said = run("verify", source, "out.gguf", "--skip", "behaviour", code=1).stdout
    assert "the change is exact" in said and name in said


def test_rounding_by_an_imatrix_passes_verify_after_its_key_is_unset(model):
    skewed = imatrix_for(model, sums=lambda shape: np.random.default_rng(0).random(shape) ** 30)
    run("quantize", model, "Q4_K", "--imatrix", skewed, "-o", "q.gguf")
    run("repack", "q.gguf", "--unset", IMATRIX_KEY, "-o", "out.gguf")
    run("verify", model, "out.gguf", "--skip", "behaviour")


@pytest.mark.parametrize("key", ["adapter.lora.alpha", "xielu.beta"])
def test_a_key_that_llama_cpp_computes_with_is_no_exact_edit_whatever_its_prefix(toy, key):
    assert "The change is lossy" in run("repack", toy, "--set", f"{key}:f32=2").stdout
