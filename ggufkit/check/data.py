"""The data level of `verify`: compare every tensor and table row with the original's.

A tensor that keeps its type must keep its bytes. A requantized tensor is tested in pieces of one
expert or up to a million values. Each piece must be either a correct rounding (see `rounding`) or
calibrated weights that give about as little error on real inputs (see `products`). Where
the two models are rotated differently, the original's values are first taken to the output's basis.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from ggufkit.check import table_rows
from ggufkit.check.behaviour import SampleText
from ggufkit.check.findings import Check, Policy, guarded
from ggufkit.check.integrity import check_digests, check_source
from ggufkit.check.products import calibrated_pieces, product_errors
from ggufkit.check.rounding import BLOCK_RULE, ComparedPiece, Measurement, check_matrix, worst_block
from ggufkit.check.stored_table import StoredTable
from ggufkit.container.files import CHUNK, InputFiles, Opener, plain_opener
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE, describe_row, expert_layer, group_of, unfused_tensors
from ggufkit.errors import Finding, InputError, ModelError, UsageError
from ggufkit.job import Job, ordered_map, progress
from ggufkit.kernels import Array
from ggufkit.llamacpp.rotation import differing_rotations
from ggufkit.quant import codec
from ggufkit.store.manifest import Manifest
from ggufkit.table.model import files_of, is_hashed_table, is_stub
from ggufkit.units import ceil_div

_PIECE_VALUES = 1 << 20
# One of these is appended to the message about a piece that failed the rounding tests.
_NOT_CALIBRATED = (
    "Its errors do not cancel on real inputs as a calibration's do, so it was made from other "
    "weights, or badly rounded"
)
_NO_INPUTS = "It was made from other weights, or calibrated. Only real inputs could tell, and {}"


class DataComparison:
    """Compares the data of one output with the original's, and keeps totals for the report.

    Pass the same `original_files` for every output, so that the original is hashed only once."""

    def __init__(
        self,
        original: Model,
        output: Model,
        manifest: Manifest | None,
        original_files: InputFiles,
        job: Job,
        engine: Path | None = None,
    ) -> None:
        self._engine = engine  # a llama.cpp, in case the runner lacks the model
        self._original, self._output, self._manifest, self._job = original, output, manifest, job
        self._original_files, self._new_files = original_files, InputFiles()
        # The original is hashed only if the manifest has a digest to compare it with.
        self._old_files = original_files if manifest and manifest.source else plain_opener()
        self._old_rotation, self._new_rotation = differing_rotations(original, output)
        self._identical = self._requantized = self._calibrated = self._table_rows = 0
        self._sums: dict[str, Array] = {}  # By tensor, the sums of squared values and errors.
        self._worst_block = 0.0
        self._shares: dict[str, float] = {}  # By finding id, the highest `Measurement.share`.
        # By tensor and finding id, the share and message of each failure not yet reported.
        self._failures: dict[tuple[str, str], list[tuple[float, str]]] = defaultdict(list)
        self._unresolved: list[ComparedPiece] = []
        self._damaged: set[str] = set()  # The tensors in which a piece has failed a test.

    def check(
        self, names: Iterable[str], lossy: Collection[str], text: SampleText, policy: Policy
    ) -> Check:
        """Compare the named tensors, of which those in `lossy` may have been requantized."""
        found = list(guarded(self._compare(names, lossy)))
        self._failures.clear()  # A tensor that could not be read to its end may have left some.
        if self._unresolved:
            self._test_products(text)
            found += self._report_failures()
        errors = self._errors_by_group()
        measures = {"errors": errors, "worst_block": self._worst_block, "shares": self._shares}
        return policy.check("data", self._summary(errors), found, **measures)

    def _compare(self, names: Iterable[str], lossy: Collection[str]) -> Iterator[Finding]:
        original, output = self._original, self._output
        olds, news = unfused_tensors(original), unfused_tensors(output)
        total = sum(path.stat().st_size for path in files_of(original) + files_of(output))
        with progress("comparing", total) as self._advance:
            for name in names:
                paged = is_stub(original, name) or is_stub(output, name)
                if paged or (name in lossy and is_hashed_table(original, name)):
                    yield from self._compare_tables(name in lossy)
                elif name in lossy:
                    self._requantized += 1
                    yield from self._add_pieces(self._compare_pieces(olds[name], news[name]))
                else:
                    yield from self._compare_bytes(olds[name], news[name])
        yield from check_digests(output, self._manifest, self._new_files)
        if self._manifest:
            yield from check_source(original, output, self._manifest, self._original_files)

    def _compare_bytes(self, old: Tensor, new: Tensor) -> Iterator[Finding]:
        if old.type != new.type:
            yield _undeclared_type(new.name, old.type.name, new.type.name, new.path)
            return
        self._identical += 1
        # The size of a tensor of unknown type comes from offsets, and so includes any padding.
        size = max(old.nbytes, new.nbytes)
        for start in range(0, size, CHUNK):
            count = min(CHUNK, size - start)
            after = _read(self._new_files, new, start, count)
            before = _read(self._old_files, old, start, count)
            self._advance(2 * count)
            if before != after and before.rstrip(b"\0") != after.rstrip(b"\0"):
                a, b = (np.frombuffer(x.ljust(count, b"\0"), np.uint8) for x in (before, after))
                at = start + int((a != b).argmax())
                place = describe_row(new, at // new.row_bytes) if new.type.known else new.name
                message = f"{place} differs, at byte {new.offset + at:,} of {new.path}"
                yield Finding("data.bytes", message)
                return

    def _compare_tables(self, lossy: bool) -> Iterator[Finding]:
        old = StoredTable(self._original, self._old_files)
        new = StoredTable(self._output, self._new_files)
        memory = self._job.spare_memory(old.memory + new.memory, "the tables' indexes")
        threads, self._table_rows = self._job.threads, new.rows
        if lossy:
            pieces = table_rows.compare_rounded(old, new, memory // 2, threads, self._advance)
            yield from self._add_pieces(pieces)
            if new.dropped:
                yield Finding("data.dropped", f"only {new.profiled:,} table rows are kept", "note")
        elif old.types != new.types:
            was, now = (" and ".join(sorted(t.name for t in each.types)) for each in (old, new))
            yield _undeclared_type(TABLE, was, now, self._output.path)
        else:
            yield from table_rows.compare_exactly(old, new, threads, self._advance)
        yield from old.damaged_pages()
        yield from new.damaged_pages()

    def _compare_pieces(self, old: Tensor, new: Tensor) -> Iterator[ComparedPiece]:
        """Read two matrices in file order, and compare their pieces on worker threads."""

        def read(files: Opener, tensor: Tensor, rows: range) -> Array:
            data = np.empty(len(rows) * tensor.row_bytes, np.uint8)
            files(tensor.path).read_into(data, tensor.offset + rows.start * tensor.row_bytes)
            self._advance(len(data))
            return data

        def compare(work: tuple[range, str, Array, Array]) -> ComparedPiece:
            rows, place, old_data, new_data = work
            before = codec.decode(old.type, old_data).reshape(len(rows), -1)
            before = self._new_rotation.rebase(self._old_rotation, new.name, before)
            after = codec.decode(new.type, new_data).reshape(len(rows), -1)
            result = check_matrix(new.type, before, after)
            block_place = _place_of_block(new, rows, result.errors.at)
            return ComparedPiece(new.name, place, block_place, result, rows)

        work = (
            (rows, place, read(self._old_files, old, rows), read(self._new_files, new, rows))
            for rows, place in _split_into_pieces(new)
        )
        return ordered_map(compare, work, self._job.threads)

    def _add_pieces(self, pieces: Iterable[ComparedPiece]) -> list[Finding]:
        """Add one tensor's pieces to the totals, and return the findings about that tensor."""
        for piece in pieces:
            errors = piece.result.errors
            sums = [errors.signal, errors.noise] if np.isfinite(errors.signal) else [0.0, 0.0]
            self._sums[piece.tensor] = self._sums.get(piece.tensor, 0) + np.array(sums)
            self._worst_block = max(self._worst_block, errors.worst)
            self._record_if_failed(piece, worst_block(errors))
            self._record(piece, piece.result.measurements)
            if piece.result.unresolved:
                self._unresolved.append(piece)
        return self._report_failures()

    def _test_products(self, text: SampleText) -> None:
        """Decide whether the pieces that failed the rounding tests are calibrated or damaged.

        This runs the original on a little text, even if the behaviour level is skipped."""
        errors, why_not = {}, "no input was multiplied by it"
        try:
            models, tokens = (self._original, self._output), text.short_sequences()
            errors = product_errors(
                *models, self._unresolved, tokens, self._engine, self._job, self._damaged
            )
        except (UsageError, ModelError, InputError) as error:
            why_not = str(error)
        calibrated, tensors = calibrated_pieces(errors), unfused_tensors(self._output)
        self._calibrated = len({piece.tensor for piece in calibrated})
        for piece in self._unresolved:
            if piece in calibrated:
                measurements = errors[piece].measure_outliers()
                for at, measured in zip(piece.result.outliers, measurements, strict=True):
                    place = _place_of_block(tensors[piece.tensor], piece.rows, at)
                    self._record(replace(piece, block_place=place), [measured])
                self._record(piece, [errors[piece].measure_piece(piece)])
            else:
                cause = _NOT_CALIBRATED if piece in errors else _NO_INPUTS.format(why_not)
                for failed in piece.result.unresolved:
                    self._record(piece, [failed._replace(problem=f"{failed.problem}. {cause}")])

    def _record(self, piece: ComparedPiece, measurements: Iterable[Measurement]) -> None:
        for each in measurements:
            self._shares[each.rule] = max(self._shares.get(each.rule, 0.0), each.share)
            self._record_if_failed(piece, each)

    def _record_if_failed(self, piece: ComparedPiece, measured: Measurement) -> None:
        if not measured.share <= 1:  # NaN fails too.
            place = piece.block_place if measured.rule == BLOCK_RULE else piece.place
            failure = measured.share, f"{place} {measured.problem}"
            self._failures[piece.tensor, measured.rule].append(failure)
            self._damaged.add(piece.tensor)

    def _report_failures(self) -> list[Finding]:
        """Return one finding for each tensor and failed test, which names the worst piece."""
        findings = []
        for (_, rule), alike in self._failures.items():
            others = f" (and {len(alike) - 1:,} more of its pieces)" if len(alike) > 1 else ""
            _, worst = max(alike, key=lambda failure: failure[0])
            findings.append(Finding(rule, worst + others))
        self._failures.clear()
        return findings

    def _errors_by_group(self) -> dict[str, float]:
        """Return the relative RMS error of the dense weights, the experts and the table."""
        sums: dict[str, Array] = {}
        for name, each in self._sums.items():
            sums[group_of(name)] = sums.get(group_of(name), 0) + each
        return {name: math.sqrt(noise / signal) for name, (signal, noise) in sums.items() if signal}

    def _summary(self, errors: dict[str, float]) -> str:
        summary = f"{self._identical} tensors byte for byte"
        if self._requantized:
            summary += f", {self._requantized} piece by piece"
        if self._calibrated:
            summary += f", {self._calibrated} of those by their products on real inputs"
        if self._table_rows:
            summary += f", {self._table_rows:,} table rows"
        if errors:
            summary += "; RMS error: " + ", ".join(f"{g} {errors[g]:.2%}" for g in sorted(errors))
        return summary


def _read(files: Opener, tensor: Tensor, start: int, size: int) -> bytearray:
    """Read `size` bytes from offset `start` of a tensor, or fewer if the tensor ends first."""
    return files(tensor.path).read(tensor.offset + start, max(min(size, tensor.nbytes - start), 0))


def _split_into_pieces(tensor: Tensor) -> Iterator[tuple[range, str]]:
    """Yield each piece's rows and its description for messages. No piece spans two experts."""
    slab = tensor.shape[1] if expert_layer(tensor.name) is not None else tensor.rows
    count = min(ceil_div(slab * tensor.width, _PIECE_VALUES), slab)
    for expert, first in enumerate(range(0, tensor.rows, slab)):
        name = f"{tensor.name}, expert {expert}" if slab < tensor.rows else tensor.name
        for start, stop in pairwise(slab * i // count for i in range(count + 1)):
            place = f"{name}, rows {start:,} to {stop - 1:,}" if count > 1 else name
            yield range(first + start, first + stop), f"{place}, in {tensor.path},"


def _place_of_block(tensor: Tensor, rows: range, at: int) -> str:
    """Describe for a message where value number `at` of the piece with these rows is."""
    return f"{describe_row(tensor, rows.start + at // tensor.width)}, in {tensor.path},"


def _undeclared_type(name: str, old: str, new: str, path: object) -> Finding:
    return Finding(
        "data.type",
        f"{name} in {path} is {new} and was {old}, but no key says that it was requantized. "
        "Is the file from another quant?",
    )
