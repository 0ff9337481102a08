"""The source model and the files that the options name, each read once for a whole command.

All the rungs of a ladder share one `SharedInputs`, and so they share one calibration.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ggufkit.container.model import Model, open_model
from ggufkit.container.types import TensorType
from ggufkit.errors import unused
from ggufkit.job import Job
from ggufkit.llamacpp.targets import Target, load_target
from ggufkit.quant.budget import Distortion
from ggufkit.quant.imatrix import Imatrix, Measurements, read_imatrix
from ggufkit.quant.policy import Rule, TypeRequest, read_rules
from ggufkit.rewrite.options import Options
from ggufkit.store.manifest import Manifest, manifest_of
from ggufkit.store.presets import Layout, load_layout
from ggufkit.table.profile import Profile, read_profile
from ggufkit.units import GIB, several

if TYPE_CHECKING:
    from ggufkit.calibrate.calibration import Calibration

_LEAST_BITS = 2  # for each weight, at `--size least`


@dataclass
class SharedInputs:
    """What the outputs of one command have in common. A file is read when it is first needed."""

    command: str
    source: Model
    options: Options  # For a ladder, these lack each rung's own type or budget.
    outputs: Mapping[Path, Options]  # each output's main file, and its whole options
    job: Job
    # The errors that a budget has sampled, by a tensor's name and the types that were tried.
    errors: dict[tuple[object, ...], dict[TensorType, Distortion]] = field(default_factory=dict)

    def check(self, options: Options) -> None:
        """Refuse an option that would have no effect, given what --profile holds."""
        if (profile := self.profile) and not options.changes_types:
            if self.imatrix and profile.experts:
                raise unused("--imatrix", "--type, where --profile counts the experts")
            if not (profile.counts_ngrams or profile.experts):
                raise unused("--profile", "a type or a size, as it holds only a calibration")
        if options.min_count and not (options.corpus or self.ngram_profile):
            raise unused("--min-count", "n-grams from --corpus or --profile")

    @functools.cached_property
    def manifest(self) -> Manifest | None:
        """The source's own manifest."""
        return manifest_of(self.source)

    @functools.cached_property
    def layout(self) -> Layout | None:
        return load_layout(self.options.layout) if self.options.layout else None

    @functools.cached_property
    def target(self) -> Target | None:
        return load_target(self.options.target) if self.options.target else None

    @functools.cached_property
    def table_donor(self) -> Model | None:
        return open_model(self.options.table_from) if self.options.table_from else None

    @functools.cached_property
    def rules(self) -> tuple[Rule, ...]:
        file = self.options.tensor_type_file
        from_file = read_rules(file, self.options.encoding) if file else ()
        return (*map(Rule.parse, self.options.tensor_type), *from_file)

    @functools.cached_property
    def profile(self) -> Profile | None:
        return read_profile(self.options.profile) if self.options.profile else None

    @property
    def ngram_profile(self) -> Profile | None:
        """The profile, if it counts n-grams. It may hold only expert counts or a calibration."""
        return self.profile if self.profile and self.profile.counts_ngrams else None

    @functools.cached_property
    def imatrix(self) -> Imatrix | None:
        return read_imatrix(self.options.imatrix, self.source) if self.options.imatrix else None

    @functools.cached_property
    def saved_measurement(self) -> Measurements | None:
        """The result of an earlier calibration, if the profile holds one."""
        measured = self.profile.measured if self.profile else None
        return measured.require_fit(self.source, self.options.profile) if measured else None

    @functools.cached_property
    def importance(self) -> Imatrix | None:
        """The column weights for tensors that GPTQ does not round: the imatrix or the profile's."""
        if self.saved_measurement and self.options.profile and not self.imatrix:
            return self.saved_measurement.imatrix(self.options.profile)
        return self.imatrix

    @functools.cached_property
    def calibration(self) -> "Calibration | None":
        if not (paths := self.options.calibrate):
            return None
        from ggufkit.calibrate.calibration import Calibration  # This imports numba.

        corpus, tokens = self.options.corpus_of(*paths), self.options.calibrate_tokens
        sizes = [_estimate_size(self.source, each) for each in self.outputs.values()]
        return Calibration(self.source, corpus, tokens, next(iter(self.outputs)), self.job, sizes)

    @functools.cached_property
    def calibrated(self) -> frozenset[str]:
        """The names of the tensors whose inputs the calibration sees."""
        return frozenset(self.calibration.matrices if self.calibration else ())


def _estimate_size(source: Model, options: Options) -> int:
    """Estimate an output's bytes, for the check of disk space that precedes the choice of types."""
    weights = sum(math.prod(tensor.shape) for tensor in source.tensors.values())
    size = present = float(sum(tensor.nbytes for tensor in source.tensors.values()))
    if options.type:
        return int(TypeRequest(options.type).base().bits * weights / 8)
    if isinstance(options.size, int):
        size = options.size
    elif options.size or options.bpw:
        size = (options.bpw or _LEAST_BITS) * weights / 8
    elif options.fit:
        size = sum(several(options.vram_gib), options.ram_gib or 0) * GIB
    return int(min(size, present))
