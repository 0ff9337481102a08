"""`--write-types`: a plan's types, in the form of llama-quantize's `--tensor-type-file`."""

import re
from pathlib import Path

from ggufkit.container.atomic import identity, link_chain, write_file
from ggufkit.errors import OutputError, UsageError
from ggufkit.job import Job
from ggufkit.rewrite.output.plan import Plan
from ggufkit.store.locate import ModelPath


def write_types(plan: Plan, path: ModelPath, job: Job = Job()) -> None:
    """Every matrix gets a line, so that the type on llama-quantize's command line decides none."""
    if not plan.types:
        raise UsageError(
            "no tensor changes its type, so there are no types to save", "Leave out --write-types"
        )
    path, inputs = Path(path), plan.source + plan.inputs
    text = "".join(f"^{re.escape(name)}$={kind.lower()}\n" for name, kind in plan.types.items())
    if identity(path) in {*map(identity, plan.targets)}.union(*map(link_chain, inputs)):
        raise UsageError(f"{path} is an input or an output", "Give --write-types another name")
    # After a dry run or a kill, the same command finds its own file.
    if path.exists() and not job.force and (path.is_dir() or path.read_bytes() != text.encode()):
        raise OutputError(f"{path} exists", "Add --force, or give --write-types another name")
    write_file(path, [text.encode()], inputs, force=True)
