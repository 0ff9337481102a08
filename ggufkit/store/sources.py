"""Turn the source that a user names into a local GGUF model, by downloading or converting it.

A source is a GGUF file or its folder, a folder of safetensors, a repository on the hub, or a model
in Ollama's store.
"""

import contextlib
import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ggufkit import shell
from ggufkit.container.diagnose import is_address, mask_secrets
from ggufkit.container.model import Model, open_model, stem_of
from ggufkit.container.types import TYPES
from ggufkit.errors import ModelError, UsageError, unused_option
from ggufkit.job import Job
from ggufkit.store import ollama
from ggufkit.store.browse import FoundModel, gguf_files_at, open_remote_models, table_file_names
from ggufkit.store.identity import require_one_checkpoint
from ggufkit.store.locate import (
    AnyPath,
    best_projector,
    bits_per_weight,
    find_model,
    is_accessory,
    is_gguf_name,
    is_unquantized,
    model_in,
    projector_for,
    weights_outside_table,
)
from ggufkit.store.manifest import manifest_path
from ggufkit.units import format_size

if TYPE_CHECKING:
    from ggufkit.store.safetensors import Safetensors
    from ggufkit.store.servers import Repository

_TOO_FEW_BITS = 1.25  # per weight, with a margin below the smallest type's 1.56
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """A model on the local disk, and the multimodal projector that goes with it."""

    model: Model
    projector: Model | None
    stem: str  # what its outputs are named after

    @classmethod
    def of(cls, model: Model) -> "Source":
        return cls(model, projector_for(model), stem_of(model.path))


def is_source_address(name: object) -> bool:
    """Tell whether `name` is a URL, or an hf:// or ollama:// address, rather than a local path."""
    return is_address(name) or ollama.is_ollama_address(name)


class Needs(NamedTuple):
    """What a command needs of its source."""

    # Of several versions of the model, take the one with the most bits, even if it must be
    # converted. Otherwise a GGUF is taken, if there is just one.
    most_precise: bool = False
    room: float = math.inf  # A model of which no quant fits in these bytes is not downloaded.
    drops_mtp: bool = False  # Convert safetensors without their multi-token prediction blocks.


def fetch_source(source: AnyPath | Model | None, job: Job, needs: Needs = Needs()) -> Source:
    """Open a source. What it takes to download or convert is kept, and used by the next call."""
    if isinstance(source, str) and is_address(source):
        return _from_hub(source, job, needs)
    if ollama.is_ollama_address(source):
        refuse_converter(job)
        name, path, projector = ollama.stored_model(str(source))
        return Source(open_model(path), open_model(projector) if projector else None, name)
    if safetensors := _local_safetensors(source, needs):
        return _converted(safetensors, job, needs)
    refuse_converter(job)
    if not isinstance(source, Model) and (folder := Path(source or ".")).is_dir():
        return Source.of(model_in(folder, most_precise=needs.most_precise))
    return Source.of(find_model(source))


def needs_fetching(source: AnyPath | Model | None, needs: Needs = Needs()) -> bool:
    """Tell whether a source is an address or safetensors, rather than local GGUF files."""
    return is_source_address(source) or bool(_local_safetensors(source, needs))


def _local_safetensors(source: AnyPath | Model | None, needs: Needs) -> "Safetensors | None":
    """Return the safetensors in a folder, unless a GGUF there will do."""
    if isinstance(source, Model) or not any((folder := Path(source or ".")).glob("*.safetensors")):
        return None
    for path in filter(is_gguf_name, folder.iterdir()):
        with contextlib.suppress(ModelError):
            model = open_model(path)
            if not is_accessory(model) and (is_unquantized(model) or not needs.most_precise):
                return None
    from ggufkit.store.safetensors import safetensors_in  # This imports huggingface_hub.

    return safetensors_in(str(folder), folder)


def _converted(safetensors: "Safetensors", job: Job, needs: Needs) -> Source:
    if needs.drops_mtp and safetensors.has_mtp:
        log.info("the target cannot use the model's MTP blocks, so they are left out")
        safetensors = replace(safetensors, drops_mtp=True)
    path = safetensors.converted(job)
    others = [open_model(each) for each in path.parent.glob("*.gguf") if each != path]
    return Source(open_model(path), best_projector(others), safetensors.name)


def refuse_converter(job: Job) -> None:
    if job.converter:
        raise unused_option("--converter", "a source in safetensors")


def _from_hub(address: str, job: Job, needs: Needs) -> Source:
    from ggufkit.store.safetensors import safetensors_in  # These import huggingface_hub.
    from ggufkit.store.servers import Repository, location_at

    repository, origin = location_at(address), mask_secrets(address)
    if not isinstance(repository, Repository):
        raise UsageError(
            f"{origin} is not on the hub, and ggufkit downloads only from there",
            f"Download it with the command that this prints: ggufkit plan {shell.quote(origin)}",
        )
    found = open_remote_models(repository, gguf_files_at(repository), origin)
    models = [each for each in found if not each.is_accessory]
    safetensors = safetensors_in(origin, repository.named, repository)
    models = models or ([] if safetensors else found)
    chosen = _choose(models, origin, needs.most_precise) if models else None
    is_lossy = chosen and not is_unquantized(chosen.model)
    if safetensors and (not chosen or (needs.most_precise and is_lossy)):
        if not safetensors.earlier_conversion():
            _require_room(origin, safetensors.weights_outside_table, needs.room)
        return _converted(safetensors, job, needs)
    if not chosen:
        cause = f"{origin} holds no GGUF file, and no model in safetensors"
        raise UsageError(cause, "Name a repository or a folder of it that does")
    refuse_converter(job)
    _require_room(origin, weights_outside_table(chosen.model), needs.room)
    if len(models) > 1:
        log.info("using %s, the most precise of %d", chosen.name, len(models))
    return _download(repository, chosen, job)


def _require_room(origin: str, weights: int, room: float) -> None:
    if weights * _TOO_FEW_BITS / 8 > room:
        raise UsageError(
            f"no quant of {origin}, with its {weights:,} weights, fits in {format_size(room)}",
            f"See what would: ggufkit plan {shell.quote(origin)}",
        )


def _choose(models: list[FoundModel], origin: str, most_precise: bool) -> FoundModel:
    """Return the only model, or the most precise. That raises if any of them cannot be read."""
    if len(models) > 1 and not most_precise:
        names = ", ".join(each.name.rpartition("/")[2] for each in models)
        remedy = f"Name one, as in {models[0].name}, or add :QUANT to the repository's name"
        raise UsageError(f"{origin} holds several models: {names}", remedy)
    require_one_checkpoint(models, "quantize")

    def precision(found: FoundModel) -> tuple[float, bool]:
        # Models are trained in BF16, so their F16 version is the converted one.
        has_bf16 = any(tensor.type == TYPES["BF16"] for tensor in found.model.tensors.values())
        return round(bits_per_weight(found.model), 1), has_bf16

    return max(models, key=precision)


def _download(repository: "Repository", found: FoundModel, job: Job) -> Source:
    """Download a model with its table files and manifest, and the projector nearest to it."""
    from ggufkit.store.download import download, not_fetched

    def listed_files(entry: FoundModel) -> list[Path]:
        first = next(path for path in repository.names if repository.address(path) == entry.name)
        names = [shard.path.name for shard in entry.model.shards]
        names += [*table_file_names(entry.model), manifest_path(first).name]
        return list(filter(repository.has, map(first.with_name, names)))

    files, projector_files = listed_files(found), []
    projectors = [p for p in repository.names if "mmproj" in p.name and is_gguf_name(p)]
    nearest = ([p for p in projectors if p.parent == folder] for folder in files[0].parents)
    if not found.is_accessory:
        entries = open_remote_models(repository, next(filter(None, nearest), []), found.origin)
        best = best_projector([each.model for each in entries])
        projector_files = [f for each in entries if each.model is best for f in listed_files(each)]
    if not (job.fetch or all(map(repository.cached, files + projector_files))):
        raise not_fetched(found.name, "downloaded")
    local = download(repository, files + projector_files, job)
    projector = open_model(local[projector_files[0]]) if projector_files else None
    return Source(open_model(local[files[0]]), projector, stem_of(files[0]))
