"""Build the starter profile from permissively licensed text: python -m scripts.build_starter

It counts each source's n-grams under Qwen 3.5's tokenizer, takes those likeliest to occur in other
text, and stores the stretch of text where each first occurred. Neighbours join into phrases.
oracles/texts/open_sources.py lists the sources, and `benchmarks.starter --tuning` judges a change.
"""

import itertools
import json
import tempfile
from pathlib import Path

import numpy as np

from ggufkit.compression import zstd
from ggufkit.container.model import open_model
from ggufkit.job import Job
from ggufkit.rewrite.synth import plan_synth
from ggufkit.rewrite.write import write
from ggufkit.table.counting import STARTER, NgramCounter
from ggufkit.table.geometry import binding_of, read_geometry
from ggufkit.table.hashing import Hasher
from ggufkit.text.corpus import BREAK
from ggufkit.text.tokenizer import Tokenizer
from oracles import llama_cpp
from oracles.texts.open_sources import SOURCES

NGRAMS = 2_870_000
MAX_BYTES = 8_000_000
PIECES_PER_LINE = 20_000
# What a use counts for: the more, the scarcer that kind of text is here. Hot n-grams of equal heat
# are stored in this order, so that a page holds one language.
WEIGHTS = {"chat": 2, "prose": 2.2, "docs": 1, "code": 0.9, "zh": 2.4, "ja": 1.8, "ko": 2.4,
           "ru": 2.4, "de": 2.4, "fr": 2.4, "es": 2.4, "it": 2.4, "pt": 1.6}  # fmt: skip
# A count overstates how often an n-gram will occur in other text: by this much for a bigram and a
# trigram, and the more as one source repeats it. So a source's count is raised to a power below 1.
DISCOUNTS = np.array([0.6, 0.85], np.float32)
DAMPING = 0.75
COLDEST = 2  # windows; the row order keeps an n-gram on one page only if it recurs
# Colder n-grams seldom meet their neighbours in the text again, and in sorted order they take less
# of the file, so that more fit.
SORTED_BELOW = 32  # windows


def counted(model, tokenizer, scratch):
    """For each part of each source: its kind, its tokens, and its n-grams."""
    geometry = read_geometry(model)
    parts = [(kind, files) for source in SOURCES for kind, files in source.parts.items()]
    for kind, files in sorted(parts, key=lambda part: list(WEIGHTS).index(part[0])):
        documents = tokenizer.encode_all([text for each in files for text in each.documents()])
        counter = NgramCounter(binding_of(model, geometry), geometry, scratch, Job())
        counter.add_hashes(Hasher(geometry)(np.insert(ids, 0, BREAK)) for ids in documents)
        entries = np.concatenate(list(counter.finish(kind).entries()))
        yield kind, np.concatenate(documents), entries


def likeliest(parts):
    """For each n-gram kept, in the text's order: its last token's place, its band and its heat."""
    starts = np.cumsum([0, *(len(tokens) for _, tokens, _ in parts)])
    hashes = np.concatenate([entries["hash"] for _, _, entries in parts])
    bands = np.concatenate([entries["band"] for _, _, entries in parts])
    places = np.concatenate(
        [
            part[2]["first"].astype(np.int32) + int(at)
            for part, at in zip(parts, starts, strict=False)
        ]
    )
    shares = np.concatenate(
        [WEIGHTS[kind] * (e["windows"] - DISCOUNTS[e["band"]]) ** DAMPING for kind, _, e in parts]
    )
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    scores = np.bincount(inverse, shares)
    kept = np.flatnonzero(scores >= np.partition(scores, -NGRAMS)[-NGRAMS])
    kept = kept[np.lexsort((places[first[kept]], -scores[kept]))[:NGRAMS]]
    kept = kept[np.argsort(places[first[kept]], kind="stable")]
    windows = COLDEST << np.log2(scores[kept] / scores[kept].min()).astype(int)
    return places[first[kept]], bands[first[kept]], windows


def phrases(tokens, last, bands):
    """Spans of tokens that cover the n-grams. A bigram inside one of the trigrams needs none."""
    pairs = tokens[last - 1].astype(np.int64) << 32 | tokens[last]
    earlier = tokens[last - 2].astype(np.int64) << 32 | tokens[last - 1]
    needed = (bands > 0) | ~np.isin(pairs, np.concatenate([pairs[bands > 0], earlier[bands > 0]]))
    last, bands = last[needed], bands[needed]
    first = np.maximum(last - bands - 1, 0)
    opens = np.flatnonzero(np.diff(last, prepend=-2) > 1)
    return zip(np.minimum.reduceat(first, opens), np.maximum.reduceat(last, opens) + 1, strict=True)


def lines(parts, tokenizer):
    tokens = np.concatenate([tokens for _, tokens, _ in parts])
    last, bands, tiers = likeliest(parts)
    for windows in sorted(set(tiers.tolist()), reverse=True):
        spans = phrases(tokens, last[tiers == windows], bands[tiers == windows])
        texts = (tokenizer.decode(tokens[a:b]) for a, b in spans)
        whole = (text for text in texts if "\ufffd" not in text)
        if windows < SORTED_BELOW:
            whole = iter(sorted(whole))
        while pieces := list(itertools.islice(whole, PIECES_PER_LINE)):
            record = {"windows": windows, "pieces": pieces}
            yield json.dumps(record, separators=(",", ":"), ensure_ascii=False) + "\n"


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        write(plan_synth(path, rows_per_head=2, vocabulary=llama_cpp.vocabulary("qwen35")))
        model = open_model(path)
        tokenizer = Tokenizer(model)
        parts = list(counted(model, tokenizer, Path(folder)))
        data = zstd.compress("".join(lines(parts, tokenizer)).encode(), 19)
    assert len(data) <= MAX_BYTES, len(data)
    STARTER.write_bytes(data)
    for kind in WEIGHTS:
        print(f"{kind}: {sum(len(tokens) for each, tokens, _ in parts if each == kind):,} tokens")
    print(f"{STARTER.name}: {len(data):,} bytes")


if __name__ == "__main__":
    main()
