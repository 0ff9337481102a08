"""Clustering the full 26.8 GiB table against copying it, then proving and undoing the result.

It needs 62 GB of disk. Every step starts from a cold cache, and writing includes syncing.
"""

from benchmarks.common import (
    GGUFKIT,
    WORK,
    drop_cache,
    full_model,
    full_profile,
    remove,
    timed,
    verdict,
)
from ggufkit.container.model import open_model
from ggufkit.table.model import files_of
from ggufkit.units import GIB

PAGED = WORK / "paged.gguf"


def cluster():
    drop_cache(full_model())
    options = ("--cluster-ngrams", "--profile", full_profile(), "--hot-gib", 4)
    return timed(*GGUFKIT, "repack", full_model(), *options, "-o", PAGED)


def paged_model():
    """The full model, clustered, with 4 GiB hot. It stays for the next benchmark."""
    if not PAGED.exists():
        cluster()
    return PAGED


def main():
    source, copy = full_model(), WORK / "copy.gguf"
    remove("paged")
    drop_cache(source)
    copying = timed("sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"', source, copy)
    copy.unlink()
    clustering = cluster()
    print(f"copying: {copying}\nclustering: {clustering}")
    verdict("clustering time", clustering.seconds / copying.seconds, at_most=3)
    verdict("clustering memory", clustering.peak_memory / GIB, at_most=4, unit=" GiB")

    both = [source, *files_of(open_model(PAGED))]
    drop_cache(*both)
    reading = timed("sh", "-c", 'cat "$@" > /dev/null', "sh", *both)
    drop_cache(*both)
    verifying = timed(*GGUFKIT, "verify", source, PAGED)
    print(f"reading both: {reading}\nverifying: {verifying}")
    verdict("verifying time", verifying.seconds / reading.seconds, at_most=2)
    verdict("verifying memory", verifying.peak_memory / GIB, at_most=4, unit=" GiB")

    drop_cache(*both)
    print(f"restoring, by digest: {timed(*GGUFKIT, 'restore', PAGED, '--check')}")


if __name__ == "__main__":
    main()
