"""The calibration of one model on one text, in two passes over the model's layers.

The *measuring* pass finds each matrix's sensitivity (KL divergence per unit of weight error), from
which types are chosen to fit a size budget. The *rounding* pass then quantizes the matrices to
their new types by GPTQ, once for each output. Either pass may also run alone.
"""

import contextlib
import functools
import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from blake3 import blake3

from ggufkit.calibrate import work_folder
from ggufkit.calibrate.activations import LayerPass, matrices_of
from ggufkit.calibrate.cost import Cost, format_duration
from ggufkit.calibrate.sample import sample_of
from ggufkit.calibrate.sensitivity import SensitivityPass
from ggufkit.calibrate.sequential import Mix, Rounded, SequentialPass
from ggufkit.calibrate.work_folder import MEASURING, ROUNDING, WorkFolder, folder_for
from ggufkit.container import atomic
from ggufkit.container.files import digest_of
from ggufkit.container.model import Model
from ggufkit.errors import OutputError
from ggufkit.job import Job, progress
from ggufkit.quant.cautions import first_few
from ggufkit.quant.imatrix import Measurements
from ggufkit.runner.inference import choose_engine, open_inference
from ggufkit.table.model import files_of
from ggufkit.text.corpus import Corpus
from ggufkit.units import format_size
from ggufkit.version import __version__

log = logging.getLogger(__name__)


class Calibration:
    """Measures sensitivities and runs GPTQ, keeping checkpoints in hidden folders near `output`.

    All the quants of a ladder share one calibration. `expected` has the approximate size in bytes
    of each, for checking free disk space in advance. `engine` is the folder of a llama.cpp that is
    to run the model.
    """

    def __init__(
        self,
        model: Model,
        corpus: Corpus,
        tokens: int | None,
        output: Path,
        job: Job,
        expected: Sequence[int] = (),
        engine: Path | None = None,
    ) -> None:
        self._model, self._output, self._expected = model, output, expected
        libraries = choose_engine(model, engine)
        self.engine = libraries.folder if libraries else None
        self.sample = sample = sample_of(model, corpus, tokens, job)
        sequences = sample.windows, sample.openings, sample.probes
        self.inference = open_inference(model, libraries, sequences)
        self.matrices = matrices_of(model)
        if unseen := [name for name in self.matrices if self.inference.stage_of(name) is None]:
            log.info(
                "llama.cpp multiplies no input by %s, so that is not calibrated", first_few(unseen)
            )
            self.matrices = {name: t for name, t in self.matrices.items() if name not in unseen}
        self.cost = Cost(self.inference, sample, self.matrices.values(), job)
        # By the names of a mix and of a tensor. It is filled only inside `rounding()`.
        self.rounded: dict[str, dict[str, Rounded]] = {}
        self._measured: Measurements | None = None
        self._announced_disk = 0

    def measure(self, then_round: bool = False) -> Measurements:
        """Return every matrix's sensitivity and imatrix entry.

        The checkpoints are kept, so a retry after a later failure need not measure again.
        `then_round` adds GPTQ's time to the logged estimate.
        """
        if self._measured:
            return self._measured
        self._check_room_to_measure()
        folder = WorkFolder(folder_for(self._output, MEASURING), self._fingerprint)
        with folder, self.inference.weights.opener:
            layers = LayerPass(self.inference, self.cost.workers, folder, [self.sample.windows])
            if not layers.finished:
                duration = format_duration(self.cost.seconds_to_measure())
                if then_round:
                    seconds = self.cost.seconds_to_round(self.matrices.values())
                    seconds *= max(len(self._expected), 1)
                    duration += f", and rounding {format_duration(seconds)}"
                log.info(f"measuring on {self.sample.windows.size:,} tokens will take {duration}")
            self._measured = SensitivityPass(layers, self.sample, self.matrices.values()).run()
        return self._measured

    @contextlib.contextmanager
    def rounding(self, mixes: Sequence[Mix]) -> Iterator[None]:
        """Round each mix's tensors, and keep the results in `rounded` until the context exits.

        Call `check_room_to_round` first.
        """
        fingerprint = _digest([self._fingerprint, *sorted(mix.name for mix in mixes)])
        sequences = self.sample.windows, self.sample.openings
        with WorkFolder(folder_for(self._output, ROUNDING), fingerprint) as folder:
            seconds = sum(self.cost.seconds_to_round(mix.types) for mix in mixes)
            log.info("rounding by GPTQ will take %s", format_duration(seconds))
            try:
                for number, mix in enumerate(mixes, 1):
                    activity = "rounding" + f" {number} of {len(mixes)}" * (len(mixes) > 1)
                    layers = LayerPass(
                        self.inference, self.cost.workers, folder, sequences, mix.name
                    )
                    with self.inference.weights.opener:
                        self.rounded[mix.name] = SequentialPass(layers, mix).run(activity)
                yield
            finally:
                self.rounded = {}
        work_folder.clear(self._output, (ROUNDING,))

    @functools.cached_property
    def _fingerprint(self) -> str:
        """A digest of everything that the results depend on, for detecting stale checkpoints."""
        files = files_of(self._model)
        size = sum(path.stat().st_size for path in files)
        with progress("digesting the source", size) as advance:
            digests = [digest_of(path, advance) for path in files]
        return _digest([__version__, self.sample.digest, self.inference.identity, *digests])

    def check_room_to_round(self, mixes: Sequence[Mix], outputs: Mapping[Path, int]) -> None:
        """Log the disk space that GPTQ needs, and raise unless it and `outputs` (bytes) fit."""
        if not self.rounded:
            sizes = [kind.nbytes(t.shape) for mix in mixes for t, kind in mix.types.items()]
            self._check_room(self.cost.disk_to_round(sum(sizes), len(sizes)), [ROUNDING], outputs)

    def _check_room_to_measure(self) -> None:
        needed, outputs = self.cost.disk_to_measure(), sum(self._expected)
        if outputs:  # Check the space for GPTQ and the outputs now, not after hours of measuring.
            in_matrices = sum(math.prod(tensor.shape) for tensor in self.matrices.values())
            weights = sum(math.prod(tensor.shape) for tensor in self._model.tensors.values())
            files = len(self.matrices) * len(self._expected)
            needed = max(needed, self.cost.disk_to_round(outputs * in_matrices // weights, files))
        output = folder_for(self._output, ROUNDING).with_name(self._output.name)
        self._check_room(needed + self.cost.imatrix_bytes, [MEASURING, ROUNDING], {output: outputs})

    def _check_room(self, needed: int, passes: Sequence[str], outputs: Mapping[Path, int]) -> None:
        folders = [folder_for(self._output, each) for each in passes]
        if needed > self._announced_disk:
            self._announced_disk, place = needed, folders[0].parent.resolve()
            log.info("calibrating takes up to %s of disk, in %s", format_size(needed), place)
        missing = max(needed - sum(map(work_folder.bytes_in, folders)), 0)
        try:
            atomic.check_space({folders[0]: missing, **outputs})
        except OutputError as error:
            raise error.with_remedy(
                f"{error.remedy}. That counts {format_size(missing)} for calibrating, which fewer "
                "--calibrate-tokens or more --max-memory would lower"
            ) from None


def _digest(facts: list[str]) -> str:
    return blake3(json.dumps(facts).encode()).hexdigest()
