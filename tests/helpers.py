"""Small models and ways to damage them."""

import gc
import itertools
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from ggufkit.cli.main import cli
from ggufkit.container.header import TensorSpec, alignment_of, encode_header
from ggufkit.container.metadata import Kind, Value, text, u32
from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import TYPES
from ggufkit.rewrite.synth import BUILT_IN_VOCABULARY
from ggufkit.table.format import primes_from
from ggufkit.table.model import open_table_files

FIXTURES = Path(__file__).parent.parent / "fixtures"
FIXTURE = FIXTURES / "tiny-qwen4exp.gguf"
CALIBRATION, HELD_OUT = FIXTURES / "calibration.txt", FIXTURES / "held-out.txt"
BEYOND_THE_RUNNER = {"qwen4exp.attention.causal": Value.of(Kind.BOOL, False)}  # for the fixture


def run(*words, code=0, stdin=None):
    """Run a command in this process. A refusal must be one line, and no bug.

    A `code` of None takes either verdict of a gate."""
    result = CliRunner().invoke(cli, list(map(str, words)), input=stdin, catch_exceptions=False)
    if sys.platform == "win32" and "needs symlinks" in result.stderr:
        pytest.skip("it needs symlinks")
    assert result.exit_code in ((0, 1) if code is None else (code,)), result.output
    assert "a bug in ggufkit" not in result.stderr
    if code == 2 and "Usage:" not in result.stderr:
        assert f"\n{result.stderr}".count("\nerror: ") == 1
        assert result.stderr.splitlines()[-1].startswith("error: ")
    return result


def refusal(*words, stdin=None):
    """The message of a command that must exit with 2 and leave this folder as it was."""
    before = listing()
    message = run(*words, code=2, stdin=stdin).stderr
    assert listing() == before
    return message


def run_json(*words, code=0):
    return json.loads(run(*words, "--json", code=code).stdout)


def put(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, "utf-8", newline="")


def native(text):
    """Text in which each slash is this system's separator of folders."""
    return text.replace("/", os.sep)


def listing(folder="."):
    if sys.platform == "win32" and any(Path(folder).glob(".ggufkit-*")):
        gc.collect()  # There a scratch file has a name for as long as it is open.
    return {path.name: path.lstat().st_mtime_ns for path in Path(folder).iterdir()}


def contents(folder=".", pattern="*"):
    return {path.name: path.read_bytes() for path in Path(folder).glob(pattern)}


def write_gguf(path, metadata, tensors):
    """`tensors` maps names to (type name, shape, bytes)."""
    slabs = [TensorSpec(name, shape, TYPES[kind]) for name, (kind, shape, _) in tensors.items()]
    data = bytearray(encode_header(metadata, slabs))
    for part in (b"", *(bytes(each[2]) for each in tensors.values())):
        data += part
        data += bytes(-len(data) % alignment_of(metadata))
    Path(path).write_bytes(data)
    return Path(path)


def floats(array):
    array = np.ascontiguousarray(array, np.float32)
    return "F32", array.shape[::-1], array.tobytes()


def parts_of(path):
    """The arguments of `write_gguf` that would make this model as one file."""
    model = open_model(Path(path))
    tensors = {n: (t.type.name, t.shape, tensor_bytes(t)) for n, t in model.tensors.items()}
    return dict(model.metadata), tensors


def tensor_bytes(tensor):
    return np.fromfile(tensor.path, np.uint8, tensor.nbytes, offset=tensor.offset).tobytes()


def toy_model(path, rows_per_head=1500, kind="F32", width=8, heads=8, seed=0, **keys):
    """Just hash keys, a tokenizer and a table of random bytes: enough to page, but not to run."""
    sizes = list(itertools.islice(primes_from(rows_per_head), 2 * heads))
    own = {
        "block_count": u32(1),
        "embedding_length_per_layer_input": u32(width),
        "ple.layers": Value.array(Kind.U32, [0]),
        "ple.ngram_size": u32(3),
        "ple.heads_per_ngram": u32(heads),
        "ple.eos_token_id": u32(0),
        "ple.layer_multipliers": Value.array(Kind.U64, [23703573157769, 20109073645365, 805291]),
        "ple.head_offsets": Value.array(Kind.U64, itertools.accumulate(sizes[:-1], initial=0)),
        "ple.head_vocab_sizes": Value.array(Kind.U64, sizes),
    } | keys
    metadata = {
        "general.architecture": text("qwen4exp"),
        **{f"qwen4exp.{key}": value for key, value in own.items()},
        **open_model(BUILT_IN_VOCABULARY).metadata,
    }
    shape, random = (width, sum(sizes) + 3), np.random.default_rng(seed)
    table = kind, shape, random.bytes(TYPES[kind].nbytes(shape))
    if kind == "F32":
        table = floats(random.standard_normal(shape[::-1]))
    dense = floats(random.standard_normal((3, 5)))
    return write_gguf(path, metadata, {"blk.0.first.weight": dense, TABLE: table, "last": dense})


def moe_model(path="moe.gguf", widths=(64, 64, 128), experts=8, mtp=0):
    """Experts that can be counted and placed, but not run. Each block has its own expert size."""
    own = {"block_count": len(widths), "expert_count": experts, "expert_used_count": 2}
    own |= {"nextn_predict_layers": mtp}
    metadata = {"general.architecture": text("toy")} | {f"toy.{k}": u32(n) for k, n in own.items()}
    random = np.random.default_rng(0)
    tensors = {"token_embd.weight": floats(random.standard_normal((50, 64)))}
    for block, width in enumerate(widths):
        tensors[f"blk.{block}.attn_q.weight"] = floats(random.standard_normal((64, 64)))
        for part in ("up", "down"):
            slabs = random.standard_normal((experts, width, 256))
            tensors[f"blk.{block}.ffn_{part}_exps.weight"] = floats(slabs)
    return write_gguf(path, metadata, tensors)


def dense_parts(architecture="llama", blocks=1, norms=("attn_norm", "ffn_norm"), **own):
    """`write_gguf`'s arguments for a sound model in Llama's shape, with the built-in vocabulary."""
    metadata = {"general.architecture": text(architecture)}
    metadata |= {k: v for k, v in open_model(BUILT_IN_VOCABULARY).metadata.items() if "token" in k}
    sizes = {"block_count": blocks, "context_length": 256, "embedding_length": 32}
    sizes |= {"feed_forward_length": 64, "attention.head_count": 2, **own}
    metadata |= {f"{architecture}.{key}": u32(size) for key, size in sizes.items()}
    metadata[f"{architecture}.attention.layer_norm_rms_epsilon"] = Value.of(Kind.F32, 1e-6)
    block = {name: (16 if name in ("attn_q_norm", "attn_k_norm") else 32,) for name in norms}
    block |= dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (32, 32))
    block |= {"ffn_gate": (64, 32), "ffn_up": (64, 32), "ffn_down": (32, 64)}
    shapes = {"token_embd": (metadata["tokenizer.ggml.tokens"].count, 32), "output_norm": (32,)}
    shapes |= {f"blk.{i}.{name}": shape for i in range(blocks) for name, shape in block.items()}
    random = np.random.default_rng(0)
    return metadata, {f"{n}.weight": floats(random.normal(0, 0.1, s)) for n, s in shapes.items()}


def with_changes(parts, keys=None, tensors=None, path="out.gguf"):
    """Writes `parts` with these keys and tensors. None drops one; a shape stands for ones."""
    made = {
        name: floats(np.ones(each[::-1])) if each and isinstance(each[0], int) else each
        for name, each in (tensors or {}).items()
    }
    merged = (parts[0] | (keys or {}), parts[1] | made)
    return write_gguf(path, *({k: v for k, v in each.items() if v} for each in merged))


def without_template(model, path="plain.gguf"):
    """A copy that is no chat model, so that calibrating adds no chats to the text that is given."""
    return with_changes(parts_of(model), {"tokenizer.chat_template": None}, path=path)


def skewed_picks(tokens=3000, layers=3, experts=8, stickiness=0.0):
    """[token, layer, 2]. Low numbers are hot; a sticky token repeats the one before it."""
    random = np.random.default_rng(1)
    scores = random.gumbel(size=(tokens, layers, experts)) - np.arange(experts) / 2
    picks = np.argsort(-scores)[..., :2]
    return picks[np.maximum.accumulate(np.arange(tokens) * (random.random(tokens) >= stickiness))]


def csv_trace(picks, path="trace.csv"):
    rows = ((pos, layer, *picks[pos, layer]) for pos, layer in np.ndindex(picks.shape[:2]))
    Path(path).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return Path(path)


def cluster(model, output="out.gguf", *options):
    corpus = ("--corpus", HELD_OUT, "--public-corpus") if "--profile" not in options else ()
    hot = ("--hot-gib", 0.0002) if "--hot-gib" not in options else ()
    run("repack", model, "--cluster-ngrams", "-o", output, *corpus, *hot, *options)
    return Path(output)


def quantized(model, kind, *options, output="out.gguf"):
    run("quantize", model, kind, "-o", output, "--force", *options)
    return open_model(Path(output))


def types_of(model):
    return {name: tensor.type.name for name, tensor in open_model(Path(model)).tensors.items()}


def imatrix_for(model, path="imatrix.gguf", sums=lambda shape: np.ones(shape), counts=None):
    """In llama-imatrix's GGUF form. `sums` makes each tensor's [expert, column] array."""
    tensors = {}
    for name, tensor in open_model(Path(model)).tensors.items():
        if name.startswith("blk.") and len(tensor.shape) > 1:
            experts = tensor.shape[2] if len(tensor.shape) > 2 else 1
            tensors[f"{name}.in_sum2"] = floats(sums((experts, tensor.width)))
            used = counts if counts is not None and experts > 1 else np.ones(experts)
            tensors[f"{name}.counts"] = floats(np.reshape(used, (-1, 1)))
    return write_gguf(path, {"general.type": text("imatrix")}, tensors)


def table_files(trunk):
    return open_table_files(open_model(Path(trunk)))


def patch(path, offset, data):
    """Overwrite bytes of a private copy, since the file may be a hard link to a shared one."""
    content = bytearray(Path(path).read_bytes())
    content[offset : offset + len(data)] = data
    Path(path).unlink()
    Path(path).write_bytes(content)


def flip(path, offset, mask=0x10):
    patch(path, offset, bytes([Path(path).read_bytes()[offset] ^ mask]))
