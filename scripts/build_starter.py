"""Build the starter profile from openly licensed text: python -m scripts.build_starter

It counts n-grams under Qwen 3.5's tokenizer, takes the commonest, and stores the stretch of text
where each first occurred. Neighbours join into phrases. ggufkit/ngram/data/README.md has credits.
"""

import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import zstandard

from ggufkit.container.model import open_model
from ggufkit.job import Job
from ggufkit.ngram.counting import Counter
from ggufkit.ngram.geometry import binding_of, read_geometry
from ggufkit.ngram.hashing import Hasher
from ggufkit.ngram.starter import STARTER
from ggufkit.rewrite.output.writer import write
from ggufkit.synth.model import plan_synth
from ggufkit.text.corpus import BREAK
from ggufkit.text.tokenizer import Tokenizer
from oracles import corpus, llama_cpp

NGRAMS = 2_400_000
MAX_BYTES = 8_000_000
PIECES_PER_LINE = 20_000
# How often each open source is counted. Prose is scarce here, and is what most people generate.
WEIGHTS = {"gutenberg": 2, "state_union": 2, "inaugural": 2, "europarl_raw/english": 2,
           "linux-doc": 1, "python-doc": 1, "perl-doc": 1, "go": 1, "python": 1}  # fmt: skip


def open_text():
    for domain in corpus.DOMAINS:
        for line in corpus.split(domain)[0].open():
            document = json.loads(line)
            yield from [document["text"]] * WEIGHTS.get(document["source"], 0)


def commonest(scratch):
    """The tokens of the text, its tokenizer, and the hottest profile entries."""
    path = Path(scratch, "model.gguf")
    write(plan_synth(path, rows_per_head=2, vocabulary=llama_cpp.vocabulary("qwen35")))
    model = open_model(path)
    geometry, tokenizer = read_geometry(model), Tokenizer(model)
    documents = [tokenizer.encode(text) for text in open_text()]
    counter = Counter(binding_of(model, geometry), geometry, Path(scratch), Job())
    counter.add_hashes(Hasher(geometry)(np.insert(ids, 0, BREAK)) for ids in documents)
    entries = np.concatenate(list(counter.finish("open text").hottest(NGRAMS).entries()))
    return np.concatenate(documents), tokenizer, entries


def phrases(entries):
    """Spans of tokens that cover the entries, which are in order of first occurrence."""
    last = entries["first"].astype(np.int64)
    first = np.maximum(last - entries["band"] - 1, 0)
    opens = np.flatnonzero(np.diff(last, prepend=-2) > 1)
    return zip(np.minimum.reduceat(first, opens), np.maximum.reduceat(last, opens) + 1, strict=True)


def lines(tokens, tokenizer, entries):
    tiers = 1 << np.log2(entries["windows"]).astype(int)
    for windows in sorted(set(tiers.tolist()), reverse=True):
        texts = (tokenizer.decode(tokens[a:b]) for a, b in phrases(entries[tiers == windows]))
        whole = (text for text in texts if "\ufffd" not in text)
        while pieces := list(itertools.islice(whole, PIECES_PER_LINE)):
            record = {"windows": windows, "pieces": pieces}
            yield json.dumps(record, separators=(",", ":"), ensure_ascii=False) + "\n"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        data = zstandard.compress("".join(lines(*commonest(folder))).encode(), 19)
    assert len(data) <= MAX_BYTES, len(data)
    STARTER.write_bytes(data)
    print(f"{STARTER.name}: {len(data):,} bytes")
