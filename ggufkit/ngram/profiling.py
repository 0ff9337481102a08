"""Making a profile for a model, from a corpus and from profiles and recordings to merge."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ggufkit.container.model import Outline
from ggufkit.job import Job
from ggufkit.ngram.counting import Counter
from ggufkit.ngram.geometry import Geometry, binding_of
from ggufkit.ngram.hashing import Hasher, Hashes
from ggufkit.ngram.held_out import WindowPicker
from ggufkit.ngram.profile import Profile, require_binding
from ggufkit.ngram.recording import Recording
from ggufkit.text.corpus import Corpus, read_tokens
from ggufkit.text.tokenizer import Tokenizer, Tokens


def hash_corpus(
    corpus: Corpus, tokenizer: Tokenizer, geometry: Geometry, job: Job = Job()
) -> Iterator[Hashes]:
    return map(Hasher(geometry), read_tokens(corpus, tokenizer, job))


def count_ngrams(
    model: Outline,
    geometry: Geometry,
    tokens: Iterable[Tokens] | None,
    *,
    origin: str,
    merge: Sequence[Profile | Recording] = (),
    min_count: int = 1,
    scratch: Path,
    job: Job,
    hold_out: WindowPicker | None = None,
) -> Profile:
    """Ties go to the text, then to `merge` in order. `scratch` is a folder for the sort."""
    binding = binding_of(model, geometry)
    for other in merge:
        require_binding(other, binding, geometry, model.path)
    counter = Counter(binding, geometry, scratch, job)
    if tokens is not None:
        hashes = map(Hasher(geometry), tokens)
        counter.add_hashes(hold_out.others(hashes) if hold_out else hashes)
    for other in merge:
        if isinstance(other, Recording):
            counter.add_hashes(other.hashes())
        else:
            counter.add_profile(other)
    return counter.finish(origin, min_count)
