"""Which bytes and weights of an output a budget counts.

A hashed table can stay on storage, so it counts only if it was given a type.
"""

import math
import sys
from collections.abc import Collection
from dataclasses import dataclass

from ggufkit.container.fused import part_names
from ggufkit.container.header import alignment_of, encode_header
from ggufkit.container.roles import TABLE
from ggufkit.errors import UsageError
from ggufkit.ngram.format import PARTS
from ggufkit.ngram.geometry import has_table
from ggufkit.ngram.paged import is_paged, open_table_files
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.request import Request
from ggufkit.rewrite.steps import edits, feedback, shards, table, types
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
        asked = self.request.table
        return "counted" if asked.type or asked.keep or asked.drop else "apart"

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
        files = len(draft.source.shards)
        if most := self.request.shards.max_size:  # any two neighbours hold more than that
            files = 2 * ceil_div(sum(t.nbytes for t in draft.source.tensors.values()), most) + 2
        size += min(files, len(tensors) + 1) * (_FOR_A_SHARD + alignment)
        if self.table == "counted" and is_paged(draft):
            planned = sum(f.size for task in draft.tasks for f in task.files if f.role in PARTS)
            size += planned if draft.pages else open_table_files(draft.source).nbytes
        return size

    def unchanged(self) -> int:
        """The bytes that count if the budget changes no type: exactly, so that a source of just
        that size is not encoded again. With a target, types may have to change."""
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
        roles = ("shard", *PARTS) if self.table == "counted" else ("shard",)
        files = (file for task in self.draft.tasks for file in task.files if file.role in roles)
        apart = self.draft.tensors[TABLE].nbytes if self._is_apart(TABLE) else 0
        return sum(file.size for file in files) - apart

    def _is_apart(self, name: str) -> bool:
        return name == TABLE and self.table == "apart" and not is_paged(self.draft)
