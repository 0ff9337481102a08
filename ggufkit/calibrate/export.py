"""The `export` command, which writes what ggufkit knows of a model for other programs."""

from collections.abc import Iterable
from pathlib import Path

from ggufkit.calibrate.expert_counts import find_usage, warn_if_small
from ggufkit.calibrate.sample import CONTEXT
from ggufkit.container.atomic import check_targets, write_file
from ggufkit.container.model import Model
from ggufkit.errors import UsageError
from ggufkit.experts.shape import require_experts
from ggufkit.experts.usage import encode_fill_order
from ggufkit.job import Job
from ggufkit.quant.imatrix import encode_imatrix
from ggufkit.store.locate import AnyPath, find_model
from ggufkit.table.model import files_of
from ggufkit.table.profile import read_profile
from ggufkit.units import ceil_div


def export(
    model: AnyPath | Model | None,
    output: AnyPath,
    format: str,
    *,
    profile: AnyPath | None = None,
    imatrix: AnyPath | None = None,
    layers: int | None = None,
    dry_run: bool = False,
    job: Job = Job(),
) -> None:
    """Write the expert fill order as strp, ds4, csv or json, or a calibration as an imatrix."""
    model, path = find_model(model), Path(output)
    if format.lower() == "imatrix":
        if imatrix or layers:
            option = "--imatrix" if imatrix else "--layers"
            raise UsageError(f"{option} has no effect on --format imatrix", "Leave it out")
        if not profile or not (measured := read_profile(Path(profile)).measured):
            remedy = "Give a --profile made with `ggufkit profile --calibrate TEXT`"
            raise UsageError("an imatrix comes from a calibration", remedy)
        exported = measured.require_fit(model, profile).imatrix(Path(profile))
        chunks, chunk_size = ceil_div(measured.tokens, CONTEXT), min(measured.tokens, CONTEXT)
        data: Iterable[bytes] = encode_imatrix(exported, chunks, chunk_size)
    else:
        experts = require_experts(model)
        if not (usage := find_usage(model, profile, imatrix)):
            raise UsageError(
                f"{model.path} holds no expert counts",
                "Give --imatrix, or a --profile made with "
                "`ggufkit profile --corpus TEXT --experts`",
            )
        data = encode_fill_order(format.lower(), experts, warn_if_small(usage, experts), layers)
    inputs = files_of(model) + [Path(each) for each in (profile, imatrix) if each]
    check_targets([path], inputs, job.force)
    if not dry_run:
        write_file(path, data, inputs, job.force)
