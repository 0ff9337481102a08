"""The `verify` command, which compares outputs with their original at three levels.

The structure level, in this module, compares metadata and the names and shapes of tensors. The
other two levels are in `data` and `behaviour`, to which `embeddings` and `greedy` add.

Every error limit depends only on the original and on the output's tensor types. The output's
metadata and manifest serve only to tell a deliberate change from an accident, such as a shard from
another quant. A file that was quantized twice gets the limits of its last type, so each step must
be verified separately, unless the first type was as fine as Q8_0.
"""

import contextlib
import logging
import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from ggufkit.check.behaviour import HIGHEST_MAX_KLD, BehaviourComparison, SampleText, max_kld_error
from ggufkit.check.data import DataComparison
from ggufkit.check.embeddings import EmbeddingComparison
from ggufkit.check.findings import Check, Policy, Report, Verdict, guarded, unreadable
from ggufkit.check.greedy import GreedyComparison
from ggufkit.check.integrity import check_stub
from ggufkit.container.files import InputFiles, closing_files
from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE, TABLE_SCALE, is_table_only, unfused_tensors
from ggufkit.container.types import TensorType
from ggufkit.errors import Finding, InputError, ModelError, UsageError, unused_option
from ggufkit.job import Job
from ggufkit.llamacpp.keys import changed_graph_keys
from ggufkit.llamacpp.kinds import is_rotated, kind_of
from ggufkit.llamacpp.rotation import PREFIX as ROTATION_PREFIX
from ggufkit.llamacpp.rotation import differing_rotations, is_guard
from ggufkit.llamacpp.targets import load_target
from ggufkit.llamacpp.tools import ToolFolder
from ggufkit.rewrite.options import key_of
from ggufkit.runner.model import require_runnable
from ggufkit.store.locate import PROJECTOR_PREFIX, AnyPath, find_model, require_existing
from ggufkit.store.manifest import REQUANTIZED_KEY, Manifest, manifest_of, requantized_types
from ggufkit.store.sources import Needs, fetch_source, is_source_address, needs_fetching
from ggufkit.table.model import files_of, is_paged, logical_tensors, paging_of
from ggufkit.text.corpus import SAMPLE_TEXT, Corpus
from ggufkit.text.tokenizer import Tokenizer
from ggufkit.units import as_tuple

LEVELS = ("structure", "data", "behaviour")
# These keys may differ: they describe the files and not the model, or quantizers rewrite them.
_IGNORED_KEYS = re.compile(
    r"(split|ggufkit|quantize)\..*|general\.(file_type|quantization_version|alignment)", re.DOTALL
)
_OMIT = "Leave that option out"
log = logging.getLogger(__name__)


@closing_files()
def verify(
    original: AnyPath,
    outputs: AnyPath | Sequence[AnyPath],
    *,
    text: AnyPath | None = None,
    public_corpus: bool = False,
    max_kld: float | None = None,
    min_cosine: float | None = None,
    greedy: bool | None = False,
    skip: str | Collection[str] = (),
    tokens: int = 2048,
    context: int = 512,
    field: str | None = None,
    encoding: str | None = None,
    tokenizer: AnyPath | None = None,
    policy: Policy = Policy(),
    job: Job = Job(),
    engine: AnyPath | None = None,
    on_verdict: Callable[[Verdict], object] | None = None,
) -> Report:
    """Compare each output with the original, and return a report with a verdict on each.

    A defect in an output is reported as a finding, but an unusable original or text raises an
    error. `engine` is a folder of llama.cpp's programs. `on_verdict` is called with each verdict as
    soon as it is ready. The report gives the file name of `text` only if `public_corpus` is set.

    A model may be an hf:// or ollama:// address, and the original also a folder of safetensors.
    `greedy` adds the agreement of greedy answers, and None adds it if the model gives answers."""
    skip = as_tuple(skip)
    if not set(skip) < set(LEVELS):
        raise UsageError(f"--skip takes some of {', '.join(LEVELS)}, but not all")
    about_text = {"--field": field, "--encoding": encoding, "--public-corpus": public_corpus}
    for option, given in about_text.items():
        if given and not text:
            raise unused_option(option, "--text")
    if min_cosine is not None and not engine:
        raise unused_option("--min-cosine", "--engine")
    if "behaviour" in skip and greedy:
        raise UsageError("--greedy has no effect beside --skip behaviour", _OMIT)
    if "behaviour" in skip and (engine or max_kld is not None):
        log.warning("--engine and --max-kld serve only the level that is skipped")
    if {"behaviour", "data"} <= set(skip) and (text or tokenizer):
        log.warning("--text and --tokenizer serve only the levels that are skipped")

    model, paths = _fetch_models(original, as_tuple(outputs), job)
    files_of(model)  # This refuses an original whose table files are missing or foreign.
    tokenizer_file = Path(tokenizer) if tokenizer else None
    corpus = Corpus((Path(text or SAMPLE_TEXT),), field, tokenizer_file, encoding)
    sample = SampleText(model, corpus, tokens, context, public_corpus, job)
    original_files, kind = InputFiles(), kind_of(model)
    if min_cosine is not None and kind != "embedder":
        raise UsageError(f"--min-cosine is for embedding models, and {model.path} is none", _OMIT)
    if greedy and kind != "model":
        raise UsageError(f"{model.path} generates no text for --greedy to compare", _OMIT)
    folder = Path(engine) if engine else None
    tools = ToolFolder(folder, job.threads) if folder else None
    behaviour: BehaviourComparison | EmbeddingComparison | None
    if "behaviour" in skip:
        behaviour = None
    elif tools and kind == "embedder":
        if max_kld is not None:
            raise max_kld_error(model)
        behaviour = EmbeddingComparison(sample, tools, min_cosine, policy)
    else:
        behaviour = BehaviourComparison(sample, tools, max_kld, policy)
    wants_answers = behaviour and greedy is not False and kind == "model"
    answers = GreedyComparison(sample, tools) if wants_answers else None

    def verdict_on(path: Path) -> Verdict:
        try:
            output = _open_output(model, path)
        except (ModelError, OSError) as error:
            return unreadable(path, error)
        checks = {level: Check(level, "skipped", "not checked, as asked") for level in LEVELS}
        if "structure" not in skip:
            checks["structure"] = _check_structure(model, output, policy)
        weights = sum(map(math.prod, output.shapes.values()))
        bits = 8 * output.size / max(weights, 1)
        checks["structure"].measures.update(bytes=output.size, bits_per_weight=bits)
        if "data" not in skip:
            data = DataComparison(model, output.model, output.manifest, original_files, job, folder)
            names = _comparable_tensors(model, output)
            checks["data"] = data.check(names, output.new_types, sample, policy)
        if behaviour:
            checks["behaviour"] = behaviour.check(output.model, output.exact, output.new_types)
        if answers:
            checks["behaviour"] = answers.add_to(checks["behaviour"], output.model)
        return Verdict(str(output.model.path), list(checks.values()), output.files)

    verdicts = []
    with contextlib.ExitStack() as cleanup:
        if isinstance(behaviour, BehaviourComparison):
            cleanup.callback(behaviour.close)
        for verdict in map(verdict_on, paths):
            verdicts.append(verdict)
            if on_verdict:
                on_verdict(verdict)
    return Report("verify", verdicts, str(model.path))


def _fetch_models(
    original: AnyPath, outputs: Sequence[AnyPath], job: Job
) -> tuple[Model, list[Path]]:
    """Return the original and the outputs' local paths. A local output is not opened yet."""
    # A mistyped path is refused before anything is downloaded.
    local = {each: require_existing(each) for each in outputs if not is_source_address(each)}
    needs = Needs(most_precise=True)
    if needs_fetching(original, needs):
        needs = needs._replace(drops_mtp=any(map(_target_lacks_mtp, local.values())))
    model = fetch_source(original, job, needs).model
    job = replace(job, converter=None)  # --converter is for the original.
    paths = [local.get(each) or fetch_source(each, job).model.path for each in outputs]
    # A glob over a vision model's release also names its projector, which is not made from it.
    models = [path for path in paths if not path.name.startswith(PROJECTOR_PREFIX)]
    if models and models != paths and kind_of(model) == "model":
        log.warning("%s* is left out. Verify it against the original's projector", PROJECTOR_PREFIX)
        return model, models
    return model, paths


def _target_lacks_mtp(output: Path) -> bool:
    """Tell whether an output's --target made its source be converted without MTP blocks."""
    with contextlib.suppress(InputError, ModelError, OSError, UsageError):
        manifest = manifest_of(find_model(output))
        return bool(manifest and manifest.target and not load_target(manifest.target).loads_mtp)
    return False


@closing_files()
def suggest_options(
    source: Path, outputs: Sequence[Path], tokenizer: Path | None, engine: Path | None = None
) -> tuple[list[str], str]:
    """Return the flags that `verify` needs to pass these lossy outputs if they are sound, and an
    explanation for the user, which may be empty.

    `tokenizer` is the --tokenizer file that the outputs were written with, and `engine` is the
    llama.cpp that they were calibrated in, if any."""
    original = find_model(source)
    try:
        require_runnable(original)
        Tokenizer(original, tokenizer).encode("a")
    except (UsageError, ModelError, InputError):
        if kind_of(original) == "embedder":
            return [], "To have your llama.cpp compare the embeddings too, add --engine DIR."
        if kind_of(original) != "model":
            return [], ""
        if engine:
            return ["--engine", str(engine)], ""
        return ["--skip", "behaviour"], (
            "ggufkit cannot run this model. To have your llama.cpp measure it, give --engine DIR "
            "in place of --skip behaviour."
        )
    options = ["--tokenizer", str(tokenizer)] if tokenizer else []
    for output in (_open_output(original, path) for path in outputs):
        paging = paging_of(output.model)
        if output.graph_keys or (TABLE in output.new_types and paging and paging.dropped):
            return [*options, "--max-kld", f"{HIGHEST_MAX_KLD:g}"], (
                "The default --max-kld allows for rounding, and not for this change. Set it to "
                "what you will accept."
            )
    return options, ""


@dataclass(frozen=True)
class _Output:
    """A model under test, with the changes that its metadata and manifest declare as deliberate."""

    model: Model
    files: list[str]
    size: int
    shapes: dict[str, tuple[int, ...]]
    manifest: Manifest | None
    new_types: dict[str, TensorType]  # The requantized tensors, with fused ones split into parts.
    edited_keys: set[str]  # The keys that were set or unset, according to the manifest.
    graph_keys: list[str]  # The edited keys that affect llama.cpp's computation.

    @property
    def exact(self) -> bool:
        return not self.new_types and not self.graph_keys


def _open_output(original: Model, path: Path) -> _Output:
    model = find_model(path)
    files, manifest = list(map(str, files_of(model))), manifest_of(model)
    edited = set(manifest.changed_keys if manifest else ())
    if manifest:
        for step in manifest.steps:
            options = step.get("options")
            if isinstance(options, dict):
                edited |= {key_of(str(edit)) for edit in options.get("set", ())}
                edited |= set(map(str, options.get("unset", ())))
    # A changed `general.file_type` or `quantize.*` key suggests another quantizer, unless the
    # manifest goes back to this original and shows that ggufkit edited the key.
    all_ours = manifest and manifest.steps[0].get("source") == original.path.name
    new_types = _new_types(original, model, ignored_keys=edited if all_ours else set())
    if new_types:  # The tensors then follow any new rotation, so the graph computes the same.
        edited = {key for key in edited if not key.startswith(ROTATION_PREFIX)}
    present = edited & model.metadata.keys() if is_table_only(model) else edited
    graph_keys = changed_graph_keys(original, model, sorted(present))
    size = sum(map(os.path.getsize, files))
    return _Output(model, files, size, _shapes_of(model), manifest, new_types, edited, graph_keys)


def _new_types(original: Model, output: Model, ignored_keys: set[str]) -> dict[str, TensorType]:
    """Return the new type of each tensor that was requantized on purpose, and not by damage.

    ggufkit lists such tensors in the metadata key `ggufkit.requantized`. Another quantizer is
    assumed if the two models differ in `general.file_type` or `quantize.*`, and then every change
    of type counts as deliberate. A tensor that is rotated differently was rounded again, even if it
    keeps its type."""
    # The key is a history, and its first entries were inherited from the original.
    earlier = len(original.keys.texts(REQUANTIZED_KEY, []))
    if is_table_only(output):  # Such a file lists only the table's changes.
        earlier = len(requantized_types(original).get(TABLE, []))
    listed = requantized_types(output, skip=earlier)
    by_another_tool = not (listed or is_table_only(output)) and any(
        original.metadata.get(key) != output.metadata.get(key)
        for key in {*original.metadata, *output.metadata} - ignored_keys
        if key == "general.file_type" or key.startswith(("quantize.", ROTATION_PREFIX))
    )
    before, types = unfused_tensors(original), {}
    was, now = differing_rotations(original, output)
    for name, tensor in unfused_tensors(output).items():
        if not (old := before.get(name)) or not (tensor.type.known and old.type.known):
            continue
        if name == TABLE and name in listed:
            # A table's values can change while its type stays: by --table-from, or by repaging.
            types[name] = logical_tensors(output)[name].type
        elif tensor.type != old.type and (by_another_tool or name in listed):
            types[name] = tensor.type
        elif tensor.type == old.type and (name in was or name in now):
            if was.basis(name, old.width) != now.basis(name, old.width):
                types[name] = tensor.type
    return types


def _check_structure(original: Model, output: _Output, policy: Policy) -> Check:
    model, change = output.model, "exact" if output.exact else "lossy"
    summary = f"{len(model.metadata)} keys and {len(model.tensors)} tensors; the change is {change}"
    stub = check_stub(model) if is_paged(model) else ()
    found = chain(_compare_keys(original, output), _compare_shapes(original, output), stub)
    return policy.check("structure", summary, guarded(found), exact=output.exact)


def _compare_keys(original: Model, output: _Output) -> Iterator[Finding]:
    before, after = original.metadata, output.model.metadata
    for key in after if is_table_only(output.model) else {**before, **after}:
        if before.get(key) == (new := after.get(key)) or _IGNORED_KEYS.fullmatch(key):
            continue
        if key.startswith(ROTATION_PREFIX) and output.new_types:
            continue  # The data level tests whether the tensors are rotated as these keys say.
        # The old value is never shown, as it may be what the publisher removed.
        now = f"{new.type_name} {new.brief()!r}" if new else "absent"
        if key in output.edited_keys:
            edit = f"set to {now}" if new else "unset"
            yield Finding("structure.declared", f"{key} was {edit}", "note")
        else:
            message = f"{output.model.path}: {key} is {now}, unlike the original's"
            yield Finding("structure.key", message)


def _compare_shapes(original: Model, output: _Output) -> Iterator[Finding]:
    model, before, after = output.model, _shapes_of(original), output.shapes
    # A rotation may bring its guard with it, and take it away again.
    holder = model if is_rotated(model) else original
    guards = {name for name, tensor in holder.tensors.items() if is_guard(holder, tensor)}
    for name in after if is_table_only(model) else {**before, **after}:
        if name in guards and (name in before) != (name in after):
            continue
        if name == TABLE_SCALE and TABLE in output.new_types:
            continue  # The new rows may have the scale folded in.
        if name not in after:
            yield Finding("structure.tensor", f"{model.path} lacks the tensor {name}")
        elif name not in before:
            shard = unfused_tensors(model)[name].path
            yield Finding("structure.tensor", f"{shard} adds the tensor {name}")
        elif before[name] != after[name]:
            message = f"{name} is {list(after[name])}, and in the original {list(before[name])}"
            yield Finding("structure.shape", message)


def _comparable_tensors(original: Model, output: _Output) -> list[str]:
    """Name the tensors that have the same shape in both models, whose data can be compared."""
    before, names = _shapes_of(original), list(unfused_tensors(output.model))
    if TABLE in output.new_types and TABLE_SCALE in names:
        names.remove(TABLE_SCALE)  # The comparison of the table's rows takes it into account.
    return [name for name in names if before.get(name) == output.shapes[name]]


def _shapes_of(model: Model) -> dict[str, tuple[int, ...]]:
    """Return the unfused tensors' shapes, without the trailing 1s that llama-quantize drops."""
    shapes = {}
    for name, tensor in unfused_tensors(model).items():
        shape = tensor.shape
        while shape[-1:] == (1,):
            shape = shape[:-1]
        shapes[name] = shape
    if paging := paging_of(model):
        shapes[TABLE] = paging.width, paging.rows
    return shapes
