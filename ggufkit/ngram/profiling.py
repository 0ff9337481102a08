"""Making a profile for a model, from a corpus and from profiles and recordings to merge."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ggufkit.container.model import Model
from ggufkit.job import Job
from ggufkit.ngram.counting import Counter
from ggufkit.ngram.geometry import Geometry, binding_of
from ggufkit.ngram.hashing import Hasher, Hashes
from ggufkit.ngram.profile import Profile, read_profile, require_binding
from ggufkit.ngram.reads import WindowPicker
from ggufkit.ngram.recording import Recording, read_recording
from ggufkit.text.corpus import Corpus, read_tokens
from ggufkit.text.tokenizer import Tokenizer


def hash_corpus(corpus: Corpus, tokenizer: Tokenizer, geometry: Geometry) -> Iterator[Hashes]:
    return map(Hasher(geometry), read_tokens(corpus, tokenizer))


def count_ngrams(
    model: Model,
    geometry: Geometry,
    corpus: Corpus,
    *,
    merge: Sequence[Path] = (),
    min_count: int = 1,
    scratch: Path,
    job: Job,
    hold_out: WindowPicker | None = None,
) -> Profile:
    """Ties go to the corpus, then to `merge` in order. `scratch` is a folder for the sort."""
    binding = binding_of(model, geometry)
    others = [read_recording(path) or read_profile(path) for path in merge]
    for other in others:
        require_binding(other, binding, geometry, model.path)
    counter = Counter(binding, geometry, scratch, job)
    if corpus.paths:
        hashes = hash_corpus(corpus, Tokenizer(model, corpus.tokenizer_file, job.threads), geometry)
        counter.add_hashes(hold_out.others(hashes) if hold_out else hashes)
    for other in others:
        if isinstance(other, Recording):
            counter.add_hashes(other.hashes())
        else:
            counter.add_profile(other)
    return counter.finish(", ".join(map(str, (*corpus.paths, *merge))), min_count)
