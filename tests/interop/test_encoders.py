import re
from pathlib import Path

import numpy as np
import pytest

import oracles
from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import INTEGER_TYPES, TYPES
from ggufkit.quant import codec
from ggufkit.quant.formats import ENCODABLE, GPTQ_TYPES
from ggufkit.quant.gptq import Hessian, round_rows
from ggufkit.quant.imatrix import read_imatrix
from oracles import ggml, llama_cpp, models
from tests.by_the_document import rows_by_the_document
from tests.helpers import (
    CALIBRATION,
    FIXTURE,
    floats,
    parts_of,
    quantized,
    run,
    write_gguf,
)
from tests.interop.test_bridge import BRIDGE
from tests.quant.test_codec import UNEVEN, awkward_values, by_the_gguf_package, error
from tests.quant.test_gptq import COVARIANCE, WEIGHTS

QUANTIZED = [kind for kind in ENCODABLE if kind.quantized]
# ggml has no decoder for the plain types, or for Q8_1, which holds intermediate results.
DECODED = [
    k for k in TYPES.values() if k not in INTEGER_TYPES and k.name not in ("F32", "F64", "Q8_1")
]


def names(kind):
    return kind.name


@pytest.mark.parametrize("kind", TYPES.values(), ids=names)
def test_the_table_of_types_is_ggmls(kind):
    theirs = ggml.traits(kind.id)
    assert (theirs.name.decode().upper(), theirs.block, theirs.size) == (
        kind.name,
        kind.block,
        kind.size,
    )


@pytest.mark.parametrize("kind", DECODED, ids=names)
def test_any_bytes_decode_as_in_ggml(kind):
    blocks = np.random.default_rng(0).integers(0, 256, kind.nbytes([1 << 16]), np.uint8)
    theirs, ours = ggml.decode(kind, blocks), codec.decode(kind, blocks)
    sound = np.isfinite(theirs)
    assert sound.mean() > 0.8 and np.array_equal(sound, np.isfinite(ours))
    assert np.array_equal(ours[sound], theirs[sound])


@pytest.mark.parametrize("kind", ENCODABLE[:-1], ids=names)
@pytest.mark.parametrize("importance", [codec.EQUAL_IMPORTANCE, UNEVEN], ids=["even", "uneven"])
def test_our_blocks_decode_to_the_same_floats_in_ggml_and_gguf(kind, importance):
    blocks = codec.encode(kind, awkward_values(), importance)
    ours = codec.decode(kind, blocks)
    assert np.array_equal(ours, ggml.decode(kind, blocks))
    assert np.array_equal(ours, by_the_gguf_package(kind, blocks))


@pytest.mark.parametrize("kind", GPTQ_TYPES, ids=names)
def test_ggml_decodes_blocks_with_gptq_as_we_do(kind):
    blocks = round_rows(kind, WEIGHTS, Hessian.of(COVARIANCE)).ravel()
    assert np.allclose(ggml.decode(kind, blocks), codec.decode(kind, blocks), rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("kind", QUANTIZED, ids=names)
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "imatrix"])
def test_error_on_real_weights_is_within_one_percent_of_ggmls(kind, weighted):
    model = open_model(models.gguf("granite"))
    imatrix, ratios = read_imatrix(models.imatrix("granite"), model), []
    for name in (
        "blk.3.attn_v",
        "blk.10.ffn_down_exps",
        "blk.15.ffn_up_exps",
        "blk.20.attn_output",
    ):
        tensor = model.tensors[f"{name}.weight"]
        data = np.fromfile(tensor.path, np.uint8, 128 * tensor.row_bytes, offset=tensor.offset)
        rows = codec.decode(tensor.type, data).reshape(128, -1)
        weights = imatrix.for_tensor(tensor)[0] if weighted else np.ones(tensor.width)
        given = weights if weighted or kind.name.startswith(("IQ1", "IQ2", "IQ3")) else None
        both = (
            codec.encode(kind, rows, codec.Importance.of(weights)),
            ggml.encode(kind, rows, given),
        )
        ours, theirs = (
            error(rows, ggml.decode(kind, b).reshape(rows.shape), weights) for b in both
        )
        ratios.append(ours / theirs)
    assert np.mean(ratios) <= 1.01


@pytest.mark.parametrize(
    ("name", "kind"),
    [("smollm2", "Q4_K"), ("smollm2", "Q6_K"), ("granite", "iq3"), ("granite", "int4")],
)
def test_requantized_real_models_generate_in_llama_cpp(name, kind):
    model = quantized(models.gguf(name), kind, "--imatrix", models.imatrix(name))
    prompt = ("-p", "The capital of Italy is Rome. The capital of France is", "-n", 4, "--temp", 0)
    assert "Paris" in oracles.run(
        llama_cpp.tool("completion"), "-m", model.path, *prompt, "-no-cnv", "-c", 256
    )


def test_a_legacy_imatrix_weighs_as_its_gguf_form_does():
    source, model = models.imatrix("granite"), open_model(models.gguf("granite"))
    oracles.run(llama_cpp.tool("imatrix"), "-m", model.path, "--in-file", source,
                "--output-format", "dat", "-o", "old.dat")  # fmt: skip
    new, old = read_imatrix(source, model), read_imatrix(Path("old.dat"), model)
    assert new.sums.keys() == old.sums.keys() and not old.counts
    for name in new.sums:
        for a, b in zip(
            *(each.for_tensor(model.tensors[name]) for each in (new, old)), strict=True
        ):
            assert np.allclose(
                codec.Importance.of(a).weights[:512],
                codec.Importance.of(b).weights[:512],
                rtol=1e-3,
            )


@pytest.mark.parametrize(
    "options",
    [
        ("--table-type", "IQ3_S"),
        ("--table-type", "IQ3_XXS", "--cluster-ngrams"),
        ("--table-type", "iq3", "--hot-type", "Q8_0", "--cluster-ngrams"),
        ("--table-type", "Q4_K", "--cluster-ngrams", "--layout", "hdd"),
        ("--table-type", "IQ2_S", "--hot-type", "Q5_K", "--cluster-ngrams"),
        ("--table-type", "IQ1_M"),
        ("--table-type", "drop"),
    ],
    ids=lambda options: "".join(options),
)
def test_the_bridge_serves_packed_pages_as_the_document_decodes_them(synthetic, tokens, options):
    ordered = {"--cluster-ngrams", "drop"} & set(options)
    order = ("--corpus", CALIBRATION, "--max-profiled-rows", 40_000) if ordered else ()
    run("repack", synthetic["qwen"], "--table-type", "F16", "-o", "precise.gguf")
    run("repack", "precise.gguf", *options, *order, "--hot-gib", 0.002, "-o", "out.gguf")
    metadata, tensors = parts_of(synthetic["qwen"])
    plain = write_gguf(
        "plain.gguf", metadata, tensors | {TABLE: floats(rows_by_the_document("out.gguf"))}
    )
    served = llama_cpp.logits("out.gguf", tokens[:96], launcher=BRIDGE)
    assert served.tobytes() == llama_cpp.logits(plain, tokens[:96]).tobytes()


@pytest.mark.parametrize(
    ("name", "kind"),
    [("qwen-fp8", "int4"), ("qwen", "MXFP4"), ("deepseek", "iq3"), ("deepseek", "Q3_K")],
)
def test_a_table_type_that_fits_runs_in_stock_llama_cpp(synthetic, tokens, name, kind):
    assert (
        "standard" in run("repack", synthetic[name], "--table-type", kind, "-o", "out.gguf").stdout
    )
    old, new = (llama_cpp.logits(path, tokens[:32]) for path in (synthetic[name], "out.gguf"))
    assert 0.9 < np.corrcoef(old.ravel(), new.ravel())[0, 1] < 1


def test_a_table_only_file_replaces_the_table_through_ple():
    def perplexity(model, *more):
        text = ("-f", CALIBRATION, "-c", 128, "--chunks", 2)
        output = oracles.run(llama_cpp.tool("perplexity"), "-m", model, *text, *more)
        return re.search(r"Final estimate: PPL = (\S+)", output)[1]

    run("repack", FIXTURE, "--table-only", "--table-type", "int4", "-o", "table.gguf")
    run("repack", FIXTURE, "--table-type", "int4", "-o", "whole.gguf")
    assert (
        perplexity(FIXTURE, "--ple", "table.gguf")
        == perplexity("whole.gguf")
        != perplexity(FIXTURE)
    )
