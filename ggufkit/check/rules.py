"""What `validate` asks of headers, beyond the rules that opening a model already enforces."""

import itertools
import re
from collections.abc import Iterator

import numpy as np

from ggufkit.check.findings import Finding
from ggufkit.check.seals import check_stub
from ggufkit.container.fused import unfused
from ggufkit.container.header import DEFAULT_ALIGNMENT, alignment_of
from ggufkit.container.model import SPLIT_KINDS, Model
from ggufkit.container.roles import TABLE, block_of
from ggufkit.container.values import Kind
from ggufkit.errors import UnsupportedError
from ggufkit.experts.embedded import embedded_usage
from ggufkit.ngram.curve import stored_curve
from ggufkit.ngram.embedded import embedded_profile
from ggufkit.ngram.geometry import has_table, read_geometry
from ggufkit.ngram.paged import is_paged
from ggufkit.ngram.table import open_table, scale_of
from ggufkit.placement.embedded import embedded_machine
from ggufkit.runner.model import Runner
from ggufkit.store.provenance import requantized
from ggufkit.units import format_size

# llama.cpp wants these kinds exactly. ARCH stands for the architecture, and [] marks an array.
_KEY_TYPES = {
    r"general\.(architecture|name)|tokenizer\.ggml\.(model|pre)": "string",
    r"tokenizer\.ggml\.(tokens|merges)": "string[]",
    r"tokenizer\.ggml\.\w+_token_id|general\.file_type": "u32",
    r"tokenizer\.ggml\.add_(bos|eos)_token": "bool",
    r"ARCH\.(block_count|context_length|embedding_length\w*|expert_count)": "u32",
    r"ARCH\.(ssm\.\w+(_size|_rank|_count|_kernel)|hyper_connection\.(count|low_rank))": "u32",
    r"ARCH\.(attention\.(key|value)_length|rope\.dimension_count)": "u32",
    r"ARCH\.(attention\.layer_norm\w*_epsilon|rope\.freq_base|rope\.scaling\.factor)": "f32",
    r"ARCH\.ple\.(ngram_size|heads_per_ngram|conv_kernel|eos_token_id)": "u32",
    r"ARCH\.ple\.(layer_multipliers|head_offsets|head_vocab_sizes)": "u64[]",
}


def check_files(model: Model) -> Iterator[Finding]:
    for shard in model.shards:
        if (alignment := alignment_of(shard.metadata)) != DEFAULT_ALIGNMENT:
            message = f"{shard.path} is aligned to {alignment}, and llama.cpp's tools assume 32"
            yield Finding("file.unusual-alignment", message, "warning")
        if (extra := shard.file_size - shard.end) > 0:
            message = f"{shard.path} has {format_size(extra)} after its last tensor"
            yield Finding("file.trailing", message, "warning")
        for key, kind in SPLIT_KINDS.items():
            if key in shard.metadata and shard.metadata[key].kind is not kind:
                yield Finding("key.type", f"{shard.path}: {key} must be {kind.name.lower()}")


def check_keys(model: Model) -> Iterator[Finding]:
    model.keys.text("general.architecture")
    for pattern, wanted in _KEY_TYPES.items():
        matches = re.compile(pattern.replace("ARCH", re.escape(model.architecture))).fullmatch
        for key in filter(matches, model.metadata):
            value = model.metadata[key]
            found = value.item_kind.name.lower() + ("[]" if value.kind is Kind.ARRAY else "")
            if found != wanted:
                yield Finding("key.type", f"{model.path}: {key} is {found}, and must be {wanted}")
    embedded_usage(model)
    embedded_machine(model)
    stored_curve(model)
    if profile := embedded_profile(model):
        for _ in profile.entries():
            pass


def check_vocabulary(model: Model) -> Iterator[Finding]:
    if not (tokens := model.metadata.get("tokenizer.ggml.tokens")):
        return
    sizes = {
        name: t.rows
        for name in ("token_embd.weight", "output.weight")
        if (t := model.tensors.get(name))
    }
    for key in (
        "tokenizer.ggml.token_type",
        "tokenizer.ggml.scores",
        f"{model.architecture}.engram.token_map",
    ):
        if key in model.metadata:
            sizes[key] = model.metadata[key].count
    for name, size in sizes.items():
        if size != tokens.count:
            yield Finding("vocabulary.size", f"{name} is for {size:,} tokens, of {tokens.count:,}")
    for key in model.metadata:
        if re.fullmatch(r"(tokenizer\.ggml|\w+\.ple)\.\w+_token_id", key):
            if (token := model.keys.integer(key)) >= tokens.count:
                yield Finding(
                    "vocabulary.id", f"{key} is {token:,}, beyond the vocabulary", "warning"
                )


def check_tensors(model: Model) -> Iterator[Finding]:
    listed, blocks = requantized(model), model.parameters.integer("block_count", 1 << 32)
    for name, tensor in unfused(model).items():
        if not tensor.type.known:
            yield Finding("tensor.type", f"{name} has a fork's {tensor.type.name}", "warning")
        elif tensor.type.quantized and re.search("norm|conv1d", name):
            yield Finding("tensor.needs-float", f"{name} is {tensor.type.name}, and must be float")
        if name != TABLE and name in listed and listed[name][-1] != tensor.type.name:
            message = (
                f"{name} in {tensor.path} is {tensor.type.name}, but was written as "
                f"{listed[name][-1]}. Is the shard from another quant?"
            )
            yield Finding("shard.foreign", message)
        if (block := block_of(name)) is not None and block >= blocks:
            yield Finding("tensor.unused", f"{name} lies beyond the model's {blocks} blocks")


def check_architecture(model: Model) -> Iterator[Finding]:
    """Running one token shows which tensors are missing, misshapen or left over."""
    try:
        runner = Runner(model)
        runner.logits(runner.hidden(np.zeros((1, 1), np.int32)))
    except UnsupportedError as error:
        yield Finding("model.unchecked", f"its list of tensors was not checked: {error}", "note")
        return
    for name in runner.unused():
        yield Finding("tensor.unused", f"{model.architecture} has no use for {name}")


def check_table(model: Model) -> Iterator[Finding]:
    if not has_table(model) and not is_paged(model):
        return
    geometry = read_geometry(model)
    if TABLE not in model.tensors:
        yield Finding("table.absent", f"{model.path} has no table, and needs --ple", "warning")
        return
    if model.tensors[TABLE].type.known:
        open_table(model, geometry)
    spans = sorted(zip(geometry.head_offsets, geometry.head_sizes, strict=True))
    if any(sum(a) > b[0] for a, b in itertools.pairwise(spans)):
        yield Finding("table.keys", f"{model.path}: the rows of two heads overlap")
    if model.architecture == "qwen4exp":
        if geometry.rows_per_token * geometry.width != model.parameters.integer("embedding_length"):
            yield Finding(
                "table.keys", f"{model.path}: the heads' rows do not fill the hidden size"
            )
        if model.tensors[TABLE].type.name == "F8_E4M3" and scale_of(model) == 1:
            yield Finding("table.scale", f"{model.path}: its FP8 table has no scale", "warning")
    if is_paged(model):
        yield from check_stub(model)
