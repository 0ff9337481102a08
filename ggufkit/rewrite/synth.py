"""Random tensors, made directly in their stored form so that 27 GiB take seconds."""

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufkit.container.files import Buffer
from ggufkit.container.metadata import Kind, Value, text
from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE, TABLE_SCALE
from ggufkit.container.types import F32, TYPES, TensorType, type_by_name
from ggufkit.errors import UsageError
from ggufkit.job import ordered_map
from ggufkit.rewrite.blueprints import HEADS, blueprint_of
from ggufkit.rewrite.output.plan import Plan
from ggufkit.rewrite.output.streams import GgufFile, OutTensor
from ggufkit.store.locate import ModelPath
from ggufkit.store.tasks import Run
from ggufkit.table.format import primes_from
from ggufkit.table.geometry import MAX_ROWS
from ggufkit.units import number_of, round_up

_CHUNK_VALUES = 1 << 22
# These blocks open with an f16 scale, and any bytes after it are valid. The RMS at scale 1:
_UNIT_RMS = {
    "Q4_0": 4.6,
    "Q4_1": 4.6,  # once its offset, which follows the scale, centres the levels
    "Q5_0": 9.2,
    "Q8_0": 74.0,
    "IQ4_NL": 67.0,
    "IQ4_XS": 1240.0,
    "IQ3_S": 130.0,
}
RANDOM_TYPES = (*_UNIT_RMS, "F32", "F16", "BF16", "F8_E4M3")


@dataclass(frozen=True)
class _Random:
    seed: tuple[int, int]
    type: TensorType
    nbytes: int
    rms: float
    mean: float

    def chunks(self, run: Run, skip: int) -> Iterator[Buffer]:
        step = self.type.nbytes([_CHUNK_VALUES])

        def chunk(start: int) -> NDArray[np.generic]:
            generator = np.random.Generator(np.random.SFC64([*self.seed, start]))
            return self._blocks(generator, min(step, self.nbytes - start) // self.type.size)

        return ordered_map(chunk, range(skip, self.nbytes, step), run.job.threads)

    def _blocks(self, generator: np.random.Generator, count: int) -> NDArray[np.generic]:
        name, size = self.type.name, self.type.size
        if name in ("F32", "F16", "BF16"):
            values = generator.standard_normal(count, np.float32) * self.rms + self.mean
            if name == "BF16":
                return (values.view(np.uint32) >> 16).astype(np.uint16)
            return values.astype(f"<f{size}")
        data = generator.bit_generator.random_raw(count * size // 8 + 1).view(np.uint8)
        blocks: NDArray[np.uint8] = data[: count * size].reshape(count, size)
        if name == "F8_E4M3":
            return blocks & 0b1001_1111 | 0b0010_0000  # exponents 4 to 7: from 1/8 to 2
        scales = blocks.view(np.uint16)[:, 0]
        base = np.float16(self.rms / _UNIT_RMS[name]).view(np.uint16)
        scales[:] = base + (scales & 0x803F)  # a random sign, and a few random low bits
        if name == "Q4_1":
            halves = blocks.view(np.float16)
            halves[:, 1] = -7.5 * halves[:, 0]
        return blocks


def random_tensor(
    name: str, shape: tuple[int, ...], kind: TensorType, seed: int, rms: float, mean: float = 0.0
) -> OutTensor:
    nbytes = kind.nbytes(shape)
    content = _Random((seed, zlib.crc32(name.encode())), kind, nbytes, rms, mean)
    return OutTensor(name, shape, kind, nbytes, content)


# The plan of a synthetic model.


DEFAULT_ROWS_PER_HEAD = 200_000
BUILT_IN_VOCABULARY = Path(__file__).with_name("vocabulary.gguf")
_TABLE_RMS = 0.01  # as in the real tables
_ROW_PADDING = 128
_KINDS = {bool: Kind.BOOL, int: Kind.U32, float: Kind.F32}


def plan_synth(
    output: ModelPath,
    *,
    architecture: str = "qwen4exp",
    rows_per_head: int | str | None = DEFAULT_ROWS_PER_HEAD,
    table_type: str = "IQ4_NL",
    vocabulary: ModelPath | None = None,
    seed: int = 0,
    geometry: str | None = None,
) -> Plan:
    """`rows_per_head="real"`, or None, gives the real model's. `vocabulary` is any GGUF with a
    tokenizer. `geometry` says which qwen4exp model: "qwen3.8-flash-next" unless "qwen4-35b"."""
    donor = open_model(Path(vocabulary or BUILT_IN_VOCABULARY))
    tokens = len(donor.keys.texts("tokenizer.ggml.tokens"))
    eos = donor.keys.integer("tokenizer.ggml.eos_token_id", 0)
    blueprint = blueprint_of(architecture, geometry, tokens, eos)
    kind = type_by_name(table_type)
    usable = [name for name in RANDOM_TYPES if TYPES[name].fits(blueprint.width)]
    if kind.name not in usable:
        raise UsageError(f"synth cannot make this table in {kind.name}", f"Use {', '.join(usable)}")
    heads = blueprint.bands * HEADS
    least = blueprint.real_rows_per_head
    if rows_per_head is not None and rows_per_head != "real":
        least = int(number_of("--rows-per-head", rows_per_head, least=2))
    if not 2 <= least <= 0.99 * MAX_ROWS / heads:
        raise UsageError(f"--rows-per-head must lie between 2 and {0.99 * MAX_ROWS // heads:,.0f}")
    sizes = list(itertools.islice(primes_from(least), heads))

    keys = blueprint.keys | {
        "embedding_length_per_layer_input": blueprint.width,
        "ple.head_offsets": Value.array(Kind.U64, itertools.accumulate(sizes[:-1], initial=0)),
        "ple.head_vocab_sizes": Value.array(Kind.U64, sizes),
    }
    metadata = {
        "general.architecture": text(architecture),
        "general.name": text(f"Synthetic {architecture} with random weights"),
    }
    for key, item in keys.items():
        value = item if isinstance(item, Value) else Value.of(_KINDS[type(item)], item)
        metadata[f"{architecture}.{key}"] = value
    metadata |= {
        key: value for key, value in donor.metadata.items() if key.startswith("tokenizer.")
    }

    tensors = [_weight(name, shape, seed) for name, shape in blueprint.shapes.items()]
    if kind.name == "F8_E4M3" and architecture == "qwen4exp":
        tensors.append(random_tensor(TABLE_SCALE, (1,), F32, seed, rms=0, mean=_TABLE_RMS))
    shape = (blueprint.width, round_up(sum(sizes), _ROW_PADDING))
    tensors.append(random_tensor(TABLE, shape, kind, seed, _TABLE_RMS))
    options = {"arch": architecture, "rows_per_head": least, "table_type": kind.name, "seed": seed}
    if geometry:
        options["geometry"] = geometry
    task = GgufFile(Path(output), metadata, tensors)
    return Plan(
        "synth",
        "standard",
        True,
        task.path,
        (task,),
        inputs=(donor.path,),
        record={"options": options},
    )


def _weight(name: str, shape: tuple[int, ...], seed: int) -> OutTensor:
    """Sized so that signals keep their size, and the table's rows show in the logits."""
    if "norm" in name:
        return random_tensor(name, shape, F32, seed, rms=0.1, mean=1.0)
    if name.endswith("ssm_a"):  # minus a rate of decay
        return random_tensor(name, shape, F32, seed, rms=0.1, mean=-1.0)
    large = len(shape) > 1 and min(shape[:2]) >= 32
    gain = 1 / _TABLE_RMS if "ple_value" in name or "engram_kv" in name else 1.0
    return random_tensor(name, shape, TYPES["Q8_0"] if large else F32, seed, gain / shape[0] ** 0.5)
