"""The `export` command, which writes what ggufkit knows of a model for other programs."""

from collections.abc import Iterable
from pathlib import Path

from ggufkit.calibrate.expert_counts import find_usage, warn_if_small
from ggufkit.calibrate.modelfile import modelfile_lines
from ggufkit.container.atomic import check_targets, write_file
from ggufkit.container.model import Model
from ggufkit.errors import UsageError
from ggufkit.experts.shape import require_experts
from ggufkit.experts.usage import encode_fill_order
from ggufkit.job import Job
from ggufkit.llamacpp.kinds import kind_of
from ggufkit.quant.imatrix import encode_imatrix
from ggufkit.store.locate import AnyPath, find_model, projector_for
from ggufkit.store.ollama import ollama_commands
from ggufkit.table.model import files_of
from ggufkit.table.profile import read_profile
from ggufkit.units import as_number

_OPTIONS = {"modelfile": ("--ctx",), "imatrix": ("--profile",)}  # for the formats of no fill order


def export(
    model: AnyPath | Model | None,
    output: AnyPath,
    format: str,
    *,
    profile: AnyPath | None = None,
    imatrix: AnyPath | None = None,
    layers: int | None = None,
    ctx: int | None = None,
    dry_run: bool = False,
    job: Job = Job(),
) -> list[list[str]]:
    """Write the expert fill order as strp, ds4, csv or json, a calibration as an imatrix, or a
    Modelfile for Ollama. Return the commands that use the file, which only a Modelfile has."""
    model, path, format = find_model(model), Path(output), format.lower()
    given = {"--profile": profile, "--imatrix": imatrix, "--layers": layers, "--ctx": ctx}
    used = _OPTIONS.get(format, ("--profile", "--imatrix", "--layers"))
    for option, value in given.items():
        if value is not None and option not in used:
            raise UsageError(f"{option} has no effect on --format {format}", "Leave it out")
    inputs = files_of(model) + [Path(each) for each in (profile, imatrix) if each]
    commands = []
    if format == "modelfile":
        ctx = None if ctx is None else int(as_number("--ctx", ctx, least=1))
        projector = projector_for(model)
        inputs += [projector.path] if projector else []
        lines = modelfile_lines(model, projector, path, ctx, job)
        data: Iterable[bytes] = [f"{line}\n".encode() for line in lines]
        _, *commands = ollama_commands(model.path, ctx, path, kind_of(model) == "embedder")
    elif format == "imatrix":
        if not profile or not (measured := read_profile(Path(profile)).measured):
            remedy = "Give a --profile made with `ggufkit profile --calibrate TEXT`"
            raise UsageError("an imatrix comes from a calibration", remedy)
        exported = measured.require_fit(model, profile).imatrix(Path(profile))
        data = encode_imatrix(exported, measured.tokens)
    else:
        experts = require_experts(model)
        if not (usage := find_usage(model, profile, imatrix)):
            raise UsageError(
                f"{model.path} holds no expert counts",
                "Give --imatrix, or a --profile made with "
                "`ggufkit profile --corpus TEXT --experts`",
            )
        data = encode_fill_order(format, experts, warn_if_small(usage, experts), layers)
    check_targets([path], inputs, job.force)
    if not dry_run:
        write_file(path, data, inputs, job.force)
    return commands
