"""Mixes against llama-quantize, type by type."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ggufkit
import oracles
from ggufkit.container.metadata import text
from ggufkit.container.model import open_model
from ggufkit.container.tensors import block_of
from ggufkit.quant.formats import NEED_IMATRIX
from ggufkit.quant.mixes import MIXES
from oracles import llama_cpp, models, shapes
from tests.helpers import FIXTURE, floats, put, quantized, run, types_of, write_gguf

NAMES = sorted({mix.name for mix in MIXES.values()})
# llama-quantize aborts on a projector where a mix asks how attention heads are grouped.
FOR_PROJECTORS = [n for n in NAMES if n == "IQ3_M" or not n.startswith(("IQ", "Q2_K"))]
_LINE = re.compile(r"\] (\S+) +- \[.*\], type = +(\w+), size = .*?(?:\((\w+)\))?$", re.MULTILINE)


def theirs(source, name, *options):
    log = oracles.run(llama_cpp.tool("quantize"), "--dry-run", *options, source, name)
    return {tensor: (new or old).upper() for tensor, old, new in _LINE.findall(log)}


def ours(source, names, **options):
    plans = ggufkit.plan_ladder(source, names, "out", ggufkit.Options(**options))
    changes = (plan.manifest.errors.get("tensors", {}) for plan in plans)
    return [types_of(source) | {name: to["to"] for name, to in each.items()} for each in changes]


def differences(own, expected):
    assert own.keys() == expected.keys()
    return {name: (kind, expected[name]) for name, kind in own.items() if kind != expected[name]}


def one_entry_for(source):
    """A mix asks only whether there is an imatrix."""
    tensor = next(t for t in open_model(source).tensors.values() if "attn_q" in t.name)
    sums, counts = floats(np.ones((1, tensor.width))), floats(np.ones((1, 1)))
    entry = {f"{tensor.name}.in_sum2": sums, f"{tensor.name}.counts": counts}
    keys = {"general.type": text("imatrix")} | dict(open_model(models.imatrix("smollm2")).metadata)
    return write_gguf("one.gguf", keys, entry)


def needs_imatrix(kind, mix):
    return kind in NEED_IMATRIX or (kind, mix) == ("Q2_K", "Q2_K_S")


def compare(source, imatrix, names=NAMES):
    flags = ("--imatrix", imatrix) if imatrix else ()
    for name, own in zip(names, ours(source, names, imatrix=imatrix), strict=True):
        found = differences(own, theirs(source, name, *flags))
        # A real run of llama-quantize would stop at these, as the imatrix cannot cover them.
        beyond = {
            n
            for n, (_, kind) in found.items()
            if imatrix and block_of(n) is None and needs_imatrix(kind, name)
        }
        assert found.keys() == beyond, (name, found)


def test_every_mix_of_types_that_we_encode_is_there_with_its_file_type():
    usage = subprocess.run([llama_cpp.tool("quantize")], capture_output=True, text=True).stdout
    listed = {name: int(number) for number, name in re.findall(r"(\d+) +or +(\w+) *:", usage)}
    assert {name: mix.file_type for name, mix in MIXES.items()}.items() <= listed.items()
    assert listed.keys() - MIXES.keys() == {"Q1_0", "TQ1_0", "TQ2_0"}


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "imatrix"])
class TestTypesAreThoseOfADryRun:
    @pytest.mark.parametrize("name", models.HUB_NAMES)
    def test_on_real_models(self, name, weighted):
        compare(models.gguf(name), models.imatrix(name) if weighted else None)

    def test_on_a_real_projector(self, weighted):
        source = models.projector()
        compare(source, one_entry_for(source) if weighted else None, FOR_PROJECTORS)

    def test_on_the_fixture(self, weighted):
        compare(FIXTURE, one_entry_for(FIXTURE) if weighted else None)

    @pytest.mark.parametrize("name", shapes.NAMES)
    def test_in_the_shapes_of_real_models(self, name, weighted):
        source = shapes.real(name, Path("shapes.gguf"))
        compare(source, one_entry_for(source) if weighted else None)
        source.unlink()


@pytest.mark.parametrize(
    "architecture",
    "llama falcon glm5-next kimi-k31 limite metis16 muse-spark vllm-decision2 xing4_0".split(),
)
def test_every_tensor_name_that_llama_cpp_has_is_kept_or_not_as_it_is_there(architecture):
    compare(shapes.with_every_name(architecture, Path("all.gguf")), None, ["Q4_K_M", "MXFP4_MOE"])


def test_a_projector_differs_only_in_keeping_more_tensors_in_float():
    source = shapes.with_every_name("clip", Path("all.gguf"))
    found = differences(ours(source, ["Q4_K_M"])[0], theirs(source, "Q4_K_M"))
    assert {own for own, _ in found.values()} == {"F16"} and "mm.input_projection.weight" in found
    assert not [name for name in found if re.search(r"attn_[qkv]|ffn_", name)]


@pytest.mark.parametrize("name", ["gemma-3-4b", "qwen3-14b", "qwen3.8-flash-next"])
@pytest.mark.parametrize(
    "options",
    [
        {"output_tensor_type": "q8_0"},
        {"token_embedding_type": "q5_1"},
        {"token_embedding_type": "q4_0", "output_tensor_type": "f16", "tensor_type": "embd=q5_0"},
        {"leave_output_tensor": True},
        {"pure": True},
        {"pure": True, "output_tensor_type": "q8_0"},
        {"tensor_type": r"blk\.[0-4]\.(attn_v|ffn_down)=q2_k"},
        {"tensor_type_file": "types.txt"},
    ],
    ids="+".join,
)
def test_its_options_mean_what_they_mean_there(name, options):
    source = shapes.real(name, Path("shapes.gguf"))
    put("types.txt", "ATTN_V=Q8_0 ffn_down=iq4_xs\n\nnothing_here=q4_0\nffn_=q5_k\n")
    pairs = ((f"--{key.replace('_', '-')}", value) for key, value in options.items())
    flags = [word for pair in pairs for word in pair if word is not True]
    names = ["Q4_K_M", "IQ2_S"]
    for mix, own in zip(names, ours(source, names, **options), strict=True):
        assert not differences(own, theirs(source, mix, *flags))
    source.unlink()


def test_a_quantized_projector_has_the_keys_and_types_of_llama_quantizes():
    oracles.run(llama_cpp.tool("quantize"), models.projector(), "theirs.gguf", "Q5_1")
    own, peer = quantized(models.projector(), "Q5_1"), open_model(Path("theirs.gguf"))
    assert peer.metadata.items() <= own.metadata.items()
    assert all(own.tensors[name].type == tensor.type for name, tensor in peer.tensors.items())


@pytest.mark.parametrize("words", [("Q4_K",), ("Q4_0", "--pure"), ("Q8_0",)], ids=" ".join)
def test_a_name_gives_llama_quantizes_types_and_keys_but_for_the_names_of_files(words):
    options = (*words[1:], "--imatrix", models.imatrix("fixture"))
    oracles.run(llama_cpp.tool("quantize"), *options, FIXTURE, "theirs.gguf", words[0])
    own, peer = quantized(FIXTURE, words[0], *options), open_model(Path("theirs.gguf"))
    assert types_of(own.path) == types_of(peer.path)
    other = {key for key, value in peer.metadata.items() if own.metadata[key] != value}
    assert other == {"quantize.imatrix.file", "quantize.imatrix.dataset"}


@pytest.mark.slow
def test_a_whole_ladder_of_granite_generates_in_llama_cpp_and_passes_verify():
    rungs = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "IQ3_M", "IQ2_M")
    source = models.gguf("granite")
    run("quantize", source, *rungs, "--imatrix", models.imatrix("granite"), "-o", "ladder")
    outputs = [Path("ladder", f"granite-{rung}.gguf") for rung in rungs]
    prompt = ("-p", "The capital of Italy is Rome. The capital of France is", "-n", 4, "--temp", 0)
    for path in outputs:
        said = oracles.run(llama_cpp.tool("completion"), "-m", path, *prompt, "-no-cnv", "-c", 256)
        assert "Paris" in said, path
    run("verify", source, *outputs)
    for path in outputs:
        path.unlink()
