"""The source model and the files that the options name, each read once for a whole command.

All the outputs of a ladder (several quants of one model) use the same `SharedInputs`, so the model
is calibrated only once.
"""

import functools
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ggufkit.container.model import Model, open_model
from ggufkit.container.types import TensorType
from ggufkit.errors import unused_option
from ggufkit.job import Job
from ggufkit.llamacpp.kinds import is_rotated
from ggufkit.llamacpp.rotation import UNROTATED, choose_rotation, rotation_of
from ggufkit.llamacpp.targets import load_target
from ggufkit.presets import load_layout
from ggufkit.quant.budget import Distortion
from ggufkit.quant.imatrix import Imatrix, Measurements, read_imatrix
from ggufkit.quant.policy import Rule, TypeRequest, read_rules
from ggufkit.rewrite.options import Options
from ggufkit.store.browse import browse_one
from ggufkit.store.manifest import manifest_of, manifest_path, undo_files
from ggufkit.store.sources import Source
from ggufkit.table.model import RecordedDigest, files_of, recorded_digests, unpaged_table
from ggufkit.table.profile import read_profile
from ggufkit.units import GIB, as_tuple

if TYPE_CHECKING:
    from ggufkit.calibrate.calibration import Calibration

_LEAST_BITS = 2  # the bits per weight that are assumed for `--size least`
log = logging.getLogger(__name__)


class SharedInputs:
    """Loads and caches the inputs of one command, for use in planning each of its outputs.

    `outputs` maps each output's path to its options. `options` are the ones common to all outputs,
    so for a ladder they do not include a type or a budget. `projector_name` is for a projector
    whose copy beside the outputs is named differently.
    """

    def __init__(
        self,
        command: str,
        fetched: Source,
        options: Options,
        outputs: dict[Path, Options],
        job: Job,
        projector_name: str = "",
    ) -> None:
        self.command, self.job = command, job
        self.projector = None if options.table_only else fetched.projector
        self.projector_name = (projector_name or self.projector.path.name) if self.projector else ""
        self.source = source = fetched.model
        self.options, self.outputs = options, outputs
        self.manifest = manifest_of(source)
        self.layout = load_layout(options.layout) if options.layout else None
        self.target = load_target(options.target) if options.target else None
        # The rotation that this command adds. An output leaves out the tensors that it only copies.
        self.rotation = choose_rotation(source) if options.rotate else UNROTATED
        # The model of --table-from, and its table. The table phase refuses a model without one.
        self.table_donor = open_model(options.table_from) if options.table_from else None
        self.donor_table = unpaged_table(self.table_donor) if self.table_donor else None
        self.rules = tuple(map(Rule.parse, options.tensor_type))
        if options.tensor_type_file:
            self.rules += read_rules(options.tensor_type_file, options.encoding)
        self.type_donor = browse_one(options.types_from) if options.types_from else None
        self.imatrix = read_imatrix(options.imatrix, source) if options.imatrix else None
        self.profile = profile = read_profile(options.profile) if options.profile else None
        # A profile may hold only expert counts or a calibration.
        self.ngram_profile = profile if profile and profile.counts_ngrams else None
        # A cache of the quantization errors that budgets sample, keyed by (tensor name, *types).
        self.errors: dict[tuple[object, ...], dict[TensorType, Distortion]] = {}

        if profile and not any(each.changes_types for each in outputs.values()):
            if self.imatrix and profile.experts:
                raise unused_option("--imatrix", "--type, where --profile counts the experts")
            if not (profile.counts_ngrams or profile.experts):
                raise unused_option("--profile", "a type or a size, as it holds only a calibration")
        if options.min_count and not (options.corpus or self.ngram_profile):
            raise unused_option("--min-count", "n-grams from --corpus or --profile")

    def files(self) -> tuple[list[Path], list[Path]]:
        """Return the source model's files, and all the other input files."""
        source_files = files_of(self.source)
        if self.manifest:
            source_files.append(manifest_path(self.source.path))
        others = [*self.options.input_files(), *undo_files(self.source, self.manifest)]
        for model in filter(None, (self.table_donor, self.type_donor, self.projector)):
            others += [shard.path for shard in model.shards if not model.location.remote]
        return source_files, others

    def recorded_digests(self, source_files: list[Path]) -> tuple[RecordedDigest, ...]:
        """Return the expected digests of the inputs that the writer reads in full."""
        if self.options.trust_source:
            return ()
        digests, read = recorded_digests(self.source, self.manifest), set(source_files)
        if self.table_donor and self.donor_table:
            digests += recorded_digests(self.table_donor, manifest_of(self.table_donor))
            read.add(self.donor_table.path)
        return tuple(digest for digest in digests if digest.path in read)

    @functools.cached_property
    def saved_measurement(self) -> Measurements | None:
        """The result of an earlier calibration, if the profile holds one."""
        measured = self.profile.measured if self.profile else None
        return measured.require_fit(self.source, self.options.profile) if measured else None

    @functools.cached_property
    def importance(self) -> Imatrix | None:
        """The imatrix for quantizing without GPTQ: --imatrix, or else the one in the profile."""
        imatrix = self.imatrix
        if self.saved_measurement and self.options.profile and not imatrix:
            imatrix = self.saved_measurement.imatrix(self.options.profile)
        if not (imatrix and is_rotated(self.source)):
            return imatrix
        if any(each.changes_types for each in self.outputs.values()):
            log.warning(
                "an imatrix gains little on %s, which is rotated already. Quantize the original "
                "with --rotate and its own imatrix",
                self.source.path,
            )
        return replace(imatrix, rotation=rotation_of(self.source))

    @functools.cached_property
    def calibration(self) -> "Calibration | None":
        if not (paths := self.options.calibrate):
            return None
        from ggufkit.calibrate.calibration import Calibration  # This imports numba.

        corpus, tokens = self.options.corpus_of(*paths), self.options.calibrate_tokens
        sizes = [_estimate_size(self.source, each) for each in self.outputs.values()]
        output = next(iter(self.outputs))
        return Calibration(
            self.source, corpus, tokens, output, self.job, sizes, self.options.engine
        )

    @functools.cached_property
    def calibrated(self) -> frozenset[str]:
        """The names of the matrices whose input activations the calibration records."""
        return frozenset(self.calibration.matrices if self.calibration else ())


def _estimate_size(source: Model, options: Options) -> int:
    """Estimate an output's size in bytes, to check disk space before its types are chosen."""
    weights = sum(math.prod(tensor.shape) for tensor in source.tensors.values())
    size = present = float(sum(tensor.nbytes for tensor in source.tensors.values()))
    if options.type:
        return int(TypeRequest(options.type).base().bits * weights / 8)
    if isinstance(options.size, int):
        size = options.size
    elif options.size or options.bpw:
        size = (options.bpw or _LEAST_BITS) * weights / 8
    elif options.fit:
        size = sum(as_tuple(options.vram_gib), options.ram_gib or 0) * GIB
    return int(min(size, present))
