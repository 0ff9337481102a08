"""What is read or worked out once for a command, however many outputs it has."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ggufkit.container.model import Model, stem_of
from ggufkit.container.types import TensorType
from ggufkit.job import Job
from ggufkit.quant.budget import Error
from ggufkit.quant.imatrix import Imatrix, Measured, read_imatrix
from ggufkit.quant.policy import Rule, read_rules
from ggufkit.rewrite.expected_size import expected_size
from ggufkit.rewrite.options import Options
from ggufkit.table.profile import Profile, read_profile

if TYPE_CHECKING:
    from ggufkit.calibrate.calibration import Calibration


@dataclass
class Materials:
    source: Model
    options: Options
    main: Path  # the first output
    job: Job
    rungs: Sequence[Options] = ()  # of a ladder, each with its type or budget
    # Sampled errors, by a tensor's name and the types that were tried.
    errors: dict[tuple[object, ...], dict[TensorType, Error]] = field(default_factory=dict)

    @functools.cached_property
    def rules(self) -> tuple[Rule, ...]:
        file = self.options.tensor_type_file
        from_file = read_rules(file, self.options.encoding) if file else ()
        return (*map(Rule.parse, self.options.tensor_type), *from_file)

    @functools.cached_property
    def profile(self) -> Profile | None:
        return read_profile(self.options.profile) if self.options.profile else None

    @functools.cached_property
    def imatrix(self) -> Imatrix | None:
        return read_imatrix(self.options.imatrix, self.source) if self.options.imatrix else None

    @functools.cached_property
    def stored(self) -> Measured | None:
        """An earlier calibration."""
        measured = self.profile.measured if self.profile else None
        return measured.require_fit(self.source, self.options.profile) if measured else None

    @functools.cached_property
    def importance(self) -> Imatrix | None:
        """Of the columns, for what is not rounded with feedback."""
        if self.stored and self.options.profile and not self.imatrix:
            return self.stored.imatrix(self.options.profile)
        return self.imatrix

    @functools.cached_property
    def study(self) -> "Calibration | None":
        if not (paths := self.options.calibrate):
            return None
        from ggufkit.calibrate.calibration import Calibration  # brings in numba

        corpus, tokens = self.options.corpus_of(*paths), self.options.calibrate_tokens
        output = self.main.with_name(f"{stem_of(self.main)}.gguf")
        expected = [expected_size(self.source, each) for each in self.rungs or [self.options]]
        return Calibration(self.source, corpus, tokens, output, self.job, expected)

    @property
    def calibrated(self) -> frozenset[str]:
        """The tensors whose inputs `study` sees."""
        return frozenset(self.study.matrices if self.study else ())
