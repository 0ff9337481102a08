"""The bytes and weights of an output, all of which a budget counts."""

import json
import math
import sys
from collections.abc import Collection
from dataclasses import dataclass

from ggufkit.container.header import alignment_of
from ggufkit.container.tensors import TABLE
from ggufkit.errors import UsageError
from ggufkit.quant.budget import overhead
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.request import Request
from ggufkit.rewrite.steps import edits, feedback, shards, table, types
from ggufkit.rewrite.steps.experts import embed_counts
from ggufkit.table.format import PARTS
from ggufkit.table.paged import is_paged, open_table_files
from ggufkit.units import ceil_div, round_up


@dataclass(frozen=True)
class Scope:
    draft: Draft
    request: Request

    @property
    def weights(self) -> int:
        source = self.draft.source
        counts = {name: math.prod(tensor.shape) for name, tensor in source.tensors.items()}
        if is_paged(source):
            paging = open_table_files(source).paging
            counts[TABLE] = paging.rows * paging.width
        return sum(counts.values())

    def beside(self, chosen: Collection[str]) -> int:
        """Bounds the bytes that are written beside those of the `chosen` tensors, whatever their
        types. It may not depend on the budget, or a larger one could get less room."""
        draft, request = embed_counts(self.draft, self.request), self.request
        alignment, tensors = alignment_of(draft.metadata), draft.tensors.values()
        size = sum(round_up(t.nbytes, alignment) for t in tensors if t.name not in chosen)
        files = len(draft.source.shards)
        if most := request.shards.max_size:  # any two neighbours hold more than that
            needed = 2 * ceil_div(sum(t.nbytes for t in draft.source.tensors.values()), most) + 2
            files = max(files, min(needed, len(tensors) + 1))
        if is_paged(draft):
            planned = sum(f.size for task in draft.tasks for f in task.files if f.role in PARTS)
            size += planned if draft.pages else open_table_files(draft.source).nbytes
            files += len(PARTS)
        # The manifest also repeats these, which have no limit.
        history = request.earlier.steps if request.earlier else []
        repeated = [history, request.materials.options.tensor_type, dict(draft.reads)]
        return size + len(json.dumps(repeated, indent=2)) + overhead(draft, chosen, files)

    def unchanged(self) -> int:
        """Returns the model's bytes if the budget changes no type. They are exact, so that a source
        of just that size is not encoded again. With a target, types may have to change."""
        if self.request.target:
            return sys.maxsize
        draft, request = self.draft, self.request
        try:
            for step in (
                feedback.with_feedback,
                types.declare,
                embed_counts,
                table.carry,
                edits.insist,
                shards.cut,
            ):
                draft = step(draft, request)
        except UsageError:  # some tensor is too large for a shard
            return sys.maxsize
        return Scope(draft, request).of_files()

    def of_files(self) -> int:
        files = (file for task in self.draft.tasks for file in task.files)
        return sum(file.size for file in files if file.role in ("shard", *PARTS))
