"""`profile`: counting how a model is used, and saving the counts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ggufkit.calibrate import work_folder
from ggufkit.calibrate.calibration import Calibration
from ggufkit.calibrate.expert_counts import find_usage, imatrix_usage, warn_if_small
from ggufkit.container.atomic import check_targets, write_file
from ggufkit.container.files import closing_files
from ggufkit.container.model import Model
from ggufkit.errors import InputError, UsageError, unused
from ggufkit.experts import usage as formats
from ggufkit.experts.hit_rates import from_trace
from ggufkit.experts.recorded import recorded_usage
from ggufkit.experts.shape import experts_of, require_experts
from ggufkit.experts.traces import read_trace
from ggufkit.experts.usage import Usage, added, from_imatrix, require_fit
from ggufkit.job import Job
from ggufkit.quant.imatrix import encode_imatrix
from ggufkit.runner.model import Runner
from ggufkit.runner.routing import CONTEXT, ChunkSample, route
from ggufkit.store.locate import ModelPath, find_model
from ggufkit.table.geometry import has_table, read_geometry
from ggufkit.table.paged import files_of
from ggufkit.table.profile import (
    Profile,
    encode_profile,
    read_profile,
    sum_is_public,
    without_ngrams,
)
from ggufkit.table.profiling import count_ngrams
from ggufkit.table.reader import open_table
from ggufkit.table.recording import Recording, read_recording
from ggufkit.text.corpus import Corpus, read_tokens
from ggufkit.text.tokenizer import Tokenizer, Tokens
from ggufkit.units import ceil_div, several

EXPERT_TOKENS = 8192


@closing_files()
def make_profile(
    model: ModelPath | Model | None,
    output: ModelPath,
    *,
    corpus: ModelPath | Sequence[ModelPath] = (),
    experts: bool = False,
    expert_tokens: int = EXPERT_TOKENS,
    imatrix: ModelPath | None = None,
    trace: ModelPath | Sequence[ModelPath] = (),
    merge: ModelPath | Sequence[ModelPath] = (),
    public_corpus: bool = False,
    min_count: int | None = None,
    field: str | None = None,
    encoding: str | None = None,
    tokenizer: ModelPath | None = None,
    calibrate: ModelPath | Sequence[ModelPath] = (),
    calibrate_tokens: int | None = None,
    dry_run: bool = False,
    job: Job = Job(),
) -> Profile:
    """Add up all the sources, and write the sum to `output`.

    `corpus` gives n-gram counts; with `experts`, the reference runner also routes a sample of it.
    On `calibrate`, the runner measures what `quantize` needs to choose types. Unless all of
    its text is public, the profile is marked as private, and only its owner may read the file.
    """
    model, path = find_model(model), Path(output)
    corpus, trace, merge = several(corpus), several(trace), several(merge)
    calibration = Corpus(
        tuple(map(Path, several(calibrate))),
        field,
        Path(tokenizer) if tokenizer else None,
        encoding,
    )
    _check_request(model, bool(corpus), experts, bool(imatrix or trace or merge or calibrate))
    if calibrate_tokens is not None and not calibrate:
        raise unused("--calibrate-tokens", "--calibrate")
    if expert_tokens != EXPERT_TOKENS and not experts:
        raise unused("--expert-tokens", "--experts")
    if min_count and not (has_table(model) and (corpus or merge)):
        raise unused("--min-count", "n-grams from --corpus or --merge")
    if (field or tokenizer) and not (corpus or calibrate):
        raise unused("--field" if field else "--tokenizer", "--corpus")
    if encoding and not (corpus or calibrate or trace):
        raise unused("--encoding", "--corpus, --calibrate or --trace")
    if public_corpus and not (corpus or calibrate or merge):
        raise unused("--public-corpus", "--corpus, --calibrate or --merge")
    text = replace(calibration, paths=tuple(map(Path, corpus)))
    named = [Path(each) for each in (imatrix, tokenizer, *trace, *merge) if each]
    inputs = files_of(model) + text.files() + calibration.files() + named
    check_targets([path], inputs, job.force)

    others = [read_recording(Path(each)) or read_profile(Path(each)) for each in merge]
    public = sum_is_public(bool(corpus or calibrate), others, public_corpus)
    parts = _ready_counts(model, imatrix, trace, others, encoding)
    stored = [each for each in others if isinstance(each, Profile) and each.measured]
    if len(stored) + bool(calibrate) > 1:
        raise UsageError(
            "two calibrations cannot be added up", "Give all their text to one --calibrate"
        )
    study = Calibration(model, calibration, calibrate_tokens, path, job) if calibrate else None
    runner = Runner(model) if experts else None
    words = Tokenizer(model, text.tokenizer_file, job.threads) if corpus else None
    tokens, sample = read_tokens(text, words, job) if words else None, ChunkSample(expert_tokens)
    if runner and tokens:
        tokens = sample.tap(tokens)
    origin = ", ".join(map(str, (*corpus, *merge)))
    profile = _ngrams(model, tokens, others, origin, min_count or 1, path.parent, job)
    profile = replace(profile, public=public, min_count=min_count)
    if runner and words:
        shape = require_experts(model)
        parts.append(
            from_trace(route(runner, shape, sample.chunks(words.prefix), job), shape, origin)
        )
    if study:
        profile = replace(profile, measured=(measured := study.measure()))
        if (counted := experts_of(model)) and not parts:
            parts += filter(None, [from_imatrix(measured.imatrix(path), counted)])
    elif stored and (earlier := stored[0].measured):
        profile = replace(profile, measured=earlier.require_fit(model, stored[0].origin))
    if parts:
        profile = replace(profile, experts=warn_if_small(added(parts), require_experts(model)))
    if not dry_run:
        write_file(path, encode_profile(profile), inputs, job.force, private=not public)
    work_folder.clear(path)
    return profile


def _check_request(model: Model, corpus: bool, experts: bool, other_sources: bool) -> None:
    if experts and not corpus:
        raise UsageError("--experts runs the model over a text", "Name one with --corpus")
    if not corpus and not other_sources:
        raise UsageError(
            "there is nothing to count", "Give --corpus, --calibrate, --imatrix, --trace or --merge"
        )
    if experts:
        require_experts(model)
    elif corpus and not has_table(model) and experts_of(model):
        raise UsageError(
            f"{model.path} has no n-gram table", "Add --experts to count the experts that it uses"
        )
    elif corpus:
        read_geometry(model)


def _ready_counts(
    model: Model,
    imatrix: ModelPath | None,
    traces: Sequence[ModelPath],
    others: Sequence[Profile | Recording],
    encoding: str | None,
) -> list[Usage]:
    """The expert counts that need no running of the model."""
    parts = [imatrix_usage(Path(imatrix), model)] if imatrix else []
    for path in map(Path, traces):
        experts = require_experts(model)
        parts.append(from_trace(read_trace(path, experts, encoding), experts, path))
    for other in others:
        if isinstance(other, Profile) and other.experts:
            parts.append(require_fit(other.experts, experts_of(model), other.origin, model.path))
        elif isinstance(other, Recording) and other.model:
            if usage := recorded_usage(other.model, other.choices(), model, other.origin):
                parts.append(usage)
            elif not other.bands:
                raise InputError(f"{other.origin} holds no traffic", "Record a longer run")
    return parts


def _counts_ngrams(other: Profile | Recording) -> bool:
    return (
        other.counts_ngrams if isinstance(other, Profile) else bool(other.bands or not other.model)
    )


def _ngrams(
    model: Model,
    tokens: Iterable[Tokens] | None,
    others: Sequence[Profile | Recording],
    origin: str,
    min_count: int,
    scratch: Path,
    job: Job,
) -> Profile:
    merge = list(filter(_counts_ngrams, others))
    if not merge and not (tokens and has_table(model)):
        for _ in tokens or ():  # for the sample of them that the runner gets
            pass
        return without_ngrams(origin)
    geometry = read_geometry(model)
    open_table(model, geometry)
    return count_ngrams(
        model, geometry, tokens, origin=origin, merge=merge, min_count=min_count, scratch=scratch,
        job=job,
    )  # fmt: skip


# `export`: the expert fill order for another runtime, or an imatrix for llama-quantize.


def export(
    model: ModelPath | Model | None,
    output: ModelPath,
    format: str,
    *,
    profile: ModelPath | None = None,
    imatrix: ModelPath | None = None,
    layers: int | None = None,
    dry_run: bool = False,
    job: Job = Job(),
) -> None:
    """Write the expert fill order as strp, ds4, csv or json, or a calibration as imatrix."""
    model, path = find_model(model), Path(output)
    inputs = files_of(model) + [Path(each) for each in (profile, imatrix) if each]
    if format.lower() == "imatrix":
        if imatrix or layers:
            option = "--imatrix" if imatrix else "--layers"
            raise UsageError(f"{option} has no effect on --format imatrix", "Leave it out")
        chunks = _imatrix(model, profile)
    else:
        chunks = _fill_order(model, format.lower(), profile, imatrix, layers)
    check_targets([path], inputs, job.force)
    if not dry_run:
        write_file(path, chunks, inputs, job.force)


def _fill_order(
    model: Model,
    format: str,
    profile: ModelPath | None,
    imatrix: ModelPath | None,
    layers: int | None,
) -> Iterable[bytes]:
    experts = require_experts(model)
    if not (usage := find_usage(model, profile, imatrix)):
        raise UsageError(
            f"{model.path} holds no expert counts",
            "Give --imatrix, or a --profile made with `ggufkit profile --corpus TEXT --experts`",
        )
    return formats.encode(format, experts, warn_if_small(usage, experts), layers)


def _imatrix(model: Model, profile: ModelPath | None) -> Iterable[bytes]:
    if not profile or not (measured := read_profile(Path(profile)).measured):
        raise UsageError(
            "an imatrix comes from a calibration",
            "Give a --profile made with `ggufkit profile --calibrate TEXT`",
        )
    found = measured.require_fit(model, profile).imatrix(Path(profile))
    return encode_imatrix(found, ceil_div(measured.tokens, CONTEXT), min(measured.tokens, CONTEXT))
