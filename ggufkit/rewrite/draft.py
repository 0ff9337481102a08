"""The output while its plan is being drawn up. Each step of `repack` amends it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ggufkit.container.model import Model
from ggufkit.container.values import Value
from ggufkit.job import Job
from ggufkit.rewrite.options import Options
from ggufkit.rewrite.plan import Task
from ggufkit.rewrite.streams import OutTensor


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

    def remove_keys(self, prefix: str) -> None:
        self.metadata = {k: v for k, v in self.metadata.items() if not k.startswith(f"{prefix}.")}
