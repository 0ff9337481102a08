"""The gates on rotated files, most of them another tool's."""

import pytest

import ggufkit
from ggufkit.container.metadata import text, u32
from tests.defects import DEFECTS, planted
from tests.gptq import gptq_file
from tests.helpers import parts_of, quantized, with_changes, write_gguf
from tests.rotation import BAD_KEYS, KEY, integers, llama, prefixed, rotated_parts, strings

UP = "blk.1.ffn_up.weight"


def findings(original, output, **options):
    (verdict,) = ggufkit.verify(original, output, **options).verdicts
    return verdict.findings


def ids(found):
    return {finding.id for finding in found}


@pytest.mark.parametrize("options", [{}, {"signs": False}, {"embeddings": True, "block": 128}])
def test_a_sound_rotation_passes_against_an_original_in_any_basis(options):
    theirs = write_gguf("theirs.gguf", *rotated_parts(source := llama(), **options))
    quantized(source, "Q4_0", "--rotate")
    quantized(source, "Q4_0", output="plain.gguf")
    assert findings(source, theirs) == findings(theirs, source) == []
    for output in ("out.gguf", "plain.gguf"):
        assert ids(findings(theirs, output)) <= {"manifest.source"}


def lies(metadata):
    signs, names = (metadata[KEY + key].decode() for key in ("sign_values", "weight_names"))
    return {
        "one wrong sign": prefixed({"sign_values": integers(-signs[0], *signs[1:])}),
        "no signs": prefixed({"sign_mode": text("identity")}),
        "another block": prefixed({"block_size": u32(16)}),
        "an unlisted tensor": prefixed({"weight_names": strings(*names[1:])}),
        "no keys": {key: None for key in metadata if key.startswith(KEY)},
    }


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0"])
def test_keys_that_misdescribe_the_weights_fail_on_the_data(kind):
    source = llama()
    parts = parts_of(quantized(source, kind, "--rotate").path)
    for lie, keys in lies(parts[0]).items():
        found = findings(source, with_changes(parts, keys, path="lie.gguf"), skip="behaviour")
        assert any(each.startswith("data.") for each in ids(found)), lie


@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
def test_a_tensor_that_is_listed_but_not_rotated_is_named(kind):
    source = llama()
    plain = parts_of(quantized(source, kind).path)[1][UP]
    with_changes(parts_of(quantized(source, kind, "--rotate").path), {}, {UP: plain}, "lie.gguf")
    found = findings(source, "lie.gguf", skip="behaviour")
    assert found and all(UP in finding.message for finding in found)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("defect", [name for name in DEFECTS if "expert" not in name])
def test_a_defect_planted_before_rotating_is_caught(kind, defect):
    parts = parts_of(source := llama())
    damaged = with_changes(parts, {}, {UP: planted(parts[1][UP], DEFECTS[defect])}, "damaged.gguf")
    found = findings(source, quantized(damaged, kind, "--rotate").path, skip="behaviour")
    errors = [finding for finding in found if finding.severity == "error"]
    assert errors and all(UP in finding.message for finding in errors)


def test_calibrated_weights_are_judged_on_rotated_inputs():
    parts = rotated_parts(source := llama())
    gptq_file(write_gguf("theirs.gguf", *parts), "gptq.gguf")
    (verdict,) = ggufkit.verify(source, "gptq.gguf", skip="behaviour").verdicts
    assert verdict.passed and "by their products" in verdict.checks[1].summary
    changed = planted(parts[1][UP], DEFECTS["a low-rank change of 25%"])
    gptq_file(with_changes(parts, {}, {UP: changed}), "damaged.gguf")
    found = findings(source, "damaged.gguf", skip="behaviour")
    assert found and all(UP in finding.message for finding in found)


def test_only_a_rotated_output_may_add_a_guard_and_it_may_add_nothing_else():
    source, guard = llama(), {"blk.0.attn_q.input_scale": ("F8_E4M3", (1,), b"\x38")}
    assert not findings(source, with_changes(rotated_parts(source), {}, guard))
    scale = {"blk.0.attn_q.scale": ("F8_E4M3", (1,), b"\x38")}
    for parts, added in ((parts_of(source), guard), (rotated_parts(source), scale)):
        assert "structure.tensor" in ids(findings(source, with_changes(parts, {}, added)))


def test_validate_warns_of_a_file_that_older_builds_would_load():
    (verdict,) = ggufkit.validate(write_gguf("theirs.gguf", *rotated_parts(llama()))).verdicts
    assert verdict.passed and "rotation.unguarded" in ids(verdict.findings)


@pytest.mark.parametrize("edit", [*BAD_KEYS, "no version"])
def test_both_gates_fail_keys_that_llama_cpp_cannot_use(edit):
    keys = prefixed(BAD_KEYS.get(edit, {"version": None}))
    path = with_changes(rotated_parts(source := llama()), keys)
    for found in (ggufkit.validate(path).verdicts[0].findings, findings(source, path)):
        assert any(each.id.startswith("key.") and each.severity == "error" for each in found)
