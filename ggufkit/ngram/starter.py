"""The starter profile: common phrases of open text and code, tokenized for the model at hand.

The file is zstd-compressed JSON Lines, hottest first. Each line holds a number of `windows`, and
the `pieces` of text whose n-grams were used in about that many. scripts/build_starter.py makes it.
"""

import io
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import zstandard

from ggufkit.ngram.counting import tags_of
from ggufkit.ngram.geometry import Binding, Geometry
from ggufkit.ngram.hashing import Hasher
from ggufkit.ngram.profile import ENTRY, Entries, Profile
from ggufkit.text.corpus import BREAK
from ggufkit.text.tokenizer import Tokenizer

STARTER = Path(__file__).with_name("data") / "starter.jsonl.zst"
ORIGIN = "the starter profile"


def _lines() -> Iterator[tuple[int, list[str]]]:
    with open(STARTER, "rb") as file:
        for line in io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(file)):
            record = json.loads(line)
            yield record["windows"], record["pieces"]


def starter_profile(geometry: Geometry, binding: Binding, tokenizer: Tokenizer) -> Profile:
    parts: list[Entries] = []
    tokens = 0
    for windows, pieces in _lines():
        encoded = tokenizer.encode_all(pieces)
        lengths = np.array([len(ids) for ids in encoded])
        starts = np.cumsum(lengths) - lengths
        hashes = Hasher(geometry)(np.insert(np.concatenate(encoded), starts, BREAK))
        # Keep the n-grams that lie wholly inside a piece.
        predecessors = np.arange(len(hashes)) - np.repeat(starts, lengths)
        needed = np.arange(geometry.bands) % (geometry.ngram_size - 1) + 1
        position, bands = np.nonzero(predecessors[:, None] >= needed)
        part = np.zeros(len(position), ENTRY)
        part["hash"], part["band"] = hashes[position, bands], bands
        part["first"], part["windows"] = tokens + position, windows
        longer = needed[bands] > 1  # these name the two inside them, to be placed next to one
        at, shorter = position[longer], bands[longer] - 1
        part["suffix"][longer] = tags_of(hashes[at, shorter])
        part["prefix"][longer] = tags_of(hashes[at - 1, shorter])
        parts.append(part)
        tokens += len(hashes)
        if tokens > geometry.rows_in_use:  # a toy table is full long before the end
            break
    entries = np.concatenate(parts)
    first_sightings = []
    for band in range(geometry.bands):
        members = np.flatnonzero(entries["band"] == band)
        first_sightings.append(members[np.unique(entries["hash"][members], return_index=True)[1]])
    entries = entries.take(np.sort(np.concatenate(first_sightings)))
    return Profile(
        ORIGIN, binding, geometry.bands, tokens, len(entries), lambda: iter([entries]), public=True
    )
