"""Full-size tables to IQ3_S and the trellis types, from a cold cache. Needs 52 GB of disk."""

import itertools
import time

import numpy as np

from benchmarks.common import GGUFKIT, WORK, drop_cache, full_model, remove, timed, verdict
from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import TYPES
from ggufkit.job import Job, ordered_map
from ggufkit.quant import codec
from ggufkit.quant.codec import loss_between
from ggufkit.quant.formats import parse_table_type
from ggufkit.store.manifest import manifest_of
from ggufkit.table.model import companion_bytes
from ggufkit.units import GIB


def bare_rate(table):
    """Values per second, from floats in memory to blocks in memory, on all cores."""
    data = np.fromfile(table.path, np.uint8, table.row_bytes << 12, offset=table.offset)
    values, times = codec.decode(table.type, data), 6000
    codec.encode(TYPES["IQ3_S"], values)
    began = time.perf_counter()
    for _ in ordered_map(
        lambda _: codec.encode(TYPES["IQ3_S"], values), range(times), Job().threads
    ):
        pass
    return times * len(values) / (time.perf_counter() - began)


def encoded(source, name, most_gib=None):
    """The time that it takes."""
    output = WORK / "encoded.gguf"
    drop_cache(source)
    whole = timed(*GGUFKIT, "repack", source, "--table-type", name, "-o", output, "--force")
    size = companion_bytes(open_model(output)) / GIB
    error = manifest_of(open_model(output)).errors["groups"]["table"]["error"]
    print(f"{source.name} to {name}: {whole}, {size:.2f} GiB, RMS error {error}")
    if most_gib:
        verdict("size", size, at_most=most_gib, unit=" GiB")
    verdict("memory", whole.peak_memory / GIB, at_most=4, unit=" GiB")
    remove("encoded")
    return whole.seconds


def gaussian_errors():
    for (name, most), width in itertools.product(
        (("trellis2", 29.2), ("trellis3", 15.3)), (160, 128)
    ):
        kind = parse_table_type(name, width)
        rows = np.random.default_rng(2026).standard_normal(100_000 * width, np.float32)
        loss = loss_between(rows, codec.decode(kind, codec.encode(kind, rows)))
        error = 100 * (loss.noise / loss.signal) ** 0.5
        verdict(f"{name} on Gaussian rows of {width}", error, at_most=most, unit="%")


def main():
    gaussian_errors()
    table = open_model(full_model()).tensors[TABLE]
    remove("paged")
    bare, iq3 = bare_rate(table), encoded(table.path, "iq3", 21)
    rate = table.rows * table.width / iq3
    print(f"bare: {bare / 1e6:,.0f} M values/s\nwhole process: {rate / 1e6:,.0f} M values/s")
    verdict("share of the bare rate", 100 * rate / bare, at_least=70, unit="%")
    for name, most_gib in (("trellis2", 12.8), ("trellis3", None)):
        verdict("time against iq3", encoded(table.path, name, most_gib) / iq3, at_most=1.5)
    smaller = WORK / "qwen4.gguf"
    timed(*GGUFKIT, "synth", "-o", smaller, "--geometry", "qwen4-35b", "--rows-per-head", "real")
    encoded(smaller, "trellis2", 5.3)
    remove("qwen4")


if __name__ == "__main__":
    main()
