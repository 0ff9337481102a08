"""The second level of `verify`: every tensor and every table row.

Where the output is exact, bytes must be identical. Where it is lossy, each piece must be an honest
rounding of the original's (see `soundness`), or calibrated weights that compute about as well (see
`products`).
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from ggufkit.check.changes import Changes
from ggufkit.check.exact_table import compare_exactly
from ggufkit.check.lossy_table import compare_lossily
from ggufkit.check.lossy_tensor import compare_tensors, place_of_block
from ggufkit.check.passage import Passage
from ggufkit.check.products import Piece, calibrated_pieces, product_errors
from ggufkit.check.seals import check_digests, check_source
from ggufkit.check.soundness import BLOCK_RULE, Judged, Reading, block_reading
from ggufkit.check.stored_table import StoredTable
from ggufkit.check.structure import shapes_of
from ggufkit.container.files import CHUNK, InputFiles, plain_opener
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE, TABLE_SCALE, group_of, place_in, unfused
from ggufkit.errors import Finding, ModelError, UsageError
from ggufkit.job import Job, progress
from ggufkit.kernels import Array
from ggufkit.store.manifest import Manifest
from ggufkit.table.geometry import has_table
from ggufkit.table.paged import files_of, is_paged

Faults = dict[str, list[tuple[float, str]]]  # by finding, each share of the limit and its message
_UNCALIBRATED = (
    "Its errors do not cancel on real inputs as a calibration's do, so it was made from other "
    "weights, or badly rounded"
)
_UNTOLD = "It was made from other weights, or calibrated. Only real inputs could tell, and {}"


class DataComparison:
    def __init__(
        self,
        original: Model,
        output: Model,
        changes: Changes,
        manifest: Manifest | None,
        job: Job,
        originals: InputFiles,
    ) -> None:
        """`originals` may serve several comparisons, so that the original is digested once."""
        self._original, self._output, self._manifest, self._job = original, output, manifest, job
        self._lossy = changes.types
        self._doubtful: dict[Piece, Judged] = {}
        self._originals, self._new = originals, InputFiles()
        self._old = originals if manifest and manifest.source else plain_opener()
        self._advance: Callable[[int], object] = lambda size: None
        self._sums: dict[str, Array] = {}
        self.identical = self.bounded = self.table_rows = self.calibrated = 0
        self.worst = 0.0
        self.shares: dict[str, float] = {}  # the nearest that any piece came to each limit

    @property
    def errors(self) -> dict[str, float]:
        """RMS error over RMS value, by group."""
        sums: dict[str, Array] = {}
        for name, each in self._sums.items():
            sums[group_of(name)] = sums.get(group_of(name), 0) + each
        return {
            group: math.sqrt(noise / signal) for group, (signal, noise) in sums.items() if signal
        }

    @property
    def summary(self) -> str:
        parts = [f"{self.identical} tensors byte for byte"]
        if self.bounded:
            parts.append(f"{self.bounded} piece by piece")
        if self.calibrated:
            parts.append(f"{self.calibrated} of those by their products on real inputs")
        if self.table_rows:
            parts.append(f"{self.table_rows:,} table rows")
        errors = ", ".join(f"{group} {error:.2%}" for group, error in sorted(self.errors.items()))
        return ", ".join(parts) + (f"; RMS error: {errors}" if errors else "")

    def findings(self) -> Iterator[Finding]:
        original, output = self._original, self._output
        before, after, olds = shapes_of(original), shapes_of(output), unfused(original)
        total = sum(path.stat().st_size for path in files_of(original) + files_of(output))
        with progress("comparing", total) as self._advance:
            for name, new in unfused(output).items():
                if before.get(name) != after[name] or (
                    name == TABLE_SCALE and TABLE in self._lossy
                ):
                    continue  # the structure level has reported it, or the table's rows take it in
                paged = is_paged(original) or is_paged(output)
                if name == TABLE and (paged or (name in self._lossy and has_table(original))):
                    yield from self._compare_tables()
                elif name in self._lossy:
                    sides, threads = ((olds[name], self._old), (new, self._new)), self._job.threads
                    yield from self._judge(name, compare_tensors(*sides, threads, self._advance))
                else:
                    yield from self._compare_bytes(olds[name], new)
        yield from check_digests(output, self._manifest, self._new)
        if self._manifest:
            yield from check_source(original, output, self._manifest, self._originals)

    def doubts(self, passage: Passage) -> Iterator[Finding]:
        """After `findings`: what stands of the doubts about pieces that are no plain rounding."""
        if not self._doubtful:
            return
        errors, obstacle = {}, "the reference runner multiplies no inputs by it"
        try:
            errors = product_errors(
                self._original, self._output, self._doubtful, passage, self._job
            )
        except (UsageError, ModelError) as error:
            obstacle = str(error)
        calibrated, tensors = calibrated_pieces(errors), unfused(self._output)
        self.calibrated = len({piece.tensor for piece in calibrated})
        faults: dict[str, Faults] = defaultdict(dict)
        for piece, judged in self._doubtful.items():
            if piece in calibrated:
                readings = [errors[piece].reading(piece.tensor)]
                for at, reading in errors[piece].stray_readings(piece):
                    place = place_of_block(tensors[piece.tensor], piece.rows, at)
                    self._note(faults[piece.tensor], replace(judged, block_place=place), [reading])
            else:
                cause = _UNCALIBRATED if piece in errors else _UNTOLD.format(obstacle)
                readings = [replace(r, words=f"{r.words}. {cause}") for r in judged.examined.doubts]
            self._note(faults[piece.tensor], judged, readings)
        for each in faults.values():
            yield from _worst_of(each)

    def _compare_tables(self) -> Iterator[Finding]:
        old, new = StoredTable(self._original), StoredTable(self._output)
        memory = self._job.spare_memory(old.memory + new.memory, "the tables' indexes")
        sides, threads = ((old, self._old), (new, self._new)), self._job.threads
        self.table_rows = new.rows
        if TABLE in self._lossy:
            pieces = compare_lossily(*sides, memory // 2, threads, self._advance)
            yield from self._judge(TABLE, pieces)
            if new.dropped:
                yield Finding("data.dropped", f"only {new.profiled:,} table rows are kept", "note")
        elif old.types != new.types:
            was, now = (" and ".join(sorted(t.name for t in each.types)) for each in (old, new))
            yield _undeclared(TABLE, was, now, self._output.path)
        else:
            yield from compare_exactly(*sides, threads, self._advance)
        for table in (old, new):
            yield from table.damaged_pages()

    def _judge(self, name: str, pieces: Iterable[Judged]) -> Iterator[Finding]:
        self.bounded += name != TABLE
        faults: Faults = {}
        for piece in pieces:
            found = piece.examined.difference
            sums = np.array(
                [found.signal, found.noise] if np.isfinite(found.signal) else [0.0, 0.0]
            )
            self._sums[name] = self._sums.get(name, 0) + sums
            self.worst = max(self.worst, found.worst)
            if not found.explained:
                message = piece.message(block_reading(found))
                faults.setdefault(BLOCK_RULE, []).append((found.worst, message))
            self._note(faults, piece, piece.examined.readings)
            if piece.examined.doubts:
                self._doubtful[Piece(name, piece.rows, piece.examined.strays)] = piece
        yield from _worst_of(faults)

    def _note(self, faults: Faults, piece: Judged, readings: Iterable[Reading]) -> None:
        for each in readings:
            self.shares[each.id] = max(self.shares.get(each.id, 0.0), each.share)
            if not each.share <= 1:
                faults.setdefault(each.id, []).append((each.share, piece.message(each)))

    def _compare_bytes(self, old: Tensor, new: Tensor) -> Iterator[Finding]:
        if old.type != new.type:
            yield _undeclared(new.name, old.type.name, new.type.name, new.path)
            return
        self.identical += 1
        # A fork's tensor is sized from offsets, so its padding may differ in length.
        size = max(old.nbytes, new.nbytes)
        for start in range(0, size, CHUNK):
            count = min(CHUNK, size - start)
            ours, theirs = (
                opener(t.path).read(t.offset + start, max(min(count, t.nbytes - start), 0))
                for opener, t in ((self._new, new), (self._old, old))
            )
            self._advance(2 * count)
            if ours != theirs and ours.rstrip(b"\0") != theirs.rstrip(b"\0"):
                a, b = (
                    np.frombuffer(each.ljust(count, b"\0"), np.uint8) for each in (ours, theirs)
                )
                at = start + int((a != b).argmax())
                place = place_in(new, at // new.row_bytes) if new.type.known else new.name
                yield Finding(
                    "data.bytes", f"{place} differs, at byte {new.offset + at:,} of {new.path}"
                )
                return


def _worst_of(faults: Faults) -> Iterator[Finding]:
    """For each test that a tensor fails, the worst place, and how many others fail it."""
    for rule, alike in faults.items():
        others = f" (and {len(alike) - 1:,} more of its pieces)" if len(alike) > 1 else ""
        yield Finding(rule, max(alike, key=lambda fault: fault[0])[1] + others)


def _undeclared(name: str, old: str, new: str, path: object) -> Finding:
    return Finding(
        "data.type",
        f"{name} in {path} is {new} and was {old}, but no key says that it was requantized. "
        "Is the file from another quant?",
    )
