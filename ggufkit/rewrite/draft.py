"""The output while its plan is being drawn up. Each step of `repack` amends it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ggufkit.container.model import Model
from ggufkit.container.values import Value
from ggufkit.job import Job
from ggufkit.ngram.curve import ReadCurve
from ggufkit.ngram.format import PREFIX, Paging
from ggufkit.rewrite.options import Options
from ggufkit.rewrite.output.plan import Task
from ggufkit.rewrite.output.streams import OutTensor
from ggufkit.store.layouts import Layout

if TYPE_CHECKING:
    from ggufkit.experts.usage import Usage
    from ggufkit.placement.placement import Placement


@dataclass
class Draft:
    model: Model
    main: Path
    options: Options
    job: Job
    metadata: dict[str, Value]
    tensors: dict[str, OutTensor]
    companions: list[Task] = field(default_factory=list)  # written before the shards
    lossy: dict[str, dict[str, str]] = field(default_factory=dict)  # by tensor: from and to
    reversible: bool = True  # if nothing is lossy
    launch: tuple[str, ...] = ()  # if it is not the usual command
    reads: dict[str, Any] = field(default_factory=dict)
    layout: Layout | None = None
    usage: "Usage | None" = None
    paged_table: tuple[Paging, ReadCurve] | None = None  # if new table files are written
    placement: "Placement | None" = None
    classes: dict[str, str] = field(default_factory=dict)  # by tensor: cold or table; else hot

    @property
    def paged(self) -> bool:
        return f"{PREFIX}.id" in self.metadata

    def remove_keys(self, prefix: str) -> None:
        self.metadata = {k: v for k, v in self.metadata.items() if not k.startswith(f"{prefix}.")}
