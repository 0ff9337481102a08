"""`profile`: counting how a model is used, and saving the counts."""

from collections.abc import Sequence
from pathlib import Path

from ggufkit.container.atomic import check_targets, write_file
from ggufkit.container.model import Model
from ggufkit.errors import UsageError
from ggufkit.job import Job
from ggufkit.ngram.geometry import read_geometry
from ggufkit.ngram.paged import files_of
from ggufkit.ngram.profile import Profile, encode_profile
from ggufkit.ngram.profiling import count_ngrams
from ggufkit.ngram.table import open_table
from ggufkit.rewrite.locate import ModelPath, find_model
from ggufkit.text.corpus import Corpus


def make_profile(
    model: ModelPath | Model | None,
    output: ModelPath,
    *,
    corpus: Sequence[ModelPath] = (),
    merge: Sequence[ModelPath] = (),
    min_count: int = 1,
    field: str | None = None,
    tokenizer: ModelPath | None = None,
    dry_run: bool = False,
    job: Job = Job(),
) -> Profile:
    """Count n-gram use in `corpus`, add the profiles in `merge`, and write the sum to `output`."""
    model, path = find_model(model), Path(output)
    if not corpus and not merge:
        raise UsageError("there is nothing to count. Give --corpus, or profiles to --merge")
    text = Corpus(tuple(map(Path, corpus)), field, Path(tokenizer) if tokenizer else None)
    others = list(map(Path, merge))
    inputs = files_of(model) + text.files() + others
    check_targets([path], inputs, job.force)
    geometry = read_geometry(model)
    open_table(model, geometry)
    profile = count_ngrams(
        model, geometry, text, merge=others, min_count=min_count, scratch=path.parent, job=job
    )
    if not dry_run:
        write_file(path, encode_profile(profile), inputs, job.force)
    return profile
