"""The public Python API. Import these names from `ggufkit` itself."""

from collections.abc import Iterator

from ggufkit.bridge.build import build_bridge
from ggufkit.bridge.launch import bridge_environment
from ggufkit.check.card import model_card
from ggufkit.check.findings import Check, Finding, Policy, Report, Verdict
from ggufkit.check.validate import validate
from ggufkit.check.verify import verify
from ggufkit.container.model import Model
from ggufkit.errors import (
    BridgeError,
    GgufkitError,
    InputError,
    ModelError,
    OutputError,
    UsageError,
)
from ggufkit.job import Job
from ggufkit.measure.advice import Advice, advise
from ggufkit.measure.bench import Bench, bench
from ggufkit.measure.launching import Launch, plan_launch
from ggufkit.measure.report.page import report
from ggufkit.measure.residency import HotSet, hot_set, residency
from ggufkit.measure.storage import measure_layout
from ggufkit.measure.summary import inspect
from ggufkit.profiling.export import export
from ggufkit.profiling.profiles import make_profile
from ggufkit.rewrite.ladder import plan_ladder
from ggufkit.rewrite.options import Options
from ggufkit.rewrite.output.plan import Plan
from ggufkit.rewrite.output.writer import rehearse, write, write_ladder, write_release
from ggufkit.rewrite.release import plan_release
from ggufkit.rewrite.repack import plan_repack
from ggufkit.rewrite.type_file import write_types
from ggufkit.rewrite.undo.restore import plan_restore
from ggufkit.runner import generate as _generate
from ggufkit.store.locate import ModelPath, find_model
from ggufkit.store.manifest import Manifest
from ggufkit.synth.model import plan_synth

__all__ = [
    "Advice",
    "Bench",
    "BridgeError",
    "Check",
    "Finding",
    "GgufkitError",
    "HotSet",
    "InputError",
    "Job",
    "Launch",
    "Manifest",
    "ModelError",
    "Options",
    "OutputError",
    "Plan",
    "Policy",
    "Report",
    "UsageError",
    "Verdict",
    "advise",
    "bench",
    "bridge_environment",
    "build_bridge",
    "export",
    "find_model",
    "generate",
    "hot_set",
    "inspect",
    "make_profile",
    "measure_layout",
    "model_card",
    "plan_ladder",
    "plan_launch",
    "plan_release",
    "plan_repack",
    "plan_restore",
    "plan_synth",
    "rehearse",
    "report",
    "residency",
    "validate",
    "verify",
    "write",
    "write_ladder",
    "write_release",
    "write_types",
]


def generate(
    model: ModelPath | Model | None,
    prompt: str,
    *,
    tokens: int = 32,
    tokenizer: ModelPath | None = None,
    job: Job = Job(),
) -> Iterator[str]:
    """Greedy text from the reference runner, in pieces as they come."""
    return _generate.generate(
        find_model(model), prompt, tokens=tokens, tokenizer=tokenizer, job=job
    )
