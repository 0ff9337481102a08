"""The full 26.8 GiB table to paged IQ3_S, against the encoder's bare rate. Needs 52 GB of disk."""

import time

import numpy as np

from benchmarks.common import GGUFKIT, WORK, drop_cache, full_model, remove, timed, verdict
from ggufkit.container.model import open_model
from ggufkit.container.roles import TABLE
from ggufkit.container.types import TYPES
from ggufkit.job import Job, ordered_map
from ggufkit.ngram.paged import open_table_files
from ggufkit.quant import codec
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


def main():
    table, output = open_model(full_model()).tensors[TABLE], WORK / "iq3.gguf"
    remove("paged")
    bare = bare_rate(table)
    drop_cache(table.path)
    whole = timed(*GGUFKIT, "repack", table.path, "--table-type", "iq3", "-o", output, "--force")
    rate = table.rows * table.width / whole.seconds
    print(
        f"bare: {bare / 1e6:,.0f} M values/s\nwhole process: {rate / 1e6:,.0f} M values/s, {whole}"
    )
    verdict("size", open_table_files(open_model(output)).nbytes / GIB, at_most=21, unit=" GiB")
    verdict("memory", whole.peak_memory / GIB, at_most=4, unit=" GiB")
    verdict("share of the bare rate", 100 * rate / bare, at_least=70, unit="%")
    remove("iq3")


if __name__ == "__main__":
    main()
