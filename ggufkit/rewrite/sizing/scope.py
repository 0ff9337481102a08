"""Which bytes and weights of an output a budget counts.

A hashed table can stay on storage, so it counts only if it was given a type.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from ggufkit.container.fused import part_names
from ggufkit.container.header import alignment_of, encode_header
from ggufkit.container.roles import TABLE
from ggufkit.ngram.format import PARTS
from ggufkit.ngram.geometry import has_table
from ggufkit.ngram.paged import is_paged, open_table_files
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.request import Request
from ggufkit.rewrite.steps.experts import embed_counts
from ggufkit.units import KIB, ceil_div, round_up

_LATER_KEYS = 2 * KIB  # labels, and the names of files
_FOR_A_SHARD, _FOR_AN_ENTRY = 256, 64  # bytes of header, beside a tensor's name


@dataclass(frozen=True)
class Scope:
    draft: Draft
    request: Request

    @property
    def table(self) -> str | None:
        """`counted` or `apart`; None if there is none."""
        if not has_table(self.draft):
            return None
        table = self.request.table
        return "counted" if table.type or table.keep or table.drop else "apart"

    @property
    def weights(self) -> int:
        tensors = self.draft.source.tensors.values()
        count = sum(math.prod(t.shape) for t in tensors if t.name != TABLE or not self.table)
        if self.table != "counted":
            return count
        source = self.draft.source
        if is_paged(source):
            paging = open_table_files(source).paging
            return count + paging.rows * paging.width
        return count + math.prod(source.tensors[TABLE].shape)

    def beside(self, chosen: Collection[str]) -> int:
        """At least the bytes that count, beside those of the `chosen` tensors, whatever their
        types. It may not depend on the budget, or a larger one could get less room."""
        draft = embed_counts(self.draft, self.request)
        alignment, tensors = alignment_of(draft.metadata), list(draft.tensors.values())
        size = len(encode_header(draft.metadata, tensors)) + _LATER_KEYS
        for tensor in tensors:
            if tensor.name not in chosen and not self._is_apart(tensor.name):
                size += round_up(tensor.nbytes, alignment)
            parts = part_names(tensor.name)
            size += sum(len(name.encode()) + _FOR_AN_ENTRY + alignment for name in parts)
            if tensor.name in chosen:  # two lists of changes may name it
                size += sum(2 * len(name.encode()) + 24 for name in parts or [tensor.name])
        shards = len(draft.source.shards)
        if most := self.request.shards.max_size:  # any two neighbours hold more than that
            shards = 2 * ceil_div(sum(t.nbytes for t in draft.source.tensors.values()), most) + 2
        size += min(shards, len(tensors) + 1) * (_FOR_A_SHARD + alignment)
        if self.table == "counted" and is_paged(draft):
            planned = sum(f.size for task in draft.tasks for f in task.files if f.role in PARTS)
            size += planned if draft.pages else open_table_files(draft.source).nbytes
        return size

    def of_files(self) -> int:
        roles = ("shard", *PARTS) if self.table == "counted" else ("shard",)
        files = (file for task in self.draft.tasks for file in task.files if file.role in roles)
        apart = self.draft.tensors[TABLE].nbytes if self._is_apart(TABLE) else 0
        return sum(file.size for file in files) - apart

    def _is_apart(self, name: str) -> bool:
        return name == TABLE and self.table == "apart"
