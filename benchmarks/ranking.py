"""`plan` of a repository of twenty quants behind 50 ms of latency, against the same in a folder.

Each has Qwen4-35B-A3B's shapes and Qwen's real vocabulary, and the hub redirects every request
to a second server, as the real one does. The peer is gguf-dump, which reads one local header.
"""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks.common import GGUFKIT, best_of, timed, verdict
from ggufkit.container.header import read_header
from ggufkit.units import format_size
from oracles import llama_cpp
from scripts import qwen_shapes
from tests.hub import serving

KINDS = (
    "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S", "Q3_K", "IQ4_XS",
    "IQ4_NL", "MXFP4", "Q4_0", "Q4_1", "Q4_K", "Q5_0", "Q5_K", "Q6_K", "Q8_0", "BF16",
)  # fmt: skip
PLAN = (*GGUFKIT, "plan", "--ram-gib", 32, "--vram-gib", 0, "--layout", "nvme")

if __name__ == "__main__":
    vocabulary = read_header(llama_cpp.vocabulary("qwen35")).metadata
    keys = {name: value for name, value in vocabulary.items() if name.startswith("tokenizer.")}
    with tempfile.TemporaryDirectory() as folder, serving(folder) as hub, serving(folder) as store:
        files = [qwen_shapes.write(f"{folder}/{k}.gguf", "qwen4-35b", k, keys) for k in KINDS]
        hub.storage, hub.latency, store.latency = store, 0.05, 0.05
        settings = hub.settings(f"{folder}/.home")
        runs = [timed(*PLAN, "hf://org/repo", env=os.environ | settings) for _ in range(3)]
        remote, local = sorted(runs, key=lambda run: run.seconds)[1], best_of(3, *PLAN, folder)
        peer = timed(Path(sys.executable).with_name("gguf-dump"), llama_cpp.vocabulary("qwen35"))
        headers = sum(read_header(path).size for path in files)
        fetched = sum(hub.sent + store.sent) / len(runs)
    print(f"{remote.output}\nfrom the hub: {remote}\nfrom a folder: {local}\ngguf-dump: {peer}")
    print(f"fetched {format_size(fetched)} for {format_size(headers)} of headers")
    print(f"against the folder: {remote.seconds / local.seconds:.2f}x")
    verdict("twenty quants", remote.seconds, at_most=10, unit=" s")
