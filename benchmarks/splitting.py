"""`split` against llama-gguf-split on Granite, synced and from cold; and `plan` at full size."""

import time

from benchmarks.common import GGUFKIT, WORK, best_of, drop_cache, remove, timed, verdict
from ggufkit.container.files import digest_of
from oracles import llama_cpp, models
from scripts import qwen_shapes


def cold(source, *command):
    timings = []
    for _ in range(3):
        remove("cut")
        timed("sync")
        drop_cache(source)
        timings.append(timed(*command))
    return min(timings, key=lambda timing: timing.seconds)


def main():
    WORK.mkdir(parents=True, exist_ok=True)
    source, stem = models.gguf("granite"), WORK / "cut"
    theirs = cold(source, "sh", "-c", '"$@" && sync "$0"-*', stem, llama_cpp.tool("gguf-split"),
                  "--split-max-size", "1G", source, stem)  # fmt: skip
    print(f"llama-gguf-split: {theirs}")
    for options in (("--max-size", "1G"), ("--ram-gib", 4)):
        ours = cold(source, *GGUFKIT, "split", source, *options, "-o", f"{stem}.gguf")
        verdict(f"split {options[0]}: {ours}", ours.seconds / theirs.seconds, at_most=1.2)
    remove("cut")
    digest_of(source)
    began = time.process_time()
    digest_of(source)
    print(
        f"one digest of the file, from the page cache: {time.process_time() - began:.2f} s of CPU"
    )

    remove("qwen")
    qwen = qwen_shapes.write(WORK / "qwen.gguf")
    for ram in (32, 64, 128):
        seconds = best_of(2, *GGUFKIT, "plan", qwen, "--ram-gib", ram).seconds
        verdict(f"plan for {ram} GiB", seconds, at_most=2, unit=" s")
    remove("qwen")


if __name__ == "__main__":
    main()
