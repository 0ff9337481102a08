"""`export`: the expert fill order, for another runtime."""

from pathlib import Path

from ggufkit.container.atomic import check_targets, write_file
from ggufkit.container.model import Model
from ggufkit.errors import UsageError
from ggufkit.experts import formats
from ggufkit.experts.shape import require_experts
from ggufkit.job import Job
from ggufkit.ngram.paged import files_of
from ggufkit.profiling.expert_counts import find_usage, warn_if_small
from ggufkit.store.locate import ModelPath, find_model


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
    """Write the expert fill order as strp, ds4, csv or json."""
    model, path = find_model(model), Path(output)
    inputs = files_of(model) + [Path(each) for each in (profile, imatrix) if each]
    experts = require_experts(model)
    if not (usage := find_usage(model, profile, imatrix)):
        raise UsageError(
            f"{model.path} holds no expert counts. Give --imatrix, or a --profile made with "
            "`ggufkit profile --corpus TEXT --experts`"
        )
    chunks = formats.encode(format.lower(), experts, warn_if_small(usage, experts), layers)
    check_targets([path], inputs, job.force)
    if not dry_run:
        write_file(path, chunks, inputs, job.force)
