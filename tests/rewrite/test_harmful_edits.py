import pytest

import ggufkit
from ggufkit.container.metadata import INTEGER_KINDS, Kind, text, u32
from ggufkit.container.model import open_model
from ggufkit.errors import UsageError
from tests.helpers import cluster, dense_parts, put, refusal, run, with_changes

BROKEN_TEMPLATE = "tokenizer.chat_template={% if x %}"


@pytest.fixture
def dense():
    return with_changes(dense_parts(blocks=2), path="dense.gguf")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ("llama.block_count=1", "lies beyond the 1 blocks"),
        ("llama.block_count=29", "lacks the tensor blk.2."),
        ("llama.block_count:str=2", "must be u32"),
        ("llama.attention.head_count=3", "where the keys call for"),
        ("llama.rope.scaling.type=yarm", "must be one of"),
        ("llama.pooling_type=7", "can be at most 4"),
        ("general.architecture=qwen3", "lacks the key qwen3."),
        (BROKEN_TEMPLATE, "cannot parse"),
    ],
)
def test_an_edit_that_breaks_a_model_is_refused_with_its_key_and_the_cause(dense, edit, cause):
    message = refusal("repack", dense, "--set", edit)
    assert f"would not load with that {edit.partition('=')[0].partition(':')[0]}" in message
    assert cause in message


def test_the_keys_of_llama_cpps_own_saver_are_no_fault(dense):
    run("repack", dense, "--set", f"llama.pooling_type={2**32 - 1}", "-o", "out.gguf")
    assert ggufkit.validate("out.gguf").passed


def test_only_the_key_at_fault_is_named(dense):
    edits = ("--set", "general.name=x", "--set", BROKEN_TEMPLATE)
    said = refusal("split", dense, "--max-size", "1G", *edits)
    assert "would not load with that tokenizer.chat_template (" in said


def test_one_model_that_would_break_stops_a_whole_release(dense):
    deeper = with_changes(dense_parts(blocks=3), path="deeper.gguf")
    said = refusal("repack", dense, deeper, "--set", "llama.block_count=2", "-o", "fixed")
    assert "deeper.gguf would not load" in said


def test_keys_that_are_sound_only_together_may_be_set_together(dense):
    keys = ("llama.attention.head_count=4", "llama.attention.head_count_kv=4")
    assert "would not load" in refusal("repack", dense, "--set", keys[1])
    run("repack", dense, "--set", keys[0], "--set", keys[1], "-o", "out.gguf")
    run("validate", "out.gguf")


def test_a_broken_model_can_be_mended_one_fault_at_a_time():
    faults = {"llama.block_count": text("2"), "tokenizer.chat_template": text("{% if")}
    broken = with_changes(dense_parts(blocks=2), faults, {"blk.1.ffn_up.weight": None}, "m.gguf")
    run("repack", broken, "--set", "general.name=x", "-o", "named.gguf")
    run("repack", "named.gguf", "--set", "llama.block_count:u32=2", "-o", "counted.gguf")
    put("template", "{{ messages }}")
    run("repack", "counted.gguf", "--set", "tokenizer.chat_template=@template", "-o", "out.gguf")
    structure = ggufkit.validate("out.gguf").verdicts[0].checks[0]
    assert [f.id for f in structure.findings if f.severity == "error"] == ["tensor.missing"]


def test_a_broken_model_does_not_get_a_further_fault():
    broken = with_changes(dense_parts(), {"llama.block_count": text("1")})
    assert "cannot parse" in refusal("repack", broken, "--set", BROKEN_TEMPLATE)


@pytest.mark.parametrize("key", ["feed_forward_length", "attention.head_count_kv"])
def test_an_architecture_whose_shapes_are_unknown_is_held_to_those_that_it_had(key):
    source = with_changes(dense_parts("olmo2", norms=(), **{"attention.head_count_kv": 2}))
    assert "were not checked" in run("validate", source).stdout
    assert "where the keys call for" in refusal("repack", source, "--set", f"olmo2.{key}=1")
    wrong = with_changes(dense_parts("olmo2", norms=()), {f"olmo2.{key}": u32(1)}, path="m.gguf")
    run("repack", wrong, "--set", f"olmo2.{key}={64 if 'feed' in key else 2}")


def test_an_architecture_that_is_wholly_unknown_gets_no_block_that_it_lacks():
    source = with_changes(dense_parts("novel", blocks=2))
    assert "no tensor of block 2" in refusal("repack", source, "--set", "novel.block_count=3")


def other_values(value):
    if value.kind in INTEGER_KINDS:
        return [0, 2 * value.decode() + 1]
    if value.kind is Kind.ARRAY and value.item_kind in INTEGER_KINDS:
        items = [int(item) for item in value.decode()]
        return [[0] * len(items), [2 * item + 1 for item in items], items * 2]
    return []


@pytest.mark.parametrize("paged", [pytest.param(False, marks=pytest.mark.long), True])
def test_whatever_edit_of_a_size_is_accepted_passes_validate(model, paged):
    source = cluster(model, "paged.gguf") if paged else model
    accepted = refused = 0
    for key, value in open_model(source).metadata.items():
        for other in other_values(value) if (".ple." if paged else "qwen4exp.") in key else ():
            options, job = ggufkit.Options(set=(f"{key}={other}",)), ggufkit.Job(force=True)
            try:
                plan = ggufkit.plan_repack(source, "out.gguf", options, job)
            except UsageError:
                refused += 1
                continue
            accepted += 1
            ggufkit.write(plan, job)
            assert ggufkit.validate("out.gguf").verdicts[0].checks[0].status == "passed", options
    assert accepted >= 3 and refused >= 10
