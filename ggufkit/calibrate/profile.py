"""The `profile` command, which counts how a text uses a model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ggufkit.calibrate import work_folder
from ggufkit.calibrate.calibration import Calibration
from ggufkit.calibrate.expert_counts import imatrix_usage, warn_if_small
from ggufkit.calibrate.sample import ChunkSample
from ggufkit.container.atomic import check_targets, existing_parent, write_file
from ggufkit.container.files import closing_files
from ggufkit.container.model import Model
from ggufkit.errors import InputError, UsageError, unused_option
from ggufkit.experts.hit_rates import from_trace, recorded_usage
from ggufkit.experts.shape import Experts, experts_of, require_experts
from ggufkit.experts.traces import read_trace
from ggufkit.experts.usage import Usage, from_imatrix, require_fit, sum_usage
from ggufkit.job import Job, progress
from ggufkit.kernels import Array
from ggufkit.runner.model import Runner
from ggufkit.store.locate import AnyPath, find_model
from ggufkit.table.counting import count_ngrams
from ggufkit.table.geometry import has_table, read_geometry
from ggufkit.table.model import files_of
from ggufkit.table.profile import Profile, encode_profile, read_profile, sum_is_public
from ggufkit.table.reader import open_table
from ggufkit.table.recording import Recording, read_recording
from ggufkit.text.corpus import AUTO_TEXT, Corpus, calibration_paths, read_tokens
from ggufkit.text.tokenizer import Tokenizer
from ggufkit.units import as_number, as_tuple

EXPERT_TOKENS = 8192


@closing_files()
def make_profile(
    model: AnyPath | Model | None,
    output: AnyPath,
    *,
    corpus: AnyPath | Sequence[AnyPath] = (),
    experts: bool = False,
    expert_tokens: int = EXPERT_TOKENS,
    imatrix: AnyPath | None = None,
    trace: AnyPath | Sequence[AnyPath] = (),
    merge: AnyPath | Sequence[AnyPath] = (),
    public_corpus: bool = False,
    min_count: int | None = None,
    field: str | None = None,
    encoding: str | None = None,
    tokenizer: AnyPath | None = None,
    calibrate: AnyPath | Sequence[AnyPath] = (),
    calibrate_tokens: int | None = None,
    engine: AnyPath | None = None,
    dry_run: bool = False,
    job: Job = Job(),
) -> Profile:
    """Add up the n-gram and expert counts from all the sources given, and write them to `output`.

    `corpus` gives n-gram counts. With `experts`, the model is also run on a sample of it, to count
    expert picks. `calibrate` is a text on which to measure the sensitivities that `quantize`
    chooses types by, or "auto" for the public text that ships with ggufkit. `engine` is the
    folder of a llama.cpp that is to run the model for that. Unless all the text is public, the
    profile is marked private and only its owner may read the file.
    """
    model, path = find_model(model), Path(output)
    corpus, trace, merge = map(as_tuple, (corpus, trace, merge))
    calibrate = calibration_paths(calibrate)
    has_text = bool(corpus or set(calibrate) - {AUTO_TEXT})  # of the user's own
    _check_sources(model, bool(corpus), experts, bool(imatrix or trace or merge or calibrate))
    if (calibrate_tokens is not None or engine) and not calibrate:
        raise unused_option("--engine" if engine else "--calibrate-tokens", "--calibrate")
    if expert_tokens != EXPERT_TOKENS and not experts:
        raise unused_option("--expert-tokens", "--experts")
    expert_tokens = int(as_number("--expert-tokens", expert_tokens, least=8))
    if min_count and not (has_table(model) and (corpus or merge)):
        raise unused_option("--min-count", "n-grams from --corpus or --merge")
    if (field and not has_text) or (tokenizer and not (corpus or calibrate)):
        raise unused_option("--field" if field else "--tokenizer", "--corpus or --calibrate FILE")
    if encoding and not (has_text or trace):
        raise unused_option("--encoding", "--corpus, --calibrate FILE or --trace")
    if public_corpus and not (corpus or calibrate or merge):
        raise unused_option("--public-corpus", "--corpus, --calibrate or --merge")
    text = Corpus(tuple(map(Path, corpus)), field, Path(tokenizer) if tokenizer else None, encoding)
    calibration_text = replace(text, paths=calibrate)
    named = [Path(each) for each in (imatrix, tokenizer, *trace, *merge) if each]
    inputs = files_of(model) + text.files() + calibration_text.files() + named
    check_targets([path], inputs, job.force)

    # Do every quick check before the slow work.
    merged = [read_recording(Path(each)) or read_profile(Path(each)) for each in merge]
    public = sum_is_public(has_text, merged, public_corpus)
    usages = _stored_usages(model, imatrix, trace, merged, encoding)
    calibrated = [each for each in merged if isinstance(each, Profile) and each.measured]
    if len(calibrated) + bool(calibrate) > 1:
        cause = "two calibrations cannot be added up"
        raise UsageError(cause, "Give all their text to one --calibrate")
    calibration, measured = None, None
    if calibrate:
        folder = Path(engine) if engine else None
        calibration = Calibration(model, calibration_text, calibrate_tokens, path, job, (), folder)
    elif calibrated and calibrated[0].measured:
        measured = calibrated[0].measured.require_fit(model, calibrated[0].origin)
    runner = Runner(model) if experts else None

    origin, sample = ", ".join(map(str, (*corpus, *merge))), ChunkSample(expert_tokens)
    encoder = Tokenizer(model, text.tokenizer_file, job.threads) if corpus else None
    tokens = read_tokens(text, encoder, job) if encoder else None
    if runner and tokens:
        tokens = sample.tap(tokens)
    with_ngrams = list(filter(_has_ngrams, merged))
    if with_ngrams or (tokens and has_table(model)):
        geometry = read_geometry(model)
        open_table(model, geometry)  # This raises if the table does not match the hash keys.
        profile = count_ngrams(
            model,
            geometry,
            tokens,
            origin=origin,
            merge=with_ngrams,
            min_count=min_count or 1,
            scratch=existing_parent(path),
            job=job,
        )
    else:
        for _ in tokens or ():  # Reading the tokens fills `sample`.
            pass
        profile = Profile(origin, None, bands=0, tokens=0, ngrams=0, entries=lambda: iter(()))
    if runner and encoder:
        shape, chunks = require_experts(model), sample.chunks(encoder.prefix)
        usages.append(from_trace(route(runner, shape, chunks, job), shape, origin))
    if calibration:
        measured = calibration.measure()
        if not usages and (counted := experts_of(model)):
            usages += filter(None, [from_imatrix(measured.imatrix(path), counted)])

    usage = warn_if_small(sum_usage(usages), require_experts(model)) if usages else None
    profile = replace(profile, public=public, min_count=min_count, measured=measured, experts=usage)
    if not dry_run:
        write_file(path, encode_profile(profile), inputs, job.force, private=not public)
    work_folder.clear(path)
    return profile


def _check_sources(model: Model, corpus: bool, experts: bool, other_sources: bool) -> None:
    """Raise UsageError if no source is given, or the model lacks the table or experts to count."""
    if experts and not corpus:
        raise UsageError("--experts runs the model over a text", "Name one with --corpus")
    if not corpus and not other_sources:
        remedy = "Give --corpus, --calibrate, --imatrix, --trace or --merge"
        raise UsageError("there is nothing to count", remedy)
    if experts:
        require_experts(model)
    elif corpus and not has_table(model) and experts_of(model):
        remedy = "Add --experts to count the experts that it uses"
        raise UsageError(f"{model.path} has no n-gram table", remedy)
    elif corpus:
        read_geometry(model)


def _stored_usages(
    model: Model,
    imatrix: AnyPath | None,
    traces: Sequence[AnyPath],
    merged: Sequence[Profile | Recording],
    encoding: str | None,
) -> list[Usage]:
    """Load the expert counts from the imatrix, the traces and the files given to --merge."""
    usages = [imatrix_usage(Path(imatrix), model)] if imatrix else []
    for path in map(Path, traces):
        experts = require_experts(model)
        usages.append(from_trace(read_trace(path, experts, encoding), experts, path))
    for other in merged:
        if isinstance(other, Profile) and other.experts:
            usages.append(require_fit(other.experts, experts_of(model), other.origin, model.path))
        elif isinstance(other, Recording) and other.model:
            if usage := recorded_usage(other.model, other.choices(), model, other.origin):
                usages.append(usage)
            elif not other.bands:
                raise InputError(f"{other.origin} holds no traffic", "Record a longer run")
    return usages


def _has_ngrams(source: Profile | Recording) -> bool:
    if isinstance(source, Profile):
        return source.counts_ngrams
    return bool(source.bands) or not source.model  # A version 1 recording holds nothing else.


def route(runner: Runner, experts: Experts, chunks: Array, job: Job) -> Iterator[Array]:
    """Run the model on [sequence, token] chunks, and yield the experts that it picks.

    They come in generation order: token by token, and within a token layer by layer.
    """
    sequences = max(runner.tokens_at_once(job) // chunks.shape[1], 1)
    picks: list[Array] = []
    with progress("routing", chunks.size * len(experts.routed), " token-layers") as advance:

        def note(layer: int, picked: Array) -> None:
            picks.append(layer * experts.count + picked)
            advance(len(picked))

        for start in range(0, len(chunks), sequences):
            picks.clear()
            runner.weights.require_finite(
                runner.hidden(chunks[start : start + sequences], on_routing=note)
            )
            runner.require_all_used()
            yield np.concatenate(picks, axis=1).ravel()
