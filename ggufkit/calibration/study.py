"""One model and one text: the two passes of a calibration, and where they keep their work."""

import contextlib
import functools
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from blake3 import blake3

from ggufkit.calibration import desk, duration
from ggufkit.calibration.desk import MEASURING, ROUNDING, Desk, folder_for
from ggufkit.calibration.matrices import multiplied, slabs_in
from ggufkit.calibration.rounding import Order, Rounded, Rounding
from ggufkit.calibration.sample import TOKENS, sample_of
from ggufkit.calibration.sensitivity import Measuring
from ggufkit.calibration.walk import Walk, Workers
from ggufkit.container import atomic
from ggufkit.container.files import digest_of
from ggufkit.container.model import Model
from ggufkit.job import Job, progress
from ggufkit.ngram.paged import files_of, is_paged, open_table_files
from ggufkit.quant.measured import Measured
from ggufkit.runner.model import Runner
from ggufkit.text.corpus import Corpus
from ggufkit.version import __version__

log = logging.getLogger(__name__)


class Study:
    """Its work lies in hidden folders beside `output`. The rungs of a ladder share one."""

    def __init__(
        self, model: Model, corpus: Corpus, tokens: int | None, output: Path, job: Job
    ) -> None:
        self._model, self._output, self._runner = model, output, Runner(model)
        self.sample = sample_of(model, corpus, TOKENS if tokens is None else tokens, job)
        self.matrices = {n: model.tensors[n] for n in multiplied(model, model.tensors.values())}
        held = sum(4 * slabs_in(t) * t.width for t in self.matrices.values())  # for their sums
        held += open_table_files(model).paging.index_bytes if is_paged(model) else 0
        self._workers = Workers(self._runner, self.sample.windows.shape[1], job, held)
        self._measured: Measured | None = None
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
        if not self._measured:
            with Desk(folder_for(self._output, MEASURING), self._fingerprint) as at:
                walk = Walk(self._runner, self._workers, at, [self.sample.windows])
                if not walk.finished:
                    measuring, rounding = map(duration.in_words, self.seconds())
                    words = f", and rounding {rounding}" * then_round
                    tokens = f"{self.sample.windows.size:,}"
                    log.info("measuring on %s tokens will take %s%s", tokens, measuring, words)
                with self._bar("measuring") as bar:
                    self._measured = Measuring(walk, self.sample).run(bar)
        return self._measured

    @contextlib.contextmanager
    def rounding(self, orders: Sequence[Order], outputs: Mapping[Path, int]) -> Iterator[None]:
        """Fills `rounded`. There must be room for that beside `outputs`, whose sizes are given."""
        names = json.dumps([self._fingerprint, sorted({order.name for order in orders})])
        with Desk(folder_for(self._output, ROUNDING), blake3(names.encode()).hexdigest()) as at:
            sizes = {at.folder / o.name: o.type.nbytes(o.tensor.shape) for o in orders}
            missing = sum(size for path, size in sizes.items() if not path.exists())
            atomic.check_space({at.folder: missing, **outputs})
            log.info(
                "rounding with feedback will take %s", duration.in_words(self.seconds(orders)[1])
            )
            walk = Walk(
                self._runner, self._workers, at, [self.sample.windows, self.sample.openings]
            )
            with self._bar("rounding") as bar:
                self.rounded = Rounding(walk, orders).run(bar)
            yield
        desk.clear(self._output, (ROUNDING,))

    def seconds(self, orders: Sequence[Order] = ()) -> tuple[float, float]:
        """Estimates for measuring, and for rounding `orders`, or else each matrix once."""
        tensors = [order.tensor for order in set(orders)] or self.matrices.values()
        facts = self._model, self.sample, self._workers.batch_tokens
        speed = duration.speed() * self._workers.threads
        return duration.measuring(*facts) / speed, duration.rounding(*facts, tensors) / speed

    @contextlib.contextmanager
    def _bar(self, label: str) -> Iterator[Callable[[int], object]]:
        shown = 0

        def move_to(stage: int) -> None:
            nonlocal shown
            advance(stage - shown)
            shown = stage

        with progress(label, self._runner.layers + 1, " layers") as advance:
            yield move_to
