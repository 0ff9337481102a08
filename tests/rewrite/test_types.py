import gc
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

from ggufkit.container.metadata import text, u32
from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE
from ggufkit.quant import codec
from ggufkit.quant.imatrix import Imatrix
from ggufkit.store.manifest import read_manifest
from tests.helpers import (
    HELD_OUT,
    floats,
    imatrix_for,
    moe_model,
    parts_of,
    patch,
    quantized,
    refusal,
    run,
    tensor_bytes,
    toy_model,
    types_of,
    write_gguf,
)  # fmt: skip

UP, DOWN = "blk.1.ffn_up_exps.weight", "blk.1.ffn_down_exps.weight"
ODD = "blk.0.ffn_gate.weight"


def values(tensor):
    return codec.decode(tensor.type, np.frombuffer(tensor_bytes(tensor), np.uint8))


def test_matrices_change_and_float_tensors_and_the_table_do_not(model):
    result = run("quantize", model, "iq3", "-o", "out.gguf")
    old, new = types_of(model), types_of("out.gguf")
    assert (new[UP], new[DOWN], new["token_embd.weight"]) == ("IQ3_S", "IQ4_NL", "Q6_K")
    kept = [
        n
        for n in old
        if n == TABLE or any(w in n for w in ("norm", "conv", "gate_inp", "indexer.k_"))
    ]
    assert len(kept) > 20 and all(old[name] == new[name] for name in kept)
    assert "fall back to IQ4_NL: IQ3_S needs rows in multiples of 256, not 32" in result.stderr
    assert quantized(model, "int4", "--pure").tensors["token_embd.weight"].type.name == "IQ4_XS"


def test_the_error_that_is_reported_and_kept_is_the_real_one(model):
    shown = run("quantize", model, "Q4_0", "-o", "out.gguf").stdout
    errors = read_manifest(Path("out.manifest.json")).errors
    old, new = (values(open_model(Path(path)).tensors[UP]) for path in (model, "out.gguf"))
    assert errors["tensors"][UP] == {
        "from": "F16", "to": "Q4_0",
        "error": pytest.approx(np.linalg.norm(new - old) / np.linalg.norm(old), 1e-3),
    }  # fmt: skip
    experts = errors["groups"]["experts"]
    assert experts["after"] == experts["before"] * 18 / 64 and f"{experts['error']:.2%}" in shown
    assert "lossy step" in refusal("restore", "out.gguf", "-o", "back")


def test_a_selection_changes_and_the_rest_is_copied(model):
    run(
        "repack",
        model,
        "--tensor-type",
        r"blk\.1\.ffn_up_exps=q8_0",
        "--tensor-type",
        "up_exps=Q5_0",
        "-o",
        "out.gguf",
    )
    (_, old), (_, new) = parts_of(model), parts_of("out.gguf")
    changed = {name: new[name][0] for name in old if old[name] != new[name]}
    assert changed == {UP.replace("1", "0"): "Q5_0", UP: "Q8_0", UP.replace("1", "2"): "Q5_0"}


def test_requantizing_warns_with_the_extra_error_and_the_same_type_is_copied(model):
    first = quantized(model, "Q4_0", output="first.gguf")
    assert "added an RMS error of 1" in run("quantize", "first.gguf", "iq3").stderr
    assert types_of("first-quantize.gguf")[DOWN] == "Q4_0"  # IQ4_NL would be no smaller
    assert tensor_bytes(quantized("first.gguf", "Q4_0").tensors[UP]) == tensor_bytes(
        first.tensors[UP]
    )


def test_the_bytes_do_not_depend_on_threads(model):
    imatrix = imatrix_for(model, sums=np.random.default_rng(0).random)
    one = quantized(model, "iq3", "--threads", 1, "--imatrix", imatrix, output="a.gguf")
    many = quantized(model, "iq3", "--threads", 5, "--max-memory", "400M", "--imatrix", imatrix)
    assert one.path.read_bytes() == many.path.read_bytes()


def as_legacy(path):
    entries = {
        n.removesuffix(".in_sum2"): t[2] for n, t in parts_of(path)[1].items() if n.endswith("sum2")
    }
    records = (
        struct.pack(f"<I{len(n)}sII", len(n), n.encode(), 1, len(d) // 4) + d
        for n, d in entries.items()
    )
    Path("imatrix.dat").write_bytes(struct.pack("<I", len(entries)) + b"".join(records))
    return Path("imatrix.dat")


def test_each_expert_follows_its_own_importance_in_either_form(model):
    def one_column_each(shape):
        return 1 + 1e3 * (np.arange(shape[1]) % 32 == np.arange(shape[0])[:, None])

    imatrix = imatrix_for(model, sums=one_column_each)
    new = quantized(model, "IQ4_NL", "--imatrix", imatrix).tensors[UP]
    errors = (
        np.square(values(new) - values(open_model(model).tensors[UP]))
        .reshape(8, -1, 32)
        .sum(axis=1)
    )
    assert errors.argmin(axis=1).tolist() == list(range(8))
    legacy = quantized(model, "IQ4_NL", "--imatrix", as_legacy(imatrix), output="legacy.gguf")
    assert tensor_bytes(legacy.tensors[UP]) == tensor_bytes(new)


@pytest.mark.parametrize(("tensor", "entry"), [("gate_up", "up"), ("up", "gate_up")])
def test_an_entry_serves_what_its_tensor_is_fused_with(tensor, entry):
    def renamed(source, path, part):
        metadata, tensors = parts_of(source)
        tensors = {name.replace("_up_", f"_{part}_"): each for name, each in tensors.items()}
        return write_gguf(path, metadata, tensors)

    imatrix = imatrix_for(moe_model(), sums=np.random.default_rng(0).random)
    expected = quantized("moe.gguf", "iq3", "--imatrix", imatrix, output="a.gguf").tensors[UP]
    source, imatrix = renamed("moe.gguf", "m.gguf", tensor), renamed(imatrix, "i.gguf", entry)
    found = quantized(source, "iq3", "--imatrix", imatrix).tensors
    assert tensor_bytes(found[UP.replace("_up_", f"_{tensor}_")]) == tensor_bytes(expected)


def test_an_entry_must_fit_only_if_its_tensor_is_quantized():
    metadata, entries = parts_of(imatrix_for(moe_model()))
    write_gguf("odd.gguf", metadata, entries | {f"{UP}.in_sum2": floats(np.ones((1, 7)))})
    command = ("quantize", "moe.gguf", "iq3", "--imatrix", "odd.gguf")
    assert f"7 values for {UP}" in refusal(*command)
    run(*command, "--tensor-type", f"{UP}=keep")


def test_an_imatrix_with_zeros_is_reported_before_the_work(model):
    imatrix = imatrix_for(
        model, sums=lambda shape: np.ones(shape) * (np.arange(shape[0]) != 3)[:, None]
    )
    assert (
        "1 experts of blk.0.ffn_down_exps.weight"
        in run("quantize", model, "iq3", "--imatrix", imatrix, "--dry-run").stderr
    )
    assert "only zeros" in refusal(
        "quantize", model, "iq3", "--imatrix", imatrix_for(model, sums=np.zeros)
    )


@pytest.mark.parametrize("options", [["--dry-run"], []])
def test_a_command_lets_go_of_its_imatrix_without_the_garbage_collector(model, options):
    """Windows lets no one overwrite a file that is still mapped."""
    imatrix = imatrix_for(model)
    gc.collect()
    gc.disable()
    try:
        run("quantize", model, "iq3", "--imatrix", imatrix, *options)
        assert not [each for each in gc.get_objects() if type(each) is Imatrix]
    finally:
        gc.enable()


def test_an_imatrix_from_another_model_or_no_imatrix_is_refused(model, synthetic):
    assert "another model" in refusal(
        "quantize", model, "iq3", "--imatrix", imatrix_for(synthetic["qwen"])
    )
    assert "another kind of GGUF" in refusal("quantize", model, "iq3", "--imatrix", model)
    legacy = as_legacy(imatrix_for(model))
    legacy.write_bytes(legacy.read_bytes()[:-9])
    assert "cut off" in refusal("quantize", model, "iq3", "--imatrix", legacy)


def test_a_nan_scale_in_one_expert_stops_the_run_and_names_it(model):
    tensor = quantized(model, "Q8_0", output="bad.gguf").tensors[UP]
    patch("bad.gguf", tensor.offset + (5 * 32 + 7) * tensor.row_bytes + 34, b"\x00\x7e")
    assert f"{UP}, expert 5, row 7 holds NaN" in refusal("quantize", "bad.gguf", "iq3")


def with_value(value, kind="F32", width=256):
    """Writes a model with one odd value among usual ones."""
    values = np.random.default_rng(0).normal(0, 0.05, (64, width)).astype(np.float32)
    values[3, 5] = value
    data = gguf.quantize(values, gguf.GGMLQuantizationType[kind]).tobytes()
    metadata, tensors = parts_of(moe_model())
    return write_gguf("m.gguf", metadata, tensors | {ODD: (kind, (width, 64), data)})


@pytest.mark.parametrize(
    ("kind", "value"),
    [("F16", 1e5), ("Q8_0", 1e7), ("Q4_0", 1e6), ("Q4_1", -1e5), ("Q4_K", 1e9), ("IQ3_S", 1e30)],
)
def test_a_value_beyond_a_types_range_is_refused_with_a_way_to_keep_it(kind, value):
    said = refusal("quantize", with_value(value), kind, "--pure").splitlines()[-1]
    assert f"{ODD} holds a value" in said and f"beyond the range of {kind}" in said
    out = quantized("m.gguf", kind, "--pure", "--tensor-type", said.split("'")[1])
    assert out.tensors[ODD].type.name == "F32"


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_0", "Q4_1", "Q4_K", "Q6_K", "IQ4_XS"])
def test_a_large_value_that_a_types_scales_reach_is_written(kind):
    out = quantized(with_value(2e5), kind, "--pure")
    assert values(out.tensors[ODD]).max() == pytest.approx(2e5, 0.02)


def test_bf16_does_not_fall_back_to_f16():
    out = quantized(with_value(1e5, "BF16", width=272), "Q4_K_M")
    assert out.tensors[ODD].type.name == "BF16"


def test_a_tensor_that_is_too_small_for_a_type_is_refused():
    metadata, tensors = parts_of(moe_model())
    write_gguf("m.gguf", metadata, tensors | {ODD: floats(np.full((2, 32), 1e-12))})
    assert f"{ODD} would lose 100%" in refusal("quantize", "m.gguf", "F16")


@pytest.mark.parametrize("more", [(), ("--cluster-ngrams", "--corpus", HELD_OUT)])
def test_a_table_with_a_value_beyond_its_new_type_is_refused(more):
    table = open_model(toy_model("toy.gguf", width=32)).tensors[TABLE]
    patch("toy.gguf", table.offset + 999 * table.row_bytes, np.float32(1e5).tobytes())
    assert "beyond the range of F16" in refusal("repack", "toy.gguf", "--table-type", "F16", *more)


def test_an_old_imatrix_with_one_row_for_all_heads_of_latent_attention_serves_them():
    random = np.random.default_rng(0)
    tensors = {f"blk.0.attn_{p}_b.weight": floats(random.standard_normal((4, 8, 64))) for p in "kv"}
    metadata = {"general.architecture": text("deepseek2"), "deepseek2.block_count": u32(1)}
    write_gguf("m.gguf", metadata, tensors)
    row = 1 + 100 * random.random(64) ** 8
    new = imatrix_for("m.gguf", sums=lambda shape: np.broadcast_to(row, shape))
    old = write_gguf("old.gguf", {}, {f"{n}.in_sum2": floats(row[None]) for n in tensors})
    run("quantize", "m.gguf", "IQ4_NL", "--imatrix", new, "-o", "new.gguf")
    assert (
        parts_of(quantized("m.gguf", "IQ4_NL", "--imatrix", old).path)[1] == parts_of("new.gguf")[1]
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--type", "Q7_K"), "Q4_K_M"),
        (("--tensor-type", "nothing=iq3"), "matches no tensor"),
        (("--tensor-type", "per_layer=iq3", "--table-type", "keep"), "--table-type"),
        (("--tensor-type", "(=iq3"), "no regular expression"),
        (("--tensor-type", "iq3"), "REGEX=TYPE"),
        ((), "nothing to change"),
    ],
)
def test_a_wrong_selection_is_refused(model, options, words):
    assert words in refusal("repack", model, *options)
