"""One model and one text: the two passes of a calibration, and where they keep their work."""

import contextlib
import functools
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from blake3 import blake3

from ggufkit.calibrate import cost, work_folder
from ggufkit.calibrate.activations import LayerPass, Workers, multiplied, slabs_in
from ggufkit.calibrate.cost import Footprint
from ggufkit.calibrate.rounding import Rounded, RoundingPass, RoundingTask
from ggufkit.calibrate.sample import TOKENS, sample_of
from ggufkit.calibrate.sensitivity import SensitivityPass
from ggufkit.calibrate.work_folder import MEASURING, ROUNDING, WorkFolder, folder_for
from ggufkit.container import atomic
from ggufkit.container.files import digest_of
from ggufkit.container.model import Model
from ggufkit.errors import OutputError
from ggufkit.job import Job, progress
from ggufkit.quant.imatrix import Measured
from ggufkit.runner.model import Runner
from ggufkit.table.paged import files_of, is_paged, open_table_files
from ggufkit.text.corpus import Corpus
from ggufkit.units import format_size
from ggufkit.version import __version__

log = logging.getLogger(__name__)


class Calibration:
    """Its work lies in hidden folders beside `output`. The rungs of a ladder share one.

    `expected` holds about how large each model will be that is then rounded and written there."""

    def __init__(
        self,
        model: Model,
        corpus: Corpus,
        tokens: int | None,
        output: Path,
        job: Job,
        expected: Sequence[int] = (),
    ) -> None:
        self._model, self._output, self._runner = model, output, Runner(model)
        self.sample = sample_of(model, corpus, TOKENS if tokens is None else tokens, job)
        self.matrices = {n: model.tensors[n] for n in multiplied(model, model.tensors.values())}
        self._sums = sum(4 * slabs_in(t) * t.width for t in self.matrices.values())  # in bytes
        held = self._sums + (open_table_files(model).paging.index_bytes if is_paged(model) else 0)
        self._workers = Workers(self._runner, self.sample.windows.shape[1], job, held)
        self._measured: Measured | None = None
        self._expected, self._announced = expected, 0
        self.rounded: dict[str, Rounded] = {}  # by order, within `rounding`

    @functools.cached_property
    def _fingerprint(self) -> str:
        files = files_of(self._model)
        with progress(
            "digesting the source", sum(path.stat().st_size for path in files)
        ) as advance:
            facts = [__version__, self.sample.digest, *(digest_of(path, advance) for path in files)]
        return blake3(json.dumps(facts).encode()).hexdigest()

    def measure(self, then_round: bool = False) -> Measured:
        """The result stays on its desk, so that no later failure costs another measuring."""
        if self._measured:
            return self._measured
        self._check_room_to_measure()
        with (
            self._runner.weights.opener,
            WorkFolder(folder_for(self._output, MEASURING), self._fingerprint) as at,
        ):
            walk = LayerPass(self._runner, self._workers, at, [self.sample.windows])
            if not walk.finished:
                measuring, rounding = map(cost.in_words, self.seconds())
                words = f", and rounding {rounding}" if then_round else ""
                tokens = f"{self.sample.windows.size:,}"
                log.info("measuring on %s tokens will take %s%s", tokens, measuring, words)
            with self._bar("measuring") as bar:
                self._measured = SensitivityPass(walk, self.sample).run(bar)
        return self._measured

    @contextlib.contextmanager
    def rounding(self, orders: Sequence[RoundingTask]) -> Iterator[None]:
        """Within this, `rounded` is filled. Call `check_room_to_round` first."""
        names = json.dumps([self._fingerprint, sorted({order.name for order in orders})])
        with WorkFolder(
            folder_for(self._output, ROUNDING), blake3(names.encode()).hexdigest()
        ) as at:
            log.info("rounding with feedback will take %s", cost.in_words(self.seconds(orders)[1]))
            walk = LayerPass(
                self._runner, self._workers, at, [self.sample.windows, self.sample.openings]
            )
            with self._runner.weights.opener, self._bar("rounding") as bar:
                self.rounded = RoundingPass(walk, orders).run(bar)
            try:
                yield
            finally:
                self.rounded = {}
        work_folder.clear(self._output, (ROUNDING,))

    def check_room_to_round(
        self, orders: Sequence[RoundingTask], outputs: Mapping[Path, int]
    ) -> None:
        """Announce the disk that `orders` take, and refuse unless `outputs` fit beside that."""
        if not self.rounded:
            copies = sum(order.type.nbytes(order.tensor.shape) for order in set(orders))
            needed = self._footprint.to_round(copies, len(set(orders)))
            self._check_room(needed, (ROUNDING,), outputs)

    def _check_room_to_measure(self) -> None:
        """Rounding and writing may follow, and a refusal then would come hours too late."""
        needed, outputs = self._footprint.to_measure(), sum(self._expected)
        if outputs:
            in_matrices = sum(math.prod(tensor.shape) for tensor in self.matrices.values())
            weights = sum(math.prod(tensor.shape) for tensor in self._model.tensors.values())
            files = len(self.matrices) * len(self._expected)
            needed = max(needed, self._footprint.to_round(outputs * in_matrices // weights, files))
        beside = folder_for(self._output, ROUNDING).with_name(self._output.name)
        self._check_room(needed + self._sums, (MEASURING, ROUNDING), {beside: outputs})

    @functools.cached_property
    def _footprint(self) -> Footprint:
        with self._runner.weights.opener:
            return Footprint(self._runner, self.sample, self._workers)

    def _check_room(self, needed: int, passes: Sequence[str], outputs: Mapping[Path, int]) -> None:
        folders = [folder_for(self._output, each) for each in passes]
        if needed > self._announced:
            self._announced, place = needed, folders[0].parent.resolve()
            log.info("calibrating takes up to %s of disk, in %s", format_size(needed), place)
        missing = max(needed - sum(map(work_folder.bytes_in, folders)), 0)
        try:
            atomic.check_space({folders[0]: missing, **outputs})
        except OutputError as error:
            raise OutputError(
                f"{error}. That counts {format_size(missing)} for calibrating, which fewer "
                "--calibrate-tokens or more --max-memory would lower"
            ) from None

    def seconds(self, orders: Sequence[RoundingTask] = ()) -> tuple[float, float]:
        """Estimates for measuring, and for rounding `orders`, or else each matrix once."""
        tensors = [order.tensor for order in set(orders)] or self.matrices.values()
        facts = self._model, self.sample, self._workers.batch_tokens
        speed = cost.speed() * self._workers.threads
        return cost.measuring(*facts) / speed, cost.rounding(*facts, tensors) / speed

    @contextlib.contextmanager
    def _bar(self, label: str) -> Iterator[Callable[[int], object]]:
        shown = 0

        def move_to(stage: int) -> None:
            nonlocal shown
            advance(stage - shown)
            shown = stage

        with progress(label, self._runner.layers + 1, " layers") as advance:
            yield move_to
