"""The `inspect` command, which summarizes a model and its sizes from the GGUF headers alone."""

import logging
import math
from collections.abc import Callable
from typing import Any

from ggufkit.container.model import Model
from ggufkit.container.tensors import EXPERTS_PREFIX, PLAN_KEY, TABLE, group_of
from ggufkit.errors import InputError, ModelError
from ggufkit.llamacpp.kinds import intended_use
from ggufkit.store.browse import browse_one
from ggufkit.store.locate import AnyPath
from ggufkit.store.manifest import manifest_of
from ggufkit.table.format import PROFILE_PREFIX
from ggufkit.table.geometry import has_table, read_geometry
from ggufkit.table.model import (
    files_of,
    format_of,
    headers_of,
    is_paged,
    open_table_files,
    stored_tensors,
)

# For each of these fractions of the most used experts, `inspect` gives their share of the reads.
_SKEW_SHARES = (0.1, 0.25, 0.5)
log = logging.getLogger(__name__)


def inspect(
    model: AnyPath | Model | None = None, *, keys: bool = False, tensors: bool = False
) -> dict[str, Any]:
    """Describe a model as a JSON-compatible dict. `keys` and `tensors` add a list of its metadata
    keys and of its tensors.

    `model` may also be a URL, an hf:// address or an unfinished download."""
    model = browse_one(model)
    vocabulary = model.metadata.get("tokenizer.ggml.tokens")
    use = intended_use(model)
    summary = {
        "version": 1,
        "model": str(model.path),
        "name": model.keys.text("general.name", ""),
        "architecture": model.architecture,
        "kind": format_of(model),
        "file_kind": use.kind,
        "fork_types": list(use.fork_types),
        "rotated": use.rotated,
        "layers": model.parameters.integer("block_count", 0),
        "experts": model.parameters.integer("expert_count", 0),
        "vocabulary": vocabulary.count if vocabulary else 0,
        "files": [{"path": str(h.path), "size": h.file_size} for h in headers_of(model)],
        "download": model.location.download(files_of(model)),
        "groups": bytes_by_group(model),
        "table": _table(model) if has_table(model) else None,
        "ngram_profile": _ngram_profile(model),
        "expert_profile": _read_or_warn(_expert_profile, model),
        "plan": _read_or_warn(_plan, model),
        "history": _read_or_warn(_history, model) or [],
    }
    if keys:
        summary["keys"] = [
            {"name": key, "type": value.type_name, "value": value.brief()}
            for key, value in model.metadata.items()
        ]
    if tensors:
        summary["tensors"] = [
            {
                "name": t.name,
                "shape": t.shape,
                "type": t.type.name,
                "size": t.nbytes,
                "file": t.path.name,
            }
            for t in model.tensors.values()
        ]
    return summary


def bytes_by_group(model: Model) -> dict[str, dict[str, Any]]:
    """Total a model's tensors in the groups `dense`, `experts` and `table`. Each group has its
    `size` in bytes, its number of `weights`, and under `types` its bytes in each tensor type."""
    groups: dict[str, dict[str, Any]] = {}
    for tensor in stored_tensors(model):
        group = groups.setdefault(group_of(tensor.name), {"size": 0, "weights": 0, "types": {}})
        group["size"] += tensor.nbytes
        group["weights"] += math.prod(tensor.shape)
        group["types"][tensor.type.name] = group["types"].get(tensor.type.name, 0) + tensor.nbytes
    return dict(sorted(groups.items()))


def _table(model: Model) -> dict[str, Any]:
    geometry = read_geometry(model)
    table: dict[str, Any] = {
        "rows": model.tensors[TABLE].rows if TABLE in model.tensors else 0,
        "width": geometry.width,
        "ngram_size": geometry.ngram_size,
        "rows_per_token": geometry.rows_per_token,
        "paging": None,
    }
    if is_paged(model):
        files = open_table_files(model)
        paging = files.paging
        table["rows"] = paging.rows
        table["paging"] = {
            "id": files.id,
            "version": paging.version,
            "page_size": paging.page_size,
            "index_size": paging.index_bytes,
            "profiled_rows": paging.profiled_rows,
            "hot_rows": paging.rows_in(paging.hot),
            "dropped": paging.dropped,
        }
    return table


def _read_or_warn(part: Callable[[Model], Any], model: Model) -> Any:
    """Return `part(model)`, or warn and return None if that data is damaged."""
    try:
        return part(model)
    except (ModelError, InputError) as error:
        log.warning("%s", error)
        return None


def _ngram_profile(model: Model) -> dict[str, int] | None:
    if "data" not in (keys := model.keys.under(PROFILE_PREFIX)):
        return None
    return {"tokens": keys.integer("tokens"), "ngrams": keys.integer("ngrams")}


def _expert_profile(model: Model) -> dict[str, Any] | None:
    if f"{EXPERTS_PREFIX}.counts" not in model.metadata:
        return None
    # These imports are slow, so only a model that has such data pays for them.
    from ggufkit.experts.shape import require_experts
    from ggufkit.experts.usage import embedded_usage, share_served

    if not (usage := embedded_usage(model)):
        return None
    experts = require_experts(model)
    return {
        "tokens": usage.tokens(experts),
        "skew": [{"share": s, "served": share_served(experts, usage, s)} for s in _SKEW_SHARES],
        "hit_rates": usage.to_json()["hit_rates"],
    }


def _plan(model: Model) -> dict[str, Any] | None:
    if PLAN_KEY not in model.metadata:
        return None
    from ggufkit.plan.placement import embedded_placement

    placement = embedded_placement(model)
    return placement.to_json() if placement else None


def _history(model: Model) -> list[dict[str, Any]]:
    if not (manifest := manifest_of(model)):
        return []
    from ggufkit.store.confidential import without_names

    return without_names(manifest).steps
