"""The shape and hash constants of a model's n-gram table, parsed from its GGUF metadata.

The model hashes the last few tokens, and each *head* looks that hash up in its own range of the
table's rows. A *module* is a layer that reads the table. A *band* is the heads that share one hash:
those of one module and one n-gram length. Bands are numbered module by module, shortest n-gram
first, and heads band by band.
"""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from blake3 import blake3

from ggufkit.container.metadata import Value
from ggufkit.container.model import Structure
from ggufkit.container.tensors import TABLE, is_table_only
from ggufkit.container.types import INTEGER_TYPES
from ggufkit.errors import ModelError, UsageError
from ggufkit.llamacpp.architectures import architecture_of
from ggufkit.units import as_argument

MAX_MULTIPLIERS, MAX_HEADS, MAX_ROWS = 8, 64, (1 << 31) - 1  # llama.cpp's limits
_FORK_TABLE = re.compile(r"ple_ngram_embd\.\d+\.weight|blk\.\d+\.engram_embd\.weight")


@dataclass(frozen=True)
class Geometry:
    """Everything needed to compute which table rows a sequence of tokens looks up."""

    architecture: str
    width: int  # values in a row
    modules: int  # the layers that read the table, each with its own hashes
    ngram_size: int  # the longest n-gram; the shortest has two tokens
    heads: int  # in each band
    multipliers: tuple[int, ...]
    head_sizes: tuple[int, ...]
    head_offsets: tuple[int, ...]
    filler_token: int  # replaces tokens before the start of a text: Qwen's EOS, DeepSeek's padding
    token_map: Value | None  # DeepSeek maps each token through this array before hashing.

    @property
    def bands(self) -> int:
        return self.modules * (self.ngram_size - 1)

    @property
    def rows_per_token(self) -> int:
        return self.bands * self.heads

    @property
    def rows_in_use(self) -> int:
        return max(map(sum, zip(self.head_offsets, self.head_sizes, strict=True)))


@dataclass(frozen=True)
class Binding:
    """Digests of a model's hash constants and tokenizer. A profile is valid where both match."""

    hash: str
    tokenizer: str


def has_table(model: Structure) -> bool:
    """Tell whether a model has a hashed n-gram table in a layout that ggufkit supports.

    A tensor named per_layer_token_embd.weight is no proof, since Gemma has one that is indexed by
    token. A GGUF that holds only a table lacks some metadata of the hash, and does not count.
    """
    return (
        architecture_of(model).ngram_table
        and not is_table_only(model)
        and bool(model.parameters.integers("ple.layers", []))
        and _fork_layout(model) is None
    )


def read_geometry(model: Structure) -> Geometry:
    if not has_table(model):
        raise _no_table_error(model)
    keys = model.parameters
    deepseek = model.architecture == "deepseek41"
    if deepseek:
        keys.integers("engram.token_map")  # This raises if the key is missing or mistyped.
    geometry = Geometry(
        architecture=model.architecture,
        width=keys.integer("embedding_length_per_layer_input"),
        modules=len(keys.integers("ple.layers")),
        ngram_size=keys.integer("ple.ngram_size"),
        heads=keys.integer("ple.heads_per_ngram"),
        multipliers=tuple(keys.integers("ple.layer_multipliers")),
        head_sizes=tuple(keys.integers("ple.head_vocab_sizes")),
        head_offsets=tuple(keys.integers("ple.head_offsets")),
        filler_token=keys.integer("engram.pad_token_id" if deepseek else "ple.eos_token_id"),
        token_map=model.metadata[f"{keys.prefix}engram.token_map"] if deepseek else None,
    )
    if cause := _inconsistency(geometry):
        raise keys_mismatch_error(model, cause)
    return geometry


def keys_mismatch_error(model: Structure, cause: str) -> ModelError:
    return ModelError(
        "table.keys",
        f"the hash keys of {model.path} do not fit its table: {cause}",
        "Check that all its files come from one release, or convert the model again",
    )


def require_shape(model: Structure, geometry: Geometry, width: int, rows: int) -> None:
    """Raise ModelError unless a table of this width and row count matches the hash keys."""
    if width != geometry.width:
        cause = f"rows are {width} wide, and the keys say {geometry.width}"
        raise keys_mismatch_error(model, cause)
    if not geometry.rows_in_use <= rows <= MAX_ROWS:
        cause = f"the heads span {geometry.rows_in_use:,} rows, of {rows:,}"
        raise keys_mismatch_error(model, cause)


def head_defects(model: Structure, geometry: Geometry) -> Iterator[str]:
    """Yield a message for each head layout error that still parses but would break inference."""
    spans = sorted(zip(geometry.head_offsets, geometry.head_sizes, strict=True))
    if any(start + size > following for (start, size), (following, _) in itertools.pairwise(spans)):
        yield "the rows of two heads overlap"
    if model.architecture == "qwen4exp":
        if geometry.rows_per_token * geometry.width != model.parameters.integer("embedding_length"):
            yield "the heads' rows do not fill the hidden size"


def binding_of(model: Structure, geometry: Geometry) -> Binding:
    numbers = (geometry.ngram_size, geometry.heads, geometry.filler_token)
    arrays = (geometry.multipliers, geometry.head_sizes, geometry.head_offsets)
    constants = blake3(json.dumps([geometry.architecture, *numbers, *arrays]).encode())
    if geometry.token_map:
        constants.update(geometry.token_map.raw)
    vocabulary = blake3()
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.merges"):
        if key in model.metadata:
            vocabulary.update(model.metadata[key].raw)
    return Binding(constants.hexdigest(16), vocabulary.hexdigest(16))


def _inconsistency(g: Geometry) -> str | None:
    """Describe the first constant that contradicts the others or llama.cpp's limits."""
    if g.ngram_size < 2 or g.heads < 1 or g.width < 1:
        return "the n-gram size, the heads per order or the row width is too small"
    if g.architecture == "qwen4exp" and g.modules != 1:
        return "qwen4exp has one n-gram layer"
    if not len(g.multipliers) == g.modules * g.ngram_size <= MAX_MULTIPLIERS:
        return f"there are {len(g.multipliers)} multipliers, not {g.modules * g.ngram_size}"
    if not len(g.head_sizes) == len(g.head_offsets) == g.rows_per_token <= MAX_HEADS:
        sizes, offsets = len(g.head_sizes), len(g.head_offsets)
        return f"{g.rows_per_token} heads have {sizes} sizes and {offsets} offsets"
    if min(g.head_sizes) < 1 or min(g.head_offsets + g.multipliers) < 0 or g.rows_in_use > MAX_ROWS:
        return "a head is empty or lies outside 32-bit row numbers"
    if not 0 <= g.filler_token < (g.token_map.count if g.token_map else MAX_ROWS):
        return f"the token {g.filler_token}, which pads short n-grams, is out of range"
    return None


def _fork_layout(model: Structure) -> str | None:
    """Name the table's layout if only a fork of llama.cpp can read it, or else return None."""
    if TABLE in model.tensors:
        return "rows wrapped as integers" if model.tensors[TABLE].type in INTEGER_TYPES else None
    return next(filter(_FORK_TABLE.fullmatch, model.tensors), None)


def _no_table_error(model: Structure) -> UsageError:
    if is_table_only(model):
        return UsageError(
            f"{model.path} is only a table, for llama.cpp's --ple",
            "Name the model instead; repack puts this table in it with --table-from "
            + as_argument(model.path),
        )
    if layout := _fork_layout(model):
        return UsageError(
            f"{model.path} holds its n-gram table in a fork's layout ({layout})",
            "Use a release made for upstream llama.cpp",
        )
    by_token = f" (its {TABLE} is indexed by token)" if TABLE in model.tensors else ""
    return UsageError(
        f"{model.path} is a {model.architecture} model with no hashed n-gram table{by_token}",
        "For such a model, repack can requantize (--type), embed an expert fill order "
        "(--imatrix) and edit keys (--set)",
    )


def rows_per_token(model: Structure) -> int:
    """Count the table rows that one token looks up. For Gemma's unhashed table, that is one."""
    return read_geometry(model).rows_per_token if has_table(model) else 1


def hash_keys(model: Structure) -> dict[str, Value]:
    """Return the model's `ARCH.ple.*` metadata, which defines the n-gram hash."""
    prefix = f"{model.architecture}.ple."
    return {key: value for key, value in model.metadata.items() if key.startswith(prefix)}
