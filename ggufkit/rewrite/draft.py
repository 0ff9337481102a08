"""The output so far. It is frozen and reads like a model, so a step sees what earlier ones did."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from ggufkit.container.metadata import Metadata
from ggufkit.container.model import Model, Structure
from ggufkit.experts.usage import Usage
from ggufkit.plan.placement import Placement
from ggufkit.rewrite.output.streams import OutTensor
from ggufkit.store.tasks import Task
from ggufkit.table.format import Paging
from ggufkit.table.paged import ReadCurve


class Change(NamedTuple):
    """A tensor that gets other values. Its types are in words, as a table may have two."""

    tensor: str
    was: str
    now: str


class NewPages(NamedTuple):
    """A paged table that is to be written."""

    paging: Paging
    curve: ReadCurve
    reordered: bool


@dataclass(frozen=True)
class Draft(Structure):
    source: Model
    metadata: Metadata
    tensors: Mapping[str, OutTensor]
    changes: tuple[Change, ...] = ()
    steered: tuple[str, ...] = ()  # edited keys by which the logits may change
    table_type: str | None = None  # that a mix chose
    refusal: str = ""  # why it may be planned, but not written
    choice: Mapping[str, Any] | None = None  # what a budget came to; see `Plan`

    usage: Usage | None = None  # of the experts
    pages: NewPages | None = None
    reads: Mapping[str, Any] = field(default_factory=dict)  # of the table, before and after
    placement: Placement | None = None
    fitted: Placement | None = None  # on the machine that was its budget
    cold: frozenset[str] = frozenset()  # the tensors that the placement leaves on storage
    launch: tuple[str, ...] = ()  # if it is not the usual command

    tasks: tuple[Task, ...] = ()  # that write the files, in order
    originals: tuple[dict[str, Any], ...] = ()  # what `restore` needs of each source file

    @classmethod
    def copy_of(cls, source: Model) -> Self:
        tensors = {name: OutTensor.copy_of(tensor) for name, tensor in source.tensors.items()}
        return cls(source, source.metadata, tensors)

    @property
    def path(self) -> Path:
        """What messages call it."""
        return self.source.path

    @property
    def exact(self) -> bool:
        return not self.changes and not self.steered

    def with_keys(self, keys: Metadata) -> Self:
        """A key that it has keeps its place, and a new one goes last."""
        return replace(self, metadata={**self.metadata, **keys})

    def without_keys(self, prefix: str) -> Self:
        """Less the key `prefix`, and all those under it."""
        kept = {k: v for k, v in self.metadata.items() if not f"{k}.".startswith(f"{prefix}.")}
        return replace(self, metadata=kept)

    def with_tensors(self, tensors: Iterable[OutTensor], changes: Iterable[Change] = ()) -> Self:
        by_name = {**self.tensors, **{tensor.name: tensor for tensor in tensors}}
        return replace(self, tensors=by_name, changes=(*self.changes, *changes))

    def with_tasks(self, *tasks: Task) -> Self:
        return replace(self, tasks=(*self.tasks, *tasks))
