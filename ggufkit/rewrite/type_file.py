"""`--write-types`: a plan's types, in the form of llama-quantize's `--tensor-type-file`."""

import re
from pathlib import Path

from ggufkit.container.atomic import identity, write_file
from ggufkit.errors import UsageError
from ggufkit.job import Job
from ggufkit.rewrite.output.plan import Plan
from ggufkit.store.locate import ModelPath


def write_types(plan: Plan, path: ModelPath, job: Job = Job()) -> None:
    """Every matrix gets a line, so that the type on llama-quantize's command line decides none."""
    if not plan.types:
        raise UsageError(
            "no tensor changes its type, so there are no types to save. Leave out --write-types"
        )
    lines = (f"^{re.escape(name)}$={kind.lower()}\n".encode() for name, kind in plan.types.items())
    if identity(Path(path)) in map(identity, plan.targets):
        raise UsageError(f"{path} is a file of the model. Give --write-types another name")
    write_file(Path(path), lines, plan.source + plan.inputs, job.force)
