"""`inspect` against gguf-dump on a vocabulary of 150,000 tokens, whole process."""

import sys
from pathlib import Path

from benchmarks.common import GGUFKIT, best_of, verdict
from oracles import llama_cpp

if __name__ == "__main__":
    vocabulary = llama_cpp.vocabulary("qwen35")
    theirs = best_of(2, Path(sys.executable).with_name("gguf-dump"), vocabulary)
    ours = best_of(5, *GGUFKIT, "inspect", "--keys", "--tensors", vocabulary)
    print(f"gguf-dump: {theirs}\ninspect: {ours}\n--help: {best_of(5, *GGUFKIT, '--help')}")
    verdict("speed", theirs.seconds / ours.seconds, at_least=20)
