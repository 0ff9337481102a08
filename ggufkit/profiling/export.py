"""`export`: the expert fill order for another runtime, or an imatrix for llama-quantize."""

from collections.abc import Iterable
from pathlib import Path

from ggufkit.container.atomic import check_targets, write_file
from ggufkit.container.model import Model
from ggufkit.errors import UsageError
from ggufkit.experts import formats
from ggufkit.experts.shape import require_experts
from ggufkit.job import Job
from ggufkit.ngram.paged import files_of
from ggufkit.ngram.profile import read_profile
from ggufkit.profiling.expert_counts import find_usage, warn_if_small
from ggufkit.quant.imatrix import encode_imatrix
from ggufkit.runner.routing import CONTEXT
from ggufkit.store.locate import ModelPath, find_model
from ggufkit.units import ceil_div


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
            raise UsageError(f"{option} has no effect on --format imatrix. Leave it out")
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
            f"{model.path} holds no expert counts. Give --imatrix, or a --profile made with "
            "`ggufkit profile --corpus TEXT --experts`"
        )
    return formats.encode(format, experts, warn_if_small(usage, experts), layers)


def _imatrix(model: Model, profile: ModelPath | None) -> Iterable[bytes]:
    if not profile or not (measured := read_profile(Path(profile)).measured):
        raise UsageError(
            "an imatrix comes from a calibration. Give a --profile made with "
            "`ggufkit profile --calibrate TEXT`"
        )
    found = measured.require_fit(model, profile).imatrix(Path(profile))
    return encode_imatrix(found, ceil_div(measured.tokens, CONTEXT), min(measured.tokens, CONTEXT))
