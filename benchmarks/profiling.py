"""`profile` against tokenizing alone, and its memory on ten times the corpus."""

import sys

import numpy as np

from benchmarks.common import (
    GGUFKIT,
    WORK,
    best_of,
    corpus_options,
    hollow_model,
    remove,
    timed,
    verdict,
)
from ggufkit.container.model import open_model
from ggufkit.text.corpus import BREAK, Corpus, read_tokens
from ggufkit.text.tokenizer import Tokenizer
from ggufkit.units import GIB
from oracles import corpus


def batches():
    text = Corpus(tuple(corpus.split(domain)[0] for domain in corpus.DOMAINS))
    return read_tokens(text, Tokenizer(open_model(WORK / "hollow.gguf")))


def tenfold():
    """Copies with shuffled vocabularies, so that there are ten times the distinct n-grams too."""
    tokens = np.concatenate([batch[batch != BREAK] for batch in batches()])
    for copy in range(10):
        shuffled = np.random.default_rng(copy).permutation(tokens.max() + 1).astype(np.int32)
        np.save(WORK / f"tenfold-{copy}.npy", shuffled[tokens])


def main():
    profile = (*GGUFKIT, "profile", hollow_model(), "--force", "-o", WORK / "tenfold.profile")
    myself = (sys.executable, "-m", "benchmarks.profiling")
    alone, whole = best_of(2, *myself, "tokenize"), best_of(2, *profile, *corpus_options())
    print(f"tokenizing: {alone}\nprofiling: {whole}")
    verdict("time", whole.seconds / alone.seconds, at_most=2.5)
    timed(*myself, "tenfold")
    large = timed(*profile, *(f"--corpus={path}" for path in WORK.glob("tenfold-*.npy")))
    print(f"ten times the corpus: {large}. {large.output.splitlines()[0]}")
    verdict("memory", large.peak_memory / GIB, at_most=4, unit=" GiB")
    remove("tenfold")


if __name__ == "__main__":
    steps = {"tokenize": lambda: sum(map(len, batches())), "tenfold": tenfold, "main": main}
    steps[sys.argv[1] if sys.argv[1:] else "main"]()
