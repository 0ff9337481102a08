"""The calibration of one model on one text, in two passes over the model's layers.

The *measuring* pass finds each matrix's sensitivity (KL divergence per unit of weight error), from
which types are chosen to fit a size budget. The *rounding* pass then quantizes the matrices to
their new types by GPTQ. Either pass may also run alone.
"""

import contextlib
import functools
import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from ggufkit.calibrate import work_folder
from ggufkit.calibrate.activations import LayerPass, matrices_of, stage_of
from ggufkit.calibrate.cost import Cost, format_duration
from ggufkit.calibrate.gptq import LayerHessians, RoundingTask, round_layer
from ggufkit.calibrate.sample import sample_of
from ggufkit.calibrate.sensitivity import SensitivityPass
from ggufkit.calibrate.work_folder import MEASURING, ROUNDING, WorkFolder, folder_for
from ggufkit.container import atomic
from ggufkit.container.files import digest_of
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.errors import OutputError
from ggufkit.job import Job, progress
from ggufkit.quant.codec import Floats, Loss
from ggufkit.quant.imatrix import Measurements
from ggufkit.runner.model import Runner
from ggufkit.table.model import files_of
from ggufkit.text.corpus import Corpus
from ggufkit.units import format_size
from ggufkit.version import __version__

_StageFiles = dict[str, tuple[str, Loss]]  # file name -> digest and quantization error
log = logging.getLogger(__name__)


class Rounded(NamedTuple):
    """The temporary file that holds a tensor quantized by GPTQ, and the quantization error."""

    path: Path
    digest: str
    loss: Loss


class Calibration:
    """Measures sensitivities and runs GPTQ, keeping checkpoints in hidden folders near `output`.

    All the quants of a ladder share one calibration. `expected` has the approximate size in bytes
    of each, for checking free disk space in advance.
    """

    def __init__(
        self,
        model: Model,
        corpus: Corpus,
        tokens: int | None,
        output: Path,
        job: Job,
        expected: Sequence[int] = (),
    ) -> None:
        self._model, self._output, self._expected = model, output, expected
        self._runner = Runner(model)
        self.sample = sample_of(model, corpus, tokens, job)
        self.matrices = matrices_of(model)
        self.cost = Cost(self._runner, self.sample, self.matrices.values(), job)
        self.rounded: dict[str, Rounded] = {}  # by task name; set only inside `rounding()`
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
        with folder, self._runner.weights.opener:
            layers = LayerPass(self._runner, self.cost.workers, folder, [self.sample.windows])
            if not layers.finished:
                duration = format_duration(self.cost.seconds_to_measure())
                if then_round:
                    seconds = self.cost.seconds_to_round(self.matrices.values())
                    duration += f", and rounding {format_duration(seconds)}"
                log.info(f"measuring on {self.sample.windows.size:,} tokens will take {duration}")
            self._measured = SensitivityPass(layers, self.sample, self.matrices.values()).run()
        return self._measured

    @contextlib.contextmanager
    def rounding(self, tasks: Sequence[RoundingTask]) -> Iterator[None]:
        """Quantize the tasks by GPTQ, and keep the results in `rounded` until the context exits.

        Call `check_room_to_round` first.
        """
        tasks = list(dict.fromkeys(tasks))
        fingerprint = _digest([self._fingerprint, *sorted(task.name for task in tasks)])
        with WorkFolder(folder_for(self._output, ROUNDING), fingerprint) as folder:
            seconds = self.cost.seconds_to_round([task.tensor for task in tasks])
            log.info("rounding by GPTQ will take %s", format_duration(seconds))
            with self._runner.weights.opener:
                self.rounded = self._round(tasks, folder)
            try:
                yield
            finally:
                self.rounded = {}
        work_folder.clear(self._output, (ROUNDING,))

    def _round(self, tasks: Sequence[RoundingTask], folder: WorkFolder) -> dict[str, Rounded]:
        runner, workers, path = self._runner, self.cost.workers, folder.path
        layers = LayerPass(runner, workers, folder, [self.sample.windows, self.sample.openings])

        def read_rows(tensor: Tensor, rows: range) -> Floats:
            # The runner has not checked for NaN in an expert that no token picked.
            return runner.require_finite(runner.weights.decode(tensor, rows.start, rows.stop))

        def round_stage(stage: int) -> _StageFiles:
            due = [task for task in tasks if stage_of(task.tensor, runner.layers) == stage]
            with layers.inputs(stage) as inputs:
                losses = round_layer(due, LayerHessians(inputs, stage), read_rows, workers, path)
            return {name: (digest_of(path / name), loss) for name, loss in losses.items()}

        def intact(files: _StageFiles) -> bool:
            return all(
                (path / name).is_file() and digest_of(path / name) == digest
                for name, (digest, _) in files.items()
            )

        stages = layers.run("rounding", round_stage, _StageFiles, intact)
        return {name: Rounded(path / name, *files[name]) for files in stages for name in files}

    @functools.cached_property
    def _fingerprint(self) -> str:
        """A digest of everything that the results depend on, for detecting stale checkpoints."""
        files = files_of(self._model)
        size = sum(path.stat().st_size for path in files)
        with progress("digesting the source", size) as advance:
            digests = [digest_of(path, advance) for path in files]
        return _digest([__version__, self.sample.digest, *digests])

    def check_room_to_round(
        self, tasks: Sequence[RoundingTask], outputs: Mapping[Path, int]
    ) -> None:
        """Log the disk space that GPTQ needs, and raise unless it and `outputs` (bytes) fit."""
        if not self.rounded:
            sizes = [task.type.nbytes(task.tensor.shape) for task in set(tasks)]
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
